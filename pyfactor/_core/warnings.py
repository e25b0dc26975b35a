"""From what a check finds to the warning that a user sees: once, and at the user's own line."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .libraries import PLUG_INS, Array

# A call site is the nearest line that lies in none of these packages.
_GO_BETWEENS = {
    *("pyfactor", "jax", "jaxlib", "torch"),
    *("quimb", "autoray", "cotengra", "contextlib", "functools"),
}


class Problem(NamedTuple):
    """One kind of warning. `text` says what is wrong and what to do, and may hold `{size}`."""

    kind: str
    category: type[Warning]
    text: str
    order: int = 1  # The lowest order of derivative that it spoils.


class Finding(NamedTuple):
    """What one check saw of a `problem`. Its arrays have one entry for each matrix of the batch.

    Mostly nothing is `raised`, and that is the end of it. Otherwise the host calls
    `weigh(*numbers)` on NumPy arrays, for the evidence and the size that the message gives. So a
    compiled program holds only the measurements, and a GPU launches nothing for the verdict.
    """

    function: str
    problem: Problem
    raised: Array
    numbers: tuple[Array, ...]
    weigh: Callable[..., tuple[Array, Array]]

    @staticmethod
    def certain(function: str, problem: Problem, raised: Array, size: Array) -> "Finding":
        """One that is due wherever it is `raised`."""
        return Finding(function, problem, raised, (raised, size), lambda *given: given)


@dataclass
class Diagnostic:
    """One kind of warning at one call site, as `diagnostics` collects it.

    Attributes:
        kind: A short name for the cause, such as `"cut"`. docs/gradients.md lists them all.
        category: The class of the warning.
        function: The name of the pyfactor function that was called.
        filename: The file in which it was called.
        lineno: The line there.
        count: How often it would have warned. A batch counts once, and each step of a `scan` too.
        worst: The largest of the relative sizes.
        message: The text of the warning that had this size.
    """

    kind: str
    category: type[Warning]
    function: str
    filename: str
    lineno: int
    count: int
    worst: float
    message: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.count} × {self.message}"


class _Line(NamedTuple):
    filename: str
    lineno: int
    module: str


_lock = threading.RLock()  # Compiled code reports from XLA's threads.
_lines: list[_Line] = []
_sites: dict[_Line, int] = {}
_registries: dict[tuple[int, str, str], dict[Any, Any]] = {}
_collectors: dict[int, list[Diagnostic]] = {}


def call_site() -> int:
    """A number that stands for the line of the user's code that is running now.

    Being a number, it can travel through a compiled program as data. So all the lines that make
    the same call share one compilation, and each still gets its own warnings.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    return site_at(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))


def site_at(filename: str, lineno: int, module: str) -> int:
    """The number that stands for this line."""
    line = _Line(filename, lineno, module)
    with _lock:
        if line not in _sites:
            _sites[line] = len(_lines)
            _lines.append(line)
        return _sites[line]


def _collect(found: list[Diagnostic], new: Diagnostic) -> None:
    def identity(entry: Diagnostic) -> tuple[Any, ...]:
        return entry.kind, entry.function, entry.filename, entry.lineno

    entry = next((old for old in found if identity(old) == identity(new)), None)
    if entry is None:
        found.append(new)
        return
    entry.count += 1
    if not new.worst <= entry.worst:
        entry.worst, entry.message = new.worst, new.message


def emit(site: int, function: str, problem: Problem, size: float) -> None:
    """Warn at the `call_site` of that number, or tell the open `diagnostics` blocks instead."""
    (filename, lineno, module), (kind, category, text, _) = _lines[site], problem
    message = f"{function}: {text.replace('{size}', f'{size:.1e}')}"
    with _lock:
        for found in _collectors.values():
            new = Diagnostic(kind, category, function, filename, lineno, 1, size, message)
            _collect(found, new)
        if _collectors:
            return
        # Python remembers by its text what it has shown, and our texts hold a size that varies.
        # So each kind has a record of its own, in which the new text replaces the one before.
        registry = _registries.setdefault((site, function, kind), {})
        for shown in [key for key in registry if isinstance(key, tuple)]:
            registry[(message, *shown[1:])] = registry.pop(shown)
        warnings.warn_explicit(message, category, filename, lineno, module, registry)


def report(findings: Iterable[Finding], on_host: Iterable[Any], site: int) -> None:
    """Raise the warnings that are due. `on_host` has each finding's `numbers` in NumPy.

    One is due if its evidence adds up to 1 or more. Most checks give `True` or `False`. Fractions
    let many matrices, each of which might be showing mere rounding, warn together.
    """
    totals: dict[tuple[str, Problem], tuple[float, float]] = {}
    for (function, problem, _, _, weigh), measured in zip(findings, on_host, strict=True):
        with np.errstate(all="ignore"):
            evidence, sizes = weigh(*measured)
        before, worst = totals.get((function, problem), (0.0, 0.0))
        worst = np.max(np.where(evidence > 0, sizes, 0), initial=worst)
        totals[function, problem] = before + np.sum(evidence), float(worst)
    for (function, problem), (evidence, worst) in totals.items():
        if evidence >= 1:
            emit(site, function, problem, worst)


def _finish() -> None:
    for plug_in in PLUG_INS:
        plug_in.finish()


@contextmanager
def diagnostics() -> Iterator[list[Diagnostic]]:
    """Collect what would have warned inside a `with` block, in place of showing it.

    The list gets one `Diagnostic` for each kind of warning and call site, with a count and the
    worst size. It is complete when the block ends, which waits for compiled code that is still
    running. Nothing is compiled anew. Blocks nest, and each hears all threads of the process.

    >>> def loss(a):
    ...     return pf.svd_trunc(a, 1).s.sum()  # Both values are 1, so which is kept?
    >>> with pf.diagnostics() as found:
    ...     for _ in range(3):
    ...         gradient = jax.grad(loss)(jnp.eye(2))
    >>> [(entry.kind, entry.count) for entry in found]
    [('cut', 3)]
    """
    found: list[Diagnostic] = []
    _finish()
    with _lock:
        _collectors[id(found)] = found
    try:
        yield found
    finally:
        try:
            _finish()
        finally:
            with _lock:
                del _collectors[id(found)]
