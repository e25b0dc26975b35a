"""Preconditioned conjugate gradients, for many Hermitian positive systems at once."""

from collections.abc import Callable

from ..._backends import Array, Backend
from ..._core.matrix import (
    column_products,
    inverse_size,
    largest,
    masked,
    namespace,
    norm,
    per_column,
    reciprocal,
)

_MOST_STEPS = 500
# The true residual may be this many times the goal of the iteration, for the rounding in both.
_ROUNDING = 16


def conjugate_gradient(
    backend: Backend,
    operator: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    project: Callable[[Array], Array],
    rhs: Array,
    tolerance: Array,
    most_steps: int | None = None,
) -> tuple[Array, Array]:
    """Solve column by column to a relative `tolerance`, in the range of the preconditioner.

    `project` is the projector onto that range. Returns the solution and, for each column that
    missed, its residual. That residual is computed afresh from the solution:
    the one that the iteration carries along can vanish after a breakdown, or drift from the truth.
    """
    xp, size = backend.xp, largest(rhs, -2)
    # A part outside the range would stay in the residual, and its rounding would steer the steps.
    rhs = project(rhs * per_column(inverse_size(size)))
    direction = precondition(rhs)

    def products(x: Array, y: Array) -> Array:
        return backend.steering(column_products(x, y).real)

    def ratio(above: Array, below: Array, mask: Array) -> Array:
        return xp.asarray(per_column(above * reciprocal(below, mask)))

    first = products(rhs, direction)
    goal = namespace(first).maximum(abs(first), 1) * backend.steering(tolerance) ** 2

    def unfinished(state: tuple[Array, ...]) -> Array:
        return backend.any(abs(state[-1]) > goal) & (state[0] < (most_steps or _MOST_STEPS))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, residual, direction, energy = state
        image = operator(direction)
        curvature, active = products(direction, image), abs(energy) > goal
        length = ratio(energy, curvature, active & (curvature != 0))
        x, residual = x + length * direction, residual - length * image
        descent = precondition(residual)
        new_energy = namespace(energy).where(active, products(residual, descent), energy)
        direction = descent + ratio(new_energy, energy, active) * direction
        return count + 1, x, residual, direction, new_energy

    x = backend.while_loop(unfinished, step, (0, xp.zeros_like(rhs), rhs, direction, first))[1]
    x = project(x)  # The residual cannot show a drift along a null vector of the operator.
    # Given `‖x‖` alone, XLA fuses all that reads `x` with it, into a GPU kernel of few blocks.
    residual, given, found = norm(xp.stack([project(rhs - operator(x)), rhs, x]), -2)
    missed = residual > _ROUNDING * tolerance * (given + found)
    return x * per_column(size), masked(missed, residual * size)
