"""Eigendecompositions of Hermitian matrices. Each factors the Hermitian part `(a + aᴴ)/2`."""

from collections.abc import Callable
from typing import Any, Unpack

from .._backends import Array
from .._calls.diagonal import as_matrix_or_diagonal
from .._calls.layouts import Layout
from .._calls.plan import Plan, public
from .._calls.results import Eigen, Subspace, TruncatedEigen
from .._calls.truncating import eigen_layout, prepare, subspace_parts
from .._calls.validation import as_matrix
from .._core.options import EIGH_ALGORITHMS, OptionValues, resolve
from .._core.truncation import Truncation
from .._rules.common.running import runner_of
from .._rules.eigh.subspace import EighSubspaceRule
from .._rules.eigh.vectors import EighRule, TruncatedEighRule
from .._rules.functions.eigh_function import EighFunctionRule
from ..julia._factorizations import only_if_named


@public
def eigh_full(a: Array, **options: Unpack[OptionValues]) -> Plan[Eigen]:
    """The ascending eigenvalues `w [..., n]` and the eigenvectors `v [..., n, n]` of `a`.

    Gauge: the largest entry of each column of `v` is real and positive, unless `fixgauge=False`.
    The derivative warns if the loss reaches into repeated values; `eigh_subspace` and
    `eigh_function` are exact there.

    >>> pf.eigh_full(jnp.diag(jnp.array([2.0, -3.0]))).w.tolist()
    [-3.0, 2.0]
    """
    rule = EighRule("eigh_full", resolve("eigh_full", options, EIGH_ALGORITHMS))
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a, square=True),), Layout.of(Eigen))


@public
def eigh_vals(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The eigenvalues `[..., n]` of a Hermitian `a [..., n, n]`, ascending. They have no gauge.

    >>> pf.eigh_vals(jnp.diag(jnp.array([2.0, -3.0]))).tolist()
    [-3.0, 2.0]
    """
    rule = EighRule("eigh_vals", resolve("eigh_vals", options, EIGH_ALGORITHMS))
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a, square=True),), Layout.only("w"))


@public
def eigh_trunc(
    a: Array,
    trunc: Truncation | int,
    *,
    guess: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[TruncatedEigen]:
    """The eigenpairs of a Hermitian `a [..., n, n]` that `trunc` keeps, and a `TruncationInfo`.

    `w [..., k]` descends in magnitude, unless `which` names another end, and `v` is `[..., n, k]`.
    Gauge: as `eigh_full`. `trim` is as in `svd_trunc`; `guess` is an earlier result or its `v`.
    `a` may be an `Operator` or a `Product`; `truncrank(k, "smallest")` gives its ground states.

    >>> pf.eigh_trunc(jnp.diag(jnp.array([1.0, -4.0, 2.0])), 2).w.tolist()
    [-4.0, 2.0]
    """
    given = prepare("eigh_trunc", "eigh", a, trunc, guess, trim, options)
    return given.plan(
        TruncatedEighRule("eigh_trunc", given.options, given.trunc), eigen_layout(trim)
    )


@public
def eigh_subspace(
    a: Array,
    trunc: Truncation | int,
    *,
    guess: Any = None,
    align: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[Subspace]:
    """The isometry `p [..., n, k]` onto the kept eigenspace of `a`, and `b = pᴴ a p [..., k, k]`.

    `a`, `trunc`, `guess` and `trim` are as in `eigh_trunc`; the spectrum is `info.values`. Gauge:
    none. Use `b` as a full matrix: it is diagonal, but its derivative is not. That derivative is
    exact, however the kept values repeat, for every loss that is unchanged by `p → p g`,
    `b → gᴴ b g` with `g` unitary; any other draws a `GaugeWarning`. `align` is as in `svd_split`,
    for an earlier result or its `p`. Then `b` is not diagonal.

    >>> p, b, info = pf.eigh_subspace(jnp.diag(jnp.array([2.0, 1.0, 2.0])), 2)
    >>> jnp.diag(p @ b @ p.T).tolist()
    [2.0, 0.0, 2.0]
    """
    given = prepare(
        "eigh_subspace", "eigh", a, trunc, align if guess is None else guess, trim, options
    )
    rule = EighSubspaceRule("eigh_subspace", given.options, given.trunc)
    parts = subspace_parts(rule.name, given, align, trim)
    return given.plan(only_if_named(rule, options), *parts)


@public
def eigh_function(
    a: Array,
    f: Callable[[Array], Array],
    *,
    derivative: Callable[[Array], Array] | None = None,
    **options: Unpack[OptionValues],
) -> Plan[Array]:
    """`f(a) = v f(w) vᴴ [..., n, n]` for a Hermitian `a [..., n, n]` and an elementwise `f`.

    There is no gauge, and first and second derivatives are exact however the eigenvalues repeat.
    `f` must not reduce over the eigenvalues, as `w.min()` does, and may be complex-valued. On JAX
    arrays and PyTorch tensors it may close over parameters, which get gradients; on other arrays,
    derivatives need `derivative`, the elementwise derivative of `f`.

    >>> jnp.diag(pf.eigh_function(jnp.diag(jnp.array([4.0, 9.0])), jnp.sqrt)).tolist()
    [2.0, 3.0]
    """
    name, a = "eigh_function", as_matrix("eigh_function", a, square=True)
    if not callable(f) or not (derivative is None or callable(derivative)):
        raise TypeError(f"{name}: f and derivative must be functions, got {f!r} and {derivative!r}")
    parameters: tuple[Array, ...] = ()

    def parametrised(g: Callable[[Array], Array]) -> Any:
        nonlocal parameters
        hoisted, own = runner_of(a).parametrised(g, a, len(parameters))
        parameters += own
        return hoisted

    resolved = resolve(name, {"fixgauge": False, **options}, EIGH_ALGORITHMS)
    rule = EighFunctionRule(
        name, resolved, parametrised(f), derivative and parametrised(derivative)
    )
    return Plan(rule, (a, *parameters), Layout.only(), compiled=False)
