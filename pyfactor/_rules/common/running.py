"""How an array library runs a rule and its derivatives, and raises the warnings that are due."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._backends import Array, Backend, backend_of
from ..._backends.numpy import each_matrix
from ..._core.libraries import F as F
from .base import Arrays, Derivative, Point, Rule


class Runner:
    """This one runs everything at once, as NumPy and CuPy do.

    A library that compiles, or that differentiates by itself, has a subclass in `RUNNERS`.
    """

    def compiled(self, fn: F, static: int) -> F:
        """`fn`, whose first `static` arguments are hashable, and whose others hold arrays."""
        return fn

    def rearranged(self, fn: Callable[..., Arrays], *arrays: Array) -> Arrays:
        """`fn(*arrays)`, which may move entries along any axis, however that is sharded."""
        return fn(*arrays)

    def linearise(self, rule: Rule, inputs: Arrays, site: Array = None) -> Point:
        """Run a rule, which warns at `site`, and tell the library of its derivatives."""
        backend = backend_of(inputs[0])
        outputs, aux = rule.forward(backend, *inputs)
        backend.warn(rule.forward_findings(aux), site)
        return Point(inputs, outputs, aux, site)

    def values(self, rule: Rule, inputs: Arrays, site: Array) -> Array:
        """As `linearise`, for the `values_output` alone."""
        backend = backend_of(inputs[0])
        values, findings = rule.forward_values(backend, *inputs)
        backend.warn(findings, site)
        return values

    def push(self, rule: Rule, point: Point, tangents: Arrays) -> Arrays:
        backend = backend_of(point.outputs[-1])
        return warned(backend, rule.pushforward, point, tangents, order=int(rule.checked))

    def pull(self, rule: Rule, point: Point, cotangents: Arrays) -> Arrays:
        """At least one of the `cotangents` is there."""
        backend = backend_of(point.outputs[-1])
        return warned(backend, rule.pullback, point, cotangents, order=int(rule.checked))

    def parametrised(self, f: Callable[[Array], Array], a: Array, start: int) -> tuple[Any, Arrays]:
        """`g, parameters`, where `g(x, arrays)` is `f(x)` if `arrays[start:]` begins with those.

        `f` is the user's function of the eigenvalues of `a`. The parameters are the arrays that it
        closes over and that the library differentiates in, so here there are none.
        """

        def g(x: Array, _: Arrays) -> Array:
            y = f(x)
            other = backend_of(y)
            if other.differentiates and (other.is_symbolic(y) or y.itemsize < x.itemsize):
                raise TypeError(
                    f"eigh_function: f gave a traced or single-precision {other.library} array, "
                    "but a is none; pass jnp.asarray(a) or a tensor, or write f in the library of a"
                )
            return y

        return g, ()

    def applied(self, apply: Callable[..., Array], params: Any, x: Array) -> tuple[Any, Arrays]:
        """`g, arrays`, where `g(x, arrays)` is the user's `apply(x, params)` for a block like `x`.

        The `arrays` are those that the library differentiates in, so here there are none. `g` takes
        blocks of any width, and batch axes in front of the block and of all the arrays.
        """

        def g(x: Array, _: Arrays) -> Array:
            # The user's function may write to its argument.
            return each_matrix(backend_of(x).xp, lambda x: (apply(x.copy(), params),), x)[0]

        return g, ()

    def fixed_point(self, stepping: Any, start: Arrays, params: Any) -> tuple[Any, Any]:
        """The fixed point of a `Stepping`, and its info. Derivatives are implicit."""
        step = partial(stepping.step, params=params)
        return stepping.iteration.iterated(
            stepping.backend, step, stepping.watch, start, stepping.site
        )

    def on_host(self, request: Any, inputs: list[Array]) -> list[Array]:
        """The results of a request that NumPy arrays can serve, such as a call to Julia."""
        return request.run(inputs)


def warned(
    backend: Backend, derive: Callable[..., Derivative], point: Point, arrays: Arrays, order: int
) -> Arrays:
    """A rule's pushforward or pullback of `arrays`. This is where its findings become warnings.

    `order` is that of the derivative that the user is taking, or 0 for no checks.
    """
    results, findings = derive(backend, point, arrays)
    if order:
        backend.warn([found for found in findings if found.problem.order <= order], point.site)
    return results


RUNNERS: dict[type, Runner] = {}  # By the type of the backend.
_EAGER = Runner()


def runner_of(x: Array) -> Runner:
    return RUNNERS.get(type(backend_of(x)), _EAGER)


def linearise(rule: Rule, inputs: Arrays, site: Array = None) -> Point:
    return runner_of(inputs[0]).linearise(rule, inputs, site)


def push(rule: Rule, point: Point, tangents: Arrays) -> Arrays:
    return runner_of(point.outputs[-1]).push(rule, point, tangents)


def pull(rule: Rule, point: Point, cotangents: Arrays) -> Arrays:
    if all(bar is None for bar in cotangents):
        return (None,) * len(point.inputs)
    return runner_of(point.outputs[-1]).pull(rule, point, cotangents)
