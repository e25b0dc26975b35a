"""Functions of a diagonal matrix that act on each entry by itself.

The input is the vector of entries, and only tangents that are diagonal exist. Nothing is scaled,
since no entry is mixed with another.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from ..._backends import Array, Backend, backend_of
from ..._core.errors import DegeneracyWarning
from ..._core.gauge import unit_phase
from ..._core.matrix import conjugate, inverse_size, is_complex, largest, masked, namespace, total
from ..._core.options import tolerances
from ..._core.warnings import Problem
from ..common.base import Arrays, Derivative, Point, Rule
from ..common.checks import Findings, Judge
from ..common.noise import floors
from ..common.scaling import divided, poisoned

ZERO_ENTRY = Problem(
    "zero_entry",
    DegeneracyWarning,
    "the derivative reaches an entry that is zero (relative size {size}), whose magnitude has a "
    "kink and whose phase jumps. Discard the zeros: truncate with trunctol(rtol=...), in "
    "svd_trunc or svd_split. If the loss contracts the two factors, left_orth is exact.",
)


class Polar:
    """`entries = phase · size`. At a zero the phase stays 1, and the size takes the tangent."""

    def __init__(self, entries: Array) -> None:
        self.phase, self.zero = unit_phase(entries), entries == 0
        self.size = (conjugate(self.phase) * entries).real

    def push(self, moved: Array) -> tuple[Array, Array]:
        """The tangents of the phase and of the size, both in the dtype of the entries."""
        xp, turned = namespace(moved), conjugate(self.phase) * moved
        if not is_complex(moved):
            return xp.zeros_like(moved), turned
        angle = turned.imag * inverse_size(self.size)
        return 1j * self.phase * angle, xp.where(self.zero, turned, turned.real)

    def pull(self, phase_bar: Array | None, size_bar: Array | None) -> Array:
        """The gradient is `phase · (size_bar + i Im(conj(phase) phase_bar)/size)`."""
        xp = namespace(self.phase)
        bar = xp.zeros_like(self.size) if size_bar is None else size_bar
        if is_complex(self.phase):
            bar = xp.where(self.zero, bar, bar.real)
            if phase_bar is not None:
                torque = (conjugate(self.phase) * phase_bar).imag
                bar = bar + 1j * torque * inverse_size(self.size)
        return self.phase * bar


@dataclass(frozen=True)
class DiagonalRule(Rule):
    """Takes the entries `[..., n]`. As for a matrix, one that is not finite spoils all outputs.

    `names` are those that the rule for a dense matrix has for the same outputs.
    """

    names: tuple[str, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.names

    @abstractmethod
    def evaluate(self, backend: Backend, entries: Array) -> tuple[Arrays, Any]: ...

    def sanitised(self, backend: Backend, entries: Array) -> tuple[Array, Array]:
        """Finite entries, and for which matrices they are the given ones."""
        finite = backend.xp.isfinite(entries).all(axis=-1)
        one = backend.xp.ones(finite.shape, entries.real.dtype)
        return divided(backend, self.name, entries, one, finite), finite

    def _route(self, backend: Backend, entries: Array, *more: Array) -> tuple[Arrays, Any]:
        entries, finite = self.sanitised(backend, entries)
        outputs, aux = self.evaluate(backend, entries, *more)
        return tuple(poisoned(backend, x, finite) for x in outputs), aux

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        return backend.on_device(self._route, *inputs)

    def judge(self, entries: Array, arrays: Arrays, form: str = "") -> Judge:
        backend, tol = backend_of(entries), tolerances(self.options, entries.dtype)
        top = largest(backend.constant(entries), -1)
        # Rounding noise for tangents and cotangents alike, whether of values or of vectors.
        noise = floors(tol, backend.xp.minimum(top, inverse_size(top)))
        return Judge(self.name, form, tol, arrays, noise)


@dataclass(frozen=True)
class DiagonalPolarRule(DiagonalRule):
    """Outputs the phases and the magnitudes: QR, LQ and the polar forms all at once."""

    def evaluate(self, backend: Backend, entries: Array) -> tuple[Arrays, None]:
        return (unit_phase(entries), abs(entries).astype(entries.dtype)), None

    def _findings(self, entries: Array, arrays: Arrays) -> Findings:
        reach = masked(entries == 0, total(*(abs(x) for x in arrays if x is not None)))
        yield self.judge(entries, arrays).excess(ZERO_ENTRY, largest(reach, -1))

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        (entries,) = point.inputs
        return Derivative(Polar(entries).push(*tangents), self._findings(entries, tangents))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`Polar.pull` has the formula."""
        (entries,) = point.inputs
        return Derivative((Polar(entries).pull(*cotangents),), self._findings(entries, cotangents))


@dataclass(frozen=True)
class DiagonalExponentialRule(DiagonalRule):
    """Outputs the exponentials."""

    def evaluate(self, backend: Backend, entries: Array) -> tuple[Arrays, None]:
        return (backend.xp.exp(entries),), None

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        return Derivative((point.outputs[0] * tangents[0],))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        return Derivative((conjugate(point.outputs[0]) * cotangents[0],))


@dataclass(frozen=True)
class DiagonalPartRule(DiagonalRule):
    """Outputs the "whole", the "real" or the "imaginary" `part`, then ones, then `[..., n, 0]`.

    The last two are the isometry of `left_orth` and the null space. `mirrored` makes it `[0, n]`.
    """

    part: str
    mirrored: bool = False

    def _part(self, x: Array) -> Array:
        real = x.real.astype(x.dtype)
        return {"whole": x, "real": real, "imaginary": x - real}[self.part]

    def _with_constants(self, x: Array, value: int) -> Arrays:
        nothing = x[..., None, :][..., :0, :] if self.mirrored else x[..., None][..., :0]
        return self._part(x), namespace(x).full_like(x, value), nothing

    def evaluate(self, backend: Backend, entries: Array) -> tuple[Arrays, None]:
        return self._with_constants(entries, 1), None

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        return Derivative(self._with_constants(tangents[0], 0))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        bar = backend.xp.zeros_like(point.outputs[0]) if cotangents[0] is None else cotangents[0]
        return Derivative((self._part(bar),))
