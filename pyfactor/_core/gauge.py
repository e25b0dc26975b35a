"""The phase convention for vectors, and its derivative.

The pivot of a column is its largest entry, near-ties going to the first. Fixing the gauge makes
the pivot real and positive. To keep it so, a tangent `dv` loses `iθv`, with
`θ = Im(dv[pivot]) / v[pivot]`. Partners, such as the right singular vectors, turn with it.
"""

import math
from typing import Any

from .libraries import Array, library_of
from .matrix import (
    column_products,
    conjugate,
    epsilon,
    inverse_size,
    is_complex,
    is_normal,
    masked,
    namespace,
    per_column,
)
from .options import Options


def _number(xp: Any, value: int, dtype: Any) -> Array:
    return xp.full((), value, dtype)


def unit_phase(x: Array) -> Array:
    """`x / |x|`, and 1 where `x` is 0, or complex and subnormal."""
    xp = namespace(x)
    if not is_complex(x):
        return xp.where(x < 0, *(library_of(x).fixed(_number, n, x.dtype) for n in (-1, 1)))
    size = xp.abs(x)
    return xp.where(is_normal(size), x * inverse_size(size), 1)


def find_pivots(vectors: Array) -> Array:
    xp = namespace(vectors)
    if vectors.size == 0:
        return xp.zeros(vectors.shape[:-2] + vectors.shape[-1:], dtype="int32")
    size = xp.abs(vectors)
    near_largest = size >= size.max(axis=-2, keepdims=True) * (1 - math.sqrt(epsilon(vectors)))
    return near_largest.argmax(axis=-2).astype("int32")


def _at_pivots(x: Array, pivots: Array) -> Array:
    return library_of(x).take_along_axis(x, per_column(pivots), -2)[..., 0, :]


def fix_phases(vectors: Array, *partners: Array) -> tuple[Array, ...]:
    """The pivots, then the vectors and their partners in the fixed gauge."""
    pivots = find_pivots(vectors)
    if vectors.size == 0:
        return (pivots, vectors, *partners)
    turn = per_column(conjugate(unit_phase(_at_pivots(vectors, pivots))))
    fixed = vectors * turn
    if is_complex(vectors):
        fixed = namespace(fixed).where(_pivot_mask(fixed, pivots), fixed.real, fixed)
    return (pivots, fixed, *(partner * turn for partner in partners))


def in_gauge(options: Options, vectors: Array, *partners: Array) -> tuple[Array, ...]:
    """As `fix_phases`. With `fixgauge=False` nothing turns, and there are no pivots."""
    if options.fixgauge:
        return fix_phases(vectors, *partners)
    return find_pivots(vectors[..., :0]), vectors, *partners


def phases_turn(options: Options, vectors: Array) -> bool:
    """Whether the gauge has a derivative. That of real vectors is a sign, which has none."""
    return options.fixgauge and is_complex(vectors)


def _pivot_mask(vectors: Array, pivots: Array) -> Array:
    return namespace(vectors).arange(vectors.shape[-2])[:, None] == per_column(pivots)


def _inverse_pivots(vectors: Array, pivots: Array) -> Array:
    return inverse_size(_at_pivots(vectors, pivots).real)


def phase_drift(vectors: Array, pivots: Array, tangent: Array) -> Array:
    """`iθ` for each column: the multiple of the vectors that their tangents must lose."""
    return per_column(1j * _at_pivots(tangent, pivots).imag * _inverse_pivots(vectors, pivots))


def phase_cotangent(pivots: Array, *pairs: tuple[Array, Array | None]) -> Array:
    """What the fix adds to the cotangent of the first of the `(vectors, cotangent)` pairs."""
    vectors = pairs[0][0]
    torque = sum(column_products(x, bar).imag for x, bar in pairs if bar is not None)
    correction = -1j * torque * _inverse_pivots(vectors, pivots)
    return masked(_pivot_mask(vectors, pivots), per_column(correction))
