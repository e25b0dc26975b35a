"""From the user's factors to a `Chain`, its arrays, and what a probe finds of them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._algorithms.chains import Applied, Chain, Dense, Factor
from .._algorithms.maps import LinearMap
from .._algorithms.probe import Probe
from .._backends import NUMPY, Array, Backend, backend_of
from .._core import trees
from .._core.libraries import PLUG_INS, owner_of
from .._rules.common.base import Arrays
from .._rules.common.running import runner_of
from .operators import Operator
from .pinning import pinned
from .validation import alongside, as_array, as_matrix


class Chained(NamedTuple):
    chain: Chain
    arrays: Arrays
    like: Array  # Zeros with the chain's dtype and batch axes.

    def as_map(self) -> LinearMap:
        """With no derivative."""
        backend = backend_of(self.like)
        return self.chain.bound(backend.constant(self.arrays), self.like.real + 1)


def _called(what: str, function: Callable[..., Array], rows: int, x: Array, params: Any) -> Array:
    """The user's `function`, whose result must be a block of `rows` with the dtype of `x`."""
    backend, shape = backend_of(x), tuple(x.shape)
    try:
        y = function(x, *params)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{what} failed on a {backend.library} block of shape {shape} ({error}). Check the "
            "operator's shape and dtype. For blocks of another library, give it `like`"
        ) from error
    if not owner_of(y) or tuple(y.shape) != (rows, shape[1]):
        raise ValueError(
            f"{what} must take a block of shape {shape} to one of shape {(rows, shape[1])}, as the "
            f"operator's shape says, but gave {getattr(y, 'shape', type(y).__name__)}"
        )
    x, y = (backend_of(z).adopted(what, z) for z in (x, y))
    if backend_of(y) is not backend and not (backend_of(y) is NUMPY and not backend.can_raise):
        raise TypeError(
            f"{what} took a {backend.library} block to a {backend_of(y).library} one; check `like`"
        )
    if y.dtype.kind != x.dtype.kind or y.dtype.itemsize < x.dtype.itemsize:
        raise TypeError(f"{what} gave {y.dtype}, but the operator's dtype is {x.dtype}")
    return backend.xp.asarray(y).astype(x.dtype, copy=False)


def _dtype(name: str, a: Operator) -> tuple[Array, np.dtype[Any]]:
    """An array of the library whose own dtype the operator has, if any, and NumPy's for it."""
    own = next((x for plug_in in PLUG_INS if (x := plug_in.array_for(a.dtype)) is not None), None)
    try:
        return own, as_array(name, np.zeros((), a.dtype) if own is None else own).dtype
    except TypeError as error:
        raise TypeError(f"{name}: the operator's dtype is {a.dtype!r} ({error})") from None


def _library(name: str, factors: Sequence[Any]) -> Backend:
    """Where the blocks live. Each later clue counts only if the earlier ones all say NumPy."""
    operators = [a for a in factors if isinstance(a, Operator)]
    stated = [a.like for a in operators if a.like is not None]
    arrays = [a for a in factors if not isinstance(a, Operator)]
    params = [x for a in operators for x in trees.flatten(a.params)[0] if owner_of(x)]
    for x in (*stated, *arrays, *params, *(_dtype(name, a)[0] for a in operators)):
        if backend_of(x) is not NUMPY:
            return backend_of(x)
    for a in (a for a in operators if a.like is None):
        try:
            image = a.apply(np.zeros((a.shape[1], 1), _dtype(name, a)[1]), *a.params)
        except Exception:  # The probe calls it again, and explains.
            continue
        if backend_of(image) is not NUMPY:
            return backend_of(image)
    return NUMPY


def _applied(name: str, a: Operator, backend: Backend) -> tuple[Applied, Arrays]:
    dtype = backend.xp.result_type(_dtype(name, a)[1])  # JAX may have no float64.
    functions: list[Any] = []
    arrays: list[Array] = []
    for what, f, (rows, columns) in (
        ("apply", a.apply, a.shape),
        ("adjoint", a.adjoint, a.shape[::-1]),
    ):
        if f is not None:
            x = backend.xp.zeros((columns, 0), dtype)
            g, own = runner_of(x).applied(partial(_called, f"{name}: {what}", f, rows), a.params, x)
            # JAX has recorded the function, so only the others call it again.
            check = pinned(f"{name}: the operator", f) if backend.can_raise else None
            places = slice(len(arrays), len(arrays) + len(own))
            functions.append(partial(_on_some, g, places, check))
            arrays += own
    apply, adjoint, *_ = *functions, None
    return Applied(a.shape, len(arrays), dtype, apply, adjoint), tuple(arrays)


def _on_some(g: Callable[..., Array], places: slice, check: Any, x: Array, arrays: Arrays) -> Array:
    if check:
        check()
    return g(x, arrays[places])


def _factor(name: str, a: Any, backend: Backend, batch: Any, dtype: Any) -> tuple[Factor, Arrays]:
    """One factor of a product that has this `batch` shape and `dtype`."""
    xp, precision = backend.xp, np.finfo(dtype).dtype
    if not isinstance(a, Operator):
        a = a.astype(np.result_type(a.dtype, precision), copy=False)
        return Dense(a.shape[-2:]), (xp.broadcast_to(a, batch + a.shape[-2:]),)
    factor, arrays = _applied(name, a, backend)
    if np.finfo(factor.dtype).dtype != precision:
        raise TypeError(f"{name}: an operator has less precision than the product's {dtype}")
    return factor, tuple(xp.broadcast_to(x, batch + x.shape) if batch else x for x in arrays)


def chained(name: str, factors: Sequence[Any]) -> Chained:
    """For arrays and `Operator`s. Every array gets the batch axes of all of them."""
    factors = [a if isinstance(a, Operator) else as_matrix(name, a) for a in factors]
    shapes = [tuple(a.shape) for a in factors]
    if any(first[-1] != second[-2] for first, second in pairwise(shapes)) or 0 in sum(shapes, ()):
        raise ValueError(f"{name}: factors of the shapes {shapes} have no product, or are empty")
    try:
        batch = np.broadcast_shapes(*(shape[:-2] for shape in shapes))
    except ValueError:
        raise ValueError(
            f"{name}: the batch axes of the shapes {shapes} do not broadcast"
        ) from None
    backend = _library(name, factors)
    xp, anchor = backend.xp, backend.xp.zeros((), "float32")
    with backend.arithmetic(anchor):
        factors = [a if isinstance(a, Operator) else alongside(name, anchor, a)[1] for a in factors]
        dtypes = (_dtype(name, a)[1] if isinstance(a, Operator) else a.dtype for a in factors)
        dtype = xp.result_type(np.result_type(*dtypes))  # JAX may have no float64.
        parts = [_factor(name, a, backend, batch, dtype) for a in factors]
        arrays = tuple(x for _, own in parts for x in own)
        return Chained(
            Chain(tuple(part for part, _ in parts), dtype), arrays, xp.zeros(batch, dtype)
        )


def probed(name: str, given: Chained, hermitian: bool, needs_adjoint: bool) -> Arrays:
    """The size and the flaws of the product. A flaw is an error, unless its size is only traced."""
    chain, backend = given.chain, backend_of(given.like)
    stated = [own.adjoint is not None for own in chain.factors if isinstance(own, Applied)]
    probe = Probe(name, chain, hermitian, adjoint=bool(stated) and (needs_adjoint or all(stated)))
    with backend.arithmetic(given.like):
        size, flaws = backend.on_device(probe, *given.arrays, given.like)
    if not backend.can_raise and not backend.is_symbolic(flaws):
        probe.require(np.asarray(flaws))
    return size, flaws
