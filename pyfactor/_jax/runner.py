"""JAX's way to run a rule: compiled, with its derivatives attached."""

from collections.abc import Callable
from typing import Any, cast

import jax

from .._backends import Array
from .._rules.common.base import Arrays, Point, Rule
from .._rules.common.running import F, Runner
from .attach import attached, attached_values, pulled, pushed
from .backend import written_for_jax
from .closures import hoist
from .fixed_point import fixed_point
from .host import staged
from .mesh import with_automatic_axes
from .operators import recorded
from .programs import specialised


class JaxRunner(Runner):
    def compiled(self, fn: F, static: int) -> F:
        def call(*args: Any) -> Any:
            # For the number of the call site, and the tolerances of a truncation.
            with jax.transfer_guard_host_to_device("allow"):
                return specialised(fn, *args[:static])(*args[static:])

        return cast(F, call)

    def rearranged(self, fn: Callable[..., Arrays], *arrays: Array) -> Arrays:
        return with_automatic_axes(fn, *arrays)

    def linearise(self, rule: Rule, inputs: Arrays, site: Array = None) -> Point:
        outputs, aux = attached(rule, inputs, site)
        return Point(inputs, outputs, aux, site)

    def values(self, rule: Rule, inputs: Arrays, site: Array) -> Array:
        return attached_values(rule, inputs, site)

    def push(self, rule: Rule, point: Point, tangents: Arrays) -> Arrays:
        return pushed(rule, point, tangents)

    def pull(self, rule: Rule, point: Point, cotangents: Arrays) -> Arrays:
        return pulled(rule, point, cotangents)

    def parametrised(self, f: Callable[[Array], Array], a: Array, start: int) -> tuple[Any, Arrays]:
        with written_for_jax("eigh_function: f"):
            return hoist(f, a, start)

    def applied(self, apply: Callable[..., Array], params: Any, x: Array) -> tuple[Any, Arrays]:
        with written_for_jax("the function of an Operator"):
            return recorded(lambda x: apply(x, params), x)

    def fixed_point(self, stepping: Any, start: Arrays, params: Any) -> tuple[Any, Any]:
        return fixed_point(stepping, start, params)

    def on_host(self, request: Any, inputs: list[Array]) -> list[Array]:
        return staged(request, *inputs)
