"""Derivatives of the library's functions with no tracing, for arrays of any backend."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from .._backends import Array, backend_of
from .._matrix import is_complex
from .._rules.base import Arrays
from .diagonal import Diagonal
from .layouts import TruncatedLayout, linearise, pull, push
from .plan import PLANNERS, Plan
from .validation import alongside, as_array

_TWO_ARRAYS = ("solve_triangular", "gen_eig_full", "gen_eig_vals")

# The pullback and pushforward of the functions that take a pytree of matrices.
TREE_FORMS: dict[Callable[..., Any], tuple[Callable[..., Any], Callable[..., Any]]] = {}


def _plan(caller: str, f: Any, a: Any, args: Any, kwargs: Any) -> tuple[Plan[Any], Arrays]:
    """The plan of `f`, and the arrays that it is differentiated in."""
    if not callable(f) or not any(f is known for known in PLANNERS):
        raise TypeError(f"{caller}: f must be one of pyfactor's own factorizations, got {f!r}")
    arrays = _as_operands(caller, f, a)
    return PLANNERS[f](*arrays, *args, **kwargs), tuple(_stored(caller, x) for x in arrays)


def _stored(caller: str, x: Any) -> Array:
    return as_array(caller, x.values if isinstance(x, Diagonal) else x)


def _unwrapped(caller: str, what: str, x: Any, like: Any) -> tuple[Any, Any]:
    """The arrays inside `x` and `like`. If one is a `Diagonal`, both must be."""
    if not isinstance(like, Diagonal):
        return x, like
    if x is not None and not isinstance(x, Diagonal):
        raise TypeError(f"{caller}: {what} must be a Diagonal, got {type(x).__name__}")
    return None if x is None else x.values, like.values


def _as_operands(caller: str, f: Any, a: Any) -> Arrays:
    if f.__name__ not in _TWO_ARRAYS:
        return (a,)
    if not isinstance(a, tuple | list) or len(a) != 2:
        raise TypeError(f"{caller}: {f.__name__} takes two arrays, so pass them as a pair")
    return tuple(a)


def _like(caller: str, what: str, x: Any, like: Array) -> Array | None:
    """A tangent or cotangent in the library and dtype of `like`."""
    x, like = _unwrapped(caller, what, x, like)
    if x is None:
        return None
    if isinstance(x, numbers.Number):
        x = backend_of(like).xp.asarray(x)
    x = alongside(caller, as_array(f"{caller}: {what}", x), like)[0]
    if x.shape != like.shape:
        raise ValueError(f"{caller}: {what} must have shape {like.shape}, got shape {x.shape}")
    if backend_of(x) is not backend_of(like):
        raise TypeError(f"{caller}: {what} must be an array of the same library as the input")
    return (x if is_complex(like) else x.real).astype(like.dtype)


def _padded(x: Array | None, like: Array) -> Array | None:
    """The cotangent of a trimmed array, at the shape of the padded one."""
    if x is None or isinstance(like, Diagonal) or x.shape == like.shape:
        return x
    return backend_of(x).xp.pad(x, [(0, n - m) for m, n in zip(x.shape, like.shape, strict=True)])


def _fields(out: Any, padded: Any, cotangents: Any) -> list[Any]:
    """One validated cotangent for each field of the result."""
    if not isinstance(out, tuple):
        return [_like("pullback", "the cotangent", cotangents, out)]
    names = out._fields  # type: ignore[attr-defined]
    if not isinstance(cotangents, tuple | list) or len(cotangents) != len(out):
        raise ValueError(
            f"pullback: expected one cotangent, or None, for each of {', '.join(names)}, "
            f"got {cotangents!r}"
        )

    def checked(name: str, bar: Any, owner: Any, whole: Any) -> Array | None:
        bar = _like("pullback", f"the cotangent of {name}", bar, getattr(owner, name))
        return _padded(bar, getattr(whole, name))

    fields: list[Any] = []
    for name, bar in zip(names, cotangents, strict=True):
        if name != "info" or bar is None:
            fields.append(None if bar is None else checked(name, bar, out, padded))
        elif isinstance(bar, Mapping) and set(bar) <= {"error", "values"}:
            infos = out[-1], padded[-1]
            fields.append({key: checked(key, value, *infos) for key, value in bar.items()})
        else:
            raise TypeError(
                "pullback: the cotangent of info must be None or a dict with the keys 'error' or "
                f"'values', got {bar!r}"
            )
    return fields


def _reduced(bar: Array | None, like: Array) -> Array:
    """A gradient at the shape and dtype of the user's array, which may have been broadcast."""
    if bar is None:
        return backend_of(like).xp.zeros_like(like)
    extra = bar.ndim - like.ndim
    axes = [i for i in range(bar.ndim) if i < extra or like.shape[i - extra] != bar.shape[i]]
    bar = bar.sum(axis=tuple(axes)).reshape(like.shape) if axes else bar
    return (bar if is_complex(like) else bar.real).astype(like.dtype)


def pullback(
    f: Callable[..., Any], a: Any, *args: Any, **kwargs: Any
) -> tuple[Any, Callable[[Any], Any]]:
    """`out, back`, where `out = f(a, *args, **kwargs)` and `f` is one of the library's functions.

    `back(cotangents)` returns `ā`, shaped as `a`, with `dL = Re⟨ā, da⟩`: for complex input the
    conjugate of what `jax.grad` gives. The cotangents mirror `out`, with `None` for what is unused;
    that of `info` is a dict such as `{"error": ē}`. Gauge and checks are those of `f`. Where `f`
    takes two arrays, `a` and `ā` are pairs.

    >>> (u, s, vh), back = pf.pullback(pf.svd_compact, np.diag([2.0, -1.0]))
    >>> np.diag(back((None, np.ones(2), None))).tolist()
    [1.0, -1.0]
    """
    if any(f is known for known in TREE_FORMS):
        return TREE_FORMS[f][0](f, a, *args, **kwargs)
    plan, arrays = _plan("pullback", f, a, args, kwargs)
    backend, layout = backend_of(plan.inputs[0]), plan.layout
    with backend.arithmetic(plan.inputs[0]):
        # Copies, so that `back` stays right if the caller writes to the input or the result.
        point = linearise(backend, plan.rule, plan.inputs)
        padded = layout.pack(backend, point)
        if not backend.traced:
            kept = plan.rule.needed_inputs(point.inputs), point.outputs
            inputs, outputs = (tuple(x if x is None else x.copy() for x in xs) for xs in kept)
            point = point._replace(inputs=inputs, outputs=outputs)
    out = layout.finish(padded)

    def back(cotangents: Any) -> Any:
        with backend.arithmetic(plan.inputs[0]):
            bars = layout.unpack(backend, point, _fields(out, padded, cotangents))
            pulled = pull(backend, plan.rule, point, bars)
            gradients = tuple(_reduced(bar, x) for bar, x in zip(pulled, arrays, strict=False))
        if isinstance(a, Diagonal):
            return Diagonal(gradients[0])
        return gradients if len(arrays) > 1 else gradients[0]

    return out, back


def pushforward(
    f: Callable[..., Any], a: Any, da: Any, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """`out, dout`: `f(a, *args, **kwargs)` and its derivative along `da`, which is shaped as `a`.

    `f` is one of the library's functions, whose gauge and checks apply. `dout` mirrors `out`; its
    `info` holds the tangents of `error` and `values`. Where `f` takes two arrays, `a` and `da` are
    pairs, and one tangent may be `None`.

    >>> s, ds = pf.pushforward(pf.svd_vals, np.diag([2.0, -1.0]), np.eye(2))
    >>> ds.tolist()
    [1.0, -1.0]
    """
    if any(f is known for known in TREE_FORMS):
        return TREE_FORMS[f][1](f, a, da, *args, **kwargs)
    plan, arrays = _plan("pushforward", f, a, args, kwargs)
    backend, layout, xp = backend_of(plan.inputs[0]), plan.layout, backend_of(plan.inputs[0]).xp
    da = _unwrapped("pushforward", "da", da, a)[0]
    tangents: list[Array | None] = [None] * len(plan.inputs)
    with backend.arithmetic(plan.inputs[0]):
        for i, (x, dx) in enumerate(zip(arrays, _as_operands("pushforward", f, da), strict=True)):
            if dx is not None and is_complex(as_array("pushforward: da", dx)) and not is_complex(x):
                raise TypeError(
                    f"pushforward: da is complex but a is {x.dtype}; make a complex too"
                )
            dx = xp.zeros_like(x) if dx is None else _like("pushforward", "da", dx, x)
            tangents[i] = xp.broadcast_to(dx, plan.inputs[i].shape).astype(plan.inputs[i].dtype)
        point = linearise(backend, plan.rule, plan.inputs)
        out = layout.pack(backend, point)
        dout = layout.pack_tangents(
            backend, point, push(backend, plan.rule, point, tuple(tangents))
        )
    if isinstance(layout, TruncatedLayout) and layout.trim:
        dout = layout.trimmed(dout, layout.kept_width(out))
    return layout.finish(out), dout
