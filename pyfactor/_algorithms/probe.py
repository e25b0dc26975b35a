"""Three random vectors, which show the size of an operator and whether it is what it claims."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    column_products,
    conjugate,
    inverse_size,
    largest_part,
    masked,
    noise,
    norm,
    per_matrix,
    safe_norm,
)
from .chains import Chain

FLAWS = (
    "the operator is not linear, or it mixes the columns of its block. apply(x) must treat each "
    "column of x alike, with no offset and no conjugate.",
    "the operator is not Hermitian. Apply its Hermitian part, or use eig_trunc or svd_trunc.",
    "the operator's adjoint is wrong: it must multiply by the conjugate transpose.",
)


class Probed(NamedTuple):
    size: Array  # The root mean square of the singular values. It is NaN if a product is.
    flaws: Array  # The relative size of each of the `FLAWS`, or 0 if it is rounding.


@dataclass(frozen=True)
class Probe:
    """A route that takes the chain's arrays, and then an array of its dtype and batch shape."""

    name: str
    chain: Chain
    hermitian: bool
    adjoint: bool  # Whether to test it.

    def _random(self, backend: Backend, rows: int, like: Array) -> Array:
        x = noise(rows, 4, like, seed=3) / math.sqrt(max(rows, 1))
        x = x[:, :2] + 1j * x[:, 2:] if self.chain.dtype.kind == "c" else x[:, :2]
        return backend.xp.broadcast_to(x, (*like.shape, rows, 2))

    def __call__(self, backend: Backend, *inputs: Array) -> Probed:
        (*arrays, like), chain, xp = inputs, self.chain, backend.xp
        y, x = (self._random(backend, n, like) for n in chain.shape)
        weight = 0.6 - 1.1j if chain.dtype.kind == "c" else -1.7

        def mixed(pair: Array) -> Array:
            return weight * pair[..., :1] + pair[..., 1:2]

        image = chain.times(arrays, xp.concatenate([x, mixed(x)], axis=-1))
        size = safe_norm(image[..., :2]) + 0 * largest_part(image)
        gain = per_matrix(inverse_size(size))
        image, flaws = image * gain, [xp.zeros_like(size)] * len(FLAWS)
        # The overlap of two random unit vectors is about one over this.
        root = math.sqrt(max(chain.shape))
        if not chain.is_dense:
            flaws[0] = norm(image[..., 2:] - mixed(image))
        if self.hermitian:
            overlaps = column_products(x[..., :1], image[..., 1:2])
            mirrored = column_products(x[..., 1:], image[..., :1])
            flaws[1] = root * norm(overlaps - conjugate(mirrored), -1)
        if self.adjoint:
            back = chain.times(arrays, y[..., 1:], flip=True) * gain
            overlaps = column_products(y[..., 1:], image[..., :1])
            flaws[2] = root * norm(overlaps - column_products(back, x[..., :1]), -1)
        found = xp.stack(flaws, axis=-1)
        probed = Probed(size, masked(found > 8 * np.finfo(chain.dtype).eps ** 0.5, found))
        if backend.can_raise:
            size, found = backend.steering_all(*probed)
            if not np.isfinite(size).all():
                raise ValueError(f"{self.name}: a product with the operator holds NaN or infinity")
            self.require(found)
        return probed

    def require(self, flaws: Array) -> None:
        """Raise at the first of the `flaws`, which are a NumPy array."""
        for flaw, worst in zip(FLAWS, flaws.reshape(-1, len(FLAWS)).T, strict=True):
            if worst.any():
                raise ValueError(f"{self.name}: by a relative {worst.max():.1e}, {flaw}")
