"""The matrices that a user describes and never forms."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._backends import Array


class Operator:
    """The matrix `[m, n]` that takes a block `x [n, j]` to `apply(x, *params)`, which is `[m, j]`.

    It goes into `svd_trunc`, `svd_split`, `eigh_trunc`, `eigh_subspace` and `eig_trunc`, whose
    `info.error` is then `None`. Gradients reach the `params`, which are pytrees, and under JAX also
    what `apply` closes over. `adjoint(y, *params)` multiplies by the conjugate transpose. JAX and
    PyTorch derive it; on NumPy and CuPy, an SVD needs it. The blocks are arrays of the library and
    device of `like`, or else of the `params`, the `dtype`, or what `apply` makes of a NumPy array.

    >>> def hopping(x, t):
    ...     return -t * (jnp.roll(x, 1, axis=0) + jnp.roll(x, -1, axis=0))
    >>> ring = pf.Operator(hopping, jnp.array(1.0), shape=(40, 40), dtype=float)
    >>> round(float(pf.eigh_trunc(ring, pf.truncrank(1, "smallest")).w[0]), 5)
    -2.0
    """

    def __init__(
        self,
        apply: Callable[..., Array],
        *params: Any,
        shape: tuple[int, int],
        dtype: Any,
        adjoint: Callable[..., Array] | None = None,
        like: Array = None,
    ) -> None:
        if not callable(apply) or not (adjoint is None or callable(adjoint)):
            raise TypeError(
                f"Operator: apply and adjoint must be functions, got {apply!r} and {adjoint!r}"
            )
        try:
            rows, columns = map(operator.index, shape)
        except (TypeError, ValueError):
            raise TypeError(f"Operator: shape must be two integers, got {shape!r}") from None
        if min(rows, columns) < 1:
            raise ValueError(f"Operator: shape must be positive, got {shape!r}")
        self.apply, self.adjoint, self.params, self.like = apply, adjoint, params, like
        self.shape, self.dtype = (rows, columns), dtype

    def __repr__(self) -> str:
        return f"Operator({self.apply!r}, shape={self.shape}, dtype={self.dtype})"

    def tree_flatten(self) -> tuple[Any, Any]:
        arrays = self.params, *[self.like] * (self.like is not None)
        return arrays, (self.apply, self.adjoint, self.shape, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Operator":
        (apply, adjoint, shape, dtype), (params, *like) = static, children
        return cls(apply, *params, shape=shape, dtype=dtype, adjoint=adjoint, like=[*like, None][0])


class Product:
    """The product of the `factors`, which are arrays `[..., m, n]`, operators or other products.

    It goes where an `Operator` does, and is applied factor by factor. So an SVD keeps the small
    values that the factors determine and that rounding would erase from their product. The batch
    axes of the arrays broadcast.

    >>> a = np.array([[1.0, 1.0], [1e-10, -1e-10]])
    >>> [f"{s:.3g}" for s in pf.svd_trunc(pf.Product(a.T, a), 2).s]
    ['2', '2e-20']
    """

    def __init__(self, *factors: Any) -> None:
        if not factors:
            raise TypeError("Product needs at least one factor")
        if len(factors) == 1 and isinstance(factors[0], list | tuple):
            raise TypeError("Product takes its factors one by one; write Product(*factors)")
        parts = (x.factors if isinstance(x, Product) else (x,) for x in factors)
        self.factors: tuple[Any, ...] = tuple(factor for part in parts for factor in part)

    def __repr__(self) -> str:
        return f"Product({', '.join(map(repr, self.factors))})"

    def tree_flatten(self) -> tuple[Any, None]:
        return self.factors, None

    @classmethod
    def tree_unflatten(cls, _: None, factors: Any) -> "Product":
        product = cls.__new__(cls)  # The leaves of a pytree may be anything.
        product.factors = tuple(factors)
        return product


def _by_columns(matvec: Callable[[Array], Array], x: Array) -> Array:
    """Users write a `matvec` for the vectors `[n]` that ARPACK gives it."""
    return np.stack([matvec(np.ascontiguousarray(column)) for column in x.T], axis=1)


def _from_scipy(a: Any) -> Operator | None:
    """Whoever has a sparse matrix or a `LinearOperator` has imported its module."""
    sparse, linalg = map(sys.modules.get, ("scipy.sparse", "scipy.sparse.linalg"))
    apply: Any
    adjoint: Any
    if sparse and sparse.issparse(a):
        apply, adjoint = a.dot, lambda y: (a.T @ y.conj()).conj()
    elif linalg and isinstance(a, linalg.LinearOperator):
        apply, adjoint = (partial(_by_columns, f) for f in (a.matvec, a.rmatvec))
        try:
            a.rmatvec(np.zeros(a.shape[0], a.dtype))
        except NotImplementedError:
            adjoint = None
    else:
        return None
    dtype = a.dtype if a.dtype.kind in "fc" else np.float64
    return Operator(apply, shape=a.shape, dtype=dtype, adjoint=adjoint, like=np.zeros(()))


CONVERTERS: list[Callable[[Any], Operator | None]] = [_from_scipy]


def as_factors(a: Any) -> tuple[Any, ...] | None:
    """The arrays and `Operator`s whose product `a` is, or `None` if it is no such thing."""
    if isinstance(a, Product):
        return tuple((as_factors(x) or (x,))[0] for x in a.factors)
    if isinstance(a, Operator):
        return (a,)
    return next(((found,) for convert in CONVERTERS if (found := convert(a))), None)
