"""The unitaries that relate two uniform MPS.

If `Nᵢˢ gᵢ₊₁ = φᵢ gᵢ Oᵢˢ` for the new and old tensors, the mixed transfer matrix `X ↦ Σₛ Nˢ X Oˢᴴ`
has the leading vector `g ρ`, where `ρ` is the positive one of the old state. So `g` is its polar
factor. That is poor where `ρ` is tiny, so sweeps then fit each `g` to its two tensors in turn.

Reference: Francuz, Schuch and Vanhecke, arXiv:2311.11894.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from .._backends import Array, Backend
from .._core.gauge import fix_phases, unit_phase
from .._core.matrix import (
    adjoint,
    conjugate,
    identity,
    inverse_size,
    is_complex,
    largest,
    masked,
    norm,
    per_matrix,
    total,
)
from .krylov import Krylov
from .maps import LinearMap
from .newton_schulz import polar_factor
from .svd import svd_or_nan

_MOST_PRODUCTS, _MOST_SWEEPS = 2000, 50


def _leftwards(pair: Sequence[Array], x: Array) -> Array:
    """`Σₛ Nˢ X Oˢᴴ`, for the `pair` of tensors `[..., d, χ, χ]`."""
    new, old = pair
    return (new @ x[..., None, :, :] @ adjoint(old)).sum(axis=-3)


def _normalised(x: Array) -> Array:
    return x * per_matrix(inverse_size(largest(x)))


def _leading(backend: Backend, pairs: list[tuple[Array, Array]]) -> Array:
    """Of the mixed transfer matrix of the whole cell, on its first bond."""
    like, batch, chi = pairs[0][0], pairs[0][0].shape[:-3], pairs[0][0].shape[-2]

    def times(block: Array) -> Array:
        x = backend.xp.moveaxis(block, -1, 0).reshape(-1, *batch, chi, chi)
        x = reduce(lambda x, pair: _leftwards(pair, x), pairs[::-1], x)
        return backend.xp.moveaxis(x.reshape(-1, *batch, chi * chi), 0, -1)

    transfer = LinearMap((*batch, chi * chi, chi * chi), like.dtype, like, times, times)
    ritz = (
        Krylov(backend, transfer, False, "largest_magnitude", 1, 0, 0.0, _MOST_PRODUCTS).run().ritz
    )
    x = fix_phases(ritz.right)[1].reshape(*batch, chi, chi)
    return x if is_complex(like) else x.real


def matched(backend: Backend, *tensors: Array) -> tuple[list[Array], Array, Array]:
    """For the new tensors `[..., χ, d, χ]` and then the old: each `g`, the phases, the residual."""
    xp, count, pairs = backend.xp, len(tensors) // 2, []
    finite = total(*((x - x).real.sum(axis=(-3, -2, -1)) for x in tensors))
    for given in zip(tensors[:count], tensors[count:], strict=True):
        new, old = (masked(xp.isfinite(x), x).swapaxes(-3, -2) for x in given)
        gain = per_matrix(inverse_size(largest(old, (-3, -2, -1))))[..., None]
        pairs.append((new * gain, old * gain))
    vectors = [_leading(backend, pairs)]
    for pair in pairs[:0:-1]:
        vectors.insert(1, _normalised(_leftwards(pair, vectors[1 % len(vectors)])))

    def fitted(turns: list[Array]) -> tuple[Array, Array]:
        """The best phases for these unitaries, and the residual with those."""
        phases, misfits = [], []
        for i, (new, old) in enumerate(pairs):
            turned = (
                adjoint(turns[i])[..., None, :, :] @ new @ turns[(i + 1) % count][..., None, :, :]
            )
            phases.append(unit_phase((conjugate(old) * turned).sum(axis=(-3, -2, -1))))
            difference = turned - per_matrix(phases[-1])[..., None] * old
            size = xp.maximum(norm(new, (-3, -2, -1)), norm(old, (-3, -2, -1)))
            misfits.append(norm(difference, (-3, -2, -1)) * inverse_size(size))
        return xp.stack(phases, axis=-1), reduce(xp.maximum, misfits)

    def around(i: int, which: int, right: Array, left: Array) -> Array:
        """The new or old matrices on both sides of bond `i`, in one row, with their far sides."""
        after = pairs[i][which] @ right[..., None, :, :]
        before = adjoint(pairs[i - 1][which]) @ left[..., None, :, :]
        rows = (x.swapaxes(-3, -2).reshape(*x.shape[:-3], x.shape[-2], -1) for x in (after, before))
        return xp.concatenate([*rows], axis=-1)

    # The new row is g times the old one. Its isometric factor stands in for the old row, which
    # would square the small weights.
    units, isometries = [identity(x.shape[-1], x) for x in vectors], []
    for i in range(count):
        u, _, vh = svd_or_nan(backend, around(i, 1, units[(i + 1) % count], units[i - 1]))
        isometries.append(adjoint(u @ vh))

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, number, turns, phases, before = state
        turns = list(turns)
        for i in range(count):
            right = turns[(i + 1) % count] * per_matrix(conjugate(phases[..., i]))
            row = around(i, 0, right, turns[i - 1] * per_matrix(phases[..., i - 1]))
            turns[i] = polar_factor(backend, _normalised(row @ isometries[i]))
        phases, residual = fitted(turns)
        return (
            backend.any(residual < 0.9 * before) & (number < _MOST_SWEEPS),
            number + 1,
            turns,
            phases,
            residual,
        )

    turns = [polar_factor(backend, x) for x in vectors]
    state = backend.while_loop(lambda state: state[0], sweep, (np.True_, 1, turns, *fitted(turns)))
    return state[2], state[3], state[4] + finite
