"""A matrix that is stored as its diagonal."""

from typing import Any

import numpy as np

from .._backends import Array, backend_of
from .._core.libraries import uncompiled
from .._core.matrix import diagonal_matrix
from .validation import as_array, as_matrix


class Diagonal:
    """The matrices `[..., n, n]` with `values [..., n]` on the diagonal: a pytree of that array.

    Factorizations take it with no dense work, and its gradient is a `Diagonal`. QR, LQ, the polar
    forms and `exponential` return `Diagonal` factors. SVD, eigh and eig return sorted values, and
    dense vectors in the usual gauge.

    >>> q, r = pf.qr_compact(pf.Diagonal(jnp.array([1.0, -3.0])))
    >>> q.values.tolist(), r.values.tolist()
    ([1.0, -1.0], [1.0, 3.0])
    """

    __slots__ = ("_values",)

    @uncompiled
    def __init__(self, values: Array) -> None:
        self._values = backend_of(values := as_array("Diagonal", values)).returned(values)
        if self._values.ndim == 0:
            raise ValueError("Diagonal: expected values of shape [..., n], got shape ()")

    @property
    def values(self) -> Array:
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._values.shape, self._values.shape[-1])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    @uncompiled
    def to_dense(self) -> Array:
        """The array `[..., n, n]`, in the library of the values."""
        backend = backend_of(self._values)
        return backend.returned(diagonal_matrix(backend.adopted("Diagonal", self._values)))

    def __repr__(self) -> str:
        return f"Diagonal({self._values!r})"

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "Diagonal":
        # JAX also puts things here that are no arrays.
        matrix = object.__new__(cls)
        (matrix._values,) = leaves
        return matrix


def as_matrix_or_diagonal(name: str, a: Any, *, square: bool = False) -> Array | Diagonal:
    # As a pytree, a `Diagonal` may have been filled with anything, so it is made anew.
    return Diagonal(a.values) if isinstance(a, Diagonal) else as_matrix(name, a, square=square)
