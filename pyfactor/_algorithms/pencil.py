"""The generalized eigenproblem `A v = w B v`, in the order of `eig`."""

from typing import NamedTuple

import numpy as np

from .._backends import Array, Backend, complex_dtype
from .._matrix import diagonal, epsilon, norm, per_column, reciprocal, take, take_columns
from .._spectrum import ranking


class Pencil(NamedTuple):
    """The values `w`, which are 0 where they are `infinite`, and the unit vectors `v`."""

    w: Array
    infinite: Array
    v: Array


def generalized_eig(backend: Backend, a: Array, b: Array, zero: float, vectors: bool) -> Pencil:
    """Both matrices have entries of about 1. A value `α/β` is infinite if `|β| ≤ zero·|α|`."""
    xp = backend.xp
    if a.size == 0:
        a = a.astype(complex_dtype(a.dtype))
        return Pencil(diagonal(a), diagonal(a) != 0, a)
    alpha, beta, v = backend.generalized_eig(a, b, vectors)
    infinite = (xp.abs(beta) <= max(zero, epsilon(a) ** 2) * xp.abs(alpha)) & (alpha != 0)
    # In a singular pencil, 0/0 stands for any value, so 0 will do.
    w = alpha * reciprocal(beta, ~infinite & ~(xp.abs(beta) < np.finfo(a.dtype).tiny))
    order = ranking(xp.where(infinite, 2 * epsilon(a) ** -2, w))
    if vectors:
        length = norm(v, -2)
        v = take_columns(v * per_column(reciprocal(length, length != 0)), order)
    return Pencil(take(w, order), take(infinite, order), v)
