"""The kept singular vectors of a product, as they look on each bond between its factors.

Cut `A = L R` at a bond. There the vectors are `X = R V` and `Y = Lᴴ U`, with `Yᴴ X = S`. A tangent
of the factor `F` between two bonds adds `Yᴴ dF X` to `M = Uᴴ dA V`. Taken through the whole
product, the rounding of the large values would swamp what a small one gets. So each bond splits a
block into its part along `X`, which is known, and a rest, which alone goes on to the next factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._backends import Array, backend_of
from .._core.matrix import adjoint, diagonal, per_row, reciprocal, total
from .chains import Arrays, Chain, ChainTangent
from .maps import LowRank


class ByFactor(NamedTuple):
    """The gradient of a product, and that of each of its factors."""

    whole: LowRank
    parts: Sequence[LowRank]

    def plus(self, other: "ByFactor") -> "ByFactor":
        return ByFactor(self.whole.plus(other.whole), [*map(LowRank.plus, self.parts, other.parts)])


@dataclass(frozen=True)
class Bonds:
    """Each list runs over the bonds from left to right, with the two outer legs at its ends."""

    chain: Chain
    arrays: Arrays
    xs: Sequence[Array]
    ys: Sequence[Array]
    inverse: Array  # Of the values, as a column, or 0 where one is zero.

    @staticmethod
    def of(chain: Chain, arrays: Arrays, u: Array, v: Array, nonzero: Array) -> "Bonds":
        """The columns of `u` and `v` may have any lengths."""
        backend, xs, ys = backend_of(u), [], []
        images = [*chain.images(arrays, v)][::-1], [*chain.images(arrays, u, flip=True)]
        for x, y in zip(*images, strict=True):
            # A vector holds eps of those before it, which the factors have magnified. Two steps of
            # Gram–Schmidt remove that. What they remove is rounding, and has no derivative.
            for _ in range(2):
                overlaps = adjoint(backend.constant(y)) @ backend.constant(x)
                values = diagonal(overlaps).real
                inverse = per_row(reciprocal(values, nonzero & (values > 0)))
                x = x - x @ (backend.xp.triu(overlaps, 1) * inverse)
                y = y - y @ (backend.xp.triu(adjoint(overlaps), 1) * inverse)
            xs.append(x)
            ys.append(y)
        return Bonds(chain, arrays, xs, ys, inverse)

    def _rest(self, bond: int, z: Array, flip: bool) -> Array:
        """`z` less a part that the other factors take into the span of `U`, or with `flip`, `V`."""
        along, dual = (self.ys, self.xs) if flip else (self.xs, self.ys)
        dual, fixed = backend_of(z).constant((dual[bond], z))
        return z - along[bond] @ (self.inverse * (adjoint(dual) @ fixed))

    def _steps(self, flip: bool, *arrays: Arrays) -> list[tuple[int, int, Any]]:
        """As `Chain.steps`, each after the numbers of the bonds that it leads from and to."""
        bonds = [*range(len(self.xs))][:: 1 if flip else -1]
        return [*zip(bonds, bonds[1:], self.chain.steps(flip, *arrays), strict=False)]

    def outside(self, z: Array, flip: bool) -> list[Array]:
        """On each bond, the image of a `z` that is orthogonal to `V`, or with `flip`, to `U`."""
        images = [z]
        for _, bond, (factor, own) in self._steps(flip, self.arrays):
            images.append(self._rest(bond, factor.times(own, images[-1], flip), flip))
        return images if flip else images[::-1]

    def moved(self, da: ChainTangent, flip: bool) -> tuple[Array, Array]:
        """`M` and `dA V`, of which the part along `U` is unspecified. With `flip`, for `dAᴴ`."""
        own_side, other_side = (self.ys, self.xs) if flip else (self.xs, self.ys)
        m = dz = None
        for start, end, (factor, own, moves) in self._steps(flip, self.arrays, da.tangents):
            dz = None if dz is None else factor.times(own, dz, flip)
            if any(tangent is not None for tangent in moves):
                new = factor.moved(own, moves, own_side[start], flip)
                m, dz = total(m, adjoint(other_side[end]) @ new), total(dz, new)
            dz = None if dz is None else self._rest(end, dz, flip)
        if m is None:
            return 0 * adjoint(self.xs[0]) @ self.ys[0], 0 * own_side[-flip]
        return m, dz

    def gradient(self, m: Array, x: Array | None, y: Array | None) -> list[LowRank]:
        """Of each factor, for `Ā = (U m + x) Vᴴ + U yᴴ`, where `x` and `y` lie outside."""
        lefts = [image @ m for image in self.ys]
        lefts = lefts if x is None else [*map(total, lefts, self.outside(x, flip=True))]
        parts = [*map(LowRank, lefts, self.xs[1:])]
        if y is None:
            return parts
        return [*map(LowRank.plus, parts, map(LowRank, self.ys, self.outside(y, flip=False)[1:]))]

    def outside_gradient(self, whole: LowRank) -> ByFactor:
        """For an `Ā` that lies outside both kept spaces."""
        lefts, rights = self.outside(whole.left, flip=True), self.outside(whole.right, flip=False)
        return ByFactor(whole, [*map(LowRank, lefts, rights[1:])])
