"""The judge of what a rule's checks measure: which excess counts, and which is rounding.

A derivative comes with a `Check`: a function that is given a `Judge` and yields findings. It is
called only if the checks are on, so a formula never asks whether they are.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ..._backends import Array, Backend, backend_of
from ..._core.matrix import largest_part, masked, norm, per_matrix, safe_norm, total
from ..._core.options import Tolerances
from ..._core.warnings import Finding, Problem
from .noise import Noise, evidence_above, evidence_of_signal, minor_noise
from .problems import worded

Findings: TypeAlias = Iterable[Finding]
Check: TypeAlias = Callable[["Judge"], Findings]


def all_of(*checks: Check) -> Check:
    """The checks, one after the other. `all_of()` checks nothing."""
    return lambda judge: (found for check in checks for found in check(judge))


def _relative(excess: Array, size: Array) -> Array:
    return excess / np.where(size > 0, size, 1)


def _measure_for(backend: Backend, matrices: list[Array]) -> Callable[[Array], Array]:
    """A norm for these matrices, of any size, and for all that is not negligible beside them."""
    if not matrices:
        return safe_norm
    xp, limits = backend.xp, np.finfo(matrices[0].dtype)
    size = reduce(xp.maximum, map(largest_part, matrices))
    if backend.can_raise:
        seen, edge = backend.steering(size), limits.max**0.125
        if ((seen == 0) | ((1 / edge < seen) & (seen < edge))).all():
            return norm  # No square leaves the range.
    size = xp.minimum(xp.maximum(size, limits.tiny * 16), limits.max / 16)
    return lambda x: norm(x * per_matrix(1 / size)) * size


class Judge:
    """Makes the findings of one pullback or pushforward, whose (co)tangents are `arrays`.

    An excess is raised if it is above `gauge_tol` times `size`, the norm of those arrays. It counts
    if it cannot be put down to the `noise`, which is weighed later, on the host. `name` is the
    public function, and `form` what a warning recommends in its place.
    """

    def __init__(
        self, name: str, form: str, tol: Tolerances, arrays: Iterable[Array | None], noise: Noise
    ) -> None:
        self._name, self._form, self.tol, self._noise = name, form, tol, noise
        self._backend, self._rank = backend_of(noise.numbers[0]), noise.numbers[0].ndim
        self._norms: dict[int, tuple[Array, Array]] = {}
        present = [x for x in arrays if x is not None]
        self._measure = _measure_for(self._backend, [*map(self._as_matrix, present)])
        self.size = total(*map(self._norm, present))
        # How many entries share the noise. A rule that pads its matrices states the true numbers.
        self.entries: Array = max(sum(math.prod(x.shape[self._rank :]) for x in present), 1)

    def _as_matrix(self, x: Array) -> Array:
        x, lacking = self._backend.constant(x), self._rank + 2 - x.ndim
        return x[(..., *[None] * lacking)] if lacking else x

    def _norm(self, x: Array) -> Array:
        """For each matrix. It is remembered beside `x`, which keeps that `id` from being reused."""
        if id(x) not in self._norms:
            self._norms[id(x)] = x, self._measure(self._as_matrix(x))
        return self._norms[id(x)][1]

    def finding(self, problem: Problem, raised: Array, size: Array) -> Finding:
        """For a `problem` that is due wherever it is `raised`, and has that `size`."""
        return Finding.certain(self._name, worded(problem, self._form, self.tol), raised, size)

    def whenever(self, problem: Problem, raised: Array) -> Finding:
        """For a `problem` that is due wherever it is `raised`, however small the (co)tangents."""
        return self.finding(problem, raised, raised)

    def excess(
        self,
        problem: Problem,
        excess: Array,
        *,
        size: Array | None = None,
        tolerance: float | None = None,
    ) -> Finding:
        """For a `problem` of a matrix with ties or zeros. `excess` is its largest entry.

        Such a problem can spoil the whole derivative, so it passes only if the whole (co)tangent
        looks like rounding. A `tolerance` replaces `gauge_tol`, and nothing is then overlooked
        as minor. NaN is loud by itself.
        """
        share = self.tol.gauge if tolerance is None else tolerance
        entries, find_floors = self.entries, self._noise.floors

        def weigh(excess: Array, size: Array, whole: Array, *noise: Array) -> tuple[Array, Array]:
            floors = find_floors(*noise)
            minor = minor_noise(floors, size) / entries**0.5 if tolerance is None else 0
            evidence = evidence_of_signal(floors.degeneracy, whole)
            return masked(excess > share * size + minor, evidence), _relative(excess, size)

        size = self.size if size is None else size
        return self._weighed(problem, excess > share * size, weigh, excess, size, self.size)

    def torque(self, problem: Problem, torque: Array, *terms: tuple[Array, Array]) -> Finding:
        """For a loss that depends on the gauge. The matrix `torque` is its slope along the gauge.

        If it sums products of a factor and a cotangent, `terms` pairs the 2-norm of each such
        factor with that cotangent. They say how large the torque could have been.
        """
        share, find_floors = self.tol.gauge, self._noise.floors

        def weigh(excess: Array, size: Array, *noise: Array) -> tuple[Array, Array]:
            floors = find_floors(*noise)
            raised = excess > share * size + minor_noise(floors, size)
            return masked(raised, evidence_above(floors.gauge, excess)), _relative(excess, size)

        size = total(*(weight * self._norm(bar) for weight, bar in terms if bar is not None))
        excess, size = self._norm(torque), self.size if size is None else size
        return self._weighed(problem, excess > share * size, weigh, excess, size)

    def _weighed(self, problem: Problem, raised: Array, weigh: Any, *numbers: Array) -> Finding:
        problem = worded(problem, self._form, self.tol)
        return Finding(self._name, problem, raised, (*numbers, *self._noise.numbers), weigh)

    def if_any(self, flags: Array, excess: Callable[[], Array]) -> Array:
        """`excess()`, which is costly, and is known to be zero unless one of the `flags` holds."""
        backend = self._backend
        return backend.cond(backend.any(flags), excess, lambda: backend.xp.zeros_like(self.size))
