"""Truncated SVD and eigendecompositions: a full or a partial spectrum, then the selection."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from .._backends import CPU, GPU, Array, Backend, Device, backend_of
from .._core.candidates import Candidates
from .._core.gauge import fix_phases, in_gauge
from .._core.matrix import (
    adjoint,
    hermitian_part,
    inverse_size,
    largest,
    masked,
    namespace,
    norm,
    pad_last,
    per_column,
    real_dtype,
)
from .._core.options import PARTIAL_ALGORITHMS, TRUNCATED_ALGORITHMS, Options, tolerances
from .._core.spectrum import GradedResolution, Resolution
from .._core.truncation import (
    Truncation,
    columns_of,
    keeps_a_head,
    keeps_an_end,
    kept_mask,
    leading_end,
    multiplet_width,
    spares_multiplets,
    width,
)
from .chains import BoundChain, Chain, is_product
from .choice import block_size, crossover, krylov_budget
from .eigen import eig, eigh
from .fallback import may_hold
from .graded import GradedProblem
from .krylov import Krylov
from .maps import LinearMap
from .partial import HermitianProblem, Iteration, Outcome, Ritz, SingularProblem
from .svd import svd

# A solver that is asked for by name gets at least these many products, with a fallback or without.
_NAMED_BUDGET, _ONLY_BUDGET = 60, 1000


class Spectrum(NamedTuple):
    """All the values and vectors that were computed. `left` is `None` for an eigenproblem."""

    left: Array | None
    values: Array
    right: Array
    partial: Array  # Whether only the leading block is there; any further columns are zero.
    products: Array
    shortfall: Array  # The relative residual of a partial solver that did not converge, or 0.
    residual: Array  # The same, even if it did.
    levels: Array = None  # As in `Ritz`.


def whole_spectrum(left: Array | None, values: Array, right: Array, products: Array) -> Spectrum:
    zeros, batch = namespace(values).zeros, values.shape[:-1]
    nothing = zeros(batch, real_dtype(values))
    return Spectrum(left, values, right, zeros(batch, bool), products, nothing, nothing)


def _flipped(spectrum: Spectrum) -> Spectrum:
    """With the right singular vectors as rows, or back."""
    if spectrum.left is None:
        return spectrum
    return spectrum._replace(right=spectrum.right.swapaxes(-1, -2))


def _required(backend: Backend, ritz: Ritz) -> Ritz:
    """Slow convergence leaves an approximation to warn of, but a breakdown leaves nothing."""
    good = ritz.intact & backend.xp.isfinite(ritz.residuals).all(axis=-1)
    return Ritz._make([*backend.required("the partial solver", ritz[:4], good), ritz.levels])


class Cut(NamedTuple):
    """Where a spectrum was cut."""

    spectrum: Spectrum
    index: Array  # Each column's place in the spectrum.
    values: Array  # Over the columns.
    kept: Array  # Over the columns: False for padding.
    discarded: Array  # Over the spectrum.
    pivots: Array
    error: Array  # The norm of all that is discarded, also beyond a partial block.
    # A `steering` flag: no kept value is zero, or near a discarded one. `None` if we cannot look.
    plain: Array | None
    # Which matrices are tall, and which are wide, where padding hides that.
    longer: tuple[Array, Array] = (None, None)


class Truncated(NamedTuple):
    left: Array  # `None` for an eigenproblem.
    values: Array
    right: Array
    error: Array
    cut: Cut


@dataclass(frozen=True)
class TruncatedRoute:
    """`kind` is "svd", "eigh" or "eig". The matrix comes divided by `scale`."""

    kind: str
    trunc: Truncation
    options: Options

    @property
    def singular(self) -> bool:
        return self.kind == "svd"

    @property
    def by_krylov(self) -> bool:
        """Whether the partial solver is that of krylov.py, and not that of partial.py."""
        return not self.singular and keeps_an_end(self.trunc, magnitudes=self.kind == "eig")

    def _block(self, a: Array) -> int:
        """How many pairs the partial solver computes."""
        columns = width(self.trunc, min(a.shape[-2:]))
        if not self.by_krylov:
            return block_size(columns)
        # An operator's products are dear, so it looks for a tie at the cut only if it must.
        needs_spare = spares_multiplets(self.trunc) or not isinstance(a, LinearMap)
        return min(columns + needs_spare, a.shape[-1])

    def _iterates(self, device: Device, a: Array) -> bool:
        size, alg, is_map = min(a.shape[-2:]), self.options.alg, isinstance(a, LinearMap)
        columns = width(self.trunc, size)
        if self.kind == "eig":
            return is_map
        if a.size == 0 or columns == 0 or block_size(columns) >= size:
            return False
        if is_map or alg not in ("auto", "sharded"):
            return is_map or alg in PARTIAL_ALGORITHMS
        if self.by_krylov:
            return not self.options.broadening and krylov_budget(device, size, columns + 1) > 0
        possible = keeps_a_head(self.trunc, self.singular) and not self.options.broadening
        pays = crossover(device, a.dtype, self.singular).pays(size, columns)
        return possible and (pays or alg == "sharded")

    def _may_fall_back(self, backend: Backend, a: Array) -> bool:
        if self.options.alg == "sharded":
            # The full route gathers one n×n triangle for each device: no more than one shard.
            blocks, rows, columns = backend.row_blocks(a).shape[-3:]
            return blocks == 1 or rows >= blocks * columns
        return self.options.alg != "partial_only" and not isinstance(a, LinearMap)

    def partial_block(self, backend: Backend, a: Array) -> int | None:
        """The width of a partial spectrum, or `None` if there cannot be one."""
        # A derivative that is being traced does not know its device.
        devices = (backend.device,) if backend.can_raise else (CPU, GPU)
        possible = any(self._iterates(device, a) for device in devices)
        columns = width(self.trunc, min(a.shape[-2:]))
        return (columns + 1 if self.by_krylov else block_size(columns)) if possible else None

    def _full(self, backend: Backend, a: Array, products: Array) -> Spectrum:
        left = None
        if self.singular and is_product(a):
            ritz = _required(backend, GradedProblem(backend, a, min(a.shape[-2:])).whole())
            return whole_spectrum(*ritz[:3], products)._replace(levels=ritz.levels)
        if isinstance(a, LinearMap):  # One side is no longer than a block.
            a = a.dense() if self.singular else hermitian_part(a.dense())
        if self.singular:
            alg = self.options.alg
            left, values, vh = svd(backend, a, "auto" if alg in TRUNCATED_ALGORITHMS else alg)
            right = adjoint(vh)
        elif self.kind == "eigh":
            values, right = eigh(backend, a)
        else:
            values, right = eig(backend, a)
            # The rule for eig needs the kept vectors to be columns of the full basis.
            right = fix_phases(right)[1] if self.options.fixgauge else right
        levels = largest(values, -1)[..., None] if self.by_krylov else None
        return whole_spectrum(left, values, right, products)._replace(levels=levels)

    def _partial(self, backend: Backend, outcome: Outcome, columns: int) -> Spectrum:
        """Padded to `columns`, and `_flipped`."""
        left, values, right, residuals, levels = outcome.ritz
        more_rows = [(0, 0)] * (right.ndim - 2) + [(0, columns - right.shape[-1]), (0, 0)]
        xp, top = backend.xp, levels[..., 0] if self.by_krylov else abs(values[..., 0])
        worst = largest(residuals[..., : width(self.trunc, columns)], -1) * inverse_size(top)
        shortfall = xp.zeros_like(worst)
        if may_hold(~outcome.converged):
            # Positive even if it is a multiplet wider than the block that prevents convergence.
            shortfall = masked(~xp.asarray(outcome.converged), xp.fmax(worst, 1e-30))
        return Spectrum(
            pad_last(left, columns) if self.singular else None,
            pad_last(values, columns),
            xp.pad(right.swapaxes(-1, -2), more_rows)
            if self.singular
            else pad_last(right, columns),
            xp.ones(shortfall.shape, dtype=bool),
            outcome.products,
            shortfall,
            worst,
            levels,
        )

    def _iterated(self, backend: Backend, a: Array, guess: Array | None) -> Outcome:
        size, alg, tol = min(a.shape[-2:]), self.options.alg, tolerances(self.options, a.dtype)
        columns, block, may_fall_back = (
            width(self.trunc, size),
            self._block(a),
            self._may_fall_back(backend, a),
        )
        if self.by_krylov:
            budget = (
                krylov_budget(backend.device, size, block)
                if alg == "auto" and may_fall_back
                else math.inf
            )
            # A guess may span an invariant subspace at the wrong place. A random vector shows it.
            spare = max(block - columns, guess is not None and columns < size)
            given = self.kind == "eigh", leading_end(self.trunc), columns, int(spare)
            outcome = Krylov(backend, a, *given, tol.residual, min(budget, tol.budget)).run(guess)
            return outcome._replace(ritz=Ritz(*(x[..., :block] for x in outcome.ritz)))
        least = 0 if alg == "auto" else _NAMED_BUDGET if may_fall_back else _ONLY_BUDGET
        least = (
            tol.budget
            if isinstance(a, LinearMap) or (tol.products and not may_fall_back)
            else least
        )
        budget = crossover(backend.device, a.dtype, self.singular).product_budget(size, columns)
        singular = partial(GradedProblem, kept=columns + 1) if is_product(a) else SingularProblem
        return Iteration(
            (singular if self.singular else HermitianProblem)(backend, a),
            kept=columns,
            block=block,
            tol=tol,
            margin=2 * max(math.sqrt(tol.eps), tol.degeneracy, multiplet_width(self.trunc)),
            budget=max(budget, least),
            give_up_early=may_fall_back,
            needs_gap=not isinstance(a, LinearMap),
        ).run(guess)

    def solve(self, backend: Backend, a: Array, guess: Array | None = None) -> Spectrum:
        """As much of the spectrum as the strategy needs. `guess` holds right vectors."""
        if not self._iterates(backend.device, a):
            return self._full(backend, a, backend.xp.zeros(a.shape[:-2], "int32"))
        outcome, size = self._iterated(backend, a, guess), min(a.shape[-2:])
        if not self._may_fall_back(backend, a):
            outcome = outcome._replace(ritz=_required(backend, outcome.ritz))
            spectrum = _flipped(self._partial(backend, outcome, self._block(a)))
            if self.kind == "eig" and self.options.fixgauge:  # As in `_full`.
                return spectrum._replace(right=fix_phases(spectrum.right)[1])
            return spectrum
        # Both branches give `right` as the full route stores it, or XLA transposes the padding.
        by_rows = backend.cond(
            backend.any(~outcome.converged),
            lambda: _flipped(self._full(backend, a, outcome.products)),
            lambda: self._partial(backend, outcome, size),
        )
        return _flipped(by_rows)

    def knows_the_error(self, chain: Chain) -> bool:
        """It takes the factors of the whole matrix, and for `eig` all values."""
        return self.kind != "eig" and chain.is_dense and len(chain.factors) > 1

    def _tail(self, a: Array, spectrum: Spectrum, block: int) -> Array:
        """The norm of what the block leaves. A difference of squares would lose half the digits."""
        right = spectrum.right[..., :block]
        left = right if spectrum.left is None else spectrum.left[..., :block]
        if isinstance(a, BoundChain):
            if not self.knows_the_error(a.chain):
                return backend_of(a).xp.zeros_like(spectrum.residual)
            # Only the leading vectors have converged, so the spare values are taken off again.
            k = width(self.trunc, block)
            rest = a.outside(left[..., :k], right[..., :k]).norm()
            share = norm(spectrum.values[..., k:] * inverse_size(rest)[..., None], -1)
            return rest * namespace(rest).maximum(1 - share**2, 0) ** 0.5
        approximation = (left * per_column(spectrum.values[..., :block])) @ adjoint(right)
        return masked(spectrum.partial, norm(a - approximation))

    def top(self, spectrum: Spectrum) -> Array:
        """The largest magnitude. Singular values come in order."""
        values = spectrum.values
        if spectrum.levels is not None and not self.singular:
            return spectrum.levels[..., 0]
        return values[..., 0] if self.singular and values.size != 0 else largest(values, -1)

    def resolution(self, spectrum: Spectrum) -> Resolution:
        tol, top = tolerances(self.options, spectrum.values.dtype), self.top(spectrum)
        if tol.residual:  # A solver that stops early tells fewer values apart.
            rank = (
                tol.rank
                if leading_end(self.trunc).endswith("magnitude") or self.singular
                else max(tol.rank, tol.residual)
            )
            tol = replace(tol, degeneracy=max(tol.degeneracy, tol.residual), rank=rank)
        if self.singular and spectrum.levels is not None:
            return GradedResolution(tol, top, spectrum.values, spectrum.levels)
        return Resolution(tol, top)

    def select(self, backend: Backend, a: Array, scale: Array, spectrum: Spectrum) -> Truncated:
        """What the strategy keeps of the spectrum."""
        xp, top = backend.xp, self.top(spectrum)
        tail, computed = xp.zeros_like(top), None
        if self._iterates(backend.device, a):
            block = self._block(a)
            tail = self._tail(a, spectrum, block)
            computed = ~spectrum.partial[..., None] | (xp.arange(spectrum.values.shape[-1]) < block)
        values, tol = spectrum.values, tolerances(self.options, a.dtype)
        zero = tol.rank * top
        if self.singular and spectrum.levels is not None:
            # Only we know where a product's rounding starts, so any trunctol drops that.
            noise = values <= 10 * tol.rank * spectrum.levels
            values = masked(xp.cumsum(noise, axis=-1) == 0, values)
            zero = tol.rank * spectrum.levels[..., width(self.trunc, values.shape[-1]) - 1]
        if self.by_krylov and computed is not None:  # The padding must not pass for the lowest.
            values = xp.where(computed, values, values[..., block - 1 : block])
        candidates = Candidates(values, scale, tail, zero, descending=self.singular)
        return self.gather(backend, spectrum, candidates, None, computed)

    def _measured(
        self, backend: Backend, sizes: Array, keep: Array, tail: Array
    ) -> tuple[Array, Array | None]:
        """`Cut.error` and `Cut.plain`, from `steering` numbers."""
        xp, tol = namespace(sizes), tolerances(self.options, sizes.dtype)
        lost = xp.concatenate([masked(~keep, sizes), tail[..., None]], axis=-1)
        worst = lost.max(axis=-1)
        error = worst * norm(lost * inverse_size(worst)[..., None], -1)
        if not backend.can_raise or sizes.size == 0 or tol.residual or self.by_krylov:
            return error, None
        last, first_lost = xp.where(keep, sizes, math.inf).min(axis=-1), largest(lost[..., :-1], -1)
        # Twice the width of a tie leaves room for rounding.
        below = last * (1 - 2 * (tol.degeneracy + tol.eps)) - 2 * tol.rank * sizes.max(axis=-1)
        return error, below > first_lost

    def gather(
        self,
        backend: Backend,
        spectrum: Spectrum,
        candidates: Candidates,
        keep: Array | None,
        computed: Array | None,
    ) -> Truncated:
        """The values and vectors that are kept: in order, in gauge, and padded.

        The mask `keep` is there if the cut was chosen elsewhere, and `computed` if not all were.
        """
        xp, tail, own = backend.xp, candidates.tail, keep is None
        keep = kept_mask(self.trunc, candidates) if keep is None else keep
        columns = columns_of(self.trunc, candidates, keep, own)
        vectors = [columns.of(x) for x in (spectrum.left, spectrum.right) if x is not None]
        pivots, *vectors = in_gauge(self.options, *vectors)
        sizes = spectrum.values if self.singular else xp.abs(spectrum.values)
        error, plain = self._measured(backend, *backend.steering_all(sizes, keep, tail))
        plain = plain if spectrum.levels is None else None
        error, discarded = xp.asarray(error), ~keep if computed is None else ~keep & computed
        values = columns.of(spectrum.values)
        cut = Cut(spectrum, columns.places, values, columns.kept, discarded, pivots, error, plain)
        return Truncated(vectors[0] if self.singular else None, values, vectors[-1], error, cut)
