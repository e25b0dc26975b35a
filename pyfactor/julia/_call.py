"""A request to Julia as an operation on NumPy arrays, or as a step of a JAX program."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._backends import NUMPY, Array, backend_of
from .._backends.jax_batching import batch_in_front
from .._rules.base import Arrays
from ._session import transport
from ._wire import Request, Spec, exchange, flipped, present


def specs_of(arrays: Arrays, batch_rank: int = 0) -> tuple[Spec | None, ...]:
    return tuple(None if x is None else Spec(x.shape[batch_rank:], x.dtype) for x in arrays)


def refuse_device(name: str, where: str) -> NoReturn:
    raise ValueError(
        f"{name}: Julia runs on the CPU, and this is on {where}. Move the arrays to the host, with "
        "jax.device_put(a, jax.devices('cpu')[0]) or a.get(), or use the native backend"
    )


def require_host(name: str, x: Array) -> None:
    """A tracer does not show where it will run, so the lowering checks again."""
    if isinstance(x, jax.Array):
        devices = () if isinstance(x, jax.core.Tracer) else x.devices()
        for device in devices:
            if device.platform != "cpu":
                refuse_device(name, str(device))
    elif backend_of(x) is not NUMPY:
        refuse_device(name, "a GPU")


def call(request: Request, *arrays: Array | None) -> Arrays:
    """One result for each of `request.outputs`. All arrays share their leading batch axes."""
    inputs, specs = present(arrays), present(request.outputs)
    # Before any callback, since juliacall cannot start on a thread of XLA.
    way = transport()
    if backend_of(inputs[0]).traced:
        results = _staged(request, *inputs)
    else:
        batch = request.batch(inputs)
        results = [np.empty(batch + spec.shape[::-1], spec.dtype) for spec in specs]
        exchange(way, request, _flip(inputs, request.inputs), results)
        results = [x[()] for x in _flip(results, request.outputs)]
    rest = iter(results)
    return tuple(spec and next(rest) for spec in request.outputs)


def _flip(arrays: Sequence[Array], specs: Sequence[Spec | None]) -> list[Array]:
    return [flipped(x, spec) for x, spec in zip(arrays, present(specs), strict=True)]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _staged(request: Request, *inputs: Array) -> list[Array]:
    return _bound(request, *inputs)


@_staged.defjvp
def _(request: Request, primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        f"{request.name}: Julia gives only first derivatives; the native backend has higher ones"
    )


# A primitive, so that `vmap` becomes a loop in Julia and a GPU is refused when it is known.
_julia_p = Primitive("pyfactor_julia")
_julia_p.multiple_results = True


@jax.jit(static_argnums=0)
def _bound(request: Request, *inputs: Array) -> list[Array]:
    return _julia_p.bind(*inputs, request=request)


@_julia_p.def_abstract_eval
def _(*inputs: Any, request: Request) -> list[Any]:
    batch = request.batch(inputs)
    return [jax.core.ShapedArray(batch + s.shape, s.dtype) for s in present(request.outputs)]


@_julia_p.def_impl
def _through_callback(*inputs: Array, request: Request) -> list[Array]:
    from jax.experimental.buffer_callback import buffer_callback

    def run(context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        exchange(transport(), request, [*map(np.asarray, buffers)], [*map(np.asarray, outputs)])

    batch = request.batch(inputs)
    types = [jax.ShapeDtypeStruct(batch + s.shape[::-1], s.dtype) for s in present(request.outputs)]
    return _flip(buffer_callback(run, types)(*_flip(inputs, request.inputs)), request.outputs)


def _lower_elsewhere(ctx: Any, *operands: Any, request: Request) -> NoReturn:
    refuse_device(request.name, f"the platform {', '.join(ctx.module_context.platforms)}")


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, request: Request) -> Any:
    results = _julia_p.bind(*batch_in_front(arrays, axes), request=request)
    return results, [0] * len(results)


mlir.register_lowering(_julia_p, _lower_elsewhere)
mlir.register_lowering(_julia_p, mlir.lower_fun(_through_callback), platform="cpu", cacheable=False)
batching.primitive_batchers[_julia_p] = _batch
