"""Fixed points of an iteration, and the gauge that one needs."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .._algorithms.fixed_point import Iteration, is_inexact
from .._algorithms.matching import matched
from .._backends import NUMPY, Array, Backend, backend_of
from .._calls.results import FixedPoint, GaugeMatch, MatchInfo
from .._calls.stepping import Stepping
from .._calls.validation import alongside, as_array
from .._core import trees
from .._core.errors import GaugeWarning
from .._core.libraries import owner_of, uncompiled
from .._core.options import ambient, non_negative
from .._core.warnings import Finding, Problem, call_site
from .._rules.common.running import runner_of

_OTHER_STATE = Problem(
    "other_state",
    GaugeWarning,
    "no unitary relates the tensors: a relative {size} is left. They are not the same state, not "
    "normalised alike, or a sum of several states. Let the spectra converge further, or raise tol.",
)


def _library_of(*given: Any) -> Backend:
    return next((x for x in map(backend_of, trees.flatten(given)[0]) if x is not NUMPY), NUMPY)


@uncompiled
def fixed_point(
    step: Callable[[Any, Any], Any],
    start: Any,
    params: Any,
    *,
    tol: float | None = None,
    max_steps: int = 1000,
    watch: Callable[[Any], Any] = lambda x: x,
) -> FixedPoint:
    """`x, info` with `x = step(x, params)`, for pytrees, by iterating from `start`.

    It stops when no entry of `watch(x)` changes by more than `tol` times the largest. With no
    `tol` it goes on to the rounding, and accepts √eps. Derivatives in `params`, and under JAX in
    what `step` closes over, are implicit: their memory does not grow with the steps, and `start`
    gets none. Gauge: `x` must converge entry by entry, so give subspace forms `align`. If it does
    not, or if the system for a derivative does not within `max_steps`, that is a
    `ConvergenceWarning`.

    >>> def root(a):
    ...     return pf.fixed_point(lambda x, a: (x + a / x) / 2, jnp.ones(()), a).x
    >>> float(root(4.0)), round(float(jax.grad(root)(4.0)), 6)
    (2.0, 0.25)
    """
    name = "fixed_point"
    if not callable(step) or not callable(watch):
        raise TypeError(f"{name}: step and watch must be functions, got {step!r} and {watch!r}")
    if (
        isinstance(max_steps, bool)
        or not isinstance(max_steps, numbers.Integral)
        or not 0 < max_steps < 2**31
    ):
        raise ValueError(f"{name}: max_steps must be a positive integer, got {max_steps!r}")
    tol = None if tol is None else non_negative(f"{name}: tol", tol)
    leaves, tree = trees.flatten(start)
    if not all(owner_of(x) or isinstance(x, numbers.Number) for x in leaves):
        raise TypeError(f"{name}: start must be a pytree of arrays, got {start!r}")
    backend = _library_of(start, params)
    if backend is NUMPY:  # The step may yet close over the arrays of another library.
        backend = _library_of(step(tree.unflatten(map(np.array, leaves)), params))
    if any("float16" in str(getattr(x, "dtype", "")) for x in leaves):
        raise TypeError(f"{name}: start holds half precision; convert it to float32")
    leaves = [backend.constant(backend.xp.asarray(x)) for x in leaves]
    eps = max((float(np.finfo(x.dtype).eps) for x in leaves if is_inexact(x)), default=0.0)
    if not eps:
        raise ValueError(f"{name}: start holds no floating-point array, got {start!r}")
    iteration = Iteration(tol, int(max_steps), eps, warns=ambient().gauge_tol != 0)
    stepping = Stepping(backend, step, watch, tree, ambient(), iteration, np.int32(call_site()))
    x, info = runner_of(leaves[0]).fixed_point(stepping, leaves, params)
    return FixedPoint(stepping.state(x), backend.returned(info))


@uncompiled
def match_gauge(new: Any, old: Any, *, tol: float | None = None) -> GaugeMatch:
    """`g, info`: the unitary with `gᴴ new[:, s, :] g = info.phase · old[:, s, :]`.

    Both tensors are `[χ, d, χ]`, and describe the same uniform MPS, such as a CTMRG edge before and
    after a step. A list of tensors is a unit cell: then `g` is a list with one unitary for the bond
    left of each, and `phase` has an entry for each. `info.residual` is the relative norm of what is
    left. Above `tol`, which is 1e-4, or 1e-2 in single precision, that is a `GaugeWarning`. Gauge:
    the phase of `g` is arbitrary. Nothing here has a derivative.

    >>> old = np.random.default_rng(0).normal(size=(3, 2, 3))
    >>> g, info = pf.match_gauge(old[::-1, :, ::-1], old)
    >>> abs(g).round(9).tolist(), float(info.phase)
    ([[0.0, 0.0, 1.0], [0.0, 1.0, 0.0], [1.0, 0.0, 0.0]], 1.0)
    """
    name, is_cell = "match_gauge", isinstance(new, list | tuple)
    cells = (new, old) if is_cell and isinstance(old, list | tuple) else ([new], [old])
    tensors = [[as_array(name, x) for x in cell] for cell in cells]
    shapes, others = ([tuple(x.shape) for x in cell] for cell in tensors)
    fits = (
        shapes and all(len(shape) == 3 and 0 not in shape for shape in shapes) and shapes == others
    )
    if not fits or [shape[2] for shape in shapes] != [
        shape[0] for shape in shapes[1:] + shapes[:1]
    ]:
        raise ValueError(
            f"{name}: expected two tensors [χ, d, χ] of one shape, or two lists of tensors whose "
            f"bonds close a ring, got the shapes {shapes} and {others}"
        )
    arrays = alongside(name, *tensors[0], *tensors[1])
    backend, dtype = backend_of(arrays[0]), np.result_type(*(x.dtype for x in arrays))
    limit = (
        (1e-4 if np.finfo(dtype).bits == 64 else 1e-2)
        if tol is None
        else non_negative(f"{name}: tol", tol)
    )
    with backend.arithmetic(arrays[0]):
        turns, phases, residual = backend.on_device(matched, *(x.astype(dtype) for x in arrays))
        site = np.int32(call_site())

        def warn(own: Any, residual: Array) -> Array:
            own.warn([Finding.certain(name, _OTHER_STATE, ~(residual <= limit), residual)], site)
            return residual

        if ambient().gauge_tol != 0:
            backend.on_device(warn, residual) if backend.can_raise else warn(backend, residual)
    is_cell = cells[0] is new
    info = MatchInfo(phases if is_cell else phases[..., 0], residual)
    return backend.returned(GaugeMatch(turns if is_cell else turns[0], info))
