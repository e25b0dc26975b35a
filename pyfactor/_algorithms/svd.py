"""The compact SVD, by a route that checks itself and falls back to gesvd."""

import math

from .._backends import Array, Backend
from .._errors import NoKernelError
from .._matrix import adjoint, epsilon, identity, largest, norm, per_column, real_dtype
from .choice import choose_svd
from .fallback import with_fallback
from .newton_schulz import newton_schulz_svd
from .qr import qr


def _orthogonality_defect(x: Array) -> Array:
    return largest(adjoint(x) @ x - identity(x.shape[-1], x))


def _is_accurate(a: Array, u: Array, s: Array, vh: Array) -> Array:
    # 400 eps is 9e-14 in double precision. NaN fails each comparison.
    limit = epsilon(a) * max(400, 6 * math.sqrt(s.shape[-1]))
    return (
        (norm(a - (u * per_column(s)) @ vh) <= limit * norm(a))
        & (_orthogonality_defect(u) <= limit)
        & (_orthogonality_defect(adjoint(vh)) <= limit)
    )


def _checked(backend: Backend, a: Array, result: tuple[Array, ...]) -> tuple[Array, ...]:
    good = _is_accurate(a, *result)
    return with_fallback(backend, result, good, lambda: backend.svd(a, "gesvd"))


def _by_products(backend: Backend, a: Array) -> tuple[Array, ...]:
    rows, columns = a.shape[-2:]
    if rows == columns:
        return _checked(backend, a, newton_schulz_svd(backend, a))
    if rows < columns:
        v, s, uh = _by_products(backend, adjoint(a))
        return adjoint(uh), s, adjoint(v)
    q, r = qr(backend, a)
    u, s, vh = _by_products(backend, r)
    return q @ u, s, vh


def _resolve(backend: Backend, a: Array, alg: str) -> str:
    if alg == "auto":
        return choose_svd(backend.device, a.shape, a.dtype)
    drivers = backend.device.svd_drivers
    if alg != "newton_schulz" and alg not in drivers:
        raise NoKernelError(
            f"alg={alg!r} has no {'GPU' if backend.device.gpu else 'CPU'} kernel; use 'auto', "
            f"'newton_schulz' or one of {list(drivers)}, or move the array to the other device"
        )
    return alg


def svd(backend: Backend, a: Array, alg: str = "auto") -> tuple[Array, ...]:
    """`u, s, vh` of a finite matrix whose entries can be squared."""
    alg = _resolve(backend, a, alg)
    if a.size == 0:
        k = min(a.shape[-2:])
        return a[..., :, :k], backend.xp.zeros((*a.shape[:-2], k), real_dtype(a)), a[..., :k, :]
    if alg == "newton_schulz":
        return _by_products(backend, a)
    result = backend.svd(a, alg)
    if alg == "gesvd":
        return result
    if alg == "gesdd":
        converged = backend.xp.isfinite(result[1]).all(axis=-1)
        return with_fallback(backend, result, converged, lambda: backend.svd(a, "gesvd"))
    return _checked(backend, a, result)


def singular_values(backend: Backend, a: Array, alg: str = "auto") -> Array:
    alg = _resolve(backend, a, alg)
    if a.size == 0 or alg not in ("gesdd", "gesvd"):
        # The other routes need their vectors to check themselves.
        return svd(backend, a, alg)[1]
    s = backend.singular_values(a, alg)
    converged = backend.xp.isfinite(s).all(axis=-1)
    return with_fallback(backend, (s,), converged, lambda: (backend.singular_values(a, "gesvd"),))[
        0
    ]
