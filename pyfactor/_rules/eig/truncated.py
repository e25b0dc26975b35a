"""Some eigenpairs of a general matrix, and on request their left vectors.

The left vectors `U` have `Aᴴ U = U conj(Λ)` and `Vᴴ U = 1`. They solve the adjoint system of
eigenbasis.py, with ones for the cotangent of the values. The tangent of `Vᴴ U = 1` fixes the part
of `dU` inside their span, and the adjoint system again fixes the rest. With `Π = 1 − V Uᴴ`,

    dU = Πᴴ Z − U dVᴴ U,    Z conj(Λ) − Aᴴ Z = Πᴴ dAᴴ U.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from ..._algorithms.maps import LowRank, adjoint_times
from ..._algorithms.truncated import Cut, Truncated
from ..._backends import Array, Backend
from ..._core.matrix import (
    adjoint,
    conjugate,
    largest,
    masked,
    per_column,
    per_row,
    reciprocal,
    squared,
    total,
)
from ..._core.options import tolerances
from ..._core.truncation import width
from ..common.base import Arrays, Factors, Named
from ..common.checks import Check, Findings, Judge, all_of
from ..common.problems import CUT, DISCARDED_CLUSTER
from ..common.truncated import TruncatedRule
from .eigenbasis import Eigenpairs
from .partial import SomeEigenpairs
from .vectors import OTHER_FORM, all_eigenpairs, pull_pairs, push_pairs, tied_sides


def _outside(pairs: Eigenpairs, u: Array, x: Array, flip: bool) -> tuple[Array, Check]:
    """`Π Z` for the solution `Z` whose right-hand side is `Π x`. With `flip`, its adjoint."""
    along, dual = (u, pairs.v) if flip else (pairs.v, u)
    (z, _), seen = pairs.solved(x - along @ (adjoint(dual) @ x), None, flip)

    def check(judge: Judge) -> Findings:
        yield from seen.check(judge)
        yield judge.excess(CUT, largest(masked(tied_sides(pairs)[1], seen.coordinates)))

    return z - along @ (adjoint(dual) @ z), check


@dataclass(frozen=True)
class KeptEigRule(TruncatedRule):
    """What the rules for a whole and for a partial spectrum share."""

    left: bool = False

    kind = "eig"
    other_form = OTHER_FORM

    @property
    def degrees(self) -> Mapping[str, float]:
        return {"w": 1, "v": 0, "error": 1, **self._hidden, **({"left": 0} if self.left else {})}

    @property
    def _hidden(self) -> Mapping[str, float]:
        return {}

    @abstractmethod
    def _kept(self, at: Factors) -> Eigenpairs:
        """The pairs that are returned."""

    def factor(self, backend: Backend, a: Array, scale: Array, *hints: Array) -> tuple[Arrays, Cut]:
        outputs, cut = super().factor(backend, a, scale, *hints)
        if not self.left:
            return outputs, cut
        tol = tolerances(self.options, a.dtype)
        pairs = self._kept(Factors(backend, tol, a, self.named((*outputs, None)), cut))
        (u, _), seen = pairs.solved(None, cut.kept.astype(pairs.w.dtype), flip=True)
        if seen.shortfall is not None:
            shortfall = backend.xp.maximum(cut.spectrum.shortfall, seen.shortfall)
            cut = cut._replace(spectrum=cut.spectrum._replace(shortfall=shortfall))
        return (*outputs, u), cut

    def _pivots(self, at: Factors) -> Array | None:
        return at.saved.pivots if self.options.fixgauge else None

    def _push_kept(self, at: Factors, pairs: Eigenpairs, da: Array) -> tuple[Arrays, Arrays, Check]:
        """`dw, dv`, then the tangent of the left vectors if there are any."""
        (dw, dv), check = push_pairs(pairs, self._pivots(at), da)
        if not self.left:
            return (dw, dv), (), check
        u = at.outputs.left
        z, outside = _outside(pairs, u, adjoint_times(da, u), flip=True)
        # Inside the span, Z is replaced by what `Vᴴ U = 1` demands.
        return (dw, dv), (z - u @ (adjoint(dv) @ u),), all_of(check, outside)

    def _pull_kept(self, at: Factors, pairs: Eigenpairs, bars: Named) -> tuple[LowRank, Check]:
        """`Ū` adds `−U Ūᴴ U` to `V̄`, and `U (Π Y)ᴴ` to `Ā`, where `Y Λ − A Y = Π Ū`."""
        w_bar, v_bar = (self.without_padding(at, bar) for bar in (bars.w, bars.v))
        u_bar = self.without_padding(at, bars.left) if self.left else None
        if u_bar is None:
            if w_bar is None and v_bar is None:
                return LowRank(0 * pairs.v, pairs.v), all_of()
            return pull_pairs(pairs, self._pivots(at), w_bar, v_bar)
        u = at.outputs.left
        y, outside = _outside(pairs, u, u_bar, flip=False)
        v_bar = total(v_bar, -u @ (adjoint(u_bar) @ u))
        gradient, check = pull_pairs(pairs, self._pivots(at), w_bar, v_bar)
        return gradient.plus(LowRank(u, y)), all_of(check, outside)


@dataclass(frozen=True)
class PartialEigRule(KeptEigRule):
    """For a `LinearMap`. The error would take all the values, so it is not known."""

    def arranged(self, backend: Backend, kept: Truncated) -> Arrays:
        return kept.values, kept.right, kept.error

    def _kept(self, at: Factors) -> Eigenpairs:
        exact = width(self.trunc, at.a.shape[-1])
        return SomeEigenpairs.at(at, self.resolution(at), at.outputs.w, at.outputs.v, exact)

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        moved, left, check = self._push_kept(at, self._kept(at), da)
        return (*moved, at.backend.xp.zeros_like(at.outputs.error), *left), check

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        return self._pull_kept(at, self._kept(at), bars)


@dataclass(frozen=True)
class TruncatedEigRule(KeptEigRule):
    """All values and vectors are hidden outputs, for the second derivative of the error."""

    @property
    def _hidden(self) -> Mapping[str, float]:
        return {"all_w": 1, "all_v": 0}

    def arranged(self, backend: Backend, kept: Truncated) -> Arrays:
        spectrum = kept.cut.spectrum
        return kept.values, kept.right, kept.error, spectrum.values, spectrum.right

    def _parts(self, at: Factors) -> tuple[Eigenpairs, Eigenpairs]:
        own, cut = at.outputs, at.saved
        whole = all_eigenpairs(at, own.all_w, own.all_v)
        return Eigenpairs(at.backend, whole.basis, at.a, own.w, own.v, cut.index, cut.kept), whole

    def _kept(self, at: Factors) -> Eigenpairs:
        return self._parts(at)[0]

    @staticmethod
    def _error_weights(at: Factors, whole: Eigenpairs) -> Array:
        """The gradient of the error `E` with respect to all values: `w/E` at those discarded."""
        lost = masked(at.saved.discarded, whole.w)
        present = (~whole.basis.resolution.is_zero(lost)).any(axis=-1, keepdims=True)
        weight = at.backend.xp.where(present, squared(lost).sum(axis=-1, keepdims=True), 1)
        return lost * reciprocal(at.backend.xp.sqrt(weight), present)

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        kept, whole = self._parts(at)
        all_dw, all_dv, _ = whole.push(da)
        error = (conjugate(self._error_weights(at, whole)) * all_dw).real.sum(axis=-1)
        moved, left, check = self._push_kept(at, kept, da)
        return (*moved, error, all_dw, all_dv, *left), check

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`Ā` is the pullback of the kept pairs, plus `w̄ = Ē w/E` at the discarded values."""
        (kept, whole), all_w_bar = self._parts(at), bars.all_w
        gradient, check = self._pull_kept(at, kept, bars)
        if bars.error is not None:
            weights = self._error_weights(at, whole) * bars.error[..., None]
            all_w_bar = total(all_w_bar, weights)
            check = all_of(check, partial(self._check_error, at, whole, weights, bars.error))
        if all_w_bar is not None or bars.all_v is not None:
            gradient = gradient.plus(whole.pull(all_w_bar, bars.all_v)[0])
        return gradient, check

    @staticmethod
    def _check_error(
        at: Factors, whole: Eigenpairs, weights: Array, error_bar: Array, judge: Judge
    ) -> Findings:
        discarded = at.saved.discarded
        # Even a defective zero, whose weight vanishes: it moves as the root of a perturbation.
        yield from whole.check_reach(judge, masked(discarded, error_bar[..., None]))
        across = whole.tied & per_row(~discarded)
        yield judge.excess(CUT, largest(masked(across, per_column(weights))))
        repeated = (discarded & ~whole.simple).any(axis=-1)
        yield judge.excess(DISCARDED_CLUSTER, masked(repeated, largest(weights, -1)))
