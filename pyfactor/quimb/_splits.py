"""Stand-ins for quimb's split drivers, with their signatures. Each returns `left, s, right`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from .._api import eigh, svd
from .._backends import Array, backend_of
from .._calls.layouts import Layout
from .._calls.plan import PLANNERS, Plan
from .._calls.results import QR, TruncationInfo
from .._calls.validation import as_array, as_matrix
from .._core.errors import DegeneracyWarning
from .._core.libraries import uncompiled
from .._core.matrix import (
    adjoint,
    diagonal,
    diagonal_matrix,
    epsilon,
    hermitian_part,
    inverse_size,
    is_normal,
    largest,
    masked,
    namespace,
    per_batch,
    per_column,
    per_matrix,
    squared,
)
from .._core.options import QR_ALGORITHMS, resolve, tolerances
from .._core.truncation import keeps_everything, notrunc, truncfilter, trunctol
from .._core.warnings import Problem
from .._rules.common.alarm import AlarmRule
from .._rules.qr.qr_or_orth import QrOrOrthRule
from ._arguments import Absorb, Cut, absorption, cut

Parts = tuple[Array, ...]  # Any of them may be `None`.

_KEPT_ZEROS = Problem(
    "kept_zeros",
    DegeneracyWarning,
    "with no cutoff, zero values are kept (a share {size} of the bond), and the derivative misses "
    "directions that raise the rank. Start slightly away from this point, or pass a cutoff such "
    "as 1e-10 (1e-5 in float32) for the derivative at fixed rank.",
)


def _as_formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """A public function whose results stay `adopted`, for the formulas here to go on with."""
    return lambda *args, **kwargs: PLANNERS[function](*args, **kwargs).run()


svd_split, svd_trunc = _as_formula(svd.svd_split), _as_formula(svd.svd_trunc)
eigh_subspace, eigh_trunc = _as_formula(eigh.eigh_subspace), _as_formula(eigh.eigh_trunc)


def _driver(formulas: Callable[..., Parts]) -> Callable[..., Parts]:
    @uncompiled
    @wraps(formulas)
    def run(x: Array, *args: Any, **kwargs: Any) -> Parts:
        x = as_matrix(formulas.__name__, x)
        with backend_of(x).arithmetic(x):
            return backend_of(x).returned(formulas(x, *args, **kwargs))

    return run


def _trimmed(parts: Parts, info: TruncationInfo) -> Parts:
    """Without the padding, where the rank is known: anywhere but under `jit`, `vmap` or `scan`."""
    try:
        k = int(info.rank.max())
    except TypeError:  # A traced number has no value yet.
        return parts
    cuts = np.s_[..., :k], np.s_[..., :k], np.s_[..., :k, :]
    return tuple(None if x is None else x[own] for x, own in zip(parts, cuts, strict=True))


def _zero_tolerance(x: Array) -> float:
    return tolerances(resolve("quimb", {}, ()), x.dtype).rank


def _watching_zeros(name: str, parts: Parts, how: Absorb, info: TruncationInfo) -> Parts:
    """With no cutoff the user expects the rank to grow, which a kept zero may hide entirely."""
    left, s, right = parts
    (rows, k), columns = left.shape[-2:], right.shape[-1]
    # A whole unitary times the rest is a plain product, whose derivative is exact.
    if (how.powers, k) in (((0, 1), rows), ((1, 0), columns)):
        return parts
    backend = backend_of(left)
    size = abs(backend.constant(info._values))
    zeros = size <= _zero_tolerance(size) * largest(size, -1)[..., None]
    zeros &= backend.xp.arange(k) < info.rank[..., None]
    share = zeros.astype(size.dtype).sum(axis=-1) / max(k, 1)
    rule = AlarmRule(name, resolve(name, {"backend": None}, ()), _KEPT_ZEROS)
    if how.returned[0]:
        return Plan(rule, (left, share), Layout.only()).run(), s, right
    return left, s, Plan(rule, (right, share), Layout.only()).run()


def _finished(name: str, parts: Parts, how: Absorb, chosen: Cut, info: TruncationInfo) -> Parts:
    if chosen.dynamic:
        return _trimmed(how.pick(*parts), info)
    return how.pick(*_watching_zeros(name, parts, how, info))


def _mass(matrix: Array, p: float) -> Array:
    """`Σ sᵖ` over the singular values that are not zero. For p of 1 or 2, they may repeat."""
    if p != 2:
        matrix, _, info = svd_split(matrix, trunctol(rtol=_zero_tolerance(matrix)))
        if p != 1:
            s = as_array("renorm", info.values)
            return masked(s > 0, namespace(s).where(s > 0, s, 1) ** p).sum(axis=-1)
    return squared(matrix).sum(axis=(-2, -1))


def _renormalisation(x: Array, kept: Array, chosen: Cut, p: float) -> Array | None:
    """The factor that gives the `kept` block the p-norm of `x`, or `None` if there is none."""
    if p <= 0 or keeps_everything(chosen.trunc, min(x.shape[-2:])):
        return None
    top = backend_of(x).constant(largest(kept))
    unit = per_matrix(inverse_size(top))
    whole, part = (namespace(x).where(is_normal(top), _mass(y * unit, p), 1) for y in (x, kept))
    return (whole / part) ** (1 / p)


def _times(x: Array, factor: Array | None, power: float = 1) -> Array:
    if factor is None or power == 0:
        return x
    return x * per_batch(factor**power, x)


@_driver
def svd_truncated(
    x: Array,
    cutoff: float = -1.0,
    cutoff_mode: Any = "rel",
    max_bond: int = -1,
    absorb: Any = "both",
    renorm: float = 0,
    info: dict[str, Any] | None = None,
    **options: Any,
) -> Parts:
    how = absorption(absorb)
    chosen = cut(x, cutoff, cutoff_mode, max_bond, renorm)
    if how.powers is None:
        left, s, right, found = svd_trunc(x, chosen.trunc, **options)
        if renorm:
            s = _times(s, _renormalisation(x, diagonal_matrix(s), chosen, renorm))
    else:
        s, (left, right, found) = None, svd_split(x, chosen.trunc, how.powers, **options)
        factor = _renormalisation(x, found._block, chosen, renorm)
        left, right = _times(left, factor, how.powers[0]), _times(right, factor, how.powers[1])
    if info is not None and (not info or "error" in info):
        info["error"] = backend_of(x).returned(found.error)
    return _finished("svd_truncated", (left, s, right), how, chosen, found)


def _root(b: Array, rank: Array) -> Array:
    """The root of a kept block, and anything finite on its padding. Negative values give NaN."""
    xp, w = namespace(b), backend_of(b).constant(diagonal(b).real)
    top = largest(w, -1)[..., None]
    padding = xp.arange(b.shape[-1]) >= rank[..., None]
    left, right, _ = svd_split(b + diagonal_matrix(masked(padding, top)), notrunc(), (0.5, 0))
    return xp.where(per_column(_not_negative(w)), left @ right, np.nan)


def _not_negative(values: Array) -> Array:
    w = as_array("eigh_truncated", values)  # A filter is given the user's own kind of array.
    return w >= -_zero_tolerance(w) * largest(w, -1)[..., None]


@_driver
def eigh_truncated(
    x: Array,
    cutoff: float = -1.0,
    cutoff_mode: Any = "rel",
    max_bond: int = -1,
    absorb: Any = "both",
    renorm: float = 0,
    positive: int = 0,
    shift: float = False,
) -> Parts:
    x, how = hermitian_part(as_matrix("eigh_truncated", x, square=True)), absorption(absorb)
    if shift:
        trace = backend_of(x).constant(diagonal(x).sum(axis=-1))
        shift = epsilon(x) if shift is True or shift < 0 else shift
        x = x + diagonal_matrix(shift * trace[..., None] + 0 * diagonal(x))
    chosen = cut(x, cutoff, cutoff_mode, max_bond, renorm, positive=bool(positive))
    if how.powers is None:
        w, v, found = eigh_trunc(x, chosen.trunc)
        if renorm:
            w = _times(w, _renormalisation(x, diagonal_matrix(w), chosen, renorm))
        return _finished("eigh_truncated", (v, w, adjoint(v)), how, chosen, found)

    rooted = how.powers == (0.5, 0.5)
    clipped = chosen.trunc & truncfilter(_not_negative) if positive and rooted else chosen.trunc
    p, b, found = eigh_subspace(x, clipped)
    b = _times(b, _renormalisation(x, b, chosen, renorm))
    b = _root(b, found.rank) if rooted else b
    left = p @ b if how.powers[0] else p
    right = b @ adjoint(p) if how.powers[1] else adjoint(p)
    return _finished("eigh_truncated", (left, None, right), how, chosen, found)


@_driver
def qr_stabilized(
    x: Array, absorb: Any = "right", stabilized: bool = True, **options: Any
) -> Parts:
    """The diagonal is never negative, whatever `stabilized` says."""
    name, how = "qr_stabilized", absorption(absorb)
    if how.powers not in ((0, 1), (1, 0)):
        raise ValueError(f"{name}: absorb={absorb!r} needs singular values; use method='svd'")
    mirrored = how.powers == (1, 0)
    rule = QrOrOrthRule(name, resolve(name, options, QR_ALGORITHMS), mirrored=mirrored)
    plan: Plan[QR] = Plan(rule, (x,), Layout.of(QR))
    q, r = plan.run()
    return how.pick(r, None, q) if mirrored else how.pick(q, None, r)


def qr_via_cholesky(
    x: Array,
    absorb: Any = "left",
    shift: Any = True,
    solve_triangular: bool = True,
    passes: int = 1,
    tol_orthog: float | None = None,
) -> Parts:
    """The QR that quimb's passes approach. Ours checks itself, so their settings do not apply."""
    return qr_stabilized(x, absorb)
