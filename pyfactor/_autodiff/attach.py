"""A rule as a `custom_jvp` whose tangent is one linear primitive.

Evaluating that primitive runs the hand-written pushforward and transposing it runs the hand-written
pullback, so both modes and all orders work.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._backends import JAX, Array, Finding
from .._backends.jax_mesh import with_automatic_axes
from .._backends.jax_sealed import sealed
from .._rules.base import Arrays, Derivative, Point, Rule
from .linear import Linear, linear_p
from .slots import gather, spread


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
        linear = Linear("watch", lambda _, dx: list(dx), transpose, len(residuals), types, False)
        return x, linear_p.bind(*residuals, tangents[0], linear=linear)[0]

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
            return gather(moving, _warn(rule.pushforward(JAX, point, spread(given, arrays))))

    def transpose(residuals: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        point = jax.tree.unflatten(tree, residuals)
        with JAX.arithmetic():
            # JAX's cotangents are the conjugates of the textbook's.
            derivative = rule.pullback(JAX, point, _conjugates(spread(moving, cotangents)))
            first, *rest = _conjugates(_warn(derivative) if given[0] else derivative.arrays)
            if derivative.checks and given[0]:
                first = _watched(rule, point, first, derivative.checks.second_order)
        return gather(given, [first, *rest])

    types = _tangent_types(gather(moving, outputs))
    linear = Linear(rule.name, apply, transpose, len(leaves), types, rule.checked)
    pushed = spread(moving, linear_p.bind(*leaves, *gather(given, tangents), linear=linear))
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
