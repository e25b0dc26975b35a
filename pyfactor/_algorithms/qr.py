"""The compact QR factorization, with a non-negative real diagonal."""

from .._backends import Array, Backend
from .._gauge import unit_phase
from .._matrix import adjoint, conjugate, diagonal, is_complex, off_diagonal, per_column, per_row
from .choice import choose_qr
from .cholesky_qr import cholesky_qr
from .fallback import with_fallback


def _householder(backend: Backend, a: Array) -> tuple[Array, Array]:
    q, r = backend.householder_qr(a)
    phase = unit_phase(diagonal(r))
    r = r * per_row(conjugate(phase))
    if is_complex(r):
        rows, columns = r.shape[-2:]
        r = backend.xp.where(off_diagonal(columns, r)[:rows], r, r.real)
    return q * per_column(phase), r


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
