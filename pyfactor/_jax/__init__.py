"""All that knows JAX. Importing this plugs it in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from .._backends import Array, Backend
from .._calls.diagonal import Diagonal
from .._calls.operators import CONVERTERS, Operator, Product
from .._calls.results import TruncationInfo
from .._calls.sector_layout import SectorInfo
from .._core import trees
from .._core.libraries import PLUG_INS, PlugIn
from .._core.options import Options
from .._rules.common.running import RUNNERS
from .backend import JAX, JaxBackend
from .operators import as_operator
from .runner import JaxRunner

# A user context is part of the key of `jax.jit`'s cache, so a compiled function follows the block.
_options = jax.make_user_context(Options())


class _Jax(PlugIn):
    def owns(self, x: object) -> bool:
        return isinstance(x, jax.Array)

    def library(self, x: Array) -> Backend:
        return JAX

    def array_for(self, dtype: Any) -> Array:
        return jnp.zeros((), dtype) if isinstance(dtype, type(jnp.float32)) else None

    def with_options(self, options: Options) -> AbstractContextManager[Any]:
        return _options(options)

    def finish(self) -> None:
        jax.effects_barrier()


def _paths(structure: Any) -> Iterator[str]:
    numbered = structure.unflatten(range(structure.num_leaves))
    return (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered))


PLUG_INS.append(_Jax())
RUNNERS[JaxBackend] = JaxRunner()
CONVERTERS.append(as_operator)
trees.use(jax.tree.flatten, _paths)
jax.tree_util.register_dataclass(TruncationInfo)
jax.tree_util.register_dataclass(SectorInfo)
jax.tree_util.register_pytree_with_keys(
    Diagonal,
    lambda matrix: ([(jax.tree_util.GetAttrKey("values"), matrix.values)], None),
    Diagonal.tree_unflatten,
)
jax.tree_util.register_pytree_node_class(Operator)
jax.tree_util.register_pytree_node_class(Product)
