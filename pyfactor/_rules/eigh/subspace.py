"""An invariant subspace of a Hermitian matrix, `A P = P B`, with no basis singled out.

A unitary on the new bond turns `P` and `B` together, so we may choose the derivative that does not
rotate `P` within its span, `PᴴdP = 0`. The whole kept block of the tangent then flows into the
matrix `B`, and only gaps between kept and discarded values are divided by.

References: Francuz, Schuch and Vanhecke, arXiv:2311.11894, for the use of the gauge, and
`eigh_trunc_pullback!` in MatrixAlgebraKit.jl, src/pullbacks/eigh.jl, for `X`.
"""

from dataclasses import dataclass
from functools import partial

from ..._algorithms.maps import LowRank
from ..._algorithms.truncated import Truncated
from ..._backends import Array, Backend
from ..._core.matrix import (
    adjoint,
    antihermitian_part,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    masked,
    overlap,
    total,
)
from ..._core.truncation import leading_end
from ..common.base import Arrays, Factors, Named
from ..common.checks import Check, Findings, Judge, all_of
from ..common.clusters import all_pairs
from ..common.complement import HermitianComplement
from ..common.problems import BOND_BASIS
from ..common.truncated import TruncatedRule


@dataclass(frozen=True)
class EighSubspaceRule(TruncatedRule):
    kind = "eigh"
    degrees = {"p": 0, "b": 1, "error": 1}
    hermitian = pulls_hermitian = True
    other_form = "eigh_trunc"

    @property
    def _ties_at_zero(self) -> bool:
        """Zeros that fill up a rank are padding. At another end, zero is a value like any other."""
        return leading_end(self.trunc) != "largest_magnitude"

    def arranged(self, backend: Backend, kept: Truncated) -> Arrays:
        return kept.right, diagonal_matrix(kept.values).astype(kept.right.dtype), kept.error

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        """Inside the span of `P`, `dA P + A dP = dP B + P dB` says that `dB = PᴴdA P`.

        Outside, it is the Sylvester equation of common/complement.py, whose solution `X` is `dP`.
        """
        p, b, _ = at.outputs
        complement = self.complement(at, HermitianComplement, p, b, p)
        image = da @ p
        (dp, solved), db = complement.solve(image), hermitian_part(adjoint(p) @ image)
        cut = partial(
            complement.check_tangent, da=da, moved=diagonal(db).real, zeros=self._ties_at_zero
        )
        return (dp, db, self.error_tangent(complement, da)), all_of(cut, solved)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`Ā = herm((P B̄ + X̃) Pᴴ) + Ē A⊥/E`, with `X̃` solved for `R = P̄`, and `E` the error."""
        (p, b, _), pairs = at.outputs, all_pairs(at.saved.kept)
        complement = self.complement(at, HermitianComplement, p, b, p)
        p_bar = self.without_padding(at, bars.p)
        b_bar = 0 * b if bars.b is None else hermitian_part(masked(pairs, bars.b))
        x, solved = complement.solve(p_bar)
        gradient = LowRank(total(p @ b_bar, x), p).hermitian_part()

        def check(judge: Judge) -> Findings:
            yield from solved(judge)
            # The loss's derivative along P → PG, B → GᴴBG.
            commutator = b_bar * (complement.values[..., None] - complement.values[..., None, :])
            torque = antihermitian_part(total(overlap(p, p_bar), commutator))
            yield judge.torque(BOND_BASIS, torque, (1, p_bar), (complement.resolution.top, b_bar))
            yield from complement.check_cotangent(
                judge, b_bar, bars.error, zeros=self._ties_at_zero
            )

        return self.with_error(gradient, complement, bars.error), check
