"""What our primitives and flags do under `vmap`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from .base import Array


def batch_in_front(
    arrays: Sequence[Array], axes: Sequence[int | None], start: int = 0
) -> list[Array]:
    """`arrays[start:]`, each with the mapped axis first, and broadcast if it has none."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return [batching.bdim_at_front(x, axis, size) for x, axis in pairs[start:]]


@jax.custom_batching.custom_vmap
def largest_in_batch(x: Array) -> Array:
    """`x`; under `vmap` its unbatched maximum, so that a `cond` on it runs only one branch."""
    return x


@largest_in_batch.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    if batched[0]:
        x = jnp.max(x, axis=0, initial=False if x.dtype == bool else -1)
    return largest_in_batch(x), False
