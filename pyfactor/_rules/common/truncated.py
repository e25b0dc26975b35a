"""What the rules of all truncated forms share: solve, select, and the error of the cut."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from ..._algorithms.chains import is_product
from ..._algorithms.maps import LowRank, formed
from ..._algorithms.truncated import Cut, Truncated, TruncatedRoute
from ..._backends import Array, Backend
from ..._core.matrix import conjugate, masked, per_column, per_matrix
from ..._core.spectrum import Resolution
from ..._core.truncation import (
    Truncation,
    fills_its_width,
    keeps_everything,
    tolerances_of,
    with_tolerances,
)
from ..._core.warnings import Finding
from .base import Arrays, Factors, MatrixRule, Scaled
from .complement import Complement
from .other_complements import EndComplement, GradedComplement
from .problems import UNCONVERGED_FACTORS

C = TypeVar("C", bound=Complement)


def without_solver(rank: Array) -> dict[str, Array]:
    """The `discrete` results of a truncation that has no partial solver."""
    return {"rank": rank, "partial": rank < 0, "products": 0 * rank}


@dataclass(frozen=True)
class TruncatedRule(MatrixRule):
    """A rule that saves a `Cut`, and has an output `error`. Its hint, if any, is the guess."""

    trunc: Truncation
    # Set for a part of another rule, which takes care of the error: the number of its values.
    joint_size: int | None = field(default=None, kw_only=True)
    # Whether a last hint holds the tolerances of `trunc`, whose own are then all zero.
    takes_tolerances: bool = field(default=False, kw_only=True)

    kind: ClassVar[str]
    uses_matrix = True

    @abstractmethod
    def arranged(self, backend: Backend, kept: Truncated) -> Arrays:
        """The outputs, from the kept values and vectors."""

    @property
    def route(self) -> TruncatedRoute:
        return TruncatedRoute(self.kind, self.trunc, self.options)

    def with_tolerances_as_data(self, inputs: Arrays) -> tuple["TruncatedRule", Arrays]:
        """A rule and inputs for the same call, such that a new tolerance needs no new program."""
        a, numbers = inputs[0], tolerances_of(self.trunc)
        limits = np.finfo(a.dtype)
        tiny, huge, eps = map(float, (limits.tiny, limits.max, limits.eps))
        # In single precision a number might overflow, vanish, or pass for 1.
        fits = (x == 0 or (tiny < x < huge and not 0 < 1 - x < eps) for x in numbers)
        if not numbers or not all(fits):
            return self, inputs
        rule = replace(self, trunc=with_tolerances(self.trunc, repeat(0.0)), takes_tolerances=True)
        return rule, (*inputs, np.array(numbers, limits.dtype, ndmin=a.ndim - 1))

    def factor(self, backend: Backend, a: Array, scale: Array, *hints: Array) -> tuple[Arrays, Cut]:
        route = self.route
        if self.takes_tolerances:
            hints, given = hints[:-1], backend.xp.moveaxis(hints[-1], -1, 0)
            route = replace(route, trunc=with_tolerances(self.trunc, iter(given)))
        kept = route.select(backend, a, scale, route.solve(backend, a, *hints))
        return self.arranged(backend, kept), kept.cut

    def witness(self, outputs: Arrays, saved: Cut) -> Array:
        # NaN is never selected, so in the outputs a failure would pass for a matrix of rank 0.
        return saved.spectrum.values

    def discrete(self, aux: Scaled) -> dict[str, Array]:
        rank, spectrum = aux.saved.kept.sum(axis=-1, dtype="int32"), aux.saved.spectrum
        solver = {name: getattr(spectrum, name) for name in ("partial", "products", "residual")}
        return {"rank": rank, **solver}

    def forward_findings(self, aux: Scaled) -> list[Finding]:
        if self.options.alg not in ("partial_only", "sharded") or not self.checked:
            return []
        shortfall = aux.saved.spectrum.shortfall
        return [Finding.certain(self.name, UNCONVERGED_FACTORS, shortfall > 0, shortfall)]

    def resolution(self, at: Factors) -> Resolution:
        return self.route.resolution(at.saved.spectrum)

    def complement(self, at: Factors, kind: type[C], left: Array, block: Array, right: Array) -> C:
        partial = self.route.partial_block(at.backend, at.a)
        if self.route.by_krylov or (self.route.singular and is_product(at.a)):
            kind = cast(type[C], GradedComplement if self.route.singular else EndComplement)
        return kind(at.backend, self.resolution(at), at.a, left, block, right, at.saved, partial)

    def discards_nothing(self, at: Factors) -> bool:
        return keeps_everything(self.trunc, self.joint_size or min(at.a.shape[-2:]))

    @property
    def is_padded(self) -> bool:
        return self.joint_size is not None or not fills_its_width(self.trunc)

    def without_padding(self, at: Factors, bar: Array | None) -> Array | None:
        """A cotangent of values or of columns, with zeros on the padding, whatever it held."""
        if bar is None or not self.is_padded:
            return bar
        kept = at.saved.kept
        return masked(kept if bar.ndim == kept.ndim else per_column(kept), bar)

    def error_tangent(self, complement: Complement, da: Array) -> Array:
        """The error is `E = ‖A⊥‖`. The kept spaces are stationary points of it, so `dE` sees no
        turning of them, and is `Re tr(A⊥ᴴ dA)/E`."""
        if self.joint_size is not None:
            return complement.backend.xp.zeros_like(complement.resolution.top)
        return (conjugate(complement.error_gradient()) * da).real.sum(axis=(-2, -1))

    def with_error(self, kept: LowRank, complement: Complement, error_bar: Array | None) -> Any:
        """`Ā`: the part that comes from the `kept` factors, plus `Ē A⊥/E` from the error."""
        if error_bar is None or self.joint_size is not None:
            return kept
        return formed(kept) + complement.error_gradient() * per_matrix(error_bar)
