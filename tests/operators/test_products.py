"""Products keep the small values that their factors determine, and so do their derivatives."""

import mpmath
import numpy as np
import pytest

import pyfactor as pf
from tests.operators.support import EIGH, SVD, graded_halves, noise_like, operator
from tests.support.helpers import adjoint, assert_close, gaussian, inner, slope, warns
from tests.support.places import host

# Down to 1e-20, with a doublet near each end.
KEPT = np.array([1, 1e-3, 1e-3, 1e-7, 1e-11, 1e-15, 1e-18, 1e-18, 1e-20])


def spectrum(n):
    return np.concatenate([KEPT, 1e-20 * 0.2 ** np.arange(1, n - len(KEPT) + 1)])


def precise(a, b, k, da=None, db=None):
    """The kept values and the projector `p q`, or its derivative, to 30 digits."""

    def projector(a, b):
        u, s, vh = mpmath.svd(a * b)
        return s[:k], b * vh.H[:, :k] * mpmath.diag([1 / x for x in s[:k]]) * u[:, :k].H * a

    with mpmath.workdps(90):
        a, b, h = mpmath.matrix(a), mpmath.matrix(b), mpmath.mpf(10) ** -40
        s, result = projector(a, b)
        if da is not None:
            result = (
                projector(a + h * mpmath.matrix(da), b + h * mpmath.matrix(db))[1] - result
            ) / h
        return np.array(s.tolist(), float).ravel(), np.array(result.tolist(), complex)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("n", [12, 24, 300])
def test_values_of_1e_20_keep_four_digits(dtype, n, untraced_place, rng):
    a, b = graded_halves(rng, n, spectrum(n), dtype)
    p, q, info = host(pf.oblique_projectors(untraced_place(a), untraced_place(b), len(KEPT)))
    assert abs(info.values / KEPT - 1).max() < 1e-4
    assert abs(np.linalg.svd(a @ b)[1][8] / 1e-20 - 1) > 10
    assert_close(q @ p, np.eye(len(KEPT)), 1e-9)
    assert_close(a @ p @ q @ b, a @ b, 1e-14)
    assert_close(info.error, np.linalg.norm(spectrum(n)[len(KEPT) :]), 1e-3)


@pytest.mark.parametrize(("n", "dtype"), [(11, complex), (20, float)])
def test_the_derivative_at_1e_20_and_at_repeated_values(n, dtype, rng):
    a, b = graded_halves(rng, n, spectrum(n), dtype)
    # As in a network, each factor changes in proportion to itself.
    da, db, w = a @ noise_like(rng, a), noise_like(rng, b) @ b, noise_like(rng, a)
    expected = precise(a, b, len(KEPT), da, db)[1]
    (p, q, _), (dp, dq, _) = pf.pushforward(pf.oblique_projectors, (a, b), (da, db), len(KEPT))
    assert_close(dp @ q + p @ dq, expected, 1e-4)
    a_bar, b_bar = pf.pullback(pf.oblique_projectors, (a, b), len(KEPT))[1](
        (w @ adjoint(q), adjoint(p) @ w, None)
    )
    assert_close(inner(a_bar, da) + inner(b_bar, db), inner(w, expected), 1e-4)


def test_single_precision_goes_far_below_its_eps(untraced_place, rng):
    values = 0.1 ** np.arange(30)
    a, b = (untraced_place(x.astype(np.float32)) for x in graded_halves(rng, 40, values))
    s = host(pf.svd_trunc(pf.Product(a, b), 9).s)
    assert s.dtype == np.float32 and abs(s / values[:9] - 1).max() < 1e-2


def test_four_factors_in_a_batch_that_broadcasts(untraced_place, rng):
    shapes = (2, 1, 30, 41), (41, 35), (3, 35, 33), (33, 50)
    factors = [gaussian(rng, shape) / np.arange(1, shape[-1] + 1) for shape in shapes]
    factors[1] = factors[1] * 1j
    tangents, w = [noise_like(rng, x) for x in factors], gaussian(rng, (2, 3, 35, 35), complex)

    def loss(factors):
        a, b = factors[0] @ factors[1], factors[2] @ factors[3]
        u, s, vh = np.linalg.svd(a @ b)
        projector = b @ adjoint(vh[..., :4, :]) / s[..., None, :4] @ adjoint(u[..., :4]) @ a
        return inner(w, projector) + np.linalg.norm(s[..., 4:], axis=-1).sum()

    given = [*map(untraced_place, factors)]
    out, back = pf.pullback(
        pf.oblique_projectors, (pf.Product(*given[:2]), pf.Product(*given[2:])), 4
    )
    p, q, _ = host(out)
    *bars, ones = map(untraced_place, (w @ adjoint(q), adjoint(p) @ w, np.ones((2, 3))))
    first, second = host(back((*bars, {"error": ones})))
    assert_close(
        sum(map(inner, first + second, tangents)), slope(loss, factors, tangents, 1e-6), 1e-7
    )


@pytest.mark.parametrize("form", [SVD, EIGH], ids=["svd", "eigh"])
def test_thin_factors_of_a_matrix_that_would_not_fit_in_memory(form, rng):
    a = gaussian(rng, (100_000, 6)) * 0.5 ** np.arange(6)
    (_, _, info), back = pf.pullback(form.f, pf.Product(a, a.T), 2)
    w, v = np.linalg.eigh(a.T @ a)
    assert_close(info.values, w[:3:-1], 1e-13)
    assert_close(info.error, np.linalg.norm(w[:4]), 1e-13)
    a_bar, at_bar = back((None, None, {"error": 1.0}))
    assert_close(a_bar + at_bar.T, 2 * a @ (v * w)[:, :4] @ v[:, :4].T / info.error, 1e-11)


def test_a_flat_spectrum_and_a_bound_on_the_error(rng):
    a, b = gaussian(rng, (2, 150, 150))
    s = np.linalg.svd(a @ b)[1]
    trunc = pf.truncrank(8) & pf.truncerror(atol=np.linalg.norm(s[5:]) * 1.0001)
    out = pf.svd_trunc(pf.Product(a, b), trunc, trim=True)
    assert_close(out.s, s[:5], 1e-13)
    assert out.info.products < 200


def test_an_operator_among_the_factors(rng):
    a, b = graded_halves(rng, 40, spectrum(40))
    _, _, info = pf.oblique_projectors(operator(a), pf.Product(b, operator(np.eye(40))), len(KEPT))
    assert abs(info.values / KEPT - 1).max() < 1e-4 and info.error is None


def test_any_trunctol_drops_what_is_rounding_and_otherwise_it_is_loud(rng):
    a, b = graded_halves(rng, 30, [1, 1e-9, 1e-18])
    w = gaussian(rng, (30, 30))
    for trunc in 5 & pf.trunctol(), 5:
        (p, q, info), back = pf.pullback(pf.oblique_projectors, (a, b), trunc)
        assert_close(q @ p, np.diag([1.0, 1, 1, 0, 0]), 1e-9)
        if trunc == 5:
            with warns(pf.DegeneracyWarning, "a kept singular value is zero"):
                back((w @ q.T, p.T @ w, None))
        else:
            assert info.rank == 3 and np.isfinite(back((w @ q.T, p.T @ w, None))).all()
    # Beside a factor with no small values, those of the other are no better than in the product.
    assert pf.svd_trunc(pf.Product(a @ b, w), 5 & pf.trunctol()).info.rank == 2


def test_a_cut_through_tiny_twins_and_a_loss_of_the_gauge_are_loud(rng):
    a, b = graded_halves(rng, 30, spectrum(30))
    w = gaussian(rng, (30, 30))
    (p, q, _), back = pf.pullback(pf.oblique_projectors, (a, b), 7)
    with warns(pf.DegeneracyWarning, "cuts through repeated values"):
        back((w @ q.T, p.T @ w, None))
    assert pf.oblique_projectors(a, b, pf.truncrank(7, multiplet_tol=1e-9)).info.rank == 6
    with warns(pf.GaugeWarning, "rotates the new bond"):
        pf.pullback(pf.oblique_projectors, (a, b), 3)[1]((w[:, :3], None, None))


def test_a_guess_saves_products(rng):
    a, b = graded_halves(rng, 200, 1 / np.arange(1.0, 201))
    cold = pf.oblique_projectors(a, b, 8)
    for guess in cold, cold.q:
        warm = pf.oblique_projectors(a, b, 8, guess=guess)
        assert warm.info.products < cold.info.products
        assert_close(warm.p @ warm.q, cold.p @ cold.q, 1e-12)
