"""CuPy arrays: cuSOLVER and cuBLAS, on the array's device and the current stream."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import cupyx
import cupyx.cusolver
import cupyx.scipy.linalg

from .._errors import NoKernelError
from .base import BATCHED_JACOBI_SIZE, Array, Backend, Device
from .numpy import each_matrix

# CuPy's batched eigensolver is Jacobi's. Above this size a loop over syevd is faster.
_LARGEST_BATCHED_EIGH = 128


class _Namespace:
    """CuPy, with the keywords of NumPy 2."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cupy, name)

    @staticmethod
    def argsort(x: Array, axis: int = -1, stable: bool = True) -> Array:
        return cupy.argsort(x, axis=axis) if x.size else cupy.zeros(x.shape, dtype="int64")


def _jacobi_svd(a: Array) -> tuple[Array, Array, Array]:
    u, s, v = cupyx.cusolver.gesvdj(a, full_matrices=False)
    return u, s, v.conj().swapaxes(-1, -2)


def _lu(a: Array) -> tuple[Array, Array]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The caller expects singular matrices.
        permutation, lower, upper = cupyx.scipy.linalg.lu(a, check_finite=False)
    return cupy.tril(lower, -1) + upper, permutation.real.argmax(axis=0)


class CupyBackend(Backend):
    xp = _Namespace()

    def __init__(self, device: Device) -> None:
        self.device = device

    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        if driver == "gesvd":
            return each_matrix(cupy, lambda x: tuple(cupy.linalg.svd(x, full_matrices=False)), a)
        if driver != "gesvdj":
            raise NoKernelError(f"CuPy has no {driver}; use alg='auto', or pass a JAX array")
        if a.ndim == 2 or max(a.shape[-2:]) > BATCHED_JACOBI_SIZE:
            return each_matrix(cupy, _jacobi_svd, a)
        u, s, vh = (
            x.reshape(a.shape[:-2] + x.shape[1:]) for x in _jacobi_svd(a.reshape(-1, *a.shape[-2:]))
        )
        return u, s, vh

    def singular_values(self, a: Array, driver: str) -> Array:
        return each_matrix(cupy, lambda x: (cupy.linalg.svd(x, compute_uv=False),), a)[0]

    def eigh(self, a: Array) -> tuple[Array, Array]:
        if a.shape[-1] > _LARGEST_BATCHED_EIGH:
            return each_matrix(cupy, lambda x: tuple(cupy.linalg.eigh(x)), a)
        w, v = cupy.linalg.eigh(cupy.ascontiguousarray(a))
        return w, v

    def hermitian_values(self, a: Array) -> Array:
        if a.shape[-1] > _LARGEST_BATCHED_EIGH:
            return each_matrix(cupy, lambda x: (cupy.linalg.eigvalsh(x),), a)[0]
        return cupy.linalg.eigvalsh(cupy.ascontiguousarray(a))

    def eig(self, a: Array) -> tuple[Array, Array]:
        w, v = cupy.linalg.eig(a)
        return w, v

    def general_values(self, a: Array) -> Array:
        return cupy.linalg.eigvals(a)

    def householder_qr(self, a: Array) -> tuple[Array, Array]:
        q, r = cupy.linalg.qr(a)
        return q, r

    def cholesky(self, a: Array) -> Array:
        # CuPy does not report a failure, but the pivot that failed shows it.
        factor = cupy.linalg.cholesky(a)
        positive = (factor.diagonal(0, -2, -1).real > 0).all(axis=-1)
        return cupy.where(positive[..., None, None], factor, cupy.nan)

    def lu(self, a: Array) -> tuple[Array, Array]:
        return each_matrix(cupy, _lu, a)

    def solve_triangular(
        self, t: Array, b: Array, *, side: str = "left", lower: bool = False, adjoint: bool = False
    ) -> Array:
        if b.size == 0:
            return b.copy()
        trsm = cupyx.scipy.linalg.solve_triangular
        if side == "left":
            return trsm(t, b, trans="C" if adjoint else "N", lower=lower)
        # CuPy solves on the left only, so transpose the equation.
        t, trans = (t.conj(), "N") if adjoint else (t, "T")
        return trsm(t, b.swapaxes(-1, -2), trans=trans, lower=lower).swapaxes(-1, -2)

    @contextmanager
    def arithmetic(self, like: Array) -> Iterator[None]:
        # The routes check their own results, and do not want an exception.
        with like.device, cupyx.errstate(linalg="ignore"):
            yield


@cache
def backend_on(device: int) -> CupyBackend:
    capability = cupy.cuda.Device(device).compute_capability
    return CupyBackend(Device.cuda(f"{capability[:-1]}.{capability[-1]}"))
