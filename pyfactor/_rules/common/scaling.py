"""Brings a matrix to a size of about 1, and keeps NaN and infinity away from the kernels."""

import math
from collections.abc import Sequence

import numpy as np

from ..._backends import Array, Backend
from ..._core.matrix import largest_part, masked, namespace, per_batch


def scale_of(backend: Backend, a: Array) -> tuple[Array, Array]:
    """A power of 4 near the largest entry, whose root is exact, and whether `a` is finite.

    That flag is a `steering` number.
    """
    if not backend.can_raise:  # XLA's maximum may drop a NaN.
        a = backend.xp.where(backend.xp.isfinite(a), a, math.inf)
    size = backend.steering(largest_part(a))
    xp, limits = namespace(size), np.finfo(a.dtype)
    finite = size < math.inf
    size = xp.where(finite & (size > 0), size, 1)
    size = xp.minimum(xp.maximum(size, limits.tiny * 16), limits.max / 16)
    # Drop the mantissa, and round the exponent down to an even one, which is stored as odd.
    bits, step = size.view(f"int{limits.bits}"), 1 << limits.nmant
    scale = (((bits - step) & (-2 * step)) + step).view(size.dtype)
    return backend.xp.asarray(scale), finite


def divided(backend: Backend, name: str, a: Array, scale: Array, finite: Array) -> Array:
    """`a/scale`, safe for kernels, some of which never return from a matrix that is not finite."""
    if not backend.can_raise:
        return masked(per_batch(finite, a), a * per_batch(1 / scale, a))
    if backend.any(~finite):
        raise ValueError(f"{name}: the input of shape {a.shape} holds NaN or infinity")
    return a * per_batch(1 / scale, a)


def poisoned(backend: Backend, x: Array, finite: Array) -> Array:
    """`x`, with NaN for each matrix that was not finite. If it can, `divided` raised instead."""
    return x if backend.can_raise else backend.xp.where(per_batch(finite, x), x, np.nan)


def times_powers(arrays: Sequence[Array], scale: Array, exponents: Sequence[float]) -> list[Array]:
    """Each `x·scaleᵉ`, in steps, since the power itself may be out of range. `x` may be `None`."""
    factors = {1.0: scale}

    def factor(step: float) -> Array:
        if step not in factors:
            factors[step] = 1 / scale if step == -1 else factor(2 * step) ** 0.5
        return factors[step]

    def times(x: Array, exponent: float) -> Array:
        whole, half = divmod(abs(exponent), 1)
        for step in [1.0] * int(whole) + [0.5] * bool(half):
            x = x * per_batch(factor(math.copysign(step, exponent)), x)
        return x

    return [x if x is None else times(x, e) for x, e in zip(arrays, exponents, strict=True)]


def times_power(x: Array | None, scale: Array, exponent: float) -> Array | None:
    return times_powers([x], scale, [exponent])[0]
