"""The compact SVD, by a route that checks itself and falls back to a safe driver."""

from .._backends import Array, Backend
from .._core.errors import NoKernelError
from .._core.matrix import adjoint, largest, norm, per_column, per_matrix, real_dtype
from .choice import choose_svd
from .fallback import (
    LAST_RESORT_SLACK,
    accuracy_limit,
    dithered,
    is_finite,
    is_isometry,
    or_nan,
    required_finite,
    with_fallback,
)
from .newton_schulz import newton_schulz_svd
from .qr import qr

_ROUTINE = "the SVD (gesvd)"


def _is_accurate(backend: Backend, a: Array, factors: tuple[Array, ...], limit: float) -> Array:
    """For each matrix, as a `steering` flag. NaN fails each comparison."""
    u, s, vh = factors
    sizes = norm(a - (u * per_column(s)) @ vh), norm(a)
    if backend.can_raise:
        defects = (largest(backend.shifted_gram(x, 1, -1)) for x in (u, adjoint(vh)))
        residual, size, left, right = backend.steering_all(*sizes, *defects)
        return (residual <= limit * size) & (left <= limit) & (right <= limit)
    # One product after the other, so that they can share their memory.
    good, u, vh = backend.barrier((sizes[0] <= limit * sizes[1], u, vh))
    good, vh = backend.barrier((good & is_isometry(u, limit), vh))
    return good & is_isometry(adjoint(vh), limit)


def _checked(backend: Backend, a: Array, result: tuple[Array, ...]) -> tuple[Array, ...]:
    def last_resort() -> tuple[Array, ...]:
        # Without the barrier, XLA keeps copies of the factors for the check.
        safe = backend.barrier(backend.svd(dithered(a), backend.device.safe_svd_driver))
        return or_nan(_is_accurate(backend, a, safe, LAST_RESORT_SLACK * accuracy_limit(a)), *safe)

    return with_fallback(
        backend, result, _is_accurate(backend, a, result, accuracy_limit(a)), last_resort
    )


def _through_qr(backend: Backend, a: Array, qr_alg: str, square_alg: str) -> tuple[Array, ...]:
    if a.shape[-2] < a.shape[-1]:
        v, s, uh = _through_qr(backend, adjoint(a), qr_alg, square_alg)
        return adjoint(uh), s, adjoint(v)
    q, r = qr(backend, a, qr_alg)
    u, s, vh = svd_or_nan(backend, r, square_alg)
    return q @ u, s, vh


def _resolve(backend: Backend, a: Array, alg: str) -> str:
    if alg == "auto":
        return choose_svd(backend.device, a.shape, a.dtype)
    drivers = backend.device.svd_drivers
    if alg not in ("newton_schulz", "sharded", *drivers):
        raise NoKernelError(
            f"alg={alg!r} has no {backend.device.label} kernel; use 'auto' or one of "
            f"{['newton_schulz', *drivers]}, or move the array to another device"
        )
    return alg


def svd_or_nan(backend: Backend, a: Array, alg: str = "auto") -> tuple[Array, ...]:
    """As `svd`, for a caller that has a fallback of its own."""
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
    if backend.device.accelerator:
        return _checked(backend, a, backend.svd(a, alg))

    def by_gesvd() -> tuple[Array, ...]:
        u, s, vh = backend.svd(a, "gesvd")
        # A caller that can raise looks at the values alone. For the others, any NaN is loud.
        return or_nan(is_finite(s, u, vh), u, s, vh) if backend.can_raise else (u, s, vh)

    if alg == "gesvd":
        return by_gesvd()
    u, s, vh = backend.svd(a, alg)
    return with_fallback(backend, (u, s, vh), is_finite(s, u, vh), by_gesvd)


def svd(backend: Backend, a: Array, alg: str = "auto") -> tuple[Array, ...]:
    """`u, s, vh` of a finite matrix whose entries can be squared."""
    result = svd_or_nan(backend, a, alg)
    required_finite(backend, _ROUTINE, result[1])
    return result


def singular_values(backend: Backend, a: Array, alg: str = "auto") -> Array:
    alg = _resolve(backend, a, alg)
    if a.size == 0 or alg not in ("gesdd", "gesvd"):
        # The other routes need their vectors to check themselves.
        return svd(backend, a, alg)[1]
    accelerator = backend.device.accelerator

    def is_good(s: Array) -> Array:
        if not accelerator:
            return is_finite(s)
        # Without vectors there is no residual, but the values must make up the norm.
        return abs(norm(s, -1) - norm(a)) <= LAST_RESORT_SLACK * accuracy_limit(a) * norm(a)

    def last_resort() -> tuple[Array, ...]:
        s = backend.singular_values(dithered(a) if accelerator else a, "gesvd")
        return or_nan(is_good(s), s)

    s = backend.singular_values(a, alg)
    (s,) = with_fallback(backend, (s,), is_good(s), last_resort)
    required_finite(backend, _ROUTINE, s)
    return s
