"""Operators under JAX: a user's function as a program, and the operators of other packages."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._backends import Array
from .._calls.operators import Operator
from .._rules.common.base import Arrays


def recorded(apply: Callable[[Array], Array], like: Array) -> tuple[Any, Arrays]:
    """As `Runner.applied`. The arrays are all that `apply` closes over.

    The rule needs `apply` again when the user's trace is over, and for blocks of several widths.
    So it is recorded now, for one column, and `vmap` makes the rest of that.
    """
    column = jax.ShapeDtypeStruct((like.shape[0], 1), like.dtype)
    closed = jax.make_jaxpr(lambda x: apply(x))(column)
    jaxpr = closed.jaxpr

    def of_block(x: Array, arrays: Arrays) -> Array:
        def of_column(x: Array) -> Array:
            return jax.core.eval_jaxpr(jaxpr, arrays, x[:, None])[0][:, 0]

        return of_column(x[:, 0])[:, None] if x.shape[1] == 1 else jax.vmap(of_column, 1, 1)(x)

    def g(x: Array, arrays: Arrays) -> Array:
        return of_block(x, arrays) if x.ndim == 2 else jax.vmap(g)(x, arrays)

    return g, tuple(map(jnp.asarray, closed.consts))


def _by_lineax(x: Array, operator: Any) -> Array:
    zeros = jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), operator.in_structure())
    unravel = ravel_pytree(zeros)[1]
    return jax.vmap(lambda x: ravel_pytree(operator.mv(unravel(x)))[0], 1, 1)(x)


def as_operator(a: Any) -> Operator | None:
    """For JAX's sparse matrices and lineax's operators. Whoever has one has imported them."""
    sparse, lineax = map(sys.modules.get, ("jax.experimental.sparse", "lineax"))
    if sparse and isinstance(a, sparse.JAXSparse):
        if a.ndim != 2:
            raise ValueError(f"a sparse matrix must have two axes, got shape {a.shape}; use vmap")
        dtype = jnp.result_type(a.dtype, 0.0)
        return Operator(lambda x: a @ x, shape=a.shape, dtype=dtype, like=jnp.zeros(()))
    if lineax and isinstance(a, lineax.AbstractLinearOperator):
        dtype, shape = (
            jnp.result_type(*jax.tree.leaves(a.in_structure())),
            (a.out_size(), a.in_size()),
        )
        return Operator(lambda x: _by_lineax(x, a), shape=shape, dtype=dtype, like=jnp.zeros(()))
    return None
