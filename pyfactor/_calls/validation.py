"""From what the user passes to arrays that the rules accept, or to an error that says why not."""

from typing import Any

import numpy as np

from .._backends import NUMPY, Array, backend_of
from .._core import trees
from .._core.libraries import owner_of

_FLOATS = ("float32", "float64", "complex64", "complex128")
_FLOAT_DTYPES = frozenset(map(np.dtype, _FLOATS))


def as_array(name: str, x: Any) -> Array:
    """`x` as a floating-point array of its own library. Anything else becomes a NumPy array."""
    if isinstance(x, list | tuple):
        foreign = [y for y in map(backend_of, trees.flatten(x)[0]) if y.differentiates]
        x = foreign[0].xp.asarray(x) if foreign else x
    if type(x) is not np.ndarray and backend_of(x) is NUMPY:
        x = _as_numpy(name, x)
    x = backend_of(x).adopted(name, x)
    if x.dtype in _FLOAT_DTYPES:
        return x
    if x.dtype.kind in "biu":
        with backend_of(x).arithmetic(x):
            return x.astype(float)
    if x.dtype.name not in _FLOATS:
        raise TypeError(
            f"{name}: dtype {x.dtype.name} is not supported; convert the array to one of "
            f"{', '.join(_FLOATS)}"
        )
    return x.astype(x.dtype.name)  # From the other byte order.


def _as_numpy(name: str, x: Any) -> Array:
    if type(x).__module__ == "juliacall" and hasattr(x, "__array__"):
        return np.asarray(x)
    if not isinstance(x, np.ndarray | np.generic | list | tuple | int | float | complex):
        raise TypeError(
            f"{name}: expected a JAX, NumPy or CuPy array, a PyTorch tensor or a list, got "
            f"{type(x).__name__}"
        )
    if np.ma.is_masked(x):
        raise TypeError(f"{name}: the array has masked entries; fill them first")
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name}: the nested lists do not form an array ({error})") from None


def as_matrix(name: str, a: Any, *, square: bool = False) -> Array:
    if not owner_of(a) and hasattr(a, "to_dense"):
        raise TypeError(f"{name} does not take a {type(a).__name__}; pass a.to_dense()")
    a = as_array(name, a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        wanted = "[..., n, n]" if square else "[..., m, n]"
        raise ValueError(f"{name}: expected a matrix of shape {wanted}, got shape {a.shape}")
    return a


def alongside(name: str, *arrays: Array) -> tuple[Array, ...]:
    """The arrays in one library. NumPy arrays join those of JAX, and PyTorch's on the CPU."""
    backends = [*dict.fromkeys(map(backend_of, arrays))]
    if len(backends) == 1:
        return arrays
    leader, *others = (backend for backend in backends if backend is not NUMPY)
    if others or leader.device.eager:
        leader = next(backend for backend in (leader, *others) if backend.can_raise)
        raise TypeError(
            f"{name}: a {leader.library} array goes only with {leader.library} arrays on the same "
            "device, and nothing is moved unasked; convert the others"
        )
    return tuple(map(leader.xp.asarray, arrays))


def broadcast_batches(mismatch: ValueError, *matrices: Array) -> tuple[Array, ...]:
    """The matrices with one batch shape and one dtype, or else the error `mismatch`."""
    xp, dtype = backend_of(matrices[0]).xp, np.result_type(*(x.dtype for x in matrices))
    try:
        batch = xp.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    except ValueError:
        raise mismatch from None
    return tuple(xp.broadcast_to(x.astype(dtype), batch + x.shape[-2:]) for x in matrices)
