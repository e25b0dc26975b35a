"""Full eigendecompositions, in the library's order."""

from .._backends import Array, Backend, complex_dtype
from .._core.matrix import diagonal, norm, per_column, take, take_columns
from .._core.spectrum import ranking
from .fallback import LAST_RESORT_SLACK, accuracy_limit, is_isometry, or_nan, required_finite

_HERMITIAN, _GENERAL = "the Hermitian eigensolver (syevd)", "the general eigensolver (geev)"


def eigh_or_nan(backend: Backend, a: Array) -> tuple[Array, ...]:
    """As `eigh`, for a caller that has a fallback of its own."""
    w, v = backend.eigh(a)
    if backend.device.trusted:
        return w, v
    # A TPU's Jacobi iteration, for one, stops after a fixed number of sweeps and has no code.
    limit = LAST_RESORT_SLACK * accuracy_limit(a)
    small_residual = norm(a @ v - v * per_column(w)) <= limit * norm(a)
    return or_nan(small_residual & is_isometry(v, limit), w, v)


def eigh(backend: Backend, a: Array) -> tuple[Array, Array]:
    if a.size == 0:
        return diagonal(a).real, a
    w, v = eigh_or_nan(backend, a)
    required_finite(backend, _HERMITIAN, w, v)
    return w, v


def hermitian_values(backend: Backend, a: Array) -> Array:
    if a.size == 0 or not backend.device.trusted:
        return eigh(backend, a)[0]
    w = backend.hermitian_values(a)
    required_finite(backend, _HERMITIAN, w)
    return w


def eig(backend: Backend, a: Array) -> tuple[Array, Array]:
    if a.size == 0:
        a = a.astype(complex_dtype(a.dtype))
        return diagonal(a), a
    w, v = backend.eig(a)
    required_finite(backend, _GENERAL, w, v)
    order = ranking(w)
    return take(w, order), take_columns(v, order)


def general_values(backend: Backend, a: Array) -> Array:
    if a.size == 0:
        return eig(backend, a)[0]
    w = backend.general_values(a)
    required_finite(backend, _GENERAL, w)
    return take(w, ranking(w))
