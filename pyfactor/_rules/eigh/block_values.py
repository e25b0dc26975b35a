"""`info.values` of a subspace form: the eigenvalues of its kept block.

The block is diagonal where it is evaluated but its tangent is not, so this is the rule of `eigh`
with the identity for vectors. Being a rule of its own, it warns only where the values are used.
"""

from dataclasses import dataclass
from typing import Any

from ..._backends import Array, Backend
from ..._core.matrix import (
    adjoint,
    diagonal,
    diagonal_matrix,
    identity,
    largest,
    masked,
    per_column,
    per_row,
)
from ..._core.spectrum import Resolution
from ..common.base import Arrays, Derivative, Factors, MatrixRule, Named, Point, Scaled
from ..common.checks import Check, Findings, Judge, all_of
from ..common.clusters import all_pairs
from ..common.noise import Noise
from ..common.problems import NULL_VALUES
from ..common.scaling import scale_of
from .vectors import KeptEigenpairs


@dataclass(frozen=True)
class BlockValuesRule(MatrixRule):
    """Takes `block, rank, error`.

    `splitting` is zero, and its tangent is the part of the block's that splits a cluster. Unless
    `watch_tangents` is set, that is forward mode's only way to tell.
    """

    singular: bool
    watch_tangents: bool

    hermitian = True
    other_form = (
        "the kept block in place of info.values, as in the trace of its eigh_function. That block "
        "is b, or leftᴴ left for svd_split with its default powers"
    )
    degrees = {"values": 1, "rotation": 0, "splitting": 1}

    def factor(
        self, backend: Backend, a: Array, scale: Array, *hints: Array
    ) -> tuple[Arrays, Arrays]:
        zeros = a - a  # NaN where the factorization failed.
        return (diagonal(a).real.copy(), zeros + identity(a.shape[-1], a), zeros), hints

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        """Every split runs this, and few differentiate it. So the scale is left to `_scaled`."""
        return self.factor(backend, inputs[0], None, *inputs[1:])

    def _scaled(self, backend: Backend, point: Point) -> Point:
        """The point that the forward pass of a `MatrixRule` would have left."""
        xp, (rank, error), w = backend.xp, point.aux, backend.constant(point.outputs[0])
        scale, finite = scale_of(backend, per_column(w))
        kept = xp.arange(w.shape[-1]) < rank[..., None]
        # Rounding is relative to the whole matrix, whose largest values may have been discarded.
        top = xp.maximum(largest(w, -1), error)
        return point._replace(aux=Scaled(scale, finite, (kept, top / scale, top)))

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        return super().pushforward(backend, self._scaled(backend, point), tangents)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        return super().pullback(backend, self._scaled(backend, point), cotangents)

    def loss_noise(self, at: Factors, bars: Arrays, scale: Array) -> Noise:
        # As for the rounding, the whole matrix sets the scale of the loss.
        *_, whole_scale = at.saved
        return super().loss_noise(at, bars, at.backend.xp.maximum(whole_scale, scale))

    def _pairs(self, at: Factors) -> tuple[KeptEigenpairs, Array]:
        """The eigenpairs, and the mask of kept singular values that are zero."""
        (w, rotation, _), (kept, top, _) = at.outputs, at.saved
        resolution = Resolution(at.tol, top)
        zero = kept & resolution.is_zero(w) & self.singular
        return KeptEigenpairs(resolution, w, rotation, kept, None), zero

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        pairs, zero = self._pairs(at)
        (dw, rotated), splits = pairs.push(da @ pairs.v)
        null, tied = masked(all_pairs(zero), da), pairs.gaps()[1]
        tied = at.backend.xp.zeros(da.shape, dtype=bool) if tied is None else tied
        uneven = diagonal_matrix(masked(tied, per_row(dw) - per_column(dw)).sum(axis=-1))
        check = all_of(splits, self._check_zeros(null)) if self.watch_tangents else all_of()
        return (dw, rotated, masked(tied, da) + uneven + null), check

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        """The cotangent of the block is the `M̄` of `KeptEigenpairs.pull`."""
        pairs, zero = self._pairs(at)
        w_bar = None if bars.values is None else masked(pairs.kept, bars.values)
        image, check = pairs.pull(w_bar, bars.rotation)
        at_zeros = None if w_bar is None else per_column(masked(zero, w_bar))
        return image @ adjoint(pairs.v), all_of(self._check_zeros(at_zeros), check)

    def _check_zeros(self, reach: Array | None) -> Check:
        def check(judge: Judge) -> Findings:
            if self.singular and reach is not None:
                yield judge.excess(NULL_VALUES, largest(reach))

        return check
