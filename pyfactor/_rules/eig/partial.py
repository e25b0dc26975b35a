"""The linear system of eigenbasis.py, where only a few eigenpairs of a general matrix are known.

Let `Q` be an orthonormal basis of their span, which is invariant, and `P = 1 − QQᴴ`. The part `X⊥`
of the tangent outside that span does not depend on the part inside:

    X⊥ Λ − P A X⊥ = P R.

That is one shifted system for each column, which GMRES solves. Inside the span, the system is then
diagonal as before, with `R + A X⊥` for `R`. The adjoint takes the same steps in reverse.
"""

from dataclasses import dataclass

from ..._algorithms.gmres import gmres
from ..._algorithms.maps import adjoint_times, frozen
from ..._backends import Array
from ..._core.matrix import (
    adjoint,
    column_products,
    conjugate,
    inverse_size,
    largest,
    masked,
    norm,
    per_column,
    per_matrix,
    per_row,
    project_out,
)
from ..._core.spectrum import Resolution
from ..common.base import Factors
from .eigenbasis import Eigenbasis, Eigenpairs, Pair, Seen

# A shorter cycle of GMRES stalls on matrices as tame as a biased random walk.
_CYCLE = 60


@dataclass(frozen=True)
class SomeEigenpairs(Eigenpairs):
    """`basis` is that of the computed pairs, in the coordinates of the orthonormal `span`.

    Past the first `exact` pairs it may have a spare one, which only shows ties across the cut.
    """

    span: Array
    exact: int

    @staticmethod
    def at(at: Factors, resolution: Resolution, w: Array, v: Array, exact: int) -> "SomeEigenpairs":
        backend, cut = at.backend, at.saved
        span, triangle = backend.householder_qr(cut.spectrum.right)
        basis = Eigenbasis(backend, resolution, cut.spectrum.values, triangle)
        return SomeEigenpairs(backend, basis, at.a, w, v, cut.index, cut.kept, span, exact)

    @property
    def _is_exact(self) -> Array:
        return per_row(self.backend.xp.arange(self.basis.values.shape[-1]) < self.exact)

    def _outside(self, rhs: Array, flip: bool) -> tuple[Array, ...]:
        """`X⊥`, or the adjoint's, and the last three fields of `Seen`."""
        a, w, q = frozen(self.a), self.backend.constant(self.w), self.span[..., : self.exact]
        resolution, closed = self.basis.resolution, (self.tied & ~self._is_exact).any(axis=-2)
        unit, rhs = per_matrix(inverse_size(resolution.top)), project_out(q, rhs)

        def shifted(x: Array) -> Array:
            image = adjoint_times(a, x) if flip else a @ x
            return (x * per_column(conjugate(w) if flip else w) - image) * unit

        given, tol = masked(per_column(self.kept & ~closed), rhs), resolution.tol
        x, missed, _ = gmres(self.backend, shifted, q, given, tol.solve, tol.budget, _CYCLE)
        # The residuals of the pairs grow as the right-hand side did. So does rounding in a basis
        # of nearly parallel vectors, which has a check of its own if a kept one is among them.
        growth = largest(largest(x, -2) * inverse_size(largest(given, -2)), -1)
        skew = largest(self.basis.inverse[..., : self.exact, : self.exact])
        growth = self.backend.xp.maximum(growth, masked(~self.unreliable.any(axis=-1), skew))
        return x * unit, largest(masked(per_column(closed), rhs)), largest(missed, -1), growth

    def _with_condition(self, seen: Seen, result: Array, rhs: Array, other: Array = 0) -> Seen:
        """Rounding moves a value by its condition number, and its derivative by that over the gap.

        In a normal matrix, no `result` exceeds `rhs`, or `other` over the gap.
        """
        values, top = self.basis.values, self.basis.resolution.top[..., None]
        w = self.backend.constant(self.w)
        gap = abs(w - values[..., -1:]) if values.shape[-1] > self.exact else top
        growth = top * norm(result, -2) * inverse_size(norm(rhs, -2) * gap + other)
        return seen._replace(growth=self.backend.xp.maximum(seen.growth, largest(growth, -1)))

    def _solve(self, rhs: Pair) -> tuple[Pair, Seen]:
        (r, nu), v = rhs, self.backend.constant(self.v)
        x, *report = self._outside(r, flip=False)
        coupled = adjoint(self.span) @ (frozen(self.a) @ x)
        inside = adjoint(self.span) @ r + coupled
        coordinates = self.basis.inverse @ masked(self._is_exact, inside)
        x = x + self.span @ (self.basis.vectors @ (self._inverse_gaps() * coordinates))
        x = x + v * per_column(nu - column_products(v, x))
        seen = self._with_condition(Seen(coordinates, *report), coupled[..., : self.exact, :], r)
        return (x, masked(self.own, coordinates).sum(axis=-2)), seen

    def _adjoint_solve(self, rhs: Pair) -> tuple[Pair, Seen]:
        (x_bar, mu_bar), v = rhs, self.backend.constant(self.v)
        nu_bar = column_products(v, x_bar)
        x_bar = x_bar - v * per_column(nu_bar)
        overlap = adjoint(self.basis.vectors) @ (adjoint(self.span) @ x_bar)
        weights = conjugate(self._inverse_gaps()) * overlap + masked(self.own, per_column(mu_bar))
        r = self.span @ masked(self._is_exact, adjoint(self.basis.inverse) @ weights)
        outside, *report = self._outside(x_bar + adjoint_times(frozen(self.a), r), flip=True)
        seen = self._with_condition(Seen(overlap, *report), outside, r, norm(x_bar, -2))
        return (r + outside, nu_bar), seen

    def slopes(self, da: Array, seen: Seen) -> Array:
        """Those of the kept values. That of any other is not known, so it is taken to differ."""
        returned = self.own.any(axis=-1)
        apart = 2 * largest(seen.coordinates)[..., None]
        return self.backend.xp.where(
            returned, masked(self.own, seen.coordinates).sum(axis=-1), apart
        )
