"""The projectors `P = B V S^-½` and `Q = S^-½ Uᴴ A` of a truncated product `A B ≈ U S Vᴴ`.

`svd_split` with the powers (−½, −½) gives `L = U S^-½` and `R = S^-½ Vᴴ`. So `P = B Rᴴ` and
`Q = Lᴴ A`, and their derivatives follow from those of the split by the product rule.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap, zip_longest
from typing import Any

from ..._algorithms.bonds import Bonds
from ..._algorithms.chains import Chain
from ..._algorithms.maps import LowRank
from ..._backends import Array, Backend
from ..._core.matrix import (
    adjoint,
    antihermitian_part,
    identity,
    namespace,
    overlap,
    safe_norm,
    total,
)
from ..._core.options import tolerances
from ..._core.warnings import Finding
from ..common.base import Arrays, Derivative, Point, Rule
from ..common.checks import Judge
from ..common.noise import floors
from ..common.problems import BOND_BASIS
from .truncated import OperatorRule


def _less(dp: Array, dq: Array, p: Array, q: Array, excess: Array) -> tuple[Array, Array]:
    """`dp` and `dq`, changed so that `dq p + q dp` falls by `excess`."""
    xp = namespace(p)
    return dp - p @ xp.triu(excess), dq - xp.tril(excess, -1) @ q


@dataclass(frozen=True)
class ObliqueRule(Rule):
    """It takes and outputs what the `split` does, and then outputs `p` and `q`."""

    split: OperatorRule
    bond: int  # How many factors make up `A`.

    @property
    def outputs(self) -> tuple[str, ...]:
        return *self.split.outputs, "p", "q"

    @property
    def chain(self) -> Chain:
        return self.split.chain

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return self.split.needed_inputs(inputs)

    def discrete(self, aux: Any) -> dict[str, Array]:
        return self.split.discrete(aux)

    def forward_findings(self, aux: Any) -> list[Finding]:
        return self.split.forward_findings(aux)

    def _sides(self, *arrays: Arrays) -> list[tuple[Any, ...]]:
        """The chains `A` and `B`, each with its own part of the `arrays`."""
        whole = self.chain
        a, b = (
            replace(whole, factors=x)
            for x in (whole.factors[: self.bond], whole.factors[self.bond :])
        )
        return [
            (a, *(x[: a.count] for x in arrays)),
            (b, *(x[a.count : whole.count] for x in arrays)),
        ]

    def _route(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        outputs, aux = self.split._route(backend, *inputs)
        ((a, of_a), (b, of_b)), own = self._sides(inputs), self.split.named(outputs)
        p, q = b.times(of_b, adjoint(own.right)), adjoint(a.times(of_a, own.left, flip=True))
        # The vectors of a small value hold eps of those of the large ones, which a factor has
        # just magnified. That shows in `q p`, and one step of Gram–Schmidt on each side removes it.
        return (*outputs, *_less(p, q, p, q, q @ p - identity(p.shape[-1], p))), aux

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        return backend.on_device(self._route, *inputs)

    def _bonds(self, point: Point) -> Bonds:
        """`L` and `Rᴴ` on every bond. On the one between `A` and `B` they are `Qᴴ` and `P`."""
        own = self.split.named(point.outputs[:-2])
        return Bonds.of(self.chain, point.inputs, own.left, adjoint(own.right), True)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        """`dP = dB Rᴴ + B dRᴴ` and `dQᴴ = dAᴴ L + Aᴴ dL`."""
        inner = point._replace(outputs=point.outputs[:-2])
        moved, findings = self.split.pushforward(backend, inner, tangents)
        bonds, d = self._bonds(point), self.split.named(moved)
        (a, of_a, da), (b, of_b, db) = self._sides(point.inputs, tangents)
        dp = b.moved_from(of_b, db, bonds.xs[::-1], False) + b.times(of_b, adjoint(d.right))
        dq = a.moved_from(of_a, da, bonds.ys, True) + a.times(of_a, d.left, flip=True)
        # As in the forward pass, what breaks `q p = 1` is rounding.
        (p, q), dq = point.outputs[-2:], adjoint(dq)
        return Derivative((*moved, *_less(dp, dq, p, q, dq @ p + q @ dp)), findings)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`R̄ᴴ = Bᴴ P̄` and `L̄ = A Q̄ᴴ` go to the split. `B̄` gains `P̄ R`, and `Ā` gains `L Q̄`."""
        inner, (p_bar, q_bar) = point._replace(outputs=point.outputs[:-2]), cotangents[-2:]
        if p_bar is None and q_bar is None:
            return self.split.pullback(backend, inner, cotangents[:-2])
        (p, q), bars, xp = point.outputs[-2:], self.split.named(cotangents[:-2]), backend.xp
        excess = total(  # The adjoint of `_less`.
            None if p_bar is None else xp.triu(adjoint(p) @ p_bar),
            None if q_bar is None else xp.tril(q_bar @ adjoint(q), -1),
        )
        p_bar, q_bar = total(p_bar, -adjoint(q) @ excess), total(q_bar, -excess @ adjoint(p))
        ((a, of_a), (b, of_b)), bonds = self._sides(point.inputs), self._bonds(point)
        left_bar, *rights = [*a.images(of_a, adjoint(q_bar))][::-1]
        *lefts, right_bar = b.images(of_b, p_bar, flip=True)
        each = *map(LowRank, bonds.ys, rights), *map(LowRank, lefts, bonds.xs[self.bond + 1 :])
        direct = self.chain.pulled_each(point.inputs, each)
        bars = bars._replace(
            left=total(bars.left, left_bar), right=total(bars.right, adjoint(right_bar))
        )
        gradients, findings = self.split.pullback(backend, inner, bars)
        # What is left of the cotangents for the split may be mostly rounding.
        torque = partial(self._torque, backend, point, cotangents)
        findings = (torque() if x.problem.kind == BOND_BASIS.kind else x for x in findings)
        return Derivative(tuple(starmap(total, zip_longest(gradients, direct))), findings)

    def _torque(self, backend: Backend, point: Point, cotangents: Arrays) -> Finding:
        """The loss's derivative along `p → p G`, `q → Gᴴ q`."""
        p, q = backend.constant(point.outputs[-2:])
        p_bar, q_bar = cotangents[-2:]
        tol, ones = tolerances(self.options, p.dtype), backend.xp.ones_like(point.aux.scale)
        judge = Judge(self.name, self.split.other_form, tol, (p_bar, q_bar), floors(tol, ones))
        torque = antihermitian_part(total(overlap(p, p_bar), overlap(adjoint(q), adjoint(q_bar))))
        return judge.torque(BOND_BASIS, torque, (safe_norm(p), p_bar), (safe_norm(q), q_bar))
