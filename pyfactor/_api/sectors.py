"""The sectors of a symmetric tensor, truncated together."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from .._algorithms.padded_svd import PaddedRoute
from .._algorithms.stacking import Members, choose_stacks
from .._backends import Array, backend_of
from .._calls.alignment import Aligning, as_earlier, for_factors
from .._calls.diagonal import Diagonal
from .._calls.layouts import TruncatedLayout
from .._calls.operators import Operator, Product
from .._calls.plan import Plan, public
from .._calls.results import SVD
from .._calls.sector_layout import SectorLayout, SectorSplit, SectorSVD, per_sector
from .._calls.truncating import check_trim, checked_powers, options_for, split_layout, svd_layout
from .._calls.validation import alongside, as_matrix
from .._core import trees
from .._core.options import SVD_ALGORITHMS, Options, OptionValues, non_negative
from .._core.truncation import Truncation, as_truncation
from .._rules.common.running import runner_of
from .._rules.common.truncated import TruncatedRule
from .._rules.sectors.joint import SectorsRule
from .._rules.sectors.stack import SectorRule, kind_of
from .._rules.svd.split import split_rule_for
from .._rules.svd.vectors import TruncatedSvdRule

_ALGORITHMS = (*SVD_ALGORITHMS, "full", "partial")


def _sectors(name: str, blocks: Any) -> tuple[list[Array], Any]:
    """The leaves, in one library and one dtype, and their tree."""
    leaves, tree = trees.flatten(blocks, lambda x: isinstance(x, Diagonal | Operator | Product))
    if not leaves:
        raise ValueError(
            f"{name}: blocks must be a pytree with at least one matrix, got {blocks!r}"
        )
    if any(isinstance(x, Diagonal) for x in leaves):
        raise TypeError(f"{name} does not take a Diagonal for a sector; pass its to_dense()")
    if any(isinstance(x, Operator | Product) for x in leaves):
        raise TypeError(f"{name} does not take an Operator or a Product for a sector; form it")
    placed = zip(trees.paths(tree), leaves, strict=True)
    named = [as_matrix(f"{name}: blocks{path}", x) for path, x in placed]
    sectors = alongside(name, *named)
    if len({x.shape[:-2] for x in sectors}) > 1:
        raise ValueError(
            f"{name}: all sectors must have the same batch axes, got the shapes "
            f"{[x.shape for x in sectors]}"
        )
    dtype = np.result_type(*(x.dtype for x in sectors))
    with backend_of(sectors[0]).arithmetic(sectors[0]):
        return [x if x.dtype == dtype else x.astype(dtype) for x in sectors], tree


def _weights(name: str, tree: Any, weights: Any) -> list[float]:
    if weights is None:
        return [1.0] * tree.num_leaves
    given = per_sector(f"{name}: weights", tree, weights)
    checked = [non_negative(f"{name}: each weight", weight) for weight in given]
    if min(checked) < 1:
        raise ValueError(f"{name}: a weight is a multiplicity, so at least 1, got {min(checked)}")
    return checked


def _guesses(name: str, tree: Any, guess: Any) -> list[Any]:
    """For each sector, a guess as `svd_trunc` takes it, or `None`."""
    if guess is None:
        return []
    is_result = isinstance(guess, SectorSVD | SectorSplit)
    given = per_sector(f"{name}: guess", tree, guess[-2] if is_result else guess)
    arrays = [None if x is None else as_matrix(f"{name}: guess", x) for x in given]
    return [SVD(None, None, vh) for vh in arrays] if is_result else arrays


def _members(single: TruncatedRule, sectors: list[Array]) -> list[tuple[Members, bool]]:
    """The leaves of each stack, and whether it may take the partial solver."""
    device, copies = (
        backend_of(sectors[0]).likely_device(sectors[0]),
        math.prod(sectors[0].shape[:-2]),
    )
    route = PaddedRoute("svd", single.trunc, single.options)
    shapes = tuple(x.shape[-2:] for x in sectors)
    iterative = [route.suits_the_partial_solver(device, x) for x in sectors]
    kinds = tuple(zip(iterative, (kind_of(single, shape) for shape in shapes), strict=True))
    # An exported batch may have a symbolic size.
    stacks = choose_stacks(device, shapes, kinds, copies if isinstance(copies, int) else 1)
    return [(members, iterative[members[0]]) for members in stacks]


def _plan(
    name: str,
    blocks: Any,
    trunc: Truncation,
    weights: Any,
    guess: Any,
    options: Options,
    make_rule: Callable[..., TruncatedRule],
    result: Any,
    layout: TruncatedLayout,
) -> Plan[Any]:
    sectors, tree = _sectors(name, blocks)
    weights, guesses = _weights(name, tree, weights), _guesses(name, tree, guess)
    check_trim(name, layout.trim)
    shapes = [x.shape[-2:] for x in sectors]
    dimension = math.ceil(sum(min(shape) * w for shape, w in zip(shapes, weights, strict=True)))
    single = make_rule(name, options, trunc, joint_size=dimension)
    numbers: list[Array] = []
    if not backend_of(sectors[0]).can_raise:
        single, (_, *numbers) = single.with_tolerances_as_data((sectors[0],))
    whole = replace(single, options=replace(options, alg="full"))
    outputs = (layout.fields[0], layout.fields[-1]), layout.spectrum
    chosen = _members(single, sectors)
    stacks = tuple(
        SectorRule(
            name,
            options,
            single if iterative else whole,
            *outputs,
            tuple(shapes[i] for i in members),
            tuple(weights[i] for i in members),
        )
        for members, iterative in chosen
    )
    # Among equal values the earlier shape wins, and then the earlier leaf.
    keys = [(shapes.index(shapes[i]), i) for members, _ in chosen for i in members]
    rule = SectorsRule(name, options, stacks, tuple(sorted(range(len(keys)), key=keys.__getitem__)))
    joint = SectorLayout(result, (), rule, layout, tree, tuple(members for members, _ in chosen))
    join = runner_of(sectors[0]).compiled(SectorLayout.join, static=1)
    return Plan(rule, (*join(joint, sectors, guesses), *numbers), joint)


def _aligning(name: str, blocks: Any, align: Any, powers: tuple[float, float]) -> Aligning | None:
    if align is None:
        return None
    sectors, tree = _sectors(name, blocks)
    alignment, factors = for_factors(align, powers, isinstance(align, SectorSplit))
    pairs = zip(sectors, per_sector(f"{name}: align", tree, factors), strict=True)
    return Aligning(alignment, [as_earlier(name, x, a, alignment.place) for a, x in pairs])


def _prepared(name: str, trunc: Any, given: OptionValues) -> tuple[Truncation, Options]:
    trunc = as_truncation(trunc)
    return trunc, options_for(name, trunc, given, _ALGORITHMS, singular=True)


@public
def svd_trunc_blocks(
    blocks: Any,
    trunc: Truncation | int,
    weights: Any = None,
    *,
    guess: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[SectorSVD]:
    """`svd_trunc` of each matrix `[..., m, n]` in the pytree `blocks`, with one cut across all.

    `u`, `s`, `vh` and `info.rank` are pytrees like `blocks`, and `info.error` is one number. Each
    sector has the strategy's rank bound, capped at `min(m, n)`, for its width, and zeros past its
    rank. `weights`, a pytree like `blocks`, says how often each value of a sector counts towards
    the rank and the error. Gauge: as `svd_compact`. Values may repeat across sectors; where they
    repeat inside one, use `svd_split_blocks`. `guess` warm-starts the partial solver of large
    sectors with the result, the `u` or the `vh` of nearby blocks.

    >>> blocks = {"even": jnp.diag(jnp.array([4.0, 1.0])), "odd": jnp.array([[0.0, 3.0]])}
    >>> u, s, vh, info = pf.svd_trunc_blocks(blocks, 2)
    >>> s["even"].tolist(), s["odd"].tolist(), float(info.error)
    ([4.0, 0.0], [3.0], 1.0)
    """
    name = "svd_trunc_blocks"
    (trunc, resolved), layout = _prepared(name, trunc, options), svd_layout(trim)
    return _plan(name, blocks, trunc, weights, guess, resolved, TruncatedSvdRule, SectorSVD, layout)


@public
def svd_split_blocks(
    blocks: Any,
    trunc: Truncation | int,
    weights: Any = None,
    powers: tuple[float, float] = (0.5, 0.5),
    *,
    guess: Any = None,
    align: Any = None,
    trim: bool = False,
    **options: Unpack[OptionValues],
) -> Plan[SectorSplit]:
    """`svd_split` of each matrix in the pytree `blocks`, with the one cut of `svd_trunc_blocks`.

    `left` and `right` are pytrees like `blocks`. Gauge: none. The derivative is exact, however the
    kept values repeat, for every loss that is unchanged when a unitary rotates a sector's new bond.
    `align` is as in `svd_split`, for an earlier result or its `left`.

    >>> def loss(blocks):
    ...     left, right, _ = pf.svd_split_blocks(blocks, 2)
    ...     return jnp.sum(jnp.array([[1.0, 2.0], [3.0, 4.0]]) * (left[0] @ right[0]))
    >>> jax.grad(loss)([jnp.eye(2), jnp.eye(3) / 2])[0].tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    name = "svd_split_blocks"
    powers = checked_powers(name, powers)
    make_rule = partial(split_rule_for(powers), powers=powers)
    trunc, resolved = _prepared(name, trunc, options)
    layout = split_layout(name, resolved, trim)
    turn, guess = _aligning(name, blocks, align, powers), align if guess is None else guess
    plan = _plan(name, blocks, trunc, weights, guess, resolved, make_rule, SectorSplit, layout)
    plan.aligning = turn
    return plan
