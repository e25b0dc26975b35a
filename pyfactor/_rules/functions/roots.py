"""The principal square root, and the power with any exponent."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..._algorithms.exponential import exponential
from ..._algorithms.powers import logarithm
from ..._algorithms.principal import Form, inside, outside
from ..._algorithms.square_root import Root, square_root, sylvester
from ..._backends import Array, Backend
from ..._core.matrix import MATRIX_AXES, adjoint, conjugate, masked, per_matrix, total
from ..common.base import Arrays, Derivative, Point
from ..common.scaling import poisoned
from .branches import Flaws, require_finite_exponent
from .frechet import ExponentialRule, FunctionRule, LogarithmRule


@dataclass(frozen=True)
class SquareRootRule(FunctionRule):
    """`X² = A` gives `X dX + dX X = dA`. That divides by sums of eigenvalues, never by a gap."""

    exponent = 0.5

    @property
    def outputs(self) -> tuple[str, ...]:
        """The others serve only the solver: the root in a `Form`, where it is not singular."""
        return "result", "basis", "root", "turn"

    def moves(self, tangents: Sequence[bool], outputs: int) -> tuple[bool, ...]:
        return True, False, False, False

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return (inputs[0][..., :0, :0],)

    def evaluate(self, backend: Backend, a: Array, *more: Array) -> tuple[Arrays, Flaws]:
        def attempt(backend: Backend, _: Arrays, form: Form, most: Array) -> Root:
            return square_root(backend, form.t, form.inverse, form.turn, most)

        form, root, null, flaws = self.principal(backend, a, attempt)
        x = outside(form.basis, root)
        return (x - x @ null, form.basis, root, form.turn), flaws

    def _solved(self, backend: Backend, point: Point, e: Array) -> Array:
        """`Z` with `X Z + Z X = e`."""
        if e.size == 0:
            return e
        x, (basis, root, turn) = point.outputs[0], backend.constant(point.outputs[1:])

        def solve(e: Array) -> Array:
            return outside(basis, backend.on_device(sylvester, root, turn, inside(basis, e)))

        z, _ = backend.linear_solve(
            lambda z: x @ z + z @ x,
            e,
            lambda e: (solve(e), None),
            lambda e: (adjoint(solve(adjoint(e))), None),
        )
        return z + 0 * backend.constant(x)  # With the NaN of a root that does not exist.

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        moved = self._solved(backend, point, tangents[0])
        return Derivative((moved, None, None, None), self.findings(point, tangents[0]))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`Xᴴ Ā + Ā Xᴴ = X̄`, whose adjoint is the same equation again."""
        if cotangents[0] is None:
            return Derivative((None,))
        gradient = adjoint(self._solved(backend, point, adjoint(cotangents[0])))
        return Derivative((gradient,), self.findings(point, cotangents[0]))


@dataclass(frozen=True)
class PowerRule(FunctionRule):
    """Takes `a`, and an exponent `p` for each matrix. `Y = exp(p L)`, with `L = log A`."""

    exponent = "any"

    @property
    def outputs(self) -> tuple[str, ...]:
        """`L` is in the basis of a `Form`, where the exponential keeps more digits too."""
        return "result", "logarithm", "basis"

    def is_checked_for(self, moving: Sequence[bool]) -> bool:
        return self.checked and moving[0]

    def moves(self, tangents: Sequence[bool], outputs: int) -> tuple[bool, ...]:
        return True, tangents[0], False

    @property
    def _parts(self) -> tuple[LogarithmRule, ExponentialRule]:
        return LogarithmRule(self.name, self.options, True), ExponentialRule(
            self.name, self.options
        )

    def evaluate(self, backend: Backend, a: Array, *more: Array) -> tuple[Arrays, Flaws]:
        (p,), xp = more, backend.xp
        require_finite_exponent(backend, self.name, p)
        form, log, null, flaws = self.principal(backend, a, logarithm)
        exponent = per_matrix(p) * log
        finite = xp.isfinite(exponent).all(axis=MATRIX_AXES)
        y = outside(form.basis, exponential(backend, masked(per_matrix(finite), exponent)))
        y = poisoned(backend, y - y @ null, finite)
        return (y, log, form.basis), flaws.infinite_at_zero(p.real <= 0)

    def _inside(self, backend: Backend, point: Point) -> tuple[Array, ...]:
        """The basis, and in it `A`, `L` and `L Y`. Then `p`."""
        (a, p), (y, log, basis) = point.inputs, point.outputs
        basis = backend.constant(basis)
        return basis, inside(basis, a), log, log @ inside(basis, y), per_matrix(p)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        """`dY = Dexp(p L)[p dL] + dp L Y`, since `L` commutes with `Y`."""
        (basis, a, log, slope, p), (da, dp) = self._inside(backend, point), tangents
        (of_log, of_exp), moved, d_log = self._parts, None, None
        if da is not None:
            d_log = of_log.along((a,), 0, inside(basis, da))
            moved = of_exp.along((p * log,), 0, p * d_log)
        moved = total(moved, None if dp is None else per_matrix(dp) * slope)
        return Derivative((outside(basis, moved), d_log, None), self.findings(point, da))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`p̄ = tr((L Y)ᴴ Ȳ)`, and `Ā` goes back through the exponential and the logarithm."""
        (basis, a, log, slope, p), (y_bar, log_bar, _) = self._inside(backend, point), cotangents
        (of_log, of_exp), p_bar = self._parts, None
        if y_bar is not None:
            y_bar = inside(basis, y_bar)
            p_bar = (conjugate(slope) * y_bar).sum(axis=MATRIX_AXES)
            log_bar = total(log_bar, conjugate(p) * of_exp.back_along((p * log,), 0, y_bar))
        a_bar = None if log_bar is None else outside(basis, of_log.back_along((a,), 0, log_bar))
        return Derivative((a_bar, p_bar), self.findings(point, y_bar))
