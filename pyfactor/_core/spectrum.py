"""The order of values, and when two of them count as equal."""

import math
from dataclasses import dataclass

import numpy as np

from .libraries import Array
from .matrix import (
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
from .options import Tolerances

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


def _runs(key: Array, slack: Array, apart: Array) -> Array:
    """Numbers the runs of ties in a descending `key`. None joins neighbours that are `apart`."""
    xp = namespace(key)
    breaks = apart | (key[..., :-1] - key[..., 1:] > slack[..., 1:])
    # In a dense spectrum each value ties with the next, so a long chain is cut into short ones.
    first = xp.zeros((*breaks.shape[:-1], 1), dtype=bool)
    start = take(stable_order(xp.concatenate([first, ~breaks], axis=-1)), _run_numbers(breaks))
    piece = xp.floor((take(key, start) - key) * inverse_size(take(slack, start)))
    return _run_numbers(breaks | (piece[..., :-1] < piece[..., 1:]))


def _exact_order(keys: list[Array], slacks: list[Array]) -> Array | None:
    """The order of one NumPy spectrum by plain sorting, if all its ties are exact."""
    table = np.array(keys)
    order = np.lexsort(-table[::-1])
    gaps = table[:, order[:-1]] - table[:, order[1:]]
    deciding = (gaps != 0).argmax(axis=0)
    first = gaps[deciding, np.arange(len(order) - 1)]
    return order if ((first == 0) | (first > np.array(slacks)[deciding, order[1:]])).all() else None


def _strangers(values: Array, key: Array) -> Array:
    """Which neighbours are neither ±λ nor conjugates, and have keys that differ beyond rounding."""
    xp, eps = namespace(values), epsilon(values)
    size, folded = xp.abs(values[..., 1:]), xp.abs(values.real) + 1j * xp.abs(values.imag)
    unrelated = xp.abs(folded[..., :-1] - folded[..., 1:]) > 2 * math.sqrt(eps) * size
    return unrelated & (key[..., :-1] - key[..., 1:] > eps ** (2 / 3) * size)


def ranking(values: Array, which: str = "largest_magnitude") -> Array:
    """The indices that put the end `which` first.

    Rounding should not decide the order of ±λ or of a conjugate pair. So between such partners,
    keys within a relative √eps tie, and between other values, keys within eps^⅔. A tie goes to the
    value that points further along the real axis, then along the imaginary one. Values that point
    the same way go by their keys, however close those are.
    """
    xp, key, by_magnitude = namespace(values), priority(values, which), which.endswith("magnitude")
    if values.size == 0 or not (by_magnitude or is_complex(values)):
        return stable_order(-key)
    size, width = xp.abs(values), math.sqrt(epsilon(values))
    if not is_complex(values):
        # The negative values start that far behind.
        return stable_order(masked(values < 0, size * width) - key)
    if by_magnitude:
        unit = values * inverse_size(size)
        directions, slack = [unit.real, unit.imag], 0 * size + width
    else:
        directions, slack = [values.imag], size * width
    if xp is np and values.ndim == 1:
        quick = _exact_order([key, *directions], [size * width, *[slack] * len(directions)])
        if quick is not None:
            return quick

    by_key = order = stable_order(-key)
    ordered = take(key, order)
    runs = _runs(ordered, take(size, order) * width, _strangers(take(values, order), ordered))

    def inside_runs(wanted: Array) -> Array:
        """The present runs, each sorted as in the order `wanted`."""
        return take(wanted, stable_order(take(take(runs, stable_order(order)), wanted)))

    for direction in directions:
        order = inside_runs(stable_order(-direction))
        runs = _runs(take(direction, order), take(slack, order), runs[..., :-1] != runs[..., 1:])
    return inside_runs(by_key)


def differences(rows: Array, columns: Array) -> Array:
    return per_column(columns) - per_row(rows)


@dataclass(frozen=True)
class Resolution:
    """Which values of a spectrum can be told apart, given its largest magnitude `top`.

    Methods on two spectra return `[..., len(rows), len(columns)]`.
    """

    tol: Tolerances
    top: Array

    def level(self, values: Array) -> Array:
        """The size whose rounding these values suffer."""
        return self.top[..., None]

    def is_zero(self, values: Array) -> Array:
        return namespace(values).abs(values) <= self.tol.rank * self.level(values)

    def width(self, rows: Array, columns: Array) -> Array:
        """The gap up to which two values are equal.

        A width relative to `top` alone would merge the distinct small values of a graded spectrum.
        """
        xp = namespace(rows)
        larger = xp.maximum(per_row(xp.abs(rows)), per_column(xp.abs(columns)))
        return self.tol.degeneracy * larger + self.tol.rank * self._shared_level(rows, columns)

    def _shared_level(self, rows: Array, columns: Array) -> Array:
        return per_matrix(self.top)

    def equal(self, rows: Array, columns: Array) -> Array:
        return namespace(rows).abs(differences(rows, columns)) <= self.width(rows, columns)

    def inverse(self, gap: Array, resolved: Array) -> Array:
        """`1/gap`, or its Lorentzian, where `resolved` holds, and 0 elsewhere."""
        if not self.tol.broadening:
            return reciprocal(gap, resolved)
        lorentzian = squared(gap) + (self.tol.broadening * per_matrix(self.top)) ** 2
        return masked(resolved, conjugate(gap) * reciprocal(lorentzian, resolved))

    def inverse_gaps(self, rows: Array, columns: Array, pairs: Array, tied: Array | None) -> Array:
        """`1/(column − row)` on the `pairs` that are not `tied`."""
        return self.inverse(differences(rows, columns), pairs if tied is None else pairs & ~tied)

    def inverse_sums(self, rows: Array, columns: Array, pairs: Array, null: Array | None) -> Array:
        """`1/(column + row)` on the `pairs` of singular values that are not `null`: two zeros."""
        sums = per_column(columns) + per_row(rows)
        return self.inverse(sums, pairs if null is None else pairs & ~null)


@dataclass(frozen=True)
class GradedResolution(Resolution):
    """For a product, whose singular `values` each have their own of the descending `levels`."""

    values: Array
    levels: Array

    def level(self, values: Array) -> Array:
        xp, size = namespace(values), per_column(abs(values))
        below = masked(per_row(self.values) <= size, per_row(self.levels)).max(axis=-2)
        return xp.maximum(below, self.levels[..., -1:])

    def _shared_level(self, rows: Array, columns: Array) -> Array:
        return namespace(rows).maximum(per_row(self.level(rows)), per_column(self.level(columns)))
