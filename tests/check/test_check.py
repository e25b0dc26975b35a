"""`pyfactor check` passes where all is well, and says what is wrong where it is not."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pyfactor as pf
from pyfactor.__main__ import main
from pyfactor._backends import GPU, NUMPY
from pyfactor._check import measure, report, targets
from pyfactor._check.cases import CASES
from pyfactor._core.errors import NoKernelError
from pyfactor._rules.qr.triangular import QrRule
from tests.julia.support import julia_is_available, require

ROOT = Path(__file__).resolve().parents[2]
QR = CASES[0]


def here(name):
    """A backend's entry, without a process of its own."""
    entry = {"description": "", "message": "", "checks": []}
    for record in measure.records(name):
        entry.update(record)
    return entry


@pytest.mark.slow
def test_the_command_on_a_machine_without_julia_whose_cupy_crashes(tmp_path):
    (tmp_path / "cupy.py").write_text("import os\nprint('last words', flush=True)\nos._exit(9)")
    for name in ("juliacall", "pytest", "mpmath"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    # PyTorch itself imports mpmath.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None")
    environment = {k: v for k, v in os.environ.items() if "JULIA" not in k}
    environment.update(PATH=str(tmp_path), PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "pyfactor", "check", "--json", "--require", "jax-gpu"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    found = json.loads(done.stdout)
    backends = found["backends"]
    assert done.returncode == 1
    assert found["failures"] == ["cupy failed", "jax-gpu is required, but absent"]
    assert found["versions"]["pyfactor"] == pf.__version__
    assert backends["cupy"]["message"].endswith("status 9")
    assert backends["cupy"]["output"].endswith("last words")
    assert {backends[name]["status"] for name in ("julia", "torch-cpu", "torch-gpu")} == {"absent"}
    for name in ("jax-cpu", "numpy"):
        assert [row["status"] for row in backends[name]["checks"]] == ["ok"] * len(CASES)
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("jax-gpu", marks=pytest.mark.gpu),
        pytest.param("cupy", marks=pytest.mark.gpu(cupy=True)),
        pytest.param("torch-gpu", marks=[pytest.mark.gpu, pytest.mark.torch]),
    ],
)
def test_on_a_gpu(name):
    entry = report.check_backend(name)
    assert entry["status"] == "ok", entry


@pytest.mark.torch
def test_pytorch_passes_and_its_wrong_rule_would_not(monkeypatch):
    entry = here("torch-cpu")
    assert [row["status"] for row in entry["checks"]] == ["ok"] * len(CASES), entry
    right = QrRule.pull
    monkeypatch.setattr(QrRule, "pull", lambda *args: (right(*args)[0] * 1.001, right(*args)[1]))
    assert "pullback error" in measure.measure(targets.FINDERS["torch-cpu"].find(), QR)["message"]


@pytest.mark.slow
def test_with_julia(pytestconfig):
    require(pytestconfig, julia_is_available(), "no Julia was found")
    entry = report.check_backend("julia")
    assert entry["status"] == "ok", entry
    assert [set(row["errors"]) for row in entry["checks"]] == [{"forward", "pullback"}] * 7


@pytest.mark.parametrize(
    ("argv", "status", "verdict"),
    [
        ([], 0, "All checks passed."),
        (["--require", "numpy"], 0, "All checks passed."),
        (["--require", "gpu", "--require", "numpy"], 1, "FAILED: gpu is required, but absent."),
    ],
)
def test_the_table_and_the_exit_status(monkeypatch, capsys, argv, status, verdict):
    absent = {"status": "absent", "description": "", "message": "not here", "checks": []}
    monkeypatch.setattr(report, "check_backend", lambda n: here(n) if n == "numpy" else absent)
    assert main(["check", *argv]) == status
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == verdict
    assert f"numpy {np.__version__}" in lines[0] and "cupy: absent (not here)" in lines
    rows = [line.split() for line in lines if line.startswith("  svd_compact")]
    assert rows[0][:4] == ["svd_compact", "40x40", "complex128", "gesdd"]
    assert all(0 <= float(error) < 1e-9 for error in rows[0][4:7])


@pytest.mark.parametrize("argv", [[], ["check", "--require", "tpu"]])
def test_bad_arguments(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)


def test_the_cases_reach_the_routes_of_a_gpu():
    assert {"cholesky", "newton_schulz", "gesvdj"} <= {case.routine(GPU) for case in CASES}


@pytest.mark.parametrize(
    ("method", "spoil", "kinds"),
    [
        ("factor", lambda out: (out[0], out[1] * 1.001), ["forward"]),
        ("pull", lambda gradient: gradient * 1.001, ["pullback"]),
        ("pull", lambda gradient: gradient * 0, ["pullback", "adjoint"]),
        ("pull", lambda gradient: gradient * np.nan, ["pullback", "adjoint"]),
        ("push", lambda moved: (moved[0] * 1.01, moved[1]), ["adjoint"]),
    ],
)
def test_a_wrong_rule_fails(monkeypatch, method, spoil, kinds):
    right = getattr(QrRule, method)

    def spoiled(*args):
        arrays, other = right(*args)
        return spoil(arrays), other

    monkeypatch.setattr(QrRule, method, spoiled)
    row = measure.measure(targets.Target(""), QR)
    assert row["status"] == "failed"
    assert all(f"the {kind} error is above" in row["message"] for kind in kinds)
    json.dumps(row, allow_nan=False)


def test_a_warning_fails():
    def put(x):
        warnings.warn("a false alarm", pf.GaugeWarning, stacklevel=1)
        return x

    row = measure.measure(replace(targets.Target(""), put=put), QR)
    assert row["status"] == "failed" and "a false alarm" in row["message"]


@pytest.mark.parametrize(("error", "status"), [(OSError, "failed"), (NoKernelError, "ok")])
def test_an_exception_costs_one_row(monkeypatch, error, status):
    def eig(self, a):
        raise error("no geev")

    monkeypatch.setattr(type(NUMPY), "eig", eig)
    entry = here("numpy")
    assert entry["status"] == status
    assert [row["function"] for row in entry["checks"] if row["status"] != "ok"] == ["eig_full"]
    summary = {"versions": {}, "backends": {"numpy": entry}, "ok": True}
    assert f"eig_full: {error.__name__}: no geev" in report.as_table(summary)


def test_a_backend_that_is_there_but_broken_fails(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcublas is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setenv("PYFACTOR_JULIA_EXE", str(tmp_path / "julia"))
    for name, message in (("cupy", "libcublas is missing"), ("julia", "is no executable")):
        entry = here(name)
        assert entry["status"] == "failed" and message in entry["message"]


@pytest.mark.parametrize(
    ("card", "plugin", "status", "message"),
    [
        (False, True, "absent", "no NVIDIA GPU"),
        (True, False, "absent", "no CUDA plugin"),
        (True, True, "failed", "the driver is too old"),
    ],
)
def test_why_jax_has_no_gpu(monkeypatch, card, plugin, status, message):
    def devices(_):
        raise RuntimeError("the driver is too old")

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr("jax.devices", devices)
    monkeypatch.setattr(targets, "_has_card", lambda: card)
    monkeypatch.setattr(targets, "_has_cuda_plugin", lambda: plugin)
    entry = here("jax-gpu")
    assert entry["status"] == status and message in entry["message"]


def test_a_backend_that_hangs_is_stopped(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("import time\ntime.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(report, "TIME_LIMIT", 0.2)
    entry = report.check_backend("cupy")
    assert (entry["status"], entry["message"]) == ("failed", "the check was stopped after 0.2 s")
