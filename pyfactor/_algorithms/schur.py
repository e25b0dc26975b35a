"""The complex Schur form, with the diagonal in the order of `eig`."""

from .._backends import Array, Backend, complex_dtype
from .._matrix import diagonal, take
from .._spectrum import ranking


def _unordered(backend: Backend, a: Array) -> tuple[Array, Array]:
    if a.size == 0:
        a = a.astype(complex_dtype(a.dtype))
        return a, a
    return backend.schur(a)


def schur(backend: Backend, a: Array) -> tuple[Array, Array]:
    t, z = _unordered(backend, a)
    return backend.reorder_schur(t, z, ranking(diagonal(t))) if a.size else (t, z)


def schur_values(backend: Backend, a: Array) -> Array:
    w = diagonal(_unordered(backend, a)[0])
    return take(w, ranking(w))
