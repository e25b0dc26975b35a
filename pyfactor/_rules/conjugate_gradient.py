"""Preconditioned conjugate gradients, for many Hermitian positive systems at once."""

from collections.abc import Callable

from .._backends import Array, Backend
from .._matrix import column_products, inverse_size, largest, masked, per_column, reciprocal

_MOST_STEPS = 500


def conjugate_gradient(
    backend: Backend,
    operator: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    tolerance: Array,
) -> tuple[Array, Array]:
    """Solve column by column to a relative `tolerance`, within the preconditioner's range.

    Returns the solution and, for each matrix, the largest residual of a column that missed.
    """
    xp, size = backend.xp, largest(rhs, -2)
    residual = rhs * per_column(inverse_size(size))
    direction = precondition(residual)
    first = column_products(residual, direction).real
    goal = xp.maximum(first, 1) * tolerance**2

    def unfinished(state: tuple[Array, ...]) -> Array:
        return backend.any(state[-1] > goal) & (state[0] < _MOST_STEPS)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, residual, direction, energy = state
        image = operator(direction)
        curvature, active = column_products(direction, image).real, energy > goal
        length = per_column(energy * reciprocal(curvature, active & (curvature != 0)))
        x, residual = x + length * direction, residual - length * image
        descent = precondition(residual)
        new_energy = xp.where(active, column_products(residual, descent).real, energy)
        direction = descent + per_column(new_energy * reciprocal(energy, active)) * direction
        return count + 1, x, residual, direction, new_energy

    start = (0, xp.zeros_like(residual), residual, direction, first)
    _, x, _, _, energy = backend.while_loop(unfinished, step, start)
    return x * per_column(size), largest(masked(energy > goal, xp.sqrt(xp.abs(energy)) * size), -1)
