"""The kept part of an SVD as `U S Vᴴ`, where `S` is a Hermitian matrix and not just a diagonal.

With `dU = U Ωᵤ + X` and `dV = V Ωᵥ + Y` as in vectors.py, the kept block `M = UᴴdA V` of a tangent
is `Ωᵤ S + dS − S Ωᵥ`. A diagonal `dS` would fix both rotations, by dividing by gaps. A Hermitian
`dS` fixes only their difference `Ω = Ωᵤ − Ωᵥ`, through the anti-Hermitian part of that equation.
Turning both sides alike is a gauge, so any `share` c of `Ω` may go to the left:

    S Ω + Ω S = M − Mᴴ,    dU = c U Ω + X,    dV = (c − 1) V Ω + Y,
    dS = herm M + (½ − c) (Ω S − S Ω).

`X` and `Y` come from common/complement.py. Inside the kept block only sums of values are divided
by, and never gaps. Every solve is implicit, so the formulas can be differentiated again.

References: Francuz, Schuch and Vanhecke, arXiv:2311.11894, for the use of the gauge, and
`svd_trunc_pullback!` in MatrixAlgebraKit.jl, src/pullbacks/svd.jl, for `X` and `Y`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..._backends import Array
from ..._core.matrix import (
    adjoint,
    hermitian_part,
    namespace,
    overlap,
    per_column,
    per_row,
    reciprocal,
    total,
)
from ..common.checks import Check
from ..common.clusters import all_pairs
from ..common.complement import Pair, SingularComplement


class Moved(NamedTuple):
    """What a tangent does to the kept part. Each pair holds the left side, then the right."""

    images: Pair  # dA V and dAᴴ U, outside the kept spaces
    m: Array
    outside: Pair  # X and Y
    bases: Pair  # dU and dV
    s: Array


class Pulled(NamedTuple):
    """The parts of `Ā = (U M̄ + X̃) Vᴴ + U Ỹᴴ`."""

    m: Array | None
    outside: Pair


def raised(values: Array, nonzero: Array, p: float) -> Array:
    """`valuesᵖ` for `p` = ±½ or ±1. A negative power is 0 unless the value is `nonzero`."""
    base = values if p > 0 else reciprocal(values, nonzero)
    return namespace(base).sqrt(base) if abs(p) == 0.5 else base


@dataclass(frozen=True)
class KeptBlock:
    """The derivative of `U`, `S` and `V`, which are the left, block and right of `complement`."""

    complement: SingularComplement
    share: float
    powers: Mapping[float, Array]  # The outputs `Sᵖ`, by `p`.

    @cached_property
    def diagonals(self) -> dict[float, Array]:
        """The `powers` are diagonal at this point, though their tangents are not."""
        return {p: raised(self.complement.values, self.complement.nonzero, p) for p in self.powers}

    @property
    def bases(self) -> Pair:
        return self.complement.left, self.complement.right

    @cached_property
    def _solvable(self) -> Array:
        pairs, zero = all_pairs(self.complement.cut.kept), self.complement.zero
        return pairs if zero is None else pairs & ~all_pairs(zero)

    def overlaps(self, sides: Sequence[Array | None]) -> list[Array]:
        """`Uᴴ` times the first and `Vᴴ` times the second."""
        return [*map(overlap, self.bases, sides)]

    def times_power(self, x: Array, p: float) -> Array:
        """`x Sᵖ`."""
        if self.complement.backend.is_last_order:
            return x * per_column(self.diagonals[p])
        return x @ self.powers[p]

    def _lyapunov(self, p: float, rhs: Array) -> Array:
        """`x` with `Sᵖ x + x Sᵖ = rhs`."""
        matrix, values = self.powers[p], self.diagonals[p]
        inverse = reciprocal(per_row(values) + per_column(values), self._solvable)
        return self.complement.backend.linear_solve(
            lambda x: matrix @ x + x @ matrix, rhs, lambda b: (b * inverse, None)
        )[0]

    def power_derivative(self, p: float, x: Array | None) -> Array:
        """`Dₚ(x)`: how `Sᵖ` moves when `S` moves by `x`. This map is its own adjoint.

        The root `T` of `S` follows `T dT + dT T = dS`, and an inverse `d(T⁻¹) = −T⁻¹ dT T⁻¹`.
        """
        if x is None:
            return None
        x = self._lyapunov(0.5, x) if abs(p) == 0.5 else x
        return x if p > 0 else -self.powers[p] @ x @ self.powers[p]

    def _uneven(self, x: Array | None) -> Array | None:
        """`(½ − c) (x S − S x)`."""
        s, c = self.complement.block, self.share
        return None if x is None or c == 0.5 else (0.5 - c) * (x @ s - s @ x)

    def push(self, da: Array) -> tuple[Moved, Check]:
        (u, v), c = self.bases, self.share
        m, images = self.complement.seen(da)
        (x, y), check = self.complement.solve(*images)
        omega = self._lyapunov(1, m - adjoint(m))
        du = x if c == 0 else x + u @ (c * omega)
        dv = y if c == 1 else y + v @ ((c - 1) * omega)
        ds = total(hermitian_part(m), self._uneven(omega))
        return Moved(images, m, (x, y), (du, dv), ds), check

    def pull(
        self, s_bar: Array, inside: Sequence[Array], outside: Sequence[Array]
    ) -> tuple[Pulled, Check]:
        """The adjoint of `push`. The Lyapunov and Sylvester operators are their own adjoints, so

            Ω̄ = c UᴴŪ + (c − 1) VᴴV̄ + (½ − c) (S̄ S − S S̄),    S Z + Z S = Ω̄ − Ω̄ᴴ,    M̄ = S̄ + Z,

        with `S̄` made Hermitian. Outside the kept spaces, where `A` is `A⊥`,

            X̃ S − A⊥ Ỹ = Ū,    Ỹ S − A⊥ᴴ X̃ = V̄.

        `inside` is `UᴴŪ, VᴴV̄`. `outside` is `Ū, V̄`, plus the cotangents of any output that uses
        `X` and `Y` directly.
        """
        m_bar = None if s_bar is None else hermitian_part(s_bar)
        shares = zip((self.share, self.share - 1), inside, strict=True)
        turns = (c * x for c, x in shares if c != 0 and x is not None)
        omega_bar = total(self._uneven(m_bar), *turns)
        if omega_bar is not None:
            m_bar = total(m_bar, self._lyapunov(1, omega_bar - adjoint(omega_bar)))
        solved, check = self.complement.solve(*outside)
        return Pulled(m_bar, solved), check
