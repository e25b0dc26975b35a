"""Full eigendecompositions, in the library's order."""

from .._backends import Array, Backend, complex_dtype
from .._matrix import diagonal, take, take_columns
from .._spectrum import ranking


def eigh(backend: Backend, a: Array) -> tuple[Array, Array]:
    return (diagonal(a).real, a) if a.size == 0 else backend.eigh(a)


def hermitian_values(backend: Backend, a: Array) -> Array:
    return diagonal(a).real if a.size == 0 else backend.hermitian_values(a)


def eig(backend: Backend, a: Array) -> tuple[Array, Array]:
    if a.size == 0:
        a = a.astype(complex_dtype(a.dtype))
        return diagonal(a), a
    w, v = backend.eig(a)
    order = ranking(w)
    return take(w, order), take_columns(v, order)


def general_values(backend: Backend, a: Array) -> Array:
    if a.size == 0:
        return eig(backend, a)[0]
    w = backend.general_values(a)
    return take(w, ranking(w))
