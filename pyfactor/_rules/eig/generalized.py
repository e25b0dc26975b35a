"""The generalized eigenproblem, `A V = B V diag(w)`.

For any `ρ` that makes `C = B + ρA` invertible, `M = C⁻¹A` has the same vectors, and the values
`μ = w/(1 + ρw)`, which are finite even where `w` is not. So this is the rule of `eig` between
`dM = C⁻¹(dA − dC M)` and `dw = (1 + ρw)² dμ`. `ρ` is 0 unless `B` is close to singular.

Reference, for the values: the section on eigenvalues in ImplicitAD.jl's docs/src/theory.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._algorithms.lu import lu_solve
from ..._algorithms.maps import formed
from ..._algorithms.pencil import Pencil, generalized_eig
from ..._backends import Array, Backend
from ..._core.errors import DegeneracyWarning
from ..._core.gauge import in_gauge
from ..._core.matrix import (
    adjoint,
    conjugate,
    epsilon,
    identity,
    is_complex,
    largest,
    masked,
    per_batch,
    per_column,
    per_matrix,
    per_row,
    total,
)
from ..._core.options import tolerances
from ..._core.warnings import Finding, Problem
from ..common.base import Arrays, Derivative, Factors, Point, Rule
from ..common.checks import Check, Findings, Judge, all_of
from ..common.noise import floors, typical_loss
from ..common.scaling import divided, poisoned, scale_of
from .eigenbasis import Eigenpairs
from .vectors import all_eigenpairs, pull_pairs, push_pairs

INFINITE_VALUE = Problem(
    "infinite_value",
    DegeneracyWarning,
    "b is singular, and the derivative reaches an infinite eigenvalue (relative size {size}). "
    "Swap a and b to get the reciprocals, or take the reverse-mode gradient of a loss of the "
    "finite ones alone, which come last.",
)
# A term of just the missing rank makes a pencil regular and keeps its true values (Hochstenbach,
# Mehl and Plestenjak, SIAM J. Matrix Anal. Appl. 40, 2019). A projection would serve only those
# pencils whose matrices share their null vectors on both sides.
_COMPLETE_THE_RANK = (
    "Add x @ y.T to a, for random x and y of shape (n, k), where k is the rank that a - w·b lacks "
    "at a random w: the true eigenvalues are the finite ones that stay put for another x and y."
)
LOST_VALUES = Problem(
    "lost_values",
    DegeneracyWarning,
    "a - w·b is singular for every w, up to rounding, as when a and b share a null vector. Some "
    f"of the values are arbitrary, and true ones may be missing. {_COMPLETE_THE_RANK}",
)
SINGULAR_PENCIL = Problem(
    "singular_pencil",
    DegeneracyWarning,
    "a - w·b is singular for every w, as when a and b share a null vector, so the eigenvalues have "
    f"no derivative (relative size {{size}}). {_COMPLETE_THE_RANK}",
)
_OTHER_FORM = (
    "one reverse-mode gradient of a loss of the simple eigenvalues alone or, for a Hermitian a and "
    "a positive b, gen_eigh_subspace"
)
_SHIFTS = 8


class _Aux(NamedTuple):
    scales: tuple[Array, Array]
    finite: Array
    shift: Array
    infinite: Array
    pivots: Array
    singular: Array
    balance: tuple[Array, Array]


def _shift(backend: Backend, pencil: Pencil) -> Array:
    """A `ρ` whose pole `−1/ρ` is far from all the values."""
    xp, w = backend.xp, pencil.w
    angles = (xp.arange(_SHIFTS, dtype=w.real.dtype) + 0.5) * (2 * np.pi / _SHIFTS)
    candidates = xp.exp(1j * angles) / 8
    closeness = 1 / (xp.abs(1 + candidates[:, None] * per_column(w)) + epsilon(w))
    best = candidates[xp.argmin(largest(closeness, -1), axis=-1)]
    return masked(pencil.infinite.any(axis=-1) | (largest(w, -1) > epsilon(w) ** -0.25), best)


def _scaled(x: Array, factor: Array) -> Array:
    return None if x is None else x * per_batch(factor, x)


class _Standard:
    """The ordinary eigenproblem at a point, for the two matrices divided by their scales."""

    def __init__(self, name: str, backend: Backend, point: Point) -> None:
        xp, aux, (w, _, _) = backend.xp, point.aux, point.outputs
        pairs = zip(point.inputs, aux.scales, strict=True)
        a, b = (divided(backend, name, x, scale, aux.finite).astype(w.dtype) for x, scale in pairs)
        self.backend, self.shift = backend, per_matrix(aux.shift)
        self.c = b + self.shift * a
        unit = xp.broadcast_to(identity(a.shape[-1], a), a.shape)
        rows, columns = aux.balance
        balanced = backend.constant(self.c) * per_row(rows) * per_column(columns)
        inverse = lu_solve(backend, balanced, unit)
        bounded = xp.abs(inverse) < epsilon(a) ** -2
        self.inverse = masked(bounded, inverse) * per_row(columns) * per_column(rows)
        self.condition = largest(xp.where(bounded, inverse, epsilon(a) ** -2))
        self.m = self.solve(a)
        finite_w = _scaled(masked(~aux.infinite, w), aux.scales[1] / aux.scales[0])
        self.slope = masked(~aux.infinite, (1 + aux.shift[..., None] * finite_w) ** 2)

    def solve(self, rhs: Array, flip: bool = False) -> Array:
        c, inverse = (adjoint(x) if flip else x for x in (self.c, self.inverse))
        return self.backend.linear_solve(
            lambda x: c @ x,
            rhs,
            lambda b: (inverse @ b, None),
            lambda b: (adjoint(inverse) @ b, None),
        )[0]


@dataclass(frozen=True)
class GenEigRule(Rule):
    """Takes `a, b`, of one shape and dtype. `μ` is a hidden output, for second derivatives."""

    outputs = ("w", "v", "mu")
    values_output = "w"

    def _solved(
        self, backend: Backend, inputs: Arrays, vectors: bool
    ) -> tuple[Pencil, Array, tuple[Array, Array], Array]:
        """The normalised pencil, the true values, the scales, and whether all was finite."""
        (a_scale, a_finite), (b_scale, b_finite) = (scale_of(backend, x) for x in inputs)
        scales, finite = (a_scale, b_scale), a_finite & b_finite
        a, b = (divided(backend, self.name, *x, finite) for x in zip(inputs, scales, strict=True))
        pencil = generalized_eig(backend, a, b, tolerances(self.options, a.dtype).rank, vectors)
        w = backend.xp.where(pencil.infinite, np.inf, _scaled(pencil.w, a_scale / b_scale))
        pencil = pencil._replace(singular=pencil.singular & finite)
        return pencil, poisoned(backend, w, finite), scales, finite

    def _route(self, backend: Backend, *inputs: Array) -> tuple[Arrays, _Aux]:
        pencil, w, scales, finite = self._solved(backend, inputs, vectors=True)
        v, shift = pencil.v, _shift(backend, pencil)
        pivots, v = in_gauge(self.options, v)
        alpha = backend.xp.where(pencil.infinite, 1, pencil.w)
        mu = alpha / ((~pencil.infinite).astype(w.dtype) + shift[..., None] * alpha)
        outputs = w, poisoned(backend, v, finite), poisoned(backend, mu, finite)
        aux = scales, finite, shift, pencil.infinite, pivots, pencil.singular
        return outputs, _Aux(*aux, (pencil.rows, pencil.columns))

    def _values_route(self, backend: Backend, *inputs: Array) -> tuple[Array, Array]:
        pencil, w, _, _ = self._solved(backend, inputs, vectors=False)
        return w, pencil.singular

    def _lost_values(self, singular: Array) -> list[Finding]:
        size = singular.astype(np.float32)
        return [Finding.certain(self.name, LOST_VALUES, singular, size)] if self.checked else []

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, _Aux]:
        return backend.on_device(self._route, *inputs)

    def forward_values(self, backend: Backend, *inputs: Array) -> tuple[Array, list[Finding]]:
        w, singular = backend.on_device(self._values_route, *inputs)
        return w, self._lost_values(singular)

    def forward_findings(self, aux: _Aux) -> list[Finding]:
        return self._lost_values(aux.singular)

    def _parts(self, backend: Backend, point: Point) -> tuple[_Standard, Eigenpairs, Array | None]:
        standard, (_, v, mu) = _Standard(self.name, backend, point), point.outputs
        at = Factors(backend, tolerances(self.options, v.dtype), standard.m, (), None)
        # Rounding in the pencil reaches M through C⁻¹, which may be far larger than M.
        pairs = all_eigenpairs(at, mu, v, standard.condition, point.aux.balance[1])
        return standard, pairs, point.aux.pivots if self.options.fixgauge else None

    def _findings(
        self, standard: _Standard, arrays: Arrays, unit: Array, *checks: Check
    ) -> Findings:
        tol = tolerances(self.options, unit.dtype)
        judge = Judge(self.name, _OTHER_FORM, tol, arrays, floors(tol, unit))
        yield judge.excess(SINGULAR_PENCIL, masked(standard.condition * tol.rank > 1, judge.size))
        yield from all_of(*checks)(judge)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        xp, aux = backend.xp, point.aux
        if point.inputs[0].size == 0:
            return Derivative(tuple(map(xp.zeros_like, point.outputs)))
        standard, pairs, pivots = self._parts(backend, point)
        da, db = (_scaled(dx, 1 / scale) for dx, scale in zip(tangents, aux.scales, strict=True))
        dc = total(db, None if da is None else standard.shift * da)
        dm = standard.solve(total(da, -dc @ standard.m))
        (dmu, dv), check = push_pairs(pairs, pivots, dm)
        dw = _scaled(standard.slope * dmu, aux.scales[0] / aux.scales[1])

        def infinite(judge: Judge) -> Findings:
            yield judge.excess(INFINITE_VALUE, largest(masked(aux.infinite, dmu), -1))

        unit = xp.ones_like(aux.scales[0])
        findings = self._findings(standard, (da, db, dm), unit, check, infinite)
        return Derivative((dw, dv, dmu), findings)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`μ̄ = conj(1 + ρw)² w̄` and `V̄` give `M̄` by the rule of `eig`. With `Z = C⁻ᴴ M̄`,

        B̄ = C̄ = −Z Mᴴ,    Ā = Z + conj(ρ) C̄.
        """
        xp, aux, (w_bar, v_bar, mu_bar) = backend.xp, point.aux, cotangents
        if point.inputs[0].size == 0:
            return Derivative((None, None))
        standard, pairs, pivots = self._parts(backend, point)
        ratio = aux.scales[0] / aux.scales[1]
        unit = xp.ones_like(ratio)
        if w_bar is not None:
            unit = typical_loss(tolerances(self.options, ratio.dtype), ratio)
            w_bar = _scaled(w_bar, ratio)
            mu_bar = total(mu_bar, masked(~aux.infinite, conjugate(standard.slope) * w_bar))
        in_factors, check = pull_pairs(pairs, pivots, mu_bar, v_bar)
        m_bar = formed(in_factors)
        solved = standard.solve(m_bar, flip=True)
        c_bar = -solved @ adjoint(standard.m)
        bars = solved + conjugate(standard.shift) * c_bar, c_bar
        bars = bars if is_complex(point.inputs[0]) else (bars[0].real, bars[1].real)

        def infinite(judge: Judge) -> Findings:
            if w_bar is not None:
                # What a loss makes of an infinity is seldom finite.
                reach = xp.where(xp.isfinite(w_bar), xp.abs(w_bar), judge.size[..., None] + 1)
                yield judge.excess(INFINITE_VALUE, largest(masked(aux.infinite, reach), -1))

        gradients = (_scaled(bar, 1 / scale) for bar, scale in zip(bars, aux.scales, strict=True))
        findings = self._findings(standard, (mu_bar, v_bar), unit, infinite, check)
        return Derivative(tuple(gradients), findings)
