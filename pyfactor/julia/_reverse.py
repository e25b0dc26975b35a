"""A rule that runs in Julia, and so has a pullback alone."""

from dataclasses import dataclass
from typing import Any

from .._backends import Backend
from .._rules.common.base import Arrays, Derivative, Point, Rule


def is_inexact(x: Any) -> bool:
    return x.dtype.kind in "fc"


@dataclass(frozen=True)
class JuliaRule(Rule):
    def pushforward(self, backend: Backend, point: Point, tangents: Arrays) -> Derivative:
        raise NotImplementedError(
            f"{self.name}: Julia gives no forward-mode derivative, and only first derivatives. "
            "Use one jax.grad, jax.vjp, backward() or pf.pullback, or the native backend"
        )
