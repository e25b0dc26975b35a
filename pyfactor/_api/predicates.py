"""Whether a matrix is Hermitian, anti-Hermitian, isometric or unitary, to a tolerance."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .._backends import Array, backend_of
from .._calls.diagonal import Diagonal
from .._calls.validation import as_array, as_matrix
from .._core.libraries import uncompiled
from .._core.matrix import adjoint, conjugate, epsilon, identity, per_matrix, per_row, safe_norm
from .._core.options import non_negative
from .._rules.common.running import runner_of
from .._rules.common.scaling import scale_of


def _asymmetry(sign: int, a: Array, diagonal: bool) -> tuple[Array, Array, Array]:
    scale = backend_of(a).on_device(scale_of, a)[0]
    a = a * per_matrix(1 / scale)
    return safe_norm(a - sign * (conjugate(a) if diagonal else adjoint(a))), safe_norm(a), scale


def _distortion(left: bool, a: Array, diagonal: bool) -> tuple[Array, float, float]:
    if diagonal:
        return safe_norm(abs(a) ** 2 - 1), math.sqrt(a.shape[-2]), 1
    gram = adjoint(a) @ a if left else a @ adjoint(a)
    return safe_norm(gram - identity(gram.shape[-1], a)), math.sqrt(gram.shape[-1]), 1


# Each takes a matrix, or the column of a diagonal one, and gives the defect, the size that it is
# relative to, and the unit of both.
_MEASURES: dict[str, Callable[[Array, bool], tuple[Any, Any, Any]]] = {
    "hermitian": partial(_asymmetry, 1),
    "antihermitian": partial(_asymmetry, -1),
    "left": partial(_distortion, True),
    "right": partial(_distortion, False),
}


def _within(measure: str, diagonal: bool, atol: float, rtol: float, a: Array) -> Array:
    backend = backend_of(a)
    with backend.arithmetic(a):
        defect, size, unit = _MEASURES[measure](backend.constant(a), diagonal)
        close = (defect <= rtol * size) | (defect * unit <= atol) & (atol > 0)
        return close & backend.xp.isfinite(a).all(axis=(-2, -1))


@uncompiled
def _holds(
    name: str, a: Any, measure: str, atol: float, rtol: float | None, square: bool = True
) -> Array:
    diagonal = isinstance(a, Diagonal)
    a = per_row(as_array(name, a.values)) if diagonal else as_matrix(name, a)
    atol = non_negative(f"{name}: atol", atol)
    default = 0 if atol else epsilon(a) ** (2 / 3)
    rtol = default if rtol is None else non_negative(f"{name}: rtol", rtol)
    if square and not diagonal and a.shape[-1] != a.shape[-2]:
        holds = a[..., :0, :0].any(axis=(-2, -1))
    else:
        holds = runner_of(a).compiled(_within, static=4)(measure, diagonal, atol, rtol, a)
    return backend_of(a).returned(holds)


def is_hermitian(a: Array, *, atol: float = 0, rtol: float | None = None) -> Array:
    """For each matrix of `a [..., m, n]`, whether `‖a − aᴴ‖ ≤ max(atol, rtol·‖a‖)`.

    The norm is Frobenius's. `rtol` defaults to `eps^⅔`, or to 0 if there is an `atol`. A matrix
    that is not square, or not finite, gives `False`.

    >>> bool(pf.is_hermitian(jnp.array([[1, 2j], [-2j, 0]])))
    True
    """
    return _holds("is_hermitian", a, "hermitian", atol, rtol)


def is_antihermitian(a: Array, *, atol: float = 0, rtol: float | None = None) -> Array:
    """As `is_hermitian`, with `‖a + aᴴ‖`.

    >>> bool(pf.is_antihermitian(jnp.array([[1j, 2], [-2, 0]])))
    True
    """
    return _holds("is_antihermitian", a, "antihermitian", atol, rtol)


def is_isometric(
    a: Array, *, side: str = "left", atol: float = 0, rtol: float | None = None
) -> Array:
    """For each matrix of `a [..., m, n]`, whether `‖aᴴa − 1‖ ≤ max(atol, rtol·‖1‖)`.

    With `side="right"` it is `a aᴴ`: the rows are orthonormal. Tolerances: as in `is_hermitian`.

    >>> [bool(pf.is_isometric(jnp.eye(3, 2), side=side)) for side in ("left", "right")]
    [True, False]
    """
    if side not in ("left", "right"):
        raise ValueError(f"is_isometric: side must be 'left' or 'right', got {side!r}")
    return _holds("is_isometric", a, side, atol, rtol, square=False)


def is_unitary(a: Array, *, atol: float = 0, rtol: float | None = None) -> Array:
    """For each matrix of `a [..., m, n]`, whether it is square and `is_isometric`.

    >>> pf.is_unitary(jnp.stack([jnp.eye(2), jnp.ones((2, 2))])).tolist()
    [True, False]
    """
    return _holds("is_unitary", a, "left", atol, rtol)
