"""Ordering the entries of a diagonal matrix, of which there may be millions."""

import math

import numpy as np

from .._backends import Array
from .._matrix import is_complex, namespace
from .._spectrum import priority, ranking, stable_order
from .._truncation import Candidates

# `ranking` sorts up to thirteen times, to keep rounding from deciding between near-ties.
_LONGEST_RANKED = 4096


def _order(values: Array, which: str) -> Array:
    """`ranking`; in a long spectrum only equal keys tie, so that one sort is enough."""
    xp, n = namespace(values), values.shape[-1]
    if n <= _LONGEST_RANKED or values.size == 0:
        return ranking(values, which)
    keys = [-x.ravel() for x in (values.real, priority(values, which))]
    if is_complex(values):
        keys.insert(0, -values.imag.ravel())
    if values.ndim > 1:
        # CuPy's lexsort has no axis.
        keys.append(xp.repeat(xp.arange(math.prod(values.shape[:-1]), dtype=keys[0].dtype), n))
    return xp.lexsort(xp.stack(keys)).reshape(values.shape) % n


def spectral_order(kind: str, values: Array) -> Array:
    """The order in which the dense "svd", "eigh" or "eig" would return these values."""
    if kind == "eig":
        return _order(values, "largest_magnitude").astype(np.int32)
    return stable_order(-values if kind == "svd" else values).astype(np.int32)


class Entries(Candidates):
    """Candidates for a truncation that are ranked as the entries of a diagonal matrix."""

    def ranking(self, which: str) -> Array:
        sorted_already = self.descending and which.startswith("largest")
        return super().ranking(which) if sorted_already else _order(self.values, which)
