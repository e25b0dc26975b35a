"""Ordering the entries of a diagonal matrix, of which there may be millions.

XLA sorts integers several times faster than floats, so the keys are the bits of the numbers.
"""

import math

from .._backends import Array, backend_of
from .._core.candidates import Candidates
from .._core.matrix import is_complex, namespace, take
from .._core.spectrum import priority, ranking, stable_order

# `ranking` sorts a dozen times, to keep rounding from deciding between near-ties.
_LONGEST_RANKED = 4096


def _flipped(bits: Array) -> Array:
    """Between the bits of a float and an integer of the same order, in either direction."""
    width = 8 * bits.dtype.itemsize - 1
    return bits ^ ((bits >> width) & (2**width - 1))


def _key(x: Array) -> Array:
    return _flipped(namespace(x).where(x == 0, 0, x).view(f"i{x.dtype.itemsize}"))


def _ascending(x: Array) -> Array:
    return _flipped(namespace(x).sort(_key(x), axis=-1)).view(x.dtype)


def _by_all_keys(values: Array, first: Array) -> Array:
    xp, n = namespace(values), values.shape[-1]
    parts = (values.imag, values.real) if is_complex(values) else (values,)
    # CuPy's lexsort has no axis, so the number of the matrix is a key too.
    matrix = xp.repeat(xp.arange(math.prod(values.shape[:-1]), dtype=first.dtype), n)
    keys = xp.stack([*(_key(-x).ravel() for x in parts), first.ravel(), matrix])
    return xp.lexsort(keys).reshape(values.shape) % n


def _order(values: Array, which: str) -> Array:
    """`ranking`; in a long spectrum only equal keys tie, so that one sort is often enough."""
    if values.shape[-1] <= _LONGEST_RANKED or values.size == 0:
        return ranking(values, which)
    backend, first = backend_of(values), _key(-priority(values, which))
    order = stable_order(first)
    keys, ordered = take(first, order), take(values, order)
    tied = (keys[..., 1:] == keys[..., :-1]) & (ordered[..., 1:] != ordered[..., :-1])
    return backend.cond(backend.any(tied), lambda: _by_all_keys(values, first), lambda: order)


def spectral_order(kind: str, values: Array) -> Array:
    """The order in which the dense "svd", "eigh" or "eig" would return these values."""
    if kind == "eig":
        return _order(values, "largest_magnitude").astype("int32")
    return stable_order(_key(-values if kind == "svd" else values)).astype("int32")


def sorted_values(kind: str, values: Array) -> Array:
    """`values` in their `spectral_order`, where possible without finding that order."""
    if values.size == 0:
        return values
    if kind != "eig":
        ascending = _ascending(values)
        return ascending if kind == "eigh" else namespace(values).flip(ascending, axis=-1).copy()
    if is_complex(values) or values.shape[-1] <= _LONGEST_RANKED:
        return take(values, spectral_order(kind, values))
    # With the sign as the lowest bit, the magnitude decides first.
    bits, width = values.view(f"i{values.dtype.itemsize}"), 8 * values.dtype.itemsize - 1
    top = -(2**width)  # The integers have a sign, so their order needs this bit flipped.
    keys = namespace(values).sort(((~bits << 1) | ((bits >> width) & 1)) ^ top, axis=-1) ^ top
    return (((~keys >> 1) & ~top) | (keys << width)).view(values.dtype)


class Entries(Candidates):
    """Candidates for a truncation that are ranked as the entries of a diagonal matrix."""

    def ranking(self, which: str) -> Array:
        return _order(self.values, which)
