"""A fast route checks its own result; where it fails, a safe one takes over."""

import math
from collections.abc import Callable

from .._backends import Array, Backend
from .._matrix import epsilon, inverse_size, noise, norm, per_batch, per_column, per_matrix


def accuracy_limit(a: Array) -> float:
    """What a route must reach. 400 eps is 9e-14 in double precision."""
    return epsilon(a) * max(400, 6 * math.sqrt(min(a.shape[-2:])))


def with_full_rank(a: Array) -> Array:
    """The unit columns of `a` plus rounding-sized noise, which makes them independent."""
    rows, columns = a.shape[-2:]
    unit = a * per_column(inverse_size(norm(a, -2)))
    return unit + noise(rows, columns, a, seed=1) * (epsilon(a) / math.sqrt(rows))


def dithered(a: Array) -> Array:
    """`a` plus rounding-sized noise.

    On a matrix such as all ones, what each reflection leaves decays into subnormal numbers, and
    there cuSOLVER's reflections are no longer unitary.
    """
    rows, columns = a.shape[-2:]
    return a + noise(rows, columns, a) * per_matrix(
        norm(a) * (epsilon(a) / math.sqrt(rows * columns))
    )


def with_fallback(
    backend: Backend,
    result: tuple[Array, ...],
    good: Array,
    fallback: Callable[[], tuple[Array, ...]],
) -> tuple[Array, ...]:
    """`result`, with the matrices that are not `good` replaced. `fallback` runs only if needed."""

    def repair() -> tuple[Array, ...]:
        pairs = zip(result, fallback(), strict=True)
        return tuple(backend.xp.where(per_batch(good, old), old, new) for old, new in pairs)

    return backend.cond(backend.any(~good), repair, lambda: tuple(result))
