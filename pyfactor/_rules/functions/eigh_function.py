"""A function of a Hermitian matrix, `f(A) = V f(w) Vᴴ`.

In the fixed eigenbasis, with `T = VᴴδA V` and the divided differences of `f`,

    Vᴴ f(A + δA) V = diag f(w) + f[wᵢ,wⱼ] Tᵢⱼ + Σₖ f[wᵢ,wₖ,wⱼ] Tᵢₖ Tₖⱼ + O(T³).

The rule differentiates this expansion. `T` is a hidden output: zero, with the tangent `VᴴdA V`.
No vector is ever differentiated, so no gap is divided by, at first or second order.

Reference, for the first order: `_matfun_frechet` in ChainRules.jl, in the file symmetric.jl.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..._backends import Array, Backend, complex_dtype
from ..._core.matrix import (
    adjoint,
    conjugate,
    diagonal,
    diagonal_matrix,
    epsilon,
    hermitian_part,
    inverse_size,
    is_complex,
    largest,
    masked,
    namespace,
    per_column,
    real_dtype,
    total,
)
from ..._core.options import tolerances
from ..common.base import Arrays, Derivative, Point, Rule
from ..common.checks import Findings, Judge
from ..common.clusters import all_pairs
from ..common.noise import floors
from ..common.problems import NOT_ELEMENTWISE, ROUGH_FUNCTION
from ..eigh.vectors import EighRule
from .divided_differences import DividedDifferences

Parametrised = Callable[[Array, Arrays], Array]

NO_THIRD_ORDER = (
    "eigh_function has derivatives in the matrix up to second order; for higher ones apply the "
    "function to the values from eigh_full, which must then be distinct"
)


def _couples_values(f: Callable[[Array], Array], w: Array) -> Array:
    """Whether moving every second value changes `f` at those that stay."""
    xp, top = namespace(w), largest(w, -1)[..., None]
    step, odd, before = 0.01 * (top + (top == 0)), xp.arange(w.shape[-1]) % 2 == 1, f(w)
    after = xp.where(odd, f(xp.where(odd, w, w - step)), f(xp.where(odd, w + step, w)))
    finite = xp.isfinite(before)
    allowed = epsilon(w) ** 0.5 * largest(masked(finite, before), -1)[..., None]
    return (finite & ~(xp.abs(after - before) <= allowed)).any(axis=-1)


@dataclass(frozen=True)
class EighFunctionRule(Rule):
    """Takes `a` and the parameters of `f(x, parameters)`."""

    f: Parametrised
    derivative: Parametrised | None

    outputs = ("result", "t")

    def _apply(self, backend: Backend, g: Parametrised, x: Array, parameters: Arrays) -> Array:
        y = backend.xp.asarray(g(x, parameters))
        if y.shape not in (x.shape, ()):
            raise ValueError(
                f"{self.name}: f and derivative must act elementwise, but values of shape "
                f"{x.shape} gave shape {y.shape}"
            )
        dtype = complex_dtype(x.dtype) if is_complex(y) else x.dtype
        return backend.xp.broadcast_to(y, x.shape).astype(dtype)

    def _differences(self, backend: Backend, w: Array, parameters: Arrays) -> DividedDifferences:
        if self.derivative is None and not backend.differentiates:
            raise TypeError(
                f"{self.name}: on NumPy and CuPy arrays the derivative of f must be given, as in "
                "eigh_function(a, np.sin, derivative=np.cos)"
            )

        def f(x: Array) -> Array:
            return self._apply(backend, self.f, x, parameters)

        def slope(x: Array) -> Array:
            if self.derivative is None:
                return backend.jvp(f, x, backend.xp.ones_like(x))
            return self._apply(backend, self.derivative, x, parameters)

        return DividedDifferences(backend, f, slope, w)

    def _first(self, backend: Backend, w: Array, parameters: Arrays) -> Array:
        table = self._differences(backend, w, parameters).first
        return masked(backend.xp.isfinite(table), table)

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Arrays]:
        (w, v), _ = EighRule(self.name, self.options).forward(backend, inputs[0])
        values = self._apply(backend, self.f, w, inputs[1:])
        return ((v * per_column(values)) @ adjoint(v), backend.xp.zeros_like(v)), (w, v)

    def is_checked_for(self, moving: Sequence[bool]) -> bool:
        return self.checked and moving[0]  # The parameters alone move no eigenvalue.

    def moves(self, tangents: Sequence[bool], outputs: int) -> tuple[bool, ...]:
        return True, tangents[0]

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return (None, *inputs[1:])

    def _findings(self, backend: Backend, point: Point, block: Array | None) -> Findings:
        """Does `block` reach values at which `f` jumps, kinks or has an infinite slope?"""
        if block is None:
            return
        (w, _), xp, tol = point.aux, backend.xp, tolerances(self.options, real_dtype(block))
        table = self._differences(backend, w, backend.constant(point.inputs[1:]))
        blur = tol.rank * largest(w, -1)[..., None]
        blur = xp.maximum(blur, np.finfo(w.dtype).tiny ** 0.5 * (blur == 0)).astype(w.dtype)
        below, above = table.slope(w - blur), table.slope(w + blur)
        steep = xp.maximum(xp.abs(below), xp.abs(above))
        typical = largest(masked(xp.isfinite(table.first), table.first))[..., None]
        rise, height = table.f(w + blur) - table.f(w - blur), largest(table.f(w), -1)[..., None]
        smooth = xp.abs(above - below) <= 0.1 * xp.maximum(typical, tol.eps * (typical == 0))
        smooth = smooth & (xp.abs(rise) <= 4 * blur * steep + tol.eps**0.5 * height + blur)
        rough = (all_pairs(~smooth) | ~xp.isfinite(table.first)) & all_pairs(xp.isfinite(w))
        top = largest(w, -1)
        noise = floors(tol, xp.minimum(top, inverse_size(top)))
        judge = Judge(self.name, "", tol, [block], noise)
        yield judge.excess(ROUGH_FUNCTION, largest(masked(rough, block)))
        yield judge.whenever(NOT_ELEMENTWISE, _couples_values(table.f, w))

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        (w, v), (result, zero), parameters = point.aux, point.outputs, point.inputs[1:]
        inner, block = None, None
        if tangents[0] is not None:
            block = adjoint(v) @ hermitian_part(tangents[0]) @ v

            def curved(t: Array, block: Array, w: Array, parameters: Arrays) -> Array:
                return self._differences(backend, w, parameters).second(t, block)

            inner = self._first(backend, w, parameters) * block
            inner = inner + backend.next_order(curved, inner, zero, block, w, parameters)
        if any(tangent is not None for tangent in tangents[1:]):
            moved = tuple(
                backend.xp.zeros_like(p) if dp is None else dp
                for p, dp in zip(parameters, tangents[1:], strict=True)
            )

            def mixed(t: Array, w: Array, parameters: Arrays, moved: Arrays) -> Array:
                return t * backend.jvp(lambda p: self._first(backend, w, p), parameters, moved)

            values = backend.jvp(lambda p: self._apply(backend, self.f, w, p), parameters, moved)
            direct = diagonal_matrix(values).astype(result.dtype)
            inner = total(
                inner, direct, backend.next_order(mixed, direct, zero, w, parameters, moved)
            )
        return Derivative((v @ inner @ adjoint(v), block), self._findings(backend, point, block))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """The first order multiplies entry by entry, so with `F̄` the cotangent of `f(A)`,

        Ā = herm(V (conj(f[wᵢ,wⱼ]) ∘ VᴴF̄V) Vᴴ).
        """
        (w, v), (_, zero), parameters = point.aux, point.outputs, point.inputs[1:]
        (result_bar, block_bar), inner = cotangents, None
        parameters_bar: Arrays = (None,) * len(parameters)
        if result_bar is not None:
            inner = adjoint(v) @ result_bar @ v

            def curved(t: Array, inner: Array, w: Array, parameters: Arrays) -> Array:
                table = self._differences(backend, w, parameters)
                return conjugate(table.second(conjugate(t), conjugate(inner)))

            linear = conjugate(self._first(backend, w, parameters)) * inner
            block_bar = total(
                block_bar, linear, backend.next_order(curved, linear, zero, inner, w, parameters)
            )
            if parameters:
                parameters_bar = self._pull_parameters(backend, point, inner)
        gradient = hermitian_part(v @ block_bar @ adjoint(v))
        gradient = gradient if is_complex(v) else gradient.real
        return Derivative((gradient, *parameters_bar), self._findings(backend, point, inner))

    def _pull_parameters(self, backend: Backend, point: Point, inner: Array) -> Arrays:
        w, zero, parameters = point.aux[0], point.outputs[1], point.inputs[1:]
        complex_values = is_complex(self._apply(backend, self.f, w, parameters))

        def matching(bar: Array) -> Array:
            return bar if complex_values else bar.real

        def mixed(t: Array, inner: Array, w: Array, parameters: Arrays) -> Arrays:
            bar = matching(conjugate(t) * inner)
            return backend.vjp(lambda p: self._first(backend, w, p), parameters, bar)

        direct = backend.vjp(
            lambda p: self._apply(backend, self.f, w, p), parameters, matching(diagonal(inner))
        )
        later = backend.next_order(mixed, direct, zero, inner, w, parameters)
        return tuple(x + y for x, y in zip(direct, later, strict=True))
