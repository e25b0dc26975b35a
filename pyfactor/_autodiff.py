"""Attaches rules to JAX's automatic differentiation.

A rule's JVP is one generic linear primitive. Evaluating that primitive runs the hand-written
pushforward and transposing it runs the hand-written pullback, so both modes and all orders work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ._backends import JAX, Array, Finding
from ._backends.jax_mesh import automatic_axes, with_automatic_axes
from ._backends.jax_sealed import sealed
from ._matrix import real_dtype
from ._rules.base import Arrays, Derivative, Point, Rule

Map = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


@dataclass(frozen=True, eq=False)
class _Linear:
    """A linear map of some arrays, which depends on the `residuals` arrays before them."""

    name: str
    apply: Map
    transpose: Map  # Takes and may return `None` for zeros.
    residuals: int
    results: tuple[Any, ...]
    warns: bool

    def __repr__(self) -> str:
        return self.name


_linear_p = Primitive("pyfactor_linear")
_linear_p.multiple_results = True


@_linear_p.def_impl
def _apply(*operands: Array, linear: _Linear) -> list[Array]:
    return linear.apply(operands[: linear.residuals], operands[linear.residuals :])


@cache
def _callback_effects() -> frozenset[Any]:
    return frozenset(jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects)


@_linear_p.def_effectful_abstract_eval
def _(*operands: Any, linear: _Linear) -> tuple[tuple[Any, ...], frozenset[Any]]:
    return linear.results, _callback_effects() if linear.warns else frozenset()


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Linear) -> list[Any]:
    given = [None if isinstance(bar, ad.Zero) else bar for bar in cotangents]
    if all(bar is None for bar in given):
        return [None] * len(operands)
    pulled = linear.transpose(operands[: linear.residuals], given)
    wanted = [ad.is_undefined_primal(x) for x in operands[linear.residuals :]]
    pairs = zip(pulled, wanted, strict=True)
    return [None] * linear.residuals + [bar if want else None for bar, want in pairs]


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, linear: _Linear) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def apply(*moved: Array) -> list[Array]:
        chosen = dict(zip(moving, moved, strict=True))
        return _apply(*(chosen.get(i, x) for i, x in enumerate(primals)), linear=linear)

    return jax.jvp(apply, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, linear: _Linear) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    count = linear.residuals
    residuals, pairs = list(operands[:count]), zip(operands[count:], axes[count:], strict=True)
    arguments = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]

    def mapped(fn: Map) -> Map:
        return lambda r, x: jax.vmap(fn, (list(axes[:count]), 0))(list(r), list(x))

    apply = mapped(linear.apply)
    results = tuple(jax.make_jaxpr(apply)(residuals, arguments).out_avals)
    batched = replace(linear, apply=apply, transpose=mapped(linear.transpose), results=results)
    return _linear_p.bind(*residuals, *arguments, linear=batched), [0] * len(results)


ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _differentiate
batching.primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply), cacheable=False)


def _spread(present: Sequence[bool], arrays: Sequence[Array]) -> Arrays:
    rest = iter(arrays)
    return tuple(next(rest) if there else None for there in present)


def _gather(present: Sequence[bool], arrays: Sequence[Array]) -> list[Array]:
    return [x for x, there in zip(arrays, present, strict=True) if there]


def _conjugates(arrays: Sequence[Array | None]) -> Arrays:
    return tuple(None if x is None else jnp.conj(x) for x in arrays)


def _warn(derivative: Derivative) -> Arrays:
    if derivative.checks:
        JAX.warn(derivative.checks.findings)
    return derivative.arrays


def _tangent_types(arrays: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).to_tangent_aval() for x in arrays)


def _watched(rule: Rule, point: Point, gradient: Array, later: Sequence[Finding]) -> Array:
    """`gradient`, with the checks that are due if it is differentiated in turn.

    In reverse over reverse no pushforward runs, but the cotangent of a gradient is a tangent of
    the matrix, and gets the same checks here.
    """
    leaves, tree = jax.tree.flatten(JAX.constant(point))
    texts = [found[:2] for found in later]

    def transpose(residuals: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        at = jax.tree.unflatten(tree, residuals)
        with JAX.arithmetic():
            tangents = (jnp.conj(cotangents[0]), *[None] * (len(at.inputs) - 1))
            _warn(rule.pushforward(JAX, at, tangents))
        return list(cotangents)

    @jax.custom_jvp
    def identity(x: Array, residuals: list[Array], numbers: list[Any]) -> Array:
        return x

    @identity.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        x, residuals, numbers = primals
        JAX.warn([Finding(*text, *pair) for text, pair in zip(texts, numbers, strict=True)])
        types = _tangent_types([x])
        linear = _Linear("watch", lambda _, dx: list(dx), transpose, len(residuals), types, False)
        return x, _linear_p.bind(*residuals, tangents[0], linear=linear)[0]

    return sealed(identity)(gradient, leaves, [found[2:] for found in later])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(rule: Rule, *inputs: Array) -> tuple[Arrays, Any]:
    with JAX.arithmetic():
        outputs, aux = rule.forward(JAX, *inputs)
        JAX.warn(rule.forward_findings(aux))
    return outputs, aux


def _attached_jvp(rule: Rule, inputs: Arrays, tangents: Sequence[Any]) -> tuple[Any, Any]:
    # Calling `attached` again lets a higher order reuse this rule.
    outputs, aux = attached(rule, *inputs)
    leaves, tree = jax.tree.flatten(Point(rule.needed_inputs(inputs), outputs, aux))
    given = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    moving = rule.moves(given, len(outputs))

    def apply(residuals: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
        point = jax.tree.unflatten(tree, residuals)
        with JAX.arithmetic():
            return _gather(moving, _warn(rule.pushforward(JAX, point, _spread(given, arrays))))

    def transpose(residuals: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        point = jax.tree.unflatten(tree, residuals)
        with JAX.arithmetic():
            # JAX's cotangents are the conjugates of the textbook's.
            derivative = rule.pullback(JAX, point, _conjugates(_spread(moving, cotangents)))
            first, *rest = _conjugates(_warn(derivative) if given[0] else derivative.arrays)
            if derivative.checks and given[0]:
                first = _watched(rule, point, first, derivative.checks.second_order)
        return _gather(given, [first, *rest])

    types = _tangent_types(_gather(moving, outputs))
    linear = _Linear(rule.name, apply, transpose, len(leaves), types, rule.checked)
    pushed = _spread(moving, _linear_p.bind(*leaves, *_gather(given, tangents), linear=linear))
    zero = partial(zero_from_primal, symbolic_zeros=True)
    pushed = tuple(zero(x) if dx is None else dx for x, dx in zip(outputs, pushed, strict=True))
    return (outputs, aux), (pushed, zero(aux))


_attached.defjvp(_attached_jvp, symbolic_zeros=True)


def attached(rule: Rule, *inputs: Array) -> tuple[Arrays, Any]:
    """`rule.forward`, differentiable by the rule's own derivatives."""
    return with_automatic_axes(partial(sealed(_attached, static=1), rule), *inputs)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached_values(rule: Rule, *inputs: Array) -> Array:
    with JAX.arithmetic():
        return rule.forward_values(JAX, *inputs)


@_attached_values.defjvp
def _(rule: Rule, primals: Any, tangents: Any) -> Any:
    position = rule.values_at
    assert position is not None
    return jax.jvp(lambda *inputs: attached(rule, *inputs)[0][position], primals, tangents)


def attached_values(rule: Rule, *inputs: Array) -> Array:
    """The rule's values. Vectors are computed only for a derivative."""
    return with_automatic_axes(partial(sealed(_attached_values, static=1), rule), *inputs)


def hoist(f: Callable[[Array], Array], a: Array, start: int) -> tuple[Any, Arrays]:
    """`g, parameters`, where `g(x, arrays)` is `f(x)` if `arrays[start:]` begins with `parameters`.

    The parameters are the traced values that `f` closes over, as floating-point arrays. `x` is
    shaped as the eigenvalues of `a`, or is a stack of such.
    """
    with automatic_axes(jax.typeof(a).sharding.mesh):
        like = jax.ShapeDtypeStruct(a.shape[:-1], real_dtype(a))
        closed = jax.make_jaxpr(lambda x: jnp.asarray(f(x)))(like)
    traced = [isinstance(value, jax.core.Tracer) for value in closed.consts]
    fixed = [None if t else value for value, t in zip(closed.consts, traced, strict=True)]
    parameters = _gather(traced, closed.consts)
    # Integers travel as floats, so that every parameter can have a tangent.
    dtypes = [p.dtype for p in parameters]
    jaxpr, rank = closed.jaxpr, len(like.shape)

    def g(x: Array, arrays: Arrays) -> Array:
        pairs = zip(arrays[start:], dtypes, strict=False)
        own = _spread(traced, [jnp.asarray(p).astype(t) for p, t in pairs])
        consts = [p if t else value for p, t, value in zip(own, traced, fixed, strict=True)]

        def one(x: Array) -> Array:
            y = jax.core.eval_jaxpr(jaxpr, consts, x)[0]
            return jnp.broadcast_to(y, x.shape) if y.ndim == 0 else y

        return one(x) if x.ndim == rank else jax.vmap(one)(x)

    return g, tuple(
        p if jnp.issubdtype(p.dtype, jnp.inexact) else p.astype(float) for p in parameters
    )
