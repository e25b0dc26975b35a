"""CuPy arrays: cuSOLVER and cuBLAS, on the array's device and the current stream."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import cupy
import cupyx
import cupyx.cusolver
import cupyx.scipy.linalg
import numpy as np
from cupy._core import _routines_linalg as products
from cupy.cuda import cublas

from .._core.errors import NoKernelError
from .._core.matrix import column_products, identity, take, take_columns
from .base import BATCHED_JACOBI_SIZE, Array, Backend, complex_dtype
from .device import Card, Device
from .eager import Constants, Override
from .numpy import each_matrix

_GEMM = {
    "f": cublas.sgemmStridedBatched,
    "d": cublas.dgemmStridedBatched,
    "F": cublas.cgemmStridedBatched,
    "D": cublas.zgemmStridedBatched,
}


# Each takes the place of two to four launches.
_SELECT = cupy.ElementwiseKernel("bool mask, T x, T y", "T z", "z = mask ? x : y", "select_by")
_INVERT = cupy.ElementwiseKernel("bool mask, T x", "T z", "z = mask ? T(1) / x : T(0)", "invert")
_NORM = cupy.ReductionKernel("T x", "T z", "x * x", "a + b", "z = sqrt(a)", "0", "two_norm")
# Above this the card's time counts, and CuPy's own reductions use more of the card.
_LARGEST_FUSED = 2**18


class _Namespace:
    """CuPy, with the keywords of NumPy 2."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(cupy, name))

    @staticmethod
    def where(mask: Array, x: Array, y: Array) -> Array:
        """CuPy's own copies the mask first."""
        if type(mask) is type(x) is cupy.ndarray and mask.dtype == bool and x.dtype.kind in "fc":
            y = x.dtype.type(y) if type(y) is int else y
            if hasattr(y, "dtype") and y.dtype == x.dtype:
                return _SELECT(mask, x, y)
        return cupy.where(mask, x, y)

    @staticmethod
    def argsort(x: Array, axis: int = -1, stable: bool = True) -> Array:
        return cupy.argsort(x, axis=axis) if x.size else cupy.zeros(x.shape, dtype="int64")


# It suspends `CUPY_TF32`, for complex64 too.
_FULL_PRECISION = Override(
    partial(products.get_compute_type, np.float32),
    partial(products.set_compute_type, np.float32),
    products.COMPUTE_TYPE_DEFAULT,
)


def _unless_failed(kernel: Callable[[Array], Any], a: Array) -> tuple[Array, ...] | None:
    """The kernel's results. CuPy reads cuSOLVER's failure code only if it may raise."""
    try:
        with cupyx.errstate(linalg="raise"):
            result = kernel(a)
    except np.linalg.LinAlgError:
        return None
    return tuple(result) if isinstance(result, tuple) else (result,)


def _each_or_nan(kernel: Callable[[Array], Any], a: Array, *outputs: tuple[Any, Any]) -> Any:
    """The kernel on each matrix. Where it fails, NaN in the shape and dtype of the `outputs`."""

    def run(x: Array) -> tuple[Array, ...]:
        result = _unless_failed(kernel, x)
        return result or tuple(cupy.full(shape, np.nan, dtype) for shape, dtype in outputs)

    return each_matrix(cupy, run, a)


def _jacobi_pays(a: Array) -> bool:
    """It takes as long for a whole batch as syevd for one matrix of size 32, two of 96, or four of
    128. Unlike syevd, it also resolves the small values of the partial solver's graded block."""
    n, count = a.shape[-1], math.prod(a.shape[:-2])
    return n <= 128 and count >= (1 if n <= BATCHED_JACOBI_SIZE else 2 if n <= 96 else 4)


def _hermitian(kernel: Callable[[Array], Any], a: Array, *vectors: tuple[Any, Any]) -> Any:
    """By Jacobi for small matrices, and by syevd otherwise or if that fails."""
    # CuPy takes Jacobi for whatever has a batch axis.
    batched = _unless_failed(kernel, cupy.ascontiguousarray(a)[None]) if _jacobi_pays(a) else None
    if batched:
        return tuple(x[0] for x in batched)
    return _each_or_nan(kernel, a, (a.shape[-1], a.real.dtype), *vectors)


def _jacobi_drifts(a: Array) -> bool:
    """Above size 64, its vectors can miss being orthonormal by 1000 eps, and its values as much."""
    return a.shape[-1] > 64 and _jacobi_pays(a)


def _jacobi_svd(a: Array) -> tuple[Array, Array, Array]:
    u, s, v = cupyx.cusolver.gesvdj(a, full_matrices=False)
    return u, s, v.conj().swapaxes(-1, -2)


def _lu(a: Array) -> tuple[Array, Array]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The caller expects singular matrices.
        permutation, lower, upper = cupyx.scipy.linalg.lu(a, check_finite=False)
    return cupy.tril(lower, -1) + upper, permutation.real.argmax(axis=0)


class CupyBackend(Backend):
    library = "CuPy"
    xp = _Namespace()

    def __init__(self, device: Device) -> None:
        self.device = replace(device, eager=True)
        self._constants = Constants()

    def fixed(self, make: Callable[..., Array], *args: Any) -> Array:
        # Each stream has its own, since it does not wait for the work of the others.
        key = make, args, cupy.cuda.get_current_stream().ptr
        return self._constants.get(key, lambda: make(self.xp, *args))

    def steering(self, x: Array) -> Array:
        return cupy.asnumpy(x)

    def norm(self, x: Array, axis: Any) -> Array:
        fuses = x.dtype.kind == "f" and 0 < x.size <= _LARGEST_FUSED and axis != ()
        return _NORM(x, axis=axis) if fuses else super().norm(x, axis)

    def reciprocal(self, x: Array, mask: Array) -> Array:
        return _INVERT(mask, x) if x.dtype.kind in "fc" else super().reciprocal(x, mask)

    def take_along_axis(self, x: Array, index: Array, axis: int) -> Array:
        if x.ndim == 2 and axis == -1 and len(index) == 1:
            return x.take(index[0], axis=1)  # The same, in one launch.
        return cupy.take_along_axis(x, index, axis)

    def shifted_gram(self, x: Array, scale: Array, shift: Array) -> Array:
        x, (m, n) = cupy.ascontiguousarray(x), x.shape[-2:]
        result, scalars = identity(n, x), np.array([scale, shift], x.dtype)
        result = cupy.broadcast_to(result, (*x.shape[:-2], n, n)) if x.ndim > 2 else result
        result, operand = result.copy(order="C"), (x.data.ptr, n, m * n)
        # cuBLAS stores by columns, so it sees y = xᵀ, and y yᴴ is the transpose of xᴴx.
        _GEMM[x.dtype.char](
            *(cupy.cuda.get_cublas_handle(), cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_C, n, n, m),
            *(scalars.ctypes.data, *operand, *operand),
            *(scalars[1:].ctypes.data, result.data.ptr, n, n * n, x.size // (m * n)),
        )
        return result

    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        if driver == "gesvd":
            (m, n), k = a.shape[-2:], min(a.shape[-2:])
            outputs = ((m, k), a.dtype), (k, a.real.dtype), ((k, n), a.dtype)
            return _each_or_nan(partial(cupy.linalg.svd, full_matrices=False), a, *outputs)
        if driver != "gesvdj":
            raise NoKernelError(f"CuPy has no {driver}; use alg='auto', or pass a JAX array")
        if a.ndim == 2 or max(a.shape[-2:]) > BATCHED_JACOBI_SIZE:
            return each_matrix(cupy, _jacobi_svd, a)
        u, s, vh = (
            x.reshape(a.shape[:-2] + x.shape[1:]) for x in _jacobi_svd(a.reshape(-1, *a.shape[-2:]))
        )
        return u, s, vh

    def singular_values(self, a: Array, driver: str) -> Array:
        values = min(a.shape[-2:]), a.real.dtype
        return _each_or_nan(partial(cupy.linalg.svd, compute_uv=False), a, values)[0]

    def eigh(self, a: Array) -> tuple[Array, Array]:
        w, v = _hermitian(cupy.linalg.eigh, a, (a.shape[-2:], a.dtype))
        if not _jacobi_drifts(a):
            return w, v
        v = v @ self.shifted_gram(v, -0.5, 1.5)  # A Newton–Schulz step.
        w = column_products(v, a @ v).real
        order = cupy.argsort(w)
        return take(w, order), take_columns(v, order)

    def hermitian_values(self, a: Array) -> Array:
        return (self.eigh(a) if _jacobi_drifts(a) else _hermitian(cupy.linalg.eigvalsh, a))[0]

    def eig(self, a: Array) -> tuple[Array, Array]:
        # One by one: of a batch, CuPy keeps only the failure code of the last matrix.
        n, dtype = a.shape[-1], complex_dtype(a.dtype)
        return _each_or_nan(cupy.linalg.eig, a, (n, dtype), ((n, n), dtype))

    def general_values(self, a: Array) -> Array:
        return _each_or_nan(cupy.linalg.eigvals, a, (a.shape[-1], complex_dtype(a.dtype)))[0]

    def householder_qr(self, a: Array) -> tuple[Array, Array]:
        q, r = cupy.linalg.qr(a)
        return q, r

    def cholesky(self, a: Array) -> Array:
        # CuPy does not report a failure, but the pivot that failed shows it.
        factor = cupy.linalg.cholesky(a)
        positive = factor.diagonal(0, -2, -1).real.min(axis=-1) > 0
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
        # Cholesky QR and the Jacobi SVD are judged by their results, and want no exception.
        # NumPy computes the `steering` numbers, on both sides of a mask.
        with (
            like.device,
            cupyx.errstate(linalg="ignore"),
            np.errstate(all="ignore"),
            _FULL_PRECISION,
        ):
            yield


@cache
def backend_on(device: int) -> CupyBackend:
    if cupy.cuda.runtime.is_hip:
        return CupyBackend(Device.of("rocm"))
    about = cupy.cuda.runtime.getDeviceProperties(device)
    card = Card(about["name"].decode(), f"{about['major']}.{about['minor']}")
    return CupyBackend(Device.of("cuda", [card]))
