"""What the truncated forms share: their arguments, and the layouts of their results."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .._algorithms.chains import Chain
from .._algorithms.maps import LinearMap, adjoint_times
from .._backends import Array, backend_of
from .._core.libraries import owner_of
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
from .._core.truncation import (
    Truncation,
    as_truncation,
    bounds_the_rank,
    keeps_a_head,
    keeps_an_end,
    needs_the_tail,
    truncrank,
    width,
)
from .._rules.common.base import Arrays
from .._rules.common.truncated import TruncatedRule
from .._rules.eigh.block_values import BlockValuesRule
from .._rules.operators.truncated import OperatorRule
from .._rules.svd.split import POWERS
from .alignment import Aligning, Alignment, aligning
from .chaining import Chained, chained, probed
from .diagonal import Diagonal, as_matrix_or_diagonal
from .layouts import TruncatedLayout
from .operators import Operator, as_factors
from .plan import Plan
from .results import Split, Subspace, TruncatedEigen, TruncatedSVD
from .validation import alongside, as_matrix

_ALGORITHMS = {
    "svd": SVD_ALGORITHMS + TRUNCATED_ALGORITHMS,
    "eigh": EIGH_ALGORITHMS + TRUNCATED_ALGORITHMS,
    "eig": (*EIG_ALGORITHMS, "full"),
}
_ONLY_ENDS = (
    "finds only the largest magnitudes or, with a truncrank alone, the lowest or highest "
    "eigenvalues."
)


def guess_vectors(name: str, kind: str, a: Array, guess: Any) -> Array:
    """The guess as right vectors `[..., n, k]`. With no guess, `align` serves as one."""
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
    like = a.like if isinstance(a, LinearMap) else a
    vectors, shape = backend.constant(alongside(name, like, vectors)[1]), vectors.shape
    if is_complex(vectors) and not is_complex(a):  # A real Krylov space finds both in their sum.
        vectors = vectors.real + vectors.imag if kind == "eig" else vectors.real
    vectors = vectors.astype(a.dtype)
    if kind == "svd" and shape[-1] == columns and (sides or shape[-2] != rows):
        vectors = adjoint(vectors)
    elif shape[-2] != rows:
        raise ValueError(
            f"{name}: align or guess must be an earlier result, or vectors of shape "
            f"[..., {rows}, k]"
            + (f" or [..., k, {columns}]" if kind == "svd" else "")
            + f", got shape {shape}"
        )
    elif kind == "svd":
        size = largest_part(vectors)
        with backend.arithmetic(a):
            vectors = adjoint_times(a, _batched(name, vectors * per_matrix(inverse_size(size)), a))
    return _batched(name, backend.constant(vectors), a)


def _batched(name: str, guess: Array, a: Array) -> Array:
    try:
        return backend_of(a).xp.broadcast_to(guess, a.shape[:-2] + guess.shape[-2:])
    except ValueError:
        raise ValueError(
            f"{name}: the batch of guess, {guess.shape[:-2]}, does not broadcast to {a.shape[:-2]}"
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


def _can_iterate(trunc: Truncation, kind: str) -> bool:
    by_krylov = kind != "svd" and keeps_an_end(trunc, magnitudes=kind == "eig")
    return by_krylov or (kind != "eig" and keeps_a_head(trunc, kind == "svd"))


def options_for(
    name: str, trunc: Truncation, given: Mapping[str, Any], algs: tuple[str, ...], singular: bool
) -> Options:
    """As `resolve`. A partial solver that cannot serve is an error if the call itself names it."""
    options = resolve(name, given, algs)
    if options.alg in PARTIAL_ALGORITHMS and (
        options.broadening or not _can_iterate(trunc, "svd" if singular else "eigh")
    ):
        if "alg" in given:
            raise ValueError(
                f"{name}: alg={options.alg!r} {_ONLY_ENDS} It does not go "
                "with truncfilter, truncerror(p≠2) or broadening; use alg='full'"
            )
        options = resolve(name, {**given, "alg": "full"}, algs)
    return options


class Prepared(NamedTuple):
    """The validated arguments of a truncated form. `chain` is there if the matrix is not."""

    options: Options
    trunc: Truncation
    inputs: Arrays
    chain: Chain | None = None

    def aligning(self, name: str, align: Any, powers: tuple[float, float]) -> Aligning | None:
        """For a result whose factors carry these `powers` of the values."""
        if self.chain is None:
            return aligning(name, align, self.inputs[0], powers)
        size = self.inputs[self.chain.count]
        return aligning(name, align, self.chain.bound(self.inputs, size), powers)

    def plan(
        self, rule: TruncatedRule, layout: TruncatedLayout, turn: Aligning | None = None
    ) -> Plan[Any]:
        """For the `rule` and `layout` that one matrix would have."""
        if self.chain is None:
            return Plan(rule, self.inputs, layout, aligning=turn)
        outer = self.on_chain(rule)
        layout = replace(layout, has_error=outer.knows_the_error)
        return Plan(outer, self.inputs, layout, compiled=self.chain.is_dense, aligning=turn)

    def on_chain(self, rule: TruncatedRule) -> OperatorRule:
        assert self.chain
        rule = replace(rule, joint_size=min(self.chain.shape))
        return OperatorRule(rule.name, rule.options, rule, self.chain)


def prepare_chain(
    name: str,
    kind: str,
    given: Chained,
    trunc: Truncation,
    guess: Any,
    keywords: Mapping[str, Any],
    left: bool = False,
) -> Prepared:
    chain, options = given.chain, resolve(name, keywords, ("auto", *PARTIAL_ALGORITHMS))
    if keywords.get("backend"):
        raise ValueError(f"{name}: backend='julia' takes no operator; leave the option out here")
    if kind != "svd" and chain.shape[0] != chain.shape[1]:
        raise ValueError(f"{name}: expected an operator of shape (n, n), got shape {chain.shape}")
    if options.broadening or not _can_iterate(trunc, kind):
        raise ValueError(
            f"{name}: the solver for operators and products {_ONLY_ENDS} It does not go with "
            "truncfilter, truncerror(p≠2) or broadening; form the matrix for those"
        )
    if not width(trunc, 1) or not (
        chain.is_dense or (bounds_the_rank(trunc) and not needs_the_tail(trunc))
    ):
        raise ValueError(
            f"{name}: this needs a truncrank(k) with k ≥ 1. An operator also has no truncerror, "
            "which would need the whole matrix; join the truncrank to a trunctol instead"
        )
    narrowest = min(factor.shape[1] for factor in chain.factors)
    if kind == "svd" and not bounds_the_rank(trunc) and narrowest < min(chain.shape):
        trunc = trunc & truncrank(narrowest)
    hints = probed(name, given, hermitian=kind == "eigh", needs_adjoint=kind == "svd" or left)
    guesses = () if guess is None else (guess_vectors(name, kind, given.as_map(), guess),)
    options = replace(options, alg="auto", backend=None)
    return Prepared(options, trunc, (*given.arrays, *hints, *guesses), chain)


def prepare(
    name: str,
    kind: str,
    a: Any,
    trunc: Any,
    guess: Any,
    trim: Any,
    given: Mapping[str, Any],
    left: bool = False,
) -> Prepared:
    check_trim(name, trim)
    factors = (None if owner_of(a) else as_factors(a)) or (a,)
    # A dense eig iterates only on request, since it then has no info.error.
    iterative = kind == "eig" and given.get("alg") in PARTIAL_ALGORITHMS
    if len(factors) > 1 or isinstance(a := factors[0], Operator) or iterative:
        return prepare_chain(
            name, kind, chained(name, factors), as_truncation(trunc), guess, given, left
        )
    a, trunc = as_matrix_or_diagonal(name, a, square=kind != "svd"), as_truncation(trunc)
    options = options_for(name, trunc, given, _ALGORITHMS[kind], kind == "svd")
    if guess is None or isinstance(a, Diagonal):
        return Prepared(options, trunc, (a,))
    inputs = alongside(name, a, guess_vectors(name, kind, a, guess))
    return Prepared(options, trunc, inputs[:1] if kind == "eig" else inputs)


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


def subspace_parts(
    name: str, given: Prepared, align: Any, trim: bool
) -> tuple[TruncatedLayout, Aligning | None]:
    """The layout and the alignment of a Hermitian subspace form."""
    values = block_rule(name, given.options, singular=False)
    layout = TruncatedLayout(Subspace, ("p", "b"), "b", ((-1,), (-2, -1)), trim, values)
    turn = given.aligning(name, align, (0, 1))
    turn = turn and turn._replace(alignment=Alignment(layout.bond_axes, place=0))
    return layout, turn
