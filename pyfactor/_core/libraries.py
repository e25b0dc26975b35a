"""Array libraries as plug-ins: which one an array belongs to, and what the core asks of each."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

Array: TypeAlias = Any
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def squared(x: Array) -> Array:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x


class Library:
    """What the small helpers need of an array library. A `Backend` adds kernels to this."""

    library: str  # Its name in a message.
    xp: Any  # Its NumPy-like namespace.

    def adopted(self, name: str, x: T) -> T:
        """The user's arrays in `x`, as the formulas need them. `name` is for an error message."""
        return x

    def returned(self, x: T) -> T:
        """The inverse of `adopted`."""
        return x

    # The next three are so common that a library may want to do each in a single kernel.
    def largest(self, x: Array, axis: Any) -> Array:
        """The largest magnitude, for an `x` that is not empty."""
        if x.dtype.kind == "f" and isinstance(x.size, int) and x.size > 2**16:
            # Two reads cost less than an array of magnitudes. A symbolic size is no `int`.
            return self.xp.maximum(x.max(axis=axis), -x.min(axis=axis))
        return self.xp.abs(x).max(axis=axis)

    def norm(self, x: Array, axis: Any) -> Array:
        return self.xp.sqrt(squared(x).sum(axis=axis))

    def reciprocal(self, x: Array, mask: Array) -> Array:
        # The inner mask keeps the derivative finite.
        return self.xp.where(mask, 1 / self.xp.where(mask, x, 1), 0)

    def take_along_axis(self, x: Array, index: Array, axis: int) -> Array:
        """`axis` is -1 or -2."""
        return self.xp.take_along_axis(x, index, axis=axis)

    def diagonal(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1)

    def fixed(self, make: Callable[..., Array], *args: Any) -> Array:
        """`make(xp, *args)`, a constant that nobody writes to, so that a library may keep it."""
        return make(self.xp, *args)

    def each_vector(self, fn: Callable[[Array], Array], x: Array) -> Array:
        """The user's `fn` of each row of `x [count, n]`, stacked. There is at least one."""
        return self.xp.stack([fn(row) for row in x])


class PlugIn(ABC):
    """An array library as the whole process sees it."""

    @abstractmethod
    def owns(self, x: object) -> bool:
        """Whether `x` is one of its arrays. The answer must depend on the type of `x` alone."""

    @abstractmethod
    def library(self, x: Array) -> Library:
        """What works on this array. It may depend on the array's device."""

    def array_for(self, dtype: Any) -> Array:
        """An array of that `dtype`, if the library has dtypes of its own and this is one."""
        return None

    def with_options(self, options: Any) -> AbstractContextManager[Any]:
        """Entered with each block of `options`, for a library whose caches must know of them."""
        return nullcontext()

    def finish(self) -> None:  # noqa: B027
        """Wait for work that runs in the background, and that may still warn."""


PLUG_INS: list[PlugIn] = []  # The first, which is NumPy, also takes Python's own numbers.
_owners: dict[type, PlugIn] = {}


def owner_of(x: object) -> PlugIn | None:
    """The plug-in whose array `x` is, if any."""
    owner = _owners.get(type(x)) or next((p for p in PLUG_INS if p.owns(x)), None)
    if owner:
        _owners[type(x)] = owner
    return owner


def library_of(x: Array) -> Library:
    return (_owners.get(type(x)) or owner_of(x) or PLUG_INS[0]).library(x)


def uncompiled(function: F) -> F:
    """`function`, which `torch.compile` is to call as it is, with a break in its graph.

    PyTorch's compiler would follow our Python, and even translate its NumPy. It takes seconds to
    import, so this waits until the user has done that.
    """
    hidden: list[F] = []

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not hidden and "torch._dynamo" in sys.modules:
            hidden.append(sys.modules["torch"].compiler.disable(function))
        return (hidden[0] if hidden else function)(*args, **kwargs)

    return cast(F, call)
