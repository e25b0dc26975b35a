"""The matrix exponential and its Fréchet derivatives of any order, from products alone.

The matrix is halved until a Taylor polynomial is exact to rounding, and the result is squared back.
The halvings follow `max(‖A⁴‖^¼, ‖A⁵‖^⅕)`, which bounds the remainder and can be far below `‖A‖`
(Al-Mohy and Higham, SIAM J. Matrix Anal. Appl. 31, 2009).

One huge entry still forces so many halvings that `1 + hAᵢᵢ` would round to 1, and `hAᵢⱼ` underflow,
at the step `h = 2⁻ˢ`. So we hold `exp(hA)` as `D + hG`. `G` keeps the size of `A`. The diagonal `D`
is 1 or 0, whichever is nearer, so that an entry that decays keeps its digits too. As `D² = D`,
squaring gives `D + 2hG′` with `G′ = (hG² + DG + GD)/2`, and a needless halving costs no accuracy.

Derivatives run the same steps on a `Jet`.
"""

import math
from collections.abc import Sequence

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    diagonal,
    diagonal_matrix,
    largest,
    off_diagonal,
    per_column,
    per_matrix,
    real_dtype,
)
from .jets import Jet, jet_of, product, summed, times

# The polynomial is one in A⁵, whose coefficients hold A to A⁵ (Paterson and Stockmeyer).
_STRIDE = 5
# By bits, how many such coefficients leave a remainder below rounding at norm 1.
_BLOCKS = {32: 3, 64: 4}


def _log_norm(backend: Backend, a: Array) -> Array:
    """`log₂ ‖a‖₁`. The norm is taken of `a / 2³²`, so that it does not overflow."""
    size = largest(backend.xp.abs(a * 2.0**-32).sum(axis=-2), -1)
    return backend.xp.log2(backend.xp.maximum(size, np.finfo(a.dtype).tiny)) + 32


def _power_of_two(backend: Backend, exponent: Array, like: Array) -> Array:
    return per_matrix(backend.xp.ldexp(backend.xp.ones(exponent.shape, real_dtype(like)), exponent))


def _step(backend: Backend, halvings: Array, like: Array) -> tuple[Array, Array]:
    """`h = 2^−halvings` as two factors, since it may be out of range itself."""
    half = halvings // 2
    return _power_of_two(backend, -half, like), _power_of_two(backend, half - halvings, like)


def _times_step(x: Jet, step: tuple[Array, Array]) -> Jet:
    return times(times(x, step[0]), step[1])


def _taylor(powers: list[Jet], step: tuple[Array, Array]) -> Jet:
    """`(exp(hA) − 1)/h`, from the `powers` `(hA)ᵖ/h` for `p` from 1 to 5."""
    top = _times_step(powers[-1], step)

    def block(index: int) -> Jet:
        numbered = enumerate(powers, start=_STRIDE * index + 1)
        return summed(*[times(x, 1 / math.factorial(p)) for p, x in numbered][::-1])

    last = _BLOCKS[np.finfo(top[0].dtype).bits] - 1
    result = block(last)
    for index in reversed(range(last)):
        result = summed(product(result, top), block(index))
    return result


def _squared(backend: Backend, d: Array, g: Jet, step: tuple[Array, Array]) -> tuple[Array, Jet]:
    """`D` and `G` for twice the step. `d` is the diagonal of `D`, as a row."""
    xp, rest = backend.xp, per_column(diagonal(g[0])) * step[0] * step[1]
    nearer = (d + rest.real > 0.5).astype(d.dtype)
    moved = (rest + (d - nearer)) / step[0] / step[1]
    g = [xp.where(off_diagonal(d.shape[-1], d) | (nearer == d), g[0], moved), *g[1:]]
    square = product(times(g, step[0] * 0.5), times(g, step[1]))
    return nearer, summed(square, times(g, (nearer + nearer.swapaxes(-1, -2)) * 0.5))


def exponential(backend: Backend, a: Array, directions: Sequence[Array] = ()) -> Array:
    """`exp(a)` for a finite `a` that is not empty, differentiated along the `directions`."""
    xp, jet = backend.xp, jet_of(a, directions)

    # These halvings are surely enough, and keep the powers in range. Some are then taken back.
    enough = xp.maximum(xp.ceil(_log_norm(backend, a)), 0).astype("int32")
    powers, halved = [jet], _times_step(jet, _step(backend, enough, a))
    while len(powers) < _STRIDE:
        powers.append(product(powers[-1], halved))
    fourth, fifth = (
        (_log_norm(backend, powers[p - 1][0]) - enough.astype(real_dtype(a))) / p for p in (4, 5)
    )
    spare = xp.clip(xp.floor(-xp.maximum(fourth, fifth)), 0, np.finfo(a.dtype).maxexp // 12)
    squarings = xp.maximum(enough - spare.astype("int32"), 0)
    factor = _power_of_two(backend, enough - squarings, a)
    powers = [times(x, factor**p) if p else x for p, x in enumerate(powers)]

    def square(index: Array, state: tuple[Array, Jet]) -> tuple[Array, Jet]:
        left = xp.maximum(squarings - index, 0).astype("int32")
        d, g = _squared(backend, *state, _step(backend, left, a))
        if a.ndim == 2:
            return d, g
        due, both = per_matrix(left > 0), zip(g, state[1], strict=True)
        return xp.where(due, d, state[0]), [xp.where(due, new, old) for new, old in both]

    start = xp.ones_like(a[..., :1, :].real), _taylor(powers, _step(backend, squarings, a))
    d, g = backend.repeat(squarings.max(), square, start)
    return g[-1] if directions else g[0] + diagonal_matrix(d[..., 0, :])
