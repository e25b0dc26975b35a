"""The kernels of each platform for JAX arrays, through `jax.lax.linalg`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.layout import Layout, with_layout_constraint

from .._backends.base import BATCHED_JACOBI_SIZE, Array, Backend, complex_dtype, no_kernel
from .._backends.device import CPU, Device
from .._backends.numpy import NUMPY, generalized_eig_or_nan
from .routes import devices_of

_SVD_DRIVERS = {
    "default": lax.linalg.SvdAlgorithm.DEFAULT,
    "gesdd": lax.linalg.SvdAlgorithm.DEFAULT,
    "gesvd": lax.linalg.SvdAlgorithm.QR,
    "gesvdj": lax.linalg.SvdAlgorithm.JACOBI,
    "gesvdp": lax.linalg.SvdAlgorithm.POLAR,
}
# At these sizes cuSOLVER launches two kernels a column for one matrix, but not for a batch of two.
_UNBLOCKED_EIGH = range(BATCHED_JACOBI_SIZE + 1, 129)


@dataclass(frozen=True)
class JaxKernels(Backend):
    """A tracer does not show where it will run: `device` holds only inside `on_device`."""

    device: Device = CPU
    sharded: bool = False
    library, xp = "JAX", jnp
    can_raise, differentiates, mutable = False, True, False

    def _row_major(self, x: Array) -> Array:
        """LAPACK's result, transposed once. XLA would do that again in each step that reads it."""
        # A constraint on a batch would gather its shards, and `jax.export` refuses one.
        if self.device != CPU or x.ndim != 2 or x.size < 2**16:
            return x
        return lax.optimization_barrier(with_layout_constraint(x, Layout((0, 1))))

    def _lacks(self, driver: str) -> bool:
        """`jax.export` refuses LAPACK's gesvd. gesdd takes another path on the transpose."""
        return driver == "gesvd" and self.device.exported and not self.device.accelerator

    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        if self._lacks(driver):
            u, s, vh = self.svd(a.mT, "gesdd")
            return vh.mT, s, u.mT
        u, s, vh = lax.linalg.svd(a, full_matrices=False, algorithm=_SVD_DRIVERS[driver])
        return self._row_major(u), s, self._row_major(vh)

    def singular_values(self, a: Array, driver: str) -> Array:
        if self._lacks(driver):
            return self.singular_values(a.mT, "gesdd")
        return lax.linalg.svd(
            a, full_matrices=False, compute_uv=False, algorithm=_SVD_DRIVERS[driver]
        )

    def _is_short_batch(self, a: Array, limit: int) -> bool:
        """Whether `a` holds several matrices but fewer than `limit`, and all on one NVIDIA card."""
        # A loop would gather the shards of a batch, and an exported one may be of any size.
        if self.device.platform != "cuda" or self.device.spread or self.device.exported:
            return False
        count = math.prod(a.shape[:-2])
        return isinstance(count, int) and 1 < count < limit and jax.typeof(a).sharding.mesh.empty

    def eigh(self, a: Array) -> tuple[Array, Array]:
        n = a.shape[-1]
        if self.device.platform == "cuda" and a.size == n**2 and n in _UNBLOCKED_EIGH:
            w, v = self.eigh(jnp.stack([a, a]))
            return w[0], v[0]
        # On large matrices, cuSOLVER's batched solver takes as long as five to ten single ones.
        large = n > (256 if a.dtype == np.float32 else 128)
        if large and self._is_short_batch(a, 8 if n <= 256 else 11):
            return _in_turn(self.eigh, a)
        v, w = lax.linalg.eigh(a, symmetrize_input=False)
        return w, self._row_major(v)

    def _geev(self, a: Array, vectors: bool) -> list[Array]:
        if self.device.platform == "tpu":
            users = "eig_full, eig_vals, eig_trunc, squareroot, logarithm, power"
            raise no_kernel(f"the general eigenproblem ({users})", self.device)
        # Left to itself, JAX goes to the host without a word when cuSOLVER is too old.
        on_card = self.device.platform == "cuda" and bool(devices_of("cuda"))
        return lax.linalg.eig(
            a,
            compute_left_eigenvectors=False,
            compute_right_eigenvectors=vectors,
            implementation=lax.linalg.EigImplementation.CUSOLVER if on_card else None,
        )

    def eig(self, a: Array) -> tuple[Array, Array]:
        w, v = self._geev(a, vectors=True)
        return w, v

    def general_values(self, a: Array) -> Array:
        return self._geev(a, vectors=False)[0]

    def householder_qr(self, a: Array) -> tuple[Array, Array]:
        q, r = map(self._row_major, lax.linalg.qr(a, full_matrices=False))
        return q, r

    def complete_qr(self, a: Array) -> tuple[Array, Array]:
        return lax.linalg.qr(a, full_matrices=True)

    def pivoted_qr(self, a: Array) -> tuple[Array, Array, Array]:
        if self.device.accelerator:
            return super().pivoted_qr(a)
        return lax.linalg.qr(a, pivoting=True, full_matrices=False)

    def schur(self, a: Array) -> tuple[Array, Array]:
        if self.device.accelerator:
            return super().schur(a)
        return _by_scipy(NUMPY.schur, [a.shape] * 2, a)

    def reorder_schur(self, t: Array, z: Array, order: Array) -> tuple[Array, Array]:
        if self.device.accelerator:
            return super().reorder_schur(t, z, order)
        return _by_scipy(NUMPY.reorder_schur, [t.shape] * 2, t, z, order)

    def generalized_eig(self, a: Array, b: Array, vectors: bool) -> tuple[Array, Array, Array]:
        if self.device.accelerator:
            return super().generalized_eig(a, b, vectors)
        shapes = [a.shape[:-1], a.shape[:-1], a.shape if vectors else (*a.shape[:-1], 0)]
        return _by_scipy(partial(generalized_eig_or_nan, vectors=vectors), shapes, a, b)

    def cholesky(self, a: Array) -> Array:
        # The batched kernel takes as long as three single ones.
        if a.shape[-1] >= 256 and self._is_short_batch(a, 3):
            return _in_turn(self.cholesky, a)
        return lax.linalg.cholesky(a, symmetrize_input=False)

    def lu(self, a: Array) -> tuple[Array, Array]:
        packed, _, rows = lax.linalg.lu(a)
        return packed, rows

    def solve_triangular(
        self, t: Array, b: Array, *, side: str = "left", lower: bool = False, adjoint: bool = False
    ) -> Array:
        shape = b.shape
        if self.sharded and side == "right":
            # XLA gathers the rows of one solve, but spreads a batch of solves.
            b = self.row_blocks(b)
            t = jnp.broadcast_to(t[..., None, :, :], b.shape[:-2] + t.shape[-2:])
        solve = partial(lax.linalg.triangular_solve, transpose_a=adjoint, conjugate_a=adjoint)
        if jax.default_backend() == "cpu":
            # BLAS stores by columns, so the transposed equation needs no transposing copies.
            return solve(t.mT, b.mT, left_side=side != "left", lower=not lower).mT.reshape(shape)
        return solve(t, b, left_side=side == "left", lower=lower).reshape(shape)

    def by_rows(self) -> Backend:
        return replace(self, sharded=True)

    def row_blocks(self, x: Array) -> Array:
        # Whichever axes of the mesh shard the rows, their size divides both of these.
        mesh, rows = jax.typeof(x).sharding.mesh, x.shape[-2]
        blocks = math.gcd(rows, jax.device_count() if mesh.empty else mesh.size)
        return x.reshape(*x.shape[:-2], blocks, rows // blocks, x.shape[-1])


def _in_turn(kernel: Callable[[Array], Any], a: Array) -> Any:
    """The `kernel` on each matrix of the batch, in a loop that is compiled once."""
    results = lax.map(kernel, a.reshape(-1, *a.shape[-2:]))
    return jax.tree.map(lambda x: x.reshape(a.shape[:-2] + x.shape[1:]), results)


def _by_scipy(kernel: Callable[..., Any], shapes: Sequence[Any], *arrays: Array) -> Any:
    """A LAPACK routine that JAX lacks, with complex results. `pure_callback` can hang here."""

    def fill(_: Any, results: Sequence[Any], *buffers: Any) -> None:
        with np.errstate(all="ignore"):
            for result, x in zip(results, kernel(*map(np.asarray, buffers)), strict=True):
                if x.size:
                    np.asarray(result)[...] = x

    dtype = complex_dtype(arrays[0].dtype)
    return buffer_callback(fill, tuple(jax.ShapeDtypeStruct(s, dtype) for s in shapes))(*arrays)
