"""The checks that the vector forms share: what happens inside a cluster of equal values.

With `K = VᴴV̄`, an anti-Hermitian part of `K` inside a cluster is dependence on the gauge. Value
cotangents that differ there, or Hermitian entries of `K` while the values are used, mean that the
off-diagonal entries of a matrix-valued `dS` matter, which a vector of values cannot carry.

A mask of ties or zeros is `None` where it is known to be empty, and then nothing is checked.
"""

from collections.abc import Callable

from ..._algorithms.fallback import may_hold
from ..._backends import Array, backend_of
from ..._core.matrix import (
    antihermitian_part,
    diagonal,
    epsilon,
    hermitian_part,
    inverse_size,
    is_complex,
    largest,
    masked,
    namespace,
    off_diagonal,
    per_column,
    per_row,
    reciprocal,
    total,
)
from ..._core.options import Tolerances
from .checks import Findings, Judge
from .problems import (
    CLUSTER_BASIS,
    CLUSTER_SPLIT,
    CLUSTER_VALUES,
    NEAR_TIES,
    NEAR_TIES_TWICE,
    NULL_VECTORS,
    PHASE,
)

# On a GPU each branch waits for its predicate.
_WORTH_A_BRANCH = 512**2


def unless_empty(mask: Array) -> Array | None:
    return mask if may_hold(mask) else None


def all_pairs(kept: Array) -> Array:
    return per_row(kept) & per_column(kept)


def distinct_pairs(kept: Array) -> Array:
    return all_pairs(kept) & off_diagonal(kept.shape[-1], kept)


def _pairwise_largest(x: Array) -> Array:
    return namespace(x).maximum(per_row(x), per_column(x))


def _on_pairs(judge: Judge, pairs: Array, excess: Callable[[], Array]) -> Array:
    """`excess()`, which counts only on the `pairs`. Most large spectra have none."""
    return excess() if pairs.size < _WORTH_A_BRANCH else judge.if_any(pairs, excess)


def variation_in_clusters(tol: Tolerances, tied: Array, x: Array) -> Array:
    """How much `x` varies inside the clusters, beyond what a smooth function of near-ties would."""
    xp = namespace(x)
    slack = 8 * tol.degeneracy * _pairwise_largest(xp.abs(x))
    return largest(masked(tied, xp.maximum(xp.abs(per_row(x) - per_column(x)) - slack, 0)))


def check_splitting(judge: Judge, tied: Array | None, block: Array) -> Findings:
    """Forward mode: is the tangent's `block` a multiple of the identity on every cluster?"""
    if tied is None:
        return
    uneven = variation_in_clusters(judge.tol, tied, diagonal(block))
    yield judge.excess(
        CLUSTER_SPLIT, namespace(block).maximum(largest(masked(tied, block)), uneven)
    )


def check_phases(judge: Judge, overlap: Array) -> Findings:
    if is_complex(overlap):
        yield judge.torque(PHASE, per_column(diagonal(overlap).imag))


def check_null_vectors(
    judge: Judge, null: Array | None, u_overlap: Array | None, v_overlap: Array | None
) -> Findings:
    """At zero singular values, left and right vectors turn and change sign independently."""
    if null is None:
        return
    overlaps = backend_of(null).constant([x for x in (u_overlap, v_overlap) if x is not None])

    def excess() -> Array:
        turning = sum(largest(masked(null, antihermitian_part(x))) for x in overlaps)
        if len(overlaps) == 1:
            return turning
        paired = namespace(null).minimum(abs(overlaps[0]), abs(overlaps[1]).swapaxes(-1, -2))
        return turning + largest(masked(null, paired))

    yield judge.excess(NULL_VECTORS, _on_pairs(judge, null, excess))


def check_clusters(
    judge: Judge, tied: Array | None, overlap: Array | None, values_bar: Array | None
) -> Findings:
    """Reverse mode, for Hermitian problems and the SVD. `overlap` is `K`."""
    if tied is None:
        return
    xp, tol = namespace(tied), judge.tol
    k, values_bar = backend_of(tied).constant((overlap, values_bar))

    def turning() -> Array:
        return largest(masked(tied, antihermitian_part(k)))

    def lost() -> Array:
        excess = variation_in_clusters(tol, tied, values_bar) - tol.gauge * judge.size
        if k is None:
            return excess
        # Against each column's own size: on a graded spectrum, K is as small as the values are.
        allowed = tol.gauge * _pairwise_largest(largest(k, -2))
        mixing = xp.maximum(xp.abs(hermitian_part(k)) - allowed, 0)
        return xp.maximum(excess, largest(masked(tied, mixing)))

    if k is not None:
        yield judge.excess(CLUSTER_BASIS, _on_pairs(judge, tied, turning))
    if values_bar is not None:
        yield judge.excess(CLUSTER_VALUES, _on_pairs(judge, tied, lost), tolerance=tol.strict)


def best_inverse_gaps(
    values: Array, inverse: Array, tied: Array | None, overlap: Array, values_bar: Array | None
) -> Array:
    """`inverse`, with `1/gap` also at the ties where leaving it out is known to be wrong.

    A loss that uses two tied values and mixes their vectors, as `u·s·vh` does, has a part of its
    gradient in `K/gap`, and `check_clusters` warns of that. Still, the quotient is only off by
    `eps/gap`, which in a dense spectrum is far better than dropping it. For any other loss the
    anti-Hermitian part of `K` is rounding, which must not be divided, and dropping it is exact.
    """
    if values_bar is None or tied is None:
        return inverse
    xp, eps, gaps = namespace(values), epsilon(values), per_column(values) - per_row(values)
    size = _pairwise_largest(largest(overlap, -2))
    mixed = xp.abs(hermitian_part(overlap)) > eps**0.5 * size
    mixed &= xp.abs(antihermitian_part(overlap)) > 8 * eps * size
    used = _pairwise_largest(xp.abs(values_bar)) > 0
    divisible = xp.abs(gaps) > 8 * eps * _pairwise_largest(xp.abs(values)) + eps**2
    return inverse + reciprocal(gaps, tied & mixed & used & divisible)


def check_near_ties(
    judge: Judge, top: Array, overlap: Array, inverse_gaps: Array, *gradient: Array | None
) -> Findings:
    """Reverse mode, between values that are close but count as different.

    The rounding in `K` is divided by their gap, once for each order. That matters if the loss is
    smooth across the gap, so that the parts of the `gradient` are far smaller than `K/gap`.
    """
    columns = largest(overlap, -2)
    terms = largest(columns * largest(inverse_gaps, -2), -1)
    size = largest(columns, -1) * inverse_size(top)
    size = total(size, *(largest(part) for part in gradient if part is not None))
    error, tolerance = judge.tol.eps * terms, 100 * judge.tol.gauge
    yield judge.excess(NEAR_TIES, error, size=size, tolerance=tolerance)
    error = error * (terms * inverse_size(size))
    yield judge.excess(NEAR_TIES_TWICE, error, size=size, tolerance=tolerance)
