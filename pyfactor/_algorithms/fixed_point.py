"""Iterates `x ← f(x)` until it stands still, and solves the linear system of its derivative.

At a fixed point, `x = f(x, θ)` gives `(1 − J) dx = ∂f/∂θ dθ`, where `J = ∂f/∂x`. Reverse mode
solves the transposed system. Neither needs the steps that led there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from .._backends import Array, Backend
from .._core.errors import ConvergenceWarning
from .._core.matrix import (
    adjoint,
    inverse_size,
    is_complex,
    largest,
    namespace,
    norm,
    real_dtype,
    safe_norm,
    total,
)
from .._core.warnings import Finding, Problem
from .gmres import gmres

Leaves = Sequence[Array]
Map = Callable[[Leaves], Leaves]

# With no `tol`, an iteration that has set no record for so many steps has reached its rounding.
_PATIENCE = 6

_STOPPED = "the iteration stopped at a relative change of {size} for each step"
UNCONVERGED = Problem(
    "unconverged_fixed_point",
    ConvergenceWarning,
    f"{_STOPPED}, so its result and derivative are off. Raise max_steps, or tol. If part of x is "
    "only carried along, such as the isometry for align, leave it out with watch.",
)
WANDERING = Problem(
    "wandering_gauge",
    ConvergenceWarning,
    f"{_STOPPED}, though the spectra have converged. The gauge looks like the cause, and the "
    "derivative is wrong. Carry each subspace form's result in x, and pass it as align from the "
    "first step on.",
)
DIVERGED = Problem(
    "unconverged_fixed_point",
    ConvergenceWarning,
    "a step gave NaN or infinity. Normalise x in each step, and check the start and the params.",
)
SINGULAR = Problem(
    "singular_fixed_point",
    ConvergenceWarning,
    "the linear system for the derivative stalled at a relative residual of {size}. The step "
    "leaves some direction unchanged, such as a gauge or a scale, and the derivative depends on "
    "it. Normalise x in each step, with no stop_gradient, and use a loss that ignores the gauge.",
)
UNSOLVED = Problem(
    "unconverged_fixed_point",
    ConvergenceWarning,
    "the linear system for the derivative stopped at a relative residual of {size}. Raise "
    "max_steps.",
)


class FixedPointInfo(NamedTuple):
    """How an iteration ended. None of it has a derivative.

    Attributes:
        steps: How many steps it took.
        residual: The largest change of an entry in the last one, over the largest entry.
        converged: Whether that was small enough.
    """

    steps: Array
    residual: Array
    converged: Array


def is_inexact(x: Array) -> bool:
    return getattr(x.dtype, "kind", "key") in "fc"  # JAX's random keys have no kind.


def change(old: Leaves, new: Leaves, floor: Array = 0) -> Array:
    """The largest change of an entry, over the largest entry or the `floor`."""
    maximum = namespace(new[0]).maximum
    pairs = [(x.ravel(), y.ravel()) for x, y in zip(old, new, strict=True)]
    most = reduce(maximum, (largest(y - x, -1) for x, y in pairs))
    size = reduce(maximum, (largest(x, -1) for pair in pairs for x in pair), floor)
    # XLA's maximum may drop a NaN, but a sum does not.
    return most * inverse_size(size) + total(*((y - y).real.sum() for _, y in pairs))


class _Progress(NamedTuple):
    """The state of the loop. All but the arrays are `steering` numbers."""

    go_on: Array
    converged: Array
    steps: Array
    residual: Array
    record: Array  # The least residual so far.
    idle: Array  # For how many steps it has stood.
    anchor: Leaves  # What was watched when it was set.
    old: Leaves  # What was watched before the last step.
    x: Leaves


def _invariant(x: Array) -> Array:
    """`‖xᴴx‖` across the last axis. No unitary on a leg changes it, though all else does."""
    matrix = x.reshape(-1, x.shape[-1]) if x.ndim > 1 and x.size else x.reshape(-1, 1)
    matrix = matrix if matrix.shape[0] >= matrix.shape[1] else adjoint(matrix)
    return norm(adjoint(matrix) @ matrix) ** 0.5


@dataclass(frozen=True)
class Iteration:
    """The settings of one fixed point. `eps` is that of its least precise array."""

    tol: float | None
    max_steps: int
    eps: float
    warns: bool

    @property
    def accepted(self) -> float:
        """The residual that counts as converged."""
        return self.eps**0.5 if self.tol is None else self.tol

    @property
    def inexactness(self) -> float:
        """How far from exact a derivative at such a point may be, even in the gauge."""
        return min(max(10 * self.eps**0.5, 100 * (self.tol or 0)), 0.1)

    def _advanced(
        self, backend: Backend, last: _Progress, old: Leaves, new: Leaves, floor: Array
    ) -> _Progress:
        """The `last` progress after one more step, which took what is watched to `new`."""
        own, steps = backend.xp, last.steps + 1
        residual = backend.steering(change(old, new, floor)).astype(last.record.dtype)
        xp, spent = namespace(residual), steps >= self.max_steps
        # A record that barely falls is that of a gauge, whose turn at each step nears a limit.
        idle = (last.idle + 1) * (residual >= 0.999 * last.record)
        record, anchor = xp.where(idle > 0, last.record, residual), last.anchor
        # Each array goes on until it stands still by its own size too, or until its rounding.
        each = reduce(own.maximum, (change([x], [y], floor) for x, y in zip(old, new, strict=True)))
        each, drift = backend.steering_all(each, change(anchor, new, floor))
        # Rounding mostly goes back and forth, where a slow iteration keeps its direction. It may
        # also push a gauge along, which is safe to assume only if a slow fall would have shown.
        pushed = (idle >= 3 * _PATIENCE) & ((residual > 1000 * self.eps) | (residual < 1e-12))
        at_rounding = pushed | ((idle >= _PATIENCE) & (drift < residual * idle / 2))
        if self.tol is None:
            # The more steps it has needed, the slower it is, and the further it has yet to go.
            slowness = xp.maximum(steps.astype(residual.dtype) / 10, 1)
            done = (each * slowness <= self.eps**0.75) | (at_rounding & (residual <= self.accepted))
            converged = done | (residual * slowness <= self.accepted)
        else:
            converged = residual <= self.tol
            done = converged & ((each <= 100 * self.tol) | at_rounding)
        anchor = [own.where(own.asarray(idle > 0), *pair) for pair in zip(anchor, new, strict=True)]
        go_on = ~done & ~spent & xp.isfinite(residual)
        return _Progress(go_on, converged, steps, residual, record, idle, anchor, old, last.x)

    def iterated(
        self, backend: Backend, step: Map, watch: Map, x: Leaves, site: Array
    ) -> tuple[Leaves, FixedPointInfo]:
        first = watch(x)
        with backend.arithmetic(x[0]):  # So that an iteration may also converge to zero.
            floor = self.eps * reduce(backend.xp.maximum, (largest(y.ravel(), -1) for y in first))

        def advance(last: _Progress) -> _Progress:
            old, x = watch(last.x), step(last.x)
            new = watch(x)
            with backend.arithmetic(x[0]):
                return self._advanced(backend, last._replace(x=x), old, new, floor)

        zero, far = map(backend.steering, (np.int32(0), np.full((), np.inf, real_dtype(first[0]))))
        start = _Progress(np.True_, zero > 0, zero, far, far, zero, first, first, x)
        end = backend.while_loop(lambda last: last.go_on, advance, start)
        with backend.arithmetic(x[0]):
            numbers = end.steps, end.residual, end.converged, end.idle
            steps, residual, converged, idle = map(backend.xp.asarray, numbers)
            if self.warns and (not backend.can_raise or not converged):
                drift = change(*([*map(_invariant, leaves)] for leaves in (end.old, watch(end.x))))
                wanders = ~converged & (idle > 0) & (residual > 1e-3) & (drift < 1e-4 * residual)
                finite = backend.xp.isfinite(residual)
                slow = ~converged & ~wanders & finite
                due = (WANDERING, wanders), (UNCONVERGED, slow), (DIVERGED, ~finite)
                backend.warn(
                    [Finding.certain("fixed_point", *pair, residual) for pair in due], site
                )
        return end.x, FixedPointInfo(steps, residual, converged)

    def solved(
        self, backend: Backend, operator: Callable[[Array], Array], rhs: Array, site: Array
    ) -> Array:
        """For an `operator` on `packed` columns that is `1 − J`, or its transpose."""
        goal = self.eps ** (2 / 3) if self.tol is None else max(self.tol, 64 * self.eps)
        with backend.arithmetic(rhs):
            x, left, stalled = gmres(backend, operator, None, rhs, goal, self.max_steps)
            size = (left * inverse_size(safe_norm(rhs)))[0]
            # At a point that is not quite fixed, a little of the gauge is left, and unsolvable.
            allowed = backend.xp.where(stalled, self.inexactness, 0 * size + 10 * goal)
            missed = ~(size <= allowed) & backend.xp.isfinite(rhs).all()
            due = (SINGULAR, missed & stalled), (UNSOLVED, missed & ~stalled)
            if self.warns:
                backend.warn([Finding.certain("fixed_point", *pair, size) for pair in due], site)
        return x


def packed(leaves: Leaves) -> Array:
    """One real column. On complex arrays, a step is linear only over the real numbers."""
    parts = [part for x in leaves for part in ((x.real, x.imag) if is_complex(x) else (x,))]
    dtype = np.result_type(*(x.dtype for x in parts))
    return namespace(leaves[0]).concatenate(
        [x.reshape(x.size, 1).astype(dtype) for x in parts], axis=0
    )


def unpacked(column: Array, like: Leaves) -> Leaves:
    """The inverse of `packed`."""
    sizes = [x.size for x in like for _ in range(1 + is_complex(x))]
    parts = iter(namespace(column).split(column, [*accumulate(sizes)][:-1], axis=0))
    joined = (next(parts) + 1j * next(parts) if is_complex(x) else next(parts) for x in like)
    return [y.reshape(x.shape).astype(x.dtype) for x, y in zip(like, joined, strict=True)]
