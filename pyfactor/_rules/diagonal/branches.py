"""Roots, logarithms and powers of a diagonal matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..._backends import Array, Backend
from ..._core.matrix import conjugate, is_complex, masked, namespace, total
from ..._core.warnings import Finding
from ..common.base import Arrays, Derivative, Point
from ..common.checks import Findings
from ..functions.branches import Flaws, require_finite_exponent
from .entrywise import DiagonalRule


@dataclass(frozen=True)
class DiagonalPowerRule(DiagonalRule):
    """Takes the entries and, for `"any"`, an exponent for each matrix.

    `exponent` is that, or `"logarithm"`, or a number. An `int` has no branch.
    """

    exponent: float | str

    def is_checked_for(self, moving: Sequence[bool]) -> bool:
        return self.checked and moving[0]

    def _p(self, given: Arrays) -> Array:
        return given[0][..., None] if given else self.exponent

    def _bases(self, entries: Array) -> Array:
        """With 1 in place of 0, and on the upper side of the cut whatever the sign of a zero."""
        xp = namespace(entries)
        if is_complex(entries):
            flipped = (entries.imag == 0) & (xp.log(entries).imag < 0)
            entries = xp.where(flipped, entries.real.astype(entries.dtype), entries)
        return xp.where(entries == 0, 1, entries)

    def _flaws(self, entries: Array, given: Arrays, reached: Array) -> Flaws:
        p, zero = self._p(given), entries == 0
        never, branches = zero & False, not isinstance(p, int)
        negative = (entries.real < 0) & (entries == entries.real) & branches
        infinite = (
            zero if self.exponent == "logarithm" else zero & ((p.real <= 0) if branches else p < 0)
        )
        real, cut = (never, negative) if is_complex(entries) else (negative, never)
        flags = real, infinite, never, zero & reached & branches, cut & reached
        return Flaws(*(flag.any(axis=-1) for flag in flags))

    def _power(self, entries: Array, p: Array) -> Array:
        if isinstance(p, int):
            return entries**p
        return masked((entries != 0) | (p == 0), self._bases(entries) ** p)

    def evaluate(self, backend: Backend, entries: Array, *given: Array) -> tuple[Arrays, Flaws]:
        require_finite_exponent(backend, self.name, *given)
        if self.exponent == "logarithm":
            result = backend.xp.log(self._bases(entries))
        else:
            result = self._power(entries, self._p(given))
        flaws = self._flaws(entries, given, entries == entries)
        return (flaws.enforced(backend, self.name, result),), flaws

    def forward_findings(self, aux: Flaws) -> list[Finding]:
        return aux.of_result(self.name) if self.checked else []

    def _slopes(self, point: Point) -> list[Array]:
        """In the entries and in the exponent: `p xᵖ⁻¹` and `xᵖ log x`."""
        entries, *given = point.inputs
        if self.exponent == "logarithm":
            return [1 / entries]
        p, log = self._p(tuple(given)), namespace(entries).log
        slope = 0 * entries if self.exponent == 0 else p * self._power(entries, p - 1)
        return [slope, *(point.outputs[0] * log(self._bases(entries)) for _ in given)]

    def _findings(self, point: Point, arrays: Array | None) -> Findings:
        if arrays is not None:
            flaws = self._flaws(point.inputs[0], point.inputs[1:], arrays != 0)
            yield from flaws.of_derivative(self.name)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        moves = tangents[0], *(None if dp is None else dp[..., None] for dp in tangents[1:])
        terms = zip(self._slopes(point), moves, strict=True)
        moved = total(*(slope * dx for slope, dx in terms if dx is not None))
        return Derivative((moved,), self._findings(point, tangents[0]))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """The cotangent times the conjugate of each of the `_slopes`."""
        bar, *others = (conjugate(slope) * cotangents[0] for slope in self._slopes(point))
        bars = bar, *(x.sum(axis=-1) for x in others)
        return Derivative(bars, self._findings(point, cotangents[0]))
