"""Arrays on a GPU whose kernels Python launches one by one, so that their number sets the time."""

from contextlib import nullcontext

import numpy as np
import pytest

import pyfactor as pf
from pyfactor._algorithms.choice import crossover
from pyfactor._backends import GPU, Device, backend_of
from pyfactor._core.matrix import identity, noise
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    warns,
    with_eigenvalues,
    with_singular_values,
)
from tests.support.launches import COUNTS, put
from tests.support.places import CUPY, host

DTYPES = (np.float64, np.complex128, np.float32, np.complex64)


def split_and_gradient(place, a, w, alg):
    (left, right, _), back = pf.pullback(pf.svd_split, place(a), 20, alg=alg)
    left, right = host((left, right))
    return left @ right, host(back((place(w @ adjoint(right)), place(adjoint(left) @ w), None)))


@pytest.mark.parametrize(("alg", "launches", "waits"), [("full", 250, 10), ("partial", 950, 50)])
@pytest.mark.parametrize(("batch", "dtype"), [((), np.float64), ((2,), np.complex128)])
def test_a_split_and_its_gradient_take_few_launches(alg, launches, waits, batch, dtype, rng):
    a = with_singular_values(rng, (150, 150), np.arange(1.0, 151) ** -2, dtype)
    a, w = np.broadcast_to(a, (*batch, 150, 150)), gaussian(rng, (*batch, 150, 150), dtype)
    COUNTS.clear()
    product, gradient = split_and_gradient(put, a, w, alg)
    assert 0 < COUNTS["launches"] <= launches * (1.35 if batch else 1) and COUNTS["waits"] <= waits
    u, s, vh = np.linalg.svd(a)
    assert_close(product, (u[..., :20] * s[..., None, :20]) @ vh[..., :20, :], 1e-13)
    assert_close(gradient, split_and_gradient(np.asarray, a, w, "full")[1], 1e-10)


def test_many_sectors_take_few_more_launches_than_one_matrix(rng):
    sizes = [2, 5, 12, 28, 51, 60, 51, 28, 12, 5, 2]
    blocks = [put(gaussian(rng, (n, n), float)) for n in sizes]
    COUNTS.clear()
    (left, right, _), back = pf.pullback(pf.svd_split_blocks, blocks, 40)
    back((left, right, None))
    assert 0 < COUNTS["launches"] <= 350 and COUNTS["waits"] <= 9


@pytest.mark.parametrize("f", [pf.svd_split, pf.eigh_subspace])
@pytest.mark.parametrize(("gap", "tied"), [(0, True), (0.9, True), (1.1, False), (3, False)])
def test_a_cut_is_judged_alike_whether_or_not_its_checks_are_skipped(f, gap, tied):
    """The `gap` is in units of the width of a tie, and only the second matrix has it."""
    a = np.array([np.diag([3.0, 2, 1]), np.diag([3.0, 2, 2 * (1 - gap * 1e-6)])])
    (first, second, _), back = pf.pullback(f, put(a), 2, degeneracy_tol=1e-6)
    with warns(pf.DegeneracyWarning) if tied else nullcontext():
        back((first, second, None))


def test_several_arrays_reach_the_host_in_one_wait(rng):
    given = rng.random((2, 3), np.float32), np.array([True, False]), np.ones((2, 0), np.float32)
    COUNTS.clear()
    found = backend_of(put(given[0])).steering_all(*put(given))
    assert COUNTS["waits"] == 1
    for x, expected in zip(found, given, strict=True):
        np.testing.assert_array_equal(x, expected, strict=True)


def test_a_contested_cut_across_sectors_keeps_host_and_device_apart():
    blocks = [put(np.diag([3.0, 2])), put(np.diag([2.0, 1, 0.5]))]
    for trunc in 2, 2 & pf.truncfilter(lambda s: s > put(np.array(0.7))):
        (left, right, _), back = pf.pullback(pf.svd_split_blocks, blocks, trunc)
        with warns(pf.DegeneracyWarning):
            back((left, right, None))


@pytest.mark.parametrize("alg", ["auto", "partial"])
@pytest.mark.parametrize(("batch", "dtype"), [((), np.float64), ((2,), np.complex128)])
def test_padded_sectors_keep_host_and_device_apart(alg, batch, dtype, rng):
    shapes = [(40, 36), (34, 45), (3, 3), (0, 2)]
    blocks = [gaussian(rng, (*batch, m, n), dtype) * 0.6 ** np.arange(n) for m, n in shapes]

    def gradient(place):
        given, options = [*map(place, blocks)], {"weights": [1, 2, 1, 1], "alg": alg}
        guess = pf.svd_split_blocks(given, 5, **options)
        (left, right, _), back = pf.pullback(pf.svd_split_blocks, given, 5, guess=guess, **options)
        return host(back((left, right, {"error": place(np.ones(batch))})))

    for found, expected in zip(gradient(put), gradient(np.asarray), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("singular", [True, False])
@pytest.mark.parametrize("dtype", [float, complex])
def test_it_iterates_only_where_a_compiled_program_would(dtype, singular):
    """A pullback does not know its device, and counts on that."""
    eager, compiled = (
        crossover(device, np.dtype(dtype), singular) for device in (Device("cuda", eager=True), GPU)
    )
    assert eager.smallest > compiled.smallest and eager.ratio >= compiled.ratio


@pytest.mark.gpu(cupy=True)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_cupy_forms_a_shifted_gram_matrix_in_any_layout(batch, dtype, rng):
    a = gaussian(rng, (*batch, 5, 14), dtype)
    for view in lambda x: x, lambda x: x.swapaxes(-1, -2), lambda x: x[..., ::2]:
        found, x = backend_of(CUPY(a)).shifted_gram(view(CUPY(a)), -0.25, 1.5), view(a)
        expected = 1.5 * np.eye(x.shape[-1]) - 0.25 * adjoint(x) @ x
        assert_close(found, expected, 20 * np.finfo(dtype).eps)


@pytest.mark.gpu(cupy=True)
def test_cupy_keeps_constants_in_bounded_memory():
    import cupy

    like, pool = CUPY(np.ones(1)), cupy.get_default_memory_pool()
    before = pool.used_bytes()
    assert identity(9, like) is identity(9, like)
    assert_close(noise(9, 5, like), noise(9, 5, np.ones(1)), 1e-15)
    for n in *range(1500, 1520), 3000:
        identity(n, like)
        assert pool.used_bytes() - before <= 2**26 + 2**20


@pytest.mark.gpu(cupy=True)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "n"), [(1, 20), (2, 64), (2, 96), (3, 100), (4, 128), (2, 130)])
def test_cupy_solves_a_batch_of_eigenproblems_accurately(count, n, dtype, rng):
    values, limit = np.repeat(np.arange(n // 2, 0, -1.0) ** -2, 2), 450 * np.finfo(dtype).eps
    a = np.array([with_eigenvalues(rng, values, dtype) for _ in range(count)])
    w, v = host(pf.eigh_full(CUPY(a)))
    assert (np.diff(w) >= 0).all() and abs(adjoint(v) @ v - np.eye(n)).max() <= limit
    assert_close((v * w[:, None, :]) @ adjoint(v), a, limit)
    assert_close(pf.eigh_vals(CUPY(a)), [values] * count, limit)
