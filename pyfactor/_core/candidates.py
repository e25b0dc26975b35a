"""The values that a truncation chooses from, their order, and the columns that come of it."""

from typing import Any, NamedTuple

from .libraries import Array, library_of
from .matrix import masked, namespace, per_column, take
from .spectrum import ranking, stable_order


def _counting(xp: Any, n: int) -> Array:
    return xp.arange(n)


class Order(NamedTuple):
    """A permutation of some values. With no `ranked` they are in order, and nothing is sorted."""

    ranked: Array | None

    def applied(self, x: Array) -> Array:
        return x if self.ranked is None else take(x, self.ranked)

    def places(self, like: Array) -> Array:
        """Where each value comes in this order."""
        if self.ranked is not None:
            return stable_order(self.ranked)
        places = library_of(like).fixed(_counting, like.shape[-1])
        return namespace(like).broadcast_to(places, like.shape)

    def undone(self, x: Array) -> Array:
        return x if self.ranked is None else take(x, self.places(x))


class Candidates(NamedTuple):
    """The values to choose from, `[..., n]`, divided by `scale`; the rest is one per matrix."""

    values: Array
    scale: Array
    tail: Array  # The 2-norm of the values that a partial solver did not compute.
    zero: Array  # The magnitude up to which a value is rounding noise.
    descending: bool  # Whether these are singular values, which need no sorting.
    weights: Array = None  # `[..., n]`: how often each of the `descending` values counts.

    def ranking(self, which: str) -> Array:
        return ranking(self.values, which)

    def order(self, which: str) -> Order:
        return Order(
            None if self.descending and which.startswith("largest") else self.ranking(which)
        )


class Columns(NamedTuple):
    """For each column of a result: its place among the candidates, and whether it is kept."""

    places: Array
    kept: Array
    leading: bool = False  # Whether the places are 0, 1, 2 and so on.

    def of(self, x: Array) -> Array:
        """The entries of values `[..., n]`, or the columns of vectors, with zeros for padding."""
        places, kept = self.places, self.kept
        if x.ndim > places.ndim:
            places, kept = per_column(places), per_column(kept)
        return masked(kept, x[..., : places.shape[-1]] if self.leading else take(x, places))
