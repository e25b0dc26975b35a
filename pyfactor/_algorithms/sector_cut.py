"""One strategy across the singular values of many sectors, each of which may count many times."""

import operator
from typing import NamedTuple

import numpy as np

from .._backends import Array
from .._matrix import largest, namespace, take
from .._options import Tolerances
from .._spectrum import Resolution, stable_order
from .._truncation import Candidates, Truncation, _Both, _Error, _Pair, _Rank

_SUM_SLACK = 1e-4  # For the rounding in a sum of weights that are not whole numbers.


class Choice(NamedTuple):
    """Over the values of all sectors, side by side."""

    keep: Array
    contested: Array  # Rounding decided whether this value is kept.
    twin: Array  # The place of the nearest value on the other side of the cut.
    unstable: Array  # One flag: the order of equal values decided whether any of them is kept.


def _keep_rank(trunc: _Rank, candidates: Candidates, weights: Array) -> Array:
    """Values are kept in order until one does not fit with all its weight."""
    xp, n = namespace(weights), weights.shape[-1]
    order = candidates.ranking("largest")
    order = order if trunc.which.startswith("largest") else xp.flip(order, axis=-1)
    filled = xp.cumsum(take(weights, order), axis=-1)
    count = (filled <= float(trunc.k) + _SUM_SLACK).sum(axis=-1)[..., None]
    if trunc.multiplet_tol is not None:
        # The cut depends on the data, so slide the values until it lies at the fixed place n.
        window = xp.clip(xp.arange(n + 1) + count - n, 0, n - 1)
        slid = candidates._replace(values=take(take(candidates.values, order), window))
        stay = _Rank(n, "largest", trunc.multiplet_tol)._keep(slid).sum(axis=-1)[..., None]
        count = xp.where(count == n, n, count + stay - n)
    return stable_order(order) < count


def _keep(trunc: Truncation, candidates: Candidates, weights: Array) -> Array:
    if isinstance(trunc, _Pair):
        combine = operator.and_ if isinstance(trunc, _Both) else operator.or_
        return combine(*(_keep(part, candidates, weights) for part in (trunc.first, trunc.second)))
    if isinstance(trunc, _Rank):
        return _keep_rank(trunc, candidates, weights)
    if isinstance(trunc, _Error):
        # The candidates count as sorted, so this changes the norm and not the order.
        return trunc._keep(candidates._replace(values=candidates.values * weights ** (1 / trunc.p)))
    return trunc._keep(candidates)


def _nearest_opposite(values: Array, keep: Array) -> Array:
    """For each of the descending `values`, the nearest whose fate differs, or else itself."""
    xp, n = namespace(values), values.shape[-1]
    own, grouped = xp.arange(n), stable_order(~keep)
    kept_so_far = xp.cumsum(keep, axis=-1)
    following = xp.where(keep, kept_so_far[..., -1:] + own + 1 - kept_so_far, kept_so_far)
    sides = [take(grouped, xp.clip(place, 0, n - 1)) for place in (following - 1, following)]
    above, below = (
        xp.where(take(keep, side) != keep, xp.abs(take(values, side) - values), np.inf)
        for side in sides
    )
    return xp.where(xp.isinf(xp.minimum(above, below)), own, xp.where(above < below, *sides))


def choose(
    trunc: Truncation, values: Array, scale: Array, weights: tuple[float, ...], tol: Tolerances
) -> Choice:
    """`values [..., n]`, in any order, are divided by `scale`, and there is one weight for each."""
    xp, top = namespace(values), largest(values, -1)
    unstable = xp.zeros(top.shape, dtype=bool)
    if values.size == 0:
        return Choice(values > 0, values > 0, xp.zeros(values.shape, dtype="int32"), unstable)
    counts = xp.broadcast_to(xp.asarray(weights, dtype=values.dtype), values.shape)

    def kept_in(order: Array) -> Array:
        candidates = Candidates(take(values, order), scale, 0 * top, tol.rank * top, True)
        return take(_keep(trunc, candidates, take(counts, order)), stable_order(order))

    order = stable_order(-values)
    keep = kept_in(order)
    nearest = _nearest_opposite(take(values, order), take(keep, order))
    twin = take(take(order, nearest), stable_order(order))
    pairs = values[..., None], take(values, twin)[..., None]
    tied = Resolution(tol, top[..., None]).equal(*pairs)[..., 0, 0]
    nonzero = ~Resolution(tol, top).is_zero(values)
    contested = nonzero & tied & (take(keep, twin) != keep)
    if len(set(weights)) > 1:
        # Of two equal values on one side of the cut, the lighter may fit on the other side.
        nudge = values * counts * (tol.degeneracy / max(weights))
        for key in (values + nudge, values - nudge):
            changed = kept_in(stable_order(-key)) != keep
            unstable = unstable | (changed & nonzero & ~contested).any(axis=-1)
    return Choice(keep, contested, twin, unstable)
