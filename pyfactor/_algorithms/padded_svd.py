"""The SVD of a stack of padded matrices, with exact zeros wherever the padding is.

Factoring the stack as it stands would not do. The padding has singular values of zero, whose
vectors would mix with those of a matrix's own zero or tiny values.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from .._backends import Array, Backend, Device
from .._core.matrix import (
    adjoint,
    epsilon,
    inverse_size,
    masked,
    norm,
    per_column,
    per_matrix,
    per_row,
    squared,
    take,
    take_columns,
)
from .._core.options import TRUNCATED_ALGORITHMS
from .fallback import is_finite, with_fallback, with_full_rank
from .qr import with_positive_diagonal
from .stacking import Shape, concatenated, fitted
from .svd import svd
from .truncated import Spectrum, TruncatedRoute, whole_spectrum

# The padding's values are this many times a bound on the matrix's own. Rounding mixes the two by
# eps over their gap, and it grows with the larger.
_CLEARANCE = 1.125


def _first(backend: Backend, counts: Array, length: int) -> Array:
    """For each matrix, a mask of the first so many of `length` places."""
    return backend.table(np.arange(length) < per_row(counts))


def _confined(backend: Backend, vectors: Array, lengths: Array) -> Array:
    """Orthonormal or zero columns, by descending value, with nothing past their `lengths`.

    A vector strays into the padding by about eps over its value. So if more than rounding is cut
    off, Gram–Schmidt in this order restores the isometry and changes the product by only eps.
    Householder's reflections do that without ever leaving the rows that are in use.
    """
    inside = per_row(_first(backend, lengths, vectors.shape[-2]))
    good = squared(masked(~inside, vectors)).sum(axis=(-2, -1)) <= epsilon(vectors)
    own = masked(inside, vectors)

    def orthonormal() -> tuple[Array]:
        q, r = backend.householder_qr(masked(inside, with_full_rank(own)))
        used = inside & per_column(norm(vectors, -2) != 0)
        return (masked(used, with_positive_diagonal(backend, q, r)[0]),)

    return with_fallback(backend, (own,), good, orthonormal)[0]


def _norm_bound(a: Array) -> Array:
    """`(Σ s⁸)^⅛`, which exceeds the largest value by less than a factor of 2 up to rank 256."""
    gram = adjoint(a) @ a
    size = norm(gram)
    gram = gram * per_matrix(inverse_size(size))
    return size**0.5 * norm(gram @ gram) ** 0.25


def _in_one_batch(backend: Backend, a: Array, shapes: tuple[Shape, ...], alg: str) -> Array:
    """`u, s, v`, from the SVD of `diag(A, c·1)` for each matrix `A`, which is first made tall.

    Then no column is zero. `c` is above all values of `A`, so the padding's triplets come first,
    well apart from the others, and are dropped. They also leave the condition number as it is.
    """
    xp, (rows, columns), k = backend.xp, np.array(shapes).T, min(a.shape[-2:])
    long, short, wide = np.maximum(rows, columns), np.minimum(rows, columns), rows < columns
    shape = int((long - short).max() + short.max()), int(short.max())

    def by_orientation(if_tall: Array, if_wide: Array, shape: Shape) -> Array:
        if wide.all() or not wide.any():
            return fitted(if_wide if wide[0] else if_tall, shape)
        flags = backend.table(per_matrix(wide))
        return xp.where(flags, fitted(if_wide, shape), fitted(if_tall, shape))

    tall, places = by_orientation(a, adjoint(a), shape), np.arange(shape[1])
    bound = _norm_bound(tall)
    filled_rows = np.where(places < per_row(short), -1, places + per_row(long - short))
    filling = backend.table(per_row(np.arange(shape[0]))) == backend.table(per_column(filled_rows))
    c = xp.where(bound > 0, _CLEARANCE * bound, 1)
    u, s, vh = svd(backend, xp.where(filling, per_matrix(c), tall), alg)

    index = backend.table(np.minimum(places + per_row(shape[1] - short), shape[1] - 1))
    index, own = xp.broadcast_to(index, s.shape), _first(backend, short, shape[1])
    s = masked(own, take(s, index)) * (bound > 0)[..., None]
    u, v = (masked(per_column(own), take_columns(x, index)) for x in (u, adjoint(vh)))
    v = masked(per_row(own), v)
    if backend.device.accelerator and shape[0] > shape[1]:
        # Some rows are still zero. The routes of the CPU start with reflections, which skip them.
        u = _confined(backend, u, long)
    else:
        u = masked(per_row(_first(backend, long, shape[0])), u)
    left, right = by_orientation(u, v, (a.shape[-2], k)), by_orientation(v, u, (a.shape[-1], k))
    return left, fitted(s, (k,)), right


def _shape_by_shape(backend: Backend, a: Array, shapes: tuple[Shape, ...], driver: str) -> Array:
    """`u, s, v` by LAPACK, which loops over a batch anyway, and would be slowed by the padding."""
    parts, stop, k = [], 0, min(a.shape[-2:])
    for (rows, columns), equal in groupby(shapes):
        start, stop = stop, stop + len(list(equal))
        own = a[..., start:stop, :rows, :columns]
        parts.append(backend.svd(own, driver) if own.size else svd(backend, own))
    padded = (a.shape[-2], k), (k,), (k, a.shape[-1])
    u, s, vh = map(concatenated, zip(*parts, strict=True), padded)
    # One fallback for all shapes keeps the program small.
    return with_fallback(
        backend,
        (u, s, adjoint(vh)),
        is_finite(s, u, vh),
        lambda: _in_one_batch(backend, a, shapes, "gesvd"),
    )


class Solved(NamedTuple):
    spectrum: Spectrum
    known: Array  # Which of its values were computed, and are no padding.
    tail: Array  # The norm of those that were not computed.


@dataclass(frozen=True)
class PaddedRoute(TruncatedRoute):
    """For a stack of matrices with these `shapes`.

    Only if it is `iterative` may it take the partial solver, whose block must fit in each matrix.
    """

    shapes: tuple[Shape, ...] = ()
    iterative: bool = True

    @property
    def is_padded(self) -> bool:
        return len(set(self.shapes)) > 1

    def _iterates(self, device: Device, a: Array) -> bool:
        return self.iterative and super()._iterates(device, a)

    def suits_the_partial_solver(self, device: Device, a: Array) -> bool:
        return self.options.alg != "sharded" and self._iterates(device, a)

    def _full(self, backend: Backend, a: Array, products: Array) -> Spectrum:
        if not self.is_padded or a.size == 0 or not any(map(min, self.shapes)):
            return super()._full(backend, a, products)
        alg = "auto" if self.options.alg in TRUNCATED_ALGORITHMS else self.options.alg
        if backend.device.accelerator or alg not in ("auto", *backend.device.svd_drivers):
            left, values, right = _in_one_batch(backend, a, self.shapes, alg)
        else:
            driver = "gesdd" if alg == "auto" else alg
            left, values, right = _shape_by_shape(backend, a, self.shapes, driver)
        return whole_spectrum(left, values, right, products)

    def solved(self, backend: Backend, a: Array, guess: Array | None = None) -> Solved:
        xp, spectrum, sides = backend.xp, self.solve(backend, a, guess), np.array(self.shapes).T
        values = spectrum.values
        known = xp.broadcast_to(_first(backend, sides.min(axis=0), values.shape[-1]), values.shape)
        if not self._iterates(backend.device, a):
            return Solved(spectrum, known, xp.zeros_like(spectrum.shortfall))
        block = self.partial_block(backend, a)
        assert block
        known = known & (~spectrum.partial[..., None] | (xp.arange(values.shape[-1]) < block))
        # The tail goes with the values, so it is that of the vectors as the solver left them.
        tail = self._tail(a, spectrum, block)
        if self.is_padded:
            bases: tuple[Array, Array] = spectrum.left, spectrum.right
            left, right = (
                xp.concatenate([_confined(backend, x[..., :block], lengths), x[..., block:]], -1)
                for x, lengths in zip(bases, sides, strict=True)
            )
            spectrum = spectrum._replace(left=left, right=right)
        return Solved(spectrum, known, tail)

    def longer_sides(self, backend: Backend, like: Array) -> tuple[Array, Array]:
        """As `Cut.longer`. Where all matrices agree, so does the shape of the stack."""
        # The flags take the batch axes of `like`, and its sharding, as all that is saved must.
        (rows, columns), each = np.array(self.shapes).T, backend.xp.ones_like(like, dtype=bool)
        tall, wide = (
            each & backend.table(x) if x.any() and not x.all() else None
            for x in (rows > columns, rows < columns)
        )
        return tall, wide
