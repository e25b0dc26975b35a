"""One suite for the CPU and the GPU, with our warnings as errors and JAX at its strictest."""

import importlib
import os
import warnings

from tests.support.xla import QUICK_FLAGS

# Set before JAX starts. The xdist workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", QUICK_FLAGS)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
import pytest

import pyfactor as pf
from tests.support.places import (
    ALL_PLACES,
    CUPY,
    JAX_PLACES,
    TORCH_PLACES,
    UNTRACED_PLACES,
    has_cupy,
    has_gpu,
    has_torch,
)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Arrays go to the GPU only where a test puts them there.
jax.config.update("jax_default_device", jax.devices("cpu")[0])


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the GPU tests instead of skipping them"
    )
    parser.addoption(
        "--require-julia", action="store_true", help="fail the Julia tests instead of skipping them"
    )
    parser.addoption(
        "--require-torch", action="store_true", help="fail the PyTorch tests instead of skipping"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption(
        "--cases", type=int, default=None, help="how many cases the property tests draw in all"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("it takes long; --slow runs it")
    if item.get_closest_marker("torch") and not has_torch():
        if item.config.getoption("--require-torch"):
            pytest.fail("--require-torch was given, but PyTorch is not installed")
        pytest.skip("PyTorch is not installed")
    marker = item.get_closest_marker("gpu")
    if marker and (not has_gpu() or (marker.kwargs.get("cupy") and not has_cupy())):
        reason = "CuPy is not installed" if has_gpu() else "JAX finds no CUDA device"
        if item.config.getoption("--require-gpu"):
            pytest.fail(f"--require-gpu was given, but {reason}")
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def our_warnings_are_errors():
    """Recorded, and judged at the end: an exception inside a callback would poison later tests."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
        jax.effects_barrier()
    ours = [str(w.message) for w in caught if issubclass(w.category, pf.PyfactorWarning)]
    assert not ours, f"unexpected warnings: {ours}"


@pytest.fixture
def torch():
    """The module. A test file that imported it could not be collected without it."""
    return importlib.import_module("torch")


@pytest.fixture
def rng():
    return np.random.default_rng(20240229)


def _places(places):
    def marks(place):
        return [pytest.mark.gpu(cupy=place is CUPY)] * place.gpu + [pytest.mark.torch] * place.torch

    return [pytest.param(place, id=place.name, marks=marks(place)) for place in places]


@pytest.fixture(params=_places(ALL_PLACES))
def place(request):
    """Each array library on each of its devices."""
    return request.param


@pytest.fixture(params=_places(JAX_PLACES))
def jax_place(request):
    return request.param


@pytest.fixture(params=_places(TORCH_PLACES))
def torch_place(request):
    return request.param


@pytest.fixture(params=_places(UNTRACED_PLACES))
def untraced_place(request):
    """NumPy, CuPy and PyTorch, which compile nothing, for the tests with many cases."""
    return request.param
