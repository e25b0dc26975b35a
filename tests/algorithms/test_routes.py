"""Every algorithm that can be named is accurate on hard input, or falls back to one that is."""

import jax
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from pyfactor._algorithms import choice, svd
from pyfactor._backends import CPU, GPU, NUMPY, Device, backend_of
from tests.support.helpers import adjoint, assert_close, gaussian, with_singular_values
from tests.support.places import host

DTYPES = (np.float64, np.complex128, np.float32, np.complex64)


def hard_matrices(rng, shape, dtype):
    """A batch: generic, graded, rank-deficient, unitary, zero, and exactly singular."""
    k, single = min(shape), np.finfo(dtype).bits == 32
    spectra = np.logspace(0, -6 if single else -12, k), np.linspace(1, 0.5, k // 4), np.ones(k)
    batch = [gaussian(rng, shape, dtype)]
    batch += [with_singular_values(rng, shape, values, dtype) for values in spectra]
    batch += [np.zeros(shape), np.ones(shape), np.eye(*shape, k=1)]
    batch += [batch[0] * np.logspace(0, -15, shape[1]), batch[0] * (np.arange(shape[1]) != 3)]
    return np.array(batch, dtype)


def limit(dtype):
    """1e-13 in double precision."""
    return 450 * np.finfo(dtype).eps


def assert_factors(a, left, right, *isometries):
    norm = lambda x: np.linalg.norm(x, axis=(-2, -1))  # noqa: E731
    assert (norm(a - left @ right) <= limit(a.dtype) * norm(a)).all()
    for x in isometries:
        assert abs(adjoint(x) @ x - np.eye(x.shape[-1])).max() <= limit(a.dtype)


def assert_svd(a, result):
    u, s, vh = host(result)
    assert_factors(a, u * s[..., None, :], vh, u, adjoint(vh))
    truth = np.linalg.svd(a.astype(complex), compute_uv=False)
    assert (abs(s - truth) <= limit(a.dtype) * truth[..., :1]).all()
    assert (np.diff(s) <= 0).all() and (s >= 0).all()


def assert_qr(a, result):
    q, r = host(result)
    assert_factors(a, q, r, q)
    pivots = r.diagonal(0, -2, -1)
    assert not np.tril(r, -1).any() and not pivots.imag.any() and (pivots.real >= 0).all()


def svd_algorithms(place):
    drivers = ["gesvdj", "gesvdp"][: 1 + (place.name == "jax-gpu")] if place.gpu else ["gesdd"]
    return ["auto", "newton_schulz", "gesvd", "sharded", *drivers]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(40, 40), (70, 36), (36, 50), (12, 9)])
def test_every_route_is_accurate_on_hard_matrices(shape, dtype, untraced_place, rng):
    a = hard_matrices(rng, shape, dtype)
    for alg in svd_algorithms(untraced_place):
        assert_svd(a, pf.svd_compact(untraced_place(a), alg=alg))
        assert_svd(a[2], pf.svd_compact(untraced_place(a[2]), alg=alg))
    for alg in "auto", "cholesky", "householder", "sharded":
        assert_qr(a, pf.qr_compact(untraced_place(a), alg=alg))
        assert_qr(a[1], pf.qr_compact(untraced_place(a[1]), alg=alg))


@pytest.mark.parametrize(("shape", "dtype"), [((70, 36), np.float64), ((36, 40), np.complex64)])
def test_every_compiled_route_is_accurate_on_hard_matrices(shape, dtype, jax_place, rng):
    a = hard_matrices(rng, shape, dtype)
    for alg in svd_algorithms(jax_place)[1:]:
        assert_svd(a, pf.svd_compact(jax_place(a), alg=alg))
    for alg in "cholesky", "householder":
        assert_qr(a, jax.vmap(lambda x, alg=alg: pf.qr_compact(x, alg=alg))(jax_place(a)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_default_is_accurate_on_large_hard_matrices(dtype, rng):
    a = hard_matrices(rng, (640, 640), dtype)
    on_gpu = jax.device_put(a, jax.devices("cuda")[0])
    assert_svd(a, pf.svd_compact(on_gpu))
    assert_qr(a, pf.qr_compact(on_gpu))


def test_all_routes_share_one_gauge(place, rng):
    a = gaussian(rng, (2, 36, 34), np.complex128)
    for f, alg in (pf.svd_compact, "newton_schulz"), (pf.qr_compact, "cholesky"):
        for found, expected in zip(f(place(a), alg=alg), f(a), strict=True):
            assert_close(found, expected, 1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fast_routes_do_without_their_fallback(dtype, untraced_place, rng, monkeypatch):
    a = hard_matrices(rng, (60, 60), dtype)
    kind = type(backend_of(untraced_place(a)))
    for kernel in "svd", "householder_qr":
        monkeypatch.setattr(kind, kernel, lambda *_: pytest.fail("the fallback ran"))
    assert_svd(a, pf.svd_compact(untraced_place(a), alg="newton_schulz"))
    assert_qr(a[:2], pf.qr_compact(untraced_place(a[:2]), alg="cholesky"))


def test_cholesky_qr_converges_on_many_columns_in_single_precision(rng, monkeypatch):
    monkeypatch.setattr(type(NUMPY), "householder_qr", lambda *_: pytest.fail("the fallback ran"))
    a = gaussian(rng, (1500, 900), np.float32)
    assert_qr(a, pf.qr_compact(a, alg="cholesky"))


def test_a_wrong_fast_result_is_replaced_for_that_matrix_alone(place, rng, monkeypatch):
    sound = svd.newton_schulz_svd

    def spoiled(backend, a):
        u, s, vh = sound(backend, a)
        return u, s * backend.xp.asarray([[1], [1 + 1e-11], [np.nan]]), vh

    monkeypatch.setattr(svd, "newton_schulz_svd", spoiled)
    a = gaussian(rng, (3, 7, 7))
    # A tolerance of its own keeps the altered route out of the other tests' caches.
    assert_svd(a, pf.svd_compact(place(a), alg="newton_schulz", gauge_tol=5e-8))


@pytest.mark.parametrize("put", [np.asarray, jax.numpy.asarray], ids=["numpy", "jax"])
def test_gesvd_takes_over_where_gesdd_fails(put, rng, monkeypatch):
    kind = type(backend_of(put(0.0)))

    def failing(kernel):
        def run(backend, a, driver):
            factor = np.nan if driver == "gesdd" else 1
            return jax.tree.map(lambda x: x * factor, kernel(backend, a, driver))

        return run

    for name in "svd", "singular_values":
        monkeypatch.setattr(kind, name, failing(getattr(kind, name)))
    a = gaussian(rng, (2, 4, 5), np.complex128)
    assert_svd(a, pf.svd_compact(put(a), gauge_tol=6e-8))
    assert_close(pf.svd_vals(put(a), gauge_tol=6e-8)[1], scipy.linalg.svdvals(a[1]), 1e-14)


def test_a_driver_of_the_other_device_is_refused(place):
    with pytest.raises(ValueError, match=r"has no (CPU|GPU) kernel; use 'auto'"):
        pf.svd_compact(place(np.eye(3)), alg="gesdd" if place.gpu else "gesvdj")


def test_the_choice_follows_device_shape_and_dtype():
    double, single, consumer = np.dtype("float64"), np.dtype("float32"), Device("cuda", False)
    eager = Device("cuda", eager=True)
    assert NUMPY.device == CPU
    for device, shape, dtype, for_svd, for_qr in [
        (CPU, (512, 512), double, "gesdd", "householder"),
        (GPU, (512, 512), double, "newton_schulz", "cholesky"),
        (GPU, (99, 8, 8), double, "gesvdj", "householder"),
        (eager, (256, 128), double, "newton_schulz", "householder"),
        (eager, (9, 256, 128), double, "newton_schulz", "cholesky"),
        (eager, (2048, 1024), double, "newton_schulz", "cholesky"),
        (consumer, (512, 512), double, "gesvd", "householder"),
        (consumer, (512, 512), single, "newton_schulz", "cholesky"),
    ]:
        assert choice.choose_svd(device, shape, dtype) == for_svd
        assert choice.choose_qr(device, shape, dtype) == for_qr
