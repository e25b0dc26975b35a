"""Array code that looks at its values, as one operation that PyTorch can batch and differentiate.

Our formulas branch and loop on what they compute, which the tensors of `torch.func` do not allow.
So a formula always runs on plain tensors, inside an `autograd.Function`. Under `vmap` it runs once,
with the batch as a leading axis. Its derivative is a formula again, which runs the first one under
autograd. So all transformations nest, in any order.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._core.libraries import uncompiled
from .array import is_inexact

Tensors: TypeAlias = Sequence[Any]  # `None` stands for zero.
Map: TypeAlias = Callable[[Tensors], Tensors]


def is_transformed(x: Tensor) -> bool:
    """Whether `x` belongs to a transformation of `torch.func`."""
    return torch.func.debug_unwrap(x, recurse=False) is not x


def _followed(xs: Tensors, moving: Sequence[bool], nested: bool) -> Tensors:
    """Each moving tensor as a variable of its own. If `nested`, all keep their history."""
    xs = xs if nested else [x if x is None else x.detach() for x in xs]
    return [
        (x.view_as(x) if x.requires_grad else x.detach().requires_grad_()) if moves else x
        for x, moves in zip(xs, moving, strict=True)
    ]


def _gradients(ys: Tensors, bars: Tensors, xs: Tensors, moving: Sequence[bool], graph: bool) -> Any:
    pairs = zip(ys, bars, strict=True)
    used = [(y, bar) for y, bar in pairs if y is not None and bar is not None and y.requires_grad]
    variables = [x for x, moves in zip(xs, moving, strict=True) if moves]
    if not (used and variables):
        return [None] * len(xs)
    ys, bars = zip(*used, strict=True)
    found = iter(torch.autograd.grad(ys, variables, bars, create_graph=graph, allow_unused=True))
    return [next(found) if moves else None for moves in moving]


def or_zeros(derivatives: Tensors, like: Tensors) -> Tensors:
    """With zeros in place of `None`, wherever there is a tensor that can have a derivative."""
    return [
        torch.zeros_like(x) if dx is None and x is not None and is_inexact(x) else dx
        for dx, x in zip(derivatives, like, strict=True)
    ]


def vjp(function: Map, xs: Tensors, moving: Sequence[bool], bars: Tensors) -> Tensors:
    """The cotangents of the plain tensors that are `moving`."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        xs = _followed(xs, moving, nested)
        return _gradients(function(xs), bars, xs, moving, nested)


def jvp(function: Map, xs: Tensors, dxs: Tensors) -> Tensors:
    """As the adjoint of `vjp`, since PyTorch's own forward mode cannot be entered twice."""
    nested, moving = torch.is_grad_enabled(), [dx is not None for dx in dxs]
    with torch.enable_grad():
        xs = _followed(xs, moving, nested)
        ys = function(xs)
        bars = [
            torch.zeros_like(y, requires_grad=True) if y is not None and y.requires_grad else None
            for y in ys
        ]
        pulled = _gradients(ys, bars, xs, moving, graph=True)
        moved = _gradients(pulled, dxs, bars, [bar is not None for bar in bars], nested)
    return or_zeros(moved, ys)


@dataclass(frozen=True, eq=False)
class Formula:
    """`evaluate(depth, tensors)`, which takes leading batch axes that all its tensors share.

    `depth` counts the derivatives that autograd is about to take of it.
    """

    evaluate: Callable[[int, Tensors], Tensors]
    # The block in which it runs, and all its derivatives too.
    arithmetic: Callable[[], Any]
    # Is shown the tensors and the cotangents, whenever a derivative is taken in reverse.
    watch: Callable[[Tensors, Tensors], Any] = lambda tensors, bars: None
    # What the tensors pass through on their way into a derivative.
    guard: Map = lambda tensors: tensors

    def __call__(self, *tensors: Any) -> Tensors:
        return _Operation.apply(self, *tensors)

    def pulled(self, tensors: Tensors, moving: Sequence[bool], bars: Tensors) -> Tensors:
        n = len(tensors)

        def evaluate(depth: int, both: Tensors) -> Tensors:
            if depth == 0:
                self.watch(both[:n], both[n:])
            return vjp(lambda xs: self.evaluate(depth + 1, xs), both[:n], moving, both[n:])

        return Formula(evaluate, self.arithmetic)(*self.guard(tensors), *bars)

    def pushed(self, tensors: Tensors, tangents: Tensors) -> Tensors:
        n = len(tensors)

        def evaluate(depth: int, both: Tensors) -> Tensors:
            return jvp(lambda xs: self.evaluate(depth + 1, xs), both[:n], both[n:])

        return Formula(evaluate, self.arithmetic)(*self.guard(tensors), *tangents)


def own(x: Any) -> Any:
    """A result of an operation: no view of another, for autograd, and with no lazy conjugate."""
    return x.resolve_conj().resolve_neg().detach() if isinstance(x, Tensor) else x


class Batched(torch.autograd.Function):
    """For a `forward(description, *tensors)` that takes leading batch axes."""

    def __init_subclass__(cls) -> None:
        # PyTorch asks for it in every call, and to work it out takes as long as ten kernels.
        cls.forward.__signature__ = inspect.signature(cls.forward)

    @classmethod
    def vmap(cls, info: Any, axes: Any, description: Any, *tensors: Any) -> Any:
        def in_front(x: Tensor, axis: int | None) -> Tensor:
            return x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

        pairs = zip(tensors, axes[1:], strict=True)
        results = cls.apply(description, *(x if x is None else in_front(x, i) for x, i in pairs))
        return results, tuple(0 if isinstance(x, Tensor) else None for x in results)


class _Operation(Batched):
    @staticmethod
    @uncompiled
    def forward(formula: Formula, *tensors: Any) -> Any:
        with formula.arithmetic():
            return tuple(map(own, formula.evaluate(0, tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.formula = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *bars: Any) -> Any:
        return None, *ctx.formula.pulled(ctx.saved_tensors, ctx.needs_input_grad[1:], bars)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return ctx.formula.pushed(ctx.saved_tensors, tangents[1:])


class Linear(torch.autograd.Function):
    """A constant linear map of plain tensors, given with its adjoint."""

    @staticmethod
    def forward(ctx: Any, apply: Map, adjoint: Map, *tensors: Tensor) -> Any:
        ctx.maps = adjoint, apply
        return tuple(x.detach() for x in apply(tensors))

    @staticmethod
    def backward(ctx: Any, *bars: Tensor) -> Any:
        return None, None, *Linear.apply(*ctx.maps, *bars)
