"""QR for code that does not say whether its loss depends on the gauge.

Where `R` is well conditioned this is the rule of `qr_compact`, which is exact for every loss.
Elsewhere it is that of `left_orth`, which is exact for those that contract the new bond.
"""

from dataclasses import dataclass

from ..._algorithms.fallback import may_hold
from ..._backends import Array
from ..._core.matrix import diagonal, largest, masked, per_matrix, total
from ..common.base import Arrays, Factors, Named
from ..common.checks import Check, all_of
from .orth import OrthRule
from .triangular import QrRule


def _ill_conditioned(at: Factors) -> Array:
    r = at.backend.constant(at.outputs.r)
    pivots = diagonal(r).real
    clear = pivots > at.tol.eps ** (1 / 3) * largest(r[..., : pivots.shape[-1]], -2)
    return per_matrix(~clear.all(axis=-1))


def _shares(ill: Array, x: Array | None) -> tuple[Array | None, Array | None]:
    """`x` for the matrices that are well conditioned, and for the others."""
    return (None, None) if x is None else (masked(~ill, x), masked(ill, x))


@dataclass(frozen=True)
class QrOrOrthRule(QrRule):
    other_form = "a matrix of full rank whose leading square block is well conditioned"

    def _as_orth(self, at: Factors) -> tuple[OrthRule, Factors]:
        orth = OrthRule(self.name, self.options)
        return orth, at._replace(outputs=orth.named(at.outputs))

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        if not may_hold(ill := _ill_conditioned(at)):
            return super().push(at, da)
        (good, bad), (orth, at_orth) = _shares(ill, da), self._as_orth(at)
        (first, as_orth), (second, as_qr) = orth.push(at_orth, bad), super().push(at, good)
        return tuple(map(total, first, second)), all_of(as_orth, as_qr)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`Ā` is the sum of the two rules', each of which gets zeros for the other's matrices."""
        if not may_hold(ill := _ill_conditioned(at)):
            return super().pull(at, bars)
        good, bad = zip(*(_shares(ill, bar) for bar in bars), strict=True)
        orth, at_orth = self._as_orth(at)
        first, as_orth = orth.pull(at_orth, orth.named(bad))
        second, as_qr = super().pull(at, self.named(good))
        return first + second, all_of(as_orth, as_qr)
