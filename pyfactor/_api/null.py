"""Null spaces. The input determines only the span of each basis."""

from typing import Unpack

from .._backends import Array
from .._calls.diagonal import as_matrix_or_diagonal
from .._calls.layouts import Layout, NullLayout
from .._calls.plan import Plan, public
from .._calls.results import TruncatedNull
from .._calls.truncating import block_rule, prepare
from .._core.options import QR_ALGORITHMS, OptionValues, resolve
from .._core.truncation import Truncation
from .._rules.null.completion import NullRule, TruncatedNullRule


def _null(name: str, a: Array, options: OptionValues, right: bool) -> Plan[Array]:
    rule = NullRule(name, resolve(name, options, QR_ALGORITHMS), mirrored=right)
    return Plan(rule, (as_matrix_or_diagonal(name, a),), Layout.only("basis"))


@public
def left_null(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """Orthonormal columns `[..., m, max(m − n, 0)]` orthogonal to those of `a [..., m, n]`.

    The width follows from the shape; for a rank-deficient `a` use `left_null_trunc`. Gauge: the
    largest entry of each column is real and positive, unless `fixgauge=False`; among several
    columns there is none. The derivative is exact for every loss that a unitary on the columns
    leaves unchanged; any other draws a `GaugeWarning`.

    >>> pf.left_null(jnp.array([[3.0], [4.0]])).round(3).tolist()
    [[0.8], [-0.6]]
    """
    return _null("left_null", a, options, right=False)


@public
def right_null(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """Orthonormal rows `[..., max(n − m, 0), n]` that are orthogonal to those of `a [..., m, n]`.

    This is `left_null` of the adjoint, with the same gauge: `a @ basis.conj().mT` is zero.

    >>> pf.right_null(jnp.array([[3.0, 4.0]])).round(3).tolist()
    [[0.8, -0.6]]
    """
    return _null("right_null", a, options, right=True)


@public
def qr_null(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The columns `[..., m, max(m − n, 0)]` that `qr_full` adds: `left_null`, with its gauge.

    >>> pf.qr_null(jnp.ones((5, 2))).shape
    (5, 3)
    """
    return _null("qr_null", a, options, right=False)


@public
def lq_null(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The rows `[..., max(n − m, 0), n]` that `lq_full` adds: `right_null`, with its gauge.

    >>> pf.lq_null(jnp.ones((2, 5))).shape
    (3, 5)
    """
    return _null("lq_null", a, options, right=True)


def _truncated(
    name: str, a: Array, trunc: Truncation | int, trim: bool, options: OptionValues, right: bool
) -> Plan[TruncatedNull]:
    a = as_matrix_or_diagonal(name, a)
    resolved, trunc, inputs, _ = prepare(name, "svd", a, trunc, None, trim, options)
    rule = TruncatedNullRule(name, resolved, trunc, (0.0, 1.0), mirrored=right)
    axes, values = (-2 if right else -1,), block_rule(name, resolved, singular=True)
    layout = NullLayout(TruncatedNull, ("basis",), "block", (axes,), trim, values)
    return Plan(rule, inputs, layout)


@public
def left_null_trunc(
    a: Array, trunc: Truncation | int, *, trim: bool = False, **options: Unpack[OptionValues]
) -> Plan[TruncatedNull]:
    """The complement of the left singular vectors of `a [..., m, n]` that `trunc` keeps, and info.

    `basis [..., m, m]` has `info.rank` orthonormal columns and then zeros, which `trim=True` cuts
    off outside `jit`. `info.error` is the norm of `basisᴴ a`, and `info.values` are the singular
    values that `trunc` keeps. Gauge: as `left_null`. The derivative is exact however the values on
    either side of the cut repeat.

    >>> basis, info = pf.left_null_trunc(jnp.ones((3, 3)), pf.trunctol(rtol=1e-12), trim=True)
    >>> basis.shape, int(info.rank)
    ((3, 2), 2)
    """
    return _truncated("left_null_trunc", a, trunc, trim, options, right=False)


@public
def right_null_trunc(
    a: Array, trunc: Truncation | int, *, trim: bool = False, **options: Unpack[OptionValues]
) -> Plan[TruncatedNull]:
    """`left_null_trunc` of the adjoint, with its gauge: `basis [..., n, n]` has `info.rank` rows.

    >>> pf.right_null_trunc(jnp.ones((2, 3)), 1, trim=True).basis.shape
    (2, 3)
    """
    return _truncated("right_null_trunc", a, trunc, trim, options, right=True)
