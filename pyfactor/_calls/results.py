"""What the public functions return."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._algorithms.fixed_point import FixedPointInfo
from .._backends import Array, Backend, backend_of
from .._core.libraries import uncompiled
from .._core.matrix import largest
from .._core.options import Options, tolerances
from .._core.warnings import Finding, call_site
from .._rules.common.problems import CLUSTER_SPLIT, worded
from .._rules.common.running import linearise, runner_of
from .._rules.eigh.block_values import BlockValuesRule


@dataclass(frozen=True, repr=False)
class TruncationInfo:
    """What a truncation did: a pytree, read by attribute, with one entry for each matrix.

    Attributes:
        rank: How many values were kept, or null vectors found. Everything past it is exactly zero.
        error: The 2-norm of the discarded values. Differentiable, with derivative 0 at 0.
            `None` for an operator.
        values: The kept values `[..., k]`, differentiated as by `svd_vals` or `eigh_vals`.
        partial: Whether the result came from the partial solver.
        products: How many products of the matrix with a block of vectors that solver took.
        residual: The largest residual that it left, over the largest value; otherwise 0.

    >>> info = pf.svd_trunc(jnp.diag(jnp.array([2.0, 1.0])), 1).info
    >>> int(info.rank), float(info.error), info.values.tolist()
    (1, 1.0, [2.0])
    """

    rank: Array
    error: Array
    partial: Array
    products: Array
    _values: Array
    # A subspace form keeps its block, so that only code that reads `values` can be warned.
    _block: Array = None
    _splitting: Array = None
    _kept: Array = None  # How many of the values are no padding, where `rank` is not that.
    _rule: BlockValuesRule | None = field(default=None, metadata={"static": True})
    residual: Array = None
    _top: Array = None  # Where there is no `error`, this sets the scale of the rounding.

    @property
    @uncompiled
    def values(self) -> Array:
        rule = self._rule
        if rule is None or not rule.checked or not hasattr(self._block, "dtype"):
            return self._values
        backend = backend_of(self._block)
        return backend.returned(backend.adopted(rule.name, self)._checked_values(rule))

    @property
    def _is_tangent(self) -> bool:
        """Whether the types show that. JAX's tangent of an integer has a dtype of its own."""
        return self.rank is None or getattr(self.rank.dtype, "kind", "") == "V"

    def _checked_values(self, rule: BlockValuesRule) -> Array:
        backend, site = backend_of(self._block), np.int32(call_site())
        # PyTorch's tangent of an integer is an ordinary 0, so any of its infos may be a tangent.
        in_doubt = backend.differentiates and backend.can_raise
        if in_doubt:
            backend.on_device(partial(_check_tangent, rule, site), self._splitting, self._block)
        elif self._is_tangent:
            _check_tangent(rule, site, backend, self._splitting, self._block)
        if self._is_tangent or not backend.is_symbolic(self._block):
            return self._values
        kept = self.rank if self._kept is None else self._kept
        inputs = (
            self._block,
            kept,
            backend.constant(self._top if self.error is None else self.error),
        )
        watched = runner_of(self._block).compiled(_watched_values, static=1)
        values = watched(replace(rule, watch_tangents=True), inputs, site)
        return backend.xp.where(kept[..., None] > 0, values, self._values) if in_doubt else values

    def _trimmed(self, k: int) -> "TruncationInfo":
        block, splitting = (
            x if x is None else x[..., :k, :k] for x in (self._block, self._splitting)
        )
        return replace(self, _values=self._values[..., :k], _block=block, _splitting=splitting)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the rule as plain data, so that it names no private class."""
        return {**vars(self), "_rule": self._rule and asdict(self._rule)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rule = state["_rule"]
        if isinstance(rule, dict):  # Version 0.1.0 stored the rule itself.
            rule = BlockValuesRule(**{**rule, "options": Options(**rule["options"])})
        vars(self).update(state, _rule=rule)
        # Nor had it a residual. Without one, an old result could not start a loop over new ones.
        if "residual" not in state and self.rank is not None:
            vars(self)["residual"] = abs(0 * self.error)

    def __repr__(self) -> str:
        return (
            f"TruncationInfo(rank={self.rank!r}, error={self.error!r}, values={self._values!r}, "
            f"partial={self.partial!r}, products={self.products!r}, residual={self.residual!r})"
        )


def _check_tangent(
    rule: BlockValuesRule, site: Array, backend: Backend, splitting: Array, block: Array
) -> None:
    """The values in the tangent of an info are wrong if it splits a cluster."""
    excess, size = largest(splitting.ravel(), -1), largest(block.ravel(), -1)
    tol = tolerances(rule.options, size.dtype)
    raised, problem = excess > tol.gauge * size, worded(CLUSTER_SPLIT, rule.other_form, tol)
    backend.warn([Finding.certain(rule.name, problem, raised, excess / (size + ~raised))], site)


def _watched_values(rule: BlockValuesRule, inputs: tuple[Array, ...], site: Array) -> Array:
    return linearise(rule, inputs, site).outputs[0]


class QR(NamedTuple):
    q: Array
    r: Array


class SVD(NamedTuple):
    u: Array
    s: Array
    vh: Array


class Eigen(NamedTuple):
    w: Array
    v: Array


class TruncatedSVD(NamedTuple):
    u: Array
    s: Array
    vh: Array
    info: TruncationInfo


class TruncatedEigen(NamedTuple):
    w: Array
    v: Array
    info: TruncationInfo


class TwoSidedEigen(NamedTuple):
    w: Array
    v: Array
    left: Array
    info: TruncationInfo


class Projectors(NamedTuple):
    p: Array
    q: Array
    info: TruncationInfo


class FixedPoint(NamedTuple):
    x: Any
    info: FixedPointInfo


class MatchInfo(NamedTuple):
    phase: Array
    residual: Array


class GaugeMatch(NamedTuple):
    g: Any
    info: MatchInfo


class Split(NamedTuple):
    left: Array
    right: Array
    info: TruncationInfo


class Subspace(NamedTuple):
    p: Array
    b: Array
    info: TruncationInfo


class LeftOrth(NamedTuple):
    v: Array
    c: Array


class RightOrth(NamedTuple):
    c: Array
    vh: Array


class LeftPolar(NamedTuple):
    w: Array
    p: Array


class RightPolar(NamedTuple):
    p: Array
    wh: Array


class PivotedQR(NamedTuple):
    q: Array
    r: Array
    perm: Array


class LQ(NamedTuple):
    l: Array
    q: Array


class TruncatedNull(NamedTuple):
    basis: Array
    info: TruncationInfo


class Schur(NamedTuple):
    t: Array
    z: Array
    w: Array
