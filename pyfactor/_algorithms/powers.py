"""The principal logarithm and whole powers of a `Jet`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import Array, Backend
from .._core.matrix import identity, per_matrix, real_dtype, safe_norm
from .jets import Jet, inverted, jet_of, product, rooted, summed, times
from .lu import inverse
from .principal import Form, inside
from .square_root import Root, centring, paired, square_root, sylvester

# With the eigenvalues this near to 1, each term of the series is a sixteenth of the one before. The
# terms beyond what that calls for serve Jordan blocks, whose powers decay later.
_RADIUS = 0.4
_TERMS = {32: 16, 64: 24}
_MOST_ROOTS = 200


def _plus(x: Jet, number: float | Array) -> Jet:
    return [x[0] + number * identity(x[0].shape[-1], x[0]), *x[1:]]


def _is_far(x: Array) -> Array:
    """From 1. A power shows the eigenvalues where the norm would show only the largest entry."""
    power = _plus([x], -1)[0]
    for _ in range(3):
        power = power @ power
    return ~(safe_norm(power) <= _RADIUS**8)


def _near_one(backend: Backend, x: Jet) -> Jet:
    """`log x = 2 artanh c = 2 (c + c³/3 + c⁵/5 + …)`, with `c = (x − 1)/(x + 1)`."""
    above = _plus(x, 1)
    c = product(_plus(x, -1), inverted(above, inverse(backend, above[0])))
    square, terms = product(c, c), _TERMS[np.finfo(x[0].dtype).bits]
    weights = backend.steering((1 / np.arange(2 * terms - 1, 0, -2)).astype(real_dtype(x[0])))

    def horner(index: Any, series: Jet) -> Jet:
        return summed(times(c, weights[index]), product(square, series))

    return times(backend.repeat(terms, horner, times(c, 0)), 2)


def logarithm(backend: Backend, directions: Sequence[Array], form: Form, most: Array) -> Root:
    """`log t = 2ˢ log t^(2⁻ˢ)`, differentiated along the `directions`, as an `Attempt`."""
    xp, jet = backend.xp, jet_of(form.t, [inside(form.basis, e) for e in directions])
    # A common size of all eigenvalues would only cost roots, and digits with them.
    unit = identity(form.t.shape[-1], form.t)
    scale = centring(paired(form.t, unit), paired(form.inverse, unit)) ** 2
    jet = [xp.zeros_like(form.t) if part is None else part * scale for part in jet]

    def halve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, far, factor, doubtful, failed, turn, x = state
        root = square_root(backend, x[0], inverse(backend, x[0]), turn, most)
        new = rooted(x, root.x, lambda e: sylvester(backend, root.x, turn, e))
        x = [xp.where(per_matrix(far), *pair) for pair in zip(new, x, strict=True)]
        doubtful, failed = doubtful | (far & root.doubtful), failed | (far & root.failed)
        factor, far = xp.where(far, 2 * factor, factor), far & ~failed & _is_far(x[0])
        return count + 1, far, factor, doubtful, failed, xp.ones_like(turn), x

    far = _is_far(jet[0])
    never, one = far & False, xp.ones(far.shape, real_dtype(form.t))
    _, far, factor, doubtful, failed, _, x = backend.while_loop(
        lambda state: backend.any(state[1]) & (state[0] < _MOST_ROOTS),
        halve,
        (0, far, one, never, never, form.turn, jet),
    )
    log = _plus(times(_near_one(backend, x), per_matrix(factor)), -xp.log(scale))
    return Root(log[-1], doubtful, failed | far)


def whole_power(x: Jet, exponent: int) -> Jet:
    """By repeated squaring, for an `exponent` of 1 or more."""
    result = x
    for digit in f"{exponent:b}"[1:]:
        result = product(result, result)
        result = product(result, x) if digit == "1" else result
    return result
