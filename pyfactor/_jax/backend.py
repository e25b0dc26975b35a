"""JAX arrays: staged control flow, and warnings from compiled code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._backends.base import Array, Backend, Solver, T
from .._backends.device import Device
from .._core.warnings import Finding, report
from .._rules.functions.eigh_function import NO_THIRD_ORDER
from .barrier import barrier
from .batching import any_in_batch, tell_host
from .kernels import JaxKernels
from .routes import device_for, platform_of, stage
from .sealed import sealed


@contextmanager
def written_for_jax(what: str) -> Iterator[None]:
    """Explains the errors of a user's function that we trace, even in a call without `jit`."""
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"{what} is traced when the matrix is a JAX array, so write it with jax.numpy, and "
            "with jnp.where in place of if"
        ) from error


class JaxBackend(JaxKernels):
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
        with self.arithmetic():
            return stage(JaxBackend, route, *self.constant(arrays))

    def take_along_axis(self, x: Array, index: Array, axis: int) -> Array:
        # Our indices are valid, and the default mode would compile a test for each.
        return jnp.take_along_axis(
            x, index, axis, mode="promise_in_bounds", wrap_negative_indices=False
        )

    def diagonal(self, x: Array) -> Array:
        # A strided slice melts into its neighbours, where a gather is compiled by itself.
        rows, columns = x.shape[-2:]
        flat = x.reshape(*x.shape[:-2], rows * columns)
        end = max(min(rows, columns) * (columns + 1) - columns, 0)
        return lax.slice_in_dim(flat, 0, end, columns + 1, axis=-1)

    def each_vector(self, fn: Callable[[Array], Array], x: Array) -> Array:
        with written_for_jax("the function of a truncfilter"):
            return jax.vmap(fn)(x)

    def is_symbolic(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def away_from_host(self, x: Array) -> str | None:
        devices = () if self.is_symbolic(x) else x.devices()
        return next((str(device) for device in devices if device.platform != "cpu"), None)

    def likely_device(self, x: Array) -> Device:
        devices = jax.devices() if self.is_symbolic(x) else x.devices()
        return device_for(platform_of(next(iter(devices))))

    def constant(self, x: T) -> T:
        return lax.stop_gradient(x)

    def barrier(self, x: T) -> T:
        return barrier(x)

    def any(self, flags: Array) -> Array:
        return any_in_batch(jnp.any(flags))

    def cond(self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return lax.cond(flag, if_true, if_false)

    def while_loop(self, proceed: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        return lax.while_loop(proceed, step, state)

    def repeat(self, count: int | Array, step: Callable[[Any, T], T], state: T) -> T:
        return lax.fori_loop(0, count, step, state)

    def rows(self, x: Array, start: Array, count: int) -> Array:
        return lax.dynamic_slice_in_dim(x, start, count, axis=x.ndim - 2)

    def first_rows(self, x: Array, stop: Array) -> Array:
        return x

    def with_rows(self, x: Array, start: Array, rows: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, rows, start, axis=x.ndim - 2)

    def linear_solve(
        self, operator: Callable[[T], T], rhs: T, solve: Solver, adjoint_solve: Solver | None = None
    ) -> tuple[T, Any]:
        def transposed(_: Any, b: T) -> tuple[T, Any]:
            x, report = (adjoint_solve or solve)(jax.tree.map(jnp.conj, b))
            return jax.tree.map(jnp.conj, x), report

        return lax.custom_linear_solve(
            operator, rhs, lambda _, b: solve(b), transposed, has_aux=True
        )

    def next_order(self, linear: Callable[..., T], like: T, zero: Array, *arrays: Any) -> T:
        return sealed(_next_order, static=1)(linear, self.constant(like), zero, arrays)

    def jvp(self, fn: Callable[[T], Array], x: T, dx: T) -> Array:
        return jax.jvp(fn, (x,), (dx,))[1]

    def vjp(self, fn: Callable[[T], Array], x: T, cotangent: Array) -> T:
        return jax.tree.map(jnp.conj, jax.vjp(fn, x)[1](jnp.conj(cotangent))[0])

    def warn(self, findings: Sequence[Finding], site: Array) -> None:
        if not findings:
            return
        flag = self.raised(findings)
        if not self.is_symbolic(flag):
            # The numbers may still carry the tangents of an outer derivative.
            plain = [found._replace(numbers=self.constant(found.numbers)) for found in findings]
            return super().warn(plain, site)
        # Findings share some numbers, which travel once.
        numbers = {id(x): x for found in findings for x in found.numbers}
        names, wanted = list(numbers), [[*map(id, found.numbers)] for found in findings]
        # The callback outlives this trace, and must not keep its tracers alive.
        causes = [found._replace(raised=None, numbers=()) for found in findings]

        def on_host(site: Array, *arrays: Array) -> None:
            named = dict(zip(names, map(np.asarray, arrays), strict=True))
            report(causes, ([named[name] for name in own] for own in wanted), int(site))

        arrays = self.constant([*numbers.values()])
        lax.cond(self.any(flag), lambda: tell_host(on_host, site, *arrays), lambda: None)


class _LastOrder(JaxBackend):
    """For formulas that nothing will differentiate. That spares tracing each solve three times."""

    is_last_order = True
    linear_solve = Backend.linear_solve


JAX, LAST_ORDER = JaxBackend(), _LastOrder()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _next_order(linear: Callable[..., T], like: T, zero: Array, arrays: Any) -> T:
    # Unlike `zeros_like`, this is batched under `vmap`, as its tangent will be.
    return jax.tree.map(lambda x: jnp.where(False, x, 0), like)


@_next_order.defjvp
def _(linear: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    _, zero, arrays = primals
    with JAX.arithmetic():
        moved = linear(tangents[1] * sealed(_one_with_no_derivative)(zero), *arrays)
        return sealed(_next_order, static=1)(linear, *primals), moved


@jax.custom_jvp
def _one_with_no_derivative(x: Array) -> Array:
    """1. It refuses a derivative, which would lack the terms of the next order."""
    return jnp.ones_like(x)


@_one_with_no_derivative.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    raise NotImplementedError(NO_THIRD_ORDER)
