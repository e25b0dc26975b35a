"""Eigendecompositions of general matrices. The results are always complex."""

from typing import Any, Unpack, cast

from .._backends import Array
from .._calls.diagonal import Diagonal, as_matrix_or_diagonal
from .._calls.layouts import Layout, TruncatedLayout
from .._calls.plan import Plan, public
from .._calls.results import Eigen, TruncatedEigen, TwoSidedEigen
from .._calls.truncating import eigen_layout, prepare
from .._core.options import EIG_ALGORITHMS, OptionValues, resolve
from .._core.truncation import Truncation
from .._rules.eig.truncated import KeptEigRule, PartialEigRule, TruncatedEigRule
from .._rules.eig.vectors import EigRule
from ..julia._factorizations import without_julia


@public
def eig_full(a: Array, **options: Unpack[OptionValues]) -> Plan[Eigen]:
    """The eigenvalues `w [..., n]` and right eigenvectors `v [..., n, n]` of `a [..., n, n]`.

    `w` descends in magnitude; of ±λ or a conjugate pair, the larger real or imaginary part leads.
    Gauge: each column of `v` has norm 1, and its largest entry is real and positive, unless
    `fixgauge=False`. The derivative warns if the loss reaches into repeated or defective values.
    For a function of the matrix, use `squareroot`, `logarithm`, `power` or `exponential`.

    >>> pf.eig_full(jnp.array([[0.0, -1.0], [1.0, 0.0]])).w.imag.tolist()
    [1.0, -1.0]
    """
    rule = EigRule("eig_full", resolve("eig_full", options, EIG_ALGORITHMS))
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a, square=True),), Layout.of(Eigen))


@public
def eig_vals(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The eigenvalues `[..., n]` of `a [..., n, n]`, in the order of `eig_full`. No gauge.

    >>> pf.eig_vals(jnp.array([[1.0, 5.0], [0.0, -2.0]])).real.tolist()
    [-2.0, 1.0]
    """
    rule = EigRule("eig_vals", resolve("eig_vals", options, EIG_ALGORITHMS))
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a, square=True),), Layout.only("w"))


@public
def eig_trunc(
    a: Array,
    trunc: Truncation | int,
    *,
    guess: Any = None,
    trim: bool = False,
    left: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[TruncatedEigen]:
    """The eigenpairs `w [..., k]`, `v [..., n, k]` of `a [..., n, n]` that `trunc` keeps, and info.

    Order and gauge are those of `eig_full`, and `trim` is as in `svd_trunc`. With `left=True`, the
    result is `w, v, left, info`, where `left [..., n, k]` holds left eigenvectors with
    `leftᴴ v = 1`. Derivatives of simple kept pairs are exact, whatever the discarded ones are like.

    An `Operator` or a `Product` for `a` gets the partial solver, and so does an array with
    `alg="partial"`. Then `guess` is a warm start, and `info.error` is `None`.

    >>> pf.eig_trunc(jnp.array([[1.0, 5.0], [0.0, -2.0]]), 1).w.real.tolist()
    [-2.0]
    """
    name = "eig_trunc"
    if not isinstance(left, bool):
        raise TypeError(f"{name}: left must be True or False, got {left!r}")
    given = prepare(name, "eig", a, trunc, guess, trim, options, left)
    kind = PartialEigRule if given.chain else TruncatedEigRule
    rule = kind(name, given.options, given.trunc, left)
    if not left:
        return given.plan(rule, eigen_layout(trim))
    if isinstance(given.inputs[0], Diagonal):
        raise TypeError(f"{name}: the left vectors of a Diagonal are its v; leave out left=True")
    layout = TruncatedLayout(TwoSidedEigen, ("w", "v", "left"), "w", ((-1,),) * 3, trim)
    return given.plan(cast(KeptEigRule, without_julia(rule, "gives no left vectors")), layout)
