"""Operators and products at the edge of what their solvers can see."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import pyfactor as pf
from pyfactor._algorithms.krylov import Krylov
from pyfactor._jax.programs import _lasting
from tests.support.helpers import assert_close, gaussian, inner, isometry, warns

LOWEST = pf.truncrank(1, "smallest")


def as_operator(a):
    return pf.Operator(a.dot, shape=a.shape, dtype=a.dtype, adjoint=a.conj().T.dot)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("decades", [(10, 0), (7, 7, 7), (5, 5, 5, 5)])
def test_derivatives_of_many_graded_factors_keep_their_digits(decades, dtype, rng):
    n, k, bond = 8, 5, len(decades) // 2
    bases = [isometry(rng, n, n, dtype) for _ in range(len(decades) + 1)]
    grades = (10.0 ** (-d * np.arange(n) / (k - 1)) for d in decades)
    factors = [u * s @ v.conj().T for u, s, v in zip(bases, grades, bases[1:], strict=False)]
    moves = [
        f @ gaussian(rng, (n, n), dtype) if i < bond else gaussian(rng, (n, n), dtype) @ f
        for i, f in enumerate(factors)
    ]

    def exact(t):
        pairs = zip(factors, moves, strict=True)
        moved = [mpmath.matrix(f.tolist()) + t * mpmath.matrix(d.tolist()) for f, d in pairs]
        a, b = mpmath.fprod(moved[:bond]), mpmath.fprod(moved[bond:])
        u, s, vh = mpmath.svd(a * b)
        projector = b * vh.H[:, :k] * mpmath.diag([1 / x for x in s[:k]]) * u[:, :k].H * a
        return projector, mpmath.log(s[k - 1]), mpmath.norm(s[k:])

    with mpmath.workdps(80):
        h = mpmath.mpf(10) ** -35
        slopes = [(x - y) / h for x, y in zip(exact(h), exact(0), strict=True)]
    projector, logarithm, error = np.array(slopes[0].tolist(), complex), *map(float, slopes[1:])

    halves = pf.Product(*factors[:bond]), pf.Product(*factors[bond:])
    tangents = tuple(moves[:bond]), tuple(moves[bond:])
    (p, q, _), (dp, dq, _) = pf.pushforward(pf.oblique_projectors, halves, tangents, k)
    # Rounding the factors changes these slopes by up to 1e-6 if one side holds all the decades.
    tolerance = 1e-7 if len(decades) > 2 else 3e-5
    assert_close(dp @ q + p @ dq, projector, tolerance)
    w = gaussian(rng, (n, n), dtype)
    back = pf.pullback(pf.oblique_projectors, halves, k)[1]
    first, second = back((w @ q.conj().T, p.conj().T @ w, None))
    slope = sum(map(inner, (*first, *second), moves))
    assert abs(slope - inner(w, projector)) < 10 * tolerance * np.linalg.norm(projector)

    product = pf.Product(*factors)
    out, dout = pf.pushforward(pf.svd_trunc, product, tuple(moves), k)
    assert_close(dout.s[-1] / out.s[-1], logarithm, tolerance)
    if len(decades) % 2 == 0:  # Otherwise one half, when multiplied out, loses values this small.
        assert_close(dout.info.error, error, 1e-2)  # It is 1e-25, and has no more digits.
    bars = pf.pullback(pf.svd_trunc, product, k)[1]((None, np.eye(k)[-1] / out.s, None, None))
    assert_close(sum(map(inner, bars, moves)), logarithm, tolerance)


def test_a_cliff_of_twenty_decades_below_the_first_value(rng):
    s = np.r_[1, 1e-20 * 0.9 ** np.arange(1, 150)]
    u, w, v = (isometry(rng, 150, 150) for _ in range(3))
    halves = u * s**0.5 @ w.T, w * s**0.5 @ v.T
    (p, q, info), back = pf.pullback(pf.oblique_projectors, halves, 16)
    np.testing.assert_allclose(info.values, s[:16], rtol=1e-4)
    assert np.isfinite(back((q.T, p.T, None))).all()  # And no warning of a stalled solve.


@pytest.mark.parametrize(("dtype", "tol", "gap"), [("f4", 0, 1e-3), ("f8", 1e-6, 1e-3)])
def test_a_guess_does_not_hide_a_level_that_has_crossed_it(dtype, tol, gap):
    levels = np.r_[-1, -1 + gap, np.linspace(-0.8, 1, 30000)].astype(dtype)
    guess = np.eye(len(levels), 1, -1, dtype=dtype)
    h = scipy.sparse.diags(levels).tocsr()
    assert_close(pf.eigh_trunc(h, LOWEST, guess=guess, residual_tol=tol).w, [-1], 1e-5)


def test_an_isolated_value_does_not_win_over_a_larger_one_at_the_edge_of_a_band(monkeypatch):
    rng = np.random.default_rng(1)
    q = np.linalg.qr(rng.normal(size=(200, 200))).Q
    w = np.r_[1, rng.uniform(0, 0.3, 99), -1.002, -np.linspace(0.3, 1, 99)]
    a = as_operator(q * w @ q.T)
    assert_close(pf.eig_trunc(a, 1).w, [-1.002], 1e-12)
    # If the forward pass does miss it, the search past the cut notices.
    monkeypatch.setattr(Krylov, "_has_rival", lambda *_: np.False_)
    with warns(pf.ConvergenceWarning, "missed an eigenvalue"):
        pf.pullback(pf.eig_trunc, a, 1)[1]((np.ones(1, complex), None, None))


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_badly_scaled_operator_is_loud(mode, rng):
    walk, units = rng.random((80, 80)), np.logspace(-5, 5, 80)
    a = as_operator(units[:, None] * walk / walk.sum(axis=0) / units)
    with pytest.warns(pf.PyfactorWarning) as caught:
        if mode == "pull":
            pf.pullback(pf.eig_trunc, a, 1)[1]((np.ones(1, complex), None, None))
        else:
            pf.pushforward(pf.eig_trunc, a, walk, 1)
    assert any("ill-conditioned" in str(warning.message) for warning in caught)


def test_nearly_parallel_vectors_past_the_cut_are_loud(rng):
    t = np.diag(np.r_[1.3, [0.8] * 5, rng.uniform(0, 0.3, 54)]) + np.diag(
        np.r_[0, [1] * 4, [0] * 54], 1
    )
    q, trunc = isometry(rng, 60, 60), pf.truncrank(6) & pf.trunctol(rtol=0.9)
    with warns(pf.DegeneracyWarning, "ill-conditioned"):
        pf.pushforward(pf.eig_trunc, as_operator(q @ t @ q.T), q, trunc)


def test_left_vectors_of_a_biased_walk():
    a = 0.3 * np.eye(50, k=1) + 0.2 * np.eye(50, k=-1)
    left = pf.eig_trunc(as_operator(a + np.diag(1 - a.sum(axis=0))), 1, left=True).left
    assert_close(left / left[0], np.ones((50, 1)), 1e-9)


@pytest.mark.parametrize("n", [300, 1024])
@pytest.mark.slow
def test_equal_entries_do_not_break_the_block_solver(n, place):
    ones = place(np.ones((n, n)))
    assert_close(pf.eigh_trunc(ones, 5, alg="partial_only").w[0], n, 1e-13)
    assert_close(pf.oblique_projectors(ones, ones, 5).info.values[0], n * n, 1e-13)


def test_a_product_that_is_not_finite_leaves_its_batch_alone(jax_place, rng):
    a, b = gaussian(rng, (2, 60, 60))
    s = np.asarray(pf.svd_trunc(pf.Product(jax_place(np.stack([a * np.nan, a])), b), 2).s)
    assert np.isnan(s[0]).all()
    assert_close(s[1], np.linalg.svd(a @ b)[1][:2], 1e-12)


def test_a_tolerance_alone_keeps_no_more_than_the_narrowest_bond(rng):
    x, trunc = gaussian(rng, (300, 6)), pf.trunctol(rtol=1e-10)
    assert_close(pf.svd_trunc(pf.Product(x, x.T), trunc).s, np.linalg.svd(x)[1] ** 2, 1e-13)
    assert pf.oblique_projectors(x, x.T, trunc).p.shape == (6, 6)


def test_a_linear_operator_is_given_plain_vectors():
    levels = np.linspace(1, 2, 50) ** 8
    a = scipy.sparse.linalg.LinearOperator((50, 50), lambda x: levels * x, dtype=float)
    assert_close(pf.eigh_trunc(a, 2).w, levels[:-3:-1], 1e-13)


def test_misplaced_products_are_named():
    with pytest.raises(TypeError, match=r"write Product\(\*factors\)"):
        pf.Product([np.eye(2), np.eye(2)])
    with pytest.raises(TypeError, match="an Operator or a Product for a sector"):
        pf.svd_trunc_blocks({0: pf.Product(jnp.eye(2), jnp.eye(2))}, 1)


def test_eager_operators_do_not_pile_up_programs():
    def lowest(shift):
        h = pf.Operator(
            lambda x: jnp.arange(4.0)[:, None] * x + shift * x, shape=(4, 4), dtype=float
        )
        return pf.eigh_trunc(h, LOWEST).w[0]

    assert_close(lowest(1.0), 1, 1e-14)
    before = _lasting.cache_info().misses
    assert_close(jax.block_until_ready(lowest(2.0)), 2, 1e-14)
    assert _lasting.cache_info().misses == before
