"""Explicit mesh axes. The formulas name no shardings, so the compiler finds them."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .base import Array, T


def _sharding_like(model: Any, result: Any) -> NamedSharding:
    """An axis is sharded as the model's if it has the same place and length, and the same job."""
    same_job = model.ndim if result.ndim == model.ndim else model.ndim - 2
    axes = zip(model.sharding.spec, model.shape[:same_job], result.shape, strict=False)
    spec = [name if length == own else None for name, length, own in axes]
    return NamedSharding(model.sharding.mesh, PartitionSpec(*spec))


def with_automatic_axes(fn: Callable[..., T], *arrays: Array) -> T:
    """`fn(*arrays)`, with results that are sharded like the first array."""
    model = jax.typeof(arrays[0])
    mesh = model.sharding.mesh
    axes = () if mesh.empty else mesh.explicit_axes
    if not axes:
        return fn(*arrays)
    automatic = mesh.update_axis_types(dict.fromkeys(axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        results = fn(*jax.sharding.reshard(arrays, PartitionSpec()))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(lambda x: jax.sharding.reshard(x, _sharding_like(model, x)), results)
