"""Tensors inside results and other containers: in and out of them, and wrapped and unwrapped."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # `torch.func` knows no other way to open a class.

from .._calls.diagonal import Diagonal
from .._calls.operators import Operator, Product
from .._calls.results import TruncationInfo
from .._calls.sector_layout import SectorInfo
from .._core import trees
from .array import Wrapped, bare, wrapped


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` of each leaf. `trees` opens the user's containers, and PyTorch opens ours."""
    if isinstance(tree, Wrapped | Tensor):
        return function(tree)
    leaves, structure = trees.flatten(tree)
    return structure.unflatten(
        function(x) if isinstance(x, Wrapped | Tensor) else pytree.tree_map(function, x)
        for x in leaves
    )


def flat(tree: Any) -> tuple[list[Tensor], Any]:
    """The arrays of a rule as tensors, and their structure. A `steering` flag stays on the host."""
    leaves, structure = trees.flatten(tree)
    on_host = np.ndarray | np.generic
    return [
        torch.from_numpy(np.array(x)) if isinstance(x, on_host) else bare(x) for x in leaves
    ], structure


def rebuilt(structure: Any, tensors: Iterable[Tensor]) -> Any:
    """The inverse of `flat`."""
    return structure.unflatten(map(wrapped, tensors))


def _register(kind: Any) -> None:
    """`torch.func` takes only tensors for leaves, so all else goes into the structure."""

    def flatten(info: Any) -> tuple[list[Any], Any]:
        static = [f.name for f in fields(kind) if f.metadata or getattr(info, f.name) is None]
        arrays = {name: x for name, x in vars(info).items() if name not in static}
        return [*arrays.values()], ([*arrays], {name: getattr(info, name) for name in static})

    def unflatten(arrays: Iterable[Any], structure: Any) -> Any:
        return kind(**dict(zip(structure[0], arrays, strict=True)), **structure[1])

    pytree.register_pytree_node(kind, flatten, unflatten)


_register(TruncationInfo)
_register(SectorInfo)
pytree.register_pytree_node(
    Diagonal,
    lambda matrix: ([matrix.values], None),
    lambda leaves, _: Diagonal.tree_unflatten(None, leaves),
)
for _kind in Operator, Product:
    pytree.register_pytree_node(
        _kind,
        lambda a: ([*a.tree_flatten()[0]], a.tree_flatten()[1]),
        lambda leaves, static, kind=_kind: kind.tree_unflatten(static, leaves),
    )
