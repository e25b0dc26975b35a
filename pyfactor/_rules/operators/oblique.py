"""The projectors `P = B V S^-½` and `Q = S^-½ Uᴴ A` of a truncated product `A B ≈ U S Vᴴ`.

`svd_split` with the powers (−½, −½) gives `L = U S^-½` and `R = S^-½ Vᴴ`. So `P = B Rᴴ` and
`Q = Lᴴ A`, and their derivatives follow from those of the split by the product rule.
"""

from dataclasses import dataclass, replace
from typing import Any

from ..._algorithms.maps import LowRank
from ..._backends import Array, Backend
from ..._core.matrix import adjoint, identity, total
from ..._core.warnings import Finding
from ..common.base import Arrays, Derivative, Point, Rule
from .truncated import OperatorRule


@dataclass(frozen=True)
class ObliqueRule(Rule):
    """It takes and outputs what the `split` does, and then outputs `p` and `q`."""

    split: OperatorRule
    bond: int  # How many factors make up `A`.

    @property
    def outputs(self) -> tuple[str, ...]:
        return *self.split.outputs, "p", "q"

    def needed_inputs(self, inputs: Arrays) -> Arrays:
        return self.split.needed_inputs(inputs)

    def discrete(self, aux: Any) -> dict[str, Array]:
        return self.split.discrete(aux)

    def forward_findings(self, aux: Any) -> list[Finding]:
        return self.split.forward_findings(aux)

    def _sides(self, *arrays: Arrays) -> list[tuple[Any, ...]]:
        """The chains `A` and `B`, each with its own part of the `arrays`."""
        whole = self.split.chain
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
        excess, xp = q @ p - identity(p.shape[-1], p), backend.xp
        return (*outputs, p - p @ xp.triu(excess), q - xp.tril(excess, -1) @ q), aux

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, Any]:
        return backend.on_device(self._route, *inputs)

    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        """`dP = dB Rᴴ + B dRᴴ` and `dQᴴ = dAᴴ L + Aᴴ dL`."""
        inner = point._replace(outputs=point.outputs[:-2])
        moved, findings = self.split.pushforward(backend, inner, tangents)
        own, d = self.split.named(inner.outputs), self.split.named(moved)
        (a, of_a, da), (b, of_b, db) = self._sides(point.inputs, tangents)
        dp = b.moved(of_b, db, adjoint(own.right)) + b.times(of_b, adjoint(d.right))
        dq = a.moved(of_a, da, own.left, flip=True) + a.times(of_a, d.left, flip=True)
        return Derivative((*moved, dp, adjoint(dq)), findings)

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        """`R̄ᴴ = Bᴴ P̄` and `L̄ = A Q̄ᴴ` go to the split. `B̄` gains `P̄ R`, and `Ā` gains `L Q̄`."""
        inner, (p_bar, q_bar) = point._replace(outputs=point.outputs[:-2]), cotangents[-2:]
        own, bars = self.split.named(inner.outputs), self.split.named(cotangents[:-2])
        (a, of_a), (b, of_b) = self._sides(point.inputs)
        direct: list[Array] = [None] * len(point.inputs)
        if q_bar is not None:
            bars = bars._replace(left=total(bars.left, a.times(of_a, adjoint(q_bar))))
            direct[: a.count] = a.pulled(of_a, LowRank(own.left, adjoint(q_bar)))
        if p_bar is not None:
            bars = bars._replace(right=total(bars.right, adjoint(b.times(of_b, p_bar, flip=True))))
            direct[a.count : a.count + b.count] = b.pulled(of_b, LowRank(p_bar, adjoint(own.right)))
        gradients, findings = self.split.pullback(backend, inner, bars)
        return Derivative(tuple(map(total, gradients, direct)), findings)
