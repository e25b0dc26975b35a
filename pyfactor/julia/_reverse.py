"""A rule that runs in Julia, and so has a pullback alone, behind `jax.custom_vjp`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._autodiff import attached
from .._backends import JAX, Array, Backend
from .._rules.base import Arrays, Derivative, Point, Rule


@dataclass(frozen=True)
class _ReverseOnly(Rule):
    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        raise NotImplementedError(
            f"{self.name}: Julia gives no forward-mode derivative. Use jax.grad, jax.vjp or "
            "pf.pullback, or the native backend"
        )


@dataclass(frozen=True)
class _Gate(_ReverseOnly):
    """The identity. Forward mode meets its error before JAX's own, which would not name Julia."""

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, None]:
        return inputs, None

    def moves(self, tangents: Sequence[bool], outputs: int) -> tuple[bool, ...]:
        return tuple(tangents)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        return Derivative(cotangents, None)


def is_inexact(x: Any) -> bool:
    return x.dtype.kind in "fc"


@dataclass(frozen=True)
class JuliaRule(_ReverseOnly):
    """`forward` is differentiable as it stands, and needs no `attached`."""

    @abstractmethod
    def evaluate(self, *inputs: Array) -> tuple[Arrays, Any]:
        """What `forward` returns, with no derivative."""

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        if not backend.traced:
            return self.evaluate(*inputs)
        gate = _Gate(self.name, self.options)
        return _reversible(self, *(attached(gate, x)[0][0] if is_inexact(x) else x for x in inputs))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reversible(rule: JuliaRule, *inputs: Array) -> tuple[Arrays, Any]:
    return rule.evaluate(*inputs)


def _forward(rule: JuliaRule, *primals: Any) -> tuple[Any, Point]:
    inputs = tuple(primal.value for primal in primals)
    outputs, aux = rule.evaluate(*inputs)
    return (outputs, aux), Point(inputs, outputs, aux)


def _conjugate(bar: Any) -> Array | None:
    """JAX's cotangents are the conjugates of Julia's."""
    absent = bar is None or isinstance(bar, SymbolicZero) or not is_inexact(bar)
    return None if absent else jnp.conj(bar)


def _backward(rule: JuliaRule, point: Point, cotangents: Any) -> Arrays:
    bars = tuple(map(_conjugate, cotangents[0]))
    if all(bar is None for bar in bars):
        return (None,) * len(point.inputs)
    with JAX.arithmetic():
        gradients, checks = rule.pullback(JAX, point, bars)
        JAX.warn(checks.findings if checks else [])
    return tuple(map(_conjugate, gradients))


_reversible.defvjp(_forward, _backward, symbolic_zeros=True)
