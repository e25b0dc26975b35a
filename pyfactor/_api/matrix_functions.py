"""The exponential, the root, the logarithm and powers of any square matrix."""

from typing import Unpack

import numpy as np

from .._backends import Array, backend_of, complex_dtype
from .._calls.diagonal import Diagonal, as_matrix_or_diagonal
from .._calls.layouts import Layout
from .._calls.plan import Plan, of_one_or_two_arrays, public
from .._calls.validation import alongside, as_array
from .._core.matrix import is_complex
from .._core.options import OptionValues, resolve
from .._rules.functions.frechet import ExponentialRule, FunctionRule, LogarithmRule, WholePowerRule
from .._rules.functions.roots import PowerRule, SquareRootRule

_NUMBER = int | float | np.integer | np.floating


def _of_matrix(rule: FunctionRule, a: Array) -> Plan[Array]:
    return Plan(rule, (as_matrix_or_diagonal(rule.name, a, square=True),), Layout.only())


def _with_exponent(name: str, a: Array, p: Array) -> tuple[Array, Array]:
    """`a` and `p`, with one batch shape and one dtype."""
    values = as_array(name, a.values) if isinstance(a, Diagonal) else a
    p = (
        backend_of(values).xp.asarray(p + 0.0)
        if isinstance(p, _NUMBER | complex | np.inexact)
        else p
    )
    values, p = alongside(name, values, as_array(f"{name}: p", p))
    backend, own = backend_of(values), tuple(a.shape[:-2])
    dtype = complex_dtype(values.dtype) if is_complex(p) else values.dtype
    try:
        batch = backend.xp.broadcast_shapes(own, p.shape)
    except ValueError:
        raise ValueError(
            f"{name}: p must broadcast with the batch {own} of a, got shape {p.shape}"
        ) from None
    with backend.arithmetic(values):
        values = backend.xp.broadcast_to(values.astype(dtype), batch + values.shape[len(own) :])
        p = backend.xp.broadcast_to(p.astype(dtype), batch)
    return Diagonal(values) if isinstance(a, Diagonal) else values, p


@public
def exponential(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The matrix exponential `[..., n, n]` of any `a [..., n, n]`, by matrix products alone.

    There is no gauge, and derivatives of all orders are exact, even at a defective matrix.

    >>> pf.exponential(jnp.array([[0.0, 3.0], [0.0, 0.0]])).tolist()
    [[1.0, 3.0], [0.0, 1.0]]
    """
    return _of_matrix(ExponentialRule("exponential", resolve("exponential", options, ("auto",))), a)


@public
def squareroot(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The principal root `x [..., n, n]` of `a [..., n, n]`, with `x @ x = a`, in the dtype of `a`.

    There is no gauge, and derivatives are exact at repeated values and at Jordan blocks. A real `a`
    with a negative eigenvalue is a `LinAlgError`, or under JAX NaN and a warning. For a complex `a`
    that eigenvalue has the root `+i√|w|`. There, and at a singular `a`, a derivative warns.

    >>> pf.squareroot(jnp.array([[4.0, 2.0], [0.0, 4.0]])).round(6).tolist()
    [[2.0, 0.5], [0.0, 2.0]]
    """
    return _of_matrix(SquareRootRule("squareroot", resolve("squareroot", options, ("auto",))), a)


@public
def logarithm(a: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """The principal logarithm `[..., n, n]` of an invertible `a [..., n, n]`, in the dtype of `a`.

    There is no gauge. Derivatives and negative eigenvalues are as for `squareroot`.

    >>> pf.logarithm(jnp.array([[1.0, 3.0], [0.0, 1.0]])).tolist()
    [[0.0, 3.0], [0.0, 0.0]]
    """
    return _of_matrix(LogarithmRule("logarithm", resolve("logarithm", options, ("auto",))), a)


@of_one_or_two_arrays
@public
def power(a: Array, p: Array, **options: Unpack[OptionValues]) -> Plan[Array]:
    """`aᵖ = exp(p log a) [..., n, n]` for `a [..., n, n]`, where `p` broadcasts with the batch.

    The result has the precision of `a`, and is complex if `a` or `p` is. There is no gauge.
    Derivatives reach `p` too; they, and negative eigenvalues, are as for `squareroot`. A singular
    `a` needs a `p` with a positive real part. A whole Python number takes plain products, and so
    goes with any eigenvalues.

    >>> pf.power(jnp.array([[1.0, 4.0], [0.0, 1.0]]), 0.25).tolist()
    [[1.0, 1.0], [0.0, 1.0]]
    """
    name, resolved = "power", resolve("power", options, ("auto",))
    if isinstance(p, _NUMBER) and -(2**31) < p < 2**31 and p == int(p):
        return _of_matrix(WholePowerRule(name, resolved, int(p)), a)
    inputs = _with_exponent(name, as_matrix_or_diagonal(name, a, square=True), p)
    return Plan(PowerRule(name, resolved), inputs, Layout.only())
