"""The singular value decomposition, `A = U diag(s) Vᴴ`, compact or truncated.

Write `dU = U Ωᵤ + X` and `dV = V Ωᵥ + Y`, where the rotations `Ω` are anti-Hermitian, and `X` and
`Y` lie outside the kept spaces. Then `M = UᴴdA V` is `Ωᵤ S + dS − S Ωᵥ`. The Hermitian part of
that equation fixes `ds` and `Ωᵤ + Ωᵥ`, and the anti-Hermitian part fixes `Ωᵤ − Ωᵥ`. With the
inverse gaps `Fᵢⱼ = 1/(sⱼ − sᵢ)` and the inverse sums `Gᵢⱼ = 1/(sⱼ + sᵢ)`,

    ds = diag herm M,    Ωᵤ = F∘herm M + G∘skew M,    Ωᵥ = F∘herm M − G∘skew M.

Reference: `svd_pullback!` and `svd_trunc_pullback!` in MatrixAlgebraKit.jl, src/pullbacks/svd.jl.
"""

from dataclasses import dataclass
from functools import partial

from ..._algorithms.fallback import may_hold
from ..._algorithms.svd import singular_values, svd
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
    masked,
    off_diagonal,
    overlap,
    per_column,
    project_out,
    reciprocal,
    total,
)
from ..._core.spectrum import Resolution
from ..._core.warnings import Problem
from ..common.base import Arrays, Factors, MatrixRule, Named
from ..common.checks import Check, Findings, Judge, all_of
from ..common.clusters import (
    all_pairs,
    best_inverse_gaps,
    check_clusters,
    check_near_ties,
    check_null_vectors,
    check_phases,
    check_splitting,
    unless_empty,
)
from ..common.complement import SingularComplement, assemble
from ..common.problems import NULL_VALUES, NULL_VECTORS
from ..common.truncated import TruncatedRule


@dataclass(frozen=True)
class KeptTriplets:
    """The derivative inside the kept spaces. `pivots` is `None` where the phases are free."""

    resolution: Resolution
    u: Array
    s: Array
    v: Array
    kept: Array
    pivots: Array | None

    def _inverses(self) -> tuple[Array, Array | None, Array, Array | None]:
        """`F` and the mask of the ties other than zeros, then `G` and the mask of two zeros."""
        resolution, s, pairs = self.resolution, self.s, all_pairs(self.kept)
        distinct, zero = pairs & off_diagonal(s.shape[-1], s), self.kept & resolution.is_zero(s)
        tied = unless_empty(distinct & resolution.equal(s, s))
        null = all_pairs(zero) if may_hold(zero) else None
        gaps = resolution.inverse_gaps(s, s, distinct, tied)
        tied = tied if tied is None or null is None else tied & ~null
        return gaps, tied, resolution.inverse_sums(s, s, pairs, null), null

    def push(self, block: Array, x: Array | None, y: Array | None) -> tuple[Arrays, Check]:
        """`du, ds, dvh`, from the `block` `M` and the outside parts."""
        even, odd = hermitian_part(block), antihermitian_part(block)
        gaps, tied, sums, null = self._inverses()
        du = total(self.u @ (gaps * even + sums * odd), x)
        dv = total(self.v @ (gaps * even - sums * odd), y)
        if self.pivots is not None:
            drift = phase_drift(self.u, self.pivots, du)
            du, dv = du - self.u * drift, dv - self.v * drift

        def check(judge: Judge) -> Findings:
            yield from check_splitting(judge, tied, even)
            if null is not None:
                yield judge.excess(NULL_VALUES, largest(masked(null, block)))

        return (du, diagonal(even).real, adjoint(dv)), check

    def before_gauge(self, u_bar: Array | None, v_bar: Array | None) -> Array | None:
        """`Ū`, as the cotangent of vectors whose phases are not yet fixed."""
        if self.pivots is None or (u_bar is None and v_bar is None):
            return u_bar
        return total(u_bar, phase_cotangent(self.pivots, (self.u, u_bar), (self.v, v_bar)))

    def pull(
        self, u_overlap: Array, s_bar: Array, v_overlap: Array, x: Array, y: Array
    ) -> tuple[Array, Check]:
        """`M̄`, from the overlaps `Kᵤ = UᴴŪ` and `Kᵥ = VᴴV̄`.

        Pair each of `ds`, `Ωᵤ` and `Ωᵥ` with its cotangent, and collect what multiplies `M`:

            M̄ = diag s̄ + F∘skew(Kᵤ + Kᵥ) + G∘skew(Kᵤ − Kᵥ),    Ā = (U M̄ + X̃) Vᴴ + U Ỹᴴ.

        Any argument may be `None`. With no overlap, `M̄` is the vector `s̄`. The outside parts only
        serve the checks. `Ū` comes from `before_gauge`.
        """
        gaps, tied, sums, null = self._inverses()
        together = total(u_overlap, v_overlap)
        if together is None:
            block_bar = s_bar
        else:
            even = antihermitian_part(together)
            odd = antihermitian_part(total(u_overlap, None if v_overlap is None else -v_overlap))
            best = best_inverse_gaps(self.s, gaps, tied, together, s_bar)
            block_bar = total(best * even + sums * odd, diagonal_matrix(s_bar))

        def check(judge: Judge) -> Findings:
            yield from check_clusters(judge, tied, together, s_bar)
            if s_bar is not None and null is not None:
                yield judge.excess(NULL_VALUES, largest(masked(diagonal(null), s_bar), -1))
            if together is None:
                return
            yield from check_null_vectors(judge, null, u_overlap, v_overlap)
            yield from check_near_ties(judge, self.resolution.top, together, gaps, block_bar, x, y)
            if self.pivots is None:
                yield from check_phases(judge, even)

        return block_bar, check


@dataclass(frozen=True)
class SvdRule(MatrixRule):
    """Nothing is discarded, so only the longer side has an outside part: `X` for a tall matrix."""

    kind = "svd"
    degrees = {"u": 0, "s": 1, "vh": 0}
    values_output = "s"
    other_form = "svd_split or left_polar"

    def factor(
        self, backend: Backend, a: Array, scale: Array, *hints: Array
    ) -> tuple[Arrays, Array]:
        u, s, vh = svd(backend, a, self.options.alg)
        pivots, u, v = in_gauge(self.options, u, adjoint(vh))
        return (u, s, adjoint(v)), pivots

    def values(self, backend: Backend, a: Array) -> Array:
        return singular_values(backend, a, self.options.alg)

    def _triplets(self, at: Factors) -> KeptTriplets:
        u, s, vh = at.outputs
        resolution = Resolution(at.tol, largest(at.backend.constant(s), -1))
        pivots = at.saved if phases_turn(self.options, u) else None
        kept = at.backend.xp.ones(s.shape, dtype=bool)
        return KeptTriplets(resolution, u, s, adjoint(vh), kept, pivots)

    @staticmethod
    def _divided(triplets: KeptTriplets, outside: Array, problem: Problem) -> tuple[Array, Check]:
        """`outside / s`. It is a `problem` if the column of a zero value is not zero."""
        zero = triplets.resolution.is_zero(triplets.s)

        def check(judge: Judge) -> Findings:
            if may_hold(zero):
                yield judge.excess(problem, largest(masked(per_column(zero), outside)))

        return outside * per_column(reciprocal(triplets.s, ~zero)), check

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        """`X = (1 − UUᴴ) dA V / s` and `Y = (1 − VVᴴ) dAᴴ U / s`."""
        triplets, (rows, columns) = self._triplets(at), da.shape[-2:]
        u, v = triplets.u, triplets.v
        image, x, y, outside = da @ v, None, None, all_of()
        if rows > columns:
            x, outside = self._divided(triplets, project_out(u, image), NULL_VALUES)
        if columns > rows:
            y, outside = self._divided(triplets, project_out(v, adjoint(da) @ u), NULL_VALUES)
        moved, inside = triplets.push(adjoint(u) @ image, x, y)
        return moved, all_of(outside, inside)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`KeptTriplets.pull`, with `X̃ = (1 − UUᴴ) Ū / s` and `Ỹ = (1 − VVᴴ) V̄ / s`."""
        triplets, v_bar = self._triplets(at), adjoint(bars.vh)
        u, v, x, y, outside = triplets.u, triplets.v, None, None, all_of()
        u_bar = triplets.before_gauge(bars.u, v_bar)
        u_overlap, v_overlap = overlap(u, u_bar), overlap(v, v_bar)
        if u_bar is not None and u.shape[-2] > u.shape[-1]:
            x, outside = self._divided(triplets, u_bar - u @ u_overlap, NULL_VECTORS)
        if v_bar is not None and v.shape[-2] > v.shape[-1]:
            y, outside = self._divided(triplets, v_bar - v @ v_overlap, NULL_VECTORS)
        m_bar, inside = triplets.pull(u_overlap, bars.s, v_overlap, x, y)
        return assemble(u, v, m_bar, x, y), all_of(outside, inside)


@dataclass(frozen=True)
class TruncatedSvdRule(TruncatedRule):
    """`X` and `Y` solve the Sylvester equations of common/complement.py."""

    kind = "svd"
    degrees = {"u": 0, "s": 1, "vh": 0, "error": 1}
    other_form = "svd_split"

    def arranged(self, backend: Backend, kept: Truncated) -> Arrays:
        return kept.left, kept.values, adjoint(kept.right), kept.error

    def _parts(self, at: Factors) -> tuple[KeptTriplets, SingularComplement]:
        u, s, vh, _ = at.outputs
        pivots = at.saved.pivots if phases_turn(self.options, u) else None
        return (
            KeptTriplets(self.resolution(at), u, s, adjoint(vh), at.saved.kept, pivots),
            self.complement(at, SingularComplement, u, diagonal_matrix(s), adjoint(vh)),
        )

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        triplets, complement = self._parts(at)
        m, images = complement.seen(da)
        (x, y), outside = complement.solve(*images)
        (du, ds, dvh), inside = triplets.push(m, x, y)
        cut = partial(complement.check_tangent, da=da, moved=ds, zeros=False)
        return (du, ds, dvh, self.error_tangent(complement, da)), all_of(outside, inside, cut)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`KeptTriplets.pull` `with_error`, with `X̃, Ỹ` solved for `R = Ū`, `T = V̄`."""
        triplets, complement = self._parts(at)
        given = bars.u, bars.s, adjoint(bars.vh)
        u_bar, s_bar, v_bar = (self.without_padding(at, bar) for bar in given)
        u_bar = triplets.before_gauge(u_bar, v_bar)
        (x, y), outside = complement.solve(u_bar, v_bar)
        u_overlap, v_overlap = overlap(triplets.u, u_bar), overlap(triplets.v, v_bar)
        m_bar, inside = triplets.pull(u_overlap, s_bar, v_overlap, x, y)
        gradient = complement.gradient(m_bar, x, y)

        def cut(judge: Judge) -> Findings:
            weights = diagonal_matrix(s_bar)
            return complement.check_cotangent(judge, weights, bars.error, zeros=False)

        return self.with_error(gradient, complement, bars.error), all_of(outside, cut, inside)
