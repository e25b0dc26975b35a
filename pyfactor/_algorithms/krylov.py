"""The eigenpairs at one end of a spectrum, by a block Krylov method with thick restarts.

Arnoldi's process builds orthonormal columns `V` with `A V = V H + Q B`, where the block `Q` is the
next one. An eigenpair `H y = λ y` gives the Ritz pair `V y`, whose residual is `‖B y‖`. When the
basis is full, it shrinks to the better half `V Y` of the Ritz vectors. That keeps the relation,
with `Yᴴ H Y` and `B Y`, so the process goes on from `Q`. For a Hermitian matrix this is Lanczos's
method with full reorthogonalisation.

A Krylov space holds no more copies of a repeated value than its block has vectors. So the block is
as wide as the number of pairs that are wanted.

References: Wu and Simon, SIAM J. Matrix Anal. Appl. 22, 602 (2000); Stewart, ibid. 23, 601 (2001).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backends import Array, Backend, complex_dtype
from .._core.matrix import (
    adjoint,
    conjugate,
    epsilon,
    hermitian_part,
    inverse_size,
    is_complex,
    largest,
    masked,
    noise,
    norm,
    pad_last,
    per_column,
    per_matrix,
    project_out,
    real_dtype,
    take,
    take_columns,
)
from .._core.spectrum import differences, priority, ranking, stable_order
from .cholesky_qr import basis, rough_basis
from .eigen import eigh_or_nan
from .partial import Outcome, Ritz, usable_guess

# Residuals, in units of eps times the norm: what the recurrence aims at, and what a true product
# must confirm. Each fresh start concedes a factor of 4.
_AIM, _ACCEPT, _MOST_STARTS = 16.0, 64.0, 4
# A spare pair need only show that no twin of a kept value is left. It does that once its residual
# is this share of its distance from them, which is then about the chance that a twin stays hidden.
_SPARE_SHARE = 1e-4


def _transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)


class Relation(NamedTuple):
    """The transposes of `[V, Q]` and `[H; B]`, so that each vector is contiguous in memory."""

    rows: Array
    coefficients: Array


@dataclass(frozen=True)
class Arnoldi:
    """For `apply` outside the span of `locked`. Its norm is not far below 1."""

    backend: Backend
    apply: Callable[[Array], Array]
    locked: Array | None
    block: int
    size: int  # Of the full basis `V`: a multiple of `block`.

    def free(self, x: Array) -> Array:
        return x if self.locked is None else project_out(self.locked, x)

    def orthonormal(self, x: Array, rough: bool = False) -> Array:
        if x.shape[-1] == 1:
            return x * per_matrix(inverse_size(norm(x)))
        return (rough_basis if rough else basis)(self.backend, x)

    def started(self, x: Array) -> Relation:
        """From a block of orthonormal columns."""
        zeros, batch, width = self.backend.xp.zeros, x.shape[:-2], self.size + self.block
        rows = self.backend.with_rows(
            zeros((*batch, width, x.shape[-2]), x.dtype), 0, _transposed(x)
        )
        return Relation(rows, zeros((*batch, self.size, width), x.dtype))

    def step(self, at: Array, salt: Array, relation: Relation) -> Relation:
        """Multiply the block that starts at row `at`, and append what is new in its image."""
        backend, (rows, coefficients), b = self.backend, relation, self.block
        image = self.apply(_transposed(backend.rows(rows, at, b)))
        known = _transposed(backend.first_rows(rows, at + b))

        def overlaps(x: Array) -> Array:
            return adjoint(adjoint(x) @ known)

        inside = overlaps(image)
        rest = self.free(image - known @ inside)
        # If the space is invariant, the rest is zero. Then noise, new at each step, takes over.
        stride = backend.xp.asarray(2.39 * (salt % 997 + 1), dtype=real_dtype(rest))
        random = (noise(rest.shape[-2], b, rest, seed=4) * stride) % 1 - 0.5
        new = self.orthonormal(rest + random * (epsilon(rest) / math.sqrt(rest.shape[-2])), True)

        def cleaned(x: Array) -> tuple[Array, Array]:
            """A projection that takes much of a vector away leaves its rounding in the span."""
            x = self.free(x - known @ overlaps(x))
            return backend.any(norm(x, -2) < 0.7), self.orthonormal(x)

        again, new = cleaned(new)
        new = backend.cond(again, lambda: cleaned(new)[1], lambda: new)
        column = _transposed(pad_last(_transposed(inside), rows.shape[-2]))
        column = backend.with_rows(column, at + b, adjoint(new) @ rest)
        return Relation(
            backend.with_rows(rows, at + b, _transposed(new)),
            backend.with_rows(coefficients, at, _transposed(column)),
        )

    def filled(self, relation: Relation, start: Array, salt: Array) -> Relation:
        """With `V` extended from `start` columns to its full size. `salt` is new at each call."""

        def step(index: Array, relation: Relation) -> Relation:
            return self.step(start + index * self.block, salt + index, relation)

        return self.backend.repeat((self.size - start) // self.block, step, relation)


class _Pairs(NamedTuple):
    """The eigenpairs of `H`, with the wanted end first."""

    values: Array
    vectors: Array
    residuals: Array
    top: Array  # An estimate of the norm of `A`.


@dataclass(frozen=True)
class Krylov:
    """One run, for `kept` pairs and then `spare` ones, from the end `which` of `a`.

    If there are `locked` vectors, which span an invariant subspace with the `locked_values`, it
    looks at the rest of the spectrum.
    """

    backend: Backend
    a: Array
    hermitian: bool
    which: str
    kept: int
    spare: int
    residual_tol: float
    budget: float
    locked: Array | None = None
    locked_values: Array | None = None

    @property
    def _wanted(self) -> int:
        return self.kept + self.spare

    @property
    def _arnoldi(self) -> Arnoldi:
        b, free = (
            self._wanted,
            self.a.shape[-1] - (0 if self.locked is None else self.locked.shape[-1]),
        )
        # The number of steps is a multiple of 4, as `_real_span` needs.
        size = b * max(4, min(20, max(8, 4 * math.ceil(10 / b)), int(self.budget - 1) // 4 * 4))
        # A small space is taken whole, as a single block.
        b, size = (b, size) if size + b < free else (free, free)
        return Arnoldi(self.backend, self.a.__matmul__, self.locked, b, size)

    def _pairs(self, relation: Relation) -> _Pairs:
        whole = _transposed(relation.coefficients)
        # A kernel may never return from NaN. The true residuals will still show it.
        whole, size = masked(self.backend.xp.isfinite(whole), whole), whole.shape[-1]
        h, b = whole[..., :size, :], whole[..., size:, :]
        if self.hermitian:
            values, vectors = eigh_or_nan(self.backend, hermitian_part(h))
        else:
            values, vectors = self.backend.eig(h)
        order = ranking(values, self.which)
        vectors = take_columns(vectors, order)
        top = self.backend.xp.maximum(largest(values, -1), largest(norm(whole, -2), -1))
        return _Pairs(take(values, order), vectors, norm(b @ vectors, -2), top)

    def _settled(self, values: Array, residuals: Array, top: Array, rounding: Array) -> Array:
        """For each matrix, as a `steering` flag. `rounding` is in eps times `top [..., 1]`."""
        xp, n = self.backend.xp, self._wanted
        values, residuals, kept = values[..., :n], residuals[..., :n], values[..., : self.kept]
        unit = abs(values) if self.which.endswith("magnitude") else top
        allowed = xp.maximum(self.residual_tol * unit, top * (rounding * epsilon(top)))
        if self.spare:
            kept = kept if self.locked_values is None else self.locked_values
            room = abs(differences(kept, values)).min(axis=-2)
            allowed = xp.maximum(allowed, masked(xp.arange(n) >= self.kept, _SPARE_SHARE * room))
        return self.backend.steering((residuals <= allowed).all(axis=-1))

    def _real_span(self, pairs: _Pairs, count: int) -> Array:
        """Real vectors with the span of the leading ones, which keep a real matrix's basis real.

        A conjugate pair gives its real and imaginary parts. If the last would lack its partner, a
        real value takes its place. One is left, because an odd number of values is.
        """
        xp, (values, vectors, _, _) = self.backend.xp, pairs

        def in_turn(first: Array, second: Array) -> Array:
            return xp.stack([first, second], axis=-1).reshape(
                *first.shape[:-1], 2 * first.shape[-1]
            )

        upper, real = values.imag > 0, values.imag == 0
        index = stable_order(~in_turn(upper | real, upper))
        opens, alone = (take(in_turn(x, x & ~x), index) for x in (upper, real))
        places = xp.arange(index.shape[-1])
        substitute = take(index, (alone & (places >= count)).argmax(axis=-1)[..., None])
        index = xp.where(opens & (places == count - 1), substitute, index)
        return take_columns(in_turn(vectors.real, vectors.imag), index[..., :count])

    def _shrunk(self, relation: Relation, pairs: _Pairs) -> Relation:
        backend, (rows, coefficients) = self.backend, relation
        size, y = coefficients.shape[-2], pairs.vectors[..., : coefficients.shape[-2] // 2]
        if not self.hermitian:
            y = y if is_complex(rows) else self._real_span(pairs, size // 2)
            y = backend.householder_qr(y)[0]
        kept = _transposed(y) @ coefficients
        kept = backend.xp.concatenate([kept[..., :size] @ conjugate(y), kept[..., size:]], axis=-1)
        vectors = [_transposed(y) @ rows[..., :size, :], rows[..., size:, :]]
        parts = backend.xp.concatenate(vectors, axis=-2), pad_last(kept, rows.shape[-2])
        empty = map(backend.xp.zeros_like, relation)
        return Relation(
            *(backend.with_rows(x, 0, part) for x, part in zip(empty, parts, strict=True))
        )

    def _start(self, guess: Array | None) -> Array:
        a, arnoldi = self.a, self._arnoldi
        like = a if self.locked is None else self.locked
        x = noise(a.shape[-1], arnoldi.block, a, seed=2 if like is a else 5).astype(like.dtype)
        x = self.backend.xp.broadcast_to(x, a.shape[:-2] + x.shape)
        return x if guess is None else usable_guess(guess[..., : self.kept], x)

    def _has_rival(self, pairs: _Pairs) -> Array:
        """Whether the next pair may yet overtake. Magnitudes compete all round the spectrum."""
        keys, n = priority(pairs.values, self.which), self._wanted
        floor = pairs.top * max(self.residual_tol, epsilon(keys) ** 0.5)
        lead = keys[..., self.kept - 1] - keys[..., n]
        return self.backend.steering(pairs.residuals[..., n] > self.backend.xp.maximum(lead, floor))

    def _iterated(self, x: Array, products: Array) -> tuple[Array, _Pairs, Array]:
        """From the orthonormal block `x` until the recurrence is content: `Vᵀ`, pairs, products."""
        backend, arnoldi = self.backend, self._arnoldi
        block, size = arnoldi.block, arnoldi.size
        if size == block:
            coefficients = pad_last(_transposed(adjoint(x) @ (self.a @ x)), size + 1)
            return _transposed(x), self._pairs(Relation(x, coefficients)), products + 1

        def cycle(state: tuple[Array, ...]) -> tuple[Array, ...]:
            _, start, products, relation, _ = state
            relation = arnoldi.filled(relation, start, products)
            pairs, products = self._pairs(relation), products + (size - start) // block
            go_on = backend.any(
                ~self._settled(pairs.values, pairs.residuals, pairs.top[..., None], _AIM)
            )
            if not self.hermitian and self.kept:
                go_on = go_on | backend.any(self._has_rival(pairs))
            go_on = go_on & (products + size // (2 * block) < self.budget)
            go_on = go_on & ~backend.any(~(norm(relation.rows[..., -1:, :]) > 0.5))  # At NaN.
            relation = backend.cond(go_on, lambda: self._shrunk(relation, pairs), lambda: relation)
            return go_on, 0 * start + size // 2, products, relation, pairs

        values, vectors, residuals = self._blank(x, size, size)
        blank = _Pairs(values, vectors, residuals, residuals[..., 0])
        state = np.True_, 0 * products, products, arnoldi.started(x), blank
        _, _, products, relation, pairs = backend.while_loop(lambda state: state[0], cycle, state)
        return relation.rows[..., :size, :], pairs, products

    def _blank(self, like: Array, rows: int, count: int) -> tuple[Array, Array, Array]:
        """Zeros for values, vectors and residuals, which a compiled loop must start with."""
        dtype = like.dtype if self.hermitian else complex_dtype(like.dtype)
        vectors = self.backend.xp.zeros((*like.shape[:-2], rows, count), dtype)
        values = vectors[..., 0, :]
        return values.real if self.hermitian else values, vectors, values.real

    def _verified(self, x: Array, products: Array) -> tuple[Ritz, Array]:
        """The Ritz pairs that the block `x` leads to, with their true residuals, and products."""
        arnoldi = self._arnoldi
        for rough in True, False:
            x = arnoldi.orthonormal(arnoldi.free(x), rough)
        rows, pairs, products = self._iterated(x, products)
        y, values = (
            _transposed(pairs.vectors[..., : self._wanted]),
            pairs.values[..., : self._wanted],
        )
        x = _transposed(y @ rows if y.dtype == rows.dtype else y.real @ rows + 1j * (y.imag @ rows))
        # Rounding in the restarts has changed the lengths a little.
        x = arnoldi.orthonormal(x) if self.hermitian else x * per_column(inverse_size(norm(x, -2)))
        residuals = norm(arnoldi.free(self.a @ x) - x * per_column(values), -2)
        return Ritz(x, values, x, residuals, pairs.top[..., None]), products + 1

    def run(self, guess: Array | None = None) -> Outcome:
        """Over many restarts the relation drifts. If that shows, the run starts afresh."""
        backend, start, arnoldi = self.backend, self._start(guess), self._arnoldi

        def again(state: tuple[Array, ...]) -> tuple[Array, ...]:
            _, count, products, x, _, _ = state
            ritz, products = self._verified(x, products)
            converged = self._settled(
                ritz.values, ritz.residuals, ritz.levels, _ACCEPT * 4.0**count
            )
            go_on = backend.any(~converged) & (count + 1 < _MOST_STARTS)
            go_on = go_on & (products + arnoldi.size // arnoldi.block < self.budget)
            x = x if arnoldi.size == arnoldi.block else _for_real(ritz.right, x)
            return go_on, count + 1, products, x, ritz, converged

        values, vectors, residuals = self._blank(start, start.shape[-2], self._wanted)
        blank = Ritz(vectors, values, vectors, residuals, residuals[..., :1])
        state = np.True_, 0, backend.steering(np.int32(0)), start, blank, residuals[..., 0] > 0
        _, _, products, _, ritz, converged = backend.while_loop(
            lambda state: state[0], again, state
        )
        products = backend.xp.broadcast_to(backend.xp.asarray(products), converged.shape)
        return Outcome(ritz, converged, products)


def _for_real(vectors: Array, like: Array) -> Array:
    """A start for a matrix `like` this. A real Krylov space finds both parts in their sum."""
    return vectors.real + vectors.imag if is_complex(vectors) and not is_complex(like) else vectors
