"""Derivatives of the library's functions with no tracing, for arrays of any backend."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from .._backends import backend_of
from .._core.libraries import uncompiled
from .._rules.common.base import Arrays
from .._rules.common.running import linearise, pull, push
from .cotangents import as_tangent, reduced, unwrapped
from .diagonal import Diagonal
from .operator_derivatives import (
    as_product,
    gradient_in_factors,
    opaque_rule,
    pushed_along,
    regrouped,
    spread,
)
from .plan import OF_TWO_ARRAYS, PLANNERS, Plan
from .validation import alongside, as_array


def _arguments(caller: str, f: Any, a: Any) -> Sequence[Any]:
    if f not in OF_TWO_ARRAYS or not (OF_TWO_ARRAYS[f] or isinstance(a, tuple)):
        return (a,)
    if not isinstance(a, tuple | list) or len(a) != 2:
        raise TypeError(f"{caller}: {f.__name__} takes two arrays, so pass them as a pair")
    return a


def _plan(caller: str, f: Any, a: Any, args: Any, kwargs: Any) -> tuple[Plan[Any], Arrays]:
    """The plan of `f`, and the arrays that it is differentiated in."""
    if not any(f is known for known in PLANNERS):
        raise TypeError(f"{caller}: f must be one of pyfactor's own factorizations, got {f!r}")
    # A number that is differentiated is an array, even if it happens to be whole.
    arrays = [np.asarray(x) if isinstance(x, Number) else x for x in _arguments(caller, f, a)]
    plan = PLANNERS[f](*arrays, *args, **kwargs)
    if opaque_rule(caller, plan):
        return plan, ()
    stored = [x.values if isinstance(x, Diagonal) else x for x in _arguments(caller, f, a)]
    leaves = spread(plan.layout.leaves(caller, stored))
    return plan, alongside(caller, *(as_array(caller, x) for x in leaves))


@uncompiled
def pullback(
    f: Callable[..., Any], a: Any, *args: Any, **kwargs: Any
) -> tuple[Any, Callable[[Any], Any]]:
    """`out, back`, where `out = f(a, *args, **kwargs)` and `f` is one of the library's functions.

    `back(cotangents)` returns `ā`, shaped as `a`, with `dL = Re⟨ā, da⟩`: for complex input the
    conjugate of what `jax.grad` gives. The cotangents mirror `out`, with `None` for what is unused;
    that of `info` is a dict such as `{"error": ē}`. Gauge and checks are those of `f`. Where `f`
    takes two arrays, `a` and `ā` are pairs. A `Product` of arrays gets a tuple, with a gradient for
    each factor. For an operator on NumPy or CuPy, `ā` is a `Product` of two thin matrices.

    >>> (u, s, vh), back = pf.pullback(pf.svd_compact, np.diag([2.0, -1.0]))
    >>> np.diag(back((None, np.ones(2), None))).tolist()
    [1.0, -1.0]
    """
    plan, leaves = _plan("pullback", f, a, args, kwargs)
    backend, rule, layout = backend_of(plan.inputs[0]), plan.rule, plan.layout
    with backend.arithmetic(plan.inputs[0]):
        point = linearise(rule, plan.inputs, plan.site())
        padded = layout.pack(rule, point)
        turn, turn_back = plan.turning(padded)
        padded = turn(padded)
        if backend.mutable:
            # Copies, so that `back` stays right if the caller writes to the input or the result.
            kept = rule.needed_inputs(point.inputs), point.outputs
            inputs, outputs = (tuple(x if x is None else x.copy() for x in xs) for xs in kept)
            point = point._replace(inputs=inputs, outputs=outputs)
    out = layout.trimmed(padded, like=padded)

    @uncompiled
    def back(cotangents: Any) -> Any:
        with backend.arithmetic(plan.inputs[0]):
            bars = layout.unpack(rule, point, turn_back(layout.validated(out, padded, cotangents)))
            if opaque := opaque_rule("pullback", plan):
                return gradient_in_factors(opaque, point, bars)
            pulled = layout.from_inputs(pull(rule, point, bars), plan.inputs)
            gradients = regrouped([*map(reduced, pulled, leaves)], _arguments("pullback", f, a))
            if isinstance(_arguments("pullback", f, a)[0], Diagonal):
                gradients[0] = Diagonal(gradients[0])
            return backend.returned(layout.from_leaves(gradients))

    return backend.returned(out), back


@uncompiled
def pushforward(
    f: Callable[..., Any], a: Any, da: Any, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """`out, dout`: `f(a, *args, **kwargs)` and its derivative along `da`, which is shaped as `a`.

    `f` is one of the library's functions, whose gauge and checks apply. `dout` mirrors `out`; its
    `info` holds the tangents of `error` and `values`. Where `f` takes two arrays, `a` and `da` are
    pairs, and one tangent may be `None`. A `Product` of arrays takes a tuple of tangents.
    For an operator on NumPy or CuPy, `da` is any matrix or operator.

    >>> s, ds = pf.pushforward(pf.svd_vals, np.diag([2.0, -1.0]), np.eye(2))
    >>> ds.tolist()
    [1.0, -1.0]
    """
    plan, leaves = _plan("pushforward", f, a, args, kwargs)
    rule, layout, backend = plan.rule, plan.layout, backend_of(plan.inputs[0])
    with backend.arithmetic(plan.inputs[0]):
        if opaque := opaque_rule("pushforward", plan):
            moving = partial(pushed_along, opaque, da=da)
        else:
            arrays = _arguments("pushforward", f, a)
            moves = _arguments("pushforward", f, da) if len(arrays) > 1 else (da,)
            moves = [*map(partial(unwrapped, "pushforward", "da"), moves, arrays)]
            given = spread(layout.leaves("pushforward: da", [as_product(*pair) for pair in moves]))
            tangents = layout.to_inputs(list(map(as_tangent, given, leaves)), plan.inputs)
            moving = partial(push, rule, tangents=tangents)
        point = linearise(rule, plan.inputs, plan.site())
        out, dout = layout.pack(rule, point), layout.pack_tangents(rule, point, moving(point))
        out, dout = map(plan.turning(out)[0], (out, dout))
    return backend.returned((layout.trimmed(out, like=out), layout.trimmed(dout, like=out)))
