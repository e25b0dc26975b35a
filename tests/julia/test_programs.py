"""The example for each direction, the benchmark, and the wheel."""

import os
import re
import sys
import zipfile

import pytest

from benchmarks import julia as benchmark
from examples import julia_from_jax
from tests.julia.support import ROOT, run


@pytest.mark.usefixtures("julia")
def test_julia_from_jax(capsys):
    assert julia_from_jax.main() == 0
    # At h = 1, duality makes dE/dh half the energy, −1/sin(π/12).
    assert re.search(r"1\.00000000 +-3\.86370331 ", capsys.readouterr().out)


@pytest.mark.usefixtures("juliacall")
def test_pyfactor_from_julia():
    julia, project = (os.environ[f"PYTHON_JULIACALL_{name}"] for name in ("EXE", "PROJECT"))
    said = run(
        [julia, "-O0", f"--project={project}", "examples/pyfactor_from_julia.jl"],
        JULIA_CONDAPKG_BACKEND="Null",
        JULIA_PYTHONCALL_EXE=sys.executable,
    )
    assert said.count("relative error") == 3
    assert "Warning" not in said


@pytest.mark.usefixtures("julia")
def test_the_benchmark_runs(capsys):
    benchmark.main(["--size", "8", "--rounds", "1"])
    assert capsys.readouterr().out.count("overhead") == 2


def test_the_wheel_holds_the_julia_package(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    where = "import pyfactor.julia._transport as t; print(t.package_folder())"
    folder = tmp_path.resolve() / "pyfactor" / "julia" / "PyFactor"
    assert str(folder) in run([sys.executable, "-P", "-c", where], PYTHONPATH=str(tmp_path))
    for source in [ROOT / "julia" / "Project.toml", *(ROOT / "julia" / "src").rglob("*.jl")]:
        assert (folder / source.relative_to(ROOT / "julia")).read_bytes() == source.read_bytes()
