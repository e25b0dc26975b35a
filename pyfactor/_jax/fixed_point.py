"""A fixed point under JAX: a loop, whose derivative is one linear solve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._algorithms.fixed_point import (
    FixedPointInfo,
    Iteration,
    Leaves,
    is_inexact,
    packed,
    unpacked,
)
from .._backends import Array
from .._calls.stepping import Stepping
from .backend import JAX
from .sealed import sealed


@dataclass(frozen=True, eq=False)
class _Programs:
    """The step with and without its checks, and `watch`. Each has constants that travel apart."""

    iteration: Iteration
    jaxprs: Sequence[Any]

    def bound(self, which: int, consts: Leaves) -> Callable[[Leaves], Leaves]:
        return lambda x: jax.core.eval_jaxpr(self.jaxprs[which], consts, *x)


_CHECKED, _QUIET, _WATCH = range(3)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _iterated(programs: _Programs, start: Leaves, consts: Any, site: Array) -> Any:
    step, watch = (programs.bound(i, consts[i]) for i in (_CHECKED, _WATCH))
    return programs.iteration.iterated(JAX, step, watch, start, site)


def _replaced(arrays: Leaves, places: Sequence[int], new: Leaves) -> list[Array]:
    chosen = dict(zip(places, new, strict=True))
    return [chosen.get(i, x) for i, x in enumerate(arrays)]


def _differentiate(programs: _Programs, primals: Any, tangents: Any) -> Any:
    (_, consts, site), (x, info) = primals, sealed(_iterated, static=1)(programs, *primals)
    floats = [i for i, leaf in enumerate(x) if is_inexact(leaf)]
    moving = [i for i, dx in enumerate(tangents[1][_CHECKED]) if not isinstance(dx, SymbolicZero)]
    zeros = zero_from_primal((x, info), symbolic_zeros=True)
    if not moving:
        return (x, info), zeros

    def step(which: int, places: Sequence[int], state: Leaves, parameters: Leaves = ()) -> Leaves:
        new = programs.bound(which, _replaced(consts[which], places, parameters))
        return [leaf for leaf in new(_replaced(x, floats, state)) if is_inexact(leaf)]

    state, directions = [x[i] for i in floats], [tangents[1][_CHECKED][i] for i in moving]
    checked = jax.linearize(
        partial(step, _CHECKED, moving), state, [consts[_CHECKED][i] for i in moving]
    )[1]
    jacobian = jax.linearize(partial(step, _QUIET, ()), state)[1]

    def operator(dx: Array) -> Array:
        return dx - packed(jacobian(unpacked(dx, state)))

    # This zero is linear in the tangents. So in reverse mode the solution goes through every
    # pullback of the step, and meets its checks, even where no parameter lies behind that.
    nothing = 0 * directions[0].ravel()[:1].real.sum()
    rhs = checked([jnp.full_like(leaf, nothing.astype(leaf.dtype)) for leaf in state], directions)
    solve = partial(programs.iteration.solved, JAX, site=site)
    with JAX.arithmetic():
        moved = unpacked(lax.custom_linear_solve(operator, packed(rhs), solve, solve), state)
    checked(moved, directions)  # For the checks of forward mode, on the whole tangent.
    return (x, info), (_replaced(zeros[0], floats, moved), zeros[1])


_iterated.defjvp(_differentiate, symbolic_zeros=True)


def fixed_point(stepping: Stepping, start: Leaves, params: Any) -> tuple[Leaves, FixedPointInfo]:
    """As `Runner.fixed_point`. The `params` are recorded, as is all that the step closes over."""
    start = [
        x.astype(x.dtype) if jax.typeof(x).weak_type else x for x in start
    ]  # No longer weakly typed.
    steps = (partial(stepping.step, params=params, checked=flag) for flag in (True, False))
    closed = [jax.make_jaxpr(lambda x, f=f: f(x))(start) for f in (*steps, stepping.watch)]
    programs = _Programs(stepping.iteration, [own.jaxpr for own in closed])
    consts = [[*map(jnp.asarray, own.consts)] for own in closed]
    return sealed(_iterated, static=1)(programs, start, consts, jnp.asarray(stepping.site))
