"""A kernel that fails is mended by a fallback, or gives an error, or NaN in a compiled program."""

import tracemalloc

import jax
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from pyfactor._algorithms import partial
from pyfactor._backends import NUMPY, Device, backend_of
from pyfactor._backends import numpy as numpy_backend
from tests.support.functions import BY_NAME, FUNCTIONS, keep
from tests.support.helpers import assert_close, floats, gaussian, with_eigenvalues
from tests.support.places import CUPY, JAX_CPU, host

KERNELS = ("svd", "singular_values", "eigh", "hermitian_values", "eig", "general_values", "schur")
ROUTINES = {"svd": "gesvd", "eigh": "syevd", "eig": "geev|gees|ggev"}
ITERATIVE = [f.name for f in FUNCTIONS if f.spectrum in ROUTINES and f.powers in (None, (0, 0))]


def spoil(monkeypatch, kind, names, factor=np.nan, when=lambda a: True):
    """Multiplies all that these kernels return for the last of two matrices."""

    def spoiled(kernel):
        def run(backend, a, *args):
            def last(x):
                factors = np.array([1, factor if when(a) else 1], np.float32)
                return x * factors.reshape(2, *[1] * (x.ndim - 1))

            return jax.tree.map(last, kernel(backend, a, *args))

        return run

    for name in names:
        monkeypatch.setattr(kind, name, spoiled(getattr(kind, name)))


def failing(*_, **__):
    raise np.linalg.LinAlgError("no convergence")


@pytest.mark.parametrize("name", ITERATIVE)
def test_a_failure_is_an_error_that_names_the_routine(name, rng, monkeypatch):
    spoil(monkeypatch, type(NUMPY), () if name in ("gen_eig_full", "gen_eig_vals") else KERNELS)
    monkeypatch.setattr(scipy.linalg, "eig", failing)
    routine = ROUTINES[BY_NAME[name].spectrum]
    with pytest.raises(np.linalg.LinAlgError, match=rf"({routine})\) did not converge on matrix"):
        BY_NAME[name].at(keep(2))(gaussian(rng, (2, 4, 4)))


@pytest.mark.parametrize("name", ["svd_trunc", "eigh_subspace", "left_null_trunc"])
def test_a_compiled_truncation_does_not_turn_a_failure_into_zeros(name, rng, monkeypatch):
    a = gaussian(rng, (2, 4, 4))
    # A tolerance of its own keeps the altered route out of the other tests' caches.
    call = BY_NAME[name].at(keep(2), gauge_tol=7e-8)
    spoil(monkeypatch, type(backend_of(JAX_CPU(a))), ["svd", "eigh"])
    for found, expected in zip(floats(call(JAX_CPU(a))), floats(call(a)), strict=True):
        assert np.isnan(found[1]).all()
        assert_close(found[0], expected[0], 1e-12)


@pytest.mark.parametrize(
    ("platform", "f", "kernels", "routine"),
    [
        ("cpu", lambda a: pf.svd_compact(a, alg="newton_schulz"), ["eigh", "svd"], "gesvd"),
        ("rocm", pf.svd_vals, ["singular_values"], "gesvd"),
        ("rocm", pf.qr_compact, ["householder_qr"], "geqrf"),
        ("tpu", pf.eigh_vals, ["eigh"], "syevd"),
    ],
)
def test_a_wrong_last_resort_is_caught(platform, f, kernels, routine, rng, monkeypatch):
    monkeypatch.setattr(type(NUMPY), "device", Device(platform, fast_double=False))
    spoil(monkeypatch, type(NUMPY), kernels, factor=1 + 1e-6)
    with pytest.raises(np.linalg.LinAlgError, match=rf"{routine}.* matrix \[1\]"):
        f(gaussian(rng, (2, 34, 34)))


@pytest.mark.parametrize("f", [pf.svd_trunc, pf.eigh_trunc])
@pytest.mark.parametrize("broken", ["kernel", "basis"])
def test_a_breakdown_of_the_partial_solver_is_mended_or_an_error(f, broken, rng, monkeypatch):
    values = 0.5 ** np.arange(40)
    a = np.array([with_eigenvalues(rng, values)] * 2)
    if broken == "kernel":
        spoil(monkeypatch, type(NUMPY), ["svd", "eigh"], when=lambda x: x.shape[-1] < 40)
    else:
        monkeypatch.setattr(partial, "basis", lambda _, x: 0 * x)
    assert_close(f(a, 2, alg="partial").info.values, [values[:2]] * 2, 1e-14)
    with pytest.raises(np.linalg.LinAlgError, match="the partial solver"):
        f(a, 2, alg="partial_only", gauge_tol=0)


@pytest.mark.parametrize("f", [pf.qr_compact, pf.qr_full, pf.qr_pivoted])
def test_a_wide_qr_takes_memory_in_proportion(f, rng):
    a = gaussian(rng, (2, 2**16))
    tracemalloc.start()
    try:
        q, r, *columns = f(a)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * a.nbytes
    assert_close(q @ r, a[:, columns[0]] if columns else a, 1e-14)


@pytest.mark.parametrize("f", [pf.svd_compact, pf.eigh_full, pf.qr_pivoted])
def test_a_workspace_beyond_32_bits_is_refused(f, monkeypatch):
    monkeypatch.setattr(numpy_backend, "_LARGEST_WORKSPACE", 20)
    with pytest.raises(ValueError, match=r"\(8, 8\) is too large for \w+ in SciPy's 32-bit"):
        f(np.eye(8))


@pytest.mark.gpu(cupy=True)
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "name", ["svd_compact", "svd_vals", "eigh_full", "eigh_vals", "eig_full", "eig_vals"]
)
def test_cusolvers_failure_code_is_an_error(name, batch, rng, monkeypatch):
    import cupy

    util, hook = cupy.linalg._util, "_check_cusolver_dev_info_if_synchronization_allowed"
    check, a = getattr(util, hook), gaussian(rng, (*batch, 5, 5))
    call = BY_NAME[name].at(**({"alg": "gesvd"} if "svd" in name else {}))
    for found, expected in zip(floats(call(CUPY(a))), floats(call(a)), strict=True):
        assert_close(found, expected, 1e-11)
    monkeypatch.setattr(util, hook, lambda routine, code: check(routine, cupy.ones_like(code)))
    with pytest.raises(np.linalg.LinAlgError, match=r"\) did not converge"):
        call(CUPY(a))


@pytest.mark.gpu(cupy=True)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_tf32_is_suspended_and_restored(dtype, rng):
    from cupy._core import _routines_linalg as products

    a, before = gaussian(rng, (512, 256), dtype), products.get_compute_type(dtype)
    products.set_compute_type(dtype, products.COMPUTE_TYPE_TF32)  # What CUPY_TF32=1 does.
    try:
        (w, p), back = pf.pullback(pf.left_polar, CUPY(a))
        gradient = back((None, p))
        assert products.get_compute_type(dtype) == products.COMPUTE_TYPE_TF32
    finally:
        products.set_compute_type(dtype, before)
    assert_close(host(w) @ host(p), a, 2e-5)
    assert_close(gradient, a, 2e-5)  # The loss is ‖p‖²/2 = ‖a‖²/2.
