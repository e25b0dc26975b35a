"""How the discarded part of a matrix enters the derivative of the kept part.

With `B` the kept block and `A⊥` the matrix restricted to the complement of the kept vectors, their
tangents outside the kept space solve a Sylvester equation:

    Hermitian:  X B − A⊥ X = R
    SVD:        X B − A⊥ Y = R,   Y B − A⊥ᴴ X = T

To see this, differentiate `A V = V B` (for the SVD, `A V = U B` and `Aᴴ U = V B`) and keep the part
outside the kept space. So `R` is that part of `dA V`, and `T` that of `dAᴴ U`. Both operators are
Hermitian, so a pullback solves the same equations, with the cotangents of the vectors for `R, T`.
Its solutions are written `X̃, Ỹ`.

The operators are written in the matrix and the kept factors alone, which makes higher derivatives
exact however degenerate the discarded values are. A full spectrum inverts them outright; a partial
one preconditions conjugate gradients with its spare vectors. Either way a step costs O(mnk).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..._algorithms.fallback import may_hold
from ..._algorithms.maps import LinearMap, LowRank, adjoint_times, frozen
from ..._algorithms.truncated import Cut
from ..._backends import Array, Backend
from ..._backends.base import Solver
from ..._core.matrix import (
    adjoint,
    column_products,
    diagonal_matrix,
    inverse_size,
    largest,
    masked,
    noise,
    norm,
    per_column,
    per_matrix,
    per_row,
    project_out,
    reciprocal,
    squared,
    total,
)
from ..._core.spectrum import Resolution
from .checks import Check, Findings, Judge, all_of
from .conjugate_gradient import conjugate_gradient
from .problems import CUT, UNCONVERGED_DERIVATIVE

Pair = tuple[Array, Array]
Sides = tuple[Array, ...]  # `X` and `Y`, or `X` alone for a Hermitian matrix.


class Report(NamedTuple):
    """For each matrix: what a solve had to leave out across the cut, and what it missed."""

    coupling: Array | None
    shortfall: Array | None


class _Known(NamedTuple):
    """The computed vectors, which of them pair up with each kept column, and which tie with it."""

    left: Array
    values: Array
    right: Array
    discarded: Array
    pairs: Array
    tied: Array | None

    def first(self, count: int | None) -> "_Known":
        pairs, tied = (x if x is None else x[..., :count, :] for x in self[4:])
        left, values, right, discarded = (x[..., :count] for x in self[:4])
        return _Known(left, values, right, discarded, pairs, tied)

    @property
    def apart(self) -> Array:
        return self.pairs if self.tied is None else self.pairs & ~self.tied


def _largest_on(mask: Array | None, x: Array) -> Array | None:
    return None if mask is None else largest(masked(mask, x))


@dataclass(frozen=True)
class Complement:
    """For a Hermitian matrix `left` is `right`. `partial_block` is as in `TruncatedRoute`."""

    backend: Backend
    resolution: Resolution
    a: Array
    left: Array
    block: Array
    right: Array
    cut: Cut
    partial_block: int | None

    def __post_init__(self) -> None:
        # Computed now: the first use may be inside a branch, whose arrays must not outlive it.
        _ = self.zero, self._known

    @property
    def values(self) -> Array:
        """The diagonal of `block`, with no derivative."""
        return self.cut.values

    @cached_property
    def is_plain(self) -> bool:
        """Whether the forward pass saw that no kept value is zero, or ties with a discarded one."""
        return self.cut.plain is not None and not may_hold(~self.cut.plain)

    @cached_property
    def nonzero(self) -> Array:
        kept = self.cut.kept
        return kept if self.is_plain else kept & ~self.resolution.is_zero(self.values)

    @cached_property
    def zero(self) -> Array | None:
        """Which of the kept values are zero, if any may be."""
        return None if self.is_plain else self.cut.kept & ~self.nonzero

    @cached_property
    def _known(self) -> _Known:
        (left, values, right), discarded = self.cut.spectrum[:3], self.cut.discarded
        pairs = per_row(discarded) & per_column(self.cut.kept)
        tied = None if self.is_plain else pairs & self.resolution.equal(values, self.values)
        return _Known(right if left is None else left, values, right, discarded, pairs, tied)

    @property
    def _on_kept(self) -> Array:
        """The operators multiply the kept space by this, to be invertible at every order.

        A projected right-hand side has only rounding there, which the largest value keeps small.
        """
        return per_matrix(1 + self.resolution.top)

    def _clear_of_the_rest(self, known: _Known) -> Array:
        """The kept columns whose values differ from all those beyond a partial block."""
        if self.is_plain:
            return self.nonzero
        edge = self.backend.xp.abs(known.values[..., -1:])
        return (
            self.nonzero & ~self.resolution.equal(edge, self.backend.xp.abs(self.values))[..., 0, :]
        )

    def _iterate(
        self,
        known: _Known,
        clear: Array,
        ratios: Array,
        apply: Callable[[Array], Array],
        rhs: Array,
    ) -> tuple[Array, Array]:
        """Solve `x − apply(x) = rhs` on the right side, where spare vectors have the `ratios`."""
        beyond = per_column(clear).astype(self.values.dtype)
        usable = known.apart & per_column(self.nonzero)
        kept, tol = self.backend.constant(self.right), self.resolution.tol
        # The kept vectors are only known to eps·top/value, and the solution to no better.
        closeness = self.resolution.level(self.values) * reciprocal(self.values, self.nonzero)

        def weighted(weights: Array) -> Callable[[Array], Array]:
            """Scales the parts along the known vectors, and keeps what lies `beyond` them."""
            change = weights - beyond
            return lambda x: beyond * x + known.right @ (change * (adjoint(known.right) @ x))

        x, missed = conjugate_gradient(
            self.backend,
            lambda x: x - project_out(kept, apply(x)),
            weighted(reciprocal(1 - ratios, usable)),
            weighted(usable.astype(beyond.dtype)),
            project_out(kept, rhs),
            tol.solve + tol.eps * self.backend.xp.abs(closeness) / 4,
            tol.budget if isinstance(self.a, LinearMap) else tol.products,
        )
        # The callers divide the solution by the values, and so its error too.
        return x, largest(missed * closeness, -1)

    def _unresolved(self, clear: Array, *sides: tuple[Array, Array, Array]) -> Array | None:
        """What is outside a partial block, in the columns that may tie with it there.

        Each of the `sides` is the block's basis, a right-hand side, and its coordinates.
        """
        if self.is_plain:
            return None
        closed = per_column(self.cut.kept & ~clear)
        return total(*(_largest_on(closed, b - basis @ inside) for basis, b, inside in sides))

    def _solved(
        self,
        operator: Callable[[Sides], Sides],
        bases: Sides,
        rhs: Sides,
        direct: Solver,
        iterative: Solver,
    ) -> tuple[Sides, Check]:
        """Solve by the spectrum that the forward pass left: the whole one, or a partial one.

        Both solvers ignore the kept space, which the `bases` span.
        """
        backend = self.backend

        def by_whole_spectrum(b: Sides) -> tuple[Sides, Report]:
            x, (coupling, _) = direct(b)
            return x, Report(coupling, backend.xp.zeros_like(self.resolution.top))

        def by_block(b: Sides) -> tuple[Sides, Report]:
            return iterative(tuple(map(project_out, backend.constant(bases), b)))

        def outside(b: Sides) -> tuple[Sides, Report]:
            if self.partial_block is None:
                return direct(b)
            if self.cut.spectrum.values.shape[-1] == self.partial_block:
                return by_block(b)
            is_partial = backend.any(self.cut.spectrum.partial)
            return backend.cond(is_partial, lambda: by_block(b), lambda: by_whole_spectrum(b))

        def everywhere(b: Sides) -> tuple[Sides, Report]:
            x, report = outside(b)
            parts = zip(x, backend.constant(bases), b, strict=True)
            return tuple(y + q @ (adjoint(q) @ r / self._on_kept) for y, q, r in parts), report

        if backend.is_last_order:
            solution, (coupling, shortfall) = outside(rhs)
        else:
            # The kept space turns, so the next derivative needs the projection and the operator.
            rhs = tuple(map(project_out, bases, rhs))
            solution, (coupling, shortfall) = backend.linear_solve(operator, rhs, everywhere)

        def check(judge: Judge) -> Findings:
            if coupling is not None:
                yield judge.excess(CUT, coupling)
            if shortfall is not None:
                yield judge.excess(UNCONVERGED_DERIVATIVE, shortfall, tolerance=judge.tol.gauge)

        return solution, check

    def _tied(self, zeros: bool) -> Array | None:
        tied = self._known.tied
        return tied if zeros or tied is None else tied & per_column(self.nonzero)

    def check_tangent(self, judge: Judge, da: Array, moved: Array, zeros: bool) -> Findings:
        """Does a kept value, which `moved` as given, part from its discarded twins?

        A random mixture of the twins stands for them all. `zeros` includes the zero values.
        """
        known, tied = self._known, self._tied(zeros)
        if tied is None:
            return
        mixture = masked(tied, noise(tied.shape[-2], tied.shape[-1], da) + 2)
        length = norm(mixture, -2)
        mixture = mixture * per_column(inverse_size(length))
        twins = column_products(known.left @ mixture, da @ (known.right @ mixture)).real
        yield judge.excess(CUT, largest(masked(length > 0, twins - moved), -1))

    def check_cotangent(
        self, judge: Judge, block_bar: Array | None, error_bar: Array | None, zeros: bool
    ) -> Findings:
        """Does the loss weigh a kept value differently from its discarded twins?"""
        tied = self._tied(zeros)
        if tied is None:
            return
        if error_bar is not None:
            twins = self.values * (error_bar * inverse_size(self.cut.error))[..., None]
            block_bar = total(block_bar, -diagonal_matrix(twins))
        if block_bar is not None:
            yield judge.excess(CUT, _largest_on(per_column(tied.any(axis=-2)), block_bar))

    def error_gradient(self) -> Array:
        """The gradient of the norm of the discarded values: `A⊥/‖A⊥‖`, or 0 if that is noise."""
        xp, values = self.backend.xp, self.cut.spectrum.values
        rest = project_out(self.left, self.a)
        rest = rest - (rest @ self.right) @ adjoint(self.right)
        present = (self.cut.discarded & ~self.resolution.is_zero(values)).any(axis=-1)
        if self.partial_block is not None:
            # A spare vector may mix the signs, and then its value understates what is there.
            known = self._known.first(self.partial_block)
            reach = norm(self.backend.constant(rest) @ known.right, -2)
            present = present | (known.discarded & ~self.resolution.is_zero(reach)).any(axis=-1)
        length = xp.sqrt(xp.where(present, squared(rest).sum(axis=(-2, -1)), 1))
        return rest * per_matrix(reciprocal(length, present))


class HermitianComplement(Complement):
    def _operator(self, sides: Sides) -> Sides:
        (x,) = sides
        outside = project_out(self.right, x)
        image = project_out(self.right, x @ self.block - self.a @ outside)
        return (image + (x - outside) * self._on_kept,)

    def _direct(self, rhs: Sides) -> tuple[Sides, Report]:
        known = self._known
        inside = adjoint(known.right) @ rhs[0]
        inverse = self.resolution.inverse_gaps(known.values, self.values, known.pairs, known.tied)
        return (known.right @ (inverse * inside),), Report(_largest_on(known.tied, inside), None)

    def _iterative(self, rhs: Sides) -> tuple[Sides, Report]:
        known, a = self._known.first(self.partial_block), frozen(self.a)
        inside, clear = adjoint(known.right) @ rhs[0], self._clear_of_the_rest(known)
        inverse = per_column(reciprocal(self.values, self.nonzero))
        ratios = per_row(known.values) * inverse
        x, shortfall = self._iterate(known, clear, ratios, lambda x: (a @ x) * inverse, rhs[0])
        unresolved = self._unresolved(clear, (known.right, rhs[0], inside))
        return (x * inverse,), Report(total(_largest_on(known.tied, inside), unresolved), shortfall)

    def solve(self, rhs: Array | None) -> tuple[Array, Check]:
        """`X` for the part of `rhs` that lies outside the kept space."""
        if rhs is None:
            return None, all_of()
        (x,), check = self._solved(
            self._operator, (self.right,), (rhs,), self._direct, self._iterative
        )
        return x, check


def assemble(u: Array, v: Array, m_bar: Array | None, x: Array | None, y: Array | None) -> LowRank:
    """`(U M̄ + X̃) Vᴴ + U Ỹᴴ` as one product, so that a large result is written once.

    A diagonal `M̄` may come as a vector.
    """
    if m_bar is not None:
        x = total(u @ m_bar if m_bar.ndim == u.ndim else u * per_column(m_bar), x)
    first = LowRank(0 * u if x is None else x, v)
    return first if y is None else first.plus(LowRank(u, y))


class SingularComplement(Complement):
    def seen(self, da: Array) -> tuple[Array, Pair]:
        """`M = Uᴴ dA V`, then `dA V` and `dAᴴ U`, of which only the outside parts may be used."""
        image = da @ self.right
        return adjoint(self.left) @ image, (image, adjoint_times(da, self.left))

    def gradient(self, m_bar: Array | None, x: Array | None, y: Array | None) -> Any:
        """The adjoint of `seen`."""
        return assemble(self.left, self.right, m_bar, x, y)

    def _operator(self, sides: Sides) -> Sides:
        (x, y), kept = sides, self._on_kept
        x_out, y_out = project_out(self.left, x), project_out(self.right, y)
        return (
            project_out(self.left, x @ self.block - self.a @ y_out) + (x - x_out) * kept,
            project_out(self.right, y @ self.block - adjoint_times(self.a, x_out))
            + (y - y_out) * kept,
        )

    def _on_known(self, known: _Known, alpha: Array, beta: Array) -> tuple[Pair, Array | None]:
        """From the coordinates of the right-hand sides: the solution's, and the ties' coupling."""
        resolution, null = self.resolution, None
        even, odd = (alpha + beta) * 0.5, (alpha - beta) * 0.5
        coupling = None
        if known.tied is not None:  # Two zeros are tied too.
            zeros = per_row(resolution.is_zero(known.values)) & per_column(~self.nonzero)
            null, xp = known.pairs & zeros, self.backend.xp
            coupling = largest(xp.maximum(abs(masked(known.tied, even)), abs(masked(null, odd))))
        even = even * resolution.inverse_gaps(known.values, self.values, known.pairs, known.tied)
        odd = odd * resolution.inverse_sums(known.values, self.values, known.pairs, null)
        return (even + odd, even - odd), coupling

    def _direct(self, rhs: Sides) -> tuple[Sides, Report]:
        known, solution = self._known, []
        given = adjoint(known.left) @ rhs[0], adjoint(known.right) @ rhs[1]
        solved, coupling = self._on_known(known, *given)
        sides = zip((known.left, known.right), rhs, given, solved, self.cut.longer, strict=True)
        for basis, b, inside, x, longer in sides:
            x = basis @ x
            if longer is not None or basis.shape[-2] > basis.shape[-1]:
                outside = b - basis @ inside
                # On a short side this is rounding, which must not be divided by a small value.
                outside = outside if longer is None else masked(per_matrix(longer), outside)
                x = x + outside * per_column(reciprocal(self.values, self.nonzero))
                if self.zero is not None:
                    coupling = total(coupling, _largest_on(per_column(self.zero), outside))
            solution.append(x)
        return tuple(solution), Report(coupling, None)

    def _iterative(self, rhs: Sides) -> tuple[Sides, Report]:
        known = self._known.first(self.partial_block)
        a, left = frozen(self.a), self.backend.constant(self.left)
        alpha, beta = adjoint(known.left) @ rhs[0], adjoint(known.right) @ rhs[1]
        # Kept and tied directions are settled apart. Eliminating X from the others leaves
        # (1 − A⊥ᴴA⊥/s²) Y = (T + A⊥ᴴR/s)/s for each column.
        settled, clear = per_row(~known.discarded), self._clear_of_the_rest(known)
        settled = settled if known.tied is None else settled | known.tied
        r = rhs[0] - known.left @ masked(settled, alpha)
        t = rhs[1] - known.right @ masked(settled, beta)
        inverse = per_column(reciprocal(self.values, self.nonzero))

        def backwards(x: Array) -> Array:
            return adjoint_times(a, x) * inverse

        y, shortfall = self._iterate(
            known,
            clear,
            (per_row(known.values) * inverse) ** 2,
            lambda y: backwards((a @ y) * inverse),
            t + backwards(r),
        )
        y = y * inverse
        x = (r + project_out(left, a @ y)) * inverse
        coupling = None
        if known.tied is not None:
            solved, coupling = self._on_known(known, alpha, beta)
            x = x + known.left @ masked(known.tied, solved[0])
            y = y + known.right @ masked(known.tied, solved[1])
        sides = (known.left, rhs[0], alpha), (known.right, rhs[1], beta)
        return (x, y), Report(total(coupling, self._unresolved(clear, *sides)), shortfall)

    def solve(self, r: Array | None, t: Array | None) -> tuple[Pair, Check]:
        """`X, Y` for the parts of `r` and `t` that lie outside the kept spaces."""
        if r is None and t is None:
            return (None, None), all_of()
        bases, zeros = (self.left, self.right), self.backend.xp.zeros_like
        rhs = tuple(zeros(x) if b is None else b for x, b in zip(bases, (r, t), strict=True))
        (x, y), check = self._solved(self._operator, bases, rhs, self._direct, self._iterative)
        return (x, y), check
