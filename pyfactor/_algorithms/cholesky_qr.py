"""QR of a tall matrix from its Gram matrix: products, Cholesky factors and triangular solves.

A pass replaces `Q` by `Q R⁻¹`, where `RᴴR = QᴴQ + shift`. The solve is backward stable, so
`Q R = A` holds throughout, and the next Gram matrix tells how orthogonal `Q` has become. The
shift keeps the factorization alive; each pass then lowers the condition number by about `1/√eps`.
"""

import math
from typing import Any

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    adjoint,
    diagonal,
    diagonal_matrix,
    epsilon,
    identity,
    masked,
    namespace,
    norm,
    per_column,
    per_matrix,
    per_row,
    real_dtype,
)
from .fallback import defect, may_hold, with_full_rank

_MOST_PASSES = 5


def _on_diagonal(xp: Any, n: int, dtype: Any, shift: float) -> Array:
    return 1 + shift * xp.eye(n, dtype=dtype)


def _one_pass(backend: Backend, q: Array, gram: Array, error: Array) -> tuple[Array, Array]:
    """`error` bounds the rounding in `gram` over eps, once each column is scaled to length 1."""
    shift = 4 * epsilon(q) * error
    if isinstance(shift, float):  # The same, in one operation.
        gram = gram * backend.fixed(_on_diagonal, q.shape[-1], real_dtype(q), shift)
    else:
        gram = gram + diagonal_matrix(shift * diagonal(gram).real)
    factor = backend.cholesky(gram)
    return backend.solve_triangular(factor, q, side="right", lower=True, adjoint=True), factor


def _gram_error(gram: Array) -> Array:
    """The norm of the scaled `gram`. Close to the identity it is less: a shift would only keep
    the passes from converging."""
    n, inverse = gram.shape[-1], diagonal(gram).real ** -0.5
    off = norm(gram * per_column(inverse) * per_row(inverse) - identity(n, gram))[..., None]
    return (off + math.sqrt(n)) * namespace(off).minimum(4 * off, 1)


def _goal(a: Array) -> float:
    """The defect from which `_last_pass`, which squares it, gets below `accuracy_limit`."""
    return math.sqrt(epsilon(a) * math.sqrt(a.shape[-1]))


def _last_pass(backend: Backend, q: Array, gram: Array) -> tuple[Array, Array, Array]:
    """It needs no factorization: to first order, the factor of `I + E` is `I + triu(E)`.

    Returns the new `q`, that `triu(E)`, and for each matrix whether `E` was small enough.
    """
    xp, excess = backend.xp, gram - identity(gram.shape[-1], gram)
    correction = xp.triu(excess, 1) + diagonal_matrix(diagonal(excess).real * 0.5)
    return q - q @ correction, correction, norm(excess) <= _goal(q)


def cholesky_qr(backend: Backend, a: Array) -> tuple[Array, Array, Array]:
    """`q, r`, and for each matrix whether they are accurate. `a` is not wide."""

    def unfinished(state: tuple[Array, ...]) -> Array:
        count, _, _, gram = state
        return backend.any(defect(backend, gram) > _goal(a)) & (count < _MOST_PASSES)

    def another(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, q, r, gram = state
        q, factor = _one_pass(backend, q, gram, _gram_error(gram))
        r = adjoint(factor) if r is None else adjoint(factor) @ r
        return count + 1, q, r, adjoint(q) @ q

    _, q, r, gram = backend.while_loop(unfinished, another, another((0, a, None, adjoint(a) @ a)))
    q, correction, good = _last_pass(backend, q, gram)
    return q, backend.xp.triu(r + correction @ r), good


def _span(backend: Backend, a: Array, goal: float) -> tuple[Array, Array]:
    """`q, qᴴq`, where `q` spans `a` and no less, and has `‖qᴴq − I‖` down to `goal`."""
    xp, n = backend.xp, a.shape[-1]
    # Where even the largest shift leaves a defect far below the goal, that saves measuring it.
    blind = 4 * epsilon(a) * n**1.5 < goal / 1000

    def another(state: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        old, old_gram, retry = state
        error = n if blind else _gram_error(old_gram)
        if may_hold(retry):
            error = error + xp.asarray(retry).astype(real_dtype(a)) * (a.shape[-2] * n**0.5)
        q = _one_pass(backend, old, old_gram, error)[0]
        gram = adjoint(q) @ q
        left = defect(backend, gram)
        # Where many rows are equal, so are their rounding errors. They add up to more than the
        # shift, and the pass breaks down. It is repeated with a shift for the worst case.
        retry = backend.any(namespace(left).isnan(left)) & ~retry
        if may_hold(retry):
            q, gram = (xp.where(xp.asarray(retry), *pair) for pair in ((old, q), (old_gram, gram)))
        return retry | backend.any(left > goal), (q, gram, retry)

    a = with_full_rank(a)
    return backend.do_while(another, (a, adjoint(a) @ a, np.False_), _MOST_PASSES + 2)[:2]


def basis(backend: Backend, a: Array) -> Array:
    """Orthonormal columns that span `a` and no less, in the order of Gram–Schmidt."""
    q, _, good = _last_pass(backend, *_span(backend, a, _goal(a)))
    return masked(per_matrix(good), q)


def rough_basis(backend: Backend, a: Array) -> Array:
    """As `basis`, but only well conditioned, which is all that an iteration needs."""
    return _span(backend, a, goal=0.5)[0]
