"""`A V = B V W` for a Hermitian `A` and a positive definite `B`, by way of a rule for one matrix.

With the Cholesky factor `B = L Lᴴ`, the matrix `C = L⁻¹A L⁻ᴴ` has the same values, and the vectors
`Y = LᴴV`. Write `dL = L Φ`, with `Φ` lower triangular. Then `L⁻¹dB L⁻ᴴ = Φ + Φᴴ`, so

    Φ = low(L⁻¹dB L⁻ᴴ),    dC = L⁻¹dA L⁻ᴴ − Φ C − C Φᴴ,    dV = L⁻ᴴ(dY − Φᴴ Y),

where `low` keeps the lower triangle and half of the diagonal. The rule for `C` gives `dY`, and has
all the checks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._backends import Array, Backend
from ..._core.gauge import fix_phases, in_gauge, phase_cotangent, phase_drift
from ..._core.matrix import (
    adjoint,
    column_products,
    conjugate,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    identity,
    is_complex,
    namespace,
    per_column,
    per_matrix,
    total,
)
from ..._core.options import tolerances
from ..._core.warnings import Finding
from ..common.base import Arrays, Derivative, MatrixRule, Point, Rule
from ..common.scaling import divided, poisoned, scale_of
from .subspace import EighSubspaceRule
from .vectors import EighRule


def _low(x: Array) -> Array:
    return namespace(x).tril(x, -1) + diagonal_matrix(diagonal(x) * 0.5)


def _between(backend: Backend, factor: Array, x: Array, back: bool = False) -> Array:
    """`L⁻¹ herm(x) L⁻ᴴ` or, with `back`, its adjoint `L⁻ᴴ herm(x) L⁻¹`."""
    half = backend.solve_triangular(factor, hermitian_part(x), lower=True, adjoint=back)
    both = backend.solve_triangular(factor, half, side="right", lower=True, adjoint=not back)
    return hermitian_part(both)


@dataclass(frozen=True)
class WhitenedEighRule(EighRule):
    other_form = "gen_eigh_subspace"


@dataclass(frozen=True)
class WhitenedSubspaceRule(EighSubspaceRule):
    other_form = "gen_eigh_full"


@dataclass(frozen=True)
class GenEighRule(Rule):
    """Takes `a`, `b` and perhaps a guess. Outputs those of `inner`, then `V`, `L` and `C`.

    `vectors` is the output of `inner` that holds `Y`. Its `aux` is that of `inner`, and the pivots.
    """

    inner: MatrixRule
    vectors: str

    @property
    def outputs(self) -> tuple[str, ...]:
        own = ("y" if name == self.vectors else name for name in self.inner.outputs)
        return *own, self.vectors, "factor", "c"

    @property
    def values_output(self) -> str | None:
        return self.inner.values_output

    @property
    def _has_gauge(self) -> bool:
        return self.vectors == "v" and self.options.fixgauge

    def _whitened(self, backend: Backend, a: Array, b: Array) -> tuple[Array, Array]:
        """`L` and `C`. If `b` is not positive definite, `C` is NaN or an error."""
        xp, (scale, finite) = backend.xp, scale_of(backend, b)
        b = hermitian_part(divided(backend, self.name, b, xp.ones_like(scale), finite))
        factor = backend.cholesky(b) if b.size else b
        # A pivot that is mere rounding of its entry would give a value that means nothing.
        floor = tolerances(self.options, b.dtype).rank * diagonal(b).real
        definite = (diagonal(factor).real ** 2 > floor).all(axis=-1)
        if backend.can_raise and backend.any(~definite):
            where = f" in matrix {xp.argwhere(~definite)[0].tolist()}" if definite.ndim else ""
            raise np.linalg.LinAlgError(
                f"{self.name}: b is not positive definite{where}. Add a multiple of the identity "
                "to it, project its null space out of a and b, or use gen_eig_full"
            )
        factor = xp.where(per_matrix(definite), factor, identity(b.shape[-1], b))
        return factor, poisoned(backend, _between(backend, factor, a), definite)

    def forward_values(self, backend: Backend, *inputs: Array) -> tuple[Array, list[Finding]]:
        return self.inner.forward_values(backend, backend.on_device(self._whitened, *inputs)[1])

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        factor, c = backend.on_device(self._whitened, *inputs[:2])
        outputs, aux = self.inner.forward(backend, c, *(adjoint(factor) @ x for x in inputs[2:]))
        y, pivots = getattr(self.inner.named(outputs), self.vectors), None
        v = backend.solve_triangular(factor, y, lower=True, adjoint=True)
        if self._has_gauge:
            pivots, v = fix_phases(v)
        else:  # A subspace form may turn its basis, as long as `Y` turns too.
            _, v, y = in_gauge(self.options, v, y)
            outputs = self.inner.named(outputs)._replace(**{self.vectors: y})
        return (*outputs, v, factor, c), (aux, pivots)

    def discrete(self, aux: Any) -> dict[str, Array]:
        return self.inner.discrete(aux[0])

    def forward_findings(self, aux: Any) -> list[Finding]:
        return self.inner.forward_findings(aux[0])

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return (None,) * len(inputs)

    def _parts(self, point: Point) -> tuple[Point, Array, Array, Array, Array]:
        """The point of `inner`, then `Y`, `V`, `L`, and the phases that the gauge has given `V`."""
        *outputs, v, factor, c = point.outputs
        y = self.named(point.outputs).y
        phases = per_column(column_products(y, adjoint(factor) @ v)) if self._has_gauge else 1
        return Point((c,), tuple(outputs), point.aux[0], point.site), y, v, factor, phases

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        (at, y, v, factor, phases), (da, db) = self._parts(point), tangents[:2]
        (c,) = at.inputs
        dc = None if da is None else _between(backend, factor, da)
        phi = backend.xp.zeros_like(c) if db is None else _low(_between(backend, factor, db))
        dc = total(dc, -2 * hermitian_part(phi @ c))
        moved, findings = self.inner.pushforward(backend, at, (dc,))
        dy = getattr(self.inner.named(moved), self.vectors)
        dv = backend.solve_triangular(factor, dy - adjoint(phi) @ y, lower=True, adjoint=True)
        dv = dv * phases
        if self._has_gauge and is_complex(v):
            dv = dv - v * phase_drift(v, point.aux[1], dv)
        return Derivative((*moved, dv, factor @ phi, dc), findings)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`Ȳ = L⁻¹V̄` gives `C̄`. Then `Ā = L⁻ᴴ C̄ L⁻¹`, and `B̄ = L⁻ᴴ herm(low Φ̄) L⁻¹`, where

            Φ̄ = −2 C̄ C − Y Ȳᴴ.

        A second derivative also brings cotangents of `Y`, `L` and `C` themselves.
        """
        (at, y, v, factor, phases), (*bars, v_bar, factor_bar, c_bar) = (
            self._parts(point),
            cotangents,
        )
        (c,), phi_bar = at.inputs, None if factor_bar is None else adjoint(factor) @ factor_bar
        if v_bar is not None:
            if self._has_gauge and is_complex(v):
                v_bar = v_bar + phase_cotangent(point.aux[1], (v, v_bar))
            v_bar = v_bar * conjugate(phases) if self._has_gauge else v_bar
            y_bar, place = (
                backend.solve_triangular(factor, v_bar, lower=True),
                self.outputs.index("y"),
            )
            bars[place], phi_bar = total(bars[place], y_bar), total(phi_bar, -(y @ adjoint(y_bar)))
        (inner_bar,), findings = self.inner.pullback(backend, at, tuple(bars))
        c_bar = total(inner_bar, 0 * c if c_bar is None else hermitian_part(c_bar))
        phi_bar = total(phi_bar, -2 * (c_bar @ c))
        gradients = (_between(backend, factor, x, back=True) for x in (c_bar, _low(phi_bar)))
        return Derivative((*gradients, *[None] * (len(point.inputs) - 2)), findings)
