"""Matrices that are never formed: known by their products with blocks of vectors, or in factors.

The truncated rules use a matrix only through `a @ x` and `adjoint_times(a, y)`, and give their
gradient as a `LowRank`. So the same formulas serve an array and a `LinearMap`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._backends import Array, backend_of
from .._core.libraries import PLUG_INS, Library, PlugIn
from .._core.matrix import adjoint, identity, namespace, norm, per_matrix, project_out

Apply = Callable[[Array], Array]


@dataclass(frozen=True)
class LinearMap:
    """A matrix `[..., m, n]`. `like` is an array with its library and device."""

    shape: tuple[int, ...]
    dtype: Any
    like: Array
    times: Apply
    adjoint_times: Apply
    # The same matrix with no derivative. `None` if it has none anyway.
    frozen: "LinearMap | None" = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __matmul__(self, x: Array) -> Array:
        return self.times(x)

    def dense(self) -> Array:
        """The array, by one block as wide as the shorter side."""
        *batch, rows, columns = self.shape
        n, xp = min(rows, columns), namespace(self.like)
        unit = xp.broadcast_to(identity(n, self), (*batch, n, n))
        return self.times(unit) if columns == n else adjoint(self.adjoint_times(unit))

    def between(self, left: Array, right: Array) -> "LinearMap":
        """`(1 − left leftᴴ) A (1 − right rightᴴ)`, for vectors that are outside them already."""
        return replace(
            self,
            times=lambda x: project_out_twice(left, self.times(x)),
            adjoint_times=lambda y: project_out_twice(right, self.adjoint_times(y)),
            frozen=self.frozen and self.frozen.between(*backend_of(left).constant((left, right))),
        )


class _Maps(PlugIn):
    def owns(self, x: object) -> bool:
        return isinstance(x, LinearMap)

    def library(self, x: LinearMap) -> Library:
        return backend_of(x.like)


PLUG_INS.append(_Maps())


def project_out_twice(basis: Array, x: Array) -> Array:
    """One projection leaves eps of what it removes, and a small value may lie far below that."""
    return project_out(basis, project_out(basis, x))


def adjoint_times(a: Array, y: Array) -> Array:
    """`aᴴ y`. Of an array, only the thin factors are conjugated."""
    return a.adjoint_times(y) if isinstance(a, LinearMap) else adjoint(adjoint(y) @ a)


def frozen(a: Array) -> Array:
    """As `Backend.constant`, for an array or a map."""
    return (a.frozen or a) if isinstance(a, LinearMap) else backend_of(a).constant(a)


class LowRank(NamedTuple):
    """The matrix `left rightᴴ`."""

    left: Array
    right: Array

    def plus(self, other: "LowRank") -> "LowRank":
        join = namespace(self.left).concatenate
        return LowRank(*(join(pair, axis=-1) for pair in zip(self, other, strict=True)))

    def times(self, factor: Array) -> "LowRank":
        """With one `factor` for each matrix."""
        return LowRank(self.left * per_matrix(factor), self.right)

    def hermitian_part(self) -> "LowRank":
        """For thin factors, forming this is faster than a transposition."""
        half = self.left * 0.5
        return LowRank(half, self.right).plus(LowRank(self.right, half))

    def norm(self) -> Array:
        """The Frobenius norm, with no derivative. A Gram matrix would lose half the digits."""
        left, (rows, rank) = self.left, self.left.shape[-2:]
        left = backend_of(left).householder_qr(left)[1] if 2 * rank <= rows else left
        return norm(left @ adjoint(self.right))


def formed(gradient: Array | LowRank | None) -> Array:
    return gradient.left @ adjoint(gradient.right) if isinstance(gradient, LowRank) else gradient
