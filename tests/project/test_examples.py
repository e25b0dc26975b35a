"""The examples reach their published numbers, and fail when they do not."""

import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import jax
import numpy as np
import pytest

import pyfactor as pf

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "benchmarks")]

import ctmrg  # noqa: E402
import fidelity_susceptibility  # noqa: E402
import generic_ctmrg  # noqa: E402
import heisenberg_ipeps  # noqa: E402
import ising  # noqa: E402
import tfim_mps  # noqa: E402
import uniform_mps  # noqa: E402
import workloads  # noqa: E402


def test_the_demo_finds_the_published_energy():
    script = ROOT / "examples" / "heisenberg_ipeps.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    printed = re.search(r"energy per site +(-0\.\d{9}) ", done.stdout)
    assert float(printed[1]) == pytest.approx(-0.66023109348, abs=2e-9)


@pytest.mark.parametrize(
    ("argv", "found", "status", "published"),
    [
        ([], -0.66023107, 1, "-0.660231093"),
        ([], -0.66023112, 1, "-0.660231093"),
        ([], np.nan, 1, "-0.660231093"),
        (["--chi", "8"], -0.6602, 0, "-0.660231093"),
        (["-D", "3"], -0.66, 0, "-0.6681274"),
        (["-D", "5"], -0.66, 0, None),
    ],
)
def test_the_demo_judges_its_result(monkeypatch, capsys, argv, found, status, published):
    monkeypatch.setattr(heisenberg_ipeps, "optimize", lambda *_: found)
    assert heisenberg_ipeps.main(argv) == status
    printed = re.search(r"published +(\S+)", capsys.readouterr().out)
    assert (printed and printed[1]) == published


@pytest.mark.parametrize(
    ("example", "argv", "message"),
    [
        (heisenberg_ipeps, ["-D", "0"], "must be at least 1, got 0"),
        (heisenberg_ipeps, ["--chi", "many"], "invalid integer value: 'many'"),
        (heisenberg_ipeps, ["--seed", "-1"], "must be at least 0, got -1"),
        (ising, ["--plot", "no/such/ising.png"], "there is no folder"),
    ],
)
def test_bad_flags_are_refused(capsys, example, argv, message):
    with pytest.raises(SystemExit, match="2"):
        example.main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_ising_agrees_with_onsager(tmp_path, capsys):
    assert ising.main(["--plot", str(tmp_path / "ising.png")]) == 0, capsys.readouterr().out
    assert (tmp_path / "ising.png").read_bytes().startswith(b"\x89PNG")


def test_the_specific_heat_needs_the_derivative_of_the_isometry():
    def frozen(matrix, chi, previous):
        p, _ = ctmrg.leading_subspace(jax.lax.stop_gradient(matrix), chi, previous)
        return p, p.T @ matrix @ p

    found = ising.differentiate(lambda beta: ising.log_z_by_ctmrg(beta, frozen))(np.array([0.4]))
    assert ising.check("energy alone", found, 1e-10, np.inf)
    assert not ising.check("both", found, 1e-10, 1e-9)


@pytest.mark.parametrize(
    ("workload", "sizes", "names"),
    [
        (workloads.ipeps, (2, 8), ["pyfactor", "jax: eigh, broadened"]),
        (workloads.trg, (6,), ["pyfactor", "jax: svd, broadened"]),
    ],
    ids=["ipeps", "trg"],
)
@pytest.mark.slow
def test_the_benchmark_compares_like_with_like(workload, sizes, names):
    contenders, args = workload(*sizes)
    ours, theirs = (jax.jit(contenders[name])(*args) for name in names)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-12)
    assert np.linalg.norm(ours[1] - theirs[1]) < 1e-8 * np.linalg.norm(theirs[1])


def test_the_mps_finds_the_critical_ground_state(capsys):
    assert tfim_mps.main([]) == 0
    found = float(re.search(r"energy +(\S+)", capsys.readouterr().out)[1])
    assert found == pytest.approx(1 - 1 / np.sin(np.pi / (4 * tfim_mps.SITES + 2)), rel=1e-5)


def test_the_exact_energy_is_the_lowest_eigenvalue(monkeypatch):
    def term(site, *operators):
        return reduce(
            np.kron, [np.eye(2**site), *operators, np.eye(2 ** (5 - site - len(operators)))]
        )

    monkeypatch.setattr(tfim_mps, "SITES", 5)
    x, z = tfim_mps.X, tfim_mps.Z
    h = -sum(term(i, z, z) for i in range(4)) - 0.7 * sum(term(i, x) for i in range(5))
    assert tfim_mps.exact_energy(0.7) == pytest.approx(np.linalg.eigvalsh(h)[0], rel=1e-13)


@pytest.mark.parametrize("found", [-20.0, -20.0164, np.nan])
def test_the_mps_example_judges_its_result(monkeypatch, found):
    monkeypatch.setattr(tfim_mps, "optimize", lambda g: found)
    assert tfim_mps.main([]) == 1


@pytest.mark.parametrize(
    ("example", "argv"),
    [
        (fidelity_susceptibility, [["--spins", "8"]]),
        (uniform_mps, []),
        (generic_ctmrg, []),
    ],
    ids=["fidelity", "uniform_mps", "generic_ctmrg"],
)
@pytest.mark.slow
def test_the_examples_with_operators(example, argv, capsys):
    with jax.numpy_rank_promotion("allow"):
        assert example.main(*argv) == 0, capsys.readouterr().out


@pytest.mark.parametrize("error", [1e-5, np.nan])
def test_the_examples_with_operators_judge_their_results(monkeypatch, error):
    ring, exact = fidelity_susceptibility, ising.onsager(np.array(generic_ctmrg.BETA))
    monkeypatch.setattr(ring, "observables", lambda h, _: np.add(ring.exact(h, 12), error))
    monkeypatch.setattr(uniform_mps, "optimize", lambda: uniform_mps.exact_energy() + error)
    monkeypatch.setattr(generic_ctmrg, "ising_energy", lambda beta: exact.energy + error * beta)
    assert ring.main([]) == uniform_mps.main() == generic_ctmrg.main() == 1


@pytest.fixture
def quimb_gates():
    pytest.importorskip("quimb")
    import quimb_gates

    with jax.numpy_rank_promotion("allow"):
        yield quimb_gates
    pf.quimb.unregister()


def test_the_circuit_learns_its_target(quimb_gates, capsys):
    assert quimb_gates.main() == 0, capsys.readouterr().out


def test_the_circuit_example_judges_its_result(quimb_gates, monkeypatch):
    monkeypatch.setattr(quimb_gates, "by_quimb", lambda x: quimb_gates.by_state_vector(1.01 * x))
    assert quimb_gates.main() == 1


@pytest.fixture
def xx_chain_torch(torch):
    import xx_chain_torch

    return xx_chain_torch


@pytest.mark.torch
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_xx_chain_agrees_with_free_fermions(xx_chain_torch, torch, capsys, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    assert xx_chain_torch.main(["--device", device]) == 0, capsys.readouterr().out


@pytest.mark.torch
@pytest.mark.parametrize("factors", [(1.001, 1), (1, 0.999), (1, np.nan)])
def test_the_xx_chain_judges_its_result(xx_chain_torch, monkeypatch, factors):
    found = np.multiply(xx_chain_torch.exact(), factors)
    monkeypatch.setattr(xx_chain_torch, "observables", lambda *_: found)
    assert xx_chain_torch.main([]) == 1
