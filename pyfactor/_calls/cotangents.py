"""The tangents and cotangents that a user passes, checked, and the gradients that come back."""

import numbers
from collections.abc import Mapping
from typing import Any

from .._backends import Array, backend_of
from .._core.matrix import is_complex
from .diagonal import Diagonal
from .validation import alongside, as_array


def unwrapped(caller: str, what: str, x: Any, like: Any) -> tuple[Any, Any]:
    """The arrays inside `x` and `like`. If one is a `Diagonal`, both must be."""
    if not isinstance(like, Diagonal):
        return x, like
    if x is not None and not isinstance(x, Diagonal):
        raise TypeError(f"{caller}: {what} must be a Diagonal, got {type(x).__name__}")
    return None if x is None else x.values, like.values


def _like(caller: str, what: str, x: Any, like: Array) -> Array | None:
    """A tangent or cotangent in the library and dtype of `like`."""
    x, like = unwrapped(caller, what, x, like)
    if x is None:
        return None
    like = backend_of(like).adopted(caller, like)
    if isinstance(x, numbers.Number):
        x = backend_of(like).xp.asarray(x)
    x = alongside(caller, as_array(f"{caller}: {what}", x), like)[0]
    if x.shape != like.shape:
        raise ValueError(f"{caller}: {what} must have shape {like.shape}, got shape {x.shape}")
    if backend_of(x) is not backend_of(like):
        raise TypeError(f"{caller}: {what} must be an array of the same library as the input")
    return (x if is_complex(like) else x.real).astype(like.dtype)


def as_tangent(dx: Any, x: Array) -> Array:
    """The tangent of `x`. `None` stands for zero."""
    if dx is None:
        return backend_of(x).xp.zeros_like(x)
    if is_complex(as_array("pushforward: da", dx)) and not is_complex(x):
        raise TypeError(f"pushforward: da is complex but a is {x.dtype}; make a complex too")
    return _like("pushforward", "da", dx, x)


def as_cotangent(name: str, bar: Any, x: Array) -> Array | None:
    return _like("pullback", f"the cotangent of {name}", bar, x)


def check_structure(out: Any, cotangents: Any) -> None:
    """One cotangent for each field of the named tuple `out`, and for its `info` a dict."""
    if not isinstance(cotangents, tuple | list) or len(cotangents) != len(out):
        raise ValueError(
            f"pullback: expected one cotangent, or None, for each of {', '.join(out._fields)}, "
            f"got {cotangents!r}"
        )
    info = cotangents[-1] if "info" in out._fields else None
    if not (info is None or (isinstance(info, Mapping) and set(info) <= {"error", "values"})):
        raise TypeError(
            "pullback: the cotangent of info must be None or a dict with the keys 'error' or "
            f"'values', got {info!r}"
        )


def _padded(x: Array | None, like: Array) -> Array | None:
    """The cotangent of a trimmed array, at the shape of the padded one."""
    if x is None or isinstance(like, Diagonal) or x.shape == like.shape:
        return x
    return backend_of(x).xp.pad(x, [(0, n - m) for m, n in zip(x.shape, like.shape, strict=True)])


def field_cotangents(out: Any, padded: Any, cotangents: Any) -> list[Any]:
    """One validated cotangent for each field of `out`, at the shapes of `padded`."""
    if not isinstance(out, tuple):
        return [_like("pullback", "the cotangent", cotangents, out)]
    check_structure(out, cotangents)

    def checked(name: str, bar: Any, owner: Any, whole: Any) -> Any:
        if bar is None:
            return None
        own, full = getattr(owner, name), getattr(whole, name)
        if name == "info":
            return {key: checked(key, value, own, full) for key, value in bar.items()}
        return _padded(as_cotangent(name, bar, own), full)

    named = zip(padded._fields, cotangents, strict=True)
    return [checked(name, bar, out, padded) for name, bar in named]


def reduced(bar: Array | None, like: Array) -> Array:
    """A gradient at the shape and dtype of the user's array, which may have been broadcast."""
    if bar is None:
        return backend_of(like).xp.zeros_like(like)
    extra = bar.ndim - like.ndim
    axes = [i for i in range(bar.ndim) if i < extra or like.shape[i - extra] != bar.shape[i]]
    bar = bar.sum(axis=tuple(axes)).reshape(like.shape) if axes else bar
    return (bar if is_complex(like) else bar.real).astype(like.dtype)
