"""A function of a square matrix, and its `k`-th Fréchet derivative `Dᵏf(A)[E₁, …, Eₖ]`.

Each derivative of that is of the same kind: in `A` the next order, and in `Eᵢ` the same one. The
adjoint has `Aᴴ` and the other `Eⱼᴴ`, since `tr(W Dᵏf(A)[E₁, …])` is symmetric in `W` and all `Eᵢ`.
So the rule calls itself, and no loop is ever differentiated.

Reference: `_matfun_frechet_adjoint` in ChainRules.jl, src/rulesets/LinearAlgebra/matfun.jl.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..._algorithms.exponential import exponential
from ..._algorithms.jets import inverted, jet_of
from ..._algorithms.powers import logarithm, whole_power
from ..._algorithms.principal import (
    Form,
    in_a_good_form,
    inside,
    invertible,
    outside,
    triangular_order,
)
from ..._algorithms.square_root import Root
from ..._backends import Array, Backend
from ..._core.matrix import MATRIX_AXES, adjoint, identity, per_matrix, total
from ..._core.options import tolerances
from ..._core.warnings import Finding
from ..common.base import Arrays, Derivative, Point, Rule
from ..common.checks import Findings
from ..common.running import linearise
from ..common.scaling import divided, poisoned, scale_of
from .branches import Flaws


@dataclass(frozen=True)
class FunctionRule(Rule):
    """Takes a square matrix, and perhaps more. Its `aux` is `Flaws`, if it can have any."""

    @abstractmethod
    def evaluate(self, backend: Backend, a: Array, *more: Array) -> tuple[Arrays, Flaws | None]:
        """For a finite `a` that is not empty."""

    def _route(self, backend: Backend, a: Array, *more: Array) -> tuple[Arrays, Flaws | None]:
        xp, (scale, finite) = backend.xp, scale_of(backend, a)
        if a.size == 0:
            return (xp.zeros_like(a),) * len(self.outputs), None
        a = divided(backend, self.name, a, xp.ones_like(scale), finite)
        if not backend.can_raise:  # The identity has no flaw to warn about.
            a = xp.where(per_matrix(finite), a, identity(a.shape[-1], a))
        (result, *hidden), flaws = self.evaluate(backend, a, *more)
        result = flaws.enforced(backend, self.name, result) if flaws else result
        return (poisoned(backend, result, finite), *hidden), flaws

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Flaws | None]:
        return backend.on_device(self._route, *inputs)

    def forward_findings(self, aux: Flaws | None) -> list[Finding]:
        return aux.of_result(self.name) if aux and self.checked else []

    def findings(self, point: Point, moved: Array | None) -> Findings:
        """Of a derivative that has `moved` for the tangent of the matrix, or for a cotangent."""
        if point.aux and moved is not None:
            yield from point.aux.of_derivative(self.name, (moved != 0).any(axis=MATRIX_AXES))

    def rank_tol(self, a: Array) -> float:
        return tolerances(self.options, a.dtype).rank

    def principal(
        self, backend: Backend, a: Array, attempt: Callable[..., Root], *directions: Array
    ) -> tuple[Form, Array, Array, Flaws]:
        """A form of `a`, the result of `attempt` in it, the projector onto zero, and the flaws.

        `attempt` takes the backend and the `directions`, and then what an `Attempt` takes.
        """
        order = triangular_order(backend, a)
        given = invertible(backend, inside(order, a), self.rank_tol(a))
        attempt = partial(attempt, backend, [inside(order, e) for e in directions])
        form, x, failed = in_a_good_form(backend, given, self.rank_tol(a), attempt)
        flaws = Flaws(failed, failed & False, given.defective, given.singular, form.on_cut)
        return form._replace(basis=order @ form.basis), x, outside(order, given.null), flaws


@dataclass(frozen=True)
class FrechetRule(FunctionRule):
    """Takes `a` and the directions. Outputs the derivative along all of them."""

    def along(self, inputs: Arrays, position: int, direction: Array) -> Array:
        """The derivative in the input at `position`. What is wrong with it has been said."""
        others = [x for i, x in enumerate(inputs) if i == 0 or i != position]
        silent = replace(self, options=replace(self.options, gauge_tol=0))
        return linearise(silent, (*others, direction)).outputs[0]

    def back_along(self, inputs: Arrays, position: int, bar: Array) -> Array:
        """The adjoint of `along`: for `X = f(A)` itself, `Ā = Df(A)[X̄ᴴ]ᴴ`."""
        return adjoint(self.along(inputs, position, adjoint(bar)))

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        given = [(i, dx) for i, dx in enumerate(tangents) if dx is not None]
        moved = total(*(self.along(point.inputs, *x) for x in given))
        return Derivative((moved,), self.findings(point, tangents[0]))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`back_along` has the formula."""
        bars = (self.back_along(point.inputs, i, cotangents[0]) for i in range(len(point.inputs)))
        return Derivative(tuple(bars), self.findings(point, cotangents[0]))


@dataclass(frozen=True)
class ExponentialRule(FrechetRule):
    @property
    def checked(self) -> bool:
        return False

    def evaluate(self, backend: Backend, a: Array, *more: Array) -> tuple[Arrays, None]:
        return (exponential(backend, a, more),), None


@dataclass(frozen=True)
class LogarithmRule(FrechetRule):
    exponent = "logarithm"
    of_zero: bool = False  # Whether a zero eigenvalue passes, as one of the size of rounding.

    def evaluate(self, backend: Backend, a: Array, *more: Array) -> tuple[Arrays, Flaws]:
        form, log, _, flaws = self.principal(backend, a, logarithm, *more)
        return (outside(form.basis, log),), flaws if self.of_zero else flaws.infinite_at_zero(True)


@dataclass(frozen=True)
class WholePowerRule(FrechetRule):
    exponent: int

    @property
    def checked(self) -> bool:
        return self.exponent < 0 and super().checked

    def evaluate(self, backend: Backend, a: Array, *more: Array) -> tuple[Arrays, Flaws | None]:
        xp, jet, flaws = backend.xp, jet_of(a, more), None
        if self.exponent == 0:
            return (xp.zeros_like(a) + (0 if more else identity(a.shape[-1], a)),), None
        if self.exponent < 0:
            _, a_inverse, _, singular, _ = invertible(backend, a, self.rank_tol(a))
            never = singular & False
            jet, flaws = inverted(jet, a_inverse), Flaws(never, singular, never, never, never)
        result = whole_power(jet, abs(self.exponent))[-1]
        return (xp.zeros_like(a) if result is None else result,), flaws
