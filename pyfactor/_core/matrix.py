"""Small operations on batched matrices, for any backend. None fails on an empty axis."""

import math
from typing import Any

import numpy as np

from .libraries import Array, library_of
from .libraries import squared as squared

MATRIX_AXES = (-2, -1)


def namespace(x: Array) -> Any:
    return library_of(x).xp


def is_complex(x: Array) -> bool:
    return x.dtype.kind == "c"


def real_dtype(x: Array) -> np.dtype[Any]:
    return np.finfo(x.dtype).dtype


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def conjugate(x: Array) -> Array:
    return x.conj() if is_complex(x) else x


def adjoint(x: Array) -> Array:
    """The conjugate transpose. That of an absent tangent or cotangent is absent."""
    return None if x is None else conjugate(x.swapaxes(-1, -2))


def hermitian_part(x: Array) -> Array:
    return (x + adjoint(x)) * 0.5


def antihermitian_part(x: Array) -> Array:
    return (x - adjoint(x)) * 0.5


def per_column(x: Array) -> Array:
    """A vector `[..., k]`, shaped to scale or mask the columns of a matrix."""
    return x[..., None, :]


def per_row(x: Array) -> Array:
    return x[..., :, None]


def per_matrix(x: Array) -> Array:
    return x[..., None, None]


def per_batch(x: Array, like: Array) -> Array:
    """One number for each matrix, shaped to broadcast against `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim)) if x.ndim else x


def _eye(xp: Any, n: int, dtype: Any) -> Array:
    return xp.eye(n, dtype=dtype)


def identity(n: int, like: Array) -> Array:
    return library_of(like).fixed(_eye, n, like.dtype)


def off_diagonal(n: int, like: Array) -> Array:
    return ~namespace(like).eye(n, dtype=bool)


def diagonal(x: Array) -> Array:
    return library_of(x).diagonal(x)


def diagonal_matrix(values: Array) -> Array:
    if values is None:
        return None
    return masked(library_of(values).fixed(_eye, values.shape[-1], bool), per_column(values))


def masked(mask: Array, x: Array) -> Array:
    """`x` where `mask` holds and 0 elsewhere, even where `x` is not finite."""
    return namespace(x).where(mask, x, 0)


def reciprocal(x: Array, mask: Array) -> Array:
    """`1/x` where `mask` holds and 0 elsewhere, with finite derivatives."""
    return library_of(x).reciprocal(x, mask)


def is_normal(size: Array) -> Array:
    """Whether a magnitude can be inverted. NumPy keeps subnormal numbers, where XLA gives 0."""
    return size >= np.finfo(size.dtype).tiny


def inverse_size(size: Array) -> Array:
    """`1/size`, and 0 for a magnitude that is zero or subnormal."""
    return reciprocal(size, is_normal(size))


def total(*terms: Array | None) -> Array:
    """The sum of the terms that are there, or `None`."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def largest(x: Array, axis: int | tuple[int, ...] = MATRIX_AXES) -> Array:
    """The largest magnitude along `axis`, and 0 if there is none."""
    return library_of(x).largest(x, axis) if x.size != 0 else abs(x).sum(axis=axis)


def largest_part(x: Array) -> Array:
    """The largest real or imaginary part of each matrix. Cheap, and it cannot overflow."""
    if is_complex(x):
        return namespace(x).maximum(largest(x.real), largest(x.imag))
    return largest(x)


def norm(x: Array, axis: int | tuple[int, ...] = MATRIX_AXES) -> Array:
    """The 2-norm of the entries along `axis`, for entries whose squares are in range."""
    return library_of(x).norm(x, axis)


def safe_norm(x: Array) -> Array:
    """The Frobenius norm, for entries of any size."""
    xp, size, limit = namespace(x), largest_part(x), np.finfo(x.dtype).maxexp
    # One of three powers of 2 brings the squares into range. To choose one takes no division.
    edge, far = 2.0 ** (limit // 4), 2.0 ** (limit * 5 // 8)
    unit = xp.where(size > edge, 1 / far, xp.where(size < 1 / edge, far, xp.ones_like(size)))
    return norm(x * per_matrix(unit)) / unit


def column_products(x: Array, y: Array) -> Array:
    """The inner product of each column of `x` with the same column of `y`."""
    return (conjugate(x) * y).sum(axis=-2)


def overlap(basis: Array, x: Array | None) -> Array:
    """`basisᴴ x`, for an `x` that may be absent."""
    return None if x is None else adjoint(basis) @ x


def project_out(basis: Array, x: Array) -> Array:
    """The part of `x` that is orthogonal to the orthonormal (or zero) columns of `basis`."""
    return x - basis @ (adjoint(basis) @ x)


def take(values: Array, index: Array) -> Array:
    return library_of(values).take_along_axis(values, index, -1)


def take_columns(x: Array, index: Array) -> Array:
    return take(x, per_column(index))


def pad_last(x: Array, width: int) -> Array:
    """Extend the last axis with zeros."""
    return namespace(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def noise(rows: int, columns: int, like: Array, seed: int = 0) -> Array:
    """Fixed pseudo-random reals of unit variance: a hash of the index, equal on all backends."""
    return library_of(like).fixed(_noise, rows, columns, real_dtype(like), seed)


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _noise(xp: Any, rows: int, columns: int, dtype: Any, seed: int) -> Array:
    # The arithmetic wraps around, in the signed integers that every array library has.
    row = xp.arange(rows, dtype=np.int32)[:, None]
    column = xp.arange(columns, dtype=np.int32)[None, :]
    bits = row * np.int32(columns) + column + _signed((seed + 1) * 0x9E3779B9)
    for multiplier in (0x7FEB352D, 0x846CA68B, 0x9E3779B1):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _signed(multiplier)
    return (bits ^ _signed(2**31)).astype(dtype) * (2.0**-31 * math.sqrt(3))
