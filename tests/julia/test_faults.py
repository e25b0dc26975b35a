"""The faults of faults.py, each in a process that must end in time and with the right status."""

import re
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.julia.support import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def survives(tmp_path):
    """Runs the faults, and checks which transport was used and that no Julia is left behind."""

    def check(names, *, chosen, used, status=0):
        command = [sys.executable, "-m", "tests.julia.faults", *names]
        settings = {"PYFACTOR_JULIA_TRANSPORT": chosen, "SCRATCH": str(tmp_path)}
        # Compiling is most of the time that juliacall takes here.
        said = run(command, status=status, PYTHON_JULIACALL_OPTIMIZE="0", **settings)
        assert re.findall(r"^passed (\w+)", said, re.M) == [n for n in names if n != "die"], said
        assert "WARNING" not in said
        transport, pid = re.search(r"(\w+) in process (\d+)", said).groups()
        assert transport == used
        deadline = time.monotonic() + 30
        while is_running(pid):
            assert time.monotonic() < deadline, "Julia outlived Python"
            time.sleep(0.05)
        return said

    return check


@pytest.mark.slow
def test_faults_and_then_a_clean_exit(survives, transport):
    names = ["start_while_jax_is_busy", "scan", "threads", "memory", "exception", "ctrl_c", "fork"]
    names += ["killed_worker", "no_socket"] if transport == "worker" else ["package_of_juliacall"]
    # Where it is installed, juliacall is the default.
    chosen = "worker" if transport == "worker" else None
    said = survives([*names, "rule_and_warning", "report"], chosen=chosen, used=transport)
    assert "only news" in said  # What is less than a warning stays with Julia's logger.


@pytest.mark.usefixtures("julia")
def test_a_busy_worker_ends_when_python_is_killed(survives):
    names = ["report", "leave_busy", "die"]
    survives(names, chosen="worker", used="worker", status=-signal.SIGKILL)


@pytest.mark.usefixtures("juliacall")
@pytest.mark.parametrize(
    ("first", "used"), [("imported_first", "worker"), ("imported_first_with_signals", "juliacall")]
)
def test_juliacall_imported_first_and_then_an_exit_while_julia_is_busy(survives, first, used):
    survives([first, "report", "leave_program"], chosen=None, used=used)


@pytest.mark.usefixtures("juliacall")
def test_the_worker_stands_in_for_a_juliacall_that_cannot_start():
    command = [sys.executable, "-c", "import pyfactor as pf; print('using', pf.julia.start())"]
    said = run(command, PYFACTOR_JULIA_TRANSPORT=None, PYTHON_JULIACALL_PROJECT="absent")
    assert "in place of juliacall: it failed to start" in said and "using worker" in said


@pytest.mark.usefixtures("juliacall")
def test_the_worker_stands_in_for_a_julia_that_would_end_python(survives):
    survives(["clashing_library", "report"], chosen=None, used="worker")
