"""The principal square root, and the equation of its derivative, from inverses and products.

Newton's step `S ← (S + S⁻¹)/2` takes each eigenvalue to the sign of its real part. Both problems
are such a sign of a block matrix:

    sign [0 A] = [0    √A]        sign [X  E] = [1 2Z]    where X Z + Z X = E.
         [1 0]   [1/√A  0],            [0 −X]   [0 −1],

No eigenvector appears, so repeated values and Jordan blocks are nothing special. The inverses cost
digits where `A` is ill conditioned. A few corrections from the residual win them back.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    MATRIX_AXES,
    epsilon,
    identity,
    inverse_size,
    largest,
    masked,
    namespace,
    per_matrix,
    safe_norm,
)
from .lu import inverse

Pair = tuple[Array, Array]

MOST_STEPS, _MOST_CORRECTIONS = 80, 6


class Root(NamedTuple):
    x: Array
    doubtful: Array  # For each matrix, whether a triangular form of it might give more digits.
    failed: Array  # If so, `x` is finite but meaningless.


def paired(x: Array, y: Array) -> Array:
    """`Σ |xᵢⱼ yⱼᵢ|`, a size of `x y` that no diagonal scaling of the basis changes."""
    return abs(x * y.swapaxes(-1, -2)).sum(axis=MATRIX_AXES)


def centring(square: Array, inverse_square: Array) -> Array:
    """A power of 2 that centres the eigenvalues of `S` on 1, from the sizes of `S²` and `S⁻²`."""
    xp = namespace(square)
    exponent = (xp.log2(inverse_square) - xp.log2(square)) / 4
    exponent = masked(xp.isfinite(exponent) & (abs(exponent) > 1), exponent)
    return per_matrix(xp.ldexp(xp.ones_like(square), xp.floor(exponent + 0.5).astype("int32")))


def _change(old: Array, new: Array) -> Array:
    return safe_norm(new - old) * inverse_size(safe_norm(new))


def either(mask: Array, new: Pair, old: Pair) -> Pair:
    where, mask = namespace(mask).where, per_matrix(mask)
    return where(mask, new[0], old[0]), where(mask, new[1], old[1])


def _sign(
    backend: Backend, step: Callable[[Pair], tuple[Pair, Array]], blocks: Pair, most: Array
) -> tuple[Pair, Array]:
    """The blocks after `step` has settled, and where it has. It also returns how far it moved."""
    xp, goal = backend.xp, math.sqrt(epsilon(blocks[0])) / 4  # The next step would square it.

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, active, settled, before, blocks = state
        new, moved = step(blocks)
        active = active & xp.isfinite(moved + safe_norm(new[0]) + safe_norm(new[1]))
        at_rounding = (before < 1e-2) & (moved > before / 2)
        settled = settled | (active & ((moved <= goal) | at_rounding))
        return count + 1, active & ~settled, settled, moved, either(active, new, blocks)

    far = xp.ones_like(largest(blocks[0]))
    _, _, settled, _, blocks = backend.while_loop(
        lambda state: backend.any(state[1]) & (state[0] < most),
        advance,
        (0, far > 0, far < 0, far, blocks),
    )
    return blocks, settled


def _denman_beavers(backend: Backend, a: Array, a_inverse: Array, most: Array) -> Pair:
    """The first of the two signs. Returns the root, and where it has settled."""

    def newton(y: Array, z: Array, y_inverse: Array, z_inverse: Array) -> tuple[Pair, Array]:
        factor = centring(paired(y, z), paired(y_inverse, z_inverse))
        new = (y * factor + z_inverse / factor) * 0.5, (z * factor + y_inverse / factor) * 0.5
        # The diagonal of `y z` shows an eigenvalue that is too small to show in a norm.
        defect = abs((new[0] * new[1].swapaxes(-1, -2)).sum(axis=-1) - 1).sum(axis=-1)
        return new, _change(y, new[0]) + _change(z, new[1]) + defect

    unit = backend.xp.broadcast_to(identity(a.shape[-1], a), a.shape)
    first = newton(a, unit, a_inverse, unit)[0]
    (root, _), settled = _sign(
        backend, lambda pair: newton(*pair, *(inverse(backend, x) for x in pair)), first, most
    )
    return root, settled


def _roughly_solved(backend: Backend, x: Array, turn: Array, e: Array) -> Array:
    """The second of the two signs."""

    def newton(pair: Pair) -> tuple[Pair, Array]:
        (x, e), x_inverse = pair, inverse(backend, pair[0])
        factor = centring(paired(x, x), paired(x_inverse, x_inverse))
        w = x_inverse / factor
        new = (x * factor + w) * 0.5, (e + w @ e @ w) * (factor * 0.5)
        return new, safe_norm(new[0] - identity(x.shape[-1], x)) ** 0.5 + _change(e, new[1])

    start = x * per_matrix(turn), e * per_matrix(turn)
    return _sign(backend, newton, start, MOST_STEPS)[0][1] * 0.5


def _excess(residual: Array, terms: Array) -> Array:
    """A residual, in units of what rounding leaves in a sum of such `terms`."""
    rounding = epsilon(residual) * (2 + residual.shape[-1] ** 0.5 / 2)
    return safe_norm(residual) * inverse_size(safe_norm(terms)) / rounding


def _corrected(
    backend: Backend, measure: Callable[[Array], Pair], solve: Callable[..., Array], x: Array
) -> Pair:
    """Adds `solve(x, residual)` to `x` while that helps. `measure` gives it, and its excess."""
    xp = backend.xp

    def correct(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, active, x, residual, excess = state
        new = x + solve(x, residual)
        left, new_excess = measure(new)
        better = active & (new_excess < excess)
        active = better & (new_excess > 1) & (new_excess < excess / 2)
        x, residual = either(better, (new, left), (x, residual))
        return count + 1, active, x, residual, xp.where(better, new_excess, excess)

    residual, excess = measure(x)
    _, _, x, _, excess = backend.while_loop(
        lambda state: backend.any(state[1]) & (state[0] < _MOST_CORRECTIONS),
        correct,
        (0, excess > 1, x, residual, excess),
    )
    return x, excess


def sylvester(backend: Backend, x: Array, turn: Array, e: Array) -> Array:
    """`Z` with `x Z + Z x = e`, where the eigenvalues of `x turn` lie right of zero."""
    xp, size = backend.xp, per_matrix(largest(e))
    finite = xp.isfinite(e).all(axis=MATRIX_AXES, keepdims=True)
    e = masked(finite, e * inverse_size(size))

    def measure(z: Array) -> Pair:
        residual = e - x @ z - z @ x
        return residual, _excess(residual, abs(x) @ abs(z) + abs(z) @ abs(x))

    def solve(_: Array, residual: Array) -> Array:
        return _roughly_solved(backend, x, turn, residual)

    return xp.where(finite, _corrected(backend, measure, solve, solve(x, e))[0] * size, np.nan)


def square_root(backend: Backend, a: Array, a_inverse: Array, turn: Array, most: Array) -> Root:
    """Of a finite `a` that is not empty, in `most` steps. `a turn²` has no negative eigenvalue."""
    unit, both = identity(a.shape[-1], a), per_matrix(turn * turn)
    x, settled = _denman_beavers(backend, a * both, a_inverse / both, most)
    a, x = either(settled, (a, x / per_matrix(turn)), (unit, unit))

    def measure(x: Array) -> Pair:
        residual = a - x @ x
        return residual, _excess(residual, abs(x) @ abs(x))

    # Newton's method for x² = a, unless a step has all but cancelled and left a root of noise.
    sound = measure(x)[1] < epsilon(a) ** -0.5
    x, excess = _corrected(backend, measure, lambda x, r: _roughly_solved(backend, x, turn, r), x)
    failed = ~settled | ~(excess < epsilon(a) ** -0.25)
    return Root(x, failed | ~sound | ~(_excess(a - x @ x, a) < 4), failed)
