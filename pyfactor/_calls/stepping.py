"""A user's step and its state, as a map of flat lists of arrays."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from .._algorithms.fixed_point import Iteration, Leaves, is_inexact
from .._backends import Array, Backend
from .._core import trees
from .._core.options import Options, options, tolerances


@dataclass(frozen=True, eq=False)
class Stepping:
    """`tree` is the structure of the state. The user's functions see the library's own arrays."""

    backend: Backend
    function: Callable[[Any, Any], Any]
    watched: Callable[[Any], Any]
    tree: Any
    options: Options  # Those of the call, which must hold wherever a derivative repeats a step.
    iteration: Iteration
    site: Array

    def _leaves(self, x: Any) -> list[Array]:
        return [*map(self.backend.xp.asarray, trees.flatten(x)[0])]

    def state(self, leaves: Leaves) -> Any:
        return self.tree.unflatten(map(self.backend.returned, leaves))

    def watch(self, leaves: Leaves) -> Leaves:
        found = [*filter(is_inexact, self._leaves(self.watched(self.state(leaves))))]
        if not found:
            raise ValueError("fixed_point: there is no floating-point array to converge")
        return found

    def step(self, leaves: Leaves, params: Any, checked: bool = True) -> Leaves:
        """Unless it is `checked`, no derivative of it warns.

        The vectors of a Krylov solver are normalised, and so is their rounding. Checks on each of
        them would be false alarms. So only the solution is checked, as far as `x` has converged.
        """
        usual = tolerances(self.options, self.watch(leaves)[0].dtype).gauge
        tol = max(usual, self.iteration.inexactness) if checked and usual else 0
        # An eager step may write to its argument.
        given = [x.copy() for x in leaves] if self.backend.mutable else leaves
        with options(**{**asdict(self.options), "gauge_tol": tol}):
            new = self.function(self.state(given), params)
        result, tree = self._leaves(new), trees.flatten(new)[1]
        kinds = [[(tuple(x.shape), x.dtype.name) for x in xs] for xs in (leaves, result)]
        # The checks are part of the structure of an info, so that is known by its paths alone.
        if kinds[0] != kinds[1] or trees.paths(tree) != trees.paths(self.tree):
            start, end = (
                dict(zip(trees.paths(t), k, strict=True))
                for t, k in zip((self.tree, tree), kinds, strict=True)
            )
            raise TypeError(
                f"fixed_point: step must keep the structure, shapes and dtypes of start, {start}, "
                f"but gave {end}"
            )
        return result
