"""A validated call, which can be run, pulled back or pushed forward."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar, get_args

import jax

from .._autodiff import attached_values
from .._backends import Array, Backend, backend_of
from .._rules.base import Arrays, MatrixRule, Rule
from ..julia._factorizations import in_julia
from .layouts import Layout, linearise

P = ParamSpec("P")
R = TypeVar("R")

PLANNERS: dict[Callable[..., Any], Callable[..., "Plan[Any]"]] = {}


@dataclass(frozen=True)
class Plan(Generic[R]):
    """The user's differentiable arrays come first among the `inputs`."""

    rule: Rule
    inputs: Arrays
    layout: Layout
    compiled: bool = True  # False where the rule is new at every call, so a cache would only grow.

    def __post_init__(self) -> None:
        if self.rule.options.backend:
            object.__setattr__(self, "rule", in_julia(self.rule, self.inputs))

    def run(self) -> R:
        backend = backend_of(self.inputs[0])
        if backend.traced and self.compiled:
            result = _compiled(self.rule, self.layout, *self.inputs)
        else:
            result = _evaluate(self.rule, self.layout, *self.inputs)
        return self.layout.finish(result)


def _values(backend: Backend, rule: MatrixRule, a: Array) -> Array:
    return attached_values(rule, a) if backend.traced else rule.forward_values(backend, a)


def _evaluate(rule: Rule, layout: Layout, *inputs: Array) -> Any:
    backend = backend_of(inputs[0])
    with backend.arithmetic(inputs[0]):
        if isinstance(rule, MatrixRule) and layout.positions == (rule.values_at,):
            return _values(backend, rule, inputs[0])
        return layout.pack(backend, linearise(backend, rule, inputs))


_compiled = jax.jit(_evaluate, static_argnums=(0, 1))


def public(planner: Callable[P, Plan[R]]) -> Callable[P, R]:
    """The function that plans a call and runs it. `pullback` and `pushforward` use the plan."""

    @wraps(planner)
    def function(*args: P.args, **kwargs: P.kwargs) -> R:
        return planner(*args, **kwargs).run()

    signature = inspect.signature(planner)
    (result,) = get_args(signature.return_annotation)
    function.__signature__ = signature.replace(return_annotation=result)  # type: ignore[attr-defined]
    PLANNERS[function] = planner
    return function
