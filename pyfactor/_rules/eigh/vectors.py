"""The Hermitian eigendecomposition, `A = V diag(w) Vᴴ`, whole or truncated.

Write `dV = V Ω + X`, with `Ω` anti-Hermitian and `X` outside the kept space. Then `M = VᴴdA V` is
`Ω W − W Ω + dW`. Its diagonal is `dw`, and off the diagonal `Ω = F∘M`, with the inverse gaps
`Fᵢⱼ = 1/(wⱼ − wᵢ)`. `X` is zero unless there is a truncation; see common/complement.py.

Reference: `eigh_pullback!` and `eigh_trunc_pullback!` in MatrixAlgebraKit.jl's src/pullbacks.
"""

from dataclasses import dataclass
from functools import partial

from ..._algorithms.eigen import eigh, hermitian_values
from ..._algorithms.maps import LowRank
from ..._algorithms.truncated import Truncated
from ..._backends import Array, Backend
from ..._core.gauge import in_gauge, phase_cotangent, phase_drift, phases_turn
from ..._core.matrix import (
    adjoint,
    antihermitian_part,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    largest,
    overlap,
    per_column,
    total,
)
from ..._core.spectrum import Resolution
from ..common.base import Arrays, Factors, MatrixRule, Named
from ..common.checks import Check, Findings, Judge, all_of
from ..common.clusters import (
    best_inverse_gaps,
    check_clusters,
    check_near_ties,
    check_phases,
    check_splitting,
    distinct_pairs,
    unless_empty,
)
from ..common.complement import HermitianComplement
from ..common.truncated import TruncatedRule


@dataclass(frozen=True)
class KeptEigenpairs:
    """The derivative inside the kept space. `pivots` is `None` where the phases are free."""

    resolution: Resolution
    w: Array
    v: Array
    kept: Array
    pivots: Array | None

    def gaps(self) -> tuple[Array, Array | None]:
        """`F`, and the mask of the ties, where it is zero."""
        pairs = distinct_pairs(self.kept)
        tied = unless_empty(pairs & self.resolution.equal(self.w, self.w))
        return self.resolution.inverse_gaps(self.w, self.w, pairs, tied), tied

    def push(self, image: Array, outside: Array | None = None) -> tuple[Arrays, Check]:
        """`dw, dv`, from `image = dA V` and the part of `dV` that lies `outside`."""
        block = hermitian_part(adjoint(self.v) @ image)
        inverse, tied = self.gaps()
        dv = total(self.v @ (inverse * block), outside)
        if self.pivots is not None:
            dv = dv - self.v * phase_drift(self.v, self.pivots, dv)
        return (diagonal(block).real, dv), lambda judge: check_splitting(judge, tied, block)

    def before_gauge(self, v_bar: Array | None) -> Array | None:
        """`V̄`, as the cotangent of vectors whose phases are not yet fixed."""
        if v_bar is None or self.pivots is None:
            return v_bar
        return v_bar + phase_cotangent(self.pivots, (self.v, v_bar))

    def pull(self, w_bar: Array, v_bar: Array, outside: Array = None) -> tuple[Array, Check]:
        """`V M̄ + X̃`, for `Ā = herm((V M̄ + X̃) Vᴴ)`. What multiplies `M` in the loss is

            M̄ = diag w̄ + F∘skew(VᴴV̄).

        Any argument may be `None`. `V̄` comes from `before_gauge`.
        """
        (inverse, tied), k = self.gaps(), overlap(self.v, v_bar)
        if k is None:
            inside = self.v * per_column(0 * self.w if w_bar is None else w_bar)
        else:
            best = best_inverse_gaps(self.w, inverse, tied, k, w_bar)
            block_bar = total(best * antihermitian_part(k), diagonal_matrix(w_bar))
            inside = self.v @ block_bar

        def check(judge: Judge) -> Findings:
            yield from check_clusters(judge, tied, k, w_bar)
            if k is None:
                return
            if self.pivots is None:
                yield from check_phases(judge, k)
            yield from check_near_ties(judge, self.resolution.top, k, inverse, block_bar, outside)

        return total(inside, outside), check


@dataclass(frozen=True)
class EighRule(MatrixRule):
    kind = "eigh"
    degrees = {"w": 1, "v": 0}
    values_output = "w"
    hermitian = True
    other_form = "eigh_subspace or eigh_function"

    def factor(
        self, backend: Backend, a: Array, scale: Array, *hints: Array
    ) -> tuple[Arrays, Array]:
        w, v = eigh(backend, a)
        pivots, v = in_gauge(self.options, v)
        return (w, v), pivots

    def values(self, backend: Backend, a: Array) -> Array:
        return hermitian_values(backend, a)

    def resolution(self, at: Factors) -> Resolution:
        return Resolution(at.tol, largest(at.backend.constant(at.outputs.w), -1))

    def _pairs(self, at: Factors) -> KeptEigenpairs:
        (w, v), resolution = at.outputs, self.resolution(at)
        pivots = at.saved if phases_turn(self.options, v) else None
        return KeptEigenpairs(resolution, w, v, at.backend.xp.ones(w.shape, dtype=bool), pivots)

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        return self._pairs(at).push(da @ at.outputs.v)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`Ā = V M̄ Vᴴ`, with the `M̄` of `KeptEigenpairs.pull`."""
        pairs = self._pairs(at)
        image, check = pairs.pull(bars.w, pairs.before_gauge(bars.v))
        return image @ adjoint(pairs.v), check


@dataclass(frozen=True)
class TruncatedEighRule(TruncatedRule):
    kind = "eigh"
    degrees = {"w": 1, "v": 0, "error": 1}
    hermitian = pulls_hermitian = True
    other_form = "eigh_subspace"

    def arranged(self, backend: Backend, kept: Truncated) -> Arrays:
        return kept.values, kept.right, kept.error

    def _parts(self, at: Factors) -> tuple[KeptEigenpairs, HermitianComplement]:
        w, v, _ = at.outputs
        pivots = at.saved.pivots if phases_turn(self.options, v) else None
        return (
            KeptEigenpairs(self.resolution(at), w, v, at.saved.kept, pivots),
            self.complement(at, HermitianComplement, v, diagonal_matrix(w), v),
        )

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        pairs, complement = self._parts(at)
        image = da @ pairs.v
        x, outside = complement.solve(image)
        (dw, dv), inside = pairs.push(image, x)
        cut = partial(complement.check_tangent, da=da, moved=dw, zeros=True)
        return (dw, dv, self.error_tangent(complement, da)), all_of(outside, inside, cut)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`Ā = herm((V M̄ + X̃) Vᴴ) + Ē A⊥/E`, with `X̃` solved for `R = V̄`, and `E` the error."""
        pairs, complement = self._parts(at)
        w_bar, v_bar = (self.without_padding(at, bar) for bar in (bars.w, bars.v))
        v_bar = pairs.before_gauge(v_bar)
        x, outside = complement.solve(v_bar)
        image, inside = pairs.pull(w_bar, v_bar, x)
        gradient = self.with_error(LowRank(image, pairs.v).hermitian_part(), complement, bars.error)

        def cut(judge: Judge) -> Findings:
            weights = diagonal_matrix(w_bar)
            return complement.check_cotangent(judge, weights, bars.error, zeros=True)

        return gradient, all_of(outside, cut, inside)
