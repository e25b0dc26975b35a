"""One truncation across the sectors of a symmetric tensor.

Away from the cut, each sector moves as a truncated SVD of its own, so equal values in different
sectors are harmless. Two things join the sectors: the error `E² = Σ w ‖A⊥‖²`, whose gradient is
`w A⊥/E`, and a cut between equal values, where the factors jump.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..._algorithms.fallback import may_hold
from ..._algorithms.sector_cut import Choice, choose
from ..._algorithms.stacking import envelope, joined
from ..._algorithms.truncated import Cut
from ..._backends import Array, Backend, backend_of
from ..._core.matrix import (
    adjoint,
    conjugate,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    inverse_size,
    largest,
    masked,
    norm,
    off_diagonal,
    per_column,
    per_matrix,
    project_out,
    reciprocal,
    safe_norm,
    take,
    total,
)
from ..._core.options import tolerances
from ..._core.spectrum import Resolution
from ..._core.truncation import Truncation, keeps_a_head, with_tolerances
from ..common.base import Arrays, Derivative, Named, Point, Rule, Scaled
from ..common.checks import Findings, Judge
from ..common.clusters import all_pairs
from ..common.noise import floors, typical_loss
from ..common.problems import CUT
from ..common.scaling import poisoned, scale_of, times_power
from .stack import SectorRule


class Joint(NamedTuple):
    stacks: tuple[Scaled, ...]
    choice: Choice | None  # `None` if we saw that rounding has decided nothing.
    scale: Array
    lossy: Array  # Whether more than rounding noise was discarded.


class _JointCut(NamedTuple):
    """Mostly in `steering` numbers: it takes a hundred operations on one short list of values."""

    finite: Array
    scale: Array
    error: Array
    lossy: Array
    choice: Choice


@dataclass(frozen=True)
class SectorsRule(Rule):
    """Takes each stack, then any guesses for those that iterate, then any tolerances.

    It outputs those of each stack's rule, then the error. The values of all sectors are listed with
    no padding, and in the `order` of the sectors, which are numbered through the stacks. So the
    strategy never sees the padding, and the stacks do not decide which of two equal values wins.
    """

    stacks: tuple[SectorRule, ...]
    order: tuple[int, ...]

    def _slots(self) -> list[tuple[int, int]]:
        """For each stack, the shape of an array over its values."""
        return [(len(own.shapes), min(envelope(own.shapes))) for own in self.stacks]

    def _places(self) -> Array:
        """Where each listed value is, if the arrays of all stacks are `joined`."""
        counts = [min(shape) for own in self.stacks for shape in own.shapes]
        starts = np.cumsum([0, *(k for sectors, k in self._slots() for _ in range(sectors))])
        return np.concatenate([starts[i] + np.arange(counts[i]) for i in self.order])

    def _weights(self) -> Array:
        """That of each listed value."""
        pairs = zip(self.stacks, self._slots(), strict=True)
        return np.concatenate([np.repeat(own.weights, k) for own, (_, k) in pairs])[self._places()]

    def _listed(self, backend: Backend, arrays: list[Array]) -> Array:
        """From `[..., sectors, values]` for each stack to one array over all values."""
        return joined(backend, arrays, arrays[0].ndim - 2)[..., backend.table(self._places())]

    def _per_stack(self, backend: Backend, mask: Array) -> list[Array]:
        """The inverse of `_listed`, for a mask. It is false on the padding."""
        xp, places, slots = backend.xp, self._places(), self._slots()
        sizes = [math.prod(shape) for shape in slots]
        index = np.full(sum(sizes), len(places))
        index[places] = np.arange(len(places))
        mask = xp.concatenate([mask, xp.zeros((*mask.shape[:-1], 1), dtype=bool)], axis=-1)
        parts = zip(np.split(index, np.cumsum(sizes)[:-1]), slots, strict=True)
        return [mask[..., xp.asarray(own.reshape(shape))] for own, shape in parts]

    def by_stack(self, outputs: Arrays) -> list[Named]:
        count = len(self.stacks[0].outputs)
        return [own.named(outputs[i * count :][:count]) for i, own in enumerate(self.stacks)]

    def points(self, point: Point) -> list[Point]:
        parts = zip(point.inputs, self.by_stack(point.outputs), point.aux.stacks, strict=False)
        return [Point((a,), own, aux, point.site) for a, own, aux in parts]

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return tuple(x if i < len(self.stacks) else None for i, x in enumerate(inputs))

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Joint]:
        xp, single, solved = backend.xp, self.stacks[0].single, []
        trunc, guesses = single.trunc, list(inputs[len(self.stacks) :])
        if single.takes_tolerances:
            trunc = with_tolerances(trunc, iter(xp.moveaxis(guesses.pop(), -1, 0)))
        for own, a in zip(self.stacks, inputs, strict=False):
            guess = [guesses.pop(0)] if guesses and own.route.iterative else []
            solved.append(backend.on_device(own.solve, a, *guess))
        finite, scale, error, lossy, choice = self._cut(backend, trunc, solved)
        keeps = map(xp.asarray, self._per_stack(backend_of(scale), choice.keep))
        cuts = [own.select(backend, *x) for own, *x in zip(self.stacks, solved, keeps, strict=True)]
        outputs = [*(x for own, _ in cuts for x in own), xp.asarray(error)]
        is_close = may_hold(choice.contested) or may_hold(choice.unstable)
        close = Choice(*map(xp.asarray, choice)) if is_close else None
        joint = Joint(tuple(aux for _, aux in cuts), close, xp.asarray(scale), xp.asarray(lossy))
        return tuple(poisoned(backend, x, finite) for x in outputs), joint

    def _cut(self, backend: Backend, trunc: Truncation, solved: list[Scaled]) -> _JointCut:
        parts = [y for x in solved for y in (x.scale, x.saved.spectrum.values, x.saved.tail)]
        if keeps_a_head(trunc, singular=True):  # A user's filter wants the user's kind of array.
            parts = backend.steering_all(*parts)
            backend = backend_of(parts[0]) if backend.can_raise else backend
        xp, tol = backend.xp, tolerances(self.options, parts[0].dtype)
        scales, spectra, tails = (parts[i::3] for i in range(3))
        values = [x * scale[..., None] for x, scale in zip(spectra, scales, strict=True)]
        values = self._listed(backend, values)
        finite = xp.concatenate([xp.asarray(x.finite) for x in solved], axis=-1).all(axis=-1)
        finite = finite & ~xp.isnan(values).any(axis=-1)
        values = masked(finite[..., None], values)
        scale = backend.on_device(scale_of, per_matrix(largest(values, -1)))[0]
        values = values / scale[..., None]

        weights, tail = self._weights(), self._tail(backend, tails, scales, scale)
        choice = choose(trunc, values, scale, tail, weights, tol)
        lost = masked(~choice.keep, values)
        worst = largest(lost, -1)
        roots, unit = xp.asarray(np.sqrt(weights), dtype=values.dtype), inverse_size(worst)
        error = scale * worst * xp.hypot(norm(roots * lost * unit[..., None], -1), tail * unit)
        lossy = ~Resolution(tol, largest(values, -1)).is_zero(lost).all(axis=-1)
        return _JointCut(finite, scale, error, lossy, choice)

    def _tail(
        self, backend: Backend, tails: list[Array], scales: list[Array], scale: Array
    ) -> Array:
        """The weighted norm of the values that no partial solver computed, over `scale`."""
        weighted = [
            tail
            * (unit / scale[..., None])
            * backend.xp.asarray(np.sqrt(own.weights), dtype=scale.dtype)
            for own, tail, unit in zip(self.stacks, tails, scales, strict=True)
            if own.route.iterative
        ]
        if not weighted:
            return backend.xp.zeros_like(scale)
        return safe_norm(per_column(backend.xp.concatenate(weighted, axis=-1)))

    def _error_slopes(self, backend: Backend, point: Point) -> Iterator[Array]:
        """`w/E` for each sector, with `E` in units of the joint scale."""
        xp, error = backend.xp, point.outputs[-1]
        inverse = reciprocal(error / point.aux.scale, point.aux.lossy)[..., None]
        return (inverse * xp.asarray(own.weights, dtype=error.dtype) for own in self.stacks)

    @staticmethod
    def _error_gradient(at: Point, slope: Array, scale: Array) -> Array:
        """`A⊥` of one stack, in units of the joint scale, times the `slope` of each sector."""
        own: Named = at.outputs
        rest = project_out(own.u, at.inputs[0] / per_matrix(scale[..., None]))
        return (rest - (rest @ adjoint(own.vh)) @ own.vh) * per_matrix(slope)

    def _findings(
        self,
        point: Point,
        excess: Array,
        given: Arrays,
        entries: int,
        unit: Array,
    ) -> Findings:
        """Whether the derivative has an `excess` at the joint cut.

        So many `entries` of the `given` (co)tangents are no padding.
        """
        tol = tolerances(self.options, excess.dtype)
        judge = Judge(self.name, self.stacks[0].other_form, tol, given, floors(tol, unit))
        judge.entries = max(entries, 1)
        return judge.excess(CUT, excess), judge.whenever(CUT, point.aux.choice.unstable)

    def _parting(self, backend: Backend, point: Point, tangents: list[Array]) -> Array:
        """How fast a tangent parts the contested values."""
        choice, rates, mixing = point.aux.choice, [], []
        stacks = point.aux.stacks, tangents, self._per_stack(backend, choice.contested)
        for aux, tangent, contested in zip(*stacks, strict=True):
            u, s, v = aux.saved.spectrum[:3]
            block = hermitian_part(adjoint(u) @ tangent @ v)
            rates.append(diagonal(block).real)
            pairs = all_pairs(contested) & off_diagonal(s.shape[-1], s)
            mixing.append(largest(masked(pairs, block)))
        rate = self._listed(backend, rates)
        apart = masked(choice.contested, rate - take(rate, choice.twin))
        return largest(joined(backend, [apart, *mixing], rate.ndim - 1), -1)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        scale, points, slopes = (
            point.aux.scale,
            self.points(point),
            self._error_slopes(backend, point),
        )
        given = [
            backend.xp.zeros_like(at.inputs[0]) if da is None else da
            for at, da in zip(points, tangents, strict=False)
        ]
        parts, errors = [], []
        for own, at, da, slope in zip(self.stacks, points, given, slopes, strict=True):
            parts.append(own.pushforward(backend, at, (da,)))
            terms = (conjugate(self._error_gradient(at, slope, scale)) * da).real
            errors.append(terms.sum(axis=(-3, -2, -1)))

        def at_cut() -> Findings:
            if point.aux.choice is None:
                return
            excess = self._parting(backend, point, backend.constant(given))
            entries = sum(math.prod(shape) for own in self.stacks for shape in own.shapes)
            whole, unit = joined(backend, given, scale.ndim), backend.xp.minimum(scale, 1)
            yield from self._findings(point, excess, (whole,), entries, unit)

        findings = chain(at_cut(), *(part.findings for part in parts))
        return Derivative((*(x for part in parts for x in part.arrays), total(*errors)), findings)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`Ā` is that of each stack by its own rule, plus `Ē w A⊥/E` for the joint error."""
        scale, error_bar = point.aux.scale, cotangents[-1]
        slopes: list[Array] = [None] * len(self.stacks)
        if error_bar is not None:
            slopes = [x * error_bar[..., None] for x in self._error_slopes(backend, point)]
        each = self.stacks, self.points(point), self.by_stack(cotangents), slopes
        stacks, parts, gradients = list(zip(*each, strict=True)), [], []
        for own, at, bars, slope in stacks:
            share, of_error = None, None
            if slope is not None:
                # A sector's own error has no derivative, but its checks must know of its weight.
                share = slope * (own.named(at.outputs).error / scale[..., None])
                of_error = self._error_gradient(at, slope, scale)
            parts.append(own.pullback(backend, at, bars._replace(error=share)))
            gradients.append(total(parts[-1].arrays[0], of_error))

        def at_cut() -> Findings:
            if point.aux.choice is None:
                return
            reached, sizes = [], []
            contested = self._per_stack(backend, point.aux.choice.contested)
            for (own, at, bars, slope), mask in zip(stacks, contested, strict=True):
                reach = _reach(own, *backend.constant((at, bars, slope, scale)))
                reached.append(masked(_at_stake(at.aux.saved, mask), reach))
                sizes.append(masked(at.aux.saved.kept, reach))
            excess = largest(joined(backend, reached, scale.ndim), -1)
            given = joined(backend, sizes + reached, scale.ndim), error_bar
            entries = 2 * sum(sum(own.widths) for own in self.stacks) + (error_bar is not None)
            unit = typical_loss(tolerances(self.options, scale.dtype), scale) / scale
            yield from self._findings(point, excess, given, entries, unit)

        hints = [None] * (len(point.inputs) - len(gradients))
        return Derivative((*gradients, *hints), chain(at_cut(), *(x.findings for x in parts)))


def _reach(sector: SectorRule, at: Point, bars: Named, slope: Array | None, scale: Array) -> Array:
    """The largest cotangent in each column of a stack, in the units of the gradient.

    What the error would give a value anyway, if it were discarded, does not count.
    """
    mask = at.aux.saved.kept
    kept, own = (getattr(x, sector.spectrum) for x in (at.outputs, bars))
    is_block = kept.ndim > mask.ndim
    if slope is not None:
        values = (diagonal(kept).real if is_block else kept) / per_matrix(scale)
        twins = values * slope[..., None]
        own = total(own, -(diagonal_matrix(twins) if is_block else twins))
    sizes = [None if own is None else largest(own if is_block else per_column(own), -2)]
    for name, axis in zip(sector.factors, (-2, -1), strict=True):
        if (bar := getattr(bars, name)) is not None:
            sizes.append(times_power(largest(bar, axis), scale, sector.degrees[name] - 1))
    return total(mask.astype(scale.dtype) * 0, *sizes)


def _at_stake(cut: Cut, contested: Array) -> Array:
    """The columns whose value is contested, and the padding that a contested one would fill."""
    xp, waiting = backend_of(contested).xp, (contested & cut.discarded).sum(axis=-1)[..., None]
    padding = xp.cumsum(~cut.kept, axis=-1) <= waiting
    return xp.where(cut.kept, take(contested, cut.index), padding)
