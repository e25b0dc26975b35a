"""Restarted GMRES, for many systems at once: one for each column."""

from collections.abc import Callable

import numpy as np

from ..._algorithms.krylov import Arnoldi
from ..._backends import Array, Backend
from ..._core.matrix import (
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
    project_out,
)

_CYCLE = 24


def gmres(
    backend: Backend,
    operator: Callable[[Array], Array],
    locked: Array,
    rhs: Array,
    tolerance: float,
    budget: float,
) -> tuple[Array, Array]:
    """As `conjugate_gradient`, outside the span of `locked`, for any `operator` of norm near 1.

    With `A V = V' H` from Arnoldi's process, and the residual `r` along the first column of `V`,
    the step `V y` leaves `‖ ‖r‖ e₁ − H y ‖`. Each cycle takes the `y` for which that is least.
    """
    xp, size = backend.xp, largest(rhs, -2)
    steps = min(_CYCLE, locked.shape[-2] - locked.shape[-1])
    if steps == 0:
        return xp.zeros_like(rhs), xp.zeros_like(size)
    rhs = project_out(locked, project_out(locked, rhs * per_column(inverse_size(size))))

    # To Arnoldi's process, each column is a block of width 1 in a batch.
    def apart(x: Array) -> Array:
        return per_row(x.swapaxes(-1, -2))

    def together(x: Array) -> Array:
        return x[..., 0].swapaxes(-1, -2)

    arnoldi = Arnoldi(
        backend, lambda x: apart(operator(together(x))), locked[..., None, :, :], 1, steps
    )

    def missed(x: Array, residual: Array) -> Array:
        length = norm(residual, -2)
        return masked(~(length <= tolerance * (norm(rhs, -2) + norm(x, -2))), length)

    def cycle(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, count, x, residual = state
        start = arnoldi.started(arnoldi.orthonormal(apart(residual)))
        rows, coefficients = arnoldi.filled(start, 0, count)
        q, r = backend.householder_qr(coefficients.swapaxes(-1, -2))
        r = r + diagonal_matrix(masked(abs(diagonal(r)) < epsilon(r), xp.ones_like(diagonal(r))))
        y = backend.solve_triangular(r, adjoint(q[..., :1, :]) * per_matrix(norm(residual, -2)))
        x = x + together(rows[..., :steps, :].swapaxes(-1, -2) @ y)
        before, residual = norm(residual, -2), project_out(locked, rhs - operator(x))
        # A system with no solution stalls, and is not worth the whole budget.
        useful = (missed(x, residual) > 0) & (norm(residual, -2) < before * (1 - 1e-4))
        return backend.any(useful) & (count + 2 * steps < budget), count + steps + 1, x, residual

    state = backend.any(size > 0), backend.steering(np.int32(0)), xp.zeros_like(rhs), rhs
    _, _, x, residual = backend.while_loop(lambda state: state[0], cycle, state)
    return x * per_column(size), missed(x, residual) * size
