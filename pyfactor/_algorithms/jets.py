"""Arithmetic on a matrix and its derivatives at once.

A *jet* is `A + ε₁E₁ + … + εₖEₖ + ε₁ε₂E₁₂ + …`, with each `εᵢ² = 0`. Run an algorithm on one, and
the coefficient of `ε₁⋯εₖ` in its result is the derivative along all the `Eᵢ`. It is held as a list
of `2ᵏ` matrices: the bits of an index say which `ε` its matrix multiplies. `None` stands for zero.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from .._backends import Array
from .._core.matrix import total

Jet: TypeAlias = list[Array]


def jet_of(a: Array, directions: Sequence[Array]) -> Jet:
    jet = [a, *[None] * (2 ** len(directions) - 1)]
    for bit, direction in enumerate(directions):
        jet[1 << bit] = direction
    return jet


def _coefficient(x: Jet, y: Jet, whole: int) -> Array:
    """One matrix of the product."""
    pairs = [(x[part], y[whole ^ part]) for part in range(whole + 1) if part & whole == part]
    return total(*(left @ right for left, right in pairs if left is not None and right is not None))


def product(x: Jet, y: Jet) -> Jet:
    return [_coefficient(x, y, whole) for whole in range(len(x))]


def times(x: Jet, factor: Array) -> Jet:
    return [None if part is None else part * factor for part in x]


def summed(*jets: Jet) -> Jet:
    return [total(*parts) for parts in zip(*jets, strict=True)]


def inverted(x: Jet, inverse: Array) -> Jet:
    """From the `inverse` of its first matrix. In `x y = 1`, each index gives one more of `y`."""
    y = [inverse, *[None] * (len(x) - 1)]
    for whole in range(1, len(x)):
        y[whole] = -(inverse @ _coefficient(x, y, whole))
    return y


def rooted(a: Jet, root: Array, solve: Callable[[Array], Array]) -> Jet:
    """Likewise for `x x = a`. `solve(E)` is the `Z` with `root Z + Z root = E`."""
    x = [root, *[None] * (len(a) - 1)]
    for whole in range(1, len(a)):
        known = _coefficient(x, x, whole)
        x[whole] = solve(total(a[whole], None if known is None else -known))
    return x
