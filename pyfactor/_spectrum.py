"""The order of values, and when two of them count as equal."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ._backends import Array
from ._matrix import (
    conjugate,
    epsilon,
    inverse_size,
    is_complex,
    masked,
    namespace,
    per_column,
    per_matrix,
    per_row,
    reciprocal,
    squared,
    take,
)
from ._options import Tolerances

ENDS = ("largest_magnitude", "smallest_magnitude", "largest", "smallest")


def stable_order(keys: Array) -> Array:
    return namespace(keys).argsort(keys, axis=-1, stable=True)


def priority(values: Array, which: str) -> Array:
    """A real key that is largest at the end of the spectrum that `which` names."""
    key = namespace(values).abs(values) if which.endswith("magnitude") else values.real
    return key if which.startswith("largest") else -key


def _run_numbers(breaks: Array) -> Array:
    xp = namespace(breaks)
    first = xp.zeros((*breaks.shape[:-1], 1), dtype="int32")
    return xp.concatenate([first, xp.cumsum(breaks, axis=-1)], axis=-1)


def _runs(key: Array, slack: Array, group: Array) -> Array:
    """Numbers the runs of ties in a descending `key`. No run leaves its `group`."""
    xp = namespace(key)
    breaks = (key[..., :-1] - key[..., 1:] > slack[..., 1:]) | (group[..., :-1] != group[..., 1:])
    # In a dense spectrum each value ties with the next, so a long chain is cut into short ones.
    starts = stable_order(xp.concatenate([group[..., :1] < 0, ~breaks], axis=-1))
    start = take(starts, _run_numbers(breaks))
    length = take(slack, start)
    piece = xp.floor((take(key, start) - key) * inverse_size(length))
    return _run_numbers(breaks | (piece[..., :-1] < piece[..., 1:]))


def _exact_order(keys: list[Array], slack: Array) -> Array | None:
    """The order of one NumPy spectrum by plain sorting, if all its ties are exact."""
    table = np.array(keys)
    order = np.lexsort(-table[::-1])
    gaps = table[:, order[:-1]] - table[:, order[1:]]
    first = gaps[(gaps != 0).argmax(axis=0), np.arange(len(order) - 1)]
    return order if ((first == 0) | (first > slack[order[1:]])).all() else None


def ranking(values: Array, which: str = "largest_magnitude") -> Array:
    """The indices that put the end `which` first.

    Keys within a relative √eps tie. Ties go to the larger real part, then the larger imaginary
    part, so rounding never decides the order of a conjugate pair or of ±λ.
    """
    xp = namespace(values)
    keys = [priority(values, which)]
    if which.endswith("magnitude"):
        keys.append(values.real)
    if is_complex(values):
        # The real part again, or values that tie in everything would stay in the kernel's order.
        keys += [values.imag, keys[-1]]
    slack = xp.abs(values) * math.sqrt(epsilon(values))
    if xp is np and values.ndim == 1 and (quick := _exact_order(keys, slack)) is not None:
        return quick
    group = xp.zeros(values.shape, dtype="int32")
    order = stable_order(-keys[0])
    if values.size == 0:
        return order
    for key, next_key in pairwise(keys):
        # Number the runs of ties, then sort inside each run by the next key.
        runs = _runs(*(take(x, order) for x in (key, slack, group)))
        group = take(runs, stable_order(order))
        order = stable_order(-next_key)
        order = take(order, stable_order(take(group, order)))
    return order


@dataclass(frozen=True)
class Resolution:
    """Which values of a spectrum can be told apart, given its largest magnitude `top`.

    Methods on two spectra return `[..., len(rows), len(columns)]`.
    """

    tol: Tolerances
    top: Array

    def is_zero(self, values: Array) -> Array:
        return namespace(values).abs(values) <= self.tol.rank * self.top[..., None]

    def width(self, rows: Array, columns: Array) -> Array:
        """The gap up to which two values are equal.

        A width relative to `top` alone would merge the distinct small values of a graded spectrum.
        """
        xp = namespace(rows)
        larger = xp.maximum(per_row(xp.abs(rows)), per_column(xp.abs(columns)))
        return self.tol.degeneracy * larger + self.tol.rank * per_matrix(self.top)

    def equal(self, rows: Array, columns: Array) -> Array:
        return namespace(rows).abs(per_column(columns) - per_row(rows)) <= self.width(rows, columns)

    def inverse(self, gap: Array, resolved: Array) -> Array:
        """`1/gap`, or its Lorentzian, where `resolved` holds, and 0 elsewhere."""
        if not self.tol.broadening:
            return reciprocal(gap, resolved)
        spread = squared(gap) + (self.tol.broadening * per_matrix(self.top)) ** 2
        return masked(resolved, conjugate(gap) * reciprocal(spread, resolved))

    def inverse_gaps(self, rows: Array, columns: Array, pairs: Array) -> tuple[Array, Array]:
        """`1/(column − row)` on the `pairs` that differ, and the mask of those that do not."""
        tied = pairs & self.equal(rows, columns)
        return self.inverse(per_column(columns) - per_row(rows), pairs & ~tied), tied

    def inverse_sums(self, rows: Array, columns: Array, pairs: Array) -> tuple[Array, Array]:
        """`1/(column + row)` on the `pairs` of singular values, and the mask of two zeros."""
        null = pairs & per_row(self.is_zero(rows)) & per_column(self.is_zero(columns))
        return self.inverse(per_column(columns) + per_row(rows), pairs & ~null), null
