"""A product of factors `F₁ F₂ … Fₗ`, each an array or a user's function, and its derivatives.

A `Chain` is the part that is known before tracing. Its arrays travel apart, as inputs of a rule,
and all of them have the batch axes of the block `x` in front.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

from .._backends import Array, backend_of
from .._core.matrix import adjoint, is_complex, masked, per_matrix, total
from .maps import LinearMap, LowRank, adjoint_times, formed, project_out_twice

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
        return self.moved_from(arrays, tangents, self.images(arrays, x, flip), flip)

    def moved_from(
        self, arrays: Arrays, tangents: Arrays, images: Iterable[Array], flip: bool
    ) -> Array:
        """As `moved`, given the `images` of the block."""
        dx, steps, images = None, self.steps(flip, arrays, tangents), iter(images)
        for (factor, own, moves), image in zip(steps, images, strict=False):
            dx = None if dx is None else factor.times(own, dx, flip)
            if any(tangent is not None for tangent in moves):
                dx = total(dx, factor.moved(own, moves, image, flip))
        return 0 * next(images) if dx is None else dx

    def pulled(self, arrays: Arrays, gradient: LowRank) -> list[Array]:
        """With `A = L F R` and `Ā = l rᴴ`, the gradient of `F` is `(Lᴴ l) (R r)ᴴ`."""
        lefts, rights = (
            [*islice(self.images(arrays, x, flip), len(self.factors))]
            for x, flip in zip(gradient, (True, False), strict=True)
        )
        return self.pulled_each(arrays, [*map(LowRank, lefts, rights[::-1])])

    def pulled_each(self, arrays: Arrays, gradients: Sequence[LowRank]) -> list[Array]:
        """The gradients of the arrays, from those of the factors."""
        steps = zip(self.steps(True, arrays), gradients, strict=True)
        return [bar for (factor, own), gradient in steps for bar in factor.pulled(own, gradient)]

    def halves(self, arrays: Arrays) -> LowRank:
        """A chain of two or more arrays, multiplied out on each side of its narrowest bond."""
        bonds = [factor.shape[1] for factor in self.factors[:-1]]
        # Among equals, the middle one: a side loses what lies below eps times its own norm.
        cut = 1 + min(range(len(bonds)), key=lambda i: (bonds[i], abs(2 * i + 1 - len(bonds))))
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
                return gained(self.times(arrays, x, flip), gain)

            products = partial(times, False), partial(times, True)
            return BoundChain(
                (*gain.shape, *self.shape), self.dtype, gain, *products, frozen, self, arrays
            )

        return bind(arrays, bind(backend_of(gain).constant(tuple(arrays)), None))

    def tangent(self, arrays: Arrays, tangents: Arrays, like: Array) -> "ChainTangent":
        """`dA`. `like` has one entry for each matrix."""
        forth, back = (partial(self.moved, arrays, tangents, flip=flip) for flip in (False, True))
        shape = *like.shape, *self.shape
        return ChainTangent(shape, self.dtype, like, forth, back, tangents=tangents)


def gained(x: Array, gain: Array) -> Array:
    """A gain of 0 marks a matrix that is not finite. It must not hold up the rest of its batch."""
    x = x * per_matrix(gain)
    return x if backend_of(x).can_raise else masked(per_matrix(gain > 0), x)


@dataclass(frozen=True)
class ChainTangent(LinearMap):
    """`dA`, with the tangents of the arrays that it comes from."""

    tangents: Arrays = ()


@dataclass(frozen=True)
class BoundChain(LinearMap):
    """A map that shows its factors. Its `like` is the gain."""

    chain: Chain = Chain((), None)
    arrays: Arrays = ()

    def outside(self, left: Array, right: Array) -> LowRank:
        """`A⊥ = (1 − left leftᴴ) A (1 − right rightᴴ)`, for a product of arrays."""
        halves = map(project_out_twice, (left, right), self.chain.halves(self.arrays))
        return LowRank(*halves).times(self.like)


def is_product(a: Array) -> bool:
    """Whether `a` has several factors, which may determine values far below its own rounding."""
    return isinstance(a, BoundChain) and len(a.chain.factors) > 1
