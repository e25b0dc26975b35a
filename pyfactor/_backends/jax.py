"""JAX arrays: LAPACK or cuSOLVER through `jax.lax.linalg`, and staged control flow."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._errors import NoKernelError
from .base import BATCHED_JACOBI_SIZE, CPU, GPU, Array, Backend, Device, Finding, Solver, T, emit
from .jax_sealed import sealed
from .numpy import NUMPY

_SVD_DRIVERS = {
    "gesdd": lax.linalg.SvdAlgorithm.DEFAULT,
    "gesvd": lax.linalg.SvdAlgorithm.QR,
    "gesvdj": lax.linalg.SvdAlgorithm.JACOBI,
    "gesvdp": lax.linalg.SvdAlgorithm.POLAR,
}
# At these sizes cuSOLVER launches two kernels a column for one matrix, but not for a batch of two.
_UNBLOCKED_EIGH = range(BATCHED_JACOBI_SIZE + 1, 129)


@dataclass(frozen=True)
class JaxBackend(Backend):
    """A tracer does not show where it will run: `device` holds only inside `on_device`."""

    device: Device = CPU
    sharded: bool = False
    xp = jnp
    traced = True

    def _lacks(self, driver: str) -> bool:
        """`jax.export` refuses LAPACK's gesvd. gesdd takes another path on the transpose."""
        return driver == "gesvd" and self.device.exported and not self.device.gpu

    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        if self._lacks(driver):
            u, s, vh = self.svd(a.mT, "gesdd")
            return vh.mT, s, u.mT
        u, s, vh = lax.linalg.svd(a, full_matrices=False, algorithm=_SVD_DRIVERS[driver])
        return u, s, vh

    def singular_values(self, a: Array, driver: str) -> Array:
        if self._lacks(driver):
            return self.singular_values(a.mT, "gesdd")
        return lax.linalg.svd(
            a, full_matrices=False, compute_uv=False, algorithm=_SVD_DRIVERS[driver]
        )

    def eigh(self, a: Array) -> tuple[Array, Array]:
        if self.device.gpu and a.size == a.shape[-1] ** 2 and a.shape[-1] in _UNBLOCKED_EIGH:
            w, v = self.eigh(jnp.stack([a, a]))
            return w[0], v[0]
        v, w = lax.linalg.eigh(a, symmetrize_input=False)
        return w, v

    def _geev(self, a: Array, vectors: bool) -> list[Array]:
        # Left to itself, JAX goes to the host without a word when cuSOLVER is too old.
        on_card = self.device.gpu and _cuda_capability() is not None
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
        return lax.linalg.qr(a, full_matrices=False)

    def complete_qr(self, a: Array) -> tuple[Array, Array]:
        return lax.linalg.qr(a, full_matrices=True)

    def pivoted_qr(self, a: Array) -> tuple[Array, Array, Array]:
        if self.device.gpu:
            return super().pivoted_qr(a)
        return lax.linalg.qr(a, pivoting=True, full_matrices=False)

    def schur(self, a: Array) -> tuple[Array, Array]:
        if self.device.gpu:
            return super().schur(a)
        return _by_scipy(NUMPY.schur, [a.shape] * 2, a)

    def reorder_schur(self, t: Array, z: Array, order: Array) -> tuple[Array, Array]:
        if self.device.gpu:
            return super().reorder_schur(t, z, order)
        return _by_scipy(NUMPY.reorder_schur, [t.shape] * 2, t, z, order)

    def generalized_eig(self, a: Array, b: Array, vectors: bool) -> tuple[Array, Array, Array]:
        if self.device.gpu:
            return super().generalized_eig(a, b, vectors)
        shapes = [a.shape[:-1], a.shape[:-1], a.shape if vectors else (*a.shape[:-1], 0)]
        return _by_scipy(partial(NUMPY.generalized_eig, vectors=vectors), shapes, a, b)

    def cholesky(self, a: Array) -> Array:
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
        return lax.linalg.triangular_solve(
            t, b, left_side=side == "left", lower=lower, transpose_a=adjoint, conjugate_a=adjoint
        ).reshape(shape)

    def by_rows(self) -> Backend:
        return replace(self, sharded=True)

    def row_blocks(self, x: Array) -> Array:
        # Whichever axes of the mesh shard the rows, their size divides both of these.
        mesh, rows = jax.typeof(x).sharding.mesh, x.shape[-2]
        blocks = math.gcd(rows, jax.device_count() if mesh.empty else mesh.size)
        return x.reshape(*x.shape[:-2], blocks, rows // blocks, x.shape[-1])

    @contextmanager
    def arithmetic(self, like: Array = None) -> Iterator[None]:
        # Without the first, a GPU multiplies float32 matrices in TF32.
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            yield

    def on_device(self, route: Callable[..., T], *arrays: Array) -> T:
        arrays = self.constant(arrays)
        # Only the shapes are needed yet. Lowering reuses the trace of the likely device.
        likely, other = (_gpu(), CPU) if jax.default_backend() == "gpu" else (CPU, _gpu())
        with self.arithmetic():
            try:
                jaxpr, shapes = jax.make_jaxpr(_staged(route, likely), return_shape=True)(*arrays)
            except NoKernelError:
                jaxpr, shapes = jax.make_jaxpr(_staged(route, other), return_shape=True)(*arrays)
        if any(isinstance(value, jax.core.Tracer) for value in jaxpr.consts):
            raise TypeError(
                "the function of a truncfilter closes over a traced value; "
                "it may use only its argument and concrete numbers"
            )
        leaves = _on_device_p.bind(*arrays, route=route, results=tuple(jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def constant(self, x: T) -> T:
        return lax.stop_gradient(x)

    def any(self, flags: Array) -> Array:
        return _largest_in_batch(jnp.any(flags))

    def cond(self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return lax.cond(flag, if_true, if_false)

    def while_loop(self, proceed: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        return lax.while_loop(proceed, step, state)

    def repeat(self, count: int | Array, step: Callable[[Any, T], T], state: T) -> T:
        return lax.fori_loop(0, count, step, state)

    def linear_solve(
        self, operator: Callable[[T], T], rhs: T, solve: Solver, adjoint_solve: Solver | None = None
    ) -> tuple[T, Any]:
        def transposed(_: Any, b: T) -> tuple[T, Any]:
            x, report = (adjoint_solve or solve)(jax.tree.map(jnp.conj, b))
            return jax.tree.map(jnp.conj, x), report

        return lax.custom_linear_solve(
            operator, rhs, lambda _, b: solve(b), transposed, has_aux=True
        )

    def vanishing(self, linear: Callable[..., T], like: T, zero: Array, *arrays: Any) -> T:
        return sealed(_vanishing, static=1)(linear, self.constant(like), zero, arrays)

    def jvp(self, fn: Callable[[T], Array], x: T, dx: T) -> Array:
        return jax.jvp(fn, (x,), (dx,))[1]

    def vjp(self, fn: Callable[[T], Array], x: T, cotangent: Array) -> T:
        return jax.tree.map(jnp.conj, jax.vjp(fn, x)[1](jnp.conj(cotangent))[0])

    def warn(self, findings: Sequence[Finding]) -> None:
        if not findings:
            return
        texts = [(finding.category, finding.message) for finding in findings]
        sizes = [
            jnp.max(jnp.where(finding.raised, self.constant(finding.size), -1), initial=-1)
            for finding in findings
        ]
        worst = _largest_in_batch(jnp.stack(sizes).astype(jnp.float32))

        def report(found: Array) -> None:
            for (category, message), size in zip(texts, found.tolist(), strict=True):
                if size != -1:
                    emit(category, message, size)

        # One `cond` for all findings: on a GPU each waits for its predicate.
        lax.cond(jnp.any(worst != -1), lambda: jax.debug.callback(report, worst), lambda: None)


JAX = JaxBackend()


def _by_scipy(kernel: Callable[..., Any], shapes: Sequence[Any], *arrays: Array) -> Any:
    """A LAPACK routine that JAX lacks, with complex results. `pure_callback` can hang here."""

    def fill(_: Any, results: Sequence[Any], *buffers: Any) -> None:
        with np.errstate(all="ignore"):
            for result, x in zip(results, kernel(*map(np.asarray, buffers)), strict=True):
                if x.size:
                    np.asarray(result)[...] = x

    dtype = np.result_type(arrays[0].dtype, np.complex64)
    return buffer_callback(fill, tuple(jax.ShapeDtypeStruct(s, dtype) for s in shapes))(*arrays)


@jax.custom_batching.custom_vmap
def _largest_in_batch(x: Array) -> Array:
    """`x`; under `vmap` its unbatched maximum, so that a `cond` on it runs only one branch."""
    return x


@_largest_in_batch.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    if batched[0]:
        x = jnp.max(x, axis=0, initial=False if x.dtype == bool else -1)
    return _largest_in_batch(x), False


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _vanishing(linear: Callable[..., T], like: T, zero: Array, arrays: Any) -> T:
    # Unlike `zeros_like`, this is batched under `vmap`, as its tangent will be.
    return jax.tree.map(lambda x: jnp.where(False, x, 0), like)


@_vanishing.defjvp
def _(linear: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    _, zero, arrays = primals
    with JAX.arithmetic():
        moved = linear(tangents[1] * sealed(_final_one)(zero), *arrays)
        return sealed(_vanishing, static=1)(linear, *primals), moved


@jax.custom_jvp
def _final_one(x: Array) -> Array:
    """1. It refuses a derivative, which would lack the terms of the next order."""
    return jnp.ones_like(x)


@_final_one.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    raise NotImplementedError(
        "eigh_function has derivatives in the matrix up to second order; for higher ones apply "
        "the function to the values from eigh_full, which must then be distinct"
    )


@cache
def _cuda_capability() -> str | None:
    try:
        return str(jax.local_devices(backend="cuda")[0].compute_capability)
    except RuntimeError:
        return None


def _gpu() -> Device:
    capability = _cuda_capability()
    return GPU if capability is None else Device.cuda(capability)


@partial(jax.jit, static_argnums=(0, 1))
def _run_route(route: Callable[..., Any], device: Device, *arrays: Array) -> Any:
    return route(JaxBackend(device), *arrays)


def _staged(route: Callable[..., Any], device: Device) -> Callable[..., Any]:
    return partial(_run_route, route, device)


# The route is traced when the platform is known, so no program holds another platform's branch,
# and `vmap` reaches it as a leading batch axis.
_on_device_p = Primitive("pyfactor_route")
_on_device_p.multiple_results = True
_on_device_p.def_abstract_eval(lambda *arrays, route, results: results)


@_on_device_p.def_impl
def _(*arrays: Array, route: Callable[..., Any], results: Any) -> list[Array]:
    on_gpu = any(d.platform == "gpu" for d in jnp.asarray(arrays[0]).devices())
    return _flat_route(route, _gpu() if on_gpu else CPU, *arrays)


def _flat_route(route: Callable[..., Any], device: Device, *arrays: Array) -> list[Array]:
    with JAX.arithmetic():
        return jax.tree.leaves(_staged(route, device)(*arrays))


def _lower_route(
    device: Callable[[], Device], ctx: Any, *operands: Any, route: Callable[..., Any], results: Any
) -> Any:
    target = replace(device(), exported=ctx.module_context.lowering_parameters.for_export)
    return mlir.lower_fun(partial(_flat_route, route, target))(ctx, *operands)


def _batch_route(
    arrays: Sequence[Array], axes: Sequence[int | None], *, route: Callable[..., Any], results: Any
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    leading = [batching.bdim_at_front(x, axis, size) for x, axis in zip(arrays, axes, strict=True)]
    leaves = jax.tree.leaves(JAX.on_device(route, *leading))
    return leaves, [0] * len(leaves)


mlir.register_lowering(_on_device_p, partial(_lower_route, lambda: CPU))
mlir.register_lowering(_on_device_p, partial(_lower_route, _gpu), platform="cuda")
batching.primitive_batchers[_on_device_p] = _batch_route
