"""What the truncated forms share: their arguments, and the layouts of their results."""

import numbers
from collections.abc import Mapping
from typing import Any

from .._backends import Array, backend_of
from .._core.matrix import adjoint, inverse_size, is_complex, largest_part, per_matrix
from .._core.options import (
    EIG_ALGORITHMS,
    EIGH_ALGORITHMS,
    PARTIAL_ALGORITHMS,
    SVD_ALGORITHMS,
    TRUNCATED_ALGORITHMS,
    Options,
    resolve,
)
from .._core.truncation import Truncation, as_truncation, keeps_a_head
from .._rules.common.base import Arrays
from .._rules.eigh.block_values import BlockValuesRule
from .._rules.svd.split import POWERS
from .diagonal import Diagonal, as_matrix_or_diagonal
from .layouts import TruncatedLayout
from .results import Split, TruncatedEigen, TruncatedSVD
from .validation import alongside, as_matrix

_ALGORITHMS = {
    "svd": SVD_ALGORITHMS + TRUNCATED_ALGORITHMS,
    "eigh": EIGH_ALGORITHMS + TRUNCATED_ALGORITHMS,
    "eig": (*EIG_ALGORITHMS, "full"),
}


def guess_vectors(name: str, kind: str, a: Array, guess: Any) -> Array:
    """The guess as right vectors `[..., n, k]`."""
    rows, columns = a.shape[-2:]
    fields = getattr(guess, "_fields", ())
    sides = [side for side in ("vh", "right", "v", "p") if side in fields]
    if sides:
        guess = getattr(guess, sides[0])
    elif isinstance(guess, tuple):
        guess = next((x for x in guess if getattr(x, "ndim", 0) == a.ndim), guess)
    backend, vectors = backend_of(a), as_matrix(f"{name}: guess", guess)
    if (other := backend_of(vectors)).differentiates and not backend.differentiates:
        raise TypeError(f"{name}: guess is a {other.library} array but a is not; convert one")
    vectors, shape = alongside(name, a, vectors)[1], vectors.shape
    vectors = backend.constant(vectors if is_complex(a) else vectors.real).astype(a.dtype)
    if kind == "svd" and shape[-1] == columns and (sides or shape[-2] != rows):
        vectors = adjoint(vectors)
    elif shape[-2] != rows:
        raise ValueError(
            f"{name}: guess must be an earlier result, or vectors of shape [..., {rows}, k]"
            + (f" or [..., k, {columns}]" if kind == "svd" else "")
            + f", got shape {shape}"
        )
    elif kind == "svd":
        size = largest_part(vectors)
        with backend.arithmetic(a):
            vectors = adjoint(adjoint(vectors * per_matrix(inverse_size(size))) @ a)
    try:
        return backend.xp.broadcast_to(backend.constant(vectors), a.shape[:-2] + vectors.shape[-2:])
    except ValueError:
        raise ValueError(
            f"{name}: the batch of guess, {shape[:-2]}, does not broadcast to {a.shape[:-2]}"
        ) from None


def check_trim(name: str, trim: Any) -> None:
    if not isinstance(trim, bool):
        raise TypeError(f"{name}: trim must be True or False, got {trim!r}")


def checked_powers(name: str, powers: Any) -> tuple[float, float]:
    if not (
        isinstance(powers, tuple | list)
        and len(powers) == 2
        and all(isinstance(power, numbers.Real) and power in POWERS for power in powers)
    ):
        raise ValueError(f"{name}: powers must be a pair from {list(POWERS)}, got {powers!r}")
    return float(powers[0]), float(powers[1])


def options_for(
    name: str, trunc: Truncation, given: Mapping[str, Any], algs: tuple[str, ...], singular: bool
) -> Options:
    """As `resolve`. A partial solver that cannot serve is an error if the call itself names it."""
    options = resolve(name, given, algs)
    if options.alg in PARTIAL_ALGORITHMS and (
        options.broadening or not keeps_a_head(trunc, singular)
    ):
        if "alg" in given:
            raise ValueError(
                f"{name}: alg={options.alg!r} finds only the largest magnitudes. It does not go "
                "with another `which`, truncfilter, truncerror(p≠2) or broadening; use alg='full'"
            )
        options = resolve(name, {**given, "alg": "full"}, algs)
    return options


def prepare(
    name: str, kind: str, a: Any, trunc: Any, guess: Any, trim: Any, given: Mapping[str, Any]
) -> tuple[Options, Truncation, Arrays]:
    """The options, the strategy, and the inputs of the rule."""
    a, trunc = as_matrix_or_diagonal(name, a, square=kind != "svd"), as_truncation(trunc)
    check_trim(name, trim)
    options = options_for(name, trunc, given, _ALGORITHMS[kind], kind == "svd")
    if guess is None or isinstance(a, Diagonal):
        return options, trunc, (a,)
    return options, trunc, alongside(name, a, guess_vectors(name, kind, a, guess))


def block_rule(name: str, options: Options, singular: bool) -> BlockValuesRule:
    # This is part of the pytree structure of `info`, which should not vary with the algorithm.
    tolerances = Options(
        fixgauge=False,
        gauge_tol=options.gauge_tol,
        degeneracy_tol=options.degeneracy_tol,
        rank_tol=options.rank_tol,
    )
    return BlockValuesRule(name, tolerances, singular, watch_tangents=False)


def svd_layout(trim: bool) -> TruncatedLayout:
    return TruncatedLayout(TruncatedSVD, ("u", "s", "vh"), "s", ((-1,), (-1,), (-2,)), trim)


def eigen_layout(trim: bool) -> TruncatedLayout:
    return TruncatedLayout(TruncatedEigen, ("w", "v"), "w", ((-1,), (-1,)), trim)


def split_layout(name: str, options: Options, trim: bool) -> TruncatedLayout:
    values = block_rule(name, options, singular=True)
    return TruncatedLayout(Split, ("left", "right"), "block", ((-1,), (-2,)), trim, values)
