"""Linear systems, by the LU factorization and two triangular solves."""

from .._backends import Array, Backend
from .._core.matrix import (
    diagonal,
    diagonal_matrix,
    epsilon,
    identity,
    per_row,
)


def _substituted(backend: Backend, packed: Array, rows: Array, upper: Array, b: Array) -> Array:
    xp = backend.xp
    lower = xp.tril(packed, -1) + identity(packed.shape[-1], packed)
    y = backend.solve_triangular(lower, xp.take_along_axis(b, per_row(rows), axis=-2), lower=True)
    return backend.solve_triangular(upper, y)


def lu_solve(backend: Backend, a: Array, b: Array) -> Array:
    """`a⁻¹ b` for entries of size 1 at most. A pivot below eps is raised to it."""
    xp, eps = backend.xp, epsilon(a)
    packed, rows = backend.lu(a)
    pivots = xp.where(xp.abs(diagonal(packed)) < eps, eps, diagonal(packed))
    return _substituted(backend, packed, rows, xp.triu(packed, 1) + diagonal_matrix(pivots), b)


def inverse(backend: Backend, a: Array) -> Array:
    """Of a finite `a`, however small its pivots. It is not finite if `a` is singular."""
    packed, rows = backend.lu(a)
    unit = backend.xp.broadcast_to(identity(a.shape[-1], a), a.shape)
    return _substituted(backend, packed, rows, packed, unit)
