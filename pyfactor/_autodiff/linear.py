"""One JAX primitive for any linear map whose transpose is written by hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._backends import Array
from .._backends.jax_batching import batch_in_front

Map = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear map of some arrays, which depends on the `residuals` arrays before them."""

    name: str
    apply: Map
    transpose: Map  # Takes and may return `None` for zeros.
    residuals: int
    results: tuple[Any, ...]
    warns: bool

    def __repr__(self) -> str:
        return self.name


linear_p = Primitive("pyfactor_linear")
linear_p.multiple_results = True


@linear_p.def_impl
def _apply(*operands: Array, linear: Linear) -> list[Array]:
    return linear.apply(operands[: linear.residuals], operands[linear.residuals :])


@cache
def _callback_effects() -> frozenset[Any]:
    return frozenset(jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects)


@linear_p.def_effectful_abstract_eval
def _(*operands: Any, linear: Linear) -> tuple[tuple[Any, ...], frozenset[Any]]:
    return linear.results, _callback_effects() if linear.warns else frozenset()


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: Linear) -> list[Any]:
    given = [None if isinstance(bar, ad.Zero) else bar for bar in cotangents]
    if all(bar is None for bar in given):
        return [None] * len(operands)
    pulled = linear.transpose(operands[: linear.residuals], given)
    wanted = [ad.is_undefined_primal(x) for x in operands[linear.residuals :]]
    pairs = zip(pulled, wanted, strict=True)
    return [None] * linear.residuals + [bar if want else None for bar, want in pairs]


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, linear: Linear) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def apply(*moved: Array) -> list[Array]:
        chosen = dict(zip(moving, moved, strict=True))
        return _apply(*(chosen.get(i, x) for i, x in enumerate(primals)), linear=linear)

    return jax.jvp(apply, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, linear: Linear) -> Any:
    count = linear.residuals
    residuals, arguments = list(operands[:count]), batch_in_front(operands, axes, start=count)

    def mapped(fn: Map) -> Map:
        return lambda r, x: jax.vmap(fn, (list(axes[:count]), 0))(list(r), list(x))

    apply = mapped(linear.apply)
    results = tuple(jax.make_jaxpr(apply)(residuals, arguments).out_avals)
    batched = replace(linear, apply=apply, transpose=mapped(linear.transpose), results=results)
    return linear_p.bind(*residuals, *arguments, linear=batched), [0] * len(results)


ad.primitive_transposes[linear_p] = _transpose
ad.primitive_jvps[linear_p] = _differentiate
batching.primitive_batchers[linear_p] = _batch
mlir.register_lowering(linear_p, mlir.lower_fun(_apply), cacheable=False)
