"""Truncated SVD and eigendecompositions: a full or a partial spectrum, then the selection."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .._backends import CPU, GPU, Array, Backend, Device
from .._core.candidates import Candidates
from .._core.gauge import fix_phases, in_gauge
from .._core.matrix import (
    adjoint,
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
from .._core.truncation import (
    Truncation,
    columns_of,
    keeps_a_head,
    kept_mask,
    multiplet_width,
    width,
)
from .choice import block_size, crossover
from .eigen import eig, eigh
from .fallback import may_hold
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


def whole_spectrum(left: Array | None, values: Array, right: Array, products: Array) -> Spectrum:
    zeros, batch = namespace(values).zeros, values.shape[:-1]
    return Spectrum(
        left, values, right, zeros(batch, bool), products, zeros(batch, real_dtype(values))
    )


def _flipped(spectrum: Spectrum) -> Spectrum:
    """With the right singular vectors as rows, or back."""
    if spectrum.left is None:
        return spectrum
    return spectrum._replace(right=spectrum.right.swapaxes(-1, -2))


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

    def _iterates(self, device: Device, a: Array) -> bool:
        size, alg = min(a.shape[-2:]), self.options.alg
        columns = width(self.trunc, size)
        if self.kind == "eig" or a.size == 0 or columns == 0 or block_size(columns) >= size:
            return False
        if alg in ("auto", "sharded"):
            possible = keeps_a_head(self.trunc, self.singular) and not self.options.broadening
            pays = crossover(device, a.dtype, self.singular).pays(size, columns)
            return possible and (pays or alg == "sharded")
        return alg in PARTIAL_ALGORITHMS

    def _may_fall_back(self, backend: Backend, a: Array) -> bool:
        if self.options.alg == "sharded":
            # The full route gathers one n×n triangle for each device: no more than one shard.
            blocks, rows, columns = backend.row_blocks(a).shape[-3:]
            return blocks == 1 or rows >= blocks * columns
        return self.options.alg != "partial_only"

    def partial_block(self, backend: Backend, a: Array) -> int | None:
        """The width of a partial spectrum, or `None` if there cannot be one."""
        # A derivative that is being traced does not know its device.
        devices = (backend.device,) if backend.can_raise else (CPU, GPU)
        possible = any(self._iterates(device, a) for device in devices)
        return block_size(width(self.trunc, min(a.shape[-2:]))) if possible else None

    def _full(self, backend: Backend, a: Array, products: Array) -> Spectrum:
        left = None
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
        return whole_spectrum(left, values, right, products)

    def _partial(self, backend: Backend, outcome: Outcome, columns: int) -> Spectrum:
        """Padded to `columns`, and `_flipped`."""
        left, values, right, residuals = outcome.ritz
        more_rows = [(0, 0)] * (right.ndim - 2) + [(0, columns - right.shape[-1]), (0, 0)]
        xp, shortfall = backend.xp, backend.xp.zeros_like(values[..., 0])
        if may_hold(~outcome.converged):
            worst = largest(residuals[..., : width(self.trunc, columns)], -1)
            worst = worst * inverse_size(largest(values, -1))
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
        )

    def solve(self, backend: Backend, a: Array, guess: Array | None = None) -> Spectrum:
        """As much of the spectrum as the strategy needs. `guess` holds right vectors."""
        size, alg = min(a.shape[-2:]), self.options.alg
        if not self._iterates(backend.device, a):
            return self._full(backend, a, backend.xp.zeros(a.shape[:-2], "int32"))
        columns, tol = width(self.trunc, size), tolerances(self.options, a.dtype)
        may_fall_back = self._may_fall_back(backend, a)
        least = 0 if alg == "auto" else _NAMED_BUDGET if may_fall_back else _ONLY_BUDGET
        budget = crossover(backend.device, a.dtype, self.singular).product_budget(size, columns)
        outcome = Iteration(
            (SingularProblem if self.singular else HermitianProblem)(backend, a),
            kept=columns,
            block=block_size(columns),
            tol=tol,
            margin=2 * max(math.sqrt(tol.eps), tol.degeneracy, multiplet_width(self.trunc)),
            budget=max(budget, least),
            give_up_early=may_fall_back,
        ).run(guess)
        if not may_fall_back:
            # Slow convergence leaves an approximation to warn of, but a breakdown leaves nothing.
            ritz = Ritz(*backend.required("the partial solver", outcome.ritz, outcome.ritz.intact))
            outcome = outcome._replace(ritz=ritz)
            return _flipped(self._partial(backend, outcome, block_size(columns)))
        # Both branches give `right` as the full route stores it, or XLA transposes the padding.
        by_rows = backend.cond(
            backend.any(~outcome.converged),
            lambda: _flipped(self._full(backend, a, outcome.products)),
            lambda: self._partial(backend, outcome, size),
        )
        return _flipped(by_rows)

    def _tail(self, a: Array, spectrum: Spectrum, block: int) -> Array:
        """The norm of what the block leaves. A difference of squares would lose half the digits."""
        right = spectrum.right[..., :block]
        left = right if spectrum.left is None else spectrum.left[..., :block]
        approximation = (left * per_column(spectrum.values[..., :block])) @ adjoint(right)
        return masked(spectrum.partial, norm(a - approximation))

    def top(self, spectrum: Spectrum) -> Array:
        """The largest magnitude. Singular values come in order."""
        values = spectrum.values
        return values[..., 0] if self.singular and values.size != 0 else largest(values, -1)

    def select(self, backend: Backend, a: Array, scale: Array, spectrum: Spectrum) -> Truncated:
        """What the strategy keeps of the spectrum."""
        xp, top = backend.xp, self.top(spectrum)
        tail, computed = xp.zeros_like(top), None
        if self._iterates(backend.device, a):
            block = block_size(width(self.trunc, min(a.shape[-2:])))
            tail = self._tail(a, spectrum, block)
            computed = ~spectrum.partial[..., None] | (xp.arange(spectrum.values.shape[-1]) < block)
        zero = tolerances(self.options, a.dtype).rank * top
        candidates = Candidates(spectrum.values, scale, tail, zero, descending=self.singular)
        return self.gather(backend, spectrum, candidates, None, computed)

    def _measured(
        self, backend: Backend, sizes: Array, keep: Array, tail: Array
    ) -> tuple[Array, Array | None]:
        """`Cut.error` and `Cut.plain`, from `steering` numbers."""
        xp, tol = namespace(sizes), tolerances(self.options, sizes.dtype)
        lost = xp.concatenate([masked(~keep, sizes), tail[..., None]], axis=-1)
        worst = lost.max(axis=-1)
        error = worst * norm(lost * inverse_size(worst)[..., None], -1)
        if not backend.can_raise or sizes.size == 0:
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
        error, discarded = xp.asarray(error), ~keep if computed is None else ~keep & computed
        values = columns.of(spectrum.values)
        cut = Cut(spectrum, columns.places, values, columns.kept, discarded, pivots, error, plain)
        return Truncated(vectors[0] if self.singular else None, values, vectors[-1], error, cut)
