"""TPUs, AMD cards and the speed of float64. Their programs are lowered, and never run there."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pyfactor as pf
from pyfactor._backends import NUMPY, Device
from pyfactor._backends.device import FAST_FLOAT64, Card
from pyfactor._check import report
from pyfactor._jax import routes as jax_routes
from tests.algorithms.test_routes import assert_qr, assert_svd, hard_matrices
from tests.support.functions import BY_NAME, every_function, keep
from tests.support.helpers import adjoint, assert_close
from tests.support.lowering import calls, lowered
from tests.support.places import JAX_GPU


def value_and_gradient(f):
    def loss(a):
        return sum((abs(x) ** 2).sum() for x in jax.tree.leaves(f(a)) if x.dtype.kind in "fc")

    return jax.value_and_grad(loss)


def assert_lowers(f, shape, platforms=("tpu", "rocm")):
    with pf.options(gauge_tol=0):
        traced = jax.jit(value_and_gradient(f)).trace(jax.ShapeDtypeStruct(shape, np.float32))
        for platform in platforms:
            kernels = calls(traced.lower(lowering_platforms=(platform,)).as_text())
            foreign = "lapack|^cu|callback" + "|^hip" * (platform == "tpu")
            assert not [name for name in kernels if re.search(foreign, name)]


@every_function
def test_every_function_lowers_or_is_refused(name):
    function = BY_NAME[name]
    call, shape = function.at(keep(2)), (3, 3) if function.square else (4, 3)
    lacking = {"tpu": "TPU"} if function.spectrum == "eig" or function.branched else {}
    lacking |= {} if function.on_gpu else {"rocm": "ROCm"}
    for platform, label in lacking.items():
        with pytest.raises(pf.NoKernelError, match=rf"{name}.*no {label} kernel.*device_put"):
            lowered(lambda a: call(a), shape, platform)
    if function.on_gpu:
        assert_lowers(call, shape, [p for p in ("tpu", "rocm") if p not in lacking])


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda a: pf.svd_trunc_blocks([a], 2), (4, 3)),
        (lambda a: pf.svd_split_blocks([a], 2), (4, 3)),
        (lambda a: pf.solve_triangular(a, a), (3, 3)),
        (lambda a: pf.svd_split(a, 2, alg="partial"), (40, 36)),
    ],
    ids=["svd_trunc_blocks", "svd_split_blocks", "solve_triangular", "partial"],
)
def test_so_do_the_other_forms(f, shape):
    assert_lowers(f, shape)


def test_rocm_checks_its_jacobi_svd_and_refuses_what_it_lacks():
    kernels = calls(lowered(pf.svd_vals, (4, 3), "rocm"))
    assert {"hipsolver_gesvdj_ffi", "hipsolver_gesvd_ffi"} <= kernels
    for platform, alg in ("rocm", "gesvdp"), ("tpu", "gesdd"):
        with pytest.raises(pf.NoKernelError, match=r"no (ROCm|TPU) kernel; use 'auto'"):
            lowered(lambda a, alg=alg: pf.svd_vals(a, alg=alg), (4, 3), platform)


def test_an_unknown_platform_gets_no_lapack():
    assert_lowers(pf.qr_compact, (4, 3), ["unheard_of"])
    with pytest.raises(pf.NoKernelError, match="no accelerator kernel"):
        lowered(pf.eigh_vals, (3, 3), "unheard_of")


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_their_routes_are_accurate_on_the_kernels_of_the_cpu(platform, dtype, rng, monkeypatch):
    monkeypatch.setattr(type(NUMPY), "device", Device.of(platform))
    a = hard_matrices(rng, (40, 34), dtype)
    assert_svd(a, pf.svd_compact(a))
    assert_qr(a, pf.qr_compact(a))
    tolerance = 450 * np.finfo(dtype).eps
    assert_close(pf.svd_vals(a), np.linalg.svd(a, compute_uv=False), tolerance)
    assert_close(pf.eigh_vals(adjoint(a) @ a), np.linalg.eigvalsh(adjoint(a) @ a), tolerance)


def test_an_eager_call_tells_the_makers_of_a_gpu_apart(monkeypatch):
    nvidia, amd, third = (SimpleNamespace(platform="gpu", id=i) for i in range(3))
    monkeypatch.setattr(jax_routes, "devices_of", {"cuda": [nvidia], "rocm": [amd]}.get)
    devices = nvidia, amd, third, *(SimpleNamespace(platform=name) for name in ("tpu", "METAL"))
    assert [*map(jax_routes.platform_of, devices)] == ["cuda", "rocm", "other", "tpu", "other"]


def test_the_slowest_card_decides_unless_the_user_does(monkeypatch):
    monkeypatch.delenv(FAST_FLOAT64, raising=False)
    h200 = Card("NVIDIA H200", "9.0")
    assert Device.of("cuda", [h200]).fast_double
    for slow in Card("NVIDIA H20-3e", "9.0"), Card("NVIDIA H800", "9.0"), Card("NVIDIA L4", "8.9"):
        assert not Device.of("cuda", [h200, slow]).fast_double
    monkeypatch.setenv(FAST_FLOAT64, "1")
    assert Device.of("cuda", [slow]).fast_double and Device.of("rocm").fast_double


def test_the_stated_speed_of_float64_picks_the_route(monkeypatch):
    for value, rows in ("0", 41), ("1", 42):
        monkeypatch.setenv(FAST_FLOAT64, value)
        text = lowered(pf.qr_compact, (rows, 32), "cuda", np.float64)
        assert bool(re.search("potrf|cholesky", text)) == (value == "1")
        assert report._versions()[FAST_FLOAT64] == value
    monkeypatch.setenv(FAST_FLOAT64, "yes")
    with pytest.raises(ValueError, match=f"{FAST_FLOAT64} must be 0 or 1, got 'yes'"):
        lowered(pf.qr_compact, (43, 32), "cuda", np.float64)


@pytest.mark.parametrize(
    ("shape", "dtype", "solved"),
    [
        ((2, 2, 136, 136), np.float64, "136x136"),
        ((4, 128, 128), np.float64, "4x128x128"),
        ((4, 136, 136), np.float32, "4x136x136"),
        ((16, 136, 136), np.float64, "16x136x136"),
    ],
)
def test_cuda_takes_a_few_large_eigenproblems_in_a_loop(shape, dtype, solved):
    (call,) = re.findall(r"@cusolver_syevd.*", lowered(pf.eigh_full, shape, "cuda", dtype))
    assert f"(tensor<{solved}xf" in call


def test_cuda_takes_a_pair_of_large_cholesky_factors_in_a_loop():
    for count, factored in (2, "256x256"), (3, "3x256x256"):
        text = lowered(pf.qr_compact, (count, 300, 256), "cuda")
        found = re.findall(r"(?:@cusolver_potrf|stablehlo\.cholesky).*tensor<([\dx]+)xf32", text)
        assert set(found) == {factored}


@pytest.mark.parametrize("known", [True, False], ids=["to the tracer", "to the compiler"])
def test_cuda_does_not_loop_over_a_sharded_batch(known):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    spread = jax.NamedSharding(mesh, jax.P("x"))
    a = jax.ShapeDtypeStruct((4, 136, 136), float, sharding=spread if known else None)
    traced = jax.jit(pf.eigh_full, in_shardings=spread).trace(a)
    (call,) = re.findall(r"@cusolver_syevd.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert "(tensor<4x136x136xf" in call


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_those_loops_are_accurate(dtype, rng):
    a = hard_matrices(rng, (150, 140), dtype)[:6].reshape(2, 3, 150, 140)
    assert_svd(a, jax.vmap(pf.svd_compact)(JAX_GPU(a)))
    pair = hard_matrices(rng, (300, 256), dtype)[:2]
    assert_qr(pair, pf.qr_compact(JAX_GPU(pair)))
