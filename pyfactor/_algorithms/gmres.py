"""Restarted GMRES, for many systems at once: one for each column.

With `A V = V' H` from Arnoldi's process, and the residual `r` along the first column of `V`, the
step `V y` leaves `‖ ‖r‖ e₁ − H y ‖`. Each cycle takes the `y` for which that is least. The least is
`‖r‖/‖z‖`, where `zᵀH = 0` and `z₁ = 1`, and each new column of `H` gives one more entry of `z`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    adjoint,
    diagonal,
    diagonal_matrix,
    epsilon,
    inverse_size,
    largest,
    masked,
    norm,
    per_column,
    per_matrix,
    per_row,
)
from .krylov import Arnoldi


class Solution(NamedTuple):
    x: Array
    missed: Array  # For each column, its true residual if that is above the tolerance, or else 0.
    stalled: Array  # One flag: whether it stopped before its budget did.


def _apart(x: Array) -> Array:
    """To Arnoldi's process, each column is a block of width 1 in a batch."""
    return per_row(x.swapaxes(-1, -2))


def _together(x: Array) -> Array:
    return x[..., 0].swapaxes(-1, -2)


def _correction(
    arnoldi: Arnoldi, residual: Array, goal: Array, count: Array, budget: float
) -> tuple[Array, Array]:
    """One cycle, which ends once each residual is down to its `goal`, and the count of products."""
    backend, xp, length = arnoldi.backend, arnoldi.backend.xp, norm(residual, -2)
    places = xp.arange(arnoldi.size + 1)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, j, relation, z = state
        relation = arnoldi.step(j, count + j, relation)
        column, is_next = (
            backend.rows(relation.coefficients, j, 1)[..., 0, :],
            places == xp.asarray(j + 1),
        )
        below = masked(is_next, column).sum(axis=-1)
        # The whole of z is kept as a unit vector, so that nothing is divided.
        z = xp.where(is_next, -(z * column).sum(axis=-1, keepdims=True), z * below[..., None])
        z = z * inverse_size(norm(z, -1))[..., None]
        unfinished = backend.any(length * abs(z[..., 0]) > goal)
        return unfinished & (j + 1 < arnoldi.size) & (count + j + 2 < budget), j + 1, relation, z

    start = arnoldi.started(arnoldi.orthonormal(_apart(residual)))
    first = 0 * start.coefficients[..., 0, :] + (places == 0)
    _, steps, (rows, coefficients), _ = backend.while_loop(
        lambda state: state[0], step, (np.True_, 0 * count, start, first)
    )
    q, r = backend.householder_qr(coefficients.swapaxes(-1, -2))
    useful = (abs(diagonal(r)) > 8 * epsilon(r)) & (places[:-1] < xp.asarray(steps))
    given = masked(per_row(useful), adjoint(q[..., :1, :])) * per_matrix(length)
    y = backend.solve_triangular(r + diagonal_matrix((~useful).astype(r.dtype)), given)
    return _together(rows[..., :-1, :].swapaxes(-1, -2) @ y), count + steps + 1


def gmres(
    backend: Backend,
    operator: Callable[[Array], Array],
    locked: Array | None,
    rhs: Array,
    tolerance: float,
    budget: float,
    cycle_length: int = 30,
) -> Solution:
    """Solve to a relative `tolerance` outside the span of `locked`. The norm is not far below 1."""
    xp, size = backend.xp, largest(rhs, -2)
    steps = min(cycle_length, rhs.shape[-2] - (0 if locked is None else locked.shape[-1]))
    if steps == 0:
        return Solution(xp.zeros_like(rhs), xp.zeros_like(size), xp.asarray(np.False_))
    each = None if locked is None else locked[..., None, :, :]
    arnoldi = Arnoldi(backend, lambda x: _apart(operator(_together(x))), each, 1, steps)

    def free(x: Array) -> Array:
        return _together(arnoldi.free(_apart(x)))

    rhs = free(free(rhs * per_column(inverse_size(size))))
    goal = tolerance * norm(rhs, -2)

    def missed(x: Array, residual: Array) -> Array:
        """A large solution leaves more rounding, but one that is too large proves nothing."""
        rounding = xp.minimum(64 * epsilon(x) * norm(x, -2), epsilon(x) ** 0.5)
        return masked(~(norm(residual, -2) <= goal + rounding), norm(residual, -2))

    def cycle(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, count, x, before = state
        change, count = _correction(arnoldi, before, goal / 2, count, budget)
        x = x + change
        residual = free(rhs - operator(x))
        # A system with no solution stalls, and is not worth the whole budget.
        gains = (missed(x, residual) > 0) & (norm(residual, -2) < norm(before, -2) * (1 - 1e-4))
        return backend.any(gains) & (count + 1 < budget), count, x, residual

    state = backend.any(size > 0), backend.steering(np.int32(0)), xp.zeros_like(rhs), rhs
    _, count, x, residual = backend.while_loop(lambda state: state[0], cycle, state)
    return Solution(
        x * per_column(size), missed(x, residual) * size, xp.asarray(count + 1 < budget)
    )
