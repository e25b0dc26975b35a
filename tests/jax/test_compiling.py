"""How large the programs are, and how often they are compiled."""

import gc
import json
import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import jax
import numpy as np
import pytest

import pyfactor as pf
from pyfactor._jax import programs, routes, runner
from tests.support.helpers import assert_close, with_singular_values
from tests.support.lowering import lowered, squares
from tests.support.places import JAX_CPU


@pytest.mark.parametrize(
    ("f", "shape", "most"),
    [
        (lambda a: pf.svd_split(a, 8), (28, 24), 1180),
        (lambda a: pf.svd_trunc(a, 8), (28, 24), 1410),
        (lambda a: pf.eigh_subspace(a, 8), (28, 28), 790),
        (pf.svd_compact, (28, 24), 1060),
        (pf.qr_compact, (28, 24), 580),
        (pf.eigh_full, (28, 28), 750),
        (lambda a: pf.svd_split(a, 16), (700, 640), 5250),
    ],
    ids=["split", "svd_trunc", "subspace", "svd", "qr", "eigh", "partial split"],
)
def test_a_gradient_stays_small(f, shape, most):
    """Compile time follows the number of operations. Each limit leaves about a tenth of room."""
    assert lowered(jax.grad(lambda a: squares(f(a))), shape, "cpu").count(" = ") <= most


@pytest.mark.parametrize("f", [pf.svd_split, pf.svd_trunc])
@pytest.mark.parametrize("trunc", [3, 3 & pf.truncerror(rtol=0.1), pf.truncrank(3, "largest", 0.1)])
def test_the_largest_singular_values_are_kept_without_sorting(f, trunc):
    assert "stablehlo.sort" not in lowered(
        jax.grad(lambda a: squares(f(a, trunc))), (2, 6, 5), "cpu"
    )


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        seen.extend([duration] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_a_new_tolerance_needs_no_new_program(dtype, rng, compilations):
    values = np.array([[8, 4, 2, 1], [80, 4, 3, 0.1]])
    a = JAX_CPU(np.stack([with_singular_values(rng, (4, 7), s, dtype) for s in values]))

    def ranks(atol, rtol):
        trunc = pf.trunctol(atol=atol) & (pf.truncerror(rtol=rtol) | 1)
        _, gradient, rank = jax.vjp(lambda a: kept(pf.svd_trunc(a, trunc)), a, has_aux=True)
        (bar,) = gradient(np.ones((2, 4), a.real.dtype))
        # The gradient of the sum of the kept values is U Vᴴ, whose squared norm is their number.
        assert_close((abs(np.asarray(bar)) ** 2).sum(axis=(1, 2)), rank, 1e-5)
        return rank.tolist()

    def kept(result):
        return result.s, result.info.rank

    assert ranks(0.5, 0) == [4, 3]
    assert compilations
    compilations.clear()
    assert ranks(2.5, 0) == [2, 3]
    assert ranks(0, 0.2) == [3, 1]
    assert ranks(0.5, 0.04) == [4, 2]
    assert not compilations


@pytest.mark.parametrize(
    ("trunc", "rank"), [(pf.truncerror(rtol=1 - 1e-12), 1), (pf.truncerror(1e50, p=0.01), 2)]
)
def test_a_tolerance_is_not_rounded_to_single_precision(trunc, rank):
    a = np.diag([1.0, 1, 1, 1, 1]).astype(np.float32)
    assert pf.svd_trunc(JAX_CPU(a), trunc).info.rank == rank


@pytest.mark.slow
def test_the_programs_of_old_filters_are_let_go(monkeypatch):
    few = lru_cache(maxsize=2)(programs._jitted)
    for module in routes, runner:
        monkeypatch.setattr(module, "specialised", few)
    a, client, alive = JAX_CPU(np.diag([1.0, 2, 3])), jax.devices("cpu")[0].client, []
    for limit in range(3):
        trunc = pf.truncfilter(lambda s, limit=limit: s > limit)
        assert pf.svd_trunc(a, trunc).info.rank.tolist() == 3 - limit
        gc.collect()
        alive.append(len(client.live_executables()))
    assert alive[2] <= alive[0]


def test_a_second_process_finds_its_programs_in_the_persistent_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, Path(__file__).with_name("cached.py")]
    first, second = (
        json.loads(subprocess.check_output(command, env=os.environ | settings, timeout=300))
        for _ in range(2)
    )
    assert not first["0"][0] and second["0"][0]
    # Older releases of JAX store no program that may call back, and the checks do.
    assert second["None"][0] or jax.__version_info__ < (0, 12, 2)
    assert second["None"][1:] == first["None"][1:]
    assert_close(np.array(second["None"][1]), np.diag([0.0, -1]), 1e-6)
    assert [kind for kind, _ in second["None"][2]] == ["cut"]
