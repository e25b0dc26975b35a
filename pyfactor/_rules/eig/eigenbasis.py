"""The linear system behind the derivative of eigenpairs of a general matrix.

For unit vectors `V` with values `Λ`, the tangents `X = dV` and `μ = dλ` solve

    X Λ − A X + V diag(μ) = R,    diag(VᴴX) = ν,

with `R = dA V` and `ν = 0`: the first is the derivative of `A V = V Λ`, and the second keeps the
lengths and phases. In the full eigenbasis this is diagonal. If that basis is too close to singular,
because the matrix is defective somewhere, each simple eigenvalue is solved for by itself.

Reference: `linalg_eig_backward` in PyTorch's torch/csrc/autograd/FunctionsManual.cpp.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..._algorithms.lu import lu_solve
from ..._algorithms.maps import LowRank, adjoint_times
from ..._backends import Array, Backend
from ..._core.matrix import (
    adjoint,
    column_products,
    conjugate,
    identity,
    largest,
    masked,
    norm,
    off_diagonal,
    per_column,
    per_matrix,
    per_row,
    safe_norm,
    take,
)
from ..._core.spectrum import Resolution
from ..common.checks import Findings, Judge
from ..common.problems import CUT, DEFECTIVE, ILL_CONDITIONED, UNCONVERGED_DERIVATIVE

Pair = tuple[Array, Array]


class Seen(NamedTuple):
    """What a solve saw of its right-hand side. An iterative one also says what it left out."""

    coordinates: Array  # In the basis or, for the adjoint system, in its dual.
    coupling: Array = None
    shortfall: Array = None
    growth: Array = None  # By how much it magnifies errors in the pairs.

    def check(self, judge: Judge) -> Findings:
        if self.shortfall is not None:
            yield judge.excess(CUT, self.coupling)
            yield judge.excess(UNCONVERGED_DERIVATIVE, self.shortfall, tolerance=judge.tol.gauge)
            lost = self.growth * judge.tol.eps > 16 * judge.tol.gauge
            yield judge.finding(ILL_CONDITIONED, lost, self.growth)


class Eigenbasis:
    """All values and vectors, as constants, with what can and cannot be resolved among them."""

    def __init__(
        self,
        backend: Backend,
        resolution: Resolution,
        values: Array,
        vectors: Array,
        units: Array = None,  # Of the rows of the vectors, if the solver balanced them.
    ) -> None:
        xp, tol, n = backend.xp, resolution.tol, values.shape[-1]
        self.resolution, self.values, self.vectors = resolution, values, vectors
        if units is not None:
            vectors = vectors / per_row(units)
            lengths = safe_norm(per_row(vectors.swapaxes(-1, -2)))
            vectors = vectors / per_column(lengths)
        inverse = lu_solve(backend, vectors, xp.broadcast_to(identity(n, vectors), vectors.shape))
        bounded = xp.abs(inverse) < tol.eps**-2
        self.inverse = masked(bounded, inverse)
        # A value moves by its condition number, the length of its left vector, times the rounding.
        condition = xp.where(bounded.all(axis=-1), norm(self.inverse, -1), tol.eps**-2)
        if units is not None:
            self.inverse = self.inverse / per_row(lengths) / per_column(units)
        shared, limit = xp.minimum(per_row(condition), per_column(condition)), tol.eps**-0.25
        gaps, width = xp.abs(per_row(values) - per_column(values)), resolution.width(values, values)
        others = off_diagonal(n, values)
        blur = tol.rank * per_matrix(resolution.top) * (xp.minimum(shared, limit) - 1)
        self.tied = others & (gaps <= width + blur)
        defective = others & (shared > limit) & (gaps <= width * shared)
        self.defective = defective.any(axis=(-2, -1))
        self.simple = ~(self.tied | defective).any(axis=-1)
        # Rounding spreads a Jordan block by its own size times the condition numbers that result.
        # Values that lie further apart than that are simple, though too sensitive to be trusted.
        merged = defective & (gaps <= 16 * tol.rank * per_matrix(resolution.top) * shared)
        self.sensitivity = masked(~self.simple & ~(self.tied | merged).any(axis=-1), condition)


def check_defective(judge: Judge, reach: Array, sensitivity: Array) -> Findings:
    """`reach` is the (co)tangent at each unreliable value, and `sensitivity` that of `Eigenbasis`.

    A defective value moves by the root of a perturbation, so even a tiny cotangent counts.
    """
    reach, strict = abs(reach), judge.tol.strict
    yield judge.excess(DEFECTIVE, largest(masked(sensitivity == 0, reach), -1), tolerance=strict)
    worst = largest(masked(reach > strict * judge.size[..., None], sensitivity), -1)
    yield judge.finding(ILL_CONDITIONED, worst > 0, worst)


@dataclass(frozen=True)
class Eigenpairs:
    """The pairs `w, v`, which are the columns `index` of `basis`, or padding where not `kept`."""

    backend: Backend
    basis: Eigenbasis
    a: Array
    w: Array
    v: Array
    index: Array
    kept: Array

    @property
    def own(self) -> Array:
        """Marks each kept column's own row in the basis."""
        rows = self.backend.xp.arange(self.basis.values.shape[-1])[:, None]
        return (rows == per_column(self.index)) & per_column(self.kept)

    @property
    def tied(self) -> Array:
        return take(self.basis.tied, per_column(self.index)) & per_column(self.kept)

    @property
    def simple(self) -> Array:
        return take(self.basis.simple, self.index) & self.kept

    @property
    def unreliable(self) -> Array:
        return self.basis.defective[..., None] & self.kept & ~self.simple

    def check_reach(self, judge: Judge, reach: Array) -> Findings:
        """Does the derivative, which has this `reach` at each pair, meet an unreliable one?"""
        sensitivity = take(self.basis.sensitivity, self.index)
        return check_defective(judge, masked(self.unreliable, reach), sensitivity)

    def _inverse_gaps(self) -> Array:
        gaps = per_column(self.backend.constant(self.w)) - per_row(self.basis.values)
        return self.basis.resolution.inverse(gaps, ~self.own & ~self.tied & per_column(self.kept))

    def _operator(self, pair: Pair) -> Pair:
        x, mu = pair
        image = x * per_column(self.w) - self.a @ x + self.v * per_column(mu)
        return image, column_products(self.v, x)

    def _adjoint_operator(self, pair: Pair) -> Pair:
        r, nu = pair
        image = (
            r * per_column(conjugate(self.w)) - adjoint_times(self.a, r) + self.v * per_column(nu)
        )
        return image, column_products(self.v, r)

    def _solve(self, rhs: Pair) -> tuple[Pair, Seen]:
        (r, nu), v = rhs, self.backend.constant(self.v)
        coordinates = self.basis.inverse @ r
        x = self.basis.vectors @ (self._inverse_gaps() * coordinates)
        x = x + v * per_column(nu - column_products(v, x))
        solution = x, masked(self.own, coordinates).sum(axis=-2)
        return self._mended(solution, rhs, flip=False), Seen(coordinates)

    def _adjoint_solve(self, rhs: Pair) -> tuple[Pair, Seen]:
        (x_bar, mu_bar), v = rhs, self.backend.constant(self.v)
        nu_bar = column_products(v, x_bar)
        overlap = adjoint(self.basis.vectors) @ (x_bar - v * per_column(nu_bar))
        weights = conjugate(self._inverse_gaps()) * overlap + masked(self.own, per_column(mu_bar))
        solution = adjoint(self.basis.inverse) @ weights, nu_bar
        return self._mended(solution, rhs, flip=True), Seen(overlap)

    def _mended(self, solution: Pair, rhs: Pair, flip: bool) -> Pair:
        """`solution`, with the simple pairs of a defective matrix from their bordered systems."""
        backend, xp, n = self.backend, self.backend.xp, self.a.shape[-1]
        a, w, v = backend.constant((self.a, self.w, self.v))
        stacked = xp.concatenate([rhs[0], per_column(rhs[1])], axis=-2)
        needed = self.basis.defective[..., None] & self.simple & (largest(stacked, -2) > 0)

        def mend(j: Array, current: Array) -> Array:
            here = xp.arange(w.shape[-1]) == j

            def solve() -> Array:
                vector, b = (masked(here, x).sum(axis=-1, keepdims=True) for x in (v, stacked))
                shifted = per_matrix(masked(here, w).sum(axis=-1)) * identity(n, v) - a
                corner = xp.zeros_like(vector[..., :1, :])
                bordered = xp.concatenate(
                    [
                        xp.concatenate([adjoint(shifted) if flip else shifted, vector], axis=-1),
                        xp.concatenate([adjoint(vector), corner], axis=-1),
                    ],
                    axis=-2,
                )
                return xp.where(per_column(needed & here), lu_solve(backend, bordered, b), current)

            return backend.cond(backend.any(needed & here), solve, lambda: current)

        both = xp.concatenate([solution[0], per_column(solution[1])], axis=-2)
        both = backend.cond(
            backend.any(needed), lambda: backend.repeat(w.shape[-1], mend, both), lambda: both
        )
        return both[..., :n, :], both[..., n, :]

    def solved(self, image: Array | None, sums: Array | None, flip: bool) -> tuple[Pair, Seen]:
        """The solution of the system or, with `flip`, of its adjoint."""
        zeros_like = self.backend.xp.zeros_like
        rhs = (
            zeros_like(self.v) if image is None else image,
            zeros_like(self.w) if sums is None else sums,
        )
        solvers = (self._adjoint_solve, self._solve) if flip else (self._solve, self._adjoint_solve)
        return self.backend.linear_solve(
            self._adjoint_operator if flip else self._operator, rhs, *solvers
        )

    def slopes(self, da: Array, seen: Seen) -> Array:
        """How fast the tangent moves each value of the basis, if that is simple."""
        return (self.basis.inverse * (da @ self.basis.vectors).swapaxes(-1, -2)).sum(axis=-1)

    def push(self, da: Array) -> tuple[Array, Array, Seen]:
        """`dw, dv`, and the coordinates of `dA V` in the basis."""
        (dv, dw), seen = self.solved(da @ self.v, None, flip=False)
        return dw, dv, seen

    def pull(self, w_bar: Array | None, v_bar: Array | None) -> tuple[LowRank, Seen]:
        """`Ā`, and the overlaps `K` of the basis with the part of `V̄` that can change `V`.

        The adjoint system, with `V̄` and `w̄` on the right, gives `R̄`, and `R = dA V` gives
        `Ā = R̄ Vᴴ`. With all pairs kept, and `Fᵢⱼ = 1/(λⱼ − λᵢ)`, that comes to

            K = Vᴴ Π(V̄),    Ā = V⁻ᴴ (diag w̄ + conj(F)∘K) Vᴴ,

        where `w` holds the `λ`, and `Π` takes from each column its part along its own vector.
        """
        (r_bar, _), seen = self.solved(v_bar, w_bar, flip=True)
        return LowRank(r_bar, self.v), seen
