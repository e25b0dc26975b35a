"""What a rule is: a function of arrays, with its derivatives written by hand.

Throughout the rules, `dX` is the tangent of `X` and `X̄` its cotangent. A pushforward maps `dA` to
the tangents of the outputs. A pullback is its adjoint: it maps their cotangents to the `Ā` for
which the loss changes by `Re tr(Āᴴ dA)`. `herm` and `skew` are the Hermitian and anti-Hermitian
parts, and `∘` is the product entry by entry. docs/mathematics.md derives the main rules in full.
"""

from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ..._algorithms.maps import formed
from ..._backends import Array, Backend
from ..._core.matrix import adjoint, hermitian_part, is_complex, norm
from ..._core.options import Options, Tolerances, tolerances
from ..._core.warnings import Finding
from .checks import Check, Findings, Judge
from .noise import Noise, floors, loss_floors
from .scaling import divided, poisoned, scale_of, times_power, times_powers

Arrays: TypeAlias = tuple[Array, ...]  # As tangents or cotangents, any of them may be `None`.
Named: TypeAlias = Any  # `Arrays` as a named tuple, whose fields are a rule's `outputs`.


class Point(NamedTuple):
    """Where a rule is linearised.

    Higher derivatives flow through `inputs` and `outputs`, and never through `aux`. So a rule may
    have outputs that the user does not see, for the sake of its own derivative.
    """

    inputs: Arrays
    outputs: Arrays
    aux: Any
    site: Array = None  # The `call_site` that warnings name, if the rule is checked.


class Derivative(NamedTuple):
    arrays: Arrays
    findings: Findings = ()  # As a generator, they cost nothing unless somebody asks for them.


@cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    return namedtuple("Named", names)


@dataclass(frozen=True)
class Rule(ABC):
    """A function of arrays with its hand-written derivatives. `name` is the public function's."""

    name: str
    options: Options

    @property
    def values_output(self) -> str | None:
        """The output that `forward_values` computes, if there is one."""
        return None

    @property
    def outputs(self) -> tuple[str, ...]:
        """Their names, in the order in which the methods take and return them."""
        return ("result",)

    def named(self, arrays: Sequence[Array]) -> Named:
        """The outputs, or their (co)tangents, with their names."""
        return _named_tuple(self.outputs)(*arrays)

    @property
    def checked(self) -> bool:
        return self.options.gauge_tol != 0

    def is_checked_for(self, moving: Sequence[bool]) -> bool:
        """Whether the checks concern a derivative in the inputs that are `moving`."""
        return self.checked

    @abstractmethod
    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        """The outputs, and the `aux` that the derivatives need."""

    @abstractmethod
    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        """One tangent for each output that `moves`."""

    @abstractmethod
    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """One cotangent for each input. At least one of `cotangents` is there."""

    def forward_values(self, backend: Backend, *inputs: Array) -> tuple[Array, list[Finding]]:
        """The `values_output`, where it is cheaper alone, and the `forward_findings`."""
        raise NotImplementedError

    def discrete(self, aux: Any) -> dict[str, Array]:
        """The results that have no derivative, such as a rank or a permutation, by name."""
        return {}

    def moves(self, tangents: Sequence[bool], outputs: int) -> tuple[bool, ...]:
        """Which outputs have a tangent, given which inputs do."""
        return (True,) * outputs

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        """`inputs`, with `None` for those that the derivatives do without."""
        return inputs

    def forward_findings(self, aux: Any) -> list[Finding]:
        """What is wrong with the result itself, whether or not it is differentiated."""
        return []


class Factors(NamedTuple):
    """A point of a `MatrixRule`, for the matrix divided by its scale."""

    backend: Backend
    tol: Tolerances
    a: Array  # `None` unless the rule `uses_matrix`.
    outputs: Named
    saved: Any  # What `factor` returned beside the outputs.


class Scaled(NamedTuple):
    """The `aux` of a `MatrixRule`."""

    scale: Array
    finite: Array  # Of the input, whatever became of the solver.
    saved: Any


@dataclass(frozen=True)
class MatrixRule(Rule):
    """A factorization of one matrix. Further inputs are hints, which have no derivative.

    A subclass sees a finite matrix whose largest entry is about 1, so it may square entries and
    invert gaps. Tangents and cotangents are rescaled so that those of the matrix stay as they are,
    and no intermediate leaves the range they are in.
    """

    mirrored: bool = field(default=False, kw_only=True)  # Factor aᴴ, and return the adjoints.

    hermitian: ClassVar[bool] = False  # Whether only the Hermitian part of the matrix counts.
    pulls_hermitian: ClassVar[bool] = False  # Whether `pull` takes the Hermitian part itself.
    uses_matrix: ClassVar[bool] = False  # Whether the derivatives need `at.a`.

    @property
    @abstractmethod
    def degrees(self) -> Mapping[str, float]:
        """The outputs by name, each with its degree `d`: it grows by `cᵈ` if `a` grows by `c`."""

    @abstractmethod
    def factor(self, backend: Backend, a: Array, scale: Array, *hints: Array) -> tuple[Arrays, Any]:
        """The outputs, and whatever else is to be `saved` for the derivatives.

        `a` has been divided by `scale`, and `backend` knows its device.
        """

    def values(self, backend: Backend, a: Array) -> Array:
        """As `factor`, for the `values_output` alone."""
        raise NotImplementedError

    @abstractmethod
    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        """The tangent of each output."""

    @abstractmethod
    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`Ā`, as an array or a `LowRank`. A cotangent that the loss does not use is `None`."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.degrees)

    @property
    def other_form(self) -> str:
        """What a warning recommends in place of this function."""
        return ""

    def witness(self, outputs: Arrays, saved: Any) -> Array:
        """A small part of what `factor` returned, which holds NaN if its solver failed."""
        return outputs[0][..., :1]

    def _oriented(self, x: Array | None, scale: Array) -> Array | None:
        is_matrix = x is not None and x.ndim == scale.ndim + 2
        return adjoint(x) if self.mirrored and is_matrix else x

    def _factored_part(self, a: Array, scale: Array) -> Array:
        """Of a matrix, a tangent or a gradient: its Hermitian part, its adjoint, or all of it."""
        return hermitian_part(a) if self.hermitian else self._oriented(a, scale)

    def _rescaled(self, arrays: Arrays, scale: Array, sign: int, offset: int = 0) -> Arrays:
        """One array for each output, times `scale` to the power `sign·degree + offset`."""
        exponents = [sign * d + offset for d in self.degrees.values()]
        return tuple(self._oriented(x, scale) for x in times_powers(arrays, scale, exponents))

    def _normalised(self, backend: Backend, a: Array, scale: Array, finite: Array) -> Array:
        return self._factored_part(divided(backend, self.name, a, scale, finite), scale)

    def _for_alg(self, backend: Backend) -> Backend:
        return backend.by_rows() if self.options.alg == "sharded" else backend

    def _route(self, backend: Backend, a: Array, *hints: Array) -> tuple[Arrays, Scaled]:
        scale, finite = scale_of(backend, a)
        a, solved = self._normalised(backend, a, scale, finite), finite
        outputs, saved = self.factor(self._for_alg(backend), a, scale, *hints)
        if not backend.can_raise:
            # A solver that failed leaves NaN, which the masks of other outputs may have hidden.
            edge = self.witness(outputs, saved)
            solved &= ~backend.xp.isnan(edge).any(axis=tuple(range(finite.ndim, edge.ndim)))
        outputs = self._rescaled(outputs, scale, 1)
        return tuple(poisoned(backend, x, solved) for x in outputs), Scaled(scale, finite, saved)

    def _values_route(self, backend: Backend, a: Array) -> Array:
        scale, finite = scale_of(backend, a)
        values = self.values(backend, self._normalised(backend, a, scale, finite))
        return poisoned(backend, times_power(values, scale, 1), finite)

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Scaled]:
        return backend.on_device(self._route, *inputs)

    def forward_values(self, backend: Backend, *inputs: Array) -> tuple[Array, list[Finding]]:
        return backend.on_device(self._values_route, inputs[0]), []

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        # An empty slice still tells the shape of the batch and the dtype.
        a = inputs[0] if self.uses_matrix else inputs[0][..., :0, :0]
        return (a, *[None] * (len(inputs) - 1))

    def _factors(self, backend: Backend, point: Point) -> Factors:
        (scale, finite, saved), a = point.aux, point.inputs[0]
        outputs, tol = self._rescaled(point.outputs, scale, -1), tolerances(self.options, a.dtype)
        # The very expression of the forward pass, so that a compiler evaluates it once.
        a = self._normalised(backend, a, scale, finite) if self.uses_matrix else None
        return Factors(self._for_alg(backend), tol, a, self.named(outputs), saved)

    def loss_noise(self, at: Factors, bars: Arrays, scale: Array) -> Noise:
        """In the units of the rescaled cotangents, which are those of the loss over `scale`."""
        degrees = list(self.degrees.values())
        used = [d for d, bar in zip(degrees, bars, strict=True) if bar is not None]

        def size(degree: float) -> Array:
            output = at.backend.constant(at.outputs[degrees.index(degree)])
            return norm(output, tuple(range(scale.ndim, output.ndim)))

        # The first output that grows as the matrix does has the norm of what is kept of it.
        kept = size(1) if max(used) > 0 and 1 in degrees else None
        return loss_floors(at.tol, scale, kept, size(min(used)) if min(used) < 0 else None)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        scale, da = point.aux.scale, tangents[0]
        if da.size == 0:
            return Derivative(tuple(backend.xp.zeros_like(x) for x in point.outputs))
        at, da = self._factors(backend, point), self._factored_part(da, scale)
        pushed, check = self.push(at, da)

        def findings() -> Findings:
            noise = floors(at.tol, backend.xp.minimum(scale, 1))
            yield from check(Judge(self.name, self.other_form, at.tol, [da], noise))

        return Derivative(self._rescaled(pushed, scale, 1, -1), findings())

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        scale, hints = point.aux.scale, (None,) * (len(point.inputs) - 1)
        if all(bar is None or bar.size == 0 for bar in cotangents) or self._is_empty(point):
            return Derivative((None, *hints))
        at, bars = self._factors(backend, point), self._rescaled(cotangents, scale, 1, -1)
        gradient, check = self.pull(at, self.named(bars))
        gradient = formed(gradient) if is_complex(point.inputs[0]) else formed(gradient).real
        gradient = gradient if self.pulls_hermitian else self._factored_part(gradient, scale)

        def findings() -> Findings:
            noise = self.loss_noise(at, bars, scale)
            yield from check(Judge(self.name, self.other_form, at.tol, bars, noise))

        return Derivative((gradient, *hints), findings())

    def _is_empty(self, point: Point) -> bool:
        if self.uses_matrix:
            return point.inputs[0].size == 0
        return all(x.size == 0 for x in point.outputs if x.ndim > point.aux.scale.ndim)
