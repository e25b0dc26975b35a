"""QR and LQ, and the isometric factorizations that cost as much."""

from typing import Any, Unpack

from .._backends import Array
from .._calls.alignment import aligning
from .._calls.diagonal import as_matrix_or_diagonal
from .._calls.layouts import Layout
from .._calls.plan import Plan, public
from .._calls.results import LQ, QR, LeftOrth, PivotedQR, RightOrth
from .._calls.validation import as_matrix
from .._core.options import QR_ALGORITHMS, OptionValues, resolve
from .._rules.null.completion import FullQrRule
from .._rules.qr.orth import OrthRule
from .._rules.qr.pivoted import PivotedQrRule
from .._rules.qr.triangular import QrRule
from ..julia._factorizations import without_julia


@public
def qr_compact(a: Array, **options: Unpack[OptionValues]) -> Plan[QR]:
    """Factor `a = q @ r`, with `k = min(m, n)`.

    For `a [..., m, n]`, `q [..., m, k]` has orthonormal columns and `r [..., k, n]` is upper
    triangular. Gauge: the diagonal of `r` is real and not negative. At a dependent column the
    derivative warns if it reaches the undetermined part; `left_orth` has no such part.

    >>> q, r = pf.qr_compact(jnp.array([[3.0], [-4.0]]))
    >>> r.round(3).tolist()
    [[5.0]]
    """
    rule = QrRule("qr_compact", resolve("qr_compact", options, QR_ALGORITHMS))
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a),), Layout.of(QR))


@public
def qr_full(a: Array, **options: Unpack[OptionValues]) -> Plan[QR]:
    """Factor `a [..., m, n] = q @ r`, with a unitary `q [..., m, m]` and `r [..., m, n]`.

    Gauge: that of `qr_compact`, and of `left_null` for the extra columns of a tall matrix. They
    carry a gradient through the space that they span.

    >>> [x.shape for x in pf.qr_full(jnp.ones((5, 2)))]
    [(5, 5), (5, 2)]
    """
    a = as_matrix_or_diagonal("qr_full", a)
    kind = FullQrRule if a.shape[-2] > a.shape[-1] else QrRule
    rule = kind("qr_full", resolve("qr_full", options, QR_ALGORITHMS))
    return Plan(without_julia(rule), (a,), Layout.of(QR))


@public
def qr_pivoted(a: Array, **options: Unpack[OptionValues]) -> Plan[PivotedQR]:
    """Factor `a[:, perm] = q @ r`, with a diagonal of `r` that descends and so shows the rank.

    Shapes and gauge are those of `qr_compact`, and `perm [..., n]` holds integers. The derivative
    is taken at a fixed `perm`; it is exact for the columns of `q` and rows of `r` up to the rank.

    >>> q, r, perm = pf.qr_pivoted(jnp.diag(jnp.array([1.0, -3.0, 2.0])))
    >>> jnp.diag(r).tolist(), perm.tolist()
    ([3.0, 2.0, 1.0], [1, 2, 0])
    """
    rule = PivotedQrRule("qr_pivoted", resolve("qr_pivoted", options, QR_ALGORITHMS))
    return Plan(rule, (as_matrix(rule.name, a),), Layout.of(PivotedQR))


@public
def lq_compact(a: Array, **options: Unpack[OptionValues]) -> Plan[LQ]:
    """Factor `a = l @ q`: `qr_compact` of the adjoint, with the same gauge.

    For `a [..., m, n]`, `l [..., m, k]` is lower triangular; `q [..., k, n]` has orthonormal rows.

    >>> pf.lq_compact(jnp.array([[3.0, -4.0]])).l.round(3).tolist()
    [[5.0]]
    """
    rule = QrRule("lq_compact", resolve("lq_compact", options, QR_ALGORITHMS), mirrored=True)
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a),), Layout.of(LQ, "r", "q"))


@public
def lq_full(a: Array, **options: Unpack[OptionValues]) -> Plan[LQ]:
    """Factor `a [..., m, n] = l @ q`, with `l [..., m, n]` and a unitary `q [..., n, n]`.

    This is `qr_full` of the adjoint, with the same gauge.

    >>> [x.shape for x in pf.lq_full(jnp.ones((2, 5)))]
    [(2, 5), (5, 5)]
    """
    a = as_matrix_or_diagonal("lq_full", a)
    kind = FullQrRule if a.shape[-2] < a.shape[-1] else QrRule
    rule = kind("lq_full", resolve("lq_full", options, QR_ALGORITHMS), mirrored=True)
    return Plan(rule, (a,), Layout.of(LQ, "r", "q"))


def _orth(rule: OrthRule, a: Any, align: Any, layout: Layout) -> Plan[Any]:
    a = as_matrix_or_diagonal(rule.name, a) if align is None else as_matrix(rule.name, a)
    # There are no values to weigh by, and these powers only say which factor is the isometry.
    turn = aligning(rule.name, align, a, (0.5, 0) if rule.mirrored else (0, 0.5))
    return Plan(rule, (a,), layout, aligning=turn)


@public
def left_orth(a: Array, *, align: Any = None, **options: Unpack[OptionValues]) -> Plan[LeftOrth]:
    """Factor `a = v @ c` at the cost of a QR, with `k = min(m, n)`.

    For `a [..., m, n]`, `v [..., m, k]` has orthonormal columns; `c [..., k, n]` has no promised
    structure. Gauge: none. The derivative is exact for every loss that is unchanged by
    `v → v g`, `c → gᴴ c` with `g` unitary; any other loss draws a `GaugeWarning`. `align` is as
    in `svd_split`, for an earlier result or its `v`.

    >>> def loss(a):
    ...     v, c = pf.left_orth(a)
    ...     return jnp.sum(v @ c)
    >>> jax.grad(loss)(jnp.ones((2, 3))).round(3).tolist()
    [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0]]
    """
    rule = OrthRule("left_orth", resolve("left_orth", options, QR_ALGORITHMS))
    return _orth(rule, a, align, Layout.of(LeftOrth))


@public
def right_orth(a: Array, *, align: Any = None, **options: Unpack[OptionValues]) -> Plan[RightOrth]:
    """Factor `a = c @ vh`: `left_orth` of the adjoint, with the same freedom of gauge.

    For `a [..., m, n]`, `c` is `[..., m, k]` and `vh [..., k, n]` has orthonormal rows.

    >>> [x.shape for x in pf.right_orth(jnp.ones((2, 5)))]
    [(2, 2), (2, 5)]
    """
    rule = OrthRule("right_orth", resolve("right_orth", options, QR_ALGORITHMS), mirrored=True)
    return _orth(rule, a, align, Layout.of(RightOrth, "c", "v"))
