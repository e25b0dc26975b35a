"""The projectors that truncate the bond between two halves of a network."""

from dataclasses import replace
from typing import Any, Unpack

from .._backends import Array, backend_of
from .._calls.chaining import Chained, chained
from .._calls.layouts import TruncatedLayout
from .._calls.operators import as_factors
from .._calls.plan import Plan, of_two_arrays, public
from .._calls.results import Projectors
from .._calls.truncating import block_rule, check_trim, guess_vectors, prepare_chain
from .._core.matrix import adjoint
from .._core.options import OptionValues
from .._core.truncation import Truncation, as_truncation
from .._rules.operators.oblique import ObliqueRule
from .._rules.svd.split import SvdSplitRule


def _right_vectors(name: str, given: Chained, bond: int, guess: Any) -> Array:
    """`q b = s^½ vh`, so an earlier `q` gives right vectors, however the outer legs have turned."""
    chain, backend = given.chain, backend_of(given.like)
    b = replace(chain, factors=chain.factors[bond:])
    b_map = Chained(b, given.arrays[chain.count - b.count :], given.like).as_map()
    q = guess[1] if isinstance(guess, tuple) else guess
    q = backend_of(q).adopted(name, q)
    if getattr(q, "ndim", 0) < 2 or q.shape[-1] != b.shape[0]:
        raise ValueError(
            f"{name}: guess must be an earlier result, or its q of shape [..., k, {b.shape[0]}]"
        )
    square = replace(b_map, shape=(*b_map.shape[:-1], b.shape[0]))
    with backend.arithmetic(given.like):
        return b_map.adjoint_times(guess_vectors(name, "eigh", square, adjoint(q)))


@of_two_arrays
@public
def oblique_projectors(
    a: Any,
    b: Any,
    trunc: Truncation | int,
    *,
    guess: Any = None,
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

    >>> a, b = np.diag([1.0, 1e-10, 1e-11]), np.diag([4.0, 1e-10, 1e-11])
    >>> p, q, info = pf.oblique_projectors(a, b, 2)
    >>> np.diag(p @ q).round(12).tolist(), [f"{s:.3g}" for s in info.values]
    ([1.0, 1.0, 0.0], ['4', '1e-20'])
    """
    name, trunc, (first, second) = (
        "oblique_projectors",
        as_truncation(trunc),
        (as_factors(x) or (x,) for x in (a, b)),
    )
    check_trim(name, trim)
    factors = chained(name, first + second)
    given = prepare_chain(name, "svd", factors, trunc, None, options)
    hints = () if guess is None else (_right_vectors(name, factors, len(first), guess),)
    split = given.on_chain(SvdSplitRule(name, given.options, trunc, (-0.5, -0.5)))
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
    return Plan(rule, (*given.inputs, *hints), layout, compiled=factors.chain.is_dense)
