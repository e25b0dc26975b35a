"""A fixed point under PyTorch: a loop with no history, and Newton steps that give it one.

The step `x + (1 − J)⁻¹ (f(x, θ) − x)` is zero at the fixed point, but has the right derivative in
`θ`. As in `TorchBackend.linear_solve`, each further one makes one more order exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._algorithms.fixed_point import FixedPointInfo, Leaves, change, packed, unpacked
from .._backends import Array
from .._calls.pinning import pinned
from .._calls.stepping import Stepping
from .array import Wrapped, bare, is_inexact
from .closures import require_no_closure, tensors_among
from .formula import Formula, Linear, Map, Tensors, or_zeros

_STEP = "fixed_point: step"


def _mapped(function: Map, marker: Tensor, tensors: Tensors) -> Tensors:
    """The user's step takes no batch, so this loops over the axes that `vmap` gave the `marker`."""
    if not marker.ndim:
        return function(tensors)
    results = [_mapped(function, own, rest) for own, *rest in zip(marker, *tensors, strict=True)]
    return [*map(torch.stack, zip(*results, strict=True))]


def _transposed(ys: Tensors, xs: Tensors, graph: bool = False) -> Map:
    """The adjoint of the recorded derivative of `ys` in `xs`, to be used many times."""

    def apply(bars: Tensors) -> Tensors:
        used = [(y, bar) for y, bar in zip(ys, bars, strict=True) if y.requires_grad]
        found: Any = [None] * len(xs)
        if used:
            outputs, given = zip(*used, strict=True)
            found = torch.autograd.grad(outputs, xs, given, True, graph, allow_unused=True)
        return or_zeros(found, xs)

    return apply


@dataclass(frozen=True, eq=False)
class _Problem:
    """Its methods take the `count` tensors of the state, and then those of the parameters."""

    stepping: Stepping
    count: int
    params: Callable[[Tensors], Any]
    require_same_step: Callable[[], None]

    def _step(self, x: Tensors, parameters: Tensors, checked: bool = True) -> Tensors:
        self.require_same_step()
        return [
            *map(bare, self.stepping.step([*map(Wrapped, x)], self.params(parameters), checked))
        ]

    def iterated(self, tensors: Tensors) -> Tensors:
        own, (x, parameters) = self.stepping, (tensors[: self.count], tensors[self.count :])

        def step(x: Leaves) -> Leaves:
            return [*map(Wrapped, self._step([*map(bare, x)], parameters))]

        found, info = own.iteration.iterated(
            own.backend, step, own.watch, [*map(Wrapped, x)], own.site
        )
        with torch.enable_grad():  # The last step may use a tensor that the first did not.
            require_no_closure(
                _STEP, [*map(bare, step([Wrapped(bare(x).detach()) for x in found]))]
            )
        return [*map(bare, (*found, *info))]

    def _solved(self, point: Tensors, parameters: Tensors, flip: bool, rhs: Tensors) -> Tensors:
        """For `1 − J` or, with `flip`, its adjoint."""
        own = self.stepping
        if not any(map(torch.any, rhs)):
            return rhs
        with torch.enable_grad(), own.backend.arithmetic(None):
            xs = [x.detach().requires_grad_(is_inexact(x)) for x in point]
            ys = [*filter(is_inexact, self._step(xs, [p.detach() for p in parameters], False))]
            xs = [*filter(is_inexact, xs)]
            times = _transposed(ys, xs, graph=not flip)
            if not flip:
                bars = [torch.zeros_like(y, requires_grad=True) for y in ys]
                times = _transposed(times(bars), bars)

        like = [*map(Wrapped, rhs)]

        def operator(dx: Array) -> Array:
            return dx - packed([*map(Wrapped, times([*map(bare, unpacked(dx, like))]))])

        return [
            *map(
                bare,
                unpacked(own.iteration.solved(own.backend, operator, packed(like), own.site), like),
            )
        ]

    def _require_unchanged(self, point: Tensors, new: Tensors, residual: Tensor) -> None:
        own = self.stepping
        old, found = (own.watch([Wrapped(x.detach()) for x in xs]) for xs in (point, new))
        if change(old, found) > 100 * float(residual) + own.iteration.inexactness:
            raise RuntimeError(
                "fixed_point: step has changed since the forward pass. If it reads a variable that "
                "is set again, as in a loop, pass that among the params"
            )

    def followed(self, depth: int, tensors: Tensors) -> Tensors:
        """The fixed point, exact to `depth` orders in the parameters. The residual comes last."""
        point, parameters, residual = tensors[: self.count], tensors[self.count : -1], tensors[-1]
        floats = [i for i, x in enumerate(point) if is_inexact(x)]
        solves = (partial(self._solved, point, parameters, flip) for flip in (False, True))
        # With this zero, the solution meets the checks even where no parameter lies behind them.
        nothing = sum(p.flatten()[:0].real.sum() for p in parameters if p.requires_grad)
        solve, solve_adjoint = solves
        x = [
            leaf + torch.as_tensor(nothing).to(leaf) if is_inexact(leaf) else leaf for leaf in point
        ]
        for remaining in reversed(range(depth)):
            new = self._step(x, parameters, checked=not remaining)
            self._require_unchanged(point, new, residual)
            changes = (new[i] - x[i] for i in floats)
            steps = Linear.apply(solve, solve_adjoint, *(y - y.detach() for y in changes))
            for i, step in zip(floats, steps, strict=True):
                x[i] = x[i] + step
        return x


def fixed_point(stepping: Stepping, start: Leaves, params: Any) -> tuple[Leaves, FixedPointInfo]:
    """As `Runner.fixed_point`. Derivatives reach the tensors among the `params`."""
    tensors, rebuilt = tensors_among(params)
    problem = _Problem(stepping, len(start), rebuilt, pinned(_STEP, stepping.function))
    plain = rebuilt([p.detach() for p in tensors])
    require_no_closure(_STEP, [*map(bare, stepping.step(start, plain))])
    arithmetic, marker = partial(stepping.backend.arithmetic, None), torch.zeros(())
    iterate = Formula(lambda _, xs: _mapped(problem.iterated, xs[0], xs[1:]), arithmetic)
    *x, steps, residual, converged = iterate(
        marker, *map(bare, start), *(p.detach() for p in tensors)
    )
    follow = Formula(
        lambda depth, xs: _mapped(partial(problem.followed, depth), xs[-1], xs), arithmetic
    )
    found = follow(*x, *tensors, residual)
    return [*map(Wrapped, found)], FixedPointInfo(*map(Wrapped, (steps, residual, converged)))
