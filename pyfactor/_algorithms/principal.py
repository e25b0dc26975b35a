"""Prepares a matrix for the iterations behind its principal root and logarithm.

Those serve most matrices as they are. Three kinds need more. A singular one gets a tiny shift. One
that is far from normal loses digits unless it is triangular, so a unitary turns it to that form.
And one with eigenvalues near the negative axis, where the iterations crawl, gets a phase.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    adjoint,
    epsilon,
    identity,
    inverse_size,
    is_complex,
    largest,
    masked,
    per_matrix,
    safe_norm,
)
from .lu import inverse
from .qr import qr
from .square_root import MOST_STEPS, either, paired

# By bits. So many steps serve any spectrum that keeps away from the negative axis, and are too few
# for rounding to carry an eigenvalue off it.
_USUAL_STEPS = {32: 12, 64: 20}


class Invertible(NamedTuple):
    """A matrix `b` that is the given one, or as near to it as rounding, and has an inverse."""

    b: Array
    inverse: Array
    null: Array  # The projector onto the null space along the other eigenvectors.
    singular: Array
    defective: Array  # Whether zero has a Jordan block. If so, `b` is the identity.


def invertible(backend: Backend, a: Array, rank_tol: float) -> Invertible:
    """A singular `a` becomes `b = a + ε`. Then `ε b⁻¹` is 1 on its null space, and tiny elsewhere.

    Singular means that a relative change of `rank_tol` in each entry can make the determinant
    vanish. So an eigenvalue of any size counts as long as the entries determine it.
    """
    xp, eps, unit = backend.xp, epsilon(a), identity(a.shape[-1], a)
    a_inverse = inverse(backend, a)
    singular = ~(paired(a, a_inverse) * rank_tol < 1) | ~xp.isfinite(safe_norm(a_inverse))

    def shifted() -> Invertible:
        size = safe_norm(a)
        size = per_matrix(xp.where(inverse_size(size) > 0, size, 1))
        shift = max(rank_tol / 8, 2 * eps)
        null = inverse(backend, a / size / shift + unit)
        # At a Jordan block this is no projector: it is huge, or its square vanishes.
        length = safe_norm(null)
        projects = (length < eps**-0.5) & (safe_norm(null @ null) >= eps ** (1 / 3) * length)
        pair = either(projects, (a + unit * (size * shift), null / size / shift), (unit, unit))
        null = masked(per_matrix(singular & projects), null)
        return Invertible(
            *either(singular, pair, (a, a_inverse)), null, singular, singular & ~projects
        )

    regular = Invertible(a, a_inverse, xp.zeros_like(a), singular, singular)
    return backend.cond(backend.any(singular), shifted, lambda: regular)


class Form(NamedTuple):
    """A matrix as `basis t basisᴴ`. `t turn²` has no negative eigenvalue, if `t` is complex."""

    basis: Array
    t: Array
    inverse: Array
    turn: Array
    on_cut: Array  # Whether an eigenvalue of `t` is known to lie on the negative real axis.


def inside(basis: Array, x: Array) -> Array:
    return adjoint(basis) @ x @ basis


def outside(basis: Array, x: Array) -> Array:
    return basis @ x @ adjoint(basis)


def _cut(backend: Backend, w: Array, rank_tol: float) -> tuple[Array, Array]:
    """A `turn` for the eigenvalues `w`, and whether one of them is negative.

    The negative axis lies in the middle of a gap of `w turn²`. Values that lay on it are then above
    it, so their roots are `+i√|w|`, as in NumPy.
    """
    xp = backend.xp
    blur = xp.minimum(rank_tol * largest(w, -1)[..., None], epsilon(w) ** 0.25 * abs(w))
    on_cut = (w.real < 0) & (abs(w.imag) <= blur)
    past = masked(~on_cut, xp.log(-w).imag)  # The angle past the axis, going anticlockwise.
    below = xp.where(past > 0, past, math.pi).min(axis=-1)
    above = xp.where(past <= 0, past, -math.pi).max(axis=-1)
    return xp.exp(-0.25j * (below + above)), on_cut.any(axis=-1)


def _triangular(backend: Backend, plain: Form, wanted: Array, rank_tol: float) -> Form:
    """The `wanted` matrices in their Schur form, nearly. A GPU has no kernel for that form itself.

    Made orthonormal, the eigenvectors are its basis. What their rounding leaves below the diagonal
    stays in `t`, so it makes no error.
    """
    xp, a = backend.xp, plain.t
    w, v = backend.eig(a * per_matrix(inverse_size(largest(a))))
    wanted = wanted & xp.isfinite(safe_norm(v))
    turn, on_cut = _cut(backend, w, rank_tol)
    turn = xp.where(wanted, turn, 1) if is_complex(a) else plain.turn
    v = v if is_complex(a) else v.real + v.imag  # It spans the plane of a conjugate pair.
    basis = qr(backend, xp.where(per_matrix(wanted), v, plain.basis), "householder")[0]
    t = inside(basis, a)
    return Form(basis, t, inverse(backend, t), turn, wanted & on_cut)


Attempt = Callable[[Form, Array], tuple[Array, Array, Array]]


def in_a_good_form(
    backend: Backend, given: Invertible, rank_tol: float, attempt: Attempt
) -> tuple[Form, Array, Array]:
    """A `Form`, the matrix that `attempt(form, most_steps)` gives for it, and where that failed.

    `attempt` returns what a `Root` holds. It runs on the matrix itself, and once more if in doubt.
    """
    xp, a, never = backend.xp, given.b, given.singular & False
    unit = xp.broadcast_to(identity(a.shape[-1], a), a.shape)
    plain = Form(unit, a, given.inverse, xp.ones(never.shape, a.dtype), never)
    usual = _USUAL_STEPS[np.finfo(a.dtype).bits]

    def once(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, _, doubtful, _ = state
        form = backend.cond(
            count > 0, lambda: _triangular(backend, plain, doubtful, rank_tol), lambda: plain
        )
        return count + 1, form, *attempt(form, usual + count * MOST_STEPS)

    # A loop, so that the attempt is compiled only once.
    _, form, x, _, failed = backend.while_loop(
        lambda state: backend.any(state[3]) & (state[0] < 2), once, (0, plain, a, ~never, never)
    )
    return form, x, failed if is_complex(a) else failed | form.on_cut
