"""NumPy arrays: LAPACK and BLAS through SciPy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from .base import CPU, Array, Backend


def each_matrix(xp: Any, kernel: Callable[..., tuple[Array, ...]], *arrays: Array) -> Any:
    """Run a kernel for single matrices over leading batch axes, none of which is empty."""
    batch = arrays[0].shape[:-2]
    if not batch:
        return kernel(*arrays)
    results = [kernel(*(x[index] for x in arrays)) for index in np.ndindex(*batch)]
    return tuple(
        xp.stack(parts).reshape(batch + parts[0].shape) for parts in zip(*results, strict=True)
    )


def _svd(a: Array, driver: str, vectors: bool) -> tuple[Array, ...]:
    try:
        result = scipy.linalg.svd(
            a, full_matrices=False, compute_uv=vectors, check_finite=False, lapack_driver=driver
        )
    except np.linalg.LinAlgError:
        k = min(a.shape)
        s = np.full(k, np.nan, a.real.dtype)
        result = (a[:, :k] * np.nan, s, a[:k] * np.nan) if vectors else s
    return tuple(result) if vectors else (result,)


def _eig(a: Array) -> tuple[Array, Array]:
    w, v = scipy.linalg.eig(a, check_finite=False)
    dtype = np.result_type(a.dtype, np.complex64)
    return w.astype(dtype, copy=False), v.astype(dtype, copy=False)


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
    q, r, columns = scipy.linalg.qr(a, mode="economic", pivoting=True, check_finite=False)
    return q, r, columns.astype(np.int32)


def _schur(a: Array) -> tuple[Array, Array]:
    dtype = np.result_type(a.dtype, np.complex64)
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
    dtype = np.result_type(a.dtype, np.complex64)
    try:
        result = scipy.linalg.eig(a, b, right=vectors, check_finite=False, homogeneous_eigvals=True)
    except np.linalg.LinAlgError:
        result = np.full((2, len(a)), np.nan)
        result = (result, a * np.nan) if vectors else result
    (alpha, beta), v = result if vectors else (result, a[:, :0])
    return tuple(x.astype(dtype) for x in (alpha, beta, v))


class NumpyBackend(Backend):
    xp = np
    device = CPU

    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        return each_matrix(np, lambda x: _svd(x, driver, vectors=True), a)

    def singular_values(self, a: Array, driver: str) -> Array:
        return each_matrix(np, lambda x: _svd(x, driver, vectors=False), a)[0]

    def eigh(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, lambda x: scipy.linalg.eigh(x, check_finite=False, driver="evd"), a)

    def hermitian_values(self, a: Array) -> Array:
        return each_matrix(np, lambda x: (scipy.linalg.eigvalsh(x, check_finite=False),), a)[0]

    def eig(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, _eig, a)

    def general_values(self, a: Array) -> Array:
        w = each_matrix(np, lambda x: (scipy.linalg.eigvals(x, check_finite=False),), a)[0]
        return w.astype(np.result_type(a.dtype, np.complex64), copy=False)

    def householder_qr(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, lambda x: scipy.linalg.qr(x, mode="economic", check_finite=False), a)

    def complete_qr(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, lambda x: scipy.linalg.qr(x, check_finite=False), a)

    def pivoted_qr(self, a: Array) -> tuple[Array, Array, Array]:
        return each_matrix(np, _pivoted_qr, a)

    def schur(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(np, _schur, a)

    def reorder_schur(self, t: Array, z: Array, order: Array) -> tuple[Array, Array]:
        return each_matrix(np, _reorder_schur, t, z, order)

    def generalized_eig(self, a: Array, b: Array, vectors: bool) -> tuple[Array, Array, Array]:
        return each_matrix(np, lambda x, y: _generalized_eig(x, y, vectors), a, b)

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

    def arithmetic(self, like: Array) -> AbstractContextManager[Any]:
        # The formulas compute both sides of a mask, as they must under tracing.
        return np.errstate(all="ignore")


NUMPY = NumpyBackend()
