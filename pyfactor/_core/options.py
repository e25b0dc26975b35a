"""Options, per call or for a block, and the tolerances that they resolve to."""

import math
import numbers
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, TypedDict, Unpack

import numpy as np

from .libraries import PLUG_INS


class OptionValues(TypedDict, total=False):
    """The keyword options that every factorization takes."""

    alg: str
    fixgauge: bool
    gauge_tol: float | None
    degeneracy_tol: float | None
    rank_tol: float | None
    broadening: float
    backend: str | None
    residual_tol: float
    max_products: int | None


@dataclass(frozen=True)
class Options:
    """One hashable set of options. `None` stands for the default of the input's precision."""

    alg: str = "auto"
    fixgauge: bool = True
    gauge_tol: float | None = None
    degeneracy_tol: float | None = None
    rank_tol: float | None = None
    broadening: float = 0.0
    backend: str | None = None
    residual_tol: float = 0.0
    max_products: int | None = None


@dataclass(frozen=True)
class Tolerances:
    """The options' tolerances at one precision, which are relative, and the sizes of noise."""

    gauge: float
    degeneracy: float
    rank: float
    broadening: float
    eps: float
    # Changes of a loss that are taken for rounding. See _rules/common/noise.py.
    faint_noise: float
    noise: float
    loudest_noise: float
    # What the user allows the iterative solvers: a residual, and so many products each.
    residual: float = 0.0
    products: int | None = None

    @property
    def solve(self) -> float:
        """The relative residual of an iteration for a derivative."""
        return max(64 * self.eps, self.residual)

    @property
    def budget(self) -> int:
        """The products of an iteration that has no fallback."""
        return self.products or 10_000

    @property
    def strict(self) -> float:
        """In place of `gauge`, where even a tiny excess can change the whole gradient."""
        return min(self.noise, self.gauge)


_DOUBLE = Tolerances(1e-8, 1e-8, 1e-14, 0.0, 2.0**-52, 7e-15, noise=2e-13, loudest_noise=1e-7)
_SINGLE = Tolerances(1e-4, 1e-5, 2e-6, 0.0, 2.0**-23, 2e-6, noise=1e-5, loudest_noise=3e-2)

QR_ALGORITHMS = ("auto", "householder", "cholesky", "sharded")
SVD_ALGORITHMS = ("auto", "newton_schulz", "gesdd", "gesvd", "gesvdj", "gesvdp", "sharded")
EIGH_ALGORITHMS = ("auto", "syevd")
EIG_ALGORITHMS = ("auto", "geev")
PARTIAL_ALGORITHMS = ("partial", "partial_only")
TRUNCATED_ALGORITHMS = ("full", *PARTIAL_ALGORITHMS)
_ALL_ALGORITHMS = frozenset(
    QR_ALGORITHMS + SVD_ALGORITHMS + EIGH_ALGORITHMS + EIG_ALGORITHMS + TRUNCATED_ALGORITHMS
)
_NAMES = tuple(field.name for field in fields(Options))


class _Ambient(threading.local):
    """The options of the innermost block that is open in this thread."""

    value = Options()


_ambient = _Ambient()


@lru_cache(maxsize=512)
def tolerances(chosen: Options, dtype: np.dtype[Any]) -> Tolerances:
    """Fill in the defaults for `dtype`."""
    default = _DOUBLE if np.finfo(dtype).bits == 64 else _SINGLE
    given: dict[str, Any] = {
        "gauge": chosen.gauge_tol,
        "degeneracy": chosen.degeneracy_tol,
        "rank": chosen.rank_tol,
        "broadening": chosen.broadening,
        "residual": chosen.residual_tol,
        "products": chosen.max_products,
    }
    return replace(default, **{key: value for key, value in given.items() if value is not None})


def non_negative(name: str, value: Any) -> float:
    """`value` as a float, or an error that says what `name` accepts."""
    if getattr(value, "ndim", None) == 0:
        with suppress(TypeError):  # A traced number has no value yet.
            value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number that is known before tracing, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return float(value)


def _checked(caller: str, given: Mapping[str, Any], algorithms: Collection[str]) -> dict[str, Any]:
    checked = dict(given)
    for name, value in given.items():
        if name not in _NAMES:
            raise TypeError(
                f"{caller}: unknown option {name!r}. The options are {', '.join(_NAMES)}; a "
                "truncated form such as svd_split also takes trunc, guess and trim on the call"
            )
        if name == "alg":
            if not isinstance(value, str) or value not in algorithms:
                raise ValueError(f"{caller}: alg={value!r} is not one of {sorted(algorithms)}")
        elif name == "fixgauge":
            if not isinstance(value, bool | np.bool_):
                raise TypeError(f"{caller}: fixgauge must be True or False, got {value!r}")
        elif name == "backend":
            if value is not None and not (isinstance(value, str) and value == "julia"):
                raise ValueError(f"{caller}: backend must be None or 'julia', got {value!r}")
        elif name == "max_products":
            is_count = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if value is not None and not (is_count and 0 < value < 2**31):
                raise ValueError(
                    f"{caller}: max_products must be a positive integer, got {value!r}"
                )
        elif value is not None or name in ("broadening", "residual_tol"):
            checked[name] = non_negative(f"{caller}: {name}", value)
    return checked


def ambient() -> Options:
    """The options of the enclosing blocks."""
    return _ambient.value


def resolve(caller: str, given: Mapping[str, Any], algorithms: tuple[str, ...]) -> Options:
    """The options of one call: its own keywords over those of the enclosing blocks."""
    if all(type(value) in (str, bool, int, float) for value in given.values()):
        return _remembered(_ambient.value, caller, algorithms, **given)
    return _resolved(_ambient.value, caller, algorithms, **given)


def _resolved(outer: Options, caller: str, algorithms: tuple[str, ...], /, **given: Any) -> Options:
    if outer.alg not in algorithms:
        outer = replace(outer, alg="auto")
    return replace(outer, **_checked(caller, given, algorithms)) if given else outer


_remembered = lru_cache(maxsize=512, typed=True)(_resolved)


@contextmanager
def options(**values: Unpack[OptionValues]) -> Iterator[None]:
    """Set options for every call inside a `with` block, in this thread.

    Blocks nest, a keyword on a call wins over the block, and `jax.jit` compiles anew when the
    options differ. An `alg` applies to the functions that know it; the others keep `"auto"`.

    >>> with pf.options(gauge_tol=0, fixgauge=False):
    ...     u, s, vh = pf.svd_compact(jnp.eye(2))
    """
    outer = _ambient.value
    inner = replace(outer, **_checked("options", values, _ALL_ALGORITHMS))
    with ExitStack() as block:
        block.callback(setattr, _ambient, "value", outer)
        _ambient.value = inner
        for plug_in in PLUG_INS:
            block.enter_context(plug_in.with_options(inner))
        yield
