"""The polar decomposition of a tall or square matrix, `A = W P`.

Write `dW = W Ω + X`, with `Ω` anti-Hermitian and `X` outside the span of `W`. Then `M = WᴴdA` is
`Ω P + dP`, and since `dP` is Hermitian,

    P Ω + Ω P = M − Mᴴ,    dP = M − Ω P,    X = (1 − WWᴴ) dA P⁻¹.

The solves divide by sums of singular values and never by gaps.

Reference: `left_polar_pullback!` in MatrixAlgebraKit.jl, src/pullbacks/polar.jl.
"""

from dataclasses import dataclass

from ..._algorithms.svd import svd
from ..._backends import Array, Backend
from ..._core.matrix import (
    adjoint,
    antihermitian_part,
    hermitian_part,
    is_complex,
    largest,
    masked,
    overlap,
    per_column,
    project_out,
    reciprocal,
    total,
)
from ..._core.spectrum import Resolution
from ..common.base import Arrays, Factors, MatrixRule, Named
from ..common.checks import Check, Findings, Judge
from ..common.clusters import all_pairs
from ..common.problems import NULL_VALUES, SMALL_VALUES


@dataclass(frozen=True)
class _Positive:
    """Solves with `P = V diag(s) Vᴴ`."""

    backend: Backend
    resolution: Resolution
    p: Array
    s: Array
    v: Array

    def lyapunov(self, rhs: Array) -> Array:
        """For an anti-Hermitian `rhs`."""
        p, v = self.p, self.v
        null = all_pairs(self.resolution.is_zero(self.s))
        inverse = self.resolution.inverse_sums(self.s, self.s, all_pairs(self.s >= 0), null)
        solution, _ = self.backend.linear_solve(
            lambda x: p @ x + x @ p,
            rhs,
            lambda b: (v @ (inverse * (adjoint(v) @ b @ v)) @ adjoint(v), None),
        )
        # The Hermitian part is rounding, divided by the smallest value.
        return antihermitian_part(solution)

    def divide(self, rhs: Array) -> Array:
        inverse = per_column(reciprocal(self.s, ~self.resolution.is_zero(self.s)))
        return self.backend.linear_solve(
            lambda x: x @ self.p, rhs, lambda b: (((b @ self.v) * inverse) @ adjoint(self.v), None)
        )[0]

    def check_rounding(self, judge: Judge, w_bar: Array, gradient: Array) -> Findings:
        """The solves divide the rounding in `W̄` by the smallest values. The loss may not."""
        nonzero = ~self.resolution.is_zero(self.s)
        # A real square rotation has no diagonal, so it meets the two smallest values only as a sum.
        alone = is_complex(w_bar) or w_bar.shape[-2] > w_bar.shape[-1]
        divisors = self.s if alone else self.s[..., :-1]
        inverse = reciprocal(divisors, nonzero[..., : divisors.shape[-1]])
        error = judge.tol.eps * largest(w_bar) * largest(inverse, -1)
        size = judge.size + largest(gradient)
        yield judge.excess(SMALL_VALUES, error, size=size, tolerance=100 * judge.tol.gauge)

    def check_null(self, judge: Judge, blocks: list[Array], outside: Array | None) -> Findings:
        """Do the square `blocks`, or the part `outside` the range, reach the null space?"""
        zero = self.resolution.is_zero(self.s)
        blocks, outside = self.backend.constant((blocks, outside))

        def reach() -> Array:
            null = masked(per_column(zero), self.v)
            parts = [adjoint(null) @ block @ null for block in blocks]
            return total(*map(largest, parts), None if outside is None else largest(outside @ null))

        yield judge.excess(NULL_VALUES, judge.if_any(zero, reach))


@dataclass(frozen=True)
class PolarRule(MatrixRule):
    """With `outer`, it also outputs `W P Wᴴ`: the positive factor on the other side."""

    outer: bool

    @property
    def degrees(self) -> dict[str, float]:
        return {"w": 0, "p": 1, "outer": 1} if self.outer else {"w": 0, "p": 1}

    def factor(
        self, backend: Backend, a: Array, scale: Array, *hints: Array
    ) -> tuple[Arrays, Array]:
        u, s, vh = svd(backend, a, self.options.alg)
        sides = (adjoint(vh), u) if self.outer else (adjoint(vh),)
        positives = [hermitian_part((x * per_column(s)) @ adjoint(x)) for x in sides]
        return (u @ vh, *positives), (s, adjoint(vh))

    @staticmethod
    def _positive(at: Factors) -> _Positive:
        s, v = at.saved
        return _Positive(at.backend, Resolution(at.tol, largest(s, -1)), at.outputs.p, s, v)

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        w, p, positive = at.outputs.w, at.outputs.p, self._positive(at)
        block = adjoint(w) @ da
        outside = da - w @ block if w.shape[-2] > w.shape[-1] else None
        omega = positive.lyapunov(block - adjoint(block))
        dw = total(w @ omega, None if outside is None else positive.divide(outside))
        dp = hermitian_part(block - omega @ p)
        outer = [hermitian_part((2 * dw @ p + w @ dp) @ adjoint(w))] if self.outer else []
        return (dw, dp, *outer), lambda judge: positive.check_null(judge, [block], outside)

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """The Lyapunov operator is its own adjoint. So with `P̄` made Hermitian,

        Ω̄ = WᴴW̄ − P̄ P,    P Z + Z P = Ω̄ − Ω̄ᴴ,    Ā = W (P̄ + Z) + (1 − WWᴴ) W̄ P⁻¹.

        Before that, an output `O = W P Wᴴ` adds `2 herm(Ō) W P` to `W̄`, and `Wᴴ herm(Ō) W` to `P̄`.
        """
        w, p, positive = at.outputs.w, at.outputs.p, self._positive(at)
        w_bar, p_bar = bars.w, bars.p
        if self.outer and bars.outer is not None:
            turned: Array = hermitian_part(bars.outer) @ w
            w_bar, p_bar = total(w_bar, 2 * turned @ p), total(p_bar, adjoint(w) @ turned)
        p_bar, inside = None if p_bar is None else hermitian_part(p_bar), overlap(w, w_bar)
        outside = None if w_bar is None or w.shape[-2] == w.shape[-1] else project_out(w, w_bar)
        omega_bar = total(inside, None if p_bar is None else -p_bar @ p)
        gradient = w @ total(p_bar, positive.lyapunov(omega_bar - adjoint(omega_bar)))
        gradient = total(gradient, None if outside is None else positive.divide(outside))

        def check(judge: Judge) -> Findings:
            blocks = [x for x in (inside, p_bar) if x is not None]
            yield from positive.check_null(judge, blocks, outside)
            if w_bar is not None:
                yield from positive.check_rounding(judge, w_bar, gradient)

        return gradient, check
