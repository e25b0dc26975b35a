"""The matrix exponential and its Fréchet derivatives of any order, from products alone.

The matrix is halved until a Taylor polynomial is exact to rounding, and the result is squared back.
The halvings follow `max(‖A⁴‖^¼, ‖A⁵‖^⅕)`, which bounds the remainder and can be far below `‖A‖`
(Al-Mohy and Higham, SIAM J. Matrix Anal. Appl. 31, 2009).

Derivatives run the same steps on `A + ε₁E₁ + … + εₖEₖ`, with each `εᵢ² = 0`. Such a *jet* is a list
of `2ᵏ` matrices: the bits of an index say which `ε` its matrix multiplies. `None` stands for zero.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .._backends import Array, Backend
from .._matrix import identity, largest, per_matrix, real_dtype, total

Jet: TypeAlias = list[Array]

# The polynomial is one in A⁵, whose coefficients are of degree 4 (Paterson and Stockmeyer).
_STRIDE = 5
# By bits, how many such coefficients leave a remainder below rounding at norm 1.
_BLOCKS = {32: 3, 64: 4}


def _product(x: Jet, y: Jet) -> Jet:
    def terms(whole: int) -> list[Array]:
        pairs = [(x[part], y[whole ^ part]) for part in range(whole + 1) if part & whole == part]
        return [left @ right for left, right in pairs if left is not None and right is not None]

    return [total(*terms(whole)) for whole in range(len(x))]


def _times(x: Jet, factor: Array) -> Jet:
    return [None if part is None else part * factor for part in x]


def _sum(*jets: Jet) -> Jet:
    return [total(*parts) for parts in zip(*jets, strict=True)]


def _log_norm(backend: Backend, a: Array, shift: int = 0) -> Array:
    """`log₂ ‖a‖₁`. The norm is taken of `a / 2^shift`, so that it does not overflow."""
    size = largest((backend.xp.abs(a * 2.0**-shift if shift else a)).sum(axis=-2), -1)
    return backend.xp.log2(backend.xp.maximum(size, np.finfo(a.dtype).tiny)) + shift


def _power_of_two(backend: Backend, exponent: Array, like: Array) -> Array:
    return per_matrix(backend.xp.ldexp(backend.xp.ones(exponent.shape, real_dtype(like)), exponent))


def _taylor(powers: list[Jet], factor: Array) -> Jet:
    """The polynomial at `factor · A`, from the first five `powers` of `A`."""
    a = powers[0][0]
    one = [identity(a.shape[-1], a), *[None] * (len(powers[0]) - 1)]
    lower, top = [one, *powers[:-1]], _times(powers[-1], factor**_STRIDE)

    def block(index: int) -> Jet:
        weights = [factor**p * (1 / math.factorial(_STRIDE * index + p)) for p in range(_STRIDE)]
        return _sum(*[_times(x, weight) for x, weight in zip(lower, weights, strict=True)][::-1])

    last = _BLOCKS[np.finfo(a.dtype).bits] - 1
    result = block(last)
    for index in reversed(range(last)):
        result = _sum(_product(result, top), block(index))
    return result


def exponential(backend: Backend, a: Array, directions: Sequence[Array] = ()) -> Array:
    """`exp(a)` for a finite `a`, differentiated once along each of the `directions`."""
    if a.size == 0:
        return backend.xp.zeros_like(a)
    xp, jet = backend.xp, [a, *[None] * (2 ** len(directions) - 1)]
    for bit, direction in enumerate(directions):
        jet[1 << bit] = direction

    # These halvings are surely enough, and keep the powers in range. Some are then taken back.
    enough = xp.maximum(xp.ceil(_log_norm(backend, a, shift=32)), 0).astype("int32")
    for part in (enough // 2, enough - enough // 2):
        jet = _times(jet, _power_of_two(backend, -part, a))
    powers = [jet]
    while len(powers) < _STRIDE:
        powers.append(_product(powers[-1], jet))
    growth = xp.maximum(_log_norm(backend, powers[3][0]) / 4, _log_norm(backend, powers[4][0]) / 5)
    spare = xp.clip(xp.floor(-growth), 0, np.finfo(a.dtype).maxexp // 12).astype("int32")
    spare = xp.minimum(spare, enough)
    squarings = enough - spare

    def square(index: Array, x: Jet) -> Jet:
        if a.ndim == 2:
            return _product(x, x)
        due = per_matrix(index < squarings)
        return [xp.where(due, new, old) for new, old in zip(_product(x, x), x, strict=True)]

    start = _taylor(powers, _power_of_two(backend, spare, a))
    return backend.repeat(squarings.max(), square, start)[-1]
