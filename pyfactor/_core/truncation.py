"""Truncation strategies: which values to keep, within a width that never depends on data."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from .candidates import Candidates, Columns, Order
from .libraries import Array, library_of
from .matrix import epsilon, largest, masked, namespace, take
from .options import non_negative
from .spectrum import ENDS, priority, stable_order

_SUM_SLACK = 1e-4  # For the rounding in a sum of weights that are not whole numbers.


class Truncation(ABC):
    """A rule for which values to keep. `a & b` keeps what both keep, `a | b` what either does."""

    _name: ClassVar[str]
    _needs_all_values: ClassVar[bool] = False  # Whether the rule is more than a cut in the order.

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{key}={x!r}' for key, x in vars(self).items())})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the public call that makes this strategy, and no private class."""
        make = _MAKERS.get(getattr(self, "_name", ""))
        return (make, tuple(vars(self).values())) if make else super().__reduce_ex__(protocol)

    @abstractmethod
    def _keep(self, candidates: Candidates) -> Array:
        """A mask over the candidates."""

    def _bounds(self) -> dict[str, int] | None:
        """How many values can be kept from each end, or `None` for no limit."""
        return None

    def _parts(self) -> Iterator["Truncation"]:
        yield self

    def __bool__(self) -> bool:
        # `a and b` would be `b`, without a word.
        raise TypeError("truncation strategies combine with & and |, not with `and` and `or`")

    def __and__(self, other: "Truncation | int") -> "Truncation":
        return _Both(self, as_truncation(other))

    def __or__(self, other: "Truncation | int") -> "Truncation":
        return _Either(self, as_truncation(other))

    def __rand__(self, other: int) -> "Truncation":
        return _Both(as_truncation(other), self)

    def __ror__(self, other: int) -> "Truncation":
        return _Either(as_truncation(other), self)


@dataclass(frozen=True, repr=False)
class _All(Truncation):
    _name = "notrunc"

    def _keep(self, candidates: Candidates) -> Array:
        return namespace(candidates.values).ones(candidates.values.shape, dtype=bool)


@dataclass(frozen=True, repr=False)
class _Rank(Truncation):
    _name = "truncrank"
    k: int
    which: str
    multiplet_tol: float | None

    def _bounds(self) -> dict[str, int]:
        return {self.which: self.k}

    def _keep(self, candidates: Candidates) -> Array:
        order, values = self._order(candidates), candidates.values
        count: Array = min(self.k, values.shape[-1])
        if candidates.weights is not None:
            # Values are kept in order until one does not fit with all its weight.
            filled = namespace(values).cumsum(order.applied(candidates.weights), axis=-1)
            count = (filled <= float(self.k) + _SUM_SLACK).sum(axis=-1)[..., None]
        return order.places(values) < self._whole_multiplets(candidates, order, count)

    def _order(self, candidates: Candidates) -> Order:
        if candidates.weights is None or self.which.startswith("largest"):
            return candidates.order(self.which)
        return Order(candidates.values.shape[-1] - 1 - Order(None).places(candidates.values))

    def _whole_multiplets(self, candidates: Candidates, order: Order, count: Array) -> Array:
        """A cut after `count` values in `order`, moved back to a gap between multiplets."""
        xp, n = namespace(candidates.values), candidates.values.shape[-1]
        if self.multiplet_tol is None or n < 2:
            return count
        values, zero = order.applied(candidates.values), candidates.zero[..., None]
        key, size, places = priority(values, self.which), xp.abs(values), xp.arange(1, n)
        width = self.multiplet_tol * xp.maximum(size[..., :-1], size[..., 1:])
        room = xp.abs(key[..., :-1] - key[..., 1:]) - width
        plain, blurred = (
            masked((room > floor) & (places <= count), places).max(axis=-1, keepdims=True)
            for floor in (0, zero)
        )
        # Rounding blurs a multiplet. A long chain of such small gaps is just a dense spectrum.
        blur = masked((places > blurred) & (places <= count), xp.maximum(room, 0))
        cut = xp.where(blur.sum(axis=-1, keepdims=True) <= 4 * zero, blurred, plain)
        return xp.where(xp.asarray(count < n), cut, n)


@dataclass(frozen=True, repr=False)
class _Threshold(Truncation):
    _name = "trunctol"
    atol: float
    rtol: float

    def _keep(self, candidates: Candidates) -> Array:
        xp = namespace(candidates.values)
        size = xp.abs(candidates.values)
        threshold = xp.maximum(self.atol / candidates.scale, self.rtol * largest(size, -1))
        return size > threshold[..., None]


@dataclass(frozen=True, repr=False)
class _Error(Truncation):
    _name = "truncerror"
    atol: float
    rtol: float
    p: float

    def _keep(self, candidates: Candidates) -> Array:
        if self.p == math.inf or candidates.values.shape[-1] == 0:
            return _Threshold(self.atol, self.rtol)._keep(candidates)
        xp, eps = namespace(candidates.values), epsilon(candidates.values)
        order = candidates.order("largest_magnitude")

        def ascending(x: Array) -> Array:
            return xp.flip(order.applied(x), axis=-1)

        size, tail = ascending(xp.abs(candidates.values)), candidates.tail[..., None]
        weights: Array = 1 if candidates.weights is None else ascending(candidates.weights)
        # For p < 1 the p-norm overflows, so the 1-norm of the p-th powers stands in for it. Past
        # these limits, which the dtype can hold, p makes no difference.
        root, p = max(min(self.p, 1), eps**2), min(max(self.p, 1), eps**-2)

        def running_sum(x: Array, rest: Array, unit: Array) -> Array:
            """In units of the allowance, a power that under- or overflows still compares well."""
            powers = _power_of_ratio(x, unit, p) * weights
            return xp.cumsum(powers, axis=-1) + _power_of_ratio(rest, unit, p)

        x, rest, scale = size**root, tail**root, candidates.scale[..., None]
        given: tuple[Array, Array] = self.atol, self.rtol
        atol, rtol = (y if isinstance(y, float) else y[..., None] for y in given)
        over_atol = running_sum(x, rest, atol**root / scale**root) > 1
        top = xp.maximum(largest(x, -1)[..., None], rest)
        whole = running_sum(x, rest, top)[..., -1:] ** (1 / p)
        x, rest = (_power_of_ratio(y, top, 1) for y in (x, rest))
        over_rtol = running_sum(x, rest, rtol**root * whole) > 1
        # An extreme p rounds away what decides for one value alone, and for all of them together.
        over_atol |= size > atol / scale
        over_rtol |= (size > 0) & (xp.arange(size.shape[-1]) == size.shape[-1] - 1)
        return order.undone(xp.flip(over_atol & over_rtol & (rtol < 1), axis=-1))


def _power_of_ratio(x: Array, unit: Array, p: float) -> Array:
    """`(x/unit)ᵖ`, where `0/0` is 0, and `x/x` is exactly 1 however a compiler divides."""
    xp = namespace(x)
    # XLA multiplies by the reciprocal, which it flushes to 0 for the very largest numbers.
    shrink = xp.where(unit > 4, 0.25, xp.ones_like(unit))
    return masked(x > 0, xp.where(x == unit, 1, (x * shrink / (unit * shrink)) ** p))


@dataclass(frozen=True, repr=False)
class _Filter(Truncation):
    _name = "truncfilter"
    _needs_all_values = True
    fn: Callable[[Array], Array]

    def _keep(self, candidates: Candidates) -> Array:
        values = candidates.values * candidates.scale[..., None]
        backend = library_of(values)
        if values.size == 0:
            return backend.xp.zeros(values.shape, dtype=bool)
        # One matrix at a time, so that `s[0]` or `s.max()` mean the same in a batch.
        rows = values.reshape(-1, values.shape[-1])
        return backend.each_vector(self._mask, rows).reshape(values.shape)

    def _mask(self, values: Array) -> Array:
        mask = namespace(values).asarray(self.fn(values))
        if mask.dtype != bool or mask.shape != values.shape:
            raise TypeError(
                f"truncfilter: the function must return a boolean mask of shape {values.shape}, "
                f"got {mask.dtype} of shape {mask.shape}"
            )
        return mask


@dataclass(frozen=True, repr=False)
class _Pair(Truncation):
    first: Truncation
    second: Truncation

    def __repr__(self) -> str:
        return f"({self.first!r} {self._name} {self.second!r})"

    def _parts(self) -> Iterator[Truncation]:
        yield self
        yield from self.first._parts()
        yield from self.second._parts()


@dataclass(frozen=True, repr=False)
class _Both(_Pair):
    _name = "&"

    def _keep(self, candidates: Candidates) -> Array:
        keep = self.first._keep(candidates) & self.second._keep(candidates)
        if any(part._needs_all_values or isinstance(part, _Either) for part in self._parts()):
            return keep
        # Whichever part makes the cut, it spares the multiplets.
        for rank in _ranks(self):
            if rank.multiplet_tol is not None:
                order = rank._order(candidates)
                leading = namespace(keep).cumsum(~order.applied(keep), axis=-1) == 0
                count, position = leading.sum(axis=-1, keepdims=True), order.places(keep)
                cut = rank._whole_multiplets(candidates, order, count)
                keep = keep & ((position < cut) | (position >= count))
        return keep

    def _bounds(self) -> dict[str, int] | None:
        bounds = [b for b in (self.first._bounds(), self.second._bounds()) if b is not None]
        return min(bounds, key=lambda bound: sum(bound.values()), default=None)


@dataclass(frozen=True, repr=False)
class _Either(_Pair):
    _name = "|"

    def _keep(self, candidates: Candidates) -> Array:
        return self.first._keep(candidates) | self.second._keep(candidates)

    def _bounds(self) -> dict[str, int] | None:
        first, second = self.first._bounds(), self.second._bounds()
        if first is None or second is None:
            return None
        return {end: max(first.get(end, 0), second.get(end, 0)) for end in first | second}


def as_truncation(trunc: Any) -> Truncation:
    if isinstance(trunc, Truncation):
        return trunc
    try:
        return truncrank(trunc)
    except TypeError:
        raise TypeError(
            "trunc must be an integer that is known before tracing, or a strategy such as "
            f"truncrank(k) or trunctol(rtol=...), got {trunc!r}. Under jit, close over it or name "
            "it in static_argnums"
        ) from None


def width(trunc: Truncation, n: int) -> int:
    """How many columns the result has, out of `n`."""
    bounds = trunc._bounds()
    return n if bounds is None else min(n, sum(bounds.values()))


def _ranks(trunc: Truncation) -> list[_Rank]:
    return [part for part in trunc._parts() if isinstance(part, _Rank)]


def leading_end(trunc: Truncation) -> str:
    """The end of the spectrum that comes first in the result."""
    return next((rank.which for rank in _ranks(trunc) if rank.which != ENDS[0]), ENDS[0])


def keeps_a_head(trunc: Truncation, singular: bool) -> bool:
    """Whether the largest magnitudes, and the 2-norm of the others, decide what is kept."""
    ends = ("largest_magnitude", "largest") if singular else ("largest_magnitude",)
    return all(rank.which in ends for rank in _ranks(trunc)) and not any(
        part._needs_all_values or (isinstance(part, _Error) and part.p not in (2, math.inf))
        for part in trunc._parts()
    )


def keeps_an_end(trunc: Truncation, magnitudes: bool) -> bool:
    """Whether the values at its `leading_end` decide alone. By `magnitudes`, that may be the top.

    A tolerance is relative to the largest magnitude, which no other end shows.
    """
    end, parts = leading_end(trunc), [x for x in trunc._parts() if not isinstance(x, _Pair)]
    if end == "smallest_magnitude" or (end == "largest_magnitude" and not magnitudes):
        return False
    allowed = _All | _Rank | _Threshold if end == "largest_magnitude" else _Rank
    return all(isinstance(x, allowed) for x in parts) and {x.which for x in _ranks(trunc)} <= {end}


def bounds_the_rank(trunc: Truncation) -> bool:
    return trunc._bounds() is not None


def needs_the_tail(trunc: Truncation) -> bool:
    """Whether it looks at the norm of all that it discards."""
    return any(isinstance(part, _Error) and part.p != math.inf for part in trunc._parts())


def spares_multiplets(trunc: Truncation) -> bool:
    return any(rank.multiplet_tol is not None for rank in _ranks(trunc))


def keeps_everything(trunc: Truncation, n: int) -> bool:
    """Whether all `n` values are kept, whatever they are."""
    if isinstance(trunc, _Pair):
        combine = all if isinstance(trunc, _Both) else any
        return combine(keeps_everything(part, n) for part in (trunc.first, trunc.second))
    return isinstance(trunc, _All) or (isinstance(trunc, _Rank) and trunc.k >= n)


def fills_its_width(trunc: Truncation) -> bool:
    """Whether it keeps as many values as it may, whatever they are, so that nothing is padded."""
    if isinstance(trunc, _Both) and isinstance(trunc.first, _All):
        return fills_its_width(trunc.second)
    return isinstance(trunc, _All) or (isinstance(trunc, _Rank) and trunc.multiplet_tol is None)


def tolerances_of(trunc: Truncation) -> list[float]:
    """Each `atol` and `rtol`. They change no shape, so a compiled program can take them as data."""
    parts = (part for part in trunc._parts() if isinstance(part, _Threshold | _Error))
    return [x for part in parts for x in (part.atol, part.rtol)]


def with_tolerances(trunc: Truncation, numbers: Iterator[Array]) -> Truncation:
    """With others in their place, in the same order. Each is a number, or one for each matrix."""
    if isinstance(trunc, _Pair):
        return type(trunc)(
            *(with_tolerances(part, numbers) for part in (trunc.first, trunc.second))
        )
    if isinstance(trunc, _Threshold | _Error):
        return replace(trunc, atol=next(numbers), rtol=next(numbers))
    return trunc


def multiplet_width(trunc: Truncation) -> float:
    return max((rank.multiplet_tol or 0.0 for rank in _ranks(trunc)), default=0.0)


def kept_mask(trunc: Truncation, candidates: Candidates) -> Array:
    return trunc._keep(candidates)


def columns_of(
    trunc: Truncation, candidates: Candidates, keep: Array, own: bool = False
) -> Columns:
    """The columns that the mask `keep` marks. `own` says that `kept_mask` made it from these."""
    xp, columns = namespace(keep), width(trunc, keep.shape[-1])
    order, full = candidates.order(leading_end(trunc)), own and fills_its_width(trunc)
    ranked = Order(None).places(keep) if order.ranked is None else order.ranked
    if full or (candidates.descending and keeps_a_head(trunc, singular=True)):
        # One cut in this order, so a sort would move nothing.
        index = ranked[..., :columns]
        kept = xp.ones(index.shape, dtype=bool) if full else keep[..., :columns]
        return Columns(index, kept, leading=order.ranked is None)
    index = take(ranked, stable_order(~order.applied(keep)))[..., :columns]
    return Columns(index, xp.arange(columns) < keep.sum(axis=-1)[..., None])


def notrunc() -> Truncation:
    """Keep every value.

    >>> pf.svd_trunc(jnp.eye(3), pf.notrunc()).s.shape
    (3,)
    """
    return _All()


def truncrank(
    k: int, which: str = "largest_magnitude", multiplet_tol: float | None = None
) -> Truncation:
    """Keep `k` values, zeros too, from the end that `which` names; that end comes first.

    `which` is `"largest_magnitude"`, `"smallest_magnitude"`, or, by real part, `"largest"` or
    `"smallest"`. With `multiplet_tol`, neighbours in that order whose keys are within this
    relative distance form a multiplet, which is dropped whole if the cut would go through it.
    So do a few values that rounding cannot tell apart (`rank_tol` times the largest). That holds
    for the cut of a `trunctol` or `truncerror` too, if it is joined to this with `&`.

    >>> a = jnp.diag(jnp.array([3.0, 2.0, 2.0, 1.0]))
    >>> pf.svd_trunc(a, pf.truncrank(2, multiplet_tol=1e-6)).s.tolist()
    [3.0, 0.0]
    """
    if isinstance(k, bool):
        raise TypeError(f"truncrank: k must be an integer, got {k!r}")
    try:
        k = operator.index(k)
    except TypeError:
        raise TypeError(
            f"truncrank: k must be an integer that is known before tracing, got {k!r}"
        ) from None
    if k < 0:
        raise ValueError(f"truncrank: k must not be negative, got {k}")
    if which not in ENDS:
        raise ValueError(f"truncrank: which={which!r} is not one of {list(ENDS)}")
    if multiplet_tol is not None:
        multiplet_tol = non_negative("truncrank: multiplet_tol", multiplet_tol)
    return _Rank(k, which, multiplet_tol)


def trunctol(atol: float = 0, rtol: float = 0) -> Truncation:
    """Keep the values whose magnitude exceeds both `atol` and `rtol` times the largest.

    >>> pf.svd_trunc(jnp.diag(jnp.array([4.0, 2.0, 0.1])), pf.trunctol(rtol=0.1)).s.tolist()
    [4.0, 2.0, 0.0]
    """
    return _Threshold(non_negative("trunctol: atol", atol), non_negative("trunctol: rtol", rtol))


def truncerror(atol: float = 0, rtol: float = 0, p: float = 2) -> Truncation:
    """Discard the smallest values while their `p`-norm is at most `max(atol, rtol·‖values‖ₚ)`.

    >>> a = jnp.diag(jnp.array([9.0, 4.0, 3.0]))
    >>> int(pf.svd_trunc(a, pf.truncerror(atol=4.5)).info.rank)
    2
    """
    if p != math.inf and non_negative("truncerror: p", p) == 0:
        raise ValueError("truncerror: p must be positive, got 0")
    return _Error(
        non_negative("truncerror: atol", atol), non_negative("truncerror: rtol", rtol), float(p)
    )


def truncfilter(fn: Callable[[Array], Array]) -> Truncation:
    """Keep the values `[n]` of each matrix at which the boolean mask `fn(values)` holds.

    `fn` is compiled once for each function object, so define it once and keep it pure. For a
    threshold that changes, `trunctol` needs no new program.

    >>> pf.eigh_trunc(jnp.diag(jnp.array([-3.0, 1.0])), pf.truncfilter(lambda w: w > 0)).w.tolist()
    [1.0, 0.0]
    """
    if not callable(fn):
        raise TypeError(f"truncfilter: fn must be a function of the values, got {fn!r}")
    return _Filter(fn)


_MAKERS: dict[str, Callable[..., Truncation]] = {
    "&": operator.and_,
    "|": operator.or_,
    **{make.__name__: make for make in (notrunc, truncrank, trunctol, truncerror, truncfilter)},
}
