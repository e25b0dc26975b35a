"""Between what the user passes and gets, and the inputs and outputs of a rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._backends import Array, backend_of
from .._core.matrix import total
from .._rules.common.base import Arrays, Point, Rule
from .._rules.common.running import linearise, pull, push
from .._rules.eigh.block_values import BlockValuesRule
from .cotangents import check_structure, field_cotangents
from .diagonal import Diagonal
from .results import TruncationInfo


def _by_name(rule: Rule, arrays: Arrays) -> dict[str, Array]:
    return dict(zip(rule.outputs, arrays, strict=True))


@dataclass(frozen=True)
class Layout:
    """The outputs that `fields` names, as the named tuple `result`, or else as one bare array."""

    result: Any
    fields: tuple[str, ...]
    diagonal: bool = field(default=False, kw_only=True)  # Whether each field is a `Diagonal`.

    @staticmethod
    def of(result: Any, *fields: str) -> "Layout":
        """Unless `fields` are given, the outputs have the same names as the result's fields."""
        return Layout(result, fields or result._fields)

    @staticmethod
    def only(name: str = "result") -> "Layout":
        return Layout(None, (name,))

    @property
    def reads(self) -> tuple[str, ...]:
        """All the outputs that go into the result."""
        return self.fields

    def _packed(self, named: Mapping[str, Array]) -> Any:
        arrays = [Diagonal(named[x]) if self.diagonal else named.get(x) for x in self.fields]
        return self.result(*arrays) if self.result else arrays[0]

    def pack(self, rule: Rule, point: Point) -> Any:
        return self._packed(_by_name(rule, point.outputs) | rule.discrete(point.aux))

    def pack_tangents(self, rule: Rule, point: Point, tangents: Arrays) -> Any:
        return self._packed(_by_name(rule, tangents))

    def validated(self, out: Any, padded: Any, cotangents: Any) -> list[Any]:
        """The user's cotangents of `out`, which is `padded` after trimming, fit for `unpack`."""
        return field_cotangents(out, padded, cotangents)

    def unpack(self, rule: Rule, point: Point, cotangents: list[Any]) -> Arrays:
        """The cotangents of the outputs, from one for each field of the result."""
        return tuple(map(dict(zip(self.fields, cotangents, strict=False)).get, rule.outputs))

    def trimmed(self, result: Any, like: Any) -> Any:
        """A result or its tangent, cut to the rank of the result `like`, if that was asked for."""
        return result

    def leaves(self, what: str, arguments: Sequence[Any]) -> list[Any]:
        """The arrays in the arguments that are differentiated, or in their tangents."""
        return list(arguments)

    def from_leaves(self, leaves: list[Array]) -> Any:
        """The inverse of `leaves`, with a single argument by itself."""
        return tuple(leaves) if len(leaves) > 1 else leaves[0]

    def to_inputs(self, tangents: list[Array], inputs: Arrays) -> Arrays:
        """From a tangent for each leaf to one for each input of the rule."""
        xp, pairs = backend_of(inputs[0]).xp, zip(tangents, inputs, strict=False)
        given = [xp.broadcast_to(dx, x.shape).astype(x.dtype) for dx, x in pairs]
        return *given, *[None] * (len(inputs) - len(given))

    def from_inputs(self, gradients: Arrays, inputs: Arrays) -> Sequence[Array]:
        """From a gradient for each input to one for each leaf, which may yet be broadcast."""
        return gradients


@dataclass(frozen=True)
class TruncatedLayout(Layout):
    """The fields, then `info`. `bond_axes` are those of each field that run over the new bond.

    The output `spectrum` holds the kept values or, if there is a `block_rule`, the kept block.
    """

    spectrum: str
    bond_axes: tuple[tuple[int, ...], ...]
    trim: bool
    block_rule: BlockValuesRule | None = None
    has_error: bool = field(default=True, kw_only=True)  # If not, that output is the largest value.

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.fields, self.spectrum, "error")))

    def _block_point(self, rule: Rule, point: Point) -> Point:
        assert self.block_rule
        named, rank = _by_name(rule, point.outputs), rule.discrete(point.aux)["rank"]
        inputs = named[self.spectrum], rank, backend_of(rank).constant(named["error"])
        return linearise(self.block_rule, inputs, point.site)

    def _result(self, named: Mapping[str, Array], of_block: Arrays | None) -> Any:
        """`of_block` are the outputs of the `block_rule`, or their tangents."""
        spectrum = named[self.spectrum]
        rank, partial, products = map(named.get, ("rank", "partial", "products"))
        info = TruncationInfo(rank, named["error"], partial, products, spectrum)
        info = replace(info, residual=named.get("residual"))
        info = info if self.has_error else replace(info, error=None, _top=info.error)
        if of_block:
            values, _, splitting = of_block
            rule = self.block_rule
            info = replace(info, _values=values, _block=spectrum, _splitting=splitting, _rule=rule)
        return self.result(*(named[name] for name in self.fields), info)

    def pack(self, rule: Rule, point: Point) -> Any:
        named = _by_name(rule, point.outputs) | rule.discrete(point.aux)
        backend, residual = backend_of(named["error"]), named.get("residual")
        if residual is None or not backend.can_raise:  # With the error's dtype, and its NaN.
            named["residual"] = total(residual, 0 * backend.constant(named["error"]))
        of_block = self._block_point(rule, point).outputs if self.block_rule else None
        return self._result(named, of_block)

    def pack_tangents(self, rule: Rule, point: Point, tangents: Arrays) -> Any:
        named, of_block = _by_name(rule, tangents), None
        if self.block_rule:
            moved = named[self.spectrum], None, None
            of_block = push(self.block_rule, self._block_point(rule, point), moved)
        return self._result(named, of_block)

    def validated(self, out: Any, padded: Any, cotangents: Any) -> list[Any]:
        check_structure(out, cotangents)
        if not self.has_error and (cotangents[-1] or {}).get("error") is not None:
            raise ValueError("pullback: this info.error is None, so it takes no cotangent")
        return super().validated(out, padded, cotangents)

    def unpack(self, rule: Rule, point: Point, cotangents: list[Any]) -> Arrays:
        bars, info = dict(zip(self.fields, cotangents, strict=False)), cotangents[-1] or {}
        values = info.get("values")
        if values is not None and self.block_rule:
            values = pull(self.block_rule, self._block_point(rule, point), (values, None, None))[0]
        bars |= {"error": info.get("error"), self.spectrum: total(bars.get(self.spectrum), values)}
        return tuple(map(bars.get, rule.outputs))

    def trimmed(self, result: Any, like: Any) -> Any:
        if not self.trim:
            return result
        try:
            k = int(like.info.rank.max()) if like.info.rank.size else 0
        except TypeError:  # A traced number has no value yet.
            raise ValueError(
                "trim=True makes shapes depend on the values, which are not known under jit, vmap "
                "or scan; leave it out and use info.rank, past which everything is zero"
            ) from None
        fields = [
            x[(..., *(slice(k if axis in axes else None) for axis in range(min(axes), 0)))]
            for x, axes in zip(result, self.bond_axes, strict=False)
        ]
        return self.result(*fields, self._trimmed_info(result.info, k))

    def _trimmed_info(self, info: TruncationInfo, k: int) -> TruncationInfo:
        return info._trimmed(k)


@dataclass(frozen=True)
class NullLayout(TruncatedLayout):
    """`info.rank` counts the vectors of the basis, and not the values, which are those kept."""

    def pack(self, rule: Rule, point: Point) -> Any:
        basis, info = super().pack(rule, point)
        return self.result(basis, replace(info, rank=basis.shape[-1] - info.rank, _kept=info.rank))

    def _trimmed_info(self, info: TruncationInfo, k: int) -> TruncationInfo:
        return info
