"""The singular value decomposition, and the forms that are built on it."""

from typing import Any, Unpack

from .._backends import Array
from .._calls.diagonal import as_matrix_or_diagonal
from .._calls.layouts import Layout
from .._calls.plan import Plan, public
from .._calls.results import SVD, LeftPolar, RightPolar, Split, TruncatedSVD
from .._calls.truncating import checked_powers, prepare, split_layout, svd_layout
from .._core.options import SVD_ALGORITHMS, OptionValues, resolve
from .._core.truncation import Truncation
from .._rules.null.completion import FullSvdRule
from .._rules.svd.polar import PolarRule
from .._rules.svd.split import split_rule_for
from .._rules.svd.vectors import SvdRule, TruncatedSvdRule
from ..julia._factorizations import only_if_named, without_julia


@public
def svd_compact(a: Array, **options: Unpack[OptionValues]) -> Plan[SVD]:
    """Factor `a = (u * s[..., None, :]) @ vh`, with `k = min(m, n)`.

    For `a [..., m, n]`, `u` is `[..., m, k]`, `s [..., k]` descends and `vh` is `[..., k, n]`.
    Gauge: the largest entry of each column of `u` is real and positive, unless `fixgauge=False`.
    The derivative warns if the loss reaches repeated or zero values; `svd_split` is exact there.

    >>> u, s, vh = pf.svd_compact(jnp.array([[0.0, -2.0], [1.0, 0.0]]))
    >>> s.tolist()
    [2.0, 1.0]
    """
    rule = SvdRule("svd_compact", resolve("svd_compact", options, SVD_ALGORITHMS))
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a),), Layout.of(SVD))


@public
def svd_full(a: Array, **options: Unpack[OptionValues]) -> Plan[SVD]:
    """The SVD of `a [..., m, n]` with unitary `u [..., m, m]` and `vh [..., n, n]`.

    `s` is `[..., min(m, n)]`. Gauge: that of `svd_compact`, and of `left_null` or `right_null` for
    the extra columns or rows. They carry a gradient through the space that they span.

    >>> [x.shape for x in pf.svd_full(jnp.ones((5, 2)))]
    [(5, 5), (2,), (2, 2)]
    """
    name, a = "svd_full", as_matrix_or_diagonal("svd_full", a)
    (rows, columns), resolved = a.shape[-2:], resolve(name, options, SVD_ALGORITHMS)
    rule = (
        SvdRule(name, resolved) if rows == columns else FullSvdRule(name, resolved, rows < columns)
    )
    return Plan(without_julia(rule), (a,), Layout.of(SVD))


@public
def svd_vals(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The singular values `[..., min(m, n)]` of `a [..., m, n]`, descending. They have no gauge.

    >>> pf.svd_vals(jnp.diag(jnp.array([1.0, -3.0]))).tolist()
    [3.0, 1.0]
    """
    rule = SvdRule("svd_vals", resolve("svd_vals", options, SVD_ALGORITHMS))
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a),), Layout.only("s"))


@public
def svd_trunc(
    a: Array,
    trunc: Truncation | int,
    *,
    guess: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[TruncatedSVD]:
    """The singular triplets of `a [..., m, n]` that `trunc` keeps, and a `TruncationInfo`.

    `u [..., m, k]`, `s [..., k]` and `vh [..., k, n]` have the strategy's rank bound for `k`, and
    zeros past `info.rank`; `trim=True` cuts those off, outside `jit`. Gauge: as `svd_compact`. The
    derivative includes the discarded part. `guess` warm-starts the partial solver with the result,
    the `u` or the `vh` of a nearby matrix. `a` may be an `Operator` or a `Product`.

    >>> u, s, vh, info = pf.svd_trunc(jnp.diag(jnp.array([1.0, 4.0, 2.0])), 2)
    >>> s.tolist(), float(info.error)
    ([4.0, 2.0], 1.0)
    """
    given = prepare("svd_trunc", "svd", a, trunc, guess, trim, options)
    return given.plan(TruncatedSvdRule("svd_trunc", given.options, given.trunc), svd_layout(trim))


@public
def svd_split(
    a: Array,
    trunc: Truncation | int,
    powers: tuple[float, float] = (0.5, 0.5),
    *,
    guess: Any = None,
    align: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[Split]:
    """Split `a [..., m, n]` into `left = u·sᵖ [..., m, k]` and `right = sᵠ·vh [..., k, n]`.

    `powers` is `(p, q)`, each 0, ±0.5 or ±1; a negative power of a zero value is 0. `a`,
    `trunc`, `guess` and `trim` are as in `svd_trunc`; the spectrum is `info.values`. Gauge: none.
    The derivative is exact, however the kept values repeat, for every loss that is unchanged by
    `left → left g`, `right → gᴴ right` with `g` unitary; any other draws a `GaugeWarning`.
    `align` chooses the `g` that brings the result closest to an earlier one, or to its `left`. All
    zeros mean that there is none yet. It also serves as the `guess`.

    >>> def loss(a):
    ...     left, right, _ = pf.svd_split(a, 2)
    ...     return jnp.sum(jnp.array([[1.0, 2.0], [3.0, 4.0]]) * (left @ right))
    >>> jax.grad(loss)(jnp.eye(2)).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    given = prepare("svd_split", "svd", a, trunc, align if guess is None else guess, trim, options)
    powers = checked_powers("svd_split", powers)
    rule = split_rule_for(powers)("svd_split", given.options, given.trunc, powers)
    turn = given.aligning(rule.name, align, powers)
    layout = split_layout(rule.name, given.options, trim)
    return given.plan(only_if_named(rule, options), layout, turn)


def _polar(name: str, a: Array, options: OptionValues, left: bool) -> Plan[Any]:
    a = as_matrix_or_diagonal(name, a)
    rows, columns = a.shape[-2:]
    wide = rows < columns or (rows == columns and not left)
    rule = PolarRule(name, resolve(name, options, SVD_ALGORITHMS), wide == left, mirrored=wide)
    positive = "outer" if rule.outer else "p"
    layout = Layout.of(LeftPolar, "w", positive) if left else Layout.of(RightPolar, positive, "w")
    return Plan(rule, (a,), layout)


@public
def left_polar(a: Array, **options: Unpack[OptionValues]) -> Plan[LeftPolar]:
    """Factor `a = w @ p`, where `w = u @ vh` and `p` is Hermitian and positive semidefinite.

    For `a [..., m, n]`, `w` is `[..., m, n]` and `p` is `[..., n, n]`. `w` has orthonormal columns,
    or rows if `a` is wide. At full rank both are unique, and their derivative is exact however the
    singular values repeat.

    >>> w, p = pf.left_polar(jnp.array([[0.0, 2.0], [3.0, 0.0]]))
    >>> jnp.diag(p).tolist()
    [3.0, 2.0]
    """
    return _polar("left_polar", a, options, left=True)


@public
def right_polar(a: Array, **options: Unpack[OptionValues]) -> Plan[RightPolar]:
    """Factor `a = p @ wh`: as `left_polar`, with `p [..., m, m]` and `wh [..., m, n]`.

    >>> p, wh = pf.right_polar(jnp.array([[0.0, 2.0], [3.0, 0.0]]))
    >>> jnp.diag(p).tolist()
    [2.0, 3.0]
    """
    return _polar("right_polar", a, options, left=False)
