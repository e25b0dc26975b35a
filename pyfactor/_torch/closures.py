"""Records a user's function, and turns the tensors that it closes over into inputs of a rule.

The derivative calls the function again, long after the forward pass. By then a variable that it
reads may hold something else, as that of a loop does. A recording cannot change.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from .._backends import Array
from .._core import trees
from .._rules.common.base import Arrays
from .array import Wrapped, bare, is_inexact
from .formula import Formula, Tensors

_ADVICE = (
    "eigh_function: f is recorded when the matrix is a PyTorch tensor, so write it with the "
    "functions of torch, and with torch.where in place of if"
)


class _Values(fx.Proxy):
    __array_ufunc__ = None  # So that a NumPy number on the left leaves the operation to us.


class _Recorder(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.closed_over: dict[int, tuple[Tensor, fx.Node]] = {}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Values(node, self)

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a.item() if type(a).__module__ == "numpy" else a)
        if id(a) not in self.closed_over:
            self.closed_over[id(a)] = a, self.graph.placeholder(f"p{len(self.closed_over)}")
        return self.closed_over[id(a)][1]


def hoist(f: Callable[[Array], Array], a: Array, start: int) -> tuple[Any, Arrays]:
    """As `Runner.parametrised`. Under `vmap` the parameters gain the leading axes that `a` does."""
    recorder = _Recorder()
    try:
        result = f(recorder.proxy(recorder.graph.placeholder("w")))
        recorder.graph.output(recorder.create_arg(result))
    except (fx.proxy.TraceError, TypeError, ValueError, NotImplementedError) as error:
        raise TypeError(f"{_ADVICE} ({error})") from error
    graph, rank, device = recorder.graph, a.ndim - 1, a.device
    tensors = [x for x, _ in recorder.closed_over.values()]
    types = [(x.dtype, x.ndim) for x in tensors]

    def replay(x: Tensor, *parameters: Tensor) -> Tensor:
        own = (p.to(dtype) for p, (dtype, _) in zip(parameters, types, strict=True))
        interpreter = fx.Interpreter(torch.nn.Module(), graph=graph)
        interpreter.extra_traceback = False
        y = interpreter.run(x, *own)
        y = y if isinstance(y, Tensor) else torch.zeros_like(x) + y
        return y.expand_as(x) if y.ndim == 0 else y

    def g(x: Array, arrays: Arrays) -> Array:
        parameters = [p.tensor for p in arrays[start : start + len(types)]]
        mapped = parameters[0].ndim - types[0][1] if parameters else 0
        function, stacked = replay, x.ndim - mapped - rank
        for _ in range(mapped):
            function = torch.func.vmap(function)
        for _ in range(stacked):
            function = torch.func.vmap(function, (0, *[None] * len(parameters)))
        return Wrapped(function(x.tensor, *parameters))

    # Integers travel as floats, so that every parameter can have a tangent.
    floats = (x if is_inexact(x) else x.double() for x in tensors)
    return g, tuple(Wrapped(x.to(device)) for x in floats)


def tensors_among(params: Any) -> tuple[list[Tensor], Callable[[Any], Any]]:
    """The dense tensors of a pytree, and the function that puts others in their places."""
    leaves, structure = trees.flatten(params)
    places = [
        i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.layout == torch.strided
    ]

    def rebuilt(tensors: Any) -> Any:
        chosen = dict(zip(places, tensors, strict=True))
        return structure.unflatten(chosen.get(i, leaf) for i, leaf in enumerate(leaves))

    return [leaves[i] for i in places], rebuilt


def _requires_grad(x: Tensor) -> bool:
    """For autograd, or for any enclosing transformation of `torch.func`."""
    inner = torch.func.debug_unwrap(x, recurse=False)
    return x.requires_grad or (inner is not x and _requires_grad(inner))


def require_no_closure(what: str, results: Sequence[Tensor]) -> None:
    """The `results` come from constants alone, so a derivative of theirs would be lost."""
    refusal = ValueError(
        f"{what} uses a tensor that requires a gradient or has a tangent, and PyTorch would not "
        "pass it one; put that tensor among the params, if dense, or detach it"
    )

    def evaluate(depth: int, tensors: Tensors) -> Tensors:
        if depth:  # Only an operation can see a tangent that an outer transformation holds.
            raise refusal
        return tensors

    if any(map(_requires_grad, results)):
        raise refusal
    Formula(evaluate, nullcontext)(*results)


def with_parameters(apply: Callable[..., Array], params: Any, like: Array) -> tuple[Any, Arrays]:
    """As `Runner.applied`. The arrays are the dense tensors among the `params`."""
    given, rebuilt = tensors_among(params)

    def of_block(x: Tensor, *tensors: Tensor) -> Tensor:
        # A copy, since the user's function may write to it, or `view` it.
        return bare(apply(x.clone(memory_format=torch.contiguous_format), rebuilt(tensors)))

    def g(x: Array, arrays: Arrays) -> Array:
        function = of_block
        for _ in range(x.ndim - 2):
            function = torch.func.vmap(function)
        return Wrapped(function(x.tensor, *map(bare, arrays)))

    column = like.tensor.new_zeros(like.shape[0], 1)
    image = of_block(column, *(x.detach() for x in given))
    require_no_closure("the function of an Operator", [image])
    return g, tuple(map(Wrapped, given))
