"""What `pullback` and `pushforward` do differently for a `Product` or an operator."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from .._algorithms.chains import Applied, real_part
from .._algorithms.maps import LowRank
from .._backends import backend_of
from .._core.matrix import adjoint
from .._rules.common.base import Arrays, Point, Rule
from .._rules.common.running import warned
from .._rules.operators.oblique import ObliqueRule
from .._rules.operators.truncated import OperatorRule
from .chaining import chained
from .operators import Product, as_factors
from .plan import Plan


def spread(arguments: Sequence[Any]) -> list[Any]:
    """With the factors in the place of each `Product`."""
    return [x for a in arguments for x in (a.factors if isinstance(a, Product) else (a,))]


def regrouped(gradients: list[Any], arguments: Sequence[Any]) -> list[Any]:
    """The inverse of `spread`, with a tuple for each `Product`."""
    if not any(isinstance(a, Product) for a in arguments):
        return gradients
    rest = iter(gradients)
    return [
        tuple(islice(rest, len(a.factors))) if isinstance(a, Product) else next(rest)
        for a in arguments
    ]


def as_product(da: Any, a: Any) -> Any:
    """The tangent of a `Product` has one entry for each factor."""
    if not isinstance(a, Product):
        return da
    if not isinstance(da, tuple | list) or len(da) != len(a.factors):
        raise TypeError(f"pushforward: da must be a tuple of {len(a.factors)}, one for each factor")
    return Product(*da)


def opaque_rule(caller: str, plan: Plan[Any]) -> OperatorRule | None:
    """The plan's rule, if its matrix is known only through a user's function."""
    rule: Rule = plan.rule.split if isinstance(plan.rule, ObliqueRule) else plan.rule
    if not isinstance(rule, OperatorRule) or rule.chain.is_dense:
        return None
    if rule is not plan.rule or backend_of(plan.inputs[0]).differentiates:
        raise TypeError(
            f"{caller}: an operator in this call needs the array library's own derivatives; use "
            "jax.grad or backward(), which reach its params"
        )
    return rule


def gradient_in_factors(rule: OperatorRule, point: Point, cotangents: Arrays) -> Product:
    gradient = warned(backend_of(point.outputs[0]), rule.pull_map, point, cotangents, rule.checked)
    left, right = real_part(LowRank(*gradient), rule.chain)
    return Product(left, adjoint(right))


def pushed_along(rule: OperatorRule, point: Point, da: Any) -> Arrays:
    """The tangents of the outputs, for a `da` that is any matrix or operator."""
    tangent, (shape, dtype) = (
        chained("pushforward: da", as_factors(da) or (da,)),
        (rule.chain.shape, rule.chain.dtype),
    )
    if tangent.chain.shape != shape or not np.can_cast(tangent.chain.dtype, dtype, "same_kind"):
        raise ValueError(f"pushforward: da must be a {dtype} matrix or operator of shape {shape}")
    moved, parts = tangent.as_map(), tangent.chain.factors
    if rule.single.hermitian and any(isinstance(x, Applied) and not x.adjoint for x in parts):
        moved = replace(moved, adjoint_times=moved.times)  # It is taken to be Hermitian too.
    return warned(backend_of(point.outputs[0]), rule.push_map, point, (moved,), rule.checked)
