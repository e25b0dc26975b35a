"""QR with column pivoting. The permutation is locally constant, so this is QR's rule behind it."""

from dataclasses import dataclass

from ..._algorithms.pivoting import pivoted_qr
from ..._backends import Array, Backend
from ..._core.matrix import take_columns
from ..._core.spectrum import stable_order
from ..common.base import Arrays, Factors, Named, Scaled
from ..common.checks import Check
from .triangular import QrRule


@dataclass(frozen=True)
class PivotedQrRule(QrRule):
    other_form = (
        "the reverse-mode gradient of a loss of the columns of q and the rows of r up to the rank "
        "alone or, if the loss contracts the new bond, svd_split and trunctol(rtol=...)"
    )

    def factor(
        self, backend: Backend, a: Array, scale: Array, *hints: Array
    ) -> tuple[Arrays, Array]:
        q, r, perm = pivoted_qr(backend, a, self.options.alg)
        return (q, r), perm

    def discrete(self, aux: Scaled) -> dict[str, Array]:
        return {"perm": aux.saved}

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        return super().push(at, take_columns(da, at.saved))

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`A Π = Q R` for the permutation `Π`, so `Ā` is the gradient of QR times `Πᵀ`."""
        gradient, check = super().pull(at, bars)
        return take_columns(gradient, stable_order(at.saved)), check
