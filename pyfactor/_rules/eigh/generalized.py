"""`A V = B V W` with `VᴴB V = 1`, for a Hermitian `A` and a positive definite `B`.

With the Cholesky factor `B = L Lᴴ`, the matrix `C = L⁻¹A L⁻ᴴ` has the same values, and the vectors
`Y = LᴴV`. The derivative of the two equations is

    A dV − B dV W = B V dW − (dA V − dB V W),    herm(VᴴB dV) = −N/2,    N = VᴴdB V.

So the pairs move as those of one matrix do, with `dA V − dB V W` in place of `dA V`, and `V` also
shrinks by `V N/2`. The rules for one matrix supply the first part, and all the checks. No formula
for a first derivative multiplies by `C`, whose large values would swamp those near zero.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..._backends import Array, Backend
from ..._core.gauge import in_gauge, phase_cotangent, phase_drift, phases_turn
from ..._core.matrix import (
    MATRIX_AXES,
    adjoint,
    conjugate,
    diagonal,
    diagonal_matrix,
    epsilon,
    hermitian_part,
    identity,
    inverse_size,
    largest,
    namespace,
    norm,
    overlap,
    per_column,
    per_matrix,
    total,
)
from ..._core.options import tolerances
from ..._core.spectrum import Resolution
from ..._core.warnings import Finding
from ..common.base import Arrays, Derivative, Factors, Point, Rule, Scaled
from ..common.scaling import divided, poisoned, scale_of
from .subspace import EighSubspaceRule
from .vectors import EighRule


def _between(backend: Backend, factor: Array, x: Array, back: bool = False) -> Array:
    """`L⁻¹ herm(x) L⁻ᴴ` or, with `back`, its adjoint `L⁻ᴴ herm(x) L⁻¹`."""
    half = backend.solve_triangular(factor, hermitian_part(x), lower=True, adjoint=back)
    both = backend.solve_triangular(factor, half, side="right", lower=True, adjoint=not back)
    return hermitian_part(both)


def _blurred(resolution: Resolution, blur: Array) -> Resolution:
    """The rounding of an ill-conditioned `B` parts equal values by the relative `blur`."""
    tol = resolution.tol
    return replace(resolution, tol=replace(tol, degeneracy=tol.degeneracy + per_matrix(blur)))


@dataclass(frozen=True)
class WhitenedEighRule(EighRule):
    blur: Array = None
    other_form = "gen_eigh_subspace"

    def resolution(self, at: Factors) -> Resolution:
        return _blurred(super().resolution(at), self.blur)


@dataclass(frozen=True)
class WhitenedSubspaceRule(EighSubspaceRule):
    blur: Array = None
    other_form = "gen_eigh_full"

    def resolution(self, at: Factors) -> Resolution:
        return _blurred(super().resolution(at), self.blur)


class _Saved(NamedTuple):
    inner: Scaled
    blur: Array
    pivots: Array


@dataclass(frozen=True)
class _DefiniteRule(Rule):
    """Takes `a` and `b`. `inner` is the rule for `C`."""

    inner: WhitenedEighRule | WhitenedSubspaceRule

    def whitened(self, backend: Backend, a: Array, b: Array) -> tuple[Array, Array, Array]:
        """`L`, `C` and the blur. If `b` is not positive definite, `C` is NaN or an error."""
        xp, (scale, finite) = backend.xp, scale_of(backend, b)
        b = hermitian_part(divided(backend, self.name, b, xp.ones_like(scale), finite))
        factor, unit = backend.cholesky(b) if b.size else b, identity(b.shape[-1], b)
        # Rounding may let a singular matrix pass. It shows in the inverse, for a diagonal of ones.
        lengths = unit * per_column(abs(diagonal(b)) ** 0.5)
        growth = norm(backend.solve_triangular(factor, lengths, lower=True), -2) ** 2
        definite = growth.sum(axis=-1) * tolerances(self.options, b.dtype).rank < 2
        if backend.can_raise and backend.any(~definite):
            where = f" in matrix {xp.argwhere(~definite)[0].tolist()}" if definite.ndim else ""
            raise np.linalg.LinAlgError(
                f"{self.name}: b is not positive definite{where}, as far as rounding can tell. Add "
                "a multiple of the identity to it, project its null space out of a and b, or use "
                "gen_eig_full"
            )
        factor = xp.where(per_matrix(definite), factor, unit)
        c = poisoned(backend, _between(backend, factor, a), definite)
        return factor, c, 4 * epsilon(b) * largest(growth, -1)

    def inner_at(self, point: Point) -> Rule:
        return replace(self.inner, blur=point.aux.blur)

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return (None,) * len(inputs)


@dataclass(frozen=True)
class GenEighRule(_DefiniteRule):
    """All pairs. `inner` sees the problem in the basis `V`, where its vectors are the identity."""

    values_output = "w"
    outputs = ("w", "v")

    def forward_values(self, backend: Backend, *inputs: Array) -> tuple[Array, list[Finding]]:
        return self.inner.forward_values(backend, backend.on_device(self.whitened, *inputs)[1])

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        factor, c, blur = backend.on_device(self.whitened, *inputs)
        (w, y), aux = self.inner.forward(backend, c)
        v = backend.solve_triangular(factor, y, lower=True, adjoint=True)
        pivots, v = in_gauge(self.options, v)
        return (w, v), _Saved(aux, blur, pivots)

    def _in_its_basis(self, backend: Backend, point: Point) -> Point:
        (w, v), xp = point.outputs, backend.xp
        unit = xp.broadcast_to(identity(v.shape[-1], v), v.shape)
        pivots = xp.broadcast_to(xp.arange(v.shape[-1], dtype="int32"), w.shape)
        return Point((unit,), (w, unit), point.aux.inner._replace(saved=pivots), point.site)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        """`inner` takes `M = VᴴdA V − N W` to `dw` and `Ω`. Then `dV = V (Ω − N/2)`."""
        w, v = point.outputs
        m, n = (0 * v if x is None else hermitian_part(adjoint(v) @ x @ v) for x in tangents)
        at = self._in_its_basis(backend, point)
        (dw, turn), findings = self.inner_at(point).pushforward(
            backend, at, (m - n * per_column(w),)
        )
        dv = v @ (turn - n * 0.5)
        if phases_turn(self.options, v) and v.size:
            dv = dv - v * phase_drift(v, point.aux.pivots, dv)
        return Derivative((dw, dv), findings)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`inner` takes `w̄` and `K = VᴴV̄` to `M̄`. `Ā = V M̄ Vᴴ`, and `B̄ = −V herm(M̄ W + K/2) Vᴴ`."""
        (w, v), (w_bar, v_bar) = point.outputs, cotangents
        if v.size == 0:
            return Derivative((None, None))
        if v_bar is not None and phases_turn(self.options, v):
            v_bar = v_bar + phase_cotangent(point.aux.pivots, (v, v_bar))
        k, at = overlap(v, v_bar), self._in_its_basis(backend, point)
        (m_bar,), findings = self.inner_at(point).pullback(backend, at, (w_bar, k))
        n_bar = -total(m_bar * per_column(w), None if k is None else k * 0.5)
        return Derivative(
            tuple(hermitian_part(v @ x @ adjoint(v)) for x in (m_bar, n_bar)), findings
        )


def _low(x: Array) -> Array:
    """The lower triangle, and half the diagonal."""
    return namespace(x).tril(x, -1) + diagonal_matrix(diagonal(x) * 0.5)


class _Kept(NamedTuple):
    """The kept space of `C`. `edge` is the last kept value, as a constant."""

    y: Array
    block: Array
    error: Array
    c: Array
    edge: Array

    def weighted(self, g: Array) -> Array:
        """A Hermitian matrix that acts on `Y` as `G Y W` does, but is Hermitian within that span.

        Outside it is `G` times the `edge`, which is what a twin of that value would feel. This map
        is its own adjoint.
        """
        y, edge = self.y, per_matrix(self.edge)
        image = g @ y @ (self.block - edge * identity(y.shape[-1], y))
        return edge * g + hermitian_part((2 * image - y @ (adjoint(y) @ image)) @ adjoint(y))

    def rest_of_error(self) -> Array:
        """`C⊥ (C⊥ − edge)/E`: the gradient in `−G` that the error has beyond the `edge`."""
        rest = self.c - self.y @ self.block @ adjoint(self.y)
        unit = rest * per_matrix(inverse_size(self.error))
        return unit @ rest - unit * per_matrix(self.edge)


@dataclass(frozen=True)
class GenSubspaceRule(_DefiniteRule):
    """It may also take a guess. Here `W` is the kept block, and `G = L⁻¹dB L⁻ᴴ`.

    The last three outputs serve second derivatives. With `Φ = low(G)`, they move by `dL = L Φ`,
    `dY = LᴴdV + ΦᴴY` and `dC = L⁻¹dA L⁻ᴴ − 2 herm(Φ C)`.
    """

    outputs = ("p", "b", "error", "y", "factor", "c")

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        factor, c, blur = backend.on_device(self.whitened, *inputs[:2])
        guess = (adjoint(factor) @ x for x in inputs[2:])
        (y, block, error), aux = self.inner.forward(backend, c, *guess)
        v = backend.solve_triangular(factor, y, lower=True, adjoint=True)
        # `plain` would skip the search for ties, and knows of no blur.
        aux = aux._replace(saved=aux.saved._replace(plain=None))
        pivots, v, y = in_gauge(self.options, v, y)
        return (v, block, error, y, factor, c), _Saved(aux, blur, pivots)

    def discrete(self, aux: Any) -> dict[str, Array]:
        return self.inner.discrete(aux.inner)

    def forward_findings(self, aux: Any) -> list[Finding]:
        return self.inner.forward_findings(aux.inner)

    def _parts(self, backend: Backend, point: Point) -> tuple[Point, _Kept, Array]:
        _, block, error, y, factor, c = point.outputs
        edge = diagonal(backend.constant(block))[..., -1:].real.sum(axis=-1)
        at = Point((c,), (y, block, error), point.aux.inner, point.site)
        return at, _Kept(y, block, error, c, edge), factor

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        """`inner` takes `L⁻¹dA L⁻ᴴ − weighted(G)` to `X`. Then `LᴴdV = X − Y N/2`."""
        at, kept, factor = self._parts(backend, point)
        y, c = kept.y, kept.c
        m, g = (0 * c if x is None else _between(backend, factor, x) for x in tangents[:2])
        (x, d_block, d_error), findings = self.inner_at(point).pushforward(
            backend, at, (m - kept.weighted(g),)
        )
        x, phi = x - y @ (adjoint(y) @ g @ y) * 0.5, _low(g)
        dv = backend.solve_triangular(factor, x, lower=True, adjoint=True)
        d_error = d_error - (conjugate(kept.rest_of_error()) * g).real.sum(axis=MATRIX_AXES)
        hidden = x + adjoint(phi) @ y, factor @ phi, m - 2 * hermitian_part(phi @ c)
        return Derivative((dv, d_block, d_error, *hidden), findings)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`inner` takes `X̄ = L⁻¹V̄` to `M̄`. Then `Ā = L⁻ᴴ M̄ L⁻¹` and `B̄ = L⁻ᴴ Ḡ L⁻¹`, with

        Ḡ = −weighted(M̄) − Y YᴴX̄ Yᴴ/2 − Ē rest_of_error.
        """
        at, kept, factor = self._parts(backend, point)
        (v_bar, block_bar, error_bar, y_bar, factor_bar, c_bar), y = cotangents, kept.y
        x_bar = None if v_bar is None else backend.solve_triangular(factor, v_bar, lower=True)
        x_bar = total(x_bar, y_bar)
        (m_bar,), findings = self.inner_at(point).pullback(
            backend, at, (x_bar, block_bar, error_bar)
        )
        m_bar = 0 * kept.c if m_bar is None else m_bar
        g_bar = -total(
            kept.weighted(m_bar),
            None if x_bar is None else y @ overlap(y, x_bar) @ adjoint(y) * 0.5,
            None if error_bar is None else per_matrix(error_bar) * kept.rest_of_error(),
        )
        phi_bar = total(
            None if y_bar is None else y @ adjoint(y_bar),
            overlap(factor, factor_bar),
            None if c_bar is None else -2 * hermitian_part(c_bar) @ kept.c,
        )
        bars = total(m_bar, c_bar), g_bar if phi_bar is None else g_bar + _low(phi_bar)
        gradients = (_between(backend, factor, x, back=True) for x in bars)
        return Derivative((*gradients, *[None] * (len(point.inputs) - 2)), findings)
