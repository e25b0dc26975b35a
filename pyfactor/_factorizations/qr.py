"""QR, and the isometric factorizations that cost as much."""

from typing import Unpack

from .._backends import Array
from .._options import QR_ALGORITHMS, OptionValues, resolve
from .._rules.orth import OrthRule
from .._rules.qr import QrRule
from .layouts import Layout
from .plan import Plan, public
from .results import QR, LeftOrth, RightOrth
from .validation import as_matrix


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
    return Plan(rule, (as_matrix(rule.name, a),), Layout(QR, (0, 1)))


@public
def left_orth(a: Array, **options: Unpack[OptionValues]) -> Plan[LeftOrth]:
    """Factor `a = v @ c` at the cost of a QR, with `k = min(m, n)`.

    For `a [..., m, n]`, `v [..., m, k]` has orthonormal columns; `c [..., k, n]` has no promised
    structure. Gauge: none. The derivative is exact for every loss that is unchanged by
    `v → v g`, `c → gᴴ c` with `g` unitary; any other loss draws a `GaugeWarning`.

    >>> def loss(a):
    ...     v, c = pf.left_orth(a)
    ...     return jnp.sum(v @ c)
    >>> jax.grad(loss)(jnp.ones((2, 3))).round(3).tolist()
    [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0]]
    """
    rule = OrthRule("left_orth", resolve("left_orth", options, QR_ALGORITHMS))
    return Plan(rule, (as_matrix(rule.name, a),), Layout(LeftOrth, (0, 1)))


@public
def right_orth(a: Array, **options: Unpack[OptionValues]) -> Plan[RightOrth]:
    """Factor `a = c @ vh`: `left_orth` of the adjoint, with the same freedom of gauge.

    For `a [..., m, n]`, `c` is `[..., m, k]` and `vh [..., k, n]` has orthonormal rows.

    >>> [x.shape for x in pf.right_orth(jnp.ones((2, 5)))]
    [(2, 2), (2, 5)]
    """
    rule = OrthRule("right_orth", resolve("right_orth", options, QR_ALGORITHMS), mirrored=True)
    return Plan(rule, (as_matrix(rule.name, a),), Layout(RightOrth, (1, 0)))
