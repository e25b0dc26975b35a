"""`svd_split`: a truncated matrix as `left = U Sᵖ` and `right = Sᵠ Vᴴ`, with no basis singled out.

block.py has the derivative of `U`, `S` and `V`, and this applies the chain rule to it. Those three,
and the powers of `S`, are hidden outputs, so that a second derivative can see how they move.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ..._algorithms.truncated import Truncated
from ..._backends import Array, Backend
from ..._core.matrix import (
    adjoint,
    antihermitian_part,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    is_complex,
    largest,
    masked,
    per_column,
    per_row,
    project_out,
    total,
)
from ..._core.truncation import leading_end
from ..common.base import Arrays, Factors, Named
from ..common.checks import Check, Findings, Judge, all_of
from ..common.clusters import all_pairs, check_null_vectors
from ..common.complement import Pair, SingularComplement
from ..common.problems import BOND_BASIS, NULL_POWER, NULL_VALUES
from ..common.truncated import TruncatedRule
from .block import KeptBlock, Moved, raised

POWERS = (0.0, 0.5, -0.5, 1.0, -1.0)
_POWER_NAMES = {1.0: "block", 0.5: "root", -0.5: "inverse_root", -1.0: "inverse"}


def _power(arrays: Named, p: float) -> Array:
    """`Sᵖ` among the outputs, or its cotangent among theirs."""
    return getattr(arrays, _POWER_NAMES[p])


@dataclass(frozen=True)
class SvdSplitRule(TruncatedRule):
    """For any `powers`, with the rotation shared equally. See also `AbsorbedSplitRule`."""

    powers: tuple[float, float]

    kind = "svd"
    other_form = "svd_trunc"

    @property
    def _hidden_powers(self) -> list[float]:
        """The powers of `S` that the derivative uses, other than `S` itself."""
        used = {*self.powers, *(abs(p) for p in self.powers)}
        return [p for p in _POWER_NAMES if p != 1 and p in used]

    @property
    def degrees(self) -> Mapping[str, float]:
        visible = {"left": self.powers[0], "right": self.powers[1], "block": 1, "error": 1}
        return {**visible, "u": 0, "vh": 0, **{_POWER_NAMES[p]: p for p in self._hidden_powers}}

    def arranged(self, backend: Backend, kept: Truncated) -> Arrays:
        u, s, v, error, cut = kept
        nonzero = ~self.route.resolution(cut.spectrum).is_zero(s) if min(self.powers) < 0 else None
        diagonals = {p: raised(s, nonzero, p) for p in (1, *self._hidden_powers)}
        sides = zip((u, v), self.powers, strict=True)
        left, right = (x if p == 0 else x * per_column(diagonals[p]) for x, p in sides)
        powers = map(diagonal_matrix, diagonals.values())
        block, *hidden = (x.astype(u.dtype) if is_complex(u) else x for x in powers)
        return left, adjoint(right), block, error, u, adjoint(v), *hidden

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        """The product rule: `d left = dU Sᵖ + U Dₚ(dS)`, and likewise for `rightᴴ = V Sᵠ`."""
        block = self._block(at, share=0.5)
        moved, solved = block.push(da)
        factors = [
            dx if p == 0 else block.times_power(dx, p) + x @ block.power_derivative(p, moved.s)
            for x, dx, p in zip(block.bases, moved.bases, self.powers, strict=True)
        ]
        check = all_of(solved, partial(self._check_tangent, at, block, da, moved.m))
        return self._tangents(at, block, da, moved, *factors), check

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """The adjoint of the product rule gives the cotangents of `U`, `V` and `S`,

            Ū = left̄ Sᵖ,    V̄ = right̄ᴴ Sᵠ,    S̄ = block̄ + Dₚ(Uᴴ left̄) + D_q(Vᴴ right̄ᴴ).

        `block` is the hidden output `S`, through which `info.values` flows. `KeptBlock.pull` turns
        the three into `M̄`, `X̃` and `Ỹ`, and then

            Ā = (U M̄ + X̃) Vᴴ + U Ỹᴴ + Ē A⊥/E,

        where the last term is that of the truncation error `E`.
        """
        block = self._block(at, share=0.5)
        factor_bars, basis_bars, power_bars = self._unpadded(at, bars)
        overlaps, inside = block.overlaps(factor_bars), block.overlaps(basis_bars)
        for side, p in enumerate(self.powers):
            bar, along = factor_bars[side], overlaps[side]
            if bar is not None and p != 0:
                power_bars[p] = total(power_bars[p], along)
                bar, along = block.times_power(bar, p), block.times_power(along, p)
            basis_bars[side], inside[side] = (
                total(basis_bars[side], bar),
                total(inside[side], along),
            )
        s_bar = total(*(block.power_derivative(p, x) for p, x in power_bars.items()))
        (m_bar, outside), solved = block.pull(s_bar, inside, basis_bars)
        gradient = self._gradient(block, m_bar, outside, bars.error)
        check = partial(self._check_cotangents, at, block, bars, factor_bars, overlaps, m_bar)
        return gradient, all_of(solved, check)

    def _block(self, at: Factors, share: float) -> KeptBlock:
        u, s, v = at.outputs.u, at.outputs.block, adjoint(at.outputs.vh)
        powers = {p: _power(at.outputs, p) for p in (1, *self._hidden_powers)}
        return KeptBlock(self.complement(at, SingularComplement, u, s, v), share, powers)

    def _tangents(
        self, at: Factors, block: KeptBlock, da: Array, moved: Moved, left: Array, right: Array
    ) -> Arrays:
        """Those of all the outputs, given those of `left` and `rightᴴ`."""
        hidden = (block.power_derivative(p, moved.s) for p in self._hidden_powers)
        (du, dv), error = moved.bases, self.error_tangent(block.complement, da)
        return left, adjoint(right), moved.s, error, du, adjoint(dv), *hidden

    def _gradient(self, block: KeptBlock, m_bar: Array, outside: Pair, error_bar: Array) -> Array:
        """`(U M̄ + X̃) Vᴴ + U Ỹᴴ + Ē A⊥/E`."""
        kept = block.complement.gradient(m_bar, *outside)
        return self.with_error(kept, block.complement, error_bar)

    def _unpadded(
        self, at: Factors, bars: Named
    ) -> tuple[list[Array], list[Array], dict[float, Array]]:
        """The cotangents of `[left, rightᴴ]`, of `[U, V]`, and of each power of `S`."""
        factor_bars = [self.without_padding(at, bar) for bar in (bars.left, adjoint(bars.right))]
        basis_bars = [self.without_padding(at, bar) for bar in (bars.u, adjoint(bars.vh))]
        power_bars = {p: _power(bars, p) for p in (1.0, *self._hidden_powers)}
        if bars.block is not None and self.is_padded:
            power_bars[1] = masked(all_pairs(at.saved.kept), bars.block)
        return factor_bars, basis_bars, power_bars

    def _check_zeros(self, at: Factors, zero: Array | None, m: Array, judge: Judge) -> Findings:
        """Are the kept values that are `zero` a problem, where `m` is `M` or `M̄`?"""
        if zero is None:
            return
        if not set(self.powers) <= {0, 1}:
            # The cotangents of `left @ right` vanish with the roots, and would hide the loss.
            yield judge.whenever(NULL_POWER, zero.any(axis=-1))
        elif m is not None and not self._zeros_are_harmless(at):
            yield judge.excess(NULL_VALUES, largest(masked(all_pairs(zero), m)))

    def _zeros_are_harmless(self, at: Factors) -> bool:
        """Zeros that only fill up a rank are padding, and get the derivative at fixed rank."""
        return self.powers != (0, 0) and self._keeps_the_largest and not self.discards_nothing(at)

    @property
    def _keeps_the_largest(self) -> bool:
        """If so, a kept zero implies that all discarded values are zero."""
        return leading_end(self.trunc).startswith("largest")

    def _check_tangent(
        self, at: Factors, block: KeptBlock, da: Array, m: Array, judge: Judge
    ) -> Findings:
        yield from block.complement.check_tangent(judge, da, diagonal(m).real, zeros=False)
        yield from self._check_zeros(at, block.complement.zero, m, judge)

    def _check_cotangents(
        self,
        at: Factors,
        block: KeptBlock,
        bars: Named,
        factor_bars: list[Array],
        overlaps: list[Array],
        m_bar: Array,
        judge: Judge,
    ) -> Findings:
        zero = block.complement.zero
        if not block.complement.is_plain:
            weights = None if m_bar is None else hermitian_part(m_bar)
            yield from block.complement.check_cotangent(judge, weights, bars.error, zeros=False)
        if bars.left is None and bars.right is None:
            return
        yield from self._check_zeros(at, zero, m_bar, judge)
        hidden = bars.u, bars.vh, *(_power(bars, p) for p in self._hidden_powers)
        if any(bar is not None for bar in hidden):
            return  # At second order only the sum with the hidden outputs' share is invariant.
        # The loss's derivative along left → left G, right → Gᴴ right.
        turns = (
            x if x is None or p == 0 else per_row(block.diagonals[p]) * x
            for x, p in zip(overlaps, self.powers, strict=True)
        )
        lengths = {p: 1 if p == 0 else largest(block.diagonals[p], -1) for p in set(self.powers)}
        given = factor_bars if self.is_padded else (bars.left, bars.right)
        terms = zip(map(lengths.get, self.powers), given, strict=True)
        yield judge.torque(BOND_BASIS, antihermitian_part(total(*turns)), *terms)
        if self.powers == (0, 0) and zero is not None:
            yield from check_null_vectors(judge, all_pairs(zero), *overlaps)


@dataclass(frozen=True)
class AbsorbedSplitRule(SvdSplitRule):
    """For the powers (1, 0) and (0, 1): one factor absorbs `S`, and the other is an isometry.

    The formulas are those for (1, 0), where `left = U S = A V`. With the share `c = 1`, `Ω` drops
    out of both factors, so that zero values do no harm. For (0, 1), exchange the two sides.
    """

    def _exchanged(self, first: Array, second: Array) -> Pair:
        """Between the order left, right and the order absorbing side, isometry."""
        return (first, second) if self.powers[0] else (second, first)

    def _oriented_block(self, m: Array) -> Array:
        return m if self.powers[0] else adjoint(m)

    def _in_zero_columns(self, block: KeptBlock, x: Array) -> Array:
        """`Π₀(x)`: the part of `x` outside the span of `U`, in the columns where `X S` is zero."""
        zero, u = block.complement.zero, self._exchanged(*block.bases)[0]
        return None if zero is None else masked(per_column(zero), project_out(u, x))

    def _plus_discarded(self, x: Array | None, through_a: Callable[[], Array]) -> Array | None:
        """Adds a term in `A⊥`, which meets a kept zero only if the smallest values are kept."""
        return x if self._keeps_the_largest else total(x, through_a())

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        """`d left = U M + X S + Π₀(dA V + A Y)` and `d rightᴴ = Y`."""
        block = self._block(at, share=self.powers[0])
        moved, solved = block.push(da)
        (u, _), (x, y), (image, _) = (
            self._exchanged(*pair) for pair in (block.bases, moved.outside, moved.images)
        )
        image = self._plus_discarded(image, lambda: self._oriented_block(at.a) @ y)
        absorbing = u @ self._oriented_block(moved.m) + block.times_power(x, 1)
        factors = self._exchanged(total(absorbing, self._in_zero_columns(block, image)), y)
        check = partial(self._check_tangent, at, block, da, moved.m)
        return self._tangents(at, block, da, moved, *factors), self._with_cut(at, solved, check)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """The adjoint of `push`. `X̃, Ỹ` solve for `R = left̄ S` and `T = right̄ᴴ + Aᴴ Π₀(left̄)`:

            Ā = (U Uᴴ left̄ + X̃ + Π₀(left̄)) Vᴴ + U Ỹᴴ + Ē A⊥/E,

        plus what `KeptBlock.pull` makes of `block̄`.
        """
        block = self._block(at, share=self.powers[0])
        factor_bars, basis_bars, power_bars = self._unpadded(at, bars)
        overlaps = block.overlaps(factor_bars)
        (bar, t), r, direct, inside = self._exchanged(*factor_bars), None, None, None
        if bar is not None:
            inside = self._oriented_block(self._exchanged(*overlaps)[0])
            r, direct = block.times_power(bar, 1), self._in_zero_columns(block, bar)
        if direct is not None:
            t = self._plus_discarded(t, lambda: adjoint(self._oriented_block(at.a)) @ direct)
        rhs = [*map(total, self._exchanged(r, t), basis_bars)]
        (m_bar, outside), solved = block.pull(power_bars[1], block.overlaps(basis_bars), rhs)
        m_bar, (x, y) = total(inside, m_bar), map(total, outside, self._exchanged(direct, None))
        gradient = self._gradient(block, m_bar, (x, y), bars.error)
        check = partial(self._check_cotangents, at, block, bars, factor_bars, overlaps, m_bar)
        return gradient, self._with_cut(at, solved, check)

    def _has_short_isometry(self, at: Factors) -> bool:
        absorbing, isometry = self._exchanged(*at.a.shape[-2:])
        return isometry <= absorbing

    def _zeros_are_harmless(self, at: Factors) -> bool:
        return self._has_short_isometry(at) or super()._zeros_are_harmless(at)

    def _with_cut(self, at: Factors, solved: Check, others: Check) -> Check:
        """An isometry that is a whole unitary never turns, so nothing couples across the cut."""
        is_unitary = self._has_short_isometry(at) and self.discards_nothing(at)
        return others if is_unitary else all_of(solved, others)


def split_rule_for(powers: tuple[float, float]) -> type[SvdSplitRule]:
    return AbsorbedSplitRule if sorted(powers) == [0, 1] else SvdSplitRule
