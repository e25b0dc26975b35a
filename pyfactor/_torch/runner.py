"""A rule as an `autograd.Function`, whose `backward` is its pullback and `jvp` its pushforward."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from .._backends import Array, backend_of
from .._core import trees
from .._core.libraries import uncompiled
from .._rules.common.base import Arrays, Point, Rule
from .._rules.common.running import RUNNERS, Runner, warned
from .._rules.functions.eigh_function import NO_THIRD_ORDER, EighFunctionRule
from .array import bare, wrapped
from .backend import TorchBackend
from .closures import hoist, with_parameters
from .containers import flat, rebuilt
from .fixed_point import fixed_point
from .formula import Batched, Formula, Tensors, or_zeros, own

_PLAIN = Runner()


def _backend_of(x: Array) -> TorchBackend:
    return cast(TorchBackend, backend_of(x))


def _with_no_derivative(
    backend: TorchBackend, refusal: str, function: Callable[[Tensors], Tensors]
) -> Formula:
    """Autograd comes to this only if the derivative is really wanted."""

    def evaluate(depth: int, tensors: Tensors) -> Tensors:
        if depth:
            raise NotImplementedError(refusal)
        return function(tensors)

    return Formula(evaluate, backend.arithmetic)


def _derived(rule: Rule, point: Point, arrays: Arrays, checked: bool, backward: bool) -> Tensors:
    """The pullback or the pushforward of `arrays`, with its warnings, as an operation."""
    backend, site = _backend_of(point.outputs[-1]), point.site
    residuals, structure = flat(point._replace(site=None))
    count = len(residuals)

    def derive(method: Any, depth: int, order: int, tensors: Tensors, given: Tensors) -> Tensors:
        at = rebuilt(structure, tensors[:count])._replace(site=site)
        inner = replace(backend, depth=depth) if depth else backend
        return [*map(bare, warned(inner, method, at, tuple(map(wrapped, given)), order * checked))]

    def evaluate(depth: int, tensors: Tensors) -> Tensors:
        method = rule.pullback if backward else rule.pushforward
        return derive(method, depth, 1 + depth, tensors, tensors[count:])

    def watch(tensors: Tensors, bars: Tensors) -> None:
        """A double backward runs no pushforward. But the cotangent of a gradient is a tangent of
        the matrix, and the second derivative is wrong wherever the pushforward of that would be."""
        if backward and checked and any(bar is not None for bar in bars):
            derive(rule.pushforward, 0, 1, tensors, bars)

    def guard(tensors: Tensors) -> Tensors:
        if not isinstance(rule, EighFunctionRule):
            return tensors
        final = _with_no_derivative(backend, NO_THIRD_ORDER, lambda xs: xs)
        return *final(*tensors[:count]), *tensors[count:]

    return Formula(evaluate, backend.arithmetic, watch, guard)(*residuals, *map(bare, arrays))


@dataclass(frozen=True, eq=False)
class _Call:
    rule: Rule
    site: Array


class _Attached(Batched):
    """It returns the rule's outputs, then the arrays of its `aux`, and last their structure."""

    @staticmethod
    def forward(call: _Call, *inputs: Any) -> Any:
        point = _PLAIN.linearise(call.rule, tuple(map(wrapped, inputs)), call.site)
        tensors, structure = flat((point.outputs, point.aux))
        return *map(own, tensors), structure

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (ctx.call, *tensors), (outputs, aux) = inputs, output[-1].unflatten(output[:-1])
        needed = map(bare, ctx.call.rule.needed_inputs(tuple(map(wrapped, tensors))))
        # An empty slice would keep the whole input alive, and forbid the user to write to it.
        kept = tuple(x if x is None or x.numel() else x.new_empty(x.shape) for x in needed)
        saved, ctx.structure = trees.flatten(Point(kept, outputs, aux))
        ctx.count = len(output)
        ctx.mark_non_differentiable(*output[len(outputs) : -1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def _saved(ctx: Any) -> tuple[Rule, Point]:
        point = rebuilt(ctx.structure, ctx.saved_tensors)
        return ctx.call.rule, point._replace(site=ctx.call.site)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *bars: Any) -> Any:
        if all(bar is None for bar in bars):
            return (None,) * len(ctx.needs_input_grad)
        rule, point = _Attached._saved(ctx)
        checked = rule.is_checked_for(ctx.needs_input_grad[1:])
        return None, *_derived(rule, point, bars[: len(point.outputs)], checked, backward=True)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        rule, point = _Attached._saved(ctx)
        checked = rule.is_checked_for([dx is not None for dx in tangents])
        moved = _derived(rule, point, tangents, checked, backward=False)
        return *or_zeros(moved, [*map(bare, point.outputs)]), *[None] * (ctx.count - len(moved))


class TorchRunner(Runner):
    def linearise(self, rule: Rule, inputs: Arrays, site: Array = None) -> Point:
        *tensors, structure = _Attached.apply(_Call(rule, site), *map(bare, inputs))
        outputs, aux = rebuilt(structure, tensors)
        return Point(inputs, outputs, aux, site)

    def values(self, rule: Rule, inputs: Arrays, site: Array) -> Array:
        """Vectors are computed only where a derivative may be taken."""
        backend = _backend_of(inputs[0])
        if any(map(backend.is_symbolic, inputs)):
            position = rule.outputs.index(rule.values_output)
            return self.linearise(rule, inputs, site).outputs[position]
        return backend.on_device(lambda _, *xs: _PLAIN.values(rule, xs, site), *inputs)

    def push(self, rule: Rule, point: Point, tangents: Arrays) -> Arrays:
        return tuple(map(wrapped, _derived(rule, point, tangents, rule.checked, backward=False)))

    def pull(self, rule: Rule, point: Point, cotangents: Arrays) -> Arrays:
        return tuple(map(wrapped, _derived(rule, point, cotangents, rule.checked, backward=True)))

    def parametrised(self, f: Callable[[Array], Array], a: Array, start: int) -> tuple[Any, Arrays]:
        return hoist(f, a, start)

    def applied(self, apply: Callable[..., Array], params: Any, x: Array) -> tuple[Any, Arrays]:
        return with_parameters(apply, params, x)

    def fixed_point(self, stepping: Any, start: Arrays, params: Any) -> tuple[Any, Any]:
        return fixed_point(stepping, start, params)

    def on_host(self, request: Any, inputs: list[Array]) -> list[Array]:
        backend = _backend_of(inputs[0])

        def run(tensors: Tensors) -> Tensors:
            results = request.run([x.numpy(force=True) for x in tensors])
            return [backend.xp.asarray(x).tensor for x in results]

        refusal = f"{request.name}: Julia gives only first derivatives; the native backend has more"
        return [*map(wrapped, _with_no_derivative(backend, refusal, run)(*map(bare, inputs)))]


RUNNERS[TorchBackend] = TorchRunner()
