"""PyTorch's kernels: LAPACK on the CPU, and cuSOLVER and cuBLAS on a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.base import Array, Backend, complex_dtype
from .._backends.device import Device
from .._backends.numpy import NUMPY, each_matrix
from .._core import trees
from .._core.errors import NoKernelError
from .._core.matrix import identity, real_dtype
from .array import Axis, Wrapped, is_inexact, reduced
from .namespace import Namespace

# Up to this size PyTorch solves a single-precision eigenproblem on a GPU by Jacobi's method, whose
# vectors are not orthonormal enough. Double precision takes no longer there.
_LARGEST_JACOBI_EIGH = 512
# Above this, the CPU's fused reductions are slower than their steps, and lose more digits.
_LARGEST_FUSED_ON_CPU = 2**10


def _each_or_nan(xp: Namespace, kernel: Callable[[Tensor], Any], a: Wrapped, *outputs: Any) -> Any:
    """The kernel on a batch. Where it fails, NaN in the shape and dtype of the `outputs`."""
    try:
        result = kernel(a.tensor)
    except torch.linalg.LinAlgError:
        if a.ndim > 2:
            return each_matrix(xp, lambda x: _each_or_nan(xp, kernel, x, *outputs), a)
        return tuple(xp.full(shape, math.nan, dtype) for shape, dtype in outputs)
    return tuple(map(Wrapped, [result] if isinstance(result, Tensor) else result))


@dataclass(frozen=True)
class TorchKernels(Backend):
    device: Device
    xp: Any = field(compare=False)

    def by_lapack(self, routine: str, *args: Any) -> Any:
        """A routine that PyTorch lacks. On the CPU, SciPy works on the memory of the tensors."""
        if self.device.accelerator:
            return getattr(Backend, routine)(self, *args)  # It says that there is no kernel.
        given = (x.tensor.numpy(force=True) if type(x) is Wrapped else x for x in args)
        found, structure = trees.flatten(getattr(NUMPY, routine)(*given))
        return structure.unflatten(map(self.xp.asarray, found))

    def _driver(self, driver: str) -> str | None:
        if driver == "gesvdp":
            raise NoKernelError(f"PyTorch has no {driver}; use alg='auto', or pass a JAX array")
        return driver if self.device.platform == "cuda" else None

    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        if driver == "gesvd" and not self.device.accelerator:
            return self.by_lapack("svd", a, driver)
        (m, n), k = a.shape[-2:], min(a.shape[-2:])
        kernel = partial(torch.linalg.svd, full_matrices=False, driver=self._driver(driver))
        outputs = ((m, k), a.dtype), ((k,), real_dtype(a)), ((k, n), a.dtype)
        return _each_or_nan(self.xp, kernel, a, *outputs)

    def singular_values(self, a: Array, driver: str) -> Array:
        if driver == "gesvd" and not self.device.accelerator:
            return self.by_lapack("singular_values", a, driver)
        kernel = partial(torch.linalg.svdvals, driver=self._driver(driver))
        return _each_or_nan(self.xp, kernel, a, ((min(a.shape[-2:]),), real_dtype(a)))[0]

    def _hermitian(self, kernel: Callable[[Tensor], Any], a: Array, *vectors: Any) -> Any:
        outputs = (a.shape[-1:], real_dtype(a)), *vectors
        if self.device.accelerator and a.shape[-1] <= _LARGEST_JACOBI_EIGH:
            a = a.astype(np.result_type(a.dtype, np.float64))
        results = zip(_each_or_nan(self.xp, kernel, a, *outputs), outputs, strict=True)
        return tuple(x.astype(dtype) for x, (_, dtype) in results)

    def eigh(self, a: Array) -> tuple[Array, Array]:
        return self._hermitian(torch.linalg.eigh, a, (a.shape[-2:], a.dtype))

    def hermitian_values(self, a: Array) -> Array:
        return self._hermitian(torch.linalg.eigvalsh, a)[0]

    def eig(self, a: Array) -> tuple[Array, Array]:
        outputs = ((a.shape[-axes:], complex_dtype(a.dtype)) for axes in (1, 2))
        return _each_or_nan(self.xp, torch.linalg.eig, a, *outputs)

    def general_values(self, a: Array) -> Array:
        values = a.shape[-1:], complex_dtype(a.dtype)
        return _each_or_nan(self.xp, torch.linalg.eigvals, a, values)[0]

    def householder_qr(self, a: Array) -> tuple[Array, Array]:
        q, r = map(Wrapped, torch.linalg.qr(a.tensor))
        return q, r

    def complete_qr(self, a: Array) -> tuple[Array, Array]:
        q, r = map(Wrapped, torch.linalg.qr(a.tensor, mode="complete"))
        return q, r

    def pivoted_qr(self, a: Array) -> tuple[Array, Array, Array]:
        return self.by_lapack("pivoted_qr", a)

    def schur(self, a: Array) -> tuple[Array, Array]:
        return self.by_lapack("schur", a)

    def reorder_schur(self, t: Array, z: Array, order: Array) -> tuple[Array, Array]:
        return self.by_lapack("reorder_schur", t, z, order)

    def generalized_eig(self, a: Array, b: Array, vectors: bool) -> tuple[Array, Array, Array]:
        return self.by_lapack("generalized_eig", a, b, vectors)

    def cholesky(self, a: Array) -> Array:
        factor, failed = torch.linalg.cholesky_ex(a.tensor)
        return Wrapped(factor.masked_fill_((failed != 0)[..., None, None], math.nan))

    def lu(self, a: Array) -> tuple[Array, Array]:
        packed, swaps, _ = torch.linalg.lu_factor_ex(a.tensor)
        permutation = torch.lu_unpack(packed, swaps, unpack_data=False)[0]
        return Wrapped(packed), Wrapped(permutation.real.argmax(-2))

    def solve_triangular(
        self, t: Array, b: Array, *, side: str = "left", lower: bool = False, adjoint: bool = False
    ) -> Array:
        triangle, flags = t.tensor.mH if adjoint else t.tensor, {"left": side == "left"}
        return Wrapped(
            torch.linalg.solve_triangular(triangle, b.tensor, upper=lower == adjoint, **flags)
        )

    def shifted_gram(self, x: Array, scale: Array, shift: Array) -> Array:
        (m, n), weights = x.shape[-2:], {"alpha": float(scale), "beta": float(shift)}
        unit = identity(n, x).tensor
        if x.ndim == 2:
            return Wrapped(torch.addmm(unit, x.tensor.mH, x.tensor, **weights))
        stack = x.tensor.reshape(-1, m, n)
        return Wrapped(torch.baddbmm(unit, stack.mH, stack, **weights)).reshape(*x.shape[:-2], n, n)

    def _fuses(self, x: Array) -> bool:
        return is_inexact(x.tensor) and (self.device.accelerator or x.size <= _LARGEST_FUSED_ON_CPU)

    def largest(self, x: Array, axis: Axis) -> Array:
        if not self._fuses(x):
            return super().largest(x, axis)
        return reduced(torch.linalg.vector_norm, x.tensor, axis, ord=math.inf)

    def norm(self, x: Array, axis: Axis) -> Array:
        if not self._fuses(x):
            return super().norm(x, axis)
        return reduced(torch.linalg.vector_norm, x.tensor, axis)

    def reciprocal(self, x: Array, mask: Array) -> Array:
        if x.tensor.requires_grad or torch.is_grad_enabled():
            return super().reciprocal(x, mask)
        return self.xp.where(mask, Wrapped(x.tensor.reciprocal()), 0)
