"""A product of factors `F₁ F₂ … Fₗ`, each an array or a user's function, and its derivatives.

A `Chain` is the part that is known before tracing. Its arrays travel apart, as inputs of a rule,
and all of them have the batch axes of the block `x` in front.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from .._backends import Array, backend_of
from .._core.matrix import adjoint, is_complex, per_matrix, project_out, total
from .maps import LinearMap, LowRank, adjoint_times, formed

Arrays = Sequence[Array]  # As tangents, any of them may be `None`.
Function = Callable[[Array, Arrays], Array]


class Factor(ABC):
    shape: tuple[int, int]
    count: int  # Of its arrays.

    @abstractmethod
    def times(self, arrays: Arrays, x: Array, flip: bool = False) -> Array:
        """`F x`, or with `flip`, `Fᴴ x`."""

    @abstractmethod
    def moved(self, arrays: Arrays, tangents: Arrays, x: Array, flip: bool) -> Array:
        """`dF x`, or `dFᴴ x`. At least one of the `tangents` is there."""

    @abstractmethod
    def pulled(self, arrays: Arrays, gradient: LowRank) -> Arrays:
        """The gradients of the arrays, from that of `F`."""


@dataclass(frozen=True)
class Dense(Factor):
    shape: tuple[int, int]
    count = 1

    def times(self, arrays: Arrays, x: Array, flip: bool = False) -> Array:
        (a,) = arrays
        return _in_parts(lambda x: adjoint_times(a, x) if flip else a @ x, a, x)

    def moved(self, arrays: Arrays, tangents: Arrays, x: Array, flip: bool) -> Array:
        return self.times(tangents, x, flip)

    def pulled(self, arrays: Arrays, gradient: LowRank) -> Arrays:
        return (formed(real_part(gradient, *arrays)),)


def _in_parts(apply: Callable[[Array], Array], like: Any, x: Array) -> Array:
    """A real matrix takes the real and imaginary parts of a complex block side by side."""
    if is_complex(like) or not is_complex(x):
        return apply(x)
    both = apply(backend_of(x).xp.concatenate([x.real, x.imag], axis=-1))
    return both[..., : x.shape[-1]] + 1j * both[..., x.shape[-1] :]


def real_part(gradient: LowRank, like: Any) -> LowRank:
    """The gradient of a matrix with the dtype of `like`."""
    left, right = gradient
    if is_complex(like) or not is_complex(left):
        return gradient
    return LowRank(left.real, right.real).plus(LowRank(left.imag, right.imag))


@dataclass(frozen=True)
class Applied(Factor):
    """A user's function. The array library differentiates it, and derives a missing `adjoint`."""

    shape: tuple[int, int]
    count: int
    dtype: Any
    apply: Function
    adjoint: Function | None

    def _plain(self, arrays: Arrays, flip: bool, x: Array) -> Array:
        if function := self.adjoint if flip else self.apply:
            return function(x, arrays)
        backend = backend_of(x)
        if not backend.differentiates:
            raise TypeError(
                f"this needs the adjoint of the operator, which {backend.library} cannot derive; "
                "give the Operator an adjoint, or the LinearOperator an rmatvec"
            )
        zeros = backend.xp.zeros((*x.shape[:-2], self.shape[1], x.shape[-1]), x.dtype)
        return backend.vjp(lambda z: self.apply(z, arrays), zeros, x)

    def times(self, arrays: Arrays, x: Array, flip: bool = False) -> Array:
        return _in_parts(partial(self._plain, arrays, flip), self, x)

    def _of_some(self, arrays: Arrays, places: list[int], x: Array, flip: bool) -> Any:
        """The product as a function of the arrays in these `places`."""

        def product(some: list[Array]) -> Array:
            chosen = dict(zip(places, some, strict=True))
            return self.times([chosen.get(i, own) for i, own in enumerate(arrays)], x, flip)

        return product, [arrays[i] for i in places]

    def moved(self, arrays: Arrays, tangents: Arrays, x: Array, flip: bool) -> Array:
        places = [i for i, dx in enumerate(tangents) if dx is not None]
        product, some = self._of_some(arrays, places, x, flip)
        return backend_of(x).jvp(product, some, [tangents[i] for i in places])

    def pulled(self, arrays: Arrays, gradient: LowRank) -> Arrays:
        """The loss moves by `Re tr(leftᴴ dF right)`, so `left` is a cotangent of `F right`."""
        left, right = real_part(gradient, self)
        places = [i for i, x in enumerate(arrays) if x.dtype.kind in "fc"]
        product, some = self._of_some(arrays, places, right, flip=False)
        bars = backend_of(left).vjp(product, some, left) if places else []
        return [*map(dict(zip(places, bars, strict=True)).get, range(len(arrays)))]


@dataclass(frozen=True)
class Chain:
    factors: tuple[Factor, ...]
    dtype: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    @property
    def count(self) -> int:
        return sum(factor.count for factor in self.factors)

    @property
    def is_dense(self) -> bool:
        return all(isinstance(factor, Dense) for factor in self.factors)

    def _each(self, arrays: Arrays) -> list[Arrays]:
        stops = accumulate(factor.count for factor in self.factors)
        return [arrays[stop - f.count : stop] for f, stop in zip(self.factors, stops, strict=True)]

    def steps(self, flip: bool, *arrays: Arrays) -> list[Any]:
        """Each factor with its own part of the `arrays`, in the order in which they act."""
        return [*zip(self.factors, *map(self._each, arrays), strict=True)][:: 1 if flip else -1]

    def images(self, arrays: Arrays, x: Array, flip: bool = False) -> Iterator[Array]:
        """`x`, and what each factor in turn makes of it."""
        yield x
        for factor, own in self.steps(flip, arrays):
            yield (x := factor.times(own, x, flip))

    def times(self, arrays: Arrays, x: Array, flip: bool = False) -> Array:
        for factor, own in self.steps(flip, arrays):
            x = factor.times(own, x, flip)
        return x

    def moved(self, arrays: Arrays, tangents: Arrays, x: Array, flip: bool = False) -> Array:
        """`dA x` or `dAᴴ x`, by the product rule."""
        dx, steps = None, self.steps(flip, arrays, tangents)
        for (factor, own, moves), image in zip(steps, self.images(arrays, x, flip), strict=False):
            dx = None if dx is None else factor.times(own, dx, flip)
            if any(tangent is not None for tangent in moves):
                dx = total(dx, factor.moved(own, moves, image, flip))
        return 0 * self.times(arrays, x, flip) if dx is None else dx

    def pulled(self, arrays: Arrays, gradient: LowRank) -> list[Array]:
        """With `A = L F R` and `Ā = l rᴴ`, the gradient of `F` is `(Lᴴ l) (R r)ᴴ`."""
        steps = self.steps(True, arrays)
        rights = [x for _, x in zip(steps, self.images(arrays, gradient.right), strict=False)]
        sides = zip(steps, self.images(arrays, gradient.left, True), rights[::-1], strict=False)
        return [bar for (f, own), *pair in sides for bar in f.pulled(own, LowRank(*pair))]

    def halves(self, arrays: Arrays) -> LowRank:
        """A chain of two or more arrays, multiplied out on each side of its narrowest bond."""
        bonds = [factor.shape[1] for factor in self.factors[:-1]]
        cut = 1 + bonds.index(min(bonds))
        before, after = (
            replace(self, factors=x) for x in (self.factors[: cut - 1], self.factors[cut + 1 :])
        )
        left, right = arrays[cut - 1].astype(self.dtype), adjoint(arrays[cut]).astype(self.dtype)
        return LowRank(
            before.times(arrays[: cut - 1], left), after.times(arrays[cut + 1 :], right, True)
        )

    def bound(self, arrays: Arrays, gain: Array) -> "BoundChain":
        """The product, times one `gain` for each matrix."""

        def bind(arrays: Arrays, frozen: LinearMap | None) -> BoundChain:
            def times(flip: bool, x: Array) -> Array:
                return self.times(arrays, x, flip) * per_matrix(gain)

            products = partial(times, False), partial(times, True)
            return BoundChain(
                (*gain.shape, *self.shape), self.dtype, gain, *products, frozen, self, arrays
            )

        return bind(arrays, bind(backend_of(gain).constant(tuple(arrays)), None))

    def tangent(self, arrays: Arrays, tangents: Arrays, like: Array) -> LinearMap:
        """`dA`. `like` has one entry for each matrix."""
        forth, back = (partial(self.moved, arrays, tangents, flip=flip) for flip in (False, True))
        return LinearMap((*like.shape, *self.shape), self.dtype, like, forth, back)


@dataclass(frozen=True)
class BoundChain(LinearMap):
    """A map that shows its factors. Its `like` is the gain."""

    chain: Chain = Chain((), None)
    arrays: Arrays = ()

    def outside(self, left: Array, right: Array) -> LowRank:
        """`A⊥ = (1 − left leftᴴ) A (1 − right rightᴴ)`, for a product of arrays."""
        halves = self.chain.halves(self.arrays)
        return LowRank(*map(project_out, (left, right), halves)).times(self.like)


def is_product(a: Array) -> bool:
    """Whether `a` has several factors, which may determine values far below its own rounding."""
    return isinstance(a, BoundChain) and len(a.chain.factors) > 1
