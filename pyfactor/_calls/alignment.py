"""Turns the new bond of a subspace form to lie closest to an earlier one.

Of all unitaries `G`, the polar factor of `Fᴴ F₀` brings `F G` closest to `F₀`. It is held constant
in derivatives: a loss that contracts the bond cannot tell, and at a fixed point it stands still.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._algorithms.maps import LinearMap
from .._algorithms.newton_schulz import polar_factor
from .._algorithms.stacking import fitted, stacked, unstacked
from .._backends import Array, Backend, backend_of
from .._core import trees
from .._core.matrix import (
    adjoint,
    identity,
    inverse_size,
    is_complex,
    largest,
    masked,
    per_column,
    per_matrix,
    per_row,
)
from .diagonal import Diagonal
from .validation import alongside, as_matrix


def _nearest_unitary(backend: Backend, overlap: Array, rank: Array) -> Array:
    """It leaves the padding in its place, and all of a bond that has no earlier one."""
    xp, k = backend.xp, overlap.shape[-1]
    live = xp.arange(k) < rank[..., None]
    live = per_row(live) & per_column(live)
    overlap = masked(live & xp.isfinite(overlap), overlap)
    size = largest(overlap)
    live, unit = live & per_matrix(inverse_size(size) > 0), identity(k, overlap)
    turn = polar_factor(backend, xp.where(live, overlap * per_matrix(inverse_size(size)), unit))
    return xp.where(live, turn, unit)


@dataclass(frozen=True)
class Alignment:
    """For a result whose fields have these `bond_axes`. Each is an array, or one for each sector.

    The field at `place` is compared with the earlier factor, and each row of that overlap is
    multiplied by its value to the `power`.
    """

    bond_axes: tuple[tuple[int, ...], ...]
    place: int
    power: float = 0

    def _overlap(self, factor: Array, earlier: Array, values: Array) -> Array:
        factor = factor if self.bond_axes[self.place] == (-1,) else adjoint(factor)
        overlap = adjoint(factor) @ fitted(earlier, factor.shape[-1:])
        if self.power == 0:
            return overlap
        size = values * inverse_size(largest(values, -1))[..., None]
        return per_row(size**self.power if self.power > 0 else inverse_size(size)) * overlap

    def turns(self, result: Any, earlier: Sequence[Array]) -> list[Array]:
        """One `G` for each sector."""
        backend, info = backend_of(earlier[0]), getattr(result, "info", None)
        factors = trees.flatten(result[self.place])[0]
        values, ranks = (
            [None] * len(factors) if info is None else trees.flatten(getattr(info, name))[0]
            for name in ("_values", "rank")
        )
        overlaps = [*map(self._overlap, *backend.constant((factors, earlier, values)))]
        shapes = [x.shape[-2:] for x in overlaps]
        if max(shapes)[0] == 0:
            return overlaps
        if len(shapes) > 1:
            turns = backend.on_device(
                _nearest_unitary, stacked(overlaps, max(shapes)), stacked(ranks, ())
            )
            return unstacked(turns, shapes)
        rank = (
            backend.xp.full(overlaps[0].shape[:-2], shapes[0][0], "int32")
            if info is None
            else ranks[0]
        )
        return [backend.on_device(_nearest_unitary, overlaps[0], rank)]

    def turned(
        self, fields: Sequence[Any], turns: list[Array], keep_none: bool = False
    ) -> list[Any]:
        """The `fields` of a result or its tangent. With `keep_none`, a sector may be `None`."""

        def turn(x: Array, g: Array, axes: tuple[int, ...]) -> Array:
            x = x @ g if x is not None and -1 in axes else x
            return adjoint(g) @ x if x is not None and -2 in axes else x

        parts = list(fields)
        for i, axes in enumerate(self.bond_axes):
            leaves, tree = trees.flatten(parts[i], lambda x: keep_none and x is None)
            parts[i] = tree.unflatten(turn(x, g, axes) for x, g in zip(leaves, turns, strict=True))
        return parts

    def aligned(self, result: Any, earlier: Sequence[Array]) -> Any:
        with backend_of(earlier[0]).arithmetic(earlier[0]):
            return result._make(self.turned(result, self.turns(result, earlier)))


class Aligning(NamedTuple):
    alignment: Alignment
    earlier: list[Array]  # For each sector, with the bond last.


def as_earlier(name: str, given: Any, a: Array, place: int) -> Array:
    """An earlier left or right factor of `a`, with the bond last, and otherwise like `a`."""
    x, backend = as_matrix(f"{name}: align", given), backend_of(a)
    if (other := backend_of(x)).differentiates and not backend.differentiates:
        raise TypeError(f"{name}: align is a {other.library} array but a is not; convert one")
    batch, rows, shape = a.shape[:-2], a.shape[place - 2], x.shape
    fits = len(shape) <= a.ndim and all(
        n in (1, m) for n, m in zip(shape[-3::-1], batch[::-1], strict=False)
    )
    if not fits or shape[place - 2] != rows:
        raise ValueError(
            f"{name}: align must be an earlier result, or its left factor of shape "
            f"[..., {a.shape[-2]}, k] with the batch {batch}, got shape {shape}"
        )
    anchor = a.like if isinstance(a, LinearMap) else a
    with backend.arithmetic(anchor):
        x = backend.constant(alongside(name, anchor, x)[1])
        x = (x if is_complex(a) else x.real).astype(a.dtype)
        return backend.xp.broadcast_to(
            adjoint(x) if place else x, (*batch, rows, shape[-1 - place])
        )


def for_factors(align: Any, powers: tuple[float, float], is_result: bool) -> tuple[Alignment, Any]:
    """For two factors with these `powers` of the values: how to align, and the earlier factor.

    Of a whole result, the factor that is nearer to an isometry shows the bond best.
    """
    left, right = ((abs(power), power < 0) for power in powers)
    place = int(is_result and right < left)
    # The overlap carries twice the factor's power. The square of the values would drown the small
    # ones in rounding, and a negative power the large ones.
    power = -1 if powers[place] == 1 else 0.5 - 2 * powers[place] if powers[place] < 0 else 0
    return Alignment(((-1,), (-2,)), place, power), align[place] if is_result else align


def aligning(name: str, align: Any, a: Array, powers: tuple[float, float]) -> Aligning | None:
    """For two factors of `a`, an array or a map."""
    if align is None:
        return None
    if isinstance(a, Diagonal):
        raise TypeError(f"{name}: align does not go with a Diagonal; pass a.to_dense()")
    alignment, factor = for_factors(align, powers, isinstance(align, tuple))
    return Aligning(alignment, [as_earlier(name, factor, a, alignment.place)])
