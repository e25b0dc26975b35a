"""The partial solver and its derivatives, against SciPy and against the full route."""

import jax
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from pyfactor._backends import NUMPY
from pyfactor._rules.common import conjugate_gradient
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    warns,
    with_eigenvalues,
    with_singular_values,
)
from tests.support.places import host
from tests.support.views import View

N, K = 90, 6
DECAY = np.arange(1.0, N + 1) ** -2
FORMS = {
    pf.svd_trunc: View("u s vh"),
    pf.svd_split: View("left right"),
    pf.eigh_trunc: View("v w v'"),
    pf.eigh_subspace: View("p b p'"),
}
SUBSPACE_FORMS = (pf.svd_split, pf.eigh_subspace)
every_form = pytest.mark.parametrize("f", FORMS)
subspace_forms = pytest.mark.parametrize("f", SUBSPACE_FORMS)


def is_hermitian(f):
    return f in (pf.eigh_trunc, pf.eigh_subspace)


def matrix(rng, f, values=DECAY, dtype=np.complex128, shape=(N, N + 11)):
    if is_hermitian(f):
        return with_eigenvalues(rng, values * (-1) ** np.arange(N), dtype)
    return with_singular_values(rng, shape, values, dtype)


def best_approximation(a, k):
    u, s, vh = scipy.linalg.svd(a, full_matrices=False)
    return (u[:, :k] * s[:k]) @ vh[:k]


def derivatives(f, a, da, place, trunc=K, view=None, **options):
    """The result, and the tangent and the gradient of its view, with `da` as the weight."""
    view, weight = view or FORMS[f], da if view is None else np.ones((1, 1))
    out, back = pf.pullback(f, place(a), trunc, **options)
    bars = jax.tree.map(place, view.cotangents(host(out), weight))
    tangent = view.tangent(*host(pf.pushforward(f, place(a), place(da), trunc, **options)))
    return host(out), tangent, host(back(bars))


def assert_as_on_the_full_route(f, a, place, rng, tolerance=1e-9, da=None, **keywords):
    da = gaussian(rng, a.shape, a.dtype) if da is None else da
    out, *found = derivatives(f, a, da, place, alg="partial_only", **keywords)
    full, *expected = derivatives(f, a, da, np.asarray, alg="full", **keywords)
    assert out.info.partial and not full.info.partial and out.info.rank == full.info.rank
    assert_close(FORMS[f](out), FORMS[f](full), tolerance / 100)
    assert abs(out.info.error - full.info.error) <= tolerance / 100 * abs(a).max()
    for x, y in zip(found, expected, strict=True):
        assert_close(x, y, tolerance)
    return out


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.float32, np.complex64])
@every_form
def test_results_and_derivatives_are_those_of_the_full_route(f, dtype, untraced_place, rng):
    single = np.finfo(dtype).bits == 32
    for shape in [(N, N)] if is_hermitian(f) else [(N, N + 11), (N + 40, N)]:
        a = matrix(rng, f, dtype=dtype, shape=shape)
        out = assert_as_on_the_full_route(f, a, untraced_place, rng, 2e-3 if single else 1e-9)
        assert_close(FORMS[f](out), best_approximation(a, K), 2e-5 if single else 1e-12)
        assert_close(out.info.error, np.linalg.norm(DECAY[K:]), 1e-4 if single else 1e-12)


@every_form
def test_the_gradient_matches_finite_differences_of_scipy(f, untraced_place, rng):
    a = matrix(rng, f)
    da, h = gaussian(rng, a.shape, a.dtype), 1e-8
    da = da + adjoint(da) if is_hermitian(f) else da
    slope = (best_approximation(a + h * da, K) - best_approximation(a - h * da, K)) / (2 * h)
    _, tangent, gradient = derivatives(f, a, da, untraced_place, alg="partial_only")
    assert_close(tangent, slope, 1e-6)
    assert_close(inner(gradient, da), inner(da, slope), 1e-6)


@every_form
def test_the_error_and_its_gradient_keep_their_digits(f, untraced_place, rng):
    values = np.where(np.arange(N) < K, DECAY, 1e-9 * DECAY)
    a = matrix(rng, f, values)
    out, _, gradient = derivatives(f, a, a, untraced_place, view=View("error"), alg="partial_only")
    assert_close(out.info.error, np.linalg.norm(values[K:]), 1e-4)
    assert_close(gradient * out.info.error, a - best_approximation(a, K), 1e-3)


@pytest.mark.parametrize(
    "head",
    [[1, 1, 1, 0.5, 0.5, 0.5], [1, 1 - 1e-9, 0.5, 0.5 - 1e-13, 0.1, 0.1]],
    ids=["multiplets", "near-ties"],
)
@subspace_forms
def test_kept_values_may_repeat(f, head, untraced_place, rng):
    values = np.concatenate([head, np.repeat(DECAY[K::2], 2)])
    assert_as_on_the_full_route(f, matrix(rng, f, values), untraced_place, rng)


@subspace_forms
def test_a_rank_below_k_in_a_zero_padded_matrix(f, untraced_place, rng):
    a = np.zeros((N, N), complex)
    a[:4, :4] = with_eigenvalues(rng, [2, -1, 1, 0.5], complex)
    trunc = K & pf.trunctol(rtol=1e-12)
    out = assert_as_on_the_full_route(f, a, untraced_place, rng, trunc=trunc)
    assert out.info.rank == 4 and not out.info.values[4:].any()


@every_form
def test_the_zero_matrix(f, untraced_place):
    out = host(f(untraced_place(np.zeros((N, N))), K, alg="partial_only"))
    assert not FORMS[f](out).any() and out.info.error == 0


@subspace_forms
def test_a_cut_through_a_multiplet_warns_and_multiplet_tol_avoids_it(f, untraced_place, rng):
    values = DECAY.copy()
    values[K - 2 : K + 3] = values[K - 2]
    a = matrix(rng, f, values)
    with warns(pf.DegeneracyWarning, "multiplet_tol"):
        found = derivatives(f, a, gaussian(rng, a.shape), untraced_place, alg="partial_only")
    assert np.isfinite(found[1:]).all()
    trunc = pf.truncrank(K, multiplet_tol=1e-6)
    assert assert_as_on_the_full_route(f, a, untraced_place, rng, trunc=trunc).info.rank == K - 2


@subspace_forms
def test_kept_and_lost_weight_together_may_cut_a_multiplet(f, jax_place, rng):
    def squared_norm(a):
        out = f(a, 2, alg="partial_only")
        return (abs(FORMS[f](out)) ** 2).sum() + out.info.error**2

    a = matrix(rng, f, np.concatenate([[1, 0.5, 0.2, 0.5], DECAY[4:] ** 0.75]))
    assert_close(host(jax.jit(jax.grad(squared_norm))(jax_place(a))).conj(), 2 * a, 1e-12)


@subspace_forms
def test_the_iteration_does_not_drift_along_a_discarded_twin(f, untraced_place):
    for seed in range(20, 40):
        values = np.concatenate([[1, 0.5, 0.2, 0.5], DECAY[4:] ** 0.75])
        a = matrix(np.random.default_rng(seed), f, values)
        out, back = pf.pullback(f, untraced_place(a), 2, alg="partial_only")
        first, second = FORMS[f].cotangents(host(out), 2 * FORMS[f](host(out)))[:2]
        bars = untraced_place(first), untraced_place(second), {"error": 2 * out.info.error}
        assert_close(host(back(bars)), 2 * a, 1e-12)  # The loss is ‖a‖².


@pytest.mark.parametrize("dtype, size", [(np.float32, 3e-6), (np.float64, 1.5e-14)])
def test_the_error_has_a_gradient_if_small_values_of_both_signs_are_lost(dtype, size, jax_place):
    w = np.concatenate([[1, 0.8, 0.6, 0.4], size * (-1) ** np.arange(396)]).astype(dtype)
    gradient = jax.jit(jax.grad(lambda a: pf.eigh_trunc(a, 4, alg="partial_only").info.error))
    expected = np.diag(np.sign(w) * (abs(w) < 0.1)) / np.sqrt(396)
    # The lost values are only 25 eps or more.
    assert_close(host(gradient(jax_place(np.diag(w)))), expected, 0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.float64])
@pytest.mark.parametrize("f", [pf.svd_trunc, pf.eigh_trunc])
def test_small_kept_values_converge_as_far_as_rounding_allows(f, dtype, untraced_place, rng):
    small = 400 * np.finfo(dtype).eps
    values = np.concatenate([[1], small * np.array([1, 0.8]), small * np.linspace(0.4, 0, N - 3)])
    a = matrix(rng, f, values, dtype)
    out = host(f(untraced_place(a), 3, alg="partial_only"))
    exact = scipy.linalg.svd(a.astype(complex))[0][:, :3]
    angles = scipy.linalg.subspace_angles(out.u if f is pf.svd_trunc else out.v, exact)
    assert angles.max() < 2 / 160  # Two eps of residual, over the gap.


@every_form
def test_a_slow_decay_far_below_the_largest_values_converges(f, untraced_place, rng):
    a = matrix(rng, f, np.concatenate([[1, 0.5], 1e-10 * DECAY[:-2] ** 0.5]))
    # On either route, the last kept vector is only known to eps over a gap of 5e-12.
    out = assert_as_on_the_full_route(f, a, untraced_place, rng, 1e-4)
    assert_close(FORMS[f](out), best_approximation(a, K), 1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("f", [pf.svd_trunc, pf.eigh_trunc])
def test_a_plain_decay_takes_one_small_factorization(f, dtype, rng, monkeypatch):
    name, calls = "eigh" if is_hermitian(f) else "svd", []
    kernel = getattr(type(NUMPY), name)
    monkeypatch.setattr(type(NUMPY), name, lambda *args: calls.append(name) or kernel(*args))
    a = matrix(rng, f, 0.85 ** np.arange(N), dtype)
    out = f(a, K, alg="partial_only")
    assert len(calls) == 1 and out.info.products > 6
    assert_close(FORMS[f](out), best_approximation(a, K), 450 * np.finfo(dtype).eps)


@every_form
def test_a_flat_spectrum_goes_over_to_the_full_route_early(f, untraced_place, rng):
    a = matrix(rng, f, np.linspace(1, 0.9, N))
    da = gaussian(rng, a.shape, a.dtype)
    out, *found = derivatives(f, a, da, untraced_place, alg="partial")
    assert not out.info.partial and 0 < out.info.products <= 6
    assert_close(FORMS[f](out), best_approximation(a, K), 1e-11)
    assert_close(found, derivatives(f, a, da, np.asarray, alg="full")[1:], 1e-9)


def test_an_iteration_that_may_not_fall_back_warns(place, rng):
    a = with_singular_values(rng, (N, N), np.linspace(1, 1 - 1e-6, N))
    with warns(pf.ConvergenceWarning, "svd_trunc: the partial solver stopped"):
        assert np.isfinite(host(pf.svd_trunc(place(a), K, alg="partial_only").s)).all()


def test_an_unfinished_derivative_warns(rng, monkeypatch):
    monkeypatch.setattr(conjugate_gradient, "_MOST_STEPS", 1)
    a = matrix(rng, pf.svd_trunc)
    with warns(pf.ConvergenceWarning, "the iteration for the derivative"):
        derivatives(pf.svd_trunc, a, gaussian(rng, a.shape), np.asarray, alg="partial")


def test_an_unfinished_derivative_warns_at_a_small_kept_value(rng, monkeypatch):
    """The cotangents are as small as that value, and the solution is divided by it."""
    monkeypatch.setattr(conjugate_gradient, "_MOST_STEPS", 1)
    values = np.r_[1, 0.5, 2e-9, 1e-9, np.linspace(9e-10, 0, 76)]
    a, weight = with_singular_values(rng, (80, 80), values), gaussian(rng, (80, 80))
    (left, right, _), back = pf.pullback(pf.svd_split, a, 4, (1, 0), alg="partial_only")
    with warns(pf.ConvergenceWarning, "the iteration for the derivative"):
        back((weight @ right.T, left.T @ weight, None))


@every_form
def test_a_good_guess_saves_products(f, untraced_place, rng):
    a = matrix(rng, f, DECAY**0.5)
    cold = f(untraced_place(a), K, alg="partial_only")
    nearby = a + 1e-12 * matrix(rng, f)
    for guess in cold, cold.v if f is pf.eigh_trunc else cold[0]:
        warm = host(f(untraced_place(nearby), K, alg="partial_only", guess=guess))
        assert warm.info.products < int(cold.info.products)
        assert_close(FORMS[f](warm), best_approximation(nearby, K), 1e-12)


@every_form
def test_a_poor_guess_still_ends_in_the_right_answer(f, untraced_place, rng):
    a = matrix(rng, f, np.concatenate([np.linspace(1, 0.9, K + 1), DECAY[K + 1 :] ** 0.5]))
    u = scipy.linalg.svd(a)[0]
    without_the_top, spoiled = u[:, 1 : K + 1], np.full((N, K), np.nan)
    for guess in without_the_top, u[:, -K:], u[:, [0] * K], np.zeros((N, 2)), spoiled, u:
        out = host(f(untraced_place(a), K, alg="partial", guess=untraced_place(guess)))
        assert_close(FORMS[f](out), best_approximation(a, K), 1e-11)


def test_a_stale_guess_does_not_hide_a_level_that_crossed_it(untraced_place):
    # Seven levels just below the cut take all spare vectors but one, which barely sees level 51.
    w = np.full(384, 0.5)
    w[[175, 178, 231, 232, 245, 316, 363]], w[298], w[51] = 0.97, 1, 1.003
    a, guess = untraced_place(np.diag(w)), untraced_place(np.eye(384)[:, [298]])
    out = host(pf.eigh_trunc(a, 1, alg="partial_only", guess=guess))
    assert_close(out.v * out.w, 1.003 * np.eye(384)[:, [51]], 1e-10)


@every_form
def test_the_result_is_deterministic_and_ignores_the_scale(f, untraced_place, rng):
    a = matrix(rng, f)
    first, again, tiny = (
        host(f(untraced_place(a * scale), K, alg="partial_only")) for scale in (1, 1, 1e-170)
    )
    np.testing.assert_array_equal(FORMS[f](first), FORMS[f](again))
    assert_close(FORMS[f](tiny) * 1e170, FORMS[f](first), 1e-12)


def test_auto_iterates_only_where_that_pays(place, rng):
    n = {"cupy": 2048, "torch-gpu": 2048, "jax-gpu": 1024}.get(place.name, 384)
    a = place(with_singular_values(rng, (n, n), np.arange(1.0, n + 1) ** -3))
    assert pf.svd_trunc(a, 8).info.partial
    assert not pf.svd_trunc(a[:64], 8).info.products


@pytest.mark.parametrize(
    ("dtype", "n", "iterates"),
    [(float, 512, True), (complex, 512, False), (complex, 768, True)],
)
def test_auto_iterates_from_a_larger_size_if_complex(dtype, n, iterates, rng):
    k, w = 32, np.arange(1.0, n + 1) ** -2
    a, da = with_eigenvalues(rng, w, dtype), gaussian(rng, (n, n), dtype)
    out, *found = derivatives(pf.eigh_subspace, a, da, np.asarray, k)
    assert out.info.partial == (out.info.products > 0) == iterates
    assert_close(np.diag(out.b), w[:k], 1e-13)
    expected = derivatives(pf.eigh_subspace, a, da, np.asarray, k, alg="full")[1:]
    for x, y in zip(found, expected, strict=True):
        assert_close(x, y, 1e-9)


@subspace_forms
@pytest.mark.slow
def test_a_compiled_batch_with_and_without_a_fallback(f, jax_place, rng):
    def loss(a, w):
        out = f(a, K, alg="partial")
        return (FORMS[f](out) * w.conj()).real.sum(), out.info.partial

    gradient = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))
    for second, iterates in (DECAY**2, True), (np.linspace(1, 0.9, N), False):
        a = np.array([matrix(rng, f), 1e3 * matrix(rng, f, second)])
        w = gaussian(rng, a.shape, a.dtype)
        found, partial = host(gradient(jax_place(a), w))
        assert partial.tolist() == [iterates] * 2
        for i in range(2):
            assert_close(
                found[i].conj(), derivatives(f, a[i], w[i], np.asarray, alg="full")[2], 1e-9
            )


@pytest.mark.parametrize(("f", "outer"), [(pf.svd_split, jax.grad), (pf.eigh_subspace, jax.jacfwd)])
@pytest.mark.slow
def test_second_derivatives_at_a_kept_multiplet(f, outer, jax_place, rng):
    a = matrix(rng, f, np.concatenate([[1, 1, 1, 0.5, 0.5, 0.2], DECAY[K:]]))
    da, w = gaussian(rng, (2, *a.shape), a.dtype) / N**0.5
    da, h = da + adjoint(da) if is_hermitian(f) else da, 5e-5

    def loss(t):
        out = f(a + t * da, K, alg="partial_only")
        return inner(w, FORMS[f](out)) + out.info.error

    def reference(t):
        kept = best_approximation(a + t * da, K)
        return inner(w, kept) + np.linalg.norm(a + t * da - kept)

    values = np.array([reference(t) for t in h * np.arange(-3, 4)])
    curvature = values @ [2, -27, 270, -490, 270, -27, 2] / (180 * h**2)
    assert_close(jax.jit(outer(jax.grad(loss)))(jax_place(0.0)), curvature, 1e-8)


def test_a_strategy_that_needs_all_values_is_refused_by_name():
    with pytest.raises(ValueError, match="finds only the largest magnitudes"):
        pf.eigh_trunc(np.eye(N), pf.truncrank(K, "smallest_magnitude"), alg="partial")
    with pytest.raises(ValueError, match=r"guess must be an earlier result.*got shape \(5, 2\)"):
        pf.svd_trunc(np.eye(N), K, guess=np.ones((5, 2)))
