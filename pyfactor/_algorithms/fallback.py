"""A fast route checks its own result; where it fails, a safe one takes over."""

from collections.abc import Callable

from .._backends import Array, Backend
from .._matrix import per_batch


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
