"""Between the user's pytrees of sectors and the padded stacks that the rule sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._algorithms.stacking import (
    Members,
    Shape,
    choose_stacks,
    envelope,
    fitted,
    stacked,
    unstacked,
)
from .._backends import Array, backend_of
from .._core import trees
from .._core.libraries import uncompiled
from .._rules.common.base import Arrays, Point, Rule
from .._rules.common.running import runner_of
from .._rules.eigh.block_values import BlockValuesRule
from .._rules.sectors.joint import SectorsRule
from .._rules.sectors.stack import SectorRule, SectorValuesRule
from .cotangents import as_cotangent, check_structure, field_cotangents
from .layouts import Layout, TruncatedLayout
from .results import TruncationInfo
from .truncating import guess_vectors

# The arrays of a `TruncationInfo` that run over the new bond, and how often each does.
_BOND_AXES = {"_values": 1, "_block": 2, "_splitting": 2}


def per_sector(what: str, tree: Any, given: Any) -> list[Any]:
    """What `given` holds for each leaf of `tree`."""
    try:
        return tree.flatten_up_to(given)
    except (ValueError, TypeError):
        raise ValueError(
            f"{what} must have the structure of blocks, {tree}, got {trees.flatten(given)[1]}"
        ) from None


def _by_leaf(stacks: Sequence[Members], parts: Sequence[Sequence[Any]]) -> list[Any]:
    """From one item for each member of each stack to a list over the leaves."""
    pairs = (pair for own in zip(stacks, parts, strict=True) for pair in zip(*own, strict=True))
    return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]


def _for_stack(rule: BlockValuesRule | None, widths: tuple[int, ...]) -> SectorValuesRule | None:
    return SectorValuesRule(**vars(rule), widths=widths) if rule else None


def _values(infos: list[TruncationInfo]) -> list[Array]:
    """The `values` of each. Where reading them is checked, that is done a stack at a time."""
    first, backend = infos[0], backend_of(infos[0]._block)
    is_watched = first._rule and first._rule.checked and backend.is_symbolic(first._block)
    if not is_watched or first._is_tangent:
        return [info.values for info in infos]
    infos = backend.adopted("values", infos)
    shapes = tuple(info._block.shape[-2:] for info in infos)
    stacks = choose_stacks(backend.likely_device(first._block), shapes, (None,) * len(infos))
    parts = []
    for members in stacks:
        widths = tuple(shapes[i][0] for i in members)
        arrays = {
            name: stacked([getattr(infos[i], name) for i in members], (max(widths),) * axes)
            for name, axes in {"rank": 0, "error": 0, **_BOND_AXES}.items()
        }
        whole = replace(first, **arrays, _rule=_for_stack(first._rule, widths))
        parts.append(unstacked(backend.adopted("values", whole.values), list(zip(widths))))
    return backend.returned(_by_leaf(stacks, parts))


@dataclass(frozen=True, repr=False)
class SectorInfo:
    """What a truncation across sectors did: a pytree, read by attribute.

    Attributes:
        rank: For each sector, how many values were kept. Everything past it is exactly zero.
        error: The one 2-norm of all discarded values, each counted as often as its weight says.
        values: For each sector, the kept values, differentiated as by `svd_vals`.
        partial: For each sector, whether its result came from the partial solver.
        products: For each sector, how many products with a block of vectors that solver took.

    >>> info = pf.svd_trunc_blocks([3 * np.eye(1), 2 * np.eye(1)], 1, weights=[1, 4]).info
    >>> [int(rank) for rank in info.rank], float(info.error)
    ([1, 0], 4.0)
    """

    error: Array
    _sectors: Any

    def _infos(self) -> tuple[list[TruncationInfo], Any]:
        return trees.flatten(self._sectors, lambda x: isinstance(x, TruncationInfo))

    def _each(self, name: str) -> Any:
        infos, structure = self._infos()
        return structure.unflatten(getattr(info, name) for info in infos)

    @property
    def rank(self) -> Any:
        return self._each("rank")

    @property
    def partial(self) -> Any:
        return self._each("partial")

    @property
    def products(self) -> Any:
        return self._each("products")

    @property
    def _values(self) -> Any:
        return self._each("_values")

    @property
    @uncompiled
    def values(self) -> Any:
        infos, structure = self._infos()
        return structure.unflatten(_values(infos))

    def __repr__(self) -> str:
        return f"SectorInfo(rank={self.rank!r}, error={self.error!r}, values={self._values!r})"


class SectorSVD(NamedTuple):
    u: Any
    s: Any
    vh: Any
    info: SectorInfo


class SectorSplit(NamedTuple):
    left: Any
    right: Any
    info: SectorInfo


@dataclass(frozen=True)
class SectorLayout(Layout):
    """`single` lays out one matrix. `members` lists the leaves of `tree` that each stack holds."""

    rule: SectorsRule
    single: TruncatedLayout
    tree: Any
    members: tuple[Members, ...]

    def join(self, sectors: list[Array], guesses: Sequence[Any] = ()) -> Arrays:
        """The rule's inputs, from the leaves and from a guess, or `None`, for each."""
        with backend_of(sectors[0]).arithmetic(sectors[0]):
            # The solver fills up a guess with random vectors, so it may well be empty.
            vectors = [
                guess_vectors(self.rule.name, "svd", a, a[..., :0, :] if guess is None else guess)
                for a, guess in zip(sectors, guesses, strict=False)
            ]
            return runner_of(sectors[0]).rearranged(self._padded, *sectors, *vectors)

    def _padded(self, *arrays: Array) -> Arrays:
        """The stacks of the sectors, then those of the guessed vectors, if any follow them."""
        vectors, inputs, guesses = arrays[self.tree.num_leaves :], [], []
        for own, members in zip(self.rule.stacks, self.members, strict=True):
            inputs.append(stacked([arrays[i] for i in members], envelope(own.shapes)))
            if vectors and own.route.iterative:
                shape = inputs[-1].shape[-1], max(own.widths)
                guesses.append(stacked([fitted(vectors[i], shape) for i in members], shape))
        return *inputs, *guesses

    def _layout(self, own: SectorRule) -> TruncatedLayout:
        return replace(self.single, block_rule=_for_stack(self.single.block_rule, own.widths))

    def _unstacked(self, own: SectorRule, result: Any) -> list[Any]:
        """From the result of a stack to that of each of its sectors."""
        *arrays, info = result
        pairs = zip(arrays, self.single.fields, strict=True)
        factors = [unstacked(x, own.shapes_of(name)) for x, name in pairs]
        parts = {
            name: unstacked(x, [(w,) * _BOND_AXES.get(name, 0) for w in own.widths])
            for name, x in vars(info).items()
            if name != "_rule" and x is not None
        }
        blank = replace(info, _rule=self.single.block_rule)
        infos = [
            replace(blank, **{name: x[i] for name, x in parts.items()})
            for i in range(len(own.shapes))
        ]
        return [self.single.result(*sector) for sector in zip(*factors, infos, strict=True)]

    def _gathered(self, sectors: list[Any], error: Array) -> Any:
        *fields, infos = (self.tree.unflatten(field) for field in zip(*sectors, strict=True))
        return self.result(*fields, SectorInfo(error, infos))

    def _sectors(self, result: Any) -> list[Any]:
        """For each leaf, the result that a single matrix would have."""
        fields = map(self.tree.flatten_up_to, (*result[:-1], result.info._sectors))
        return [self.single.result(*own) for own in zip(*fields, strict=True)]

    def pack(self, rule: Rule, point: Point) -> Any:
        pairs = zip(self.rule.stacks, self.rule.points(point), strict=True)
        parts = [self._unstacked(own, self._layout(own).pack(own, at)) for own, at in pairs]
        return self._gathered(_by_leaf(self.members, parts), point.outputs[-1])

    def pack_tangents(self, rule: Rule, point: Point, tangents: Arrays) -> Any:
        each = self.rule.stacks, self.rule.points(point), self.rule.by_stack(tangents)
        parts = [
            self._unstacked(own, self._layout(own).pack_tangents(own, at, moved))
            for own, at, moved in zip(*each, strict=True)
        ]
        return self._gathered(_by_leaf(self.members, parts), tangents[-1])

    def validated(self, out: Any, padded: Any, cotangents: Any) -> list[Any]:
        """For each factor and for the values, a list over the leaves. Then the error's."""
        check_structure(out, cotangents)
        factors, info, checked = cotangents[:-1], cotangents[-1] or {}, []
        named = zip((*out._fields[:-1], "values"), (*factors, info.get("values")), strict=True)
        given = [self.leaves(f"pullback: the cotangent of {name}", [bar]) for name, bar in named]
        for own, whole, *bars in zip(
            self._sectors(out), self._sectors(padded), *given, strict=True
        ):
            *fields, about = field_cotangents(own, whole, (*bars[:-1], {"values": bars[-1]}))
            checked.append((*fields, about["values"]))
        error = as_cotangent("error", info.get("error"), out.info.error)
        return [*zip(*checked, strict=True), error]

    def unpack(self, rule: Rule, point: Point, cotangents: list[Any]) -> Arrays:
        *per_leaf, error = cotangents

        def padded(bars: list[Array | None], shape: Shape) -> Array | None:
            like = next((bar for bar in bars if bar is not None), None)
            if like is None:
                return None
            nothing = fitted(like, (0,) * len(shape))
            return stacked([nothing if bar is None else bar for bar in bars], shape)

        unpacked: list[Array] = []
        stacks = self.rule.stacks, self.members, self.rule.points(point)
        for own, members, at in zip(*stacks, strict=True):
            named, rank = own.named(at.outputs), at.aux.scale.ndim
            shapes = [getattr(named, name).shape[rank:] for name in self.single.fields]
            given = ([bars[i] for i in members] for bars in per_leaf)
            *factors, values = map(padded, given, [*shapes, at.aux.saved.kept.shape[-1:]])
            unpacked += self._layout(own).unpack(own, at, [*factors, {"values": values}])
        return *unpacked, error

    def trimmed(self, result: Any, like: Any) -> Any:
        if not self.single.trim:
            return result
        cut = map(self.single.trimmed, self._sectors(result), self._sectors(like))
        return self._gathered(list(cut), result.info.error)

    def leaves(self, what: str, arguments: Sequence[Any]) -> list[Any]:
        (given,) = arguments
        return (
            [None] * self.tree.num_leaves if given is None else per_sector(what, self.tree, given)
        )

    def from_leaves(self, leaves: list[Array]) -> Any:
        return self.tree.unflatten(leaves)

    def to_inputs(self, tangents: list[Array], inputs: Arrays) -> Arrays:
        given = self.join([dx.astype(inputs[0].dtype) for dx in tangents])
        return *given, *[None] * (len(inputs) - len(given))

    def from_inputs(self, gradients: Arrays, inputs: Arrays) -> Sequence[Array]:
        parts = [
            [None] * len(own.shapes) if gradient is None else unstacked(gradient, own.shapes)
            for own, gradient in zip(self.rule.stacks, gradients, strict=False)
        ]
        return _by_leaf(self.members, parts)
