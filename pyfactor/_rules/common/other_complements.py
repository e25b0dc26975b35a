"""The equations of complement.py, where the spectrum is not cut at a magnitude above rounding."""

from dataclasses import dataclass, replace

from ..._algorithms.bonds import Bonds, ByFactor
from ..._algorithms.chains import ChainTangent
from ..._algorithms.maps import frozen
from ..._backends import Array
from ..._core.matrix import (
    adjoint,
    diagonal_matrix,
    inverse_size,
    largest,
    masked,
    per_column,
    per_matrix,
    project_out,
    total,
)
from .checks import Check
from .complement import HermitianComplement, Pair, Report, Sides, SingularComplement
from .conjugate_gradient import conjugate_gradient


@dataclass(frozen=True)
class EndComplement(HermitianComplement):
    """For the lowest or the highest values. A partial spectrum ends in one spare pair.

    All that was not computed lies on one side of the kept values. So there `λ − A` is definite,
    whatever `λ` is, and conjugate gradients do not mind its sign.
    """

    def _iterative(self, rhs: Sides) -> tuple[Sides, Report]:
        assert self.partial_block
        known, a = self._known.first(self.partial_block), frozen(self.a)
        exact, spare = known.first(self.partial_block - 1), known.values[..., -1:]
        inside, unit = adjoint(exact.right) @ rhs[0], inverse_size(self.resolution.top)
        clear = self.cut.kept & ~self.resolution.equal(spare, self.values)[..., 0, :]

        def project(x: Array) -> Array:
            return masked(per_column(clear), project_out(exact.right, x))

        x, missed = conjugate_gradient(
            self.backend,
            lambda x: project(x * per_column(self.values) - a @ x) * per_matrix(unit),
            lambda x: x,
            project,
            project(rhs[0]),
            self.backend.xp.ones_like(self.values) * self.resolution.tol.solve,
            self.resolution.tol.budget,
        )
        gaps = self.resolution.inverse_gaps(exact.values, self.values, exact.pairs, exact.tied)
        x, coupling = x * per_matrix(unit) + exact.right @ (gaps * inside), None
        if exact.tied is not None:
            unresolved = self._unresolved(clear, (exact.right, rhs[0], inside))
            coupling = total(largest(masked(exact.tied, inside)), unresolved)
        return (x,), Report(coupling, largest(missed, -1))


@dataclass(frozen=True)
class GradedComplement(SingularComplement):
    """For a product, whose kept values may lie far below eps times the largest.

    One projection leaves eps of the leading vectors, and the equations divide that by a small
    value. So here every product is projected, and what goes in and comes out is projected again.
    """

    def _bonds(self) -> Bonds:
        return Bonds.of(self.a.chain, self.a.arrays, self.left, self.right, self.nonzero)

    def seen(self, da: Array) -> tuple[Array, Pair]:
        if not isinstance(da, ChainTangent):
            return super().seen(da)
        bonds = self._bonds()
        m, image = bonds.moved(da, flip=False)
        return m, (image, bonds.moved(da, flip=True)[1])

    def gradient(self, m_bar: Array | None, x: Array | None, y: Array | None) -> ByFactor:
        m_bar = 0 * self.values if m_bar is None else m_bar
        m_bar = m_bar if m_bar.ndim == self.left.ndim else diagonal_matrix(m_bar)
        parts = self._bonds().gradient(m_bar.astype(self.left.dtype), x, y)
        return ByFactor(super().gradient(m_bar, x, y), parts)

    def solve(self, r: Array | None, t: Array | None) -> tuple[Pair, Check]:
        def outside(x: Array | None, y: Array | None) -> Pair:
            sides = (self.left, x), (self.right, y)
            x, y = (z if z is None else project_out(basis, z) for basis, z in sides)
            return x, y

        deflated = replace(self, a=self.a.between(self.left, self.right))
        solution, check = SingularComplement.solve(deflated, *outside(*outside(r, t)))
        return outside(*solution), check
