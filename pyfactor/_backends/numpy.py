"""NumPy arrays: LAPACK and BLAS through SciPy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from .base import Array, Backend, complex_dtype
from .device import CPU

# SciPy's LAPACK counts its workspace in 32 bits.
_LARGEST_WORKSPACE = 2**31 - 1
_BLOCK = 64


def each_matrix(xp: Any, kernel: Callable[..., tuple[Array, ...]], *arrays: Array) -> Any:
    """Run a kernel for single matrices over leading batch axes, none of which is empty."""
    batch = arrays[0].shape[:-2]
    if not batch:
        return kernel(*arrays)
    results = [kernel(*(x[index] for x in arrays)) for index in np.ndindex(*batch)]
    return tuple(
        xp.stack(parts).reshape(batch + parts[0].shape) for parts in zip(*results, strict=True)
    )


# The commonest routines are called directly: SciPy's front ends take longer than a small matrix.
@cache
def _lapack(name: str, dtype: np.dtype[Any]) -> Any:
    return get_lapack_funcs(name, dtype=dtype)


def _nan_if(failed: int, *results: Array) -> tuple[Array, ...]:
    return tuple(x * np.nan for x in results) if failed else results


def _require_workspace(routine: str, a: Array, size: int) -> None:
    """Beyond the limit the size wraps around, and LAPACK may write outside its workspace."""
    if size > _LARGEST_WORKSPACE:
        raise ValueError(
            f"a matrix of shape {a.shape} is too large for {routine} in SciPy's 32-bit LAPACK; "
            "use a GPU, or a truncated form with alg='partial_only'"
        )


def _blocked_workspace(a: Array, columns: int) -> int:
    """For reflecting `columns` vectors. LAPACK always asks for blocks, but few steps use none."""
    return min(_BLOCK * columns, _LARGEST_WORKSPACE) if min(a.shape) > _BLOCK else columns


def _svd(a: Array, driver: str, vectors: bool) -> tuple[Array, ...]:
    flags = {"compute_uv": vectors, "full_matrices": False}
    if vectors and driver == "gesdd":
        k = min(a.shape)
        least = k * max(5 * k + 7, 2 * sum(a.shape) + 1) if a.dtype.kind == "c" else k * (4 * k + 7)
        _require_workspace(driver, a, least)
    # In single precision the size that LAPACK asks for may have been rounded down.
    size = _lapack(f"{driver}_lwork", a.dtype)(*a.shape, **flags)[0].real * (1 + 2**-22)
    u, s, vh, failed = _lapack(driver, a.dtype)(a, lwork=int(size), **flags)
    return _nan_if(failed, u, s, vh) if vectors else _nan_if(failed, s)


def _eigh(a: Array) -> tuple[Array, ...]:
    name = "heevd" if a.dtype.kind == "c" else "syevd"
    _require_workspace(name, a, 2 * a.size + 6 * len(a) + 1)
    w, v, failed = _lapack(name, a.dtype)(a, lower=True)
    return _nan_if(failed, w, v)


def _values(solver: Callable[..., Array], dtype: np.dtype[Any], a: Array) -> tuple[Array]:
    try:
        return (solver(a, check_finite=False).astype(dtype, copy=False),)
    except np.linalg.LinAlgError:
        return (np.full(len(a), np.nan, dtype),)


def _eig(a: Array) -> tuple[Array, ...]:
    size = _lapack("geev_lwork", a.dtype)(len(a), compute_vl=False)[0].real * (1 + 2**-22)
    *w, _, v, failed = _lapack("geev", a.dtype)(a, compute_vl=False, lwork=int(size))
    if a.dtype.kind == "c":
        return _nan_if(failed, w[0], v)
    # Two neighbouring columns hold the real and imaginary part of a conjugate pair.
    first, vectors = np.flatnonzero(w[1] > 0), v + 0j
    vectors.imag[:, first] = v[:, first + 1]
    vectors[:, first + 1] = vectors[:, first].conj()
    return _nan_if(failed, w[0] + 1j * w[1], vectors)


def _unpacked(packed: Array, scalings: Array) -> tuple[Array, Array]:
    """`q, r` from the reflections, which are overwritten, and the triangle above them."""
    k = len(scalings)
    r = packed[:k].copy(order="F")
    r[:, :k][np.arange(k)[:, None] > np.arange(k)] = 0
    expand = _lapack("ungqr" if packed.dtype.kind == "c" else "orgqr", packed.dtype)
    size = _blocked_workspace(packed, k)
    return expand(packed[:, :k], scalings, lwork=size, overwrite_a=True)[0], r


def _householder_qr(a: Array) -> tuple[Array, Array]:
    packed, scalings, _, _ = _lapack("geqrf", a.dtype)(a, lwork=_blocked_workspace(a, a.shape[1]))
    return _unpacked(packed, scalings)


def _cholesky(a: Array) -> tuple[Array]:
    factor, failed = get_lapack_funcs("potrf", (a,))(a, lower=True)
    return (factor * np.nan if failed else factor,)


def _lu(a: Array) -> tuple[Array, Array]:
    packed, swaps, _ = get_lapack_funcs("getrf", (a,))(a)
    rows = np.arange(len(a))
    for row, other in enumerate(swaps):
        rows[row], rows[other] = rows[other], rows[row]
    return packed, rows


def _pivoted_qr(a: Array) -> tuple[Array, Array, Array]:
    # Beside the reflections, geqp3 keeps two norms of each column.
    size = min(_blocked_workspace(a, a.shape[1] + 1) + 2 * a.shape[1], _LARGEST_WORKSPACE)
    _require_workspace("geqp3", a, 3 * a.shape[1] + 1)
    packed, columns, scalings, _, _ = _lapack("geqp3", a.dtype)(a, lwork=size)
    return *_unpacked(packed, scalings), (columns - 1).astype(np.int32, copy=False)


def _schur(a: Array) -> tuple[Array, Array]:
    dtype = complex_dtype(a.dtype)
    try:
        t, z = scipy.linalg.schur(a, check_finite=False)
    except np.linalg.LinAlgError:
        return np.full(a.shape, np.nan, dtype), np.full(a.shape, np.nan, dtype)
    if a.dtype != dtype:
        # Cheaper than complex arithmetic throughout, and real eigenvalues stay exactly real.
        t, z = scipy.linalg.rsf2csf(t, z, check_finite=False)
    return np.triu(t).astype(dtype, copy=False), z.astype(dtype, copy=False)


def _reorder_schur(t: Array, z: Array, order: Array) -> tuple[Array, Array]:
    t, z = np.array(t, order="F"), np.array(z, order="F")
    trexc, waiting = get_lapack_funcs("trexc", (t,)), list(range(len(t)))
    for place, wanted in enumerate(order.tolist(), start=1):
        distance = waiting.index(wanted)
        del waiting[distance]
        if distance:
            t, z, _ = trexc(t, z, place + distance, place, overwrite_a=True, overwrite_q=True)
    return t, z


def _generalized_eig(a: Array, b: Array, vectors: bool) -> tuple[Array, ...]:
    dtype = complex_dtype(a.dtype)
    try:
        result = scipy.linalg.eig(a, b, right=vectors, check_finite=False, homogeneous_eigvals=True)
    except np.linalg.LinAlgError:
        result = np.full((2, len(a)), np.nan)
        result = (result, a * np.nan) if vectors else result
    (alpha, beta), v = result if vectors else (result, a[:, :0])
    return tuple(x.astype(dtype) for x in (alpha, beta, v))


def generalized_eig_or_nan(a: Array, b: Array, vectors: bool) -> tuple[Array, Array, Array]:
    return each_matrix(np, lambda x, y: _generalized_eig(x, y, vectors), a, b)


class NumpyBackend(Backend):
    library = "NumPy"
    xp = np
    device = CPU

    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        return each_matrix(np, lambda x: _svd(x, driver, vectors=True), a)

    def singular_values(self, a: Array, driver: str) -> Array:
        return each_matrix(np, lambda x: _svd(x, driver, vectors=False), a)[0]

    def eigh(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, _eigh, a)

    def hermitian_values(self, a: Array) -> Array:
        return each_matrix(np, partial(_values, scipy.linalg.eigvalsh, a.real.dtype), a)[0]

    def eig(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, _eig, a)

    def general_values(self, a: Array) -> Array:
        return each_matrix(np, partial(_values, scipy.linalg.eigvals, complex_dtype(a.dtype)), a)[0]

    def householder_qr(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, _householder_qr, a)

    def complete_qr(self, a: Array) -> tuple[Array, Array]:
        if a.shape[-2] <= a.shape[-1]:
            return self.householder_qr(a)
        return each_matrix(np, lambda x: scipy.linalg.qr(x, check_finite=False), a)

    def pivoted_qr(self, a: Array) -> tuple[Array, Array, Array]:
        return each_matrix(np, _pivoted_qr, a)

    def schur(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, _schur, a)

    def reorder_schur(self, t: Array, z: Array, order: Array) -> tuple[Array, Array]:
        return each_matrix(np, _reorder_schur, t, z, order)

    def generalized_eig(self, a: Array, b: Array, vectors: bool) -> tuple[Array, Array, Array]:
        alpha, beta, v = generalized_eig_or_nan(a, b, vectors)
        self.required("the QZ iteration (ggev)", (), np.isfinite(alpha).all(axis=-1))
        return alpha, beta, v

    def cholesky(self, a: Array) -> Array:
        return each_matrix(np, _cholesky, a)[0]

    def lu(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, _lu, a)

    def solve_triangular(
        self, t: Array, b: Array, *, side: str = "left", lower: bool = False, adjoint: bool = False
    ) -> Array:
        if b.size == 0:
            return b.copy()
        trsm = get_blas_funcs("trsm", (t, b))
        flags = {"side": int(side == "right"), "lower": int(lower), "trans_a": 2 * adjoint}
        return each_matrix(np, lambda x, y: (trsm(1, x, y, **flags),), t, b)[0]

    def take_along_axis(self, x: Array, index: Array, axis: int) -> Array:
        # The same, several times faster for one small matrix.
        if x.ndim == 1:
            return x[index]
        if x.ndim == 2 and len(index) == 1:
            return x[:, index[0]] if axis == -1 else x[index, np.arange(x.shape[1])]
        return np.take_along_axis(x, index, axis)

    def steering(self, x: Array) -> Array:
        return x

    def arithmetic(self, like: Array) -> AbstractContextManager[Any]:
        # The formulas compute both sides of a mask, as they must under tracing.
        return np.errstate(all="ignore")


NUMPY = NumpyBackend()
