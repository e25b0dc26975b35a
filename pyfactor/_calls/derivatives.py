"""Derivatives of the library's functions with no tracing, for arrays of any backend."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from .._algorithms.chains import real_part
from .._algorithms.maps import LinearMap, LowRank
from .._backends import backend_of
from .._core.libraries import uncompiled
from .._core.matrix import adjoint
from .._rules.common.base import Arrays
from .._rules.common.running import linearise, pull, push, warned
from .._rules.operators.truncated import OperatorRule
from .chaining import chained
from .cotangents import as_tangent, reduced, unwrapped
from .diagonal import Diagonal
from .operators import Product, as_factors
from .plan import OF_TWO_ARRAYS, PLANNERS, Plan
from .validation import alongside, as_array


def _arguments(caller: str, f: Any, a: Any) -> Sequence[Any]:
    if f not in OF_TWO_ARRAYS:
        return (a,)
    if not isinstance(a, tuple | list) or len(a) != 2:
        raise TypeError(f"{caller}: {f.__name__} takes two arrays, so pass them as a pair")
    return a


def _spread(arguments: Sequence[Any]) -> list[Any]:
    """With the factors in the place of each `Product`."""
    return [x for a in arguments for x in (a.factors if isinstance(a, Product) else (a,))]


def _regrouped(gradients: list[Any], arguments: Sequence[Any]) -> list[Any]:
    """The inverse of `_spread`, with a tuple for each `Product`."""
    if not any(isinstance(a, Product) for a in arguments):
        return gradients
    rest = iter(gradients)
    return [
        tuple(islice(rest, len(a.factors))) if isinstance(a, Product) else next(rest)
        for a in arguments
    ]


def _as_product(da: Any, a: Any) -> Any:
    """The tangent of a `Product` has one entry for each factor."""
    if not isinstance(a, Product):
        return da
    if not isinstance(da, tuple | list) or len(da) != len(a.factors):
        raise TypeError(f"pushforward: da must be a tuple of {len(a.factors)}, one for each factor")
    return Product(*da)


def _is_opaque(plan: Plan[Any]) -> bool:
    """Whether the matrix is known only through the user's function, with no arrays to move."""
    rule = getattr(plan.rule, "split", plan.rule)
    return isinstance(rule, OperatorRule) and not rule.chain.is_dense


def _tangent_map(da: Any, rule: OperatorRule) -> LinearMap:
    tangent = chained("pushforward: da", as_factors(da) or (da,))
    if tangent.chain.shape != rule.chain.shape or not np.can_cast(
        tangent.chain.dtype, rule.chain.dtype, "same_kind"
    ):
        raise ValueError(
            f"pushforward: da must be a {rule.chain.dtype} operator of shape {rule.chain.shape}"
        )
    moved = tangent.as_map()
    if rule.single.hermitian and any(
        getattr(x, "adjoint", True) is None for x in tangent.chain.factors
    ):
        return replace(moved, adjoint_times=moved.times)
    return moved


def _plan(caller: str, f: Any, a: Any, args: Any, kwargs: Any) -> tuple[Plan[Any], Arrays]:
    """The plan of `f`, and the arrays that it is differentiated in."""
    if not any(f is known for known in PLANNERS):
        raise TypeError(f"{caller}: f must be one of pyfactor's own factorizations, got {f!r}")
    plan = PLANNERS[f](*_arguments(caller, f, a), *args, **kwargs)
    if _is_opaque(plan):
        if f in OF_TWO_ARRAYS or backend_of(plan.inputs[0]).differentiates:
            raise TypeError(
                f"{caller}: an operator in this call needs the array library's own derivatives; "
                "use jax.grad or backward(), which reach its params"
            )
        return plan, ()
    stored = a.values if isinstance(a, Diagonal) else a
    leaves = _spread(plan.layout.leaves(caller, _arguments(caller, f, stored)))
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
        if backend.mutable:
            # Copies, so that `back` stays right if the caller writes to the input or the result.
            kept = rule.needed_inputs(point.inputs), point.outputs
            inputs, outputs = (tuple(x if x is None else x.copy() for x in xs) for xs in kept)
            point = point._replace(inputs=inputs, outputs=outputs)
    out = layout.trimmed(padded, like=padded)

    @uncompiled
    def back(cotangents: Any) -> Any:
        with backend.arithmetic(plan.inputs[0]):
            bars = layout.unpack(rule, point, layout.validated(out, padded, cotangents))
            if isinstance(rule, OperatorRule) and _is_opaque(plan):
                left, right = real_part(
                    LowRank(*warned(backend, rule.pull_map, point, bars, rule.checked)), rule.chain
                )
                return Product(left, adjoint(right))
            pulled = layout.from_inputs(pull(rule, point, bars), plan.inputs)
            gradients = _regrouped([*map(reduced, pulled, leaves)], _arguments("pullback", f, a))
            gradient = layout.from_leaves(gradients)
        return Diagonal(gradient) if isinstance(a, Diagonal) else backend.returned(gradient)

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
    rule, layout, da = plan.rule, plan.layout, unwrapped("pushforward", "da", da, a)[0]
    backend = backend_of(plan.inputs[0])
    with backend.arithmetic(plan.inputs[0]):
        if isinstance(rule, OperatorRule) and _is_opaque(plan):
            moving = partial(
                warned, backend, rule.push_map, arrays=(_tangent_map(da, rule),), order=rule.checked
            )
        else:
            pair = (_arguments("pushforward", f, x) for x in (da, a))
            given = _spread(layout.leaves("pushforward: da", [*map(_as_product, *pair)]))
            tangents = layout.to_inputs(list(map(as_tangent, given, leaves)), plan.inputs)
            moving = partial(push, rule, tangents=tangents)
        point = linearise(rule, plan.inputs, plan.site())
        out, dout = layout.pack(rule, point), layout.pack_tangents(rule, point, moving(point))
    return backend.returned((layout.trimmed(out, like=out), layout.trimmed(dout, like=out)))
