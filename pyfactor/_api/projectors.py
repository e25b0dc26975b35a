"""The projectors that truncate the bond between two halves of a network."""

from dataclasses import replace
from typing import Any, Unpack

from .._algorithms.maps import LinearMap
from .._backends import Array, backend_of
from .._calls.alignment import Aligning, Alignment, as_earlier
from .._calls.chaining import Chained, chained
from .._calls.layouts import TruncatedLayout
from .._calls.operators import as_factors
from .._calls.plan import Plan, of_two_arrays, public
from .._calls.results import Projectors
from .._calls.truncating import block_rule, check_trim, prepare_chain
from .._core.options import OptionValues
from .._core.truncation import Truncation, as_truncation
from .._rules.operators.oblique import ObliqueRule
from .._rules.svd.split import SvdSplitRule


def _halves(given: Chained, bond: int) -> list[LinearMap]:
    """`a` and `b`, with no derivative."""
    a, b = (
        replace(given.chain, factors=x)
        for x in (given.chain.factors[:bond], given.chain.factors[bond:])
    )
    parts = (a, given.arrays[: a.count]), (b, given.arrays[a.count :])
    return [Chained(*part, given.like).as_map() for part in parts]


def _on_bond(name: str, given: Any, b: LinearMap, place: int) -> Array:
    """An earlier `p`, or with `place` 1 the adjoint of an earlier `q`."""
    square = replace(b, shape=(*b.shape[:-1], b.shape[-2]))
    return as_earlier(name, given[place] if isinstance(given, tuple) else given, square, place)


def _right_vectors(name: str, a: LinearMap, b: LinearMap, guess: Any, align: Any) -> Array:
    """`q b = s^½ vh` and `a p = u s^½`, however the outer legs have turned since."""
    with backend_of(a).arithmetic(a.like):
        if guess is not None or isinstance(align, tuple):
            return b.adjoint_times(_on_bond(name, align if guess is None else guess, b, 1))
        return b.adjoint_times(a.adjoint_times(a @ _on_bond(name, align, b, 0)))


@of_two_arrays
@public
def oblique_projectors(
    a: Any,
    b: Any,
    trunc: Truncation | int,
    *,
    guess: Any = None,
    align: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[Projectors]:
    """`p [..., n, k]` and `q [..., k, n]` for the bond of `a [..., m, n] @ b [..., n, l]`.

    With `a b ≈ u s vh`, they are `p = b v s^-½` and `q = s^-½ uᴴ a`. So `q p = 1` on the kept bond,
    and `a p q b` is the best approximation of `a b`. That product is never formed, so `s`, which is
    `info.values`, may fall far below eps times its largest. Each of `a` and `b` may be a `Product`
    or an `Operator`. `guess` is an earlier result or its `q`, and `trim` is as in `svd_trunc`.
    Gauge: none. The derivative is exact, however the kept values repeat, for every loss that is
    unchanged by `p → p g`, `q → gᴴ q` with `g` unitary; any other draws a `GaugeWarning`.
    `align` is as in `svd_split`, for an earlier result or its `p`.

    >>> a, b = np.diag([1.0, 1e-10, 1e-11]), np.diag([4.0, 1e-10, 1e-11])
    >>> p, q, info = pf.oblique_projectors(a, b, 2)
    >>> np.diag(p @ q).round(12).tolist(), [f"{s:.3g}" for s in info.values]
    ([1.0, 1.0, 0.0], ['4', '1e-20'])
    """
    name, trunc = "oblique_projectors", as_truncation(trunc)
    first, second = (as_factors(x) or (x,) for x in (a, b))
    check_trim(name, trim)
    factors = chained(name, first + second)
    given = prepare_chain(name, "svd", factors, trunc, None, options)
    a, b = _halves(factors, len(first))
    hints = () if guess is None and align is None else (_right_vectors(name, a, b, guess, align),)
    split = given.on_chain(SvdSplitRule(name, given.options, given.trunc, (-0.5, -0.5)))
    values = block_rule(name, given.options, singular=True)
    layout = TruncatedLayout(
        Projectors,
        ("p", "q"),
        "block",
        ((-1,), (-2,)),
        trim,
        values,
        has_error=split.knows_the_error,
    )
    rule = ObliqueRule(name, given.options, split, len(first))
    # The new q times an earlier p is nearly unitary, so it needs the values to weigh it.
    turn = (
        None
        if align is None
        else Aligning(Alignment(layout.bond_axes, 1, 0.5), [_on_bond(name, align, b, 0)])
    )
    return Plan(rule, (*given.inputs, *hints), layout, factors.chain.is_dense, turn)
