"""A truncated form of an operator or a product: the rule for one matrix, on a `LinearMap`.

That rule gives `Ā` as a product of thin factors, which the `Chain` turns into the gradients of its
arrays. In forward mode, the chain's tangent is a map too. So no m×n array is ever made.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from ..._algorithms.bonds import Bonds, ByFactor
from ..._algorithms.chains import BoundChain, Chain
from ..._algorithms.maps import LinearMap, LowRank, frozen
from ..._algorithms.probe import FLAWS
from ..._algorithms.truncated import Cut
from ..._backends import Array, Backend
from ..._core.errors import PyfactorWarning
from ..._core.matrix import (
    adjoint,
    conjugate,
    epsilon,
    largest,
    noise,
    norm,
    per_column,
    per_matrix,
    reciprocal,
    total,
)
from ..._core.options import tolerances
from ..._core.warnings import Finding, Problem
from ..common.base import Arrays, Derivative, Factors, MatrixRule, Named, Point, Scaled
from ..common.checks import Check, Findings, Judge, all_of
from ..common.noise import floors
from ..common.problems import UNCONVERGED_FACTORS
from ..common.scaling import poisoned, scale_of
from ..common.truncated import TruncatedRule
from .spare import with_spare

_FLAWED = [
    Problem("bad_operator", PyfactorWarning, f"the result is NaN: by a relative {{size}}, {flaw}")
    for flaw in FLAWS
]
_UNCONVERGED = UNCONVERGED_FACTORS._replace(
    text="the solver stopped at a relative residual of {size} without showing a gap at the cut. "
    "Raise max_products, or residual_tol. If values crowd at the cut, keep another number."
)


def _hermitian_part(a: LinearMap) -> LinearMap:
    """For derivatives, which may leave the Hermitian matrices. The solvers do with `a` itself."""

    def times(x: Array) -> Array:
        return (a.times(x) + a.adjoint_times(x)) * 0.5

    return replace(a, times=times, adjoint_times=times)


@dataclass(frozen=True)
class OperatorRule(MatrixRule):
    """Takes the arrays of the `chain`, then what the `Probe` found, and then any guess.

    Where the error is not known, that output holds the largest magnitude in its place.
    """

    single: TruncatedRule
    chain: Chain

    @property
    def degrees(self) -> Mapping[str, float]:
        return self.single.degrees

    @property
    def other_form(self) -> str:
        return self.single.other_form

    @property
    def knows_the_error(self) -> bool:
        return self.single.route.knows_the_error(self.chain)

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return tuple(x if i < self.chain.count else None for i, x in enumerate(inputs))

    def discrete(self, aux: Scaled) -> dict[str, Array]:
        return self.single.discrete(aux._replace(saved=aux.saved[0]))

    def forward_findings(self, aux: Scaled) -> list[Finding]:
        cut, flaws = aux.saved
        sizes = [(problem, flaws[..., i]) for i, problem in enumerate(_FLAWED)]
        sizes.append((_UNCONVERGED, cut.spectrum.shortfall))
        found = [Finding.certain(self.name, problem, size > 0, size) for problem, size in sizes]
        return found if self.checked else []

    def factor(self, backend: Backend, a: Array, scale: Array, *hints: Array) -> tuple[Arrays, Cut]:
        outputs, cut = self.single.factor(backend, a, scale, *hints)
        if not self.knows_the_error:
            outputs = self.named(outputs)._replace(error=self.single.route.top(cut.spectrum))
        return tuple(outputs), cut

    def _route(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Scaled]:
        arrays, (size, flaws, *guess) = inputs[: self.chain.count], inputs[self.chain.count :]
        scale, finite = scale_of(backend, per_matrix(size))
        finite = backend.xp.asarray(finite) & (largest(flaws, -1) == 0)
        # A flawed operator becomes zero, so that no solver works on it in vain.
        a = self.chain.bound(arrays, reciprocal(scale, finite))
        outputs, cut = self.factor(backend, a, scale, *guess)
        solved = finite & ~backend.xp.isnan(cut.spectrum.values).any(axis=-1)
        outputs = tuple(poisoned(backend, x, solved) for x in self._rescaled(outputs, scale, 1))
        return outputs, Scaled(scale, finite, (cut, flaws))

    def _factors(self, backend: Backend, point: Point) -> Factors:
        scale, finite, (cut, _) = point.aux
        a: LinearMap = self.chain.bound(point.inputs[: self.chain.count], reciprocal(scale, finite))
        tol, outputs = tolerances(self.options, a.dtype), self._rescaled(point.outputs, scale, -1)
        if backend.can_raise and not self.chain.is_dense:
            self._require_unchanged(backend, frozen(a), cut)
        a = _hermitian_part(a) if self.single.hermitian else a
        return Factors(backend, tol, a, self.named(outputs), cut)

    def _require_unchanged(self, backend: Backend, a: LinearMap, cut: Cut) -> None:
        """An eager library calls the user's function again, long after the forward pass."""
        (left, values, right), top = cut.spectrum[:3], self.single.route.top(cut.spectrum)
        expected = (right if left is None else left)[..., :1] * per_column(values[..., :1])
        allowed = top * (16 * epsilon(a) ** 0.5 + 4 * cut.spectrum.residual)
        if backend.any(norm(a @ right[..., :1] - expected) > allowed):
            raise RuntimeError(
                f"{self.name}: the operator has changed since the forward pass. If its function "
                "reads a variable that is set again, as in a loop, pass that among the params"
            )

    def _error_gradient(self, at: Factors, weight: Array) -> Any:
        """`weight A⊥/E`, or 0 if the error `E` is rounding. For an SVD, it is `ByFactor`."""
        own, a, resolution = at.outputs, cast(BoundChain, at.a), self.single.resolution(at)
        is_noise = resolution.is_zero(at.backend.constant(own.error)[..., None] / 4)[..., 0]
        weight = weight * reciprocal(own.error, ~is_noise)
        if self.single.hermitian:
            vectors = own.v if "v" in self.outputs else own.p
            return a.outside(vectors, vectors).times(weight).hermitian_part()
        u, v, nonzero = own.u, adjoint(own.vh), at.saved.kept & ~resolution.is_zero(at.saved.values)
        bonds = Bonds.of(a.chain, a.arrays, u, v, nonzero)
        return bonds.outside_gradient(a.outside(u, v).times(weight))

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        at, spare = with_spare(self.single, at)
        tangents, check = self.single.push(at, _hermitian_part(da) if self.single.hermitian else da)
        if self.knows_the_error:
            bars = self._of_arrays(at.a.arrays, self._error_gradient(at, 1))
            pairs = zip(bars, da.tangents, strict=False)
            terms = (
                (conjugate(x) * dx).real.sum(axis=(-2, -1)) for x, dx in pairs if dx is not None
            )
            error = total(at.backend.xp.zeros_like(at.outputs.error), *terms)
            tangents = self.named(tangents)._replace(error=error)
        return tuple(tangents), all_of(spare, check)

    def pull(self, at: Factors, bars: Named) -> tuple[Any, Check]:
        at, spare = with_spare(self.single, at)
        bars = bars if self.knows_the_error else bars._replace(error=None)
        gradient, check = self.single.pull(at, bars)
        if bars.error is not None:
            gradient = gradient.plus(self._error_gradient(at, bars.error))
        return gradient, all_of(spare, check)

    def _of_arrays(self, arrays: Arrays, gradient: LowRank | ByFactor) -> list[Array]:
        if isinstance(gradient, ByFactor):
            return self.chain.pulled_each(arrays, gradient.parts)
        return self.chain.pulled(arrays, gradient)

    def push_map(self, backend: Backend, point: Point, tangent: Any) -> Derivative:
        """As `pushforward`, for the tangent of the whole matrix, as the one map in a tuple."""
        (da,), scale, at = tangent, point.aux.scale, self._factors(backend, point)
        pushed, check = self.push(at, da)

        def findings() -> Findings:
            # Its size is judged on the computed vectors, and on a random one.
            right = at.saved.spectrum.right
            random = 0 * right[..., :1] + noise(right.shape[-2], 1, right) / right.shape[-2] ** 0.5
            sizes = [da @ backend.xp.concatenate([right, random], axis=-1)]
            unit = floors(at.tol, backend.xp.minimum(scale, 1))
            yield from check(Judge(self.name, self.other_form, at.tol, sizes, unit))

        return Derivative(self._rescaled(pushed, scale, 1, -1), findings())

    def pull_map(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """As `pullback`, for the gradient of the whole matrix, as a `LowRank`."""
        gradient, findings = self._pulled(backend, point, cotangents)
        return Derivative(gradient.whole if isinstance(gradient, ByFactor) else gradient, findings)

    def _pulled(self, backend: Backend, point: Point, cotangents: Arrays) -> tuple[Any, Findings]:
        scale, at = point.aux.scale, self._factors(backend, point)
        bars = self._rescaled(cotangents, scale, 1, -1)
        gradient, check = self.pull(at, self.named(bars))

        def findings() -> Findings:
            yield from check(
                Judge(self.name, self.other_form, at.tol, bars, self.loss_noise(at, bars, scale))
            )

        return gradient, findings()

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        da = self.chain.tangent(point.inputs, tangents, point.aux.scale)
        return self.push_map(backend, point, (da,))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        gradient, findings = self._pulled(backend, point, cotangents)
        bars = self._of_arrays(point.inputs[: self.chain.count], gradient)
        return Derivative((*bars, *[None] * (len(point.inputs) - len(bars))), findings)
