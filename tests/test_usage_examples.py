"""The MPS and quimb examples reach their known answers, and fail when they do not."""

import re
import sys
from functools import reduce
from pathlib import Path

import jax
import numpy as np
import pytest

import pyfactor as pf

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import tfim_mps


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
