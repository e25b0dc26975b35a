"""The singular values of a product `F₁ … Fₗ`, down to where its factors determine them.

A formed product has errors of eps times its largest value, in every direction. Applied factor by
factor to a vector `v` that is orthogonal to the leading ones, it has errors of that size only along
the leading left vectors, and Gram–Schmidt removes those. What is left is the effect of rounding
each factor by itself. To first order, a value `s = uᴴ L F R v` then moves by eps times its

    level = Σ ‖Lᴴ u‖ ‖F‖ ‖R v‖,

summed over the factors `F`. For two factors that are graded alike, that is about `√s`. So the
partial solver runs as for a matrix, with each value's level in place of the largest value.
"""

from dataclasses import dataclass
from functools import reduce
from typing import cast

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    adjoint,
    column_products,
    diagonal_matrix,
    epsilon,
    identity,
    inverse_size,
    largest,
    masked,
    noise,
    per_column,
    per_matrix,
    per_row,
    real_dtype,
    safe_norm,
    take,
    take_columns,
    total,
)
from .._core.spectrum import stable_order
from .chains import BoundChain, gained
from .cholesky_qr import basis, rough_basis
from .partial import Projection, Ritz, SingularProblem
from .svd import svd_or_nan

_MOST_ROUNDS = 8


def _lengths(x: Array) -> Array:
    """Of each column. The factors may each be of any size."""
    return safe_norm(per_row(x.swapaxes(-1, -2)))


def graded_svd(backend: Backend, r: Array, count: int) -> tuple[Array, Array, Array]:
    """`u, s, v` of a square `r` whose rows fall in size. The first `count` keep their digits.

    An ordinary SVD resolves the values within some decades of the largest. Gram–Schmidt on `r v`
    then splits those off, and the next round takes the block that is left, at its own scale. QR
    iteration (gesvd) would do it in one go, but on a GPU it is five times slower.
    """
    xp, n, eps = backend.xp, r.shape[-1], epsilon(r)
    places, floor = xp.arange(n), largest(r)[..., None] * eps**2
    # These stand in for what is resolved. They are distinct, and above the norm of the rest.
    stand_in = diagonal_matrix((2 - places.astype(real_dtype(r)) / n).astype(r.dtype))

    def round_(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, number, resolved, block, _, v = state
        is_open = per_row(~resolved) & per_column(~resolved)
        block = masked(is_open, block)
        size = safe_norm(block)
        _, s, vh = svd_or_nan(
            backend, xp.where(is_open, block * per_matrix(inverse_size(size)), stand_in)
        )
        v = v @ xp.where(is_open, adjoint(vh), identity(n, r))
        image = r @ v
        u = basis(backend, image)
        resolved = resolved | (s > eps ** (1 / 3)) | (size[..., None] <= floor)
        go_on = backend.any(~resolved[..., count - 1]) & (number < _MOST_ROUNDS)
        return go_on, number + 1, resolved, xp.triu(adjoint(u) @ image), u, v

    start = np.True_, 1, xp.zeros(r.shape[:-1], bool), r, r, 0 * r + identity(n, r)
    u = backend.while_loop(lambda state: state[0], round_, start)[4]
    # Each round has left a little of its large vectors in `v`, but not in `u`.
    image = adjoint(r) @ u
    v = basis(backend, image)
    s = abs(column_products(v, image))
    order = stable_order(-s)
    return take_columns(u, order), take(s, order), take_columns(v, order)


@dataclass(frozen=True)
class GradedProblem(SingularProblem):
    kept: int  # How many of the leading values must be resolved.

    is_graded = True

    def small_svd(self, small: Array) -> tuple[Array, ...]:
        u, s, v = graded_svd(self.backend, adjoint(small), self.kept)
        return v, s, adjoint(u)

    def _through(self, x: Array, flip: bool) -> tuple[Array, list[Array]]:
        """The product with `x`, and the lengths of its columns before and after each factor."""
        a, lengths = cast(BoundChain, self.a), []
        for image in a.chain.images(a.arrays, x, flip):
            lengths.append(_lengths(image))
        return gained(image, a.like), lengths

    def _levels(self, forth: list[Array], back: list[Array]) -> Array:
        """For the columns of a sorted block, from the lengths on their way forth and back."""
        a, xp, terms = cast(BoundChain, self.a), self.backend.xp, []
        for i, (factor, own) in enumerate(a.chain.steps(True, a.arrays)):
            (right, image), (left, source) = forth[::-1][i : i + 2][::-1], back[i : i + 2]
            # Rounding errors point anywhere, so a random vector counts towards the norm too.
            random = noise(factor.shape[1], 1, a, seed=6).astype(a.dtype)
            random = xp.broadcast_to(random, a.shape[:-2] + random.shape)
            pairs = (
                (image, right),
                (source, left),
                map(_lengths, (factor.times(own, random), random)),
            )
            gains = (largest(after * inverse_size(before), -1) for after, before in pairs)
            terms.append(left * reduce(xp.maximum, gains)[..., None] * right)
        levels, places = (
            gained(per_column(total(*terms)), a.like)[..., 0, :],
            xp.arange(forth[0].shape[-1]),
        )
        # No value is known better than a smaller one, and Gram–Schmidt has its own limit.
        levels = largest(masked(per_row(places) >= places, per_row(levels)), -2)
        return xp.maximum(levels, levels[..., :1] * (64 * epsilon(a)))

    def project(self, x: Array) -> Projection:
        right = basis(self.backend, x)
        image, forth = self._through(right, flip=False)
        left = basis(self.backend, image)
        image, back = self._through(left, flip=True)
        small = adjoint(right) @ image
        # Above the diagonal is only rounding, which would swamp the small values.
        triangle = self.backend.xp.tril(small)
        return Projection(left, triangle, right, image - right @ small, self._levels(forth, back))

    def whole(self) -> Ritz:
        """All the triplets, where one side is short. Each sweep sorts 16 more decades of them."""
        x = noise(self.a.shape[-1], min(self.a.shape[-2:]), self.a, seed=2).astype(self.a.dtype)
        x = self.backend.xp.broadcast_to(x, self.a.shape[:-2] + x.shape)
        x = self.backend.repeat(2, lambda _, x: self.power_step(rough_basis(self.backend, x)), x)
        return self.rayleigh_ritz(self.project(x))
