"""Prepares a matrix for the iterations behind its principal root and logarithm.

Those serve most matrices as they are, once any zeros are sorted below the diagonal. Three kinds
need more. A singular one gets a tiny shift. One that is far from normal loses digits unless it is
triangular, so a unitary turns it to that form. And one with eigenvalues near the negative axis,
where the iterations crawl, gets a phase.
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
    real_dtype,
    safe_norm,
    take_columns,
)
from .lu import inverse
from .qr import qr
from .square_root import MOST_STEPS, paired

# By bits. So many steps serve any spectrum that keeps away from the negative axis, and are too few
# for rounding to carry an eigenvalue off it.
_USUAL_STEPS = {32: 12, 64: 20}
_SHARPENINGS = 10


def triangular_order(backend: Backend, a: Array) -> Array:
    """The permutation matrix in whose basis `a` is as upper triangular as its zeros allow.

    Pivoting keeps such a form, and with it the digits that its entries determine. Read the entries
    as the arrows of a graph: an index comes before all that it reaches, since it reaches more.
    """
    xp, n = backend.xp, a.shape[-1]
    unit = identity(n, a) + xp.zeros_like(a)

    def by_reach() -> Array:
        arrows = ((a != 0) | (unit != 0)).astype(real_dtype(a))
        reach = backend.repeat(n.bit_length(), lambda _, x: xp.minimum(x @ x, 1), arrows)
        return take_columns(unit, xp.argsort(-reach.sum(axis=-1), axis=-1))

    return backend.cond(backend.any(a == 0), by_reach, lambda: unit)


class Invertible(NamedTuple):
    """A matrix `b` that is the given one, or as near to it as rounding, and has an inverse."""

    b: Array
    inverse: Array
    null: Array  # The projector onto the null space along the other eigenvectors.
    singular: Array
    defective: Array  # Whether zero has a Jordan block. If so, `b` is the identity.


def _null_projector(backend: Backend, a: Array) -> tuple[Array, Array]:
    """Onto the eigenvalues up to about 2, and whether those have a Jordan block.

    `(a + 1)⁻¹` is about 1 on them, and small on the others. Polynomials take that to 1 and 0.
    """
    eps, rough = epsilon(a), inverse(backend, a + identity(a.shape[-1], a))
    size, square = safe_norm(rough), rough @ rough

    def sharper(_: Any, x: Array) -> Array:
        square = x @ x
        return 3 * square - 2 * (square @ x)

    null = backend.repeat(_SHARPENINGS, sharper, 2 * rough - square)
    # A Jordan block makes the inverse large. If rounding has split its values, the square vanishes.
    split = (size > 1) & (safe_norm(square) < eps ** (1 / 3) * size)
    return null, split | ~(size < eps**-0.5)


def invertible(backend: Backend, a: Array, rank_tol: float) -> Invertible:
    """The eigenvalues of a singular `a` that lie within rounding of zero get a tiny shift.

    It is singular only if a relative change of `rank_tol` in each entry can make the determinant
    vanish. So an eigenvalue of any size counts as long as the entries determine it.
    """
    xp, unit, a_inverse = backend.xp, identity(a.shape[-1], a), inverse(backend, a)
    suspect = ~(paired(a, a_inverse) * rank_tol < 1) | ~xp.isfinite(safe_norm(a_inverse))

    def shifted() -> Invertible:
        size = safe_norm(a)
        size = per_matrix(xp.where(inverse_size(size) > 0, size, 1))
        shift = max(rank_tol / 4, 4 * epsilon(a))
        null, defective = _null_projector(backend, a / size / shift)
        defective = suspect & defective
        # A negative eigenvalue of about that size makes the polynomials diverge. It is no zero.
        found = (
            suspect & ~defective & (safe_norm(null @ null - null) < 0.1) & (safe_norm(null) > 0.5)
        )
        null = masked(per_matrix(found), null)
        b = xp.where(per_matrix(defective), unit, a + null * (size * shift))
        return Invertible(b, inverse(backend, b), null, found | defective, defective)

    regular = Invertible(a, a_inverse, xp.zeros_like(a), suspect, suspect)
    return backend.cond(backend.any(suspect), shifted, lambda: regular)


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


def _cut(backend: Backend, w: Array, blur: Array) -> tuple[Array, Array]:
    """A `turn` for the eigenvalues `w`, and whether one is negative, to within its `blur`.

    The negative axis lies in the middle of a gap of `w turn²`. Values that lay on it are then above
    it, so their roots are `+i√|w|`, as in NumPy.
    """
    xp = backend.xp
    on_cut = (w.real < 0) & ~(abs(w.imag) > blur) & (abs(w.imag) <= epsilon(w) ** 0.25 * abs(w))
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
    small = a * per_matrix(inverse_size(largest(a)))
    w, v = backend.eig(small)
    wanted = wanted & xp.isfinite(safe_norm(v))
    # How far a relative change of the entries moves each value. A Jordan block scatters widely.
    left = abs(inverse(backend, masked(xp.isfinite(v), v))).swapaxes(-1, -2)
    reach = (left * (abs(small) @ abs(v))).sum(axis=-2)
    turn, on_cut = _cut(backend, w, rank_tol * xp.maximum(reach, largest(w, -1)[..., None]))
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
    unit = identity(a.shape[-1], a) + xp.zeros_like(a)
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
