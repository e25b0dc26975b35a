"""A validated call, which can be run, pulled back or pushed forward."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar, get_args

import numpy as np

from .._backends import Array, backend_of
from .._core.libraries import F, uncompiled
from .._core.matrix import adjoint
from .._core.warnings import call_site
from .._rules.common.base import Arrays, Rule
from .._rules.common.running import linearise, runner_of
from .._rules.common.truncated import TruncatedRule
from ..julia._factorizations import in_julia, without_julia
from .alignment import Aligning, Alignment
from .diagonal import Diagonal
from .diagonal_forms import diagonal_form
from .layouts import Layout
from .validation import as_array

P = ParamSpec("P")
R = TypeVar("R")

PLANNERS: dict[Callable[..., Any], Callable[..., "Plan[Any]"]] = {}  # By public function.
OF_TWO_ARRAYS: dict[Callable[..., Any], bool] = {}  # Whether both must be differentiated.


@dataclass
class Plan(Generic[R]):
    """The user's differentiable arrays come first among the `inputs`.

    For a `Diagonal`, or with `backend="julia"`, another rule takes the place of the given one.
    """

    rule: Rule
    inputs: Arrays
    layout: Layout
    compiled: bool = True  # False where the rule is new at every call, so a cache would only grow.
    aligning: Aligning | None = None

    def __post_init__(self) -> None:
        if isinstance(self.inputs[0], Diagonal):
            dense, self.inputs = (
                without_julia(self.rule, "takes no Diagonal"),
                (as_array(self.rule.name, self.inputs[0].values), *self.inputs[1:]),
            )
            self.rule, self.layout = diagonal_form(dense, self.layout)
        elif self.rule.options.backend:
            self.rule = in_julia(self.rule, self.layout.reads, self.inputs[0])
        elif isinstance(self.rule, TruncatedRule) and not backend_of(self.inputs[0]).can_raise:
            self.rule, self.inputs = self.rule.with_tolerances_as_data(self.inputs)

    def site(self) -> Array:
        """Where warnings are to point. A program with no checks does not hold this number."""
        return np.int32(call_site()) if self.rule.checked else None

    def run(self) -> R:
        runner = runner_of(self.inputs[0])
        evaluate = runner.compiled(_evaluate, static=2) if self.compiled else _evaluate
        result = evaluate(self.rule, self.layout, self.inputs, self.site())
        if self.aligning:
            alignment, earlier = self.aligning
            result = runner.compiled(Alignment.aligned, static=1)(alignment, result, earlier)
        return self.layout.trimmed(result, like=result)

    def turning(self, result: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """What `align` does to this result or its tangent, and to its validated cotangents."""
        if not self.aligning:
            return lambda result: result, lambda bars: bars
        alignment, earlier = self.aligning
        turns = alignment.turns(result, earlier)
        return (
            lambda result: result._make(alignment.turned(result, turns)),
            lambda bars: alignment.turned(bars, [*map(adjoint, turns)], keep_none=True),
        )


def _evaluate(rule: Rule, layout: Layout, inputs: Arrays, site: Array) -> Any:
    with backend_of(inputs[0]).arithmetic(inputs[0]):
        if layout.reads == (rule.values_output,):
            return runner_of(inputs[0]).values(rule, inputs, site)
        return layout.pack(rule, linearise(rule, inputs, site))


def public(planner: Callable[P, Plan[R]]) -> Callable[P, R]:
    """The function that plans a call and runs it. `pullback` and `pushforward` use the plan."""

    @uncompiled
    @wraps(planner)
    def function(*args: P.args, **kwargs: P.kwargs) -> R:
        plan = planner(*args, **kwargs)
        return backend_of(plan.inputs[0]).returned(plan.run())

    signature = inspect.signature(planner)
    (result,) = get_args(signature.return_annotation)
    function.__signature__ = signature.replace(return_annotation=result)  # type: ignore[attr-defined]
    PLANNERS[function] = planner
    return function


def of_two_arrays(function: F) -> F:
    """Marks a public function for which `pullback` and `pushforward` take a pair."""
    OF_TWO_ARRAYS[function] = True
    return function


def of_one_or_two_arrays(function: F) -> F:
    """Likewise, but the second array may also be passed as an argument that stays fixed."""
    OF_TWO_ARRAYS[function] = False
    return function
