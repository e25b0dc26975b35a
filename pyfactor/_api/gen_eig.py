"""Generalized eigenproblems. Only LAPACK solves the general one, and any device the Hermitian."""

from typing import Any, Unpack

from .._backends import Array
from .._calls.layouts import Layout
from .._calls.plan import Plan, of_two_arrays, public
from .._calls.results import Eigen, Subspace
from .._calls.truncating import prepare, subspace_parts
from .._calls.validation import alongside, as_matrix, broadcast_batches
from .._core.options import EIGH_ALGORITHMS, OptionValues, resolve
from .._core.truncation import Truncation
from .._rules.eig.generalized import GenEigRule
from .._rules.eigh.generalized import (
    GenEighRule,
    GenSubspaceRule,
    WhitenedEighRule,
    WhitenedSubspaceRule,
)


def _pair(name: str, a: Array, b: Array) -> tuple[Array, ...]:
    a, b = alongside(name, as_matrix(name, a, square=True), as_matrix(name, b, square=True))
    mismatch = ValueError(
        f"{name}: a and b must be of one size, with batches that broadcast, got shapes {a.shape} "
        f"and {b.shape}"
    )
    if a.shape[-1] != b.shape[-1]:
        raise mismatch
    return broadcast_batches(mismatch, a, b)


def _pencil(name: str, a: Array, b: Array, options: OptionValues, layout: Layout) -> Plan[Any]:
    return Plan(GenEigRule(name, resolve(name, options, ("auto",))), _pair(name, a, b), layout)


def _definite(name: str, a: Array, b: Array, options: OptionValues, layout: Layout) -> Plan[Any]:
    inner = WhitenedEighRule(name, resolve(name, options, EIGH_ALGORITHMS))
    return Plan(GenEighRule(name, inner.options, inner), _pair(name, a, b), layout)


@of_two_arrays
@public
def gen_eig_full(a: Array, b: Array, **options: Unpack[OptionValues]) -> Plan[Eigen]:
    """The complex `w [..., n]` and `v [..., n, n]` with `a v = b v diag(w)`. On the CPU only.

    `a` and `b` are `[..., n, n]`, and their batch axes broadcast. Order, gauge and warnings are
    those of `eig_full`. A singular `b` gives values of `inf`, which come first; the others keep
    their exact derivatives.

    >>> pf.gen_eig_full(jnp.eye(2), jnp.diag(jnp.array([4.0, 2.0]))).w.real.tolist()
    [0.5, 0.25]
    """
    return _pencil("gen_eig_full", a, b, options, Layout.of(Eigen))


@of_two_arrays
@public
def gen_eig_vals(a: Array, b: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The values `w [..., n]` of `gen_eig_full`. They have no gauge. On the CPU only.

    >>> pf.gen_eig_vals(jnp.eye(2), jnp.diag(jnp.array([4.0, 0.0]))).real.tolist()
    [inf, 0.25]
    """
    return _pencil("gen_eig_vals", a, b, options, Layout.only("w"))


@of_two_arrays
@public
def gen_eigh_full(a: Array, b: Array, **options: Unpack[OptionValues]) -> Plan[Eigen]:
    """The ascending `w [..., n]` and `v [..., n, n]` with `a v = b v diag(w)` and `vᴴ b v = 1`.

    Only the Hermitian parts of `a` and `b [..., n, n]` count, and their batch axes broadcast. A `b`
    that is not positive definite is a `LinAlgError`, or under JAX NaN for that matrix. Gauge and
    warnings are those of `eigh_full`.

    >>> w, v = pf.gen_eigh_full(jnp.eye(2), jnp.diag(jnp.array([4.0, 1.0])))
    >>> w.tolist(), jnp.diag(v).tolist()
    ([0.25, 1.0], [0.5, 1.0])
    """
    return _definite("gen_eigh_full", a, b, options, Layout.of(Eigen))


@of_two_arrays
@public
def gen_eigh_vals(a: Array, b: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The values `w [..., n]` of `gen_eigh_full`. They have no gauge.

    >>> pf.gen_eigh_vals(jnp.eye(2), jnp.diag(jnp.array([1.0, 4.0]))).tolist()
    [0.25, 1.0]
    """
    return _definite("gen_eigh_vals", a, b, options, Layout.only("w"))


@of_two_arrays
@public
def gen_eigh_subspace(
    a: Array,
    b: Array,
    trunc: Truncation | int,
    *,
    guess: Any = None,
    align: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[Subspace]:
    """A basis `p [..., n, k]` of the kept space with `pᴴ b p = 1`, the block `pᴴ a p`, and `info`.

    `a` and `b` are as in `gen_eigh_full`. The order, the gauge and the other arguments are those of
    `eigh_subspace`, and so the derivative is exact however the kept values repeat.

    >>> p, block, info = pf.gen_eigh_subspace(jnp.eye(3), jnp.diag(jnp.array([4.0, 1, 1])), 2)
    >>> jnp.diag(p @ block @ p.T).tolist()
    [0.0, 1.0, 1.0]
    """
    name = "gen_eigh_subspace"
    a, b = _pair(name, a, b)
    given = prepare(name, "eigh", a, trunc, align if guess is None else guess, trim, options)
    layout, turn = subspace_parts(name, given, align, trim)
    inner = WhitenedSubspaceRule(name, given.options, given.trunc)
    rule = GenSubspaceRule(name, given.options, inner)
    return Plan(rule, (a, b, *given.inputs[1:]), layout, aligning=turn)
