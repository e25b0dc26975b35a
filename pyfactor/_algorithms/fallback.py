"""A fast route checks its own result; where it fails, a safe one takes over."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backends import Array, Backend, backend_of
from .._core.matrix import (
    adjoint,
    epsilon,
    identity,
    namespace,
    noise,
    norm,
    per_batch,
    per_column,
    per_matrix,
    real_dtype,
    total,
)

# A safe route is held to this many times `accuracy_limit`. Its rounding grows with the matrix, and
# nothing is left to take over, so only a real failure may count as one.
LAST_RESORT_SLACK = 10


def may_hold(flags: Array) -> bool:
    """False if we can look, and see that none of the `flags` holds. Work on them is then spared.

    A compiled program cannot look. It does that work, where a branch would cost it more.
    """
    backend = backend_of(flags)
    return not backend.can_raise or bool(backend.any(flags))


def accuracy_limit(a: Array) -> float:
    """What a route must reach. 400 eps is 9e-14 in double precision."""
    return epsilon(a) * max(400, 6 * math.sqrt(min(a.shape[-2:])))


def is_isometry(x: Array, limit: float) -> Array:
    """For each matrix. Each entry is compared, because XLA's maximum may drop a NaN."""
    return (abs(adjoint(x) @ x - identity(x.shape[-1], x)) <= limit).all(axis=(-2, -1))


def defect(backend: Backend, gram: Array) -> Array:
    """`‖xᴴx − I‖` of each matrix as a `steering` number, from `gram = xᴴx`."""
    return backend.steering(norm(gram - identity(gram.shape[-1], gram)))


def is_finite(values: Array, *vectors: Array) -> Array:
    """For each matrix, whether its kernel succeeded. NaN is how a kernel reports that it failed."""
    # A sum keeps each NaN, and of a matrix whose entries can be squared it cannot overflow.
    sums = values.sum(axis=-1), *(x.sum(axis=(-2, -1)) for x in vectors)
    return namespace(values).isfinite(total(*sums))


def required_finite(backend: Backend, routine: str, values: Array, *vectors: Array) -> None:
    """Raise if a kernel failed. A compiled program cannot, and its result is all NaN already."""
    if backend.can_raise:
        good = is_finite(values, *vectors) if vectors else is_finite(backend.steering(values))
        if may_hold(~good):
            backend.required(routine, (), backend.xp.asarray(good))


def or_nan(good: Array, *result: Array) -> tuple[Array, ...]:
    """`result`, with NaN for the matrices that are not `good`."""
    xp = namespace(result[0])
    return tuple(xp.where(per_batch(xp.asarray(good), x), x, math.nan) for x in result)


def _rounding(xp: Any, rows: int, columns: int, dtype: Any) -> Array:
    like = xp.zeros((), dtype)
    return noise(rows, columns, like, seed=1) * (epsilon(like) / math.sqrt(rows))


def with_full_rank(a: Array) -> Array:
    """The unit columns of `a` plus rounding-sized noise, which makes them independent."""
    lengths = namespace(a).maximum(norm(a, -2), math.sqrt(np.finfo(a.dtype).tiny))
    rounding = backend_of(a).fixed(_rounding, *a.shape[-2:], real_dtype(a))
    return a * per_column(1 / lengths) + rounding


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
        if good.ndim == 0:
            return tuple(fallback())
        pairs, keep = zip(result, fallback(), strict=True), backend.xp.asarray(good)
        return tuple(backend.xp.where(per_batch(keep, old), old, new) for old, new in pairs)

    return backend.cond(backend.any(~good), repair, lambda: tuple(result))
