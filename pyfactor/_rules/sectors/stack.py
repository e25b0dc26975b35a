"""The truncated SVD of one stack of sectors: solved, then cut where the joint choice says."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._algorithms.padded_svd import PaddedRoute, Solved
from ..._algorithms.stacking import Shape
from ..._algorithms.truncated import Cut
from ..._backends import Array, Backend
from ..._core.candidates import Candidates
from ..._core.truncation import keeps_everything, leading_end, width
from ..common.base import Arrays, Factors, MatrixRule, Named, Scaled
from ..common.checks import Check, Findings, Judge
from ..common.scaling import scale_of
from ..common.truncated import TruncatedRule
from ..eigh.block_values import BlockValuesRule
from ..svd.split import AbsorbedSplitRule


def kind_of(single: TruncatedRule, shape: Shape) -> Hashable:
    """Sectors may share a stack only if they agree in this, which padding would hide."""
    if single.options.alg == "sharded":
        return shape  # Padding would move rows to other devices.
    if not isinstance(single, AbsorbedSplitRule):
        return None
    # Whether the isometry is on the short side. That decides only if zeros are harmless, which
    # they are on either side where they merely fill up a rank.
    fills_up = leading_end(single.trunc).startswith("largest") and not keeps_everything(
        single.trunc, single.joint_size or 0
    )
    absorbing, isometry = shape if single.powers[0] else shape[::-1]
    return fills_up or isometry <= absorbing


def _among(check: Check, shapes: Iterable[Sequence[Shape]]) -> Check:
    """`check`, for (co)tangents that have these `shapes` in each sector without their padding."""

    def unpadded(judge: Judge) -> Findings:
        judge.entries = np.array([max(sum(map(math.prod, own)), 1) for own in shapes])
        return check(judge)

    return unpadded


@dataclass(frozen=True)
class SectorRule(MatrixRule):
    """For a padded stack of sectors. Its derivatives are those of `single`.

    Every vector is exactly zero in the padding, and so is every tangent and cotangent. The formulas
    then act on each sector as if the padding were not there.
    """

    single: TruncatedRule
    factors: tuple[str, str]  # The outputs that are the user's left and right factor.
    spectrum: str  # The output that holds the kept values, or their block.
    shapes: tuple[Shape, ...]
    weights: tuple[float, ...]

    uses_matrix = True

    @property
    def degrees(self) -> Mapping[str, float]:
        return self.single.degrees

    @property
    def other_form(self) -> str:
        return f"{self.single.other_form}_blocks"

    @property
    def route(self) -> PaddedRoute:
        iterative = self.single.options.alg != "full"
        return PaddedRoute("svd", self.single.trunc, self.options, self.shapes, iterative)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return tuple(width(self.single.trunc, min(shape)) for shape in self.shapes)

    def shapes_of(self, output: str) -> list[Shape]:
        """That output's shape in each sector. Any that is not listed is a power of the block."""
        left, right = self.factors
        axes = {"u": "mw", left: "mw", "vh": "wn", right: "wn", "s": "w", "error": ""}
        sizes = zip(self.shapes, self.widths, strict=True)
        lengths = [{"m": m, "n": n, "w": w} for (m, n), w in sizes]
        return [tuple(own[axis] for axis in axes.get(output, "ww")) for own in lengths]

    def solve(self, backend: Backend, a: Array, *guess: Array) -> Scaled:
        """It saves the `Solved` spectra, each in units of its own scale."""
        scale, finite = scale_of(backend, a)
        if backend.can_raise and backend.any(~finite):
            raise ValueError(f"{self.name}: a sector holds NaN or infinity")
        a = self._normalised(backend, a, scale, finite)
        solved = self.route.solved(self._for_alg(backend), a, *guess)
        return Scaled(scale, finite, solved)

    def factor(self, backend: Backend, a: Array, scale: Array, *hints: Array) -> tuple[Arrays, Cut]:
        """The hints are what `solve` saved, and the mask of what to keep."""
        solved: Solved = hints[0]
        candidates = Candidates(solved.spectrum.values, scale, solved.tail, None, descending=True)
        kept = self.route.gather(backend, solved.spectrum, candidates, hints[1], solved.known)
        cut = kept.cut._replace(longer=self.route.longer_sides(backend, scale))
        return self.single.arranged(backend, kept), cut

    def select(self, backend: Backend, solved: Scaled, keep: Array) -> tuple[Arrays, Scaled]:
        """The rest of `forward`, after `solve`."""
        outputs, cut = self.factor(backend, None, solved.scale, solved.saved, keep)
        return self._rescaled(outputs, solved.scale, 1), solved._replace(saved=cut)

    def discrete(self, aux: Scaled) -> dict[str, Array]:
        return {name: x for name, x in self.single.discrete(aux).items() if name != "residual"}

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        tangents, check = self.single.push(at, da)
        return tangents, _among(check, zip(self.shapes))

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        gradient, check = self.single.pull(at, bars)
        used = [self.shapes_of(name) for name, bar in bars._asdict().items() if bar is not None]
        return gradient, _among(check, zip(*used, strict=True))


@dataclass(frozen=True)
class SectorValuesRule(BlockValuesRule):
    """`info.values`, for a padded stack of kept blocks that have these `widths`."""

    widths: tuple[int, ...]

    def push(self, at: Factors, da: Array) -> tuple[Arrays, Check]:
        tangents, check = super().push(at, da)
        return tangents, _among(check, [[(w, w)] for w in self.widths])

    def pull(self, at: Factors, bars: Named) -> tuple[Array, Check]:
        gradient, check = super().pull(at, bars)
        ranks = [bar.ndim - at.outputs.values.ndim + 1 for bar in bars if bar is not None]
        return gradient, _among(check, [[(w,) * rank for rank in ranks] for w in self.widths])
