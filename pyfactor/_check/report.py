"""Runs each backend's checks in a process of its own, and gathers and prints the results."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._backends.device import FAST_FLOAT64
from .targets import FINDERS

# Each requirement is met by any of its backends.
REQUIREMENTS = {"gpu": ("jax-gpu", "cupy", "torch-gpu"), **{name: (name,) for name in FINDERS}}
TIME_LIMIT = 600.0
_KINDS = ("forward", "pullback", "adjoint")
_LOG_TAIL = 2000


def _run(name: str, results: Path, log: Path) -> str:
    """Returns how the process ended."""
    # The child imports the very packages that this process would.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, **FINDERS[name].environment, "PYTHONPATH": path}
    command = [sys.executable, "-P", "-m", f"{__package__}.measure", name, str(results)]
    with log.open("wb") as output:
        try:
            done = subprocess.run(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=TIME_LIMIT,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return f"the check was stopped after {TIME_LIMIT:g} s"
    return f"the check's process ended with status {done.returncode}"


def check_backend(name: str) -> dict[str, Any]:
    """`status` is "ok", "failed" or "absent"."""
    entry: dict[str, Any] = {"status": None, "description": "", "message": "", "checks": []}
    with tempfile.TemporaryDirectory(prefix="pyfactor-") as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        ending = _run(name, results, log)
        for line in results.read_text(encoding="utf-8").splitlines():
            with suppress(json.JSONDecodeError):  # A crash may cut the last line short.
                entry.update(json.loads(line))
        if entry["status"] is None:
            entry.update(status="failed", message=ending)
        if entry["status"] == "failed":
            entry["output"] = log.read_text(encoding="utf-8", errors="replace")[-_LOG_TAIL:].strip()
    return entry


def _versions() -> dict[str, str]:
    names = "pyfactor", "jax", "jaxlib", "numpy", "scipy"
    versions = {name: sys.modules[name].__version__ for name in names if sys.modules.get(name)}
    stated = {FAST_FLOAT64: os.environ[FAST_FLOAT64]} if os.environ.get(FAST_FLOAT64) else {}
    system = {"python": platform.python_version(), "platform": platform.platform()}
    return {**versions, **system, **stated}


def check(required: Sequence[str]) -> dict[str, Any]:
    with ThreadPoolExecutor(len(FINDERS)) as pool:
        backends = dict(zip(FINDERS, pool.map(check_backend, FINDERS), strict=True))
    failures = [f"{name} failed" for name, entry in backends.items() if entry["status"] == "failed"]
    failures += [
        f"{need} is required, but absent"
        for need in dict.fromkeys(required)
        if all(backends[name]["status"] == "absent" for name in REQUIREMENTS[need])
    ]
    return {"ok": not failures, "failures": failures, "versions": _versions(), "backends": backends}


def _cells(row: dict[str, Any]) -> list[str]:
    errors = (row["errors"].get(kind, "-") for kind in _KINDS)
    return [
        row["function"],
        f"{'x'.join(map(str, row['shape']))} {row['dtype']}",
        row["routine"],
        *(error if isinstance(error, str) else f"{error:.0e}" for error in errors),
        row["status"].replace("failed", "FAILED"),
    ]


def _details(entry: dict[str, Any]) -> Iterator[str]:
    if entry["checks"]:
        table = [["function", "input", "routine", *_KINDS, ""], *map(_cells, entry["checks"])]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
    for row in entry["checks"]:
        if row["message"]:
            yield from f"{row['function']}: {row['message']}".splitlines()
    yield from entry.get("output", "").splitlines()


def as_table(report: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    for name, entry in report["backends"].items():
        about = "; ".join(filter(None, (entry["description"], entry["message"])))
        lines += ["", f"{name}: {entry['status'].replace('failed', 'FAILED')} ({about})"]
        lines += [f"  {line}" for line in _details(entry)]
    verdict = "All checks passed." if report["ok"] else f"FAILED: {'; '.join(report['failures'])}."
    return "\n".join([*lines, "", verdict])
