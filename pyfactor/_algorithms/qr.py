"""The compact QR factorization, with a non-negative real diagonal."""

from .._backends import Array, Backend
from .._gauge import unit_phase
from .._matrix import adjoint, conjugate, diagonal, per_column, per_row
from .choice import choose_qr
from .cholesky_qr import cholesky_qr
from .fallback import with_fallback


def with_positive_diagonal(backend: Backend, q: Array, r: Array) -> tuple[Array, Array]:
    """The same product, in the library's gauge."""
    xp, phase = backend.xp, unit_phase(diagonal(r))
    off_diagonal = ~xp.eye(*r.shape[-2:], dtype=bool)
    sizes = per_row(xp.abs(diagonal(r)))
    return q * per_column(phase), xp.where(off_diagonal, r * per_row(conjugate(phase)), sizes)


def _householder(backend: Backend, a: Array) -> tuple[Array, Array]:
    return with_positive_diagonal(backend, *backend.householder_qr(a))


def _cholesky(backend: Backend, a: Array) -> tuple[Array, Array]:
    rows, columns = a.shape[-2:]
    q, r, good = cholesky_qr(backend, a[..., :rows])
    if columns > rows:
        r = backend.xp.concatenate([r, adjoint(q) @ a[..., rows:]], axis=-1)
    q, r = with_fallback(backend, (q, r), good, lambda: _householder(backend, a))
    return q, r


def qr(backend: Backend, a: Array, alg: str = "auto") -> tuple[Array, Array]:
    if a.size == 0:
        k = min(a.shape[-2:])
        return a[..., :, :k], a[..., :k, :]
    if alg == "auto":
        alg = choose_qr(backend.device, a.shape, a.dtype)
    return _cholesky(backend, a) if alg == "cholesky" else _householder(backend, a)
