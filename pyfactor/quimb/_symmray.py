"""symmray's truncation across the blocks of a sparse array, as one `svd_split_blocks`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from .._api.sectors import svd_split_blocks
from .._api.svd import svd_vals
from .._backends import Array, backend_of
from ._arguments import absorption, cut

Method = Callable[..., Any]
# symmray keeps values that are exactly equal together. Here rounding may part them by so many eps.
_TWINS = 100


def _whole_multiplet(blocks: list[Array], max_bond: int) -> int:
    """symmray exceeds `max_bond` to keep a multiplet whole. Traced shapes cannot do that."""
    backend = backend_of(blocks[0])
    try:
        values = sorted(
            (s for a in blocks for s in svd_vals(backend.constant(a)).tolist()), reverse=True
        )
    except (TypeError, RuntimeError):  # They are traced, by JAX or by PyTorch's vmap.
        return max_bond
    eps = np.finfo(backend.adopted("svd_truncated", blocks[0]).dtype).eps
    return sum(s >= values[max_bond - 1] * (1 - _TWINS * eps) for s in values)


def across_sectors(stock: Method, is_registered: Callable[[str], bool]) -> Method:
    """In place of the method by which a sparse array makes a cut that depends on its values."""

    @wraps(stock)
    def split(self: Any, *, charge_side: str = "auto", **given: Any) -> Any:
        options = {"cutoff": 0.0, "cutoff_mode": "rel", "max_bond": -1, "absorb": "both", **given}
        how = absorption(options["absorb"])
        is_svd = given.get("method", "svd") in ("svd", "svd:eig") and not given.get("fn")
        is_joint = given.get("max_bond_mode", "global") == "global" and not given.get("renorm")
        if not (is_svd and is_joint and how.powers and self.blocks and is_registered(self.backend)):
            return stock(self, charge_side=charge_side, **given)
        sectors, blocks = map(list, zip(*self.get_sector_block_pairs(), strict=True))
        count, bond = sum(min(a.shape) for a in blocks), options["max_bond"]
        bond = _whole_multiplet(blocks, bond) if 0 < bond < count else count
        trunc = cut(blocks[0], options["cutoff"], options["cutoff_mode"], bond, 0).trunc
        left, right, info = svd_split_blocks(blocks, trunc, powers=how.powers)
        try:
            ranks = [*map(int, map(backend_of(blocks[0]).xp.asarray, info.rank))]
        except TypeError:  # A traced rank has no value yet, so each sector stays padded.
            ranks = [x.shape[-1] for x in left]
        kept = [i for i, rank in enumerate(ranks) if rank]
        parts = (how.pick(left[i][:, : ranks[i]], None, right[i][: ranks[i]]) for i in kept)
        # With no cut to make, symmray asks for the factors of one block after the other.
        side = "left" if charge_side == "auto" else charge_side  # As after its own cut.
        remaining = self.copy_with(blocks={sectors[i]: blocks[i] for i in kept})
        return remaining._split_abelian(
            fn=lambda *_, **__: next(parts), charge_side=side, absorb=options["absorb"]
        )

    return split
