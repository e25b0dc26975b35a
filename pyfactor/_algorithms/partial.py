"""The leading singular or eigenvectors from block products, in O(mnk).

Chebyshev-filtered subspace iteration on a block of about 2k vectors. A few plain products sort the
block by magnitude. Then each round does a Rayleigh–Ritz step, tests the residuals, predicts from
the Ritz values how many products are still needed, and either gives up or applies that many.
Vectors that have converged are projected out of the filter, which lets its degree grow.

On a GPU, the small factorization in a Rayleigh–Ritz step takes longer than a dozen products. So the
first round does without it, if the sorted block already shows that more products are needed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import (
    adjoint,
    hermitian_part,
    is_normal,
    largest,
    masked,
    namespace,
    noise,
    norm,
    pad_last,
    per_column,
    per_matrix,
    project_out,
    reciprocal,
    take,
    take_columns,
    total,
)
from .._core.options import Tolerances
from .._core.spectrum import ranking
from .cholesky_qr import basis, rough_basis
from .eigen import eigh_or_nan
from .fallback import may_hold
from .maps import adjoint_times, project_out_twice
from .svd import svd_or_nan

# Residuals, in units of eps times the largest value: a round aims lower than it must reach,
# because one more product is cheaper than one more round.
_AIM, _LOCK, _ACCEPT = 0.5, 16.0, 64.0
# The chance, on the worst spectrum, that a leading vector which a guess lacks stays hidden.
_MISS_CHANCE = 1e-9
# Estimates are enough to plan the first round if a kept residual is above the first of these, in
# units of eps times the largest value, and the kept values exceed the block's last by the second.
_FAR, _CLEAR = 1000.0, 1.25
_WARM_UP_PRODUCTS = 4
_MOST_ROUNDS = 12


class Ritz(NamedTuple):
    """Approximations by descending magnitude, with the norm of each residual."""

    left: Array
    values: Array
    right: Array
    residuals: Array
    levels: Array = None  # The size whose rounding each value suffers, if not that of the first.

    @property
    def intact(self) -> Array:
        """False after a breakdown. A failed basis is zero, and so are its residuals."""
        return norm(self.right[..., :1]) * norm(self.left[..., :1]) > 0.5


class Projection(NamedTuple):
    """The matrix between two bases. `outside` is what a product leaves outside `right`."""

    left: Array
    small: Array
    right: Array
    outside: Array
    levels: Array = None

    def estimates(self) -> Ritz:
        """The columns as they are. Gram–Schmidt has about sorted them, which is enough to plan."""
        values, residuals = norm(self.small, -2), norm(self.outside, -2)
        return Ritz(self.left, values, self.right, residuals, self.levels)


def _without(vectors: Array | None, x: Array, twice: bool = False) -> Array:
    return x if vectors is None else (project_out_twice if twice else project_out)(vectors, x)


class Outcome(NamedTuple):
    ritz: Ritz
    converged: Array  # A `steering` flag.
    products: Array


@dataclass(frozen=True)
class HermitianProblem:
    backend: Backend
    a: Array
    products_per_step, is_graded = 1, False

    def power_step(self, x: Array) -> Array:
        return self.a @ x

    def mapped(self, x: Array, gain: Array, fixed: Ritz) -> Array:
        """The matrix less its `fixed` pairs times `x`, with values up to `1/gain` in [−1, 1]."""
        return _without(fixed.right, (self.a @ x) * gain)

    def project(self, x: Array) -> Projection:
        x = basis(self.backend, x)
        image = self.a @ x
        small = adjoint(x) @ image
        return Projection(x, small, x, image - x @ small)

    def rayleigh_ritz(self, projection: Projection) -> Ritz:
        _, small, x, outside, _ = projection
        w, rotation = eigh_or_nan(self.backend, hermitian_part(small))
        order = ranking(w)
        rotation = take_columns(rotation, order)
        vectors = x @ rotation
        return Ritz(vectors, take(w, order), vectors, norm(outside @ rotation, -2))


@dataclass(frozen=True)
class SingularProblem:
    backend: Backend
    a: Array
    products_per_step, is_graded = 2, False

    def small_svd(self, small: Array) -> tuple[Array, ...]:
        return svd_or_nan(self.backend, small)

    def power_step(self, x: Array) -> Array:
        return adjoint_times(self.a, rough_basis(self.backend, self.a @ x))

    def mapped(self, x: Array, gain: Array, fixed: Ritz) -> Array:
        # One projection leaves eps of a fixed vector, which two products could amplify past 1.
        image = _without(fixed.left, (self.a @ x) * gain, self.is_graded)
        image = adjoint_times(self.a, image) * (2 * gain) - x
        return _without(fixed.right, image, self.is_graded)

    def project(self, x: Array) -> Projection:
        right = basis(self.backend, x)
        left = basis(self.backend, self.a @ right)
        image = adjoint_times(self.a, left)
        small = adjoint(right) @ image
        return Projection(left, small, right, image - right @ small)

    def rayleigh_ritz(self, projection: Projection) -> Ritz:
        left, small, right, outside, levels = projection
        # A failed basis must not reach a kernel that may never return from NaN.
        v, s, uh = self.small_svd(masked(self.backend.xp.isfinite(small), small))
        return Ritz(left @ adjoint(uh), s, right @ v, norm(outside @ adjoint(uh), -2), levels)


Problem = HermitianProblem | SingularProblem


class _Plan(NamedTuple):
    """What the Ritz pairs say, for each matrix, in `steering` numbers."""

    converged: Array
    needed: Array  # Further products; infinite if the block ends inside the last kept multiplet.
    edge: Array  # The magnitude below which the filter damps.
    locked: Array
    degree: Array  # Products that one filter may take before rounding swamps the small vectors.


def usable_guess(guess: Array, random: Array) -> Array:
    """The columns of `guess`, scaled, and those of `random` where one is zero or missing."""
    xp, guess = namespace(guess), pad_last(guess, random.shape[-1])
    size = largest(guess, -2)
    usable = xp.isfinite(size) & is_normal(size)
    return xp.where(per_column(usable), guess * per_column(reciprocal(size, usable)), random)


@dataclass(frozen=True)
class Iteration:
    """One run of the solver, for the `kept` leading vectors out of `block`."""

    problem: Problem
    kept: int
    block: int
    tol: Tolerances
    margin: float  # Values this close to the last kept one, relatively, must converge too.
    budget: float
    give_up_early: bool
    # If not, a block inside one wide multiplet is a result, and only its derivative warns.
    needs_gap: bool = True

    def _start(self, guess: Array | None) -> Array:
        a, xp = self.problem.a, self.problem.backend.xp
        random = noise(a.shape[-1], self.block, a, seed=2).astype(a.dtype)
        random = xp.broadcast_to(random, a.shape[:-2] + random.shape)
        if guess is None:
            return random
        # The spare vectors stay random: they find whatever the guess lacks.
        return usable_guess(guess[..., : self.kept], random)

    def _allowed_residuals(self, reach: Array, unit: Array, count: Array) -> Array:
        """For pairs with `‖Ax‖ = reach`, in round `count`.

        A vector is off by its residual over its value, so a small value must get down to the
        rounding of one product. That depends on the matrix, so each round concedes a factor of 2.
        """
        xp, tol = namespace(unit), self.tol
        tight = xp.maximum(tol.eps**0.6 * reach, unit * 2 ** (count - 1))
        zero = reach <= unit * (tol.rank / tol.eps)
        allowed = xp.where(zero, _ACCEPT * unit, xp.minimum(tight, _ACCEPT * unit))
        return xp.maximum(allowed, tol.residual * reach) if tol.residual else allowed

    def _steering(self, ritz: Ritz, *more: Array) -> list[Array]:
        """The magnitudes, the residuals, eps times the level of each value, and any `more`."""
        given = ritz.values, ritz.residuals, *more, *[ritz.levels] * self.problem.is_graded
        values, residuals, *rest = self.problem.backend.steering_all(*given)
        xp, size = namespace(values), abs(values)
        level = rest.pop() if self.problem.is_graded else size.max(axis=-1, keepdims=True)
        return [size, residuals, self.tol.eps * xp.where(level > 0, level, 1), *rest]

    def _products_to_trust_a_guess(self, reach: Array, last: Array) -> Array:
        """A guess can span an invariant subspace that is not the leading one.

        The random spare vectors show a missing one once it has grown to dominate them. If it
        outgrows m of them, it stays hidden only where all m started out nearly orthogonal to it.
        """
        xp, rows = namespace(reach), self.problem.a.shape[-1]
        rivals = xp.sort(reach[..., self.kept :], axis=-1)
        m = xp.arange(1, rivals.shape[-1] + 1, dtype=reach.dtype)
        growth = xp.log(4 * xp.sqrt(rows / m)) - math.log(_MISS_CHANCE) / m
        lead = xp.maximum(last[..., None] / rivals, 1 + 8 * self.tol.eps)
        return (growth / xp.log(lead)).min(axis=-1)

    def _is_plainly_unfinished(self, estimates: Ritz) -> Array:
        """For each matrix: whether it needs more products in any case, and they promise to help."""
        values, residuals, unit = self._steering(estimates)
        limit = _FAR * unit + 2 * self.tol.residual * (values + residuals)
        far = (residuals > limit)[..., : self.kept].any(axis=-1)
        return far & (values[..., : self.kept].min(axis=-1) > _CLEAR * values[..., -1])

    def _pairs(self, x: Array, count: Array) -> Ritz:
        """The Ritz pairs in the span of `x`, or estimates that are too poor to be accepted."""
        backend, projection = self.problem.backend, self.problem.project(x)
        estimates = projection.estimates()
        exact = (count > 1) | backend.any(~self._is_plainly_unfinished(estimates))
        return backend.cond(
            exact, lambda: self.problem.rayleigh_ritz(projection), lambda: estimates
        )

    def _plan(self, ritz: Ritz, products: Array, count: Array, guessed: bool) -> _Plan:
        size, residuals, unit, intact = self._steering(ritz, ritz.intact)
        xp, eps, at_cut = namespace(size), self.tol.eps, unit[..., : self.kept][..., -1]
        zero = at_cut * (self.tol.rank / eps)
        # ‖Ax‖, unlike a Ritz value, does not vanish when x mixes the signs.
        reach = xp.maximum(xp.hypot(size, residuals), unit)
        edge, allowed = reach.min(axis=-1), self._allowed_residuals(reach, unit, count)
        last = size[..., self.kept - 1]
        exhausted = last <= xp.maximum(4 * zero, _ACCEPT * at_cut)
        room = (last * (1 - self.margin) - zero)[..., None] - size
        room = masked(xp.arange(self.block) >= self.kept, room)
        # A spare pair need only be shown to lie below the cut.
        settled = residuals <= xp.maximum(allowed, room)
        has_gap = exhausted | (room[..., -1] > 0)
        converged = settled.all(axis=-1) & (has_gap | (not self.needs_gap)) & intact

        aim = xp.maximum(_AIM * unit, room / 4)
        aim = xp.maximum(aim, self.tol.residual / 4 * reach) if self.tol.residual else aim
        rate = xp.arccosh(xp.maximum(xp.maximum(size, last[..., None]) / edge[..., None], 1))
        rate = xp.maximum(rate, 1e-6)
        needed = masked(~settled, xp.log(xp.maximum(residuals / aim, 1)) / rate).max(axis=-1)
        if guessed:
            lacking = masked(~exhausted, self._products_to_trust_a_guess(reach, last) - products)
            converged, needed = converged & (lacking <= 0), xp.maximum(needed, lacking)
        needed = xp.where(has_gap, needed, xp.inf)

        locked = xp.cumsum(residuals > xp.minimum(allowed, _LOCK * unit), axis=-1) == 0
        log_range = xp.log(2 * xp.maximum(largest(masked(~locked, size), -1) / edge, 1))
        degree = xp.minimum(-0.85 * math.log(eps) / log_range, 2 * products)
        return _Plan(converged, masked(~converged, needed), edge, locked, degree)

    def _refreshed(self, index: Array, x: Array) -> Array:
        """`x` as step `index` of a loop needs it: orthogonalised, unless no step has been taken."""
        backend = self.problem.backend
        return backend.cond(index > 0, lambda: rough_basis(backend, x), lambda: x)

    def _power_step(self, index: Array, x: Array) -> Array:
        return self.problem.power_step(self._refreshed(index, x))

    def _filter(self, ritz: Ritz, plan: _Plan, products: Array) -> tuple[Array, Array]:
        """Apply the products that the plan asks for, in sweeps of a safe degree."""
        backend, per_step = self.problem.backend, self.problem.products_per_step
        xp = namespace(plan.edge)
        # Early Ritz values flatter the rate, and a slow case is better judged again soon.
        wanted = xp.clip(1.1 * plan.needed.max() + 1, 1, 10 * products) - (per_step - 1)
        steps = xp.maximum(xp.ceil(wanted / per_step), 1)
        if self.tol.products:
            steps = xp.minimum(steps, (self.tol.products - products) // per_step - 1)
        safe = xp.maximum(
            xp.floor(xp.where(plan.converged, xp.inf, plan.degree).min() / per_step), 1
        )
        sweeps = xp.ceil(steps / xp.minimum(safe, steps)).astype("int32")
        steps = steps.astype("int32")
        # A finished matrix of a batch sits out the sweeps that the others need.
        done, fixed = plan.locked | plan.converged[..., None], ritz._replace(left=None, right=None)
        frozen = backend.xp.asarray(per_column(done)) if may_hold(done) else None
        if frozen is not None:
            fixed = ritz._replace(left=masked(frozen, ritz.left), right=masked(frozen, ritz.right))
        gain = backend.xp.asarray(per_matrix(1 / plan.edge))

        def recur(index: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            """Chebyshev's recurrence. Its first step has the factor 1, and no older term."""
            older, x = pair
            image = self.problem.mapped(x, gain, fixed)
            return x, image if older is None else (1 + (index > 0)) * image - older

        def sweep(index: Array, x: Array) -> Array:
            x, degree = self._refreshed(index, x), (steps + index) // sweeps
            x = x if frozen is None else backend.xp.where(frozen, 0, x)
            # The state of a compiled loop must be the same kind of thing at every step.
            older = None if backend.can_raise else backend.xp.zeros_like(x)
            return total(fixed.right, backend.repeat(degree, recur, (older, x))[1])

        def filtered() -> Array:
            return backend.repeat(sweeps, sweep, ritz.right)

        def powered() -> Array:
            return backend.repeat(steps, self._power_step, ritz.right)

        if not self.problem.is_graded:
            return filtered(), products + steps * per_step
        # If the values span many decades, two products in a row would lose the small ones.
        steep = backend.any(~plan.converged & (plan.degree < per_step))
        return backend.cond(steep, powered, filtered), products + steps * per_step

    def run(self, guess: Array | None = None) -> Outcome:
        """Iterate until every matrix has converged, or one cannot do so within the budget."""
        problem, backend = self.problem, self.problem.backend
        xp, per_step, guessed = backend.xp, problem.products_per_step, guess is not None

        def proceed(state: tuple[Array, ...]) -> Array:
            return state[0]

        def round_(state: tuple[Array, ...]) -> tuple[Array, ...]:
            _, count, x, products, _, _ = state
            ritz, products = self._pairs(x, count), products + per_step
            plan = self._plan(ritz, products, count, guessed)
            hopeless = ~(plan.needed <= (self.budget if self.give_up_early else math.inf))
            go_on = backend.any(~plan.converged) & ~backend.any(hopeless)
            go_on = go_on & (count < _MOST_ROUNDS) & (products < 1.5 * self.budget)
            if self.tol.products:
                go_on = go_on & (products + 2 * per_step <= self.tol.products)
            x, products = backend.cond(
                go_on, lambda: self._filter(ritz, plan, products), lambda: (x, products)
            )
            return go_on, count + 1, x, products, ritz, plan.converged

        x = backend.repeat(_WARM_UP_PRODUCTS // per_step, self._power_step, self._start(guess))
        values = xp.zeros_like(x[..., 0, :].real)
        left = xp.zeros((*problem.a.shape[:-1], self.block), x.dtype)
        blank = Ritz(left, values, xp.zeros_like(x), values, values if problem.is_graded else None)
        products = backend.steering(np.int32(_WARM_UP_PRODUCTS))
        start = (np.True_, 1, x, products, blank, values[..., 0] > 0)
        _, _, _, products, ritz, converged = backend.while_loop(proceed, round_, start)
        products = xp.broadcast_to(xp.asarray(products), converged.shape)
        return Outcome(ritz, converged, products)
