"""The compact SVD, by a route that checks itself and falls back to gesvd."""

from .._backends import Array, Backend
from .._errors import NoKernelError
from .._matrix import (
    adjoint,
    norm,
    orthogonality_defect,
    per_column,
    per_matrix,
    real_dtype,
)
from .choice import choose_svd
from .fallback import accuracy_limit, dithered, with_fallback
from .newton_schulz import newton_schulz_svd
from .qr import qr


def _checked(backend: Backend, a: Array, result: tuple[Array, ...]) -> tuple[Array, ...]:
    (u, s, vh), limit = result, accuracy_limit(a)
    # NaN fails each comparison.
    good = (
        (norm(a - (u * per_column(s)) @ vh) <= limit * norm(a))
        & (orthogonality_defect(u) <= limit)
        & (orthogonality_defect(adjoint(vh)) <= limit)
    )
    return with_fallback(backend, result, good, lambda: backend.svd(dithered(a), "gesvd"))


def _through_qr(backend: Backend, a: Array, qr_alg: str, square_alg: str) -> tuple[Array, ...]:
    if a.shape[-2] < a.shape[-1]:
        v, s, uh = _through_qr(backend, adjoint(a), qr_alg, square_alg)
        return adjoint(uh), s, adjoint(v)
    q, r = qr(backend, a, qr_alg)
    u, s, vh = svd(backend, r, square_alg)
    return q @ u, s, vh


def _resolve(backend: Backend, a: Array, alg: str) -> str:
    if alg == "auto":
        return choose_svd(backend.device, a.shape, a.dtype)
    drivers = backend.device.svd_drivers
    if alg not in ("newton_schulz", "sharded", *drivers):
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
    if alg == "sharded":
        return _through_qr(backend, a, alg, "auto")
    if alg == "newton_schulz":
        if a.shape[-2] != a.shape[-1]:
            return _through_qr(backend, a, "auto", alg)
        return _checked(backend, a, newton_schulz_svd(backend, a))
    if alg == "gesvdp":
        # On an exactly singular matrix this driver may abort the whole program.
        stand_in = backend.xp.eye(*a.shape[-2:], dtype=a.dtype)
        regular = backend.xp.where(per_matrix(norm(a) > 0), dithered(a), stand_in)
        return _checked(backend, a, backend.svd(regular, alg))
    result = backend.svd(a, alg)
    if alg == "gesvd" and not backend.device.gpu:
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
    (s,) = with_fallback(backend, (s,), converged, lambda: (backend.singular_values(a, "gesvd"),))
    return s
