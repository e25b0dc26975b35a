"""The complex Schur form, with the diagonal in the order of `eig`."""

import numpy as np

from .._backends import Array, Backend
from .._matrix import diagonal, take
from .._spectrum import ranking


def _unordered(backend: Backend, a: Array) -> tuple[Array, Array]:
    if a.size == 0:
        a = a.astype(np.result_type(a.dtype, np.complex64))
        return a, a
    return backend.schur(a)


def schur(backend: Backend, a: Array) -> tuple[Array, Array]:
    t, z = _unordered(backend, a)
    return backend.reorder_schur(t, z, ranking(diagonal(t))) if a.size else (t, z)


def schur_values(backend: Backend, a: Array) -> Array:
    w = diagonal(_unordered(backend, a)[0])
    return take(w, ranking(w))
