"""The complex Schur form, `A = Z T Zᴴ`.

With `M = ZᴴdA Z` and `dZ = Z Ω`, `dT = M + T Ω − Ω T`. The strict lower triangle `L` of the
anti-Hermitian `Ω` keeps `dT` triangular: it solves a Sylvester equation, column by column.

Between values that cannot be told apart, `L` is zero and `dT` has a full block instead. So the
invariant subspace of a whole cluster has its exact derivative, even that of a Jordan block.

The rule is derived here, and the tests compare it with differences in high precision.
"""

from dataclasses import dataclass

from ..._algorithms.eigen import eig
from ..._algorithms.schur import schur, schur_values
from ..._backends import Array, Backend
from ..._core.gauge import find_pivots, fix_phases, phase_cotangent, phase_drift
from ..._core.matrix import (
    adjoint,
    diagonal,
    diagonal_matrix,
    identity,
    largest,
    largest_part,
    masked,
    off_diagonal,
    per_column,
    per_matrix,
    per_row,
    reciprocal,
    total,
)
from ..._core.spectrum import Resolution
from ..common.base import Arrays, Factors, MatrixRule, Named
from ..common.checks import Check, Findings, Judge
from ..common.clusters import (
    all_pairs,
    check_near_ties,
    check_phases,
    check_splitting,
    distinct_pairs,
    variation_in_clusters,
)
from ..common.problems import CLUSTER_BASIS, CLUSTER_VALUES
from .eigenbasis import Eigenbasis, check_defective


def _commutator(x: Array, y: Array) -> Array:
    return x @ y - y @ x


class _Sylvester:
    """Solves `T L − L T = R` on the `free` entries, outside which `L` is zero."""

    def __init__(self, at: Factors) -> None:
        backend, xp = at.backend, at.backend.xp
        self.backend, self.t = backend, at.outputs.t
        self.fixed = masked(xp.isfinite(self.t), backend.constant(self.t))
        w, vectors = backend.on_device(eig, self.fixed)
        top = xp.maximum(largest(w, -1), largest_part(self.fixed))
        basis = Eigenbasis(backend, Resolution(at.tol, top), w, vectors)
        self.defective = basis.defective[..., None] & ~basis.simple
        self.sensitivity = basis.sensitivity
        # A perturbation spreads a Jordan block of k values by its k-th root, and no further.
        count = xp.maximum(self.defective.sum(axis=-1), 1).astype(top.dtype)
        reach = per_matrix(top * max(at.tol.degeneracy, at.tol.rank) ** (1 / count))
        close = distinct_pairs(self.defective) & (xp.abs(per_row(w) - per_column(w)) <= reach)
        self.tied = basis.tied | close
        self.free = xp.tril(~self.tied, -1)

    def _substitute(self, rhs: Array, flip: bool) -> tuple[Array, None]:
        backend, xp, t, n = self.backend, self.backend.xp, self.fixed, self.t.shape[-1]
        right, unit = adjoint(t) if flip else t, identity(n, t)

        def step(count: Array, x: Array) -> Array:
            j = n - 1 - count if flip else count
            free = self.free[..., j]
            shifted = xp.where(all_pairs(free), t - per_matrix(t[..., j, j]) * unit, unit)
            known = masked(per_row(free), per_row(rhs[..., j]) + x @ per_row(right[..., j]))
            column = backend.solve_triangular(shifted, known, adjoint=flip)
            return xp.where(xp.arange(n) == j, column, x)

        return xp.where(self.free, backend.repeat(n, step, xp.zeros_like(rhs)), rhs), None

    def solve(self, rhs: Array, flip: bool = False) -> Array:
        """`L`; with `flip`, that of the adjoint equation."""
        t, free = adjoint(self.t) if flip else self.t, self.free
        return self.backend.linear_solve(
            lambda x: self.backend.xp.where(free, _commutator(t, masked(free, x)), x),
            masked(free, rhs),
            lambda b: self._substitute(b, flip),
            lambda b: self._substitute(b, not flip),
        )[0]


@dataclass(frozen=True)
class SchurRule(MatrixRule):
    other_form = (
        "one reverse-mode gradient of the span of the leading columns of z, to the end of a cluster"
    )
    degrees = {"t": 1, "z": 0, "w": 1}
    values_output = "w"

    def factor(
        self, backend: Backend, a: Array, scale: Array, *hints: Array
    ) -> tuple[Arrays, Array]:
        t, z = schur(backend, a)
        w = diagonal(t)
        if not self.options.fixgauge:
            return (t, z, w), find_pivots(z[..., :0])
        pivots, z, turn = fix_phases(z, backend.xp.ones_like(z[..., :1, :]))
        t = backend.xp.triu(adjoint(turn) * t * turn, 1) + diagonal_matrix(w)
        return (t, z, w), pivots

    def values(self, backend: Backend, a: Array) -> Array:
        return schur_values(backend, a)

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        (t, z, _), sylvester = at.outputs, _Sylvester(at)
        block = adjoint(z) @ da @ z
        lower = sylvester.solve(-block)
        omega = lower - adjoint(lower)
        dz, dt = z @ omega, block + _commutator(t, omega)
        if self.options.fixgauge:
            drift = phase_drift(z, at.saved, dz)
            dz, dt = dz - z * drift, dt - t * (drift + adjoint(drift))
        moved = masked(~sylvester.free, dt), dz, diagonal(dt)
        return moved, lambda judge: check_splitting(judge, sylvester.tied, dt)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """The steps of `push` in reverse. With `w̄` added to the diagonal of `T̄`,

            Ω̄ = ZᴴZ̄ + Tᴴ T̄ − T̄ Tᴴ,    Tᴴ N − N Tᴴ = Ω̄ − Ω̄ᴴ,    Ā = Z (T̄ − N) Zᴴ,

        where `N` and its equation are confined to the entries that `L` has. With `fixgauge`, `Ω̄`
        first gains `Zᴴ` times the `phase_cotangent` for the torques `Im Ω̄ⱼⱼ`.
        """
        (t, z, w), sylvester = at.outputs, _Sylvester(at)
        t_bar = None if bars.t is None else masked(~sylvester.free, bars.t)
        t_bar = total(t_bar, diagonal_matrix(bars.w))
        terms = [] if bars.z is None else [adjoint(z) @ bars.z]
        terms += [] if t_bar is None else [_commutator(adjoint(t), t_bar)]
        omega_bar = total(*terms)
        if self.options.fixgauge:
            # The phases' whole cotangent, that through T too, as if it came from Z alone.
            turning = z * per_column(diagonal(omega_bar))
            omega_bar = omega_bar + adjoint(z) @ phase_cotangent(at.saved, (z, turning))
        lower_bar = omega_bar - adjoint(omega_bar)
        solved = sylvester.solve(lower_bar, flip=True)

        def check(judge: Judge) -> Findings:
            left_over = at.backend.xp.tril(lower_bar - _commutator(adjoint(t), solved))
            size = judge.size * at.backend.xp.maximum(largest(t), 1) + largest(solved)
            yield judge.excess(CLUSTER_BASIS, largest(masked(sylvester.tied, left_over)), size=size)
            inverse_gaps = reciprocal(per_row(w) - per_column(w), sylvester.free)
            sizes = total(*map(abs, terms))
            yield from check_near_ties(judge, largest(t), sizes, inverse_gaps, t_bar, solved)
            if not self.options.fixgauge:
                yield from check_phases(judge, omega_bar)
            if t_bar is not None:
                yield from _check_values(judge, sylvester, t_bar, alone=bars.z is None)

        return z @ total(t_bar, -solved) @ adjoint(z), check


def _check_values(judge: Judge, sylvester: _Sylvester, t_bar: Array, alone: bool) -> Findings:
    """Of a cluster's rows and columns of `T`, only the trace has a derivative."""
    tied, w_bar = sylvester.tied, diagonal(t_bar)
    yield from check_defective(judge, masked(sylvester.defective, w_bar), sylvester.sensitivity)
    if alone:
        uneven = variation_in_clusters(judge.tol, tied, w_bar)
    else:  # Together with the vectors, even equal weights may hide more than a trace.
        uneven = largest(masked(tied, per_row(w_bar)))
    repeated = tied.any(axis=-1)
    coupling = (per_row(repeated) | per_column(repeated)) & off_diagonal(tied.shape[-1], tied)
    yield judge.excess(CLUSTER_VALUES, uneven + largest(masked(coupling, t_bar)))
