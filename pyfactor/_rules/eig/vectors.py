"""The eigendecomposition of a general matrix, `A V = V diag(w)`.

eigenbasis.py solves for the derivative; this adds the gauge and the checks.
"""

from dataclasses import dataclass
from functools import partial

from ..._algorithms.eigen import eig, general_values
from ..._algorithms.maps import LowRank
from ..._backends import Array, Backend
from ..._core.gauge import in_gauge, phase_cotangent, phase_drift
from ..._core.matrix import (
    column_products,
    largest,
    largest_part,
    masked,
    per_column,
    per_row,
    total,
)
from ..._core.spectrum import Resolution
from ..common.base import Arrays, Factors, MatrixRule, Named
from ..common.checks import Check, Findings, Judge, all_of
from ..common.clusters import all_pairs, variation_in_clusters
from ..common.problems import (
    CLUSTER_BASIS,
    CLUSTER_SPLIT,
    CLUSTER_VALUES,
    CUT,
    PHASE,
)
from .eigenbasis import Eigenbasis, Eigenpairs

OTHER_FORM = (
    "squareroot, logarithm, power or exponential for a function of the matrix, a truncation of "
    "eig_trunc that keeps only simple eigenvalues or, for a Hermitian matrix, eigh_subspace"
)


def all_eigenpairs(
    at: Factors, w: Array, v: Array, size: Array = 0, units: Array = None
) -> Eigenpairs:
    """`size` is what the matrix's rounding is relative to, if that is more than the matrix."""
    backend, xp = at.backend, at.backend.xp
    a, values, vectors = backend.constant((at.a, w, v))
    if units is not None:
        a = a / per_row(units) * per_column(units)
    # Rounding is relative to the matrix, which a nilpotent part makes larger than its values.
    size = xp.maximum(largest_part(a), size)
    resolution = Resolution(at.tol, xp.maximum(largest(values, -1), size))
    basis = Eigenbasis(backend, resolution, values, vectors, units)
    index = xp.broadcast_to(xp.arange(w.shape[-1]), w.shape)
    return Eigenpairs(backend, basis, at.a, w, v, index, index >= 0)


def tied_sides(pairs: Eigenpairs) -> tuple[Array, Array]:
    """The ties among the returned values, and those across the cut."""
    returned = per_row(pairs.own.any(axis=-1))
    return pairs.tied & returned, pairs.tied & ~returned


def push_pairs(pairs: Eigenpairs, pivots: Array | None, da: Array) -> tuple[Arrays, Check]:
    dw, dv, seen = pairs.push(da)
    if pivots is not None:
        dv = dv - pairs.v * phase_drift(pairs.v, pivots, dv)

    def check(judge: Judge) -> Findings:
        yield from seen.check(judge)
        excess = abs(seen.coordinates) + abs(per_row(pairs.slopes(da, seen)) - per_column(dw))
        sound = ~per_column(pairs.unreliable)
        for problem, tied in zip((CLUSTER_SPLIT, CUT), tied_sides(pairs), strict=True):
            yield judge.excess(problem, largest(masked(tied & sound, excess)))
        yield from pairs.check_reach(judge, judge.size[..., None])

    return (dw, dv), check


def pull_pairs(
    pairs: Eigenpairs, pivots: Array | None, w_bar: Array, v_bar: Array
) -> tuple[LowRank, Check]:
    """`Eigenpairs.pull`, which has the formula, for vectors in the gauge that `pivots` fix."""
    if v_bar is not None and pivots is not None:
        v_bar = v_bar + phase_cotangent(pivots, (pairs.v, v_bar))
    gradient, seen = pairs.pull(w_bar, v_bar)
    check = partial(_check_cotangents, pairs, pivots is None, w_bar, v_bar, seen.coordinates)
    return gradient, all_of(seen.check, check)


def _check_cotangents(
    pairs: Eigenpairs, free_phases: bool, w_bar: Array, v_bar: Array, overlap: Array, judge: Judge
) -> Findings:
    inside, across = (tied & ~per_column(pairs.unreliable) for tied in tied_sides(pairs))
    touched = total(
        None if v_bar is None else largest(v_bar, -2), None if w_bar is None else abs(w_bar)
    )
    yield from pairs.check_reach(judge, touched)
    if v_bar is not None:
        yield judge.excess(CLUSTER_BASIS, largest(masked(inside, overlap)))
        yield judge.excess(CUT, largest(masked(across, overlap)))
        if free_phases:
            yield judge.torque(PHASE, per_column(column_products(pairs.v, v_bar).imag))
    if w_bar is None:
        return
    yield judge.excess(CUT, largest(masked(across, per_column(w_bar))))
    if v_bar is None:
        everywhere = masked(pairs.own, per_column(w_bar)).sum(axis=-1)
        returned = pairs.own.any(axis=-1) & ~pairs.basis.defective[..., None]
        among = pairs.basis.tied & all_pairs(returned)
        yield judge.excess(CLUSTER_VALUES, variation_in_clusters(judge.tol, among, everywhere))
    else:
        # V Λ V⁻¹ sends no cotangent to V inside a cluster, so it looks just like a trace.
        yield judge.excess(CLUSTER_VALUES, largest(masked(inside, per_column(w_bar))))


@dataclass(frozen=True)
class EigRule(MatrixRule):
    kind = "eig"
    degrees = {"w": 1, "v": 0}
    values_output = "w"
    uses_matrix = True
    other_form = OTHER_FORM

    def factor(
        self, backend: Backend, a: Array, scale: Array, *hints: Array
    ) -> tuple[Arrays, Array]:
        w, v = eig(backend, a)
        pivots, v = in_gauge(self.options, v)
        return (w, v), pivots

    def values(self, backend: Backend, a: Array) -> Array:
        return general_values(backend, a)

    def _parts(self, at: Factors) -> tuple[Eigenpairs, Array | None]:
        return all_eigenpairs(at, *at.outputs), at.saved if self.options.fixgauge else None

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        return push_pairs(*self._parts(at), da)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """`Eigenpairs.pull` in eigenbasis.py has the formula."""
        return pull_pairs(*self._parts(at), bars.w, bars.v)
