"""What of Julia this machine has, and how to run a program that uses it.

Importing this makes the worker the default transport of the test process and its children.
Otherwise a juliacall that is installed but has no Julia project would go to fetch one.
"""

import importlib.util
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from pyfactor.julia._session import executable

ROOT = Path(__file__).resolve().parents[2]
FUNCTIONS = Path(__file__).with_name("functions.jl")
RULES = Path(__file__).with_name("rules")  # A project with an imitation of ChainRules.

os.environ.setdefault("PYFACTOR_JULIA_TRANSPORT", "worker")
os.environ.setdefault("JULIA_PKG_OFFLINE", "true")
# Without the default environment, whose ChainRulesCore would clash with the imitation.
os.environ.setdefault("JULIA_LOAD_PATH", "@:@stdlib")


def julia_is_available():
    return executable() is not None


def juliacall_is_available():
    """With these two variables set, juliacall installs nothing."""
    named = all(os.environ.get(f"PYTHON_JULIACALL_{name}") for name in ("EXE", "PROJECT"))
    return named and importlib.util.find_spec("juliacall") is not None


def require(config, available, reason):
    if not available and config.getoption("--require-julia"):
        pytest.fail(f"--require-julia was given, but {reason}")
    if not available:
        pytest.skip(reason)


def run(command, *, status=0, seconds=600, **environment):
    """The output of `command`, which must end in time, with `status`. `None` unsets a variable.

    The limit leaves time to precompile. A file, unlike a pipe, does not wait for an orphan.
    """
    given = {**os.environ, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", **environment}
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            env={name: value for name, value in given.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(seconds)
            ended = child.poll()
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        output.seek(0)
        text = output.read()
    assert ended is not None, f"still running after {seconds} s:\n{text}"
    assert ended == status, f"exit status {ended}:\n{text}"
    return text
