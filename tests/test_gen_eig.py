"""Pencils: the derivative in both matrices, and a singular `b`."""

import jax
import numpy as np
import pytest

import pyfactor as pf
from tests import oracle
from tests.helpers import (
    assert_close,
    gaussian,
    inner,
    warns,
    with_eigenvalues,
    with_singular_values,
)
from tests.second_order import MODES


def reference(both, finite):
    """The last `finite` values over their vectors, from the reciprocals, so `b` may be singular."""
    w, v = oracle.eig(oracle.inverse(both[0]) @ both[1], 1e-8)
    w, v = oracle.by_magnitude(1e-8, 1 / w[:finite], v[:, :finite])
    return np.vstack([w, v])


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.complex64])
@pytest.mark.parametrize("smallest", [0.5, 1e-12, 0], ids=["regular", "near", "singular"])
def test_finite_pairs_have_exact_derivatives_in_both_matrices(smallest, dtype, rng):
    a = with_singular_values(rng, (4, 4), [2, 1.5, 1.2, 1], dtype)
    both = np.stack([a, with_singular_values(rng, (4, 4), [3, 2, 1, smallest], dtype)])
    moved, tolerance = gaussian(rng, both.shape, dtype), 1e3 * np.finfo(dtype).eps
    (w, v), back = pf.pullback(pf.gen_eig_full, tuple(both))
    assert smallest or w[0] == np.inf
    found, truth = np.vstack([w, v])[:, 1:], oracle.rounded(reference(oracle.exact(both), 3))
    assert_close(found, truth, tolerance)
    slope = oracle.derivative(lambda x: reference(x, 3), both, moved)
    weight = gaussian(rng, (5, 4), complex) * [0, 1, 1, 1]
    gradients = back((weight[0], weight[1:]))
    assert all(gradient.dtype == dtype for gradient in gradients)
    error = inner(np.stack(gradients), moved) - inner(weight[:, 1:], slope)
    assert abs(error) < tolerance * np.linalg.norm(slope)
    dout = pf.pushforward(pf.gen_eig_full, tuple(both), tuple(moved), gauge_tol=0)[1]
    assert_close(np.vstack(dout)[:, 1:], slope, tolerance)


def test_an_infinite_value_warns_only_if_it_is_reached():
    pencil = np.diag([1.0, 3, 5]), np.diag([2.0, 0, 0])
    w, back = pf.pullback(pf.gen_eig_vals, pencil)
    assert w.tolist() == [np.inf, np.inf, 0.5]
    assert_close(
        np.stack(back(np.array([0, 0, 1]))), [np.diag([x, 0, 0]) for x in (0.5, -0.25)], 1e-15
    )
    assert_close(pf.pushforward(pf.gen_eig_vals, pencil, (np.eye(3), None))[1], [0, 0, 0.5], 1e-15)
    with warns(pf.DegeneracyWarning, "infinite"):
        assert np.isfinite(back(np.ones(3))).all()
    with warns(pf.DegeneracyWarning, "infinite"):
        pf.pushforward(pf.gen_eig_vals, pencil, (None, np.eye(3)))


@pytest.mark.parametrize(("dtype", "smallest"), [(np.float32, 1e-4), (np.float64, 1e-11)])
def test_a_tie_that_an_ill_conditioned_b_blurs_still_warns(dtype, smallest, rng):
    b = with_singular_values(rng, (4, 4), np.geomspace(1, smallest, 4))
    a = b @ with_eigenvalues(rng, [2, 2, 1, 0.5])
    w, back = pf.pullback(pf.gen_eig_vals, (a.astype(dtype), b.astype(dtype)))
    back(np.array([0, 0, 0, 1]))
    assert w[0] != w[1]
    with warns(pf.DegeneracyWarning, "repeated values"):
        back(np.array([1, 0, 0, 0]))


@pytest.mark.parametrize("rank", [0, 2])
def test_a_singular_pencil_is_finite_and_warns(rank, rng):
    a, b = gaussian(rng, (2, 3, rank)) @ gaussian(rng, (rank, 3))
    (w, v), back = pf.pullback(pf.gen_eig_full, (a, b))
    assert not np.isnan(w).any() and np.isfinite(v).all()
    with warns(pf.DegeneracyWarning, "singular for every w"):
        assert np.isfinite(back((np.array([0, 0, 1]), None))).all()


@pytest.mark.parametrize("scales", [(1e170, 1e170), (1e-170, 1e-170), (1e100, 1e-100), (1e-100, 1)])
def test_each_matrix_may_have_any_scale(scales, rng):
    a, b, weight = gaussian(rng, (3, 3, 3), complex)
    (w, v), back = pf.pullback(pf.gen_eig_full, (a, b))
    scaled, scaled_back = pf.pullback(pf.gen_eig_full, (a * scales[0], b * scales[1]))
    ratio = scales[0] / scales[1]
    assert_close(np.vstack([scaled.w / ratio, scaled.v]), np.vstack([w, v]), 1e-13)
    found, expected = scaled_back((weight[0] / ratio, weight)), back((weight[0], weight))
    assert_close([x * scale for x, scale in zip(found, scales, strict=True)], expected, 1e-12)


def test_batches_and_dtypes_broadcast(rng):
    a, b = gaussian(rng, (2, 3, 3), complex), gaussian(rng, (3, 3), np.float32)
    w, back = pf.pullback(pf.gen_eig_vals, (a, b))
    assert_close(w, pf.eig_vals(np.linalg.solve(b.astype(float), a)), 1e-12)
    inverse = np.linalg.inv(b.astype(float))
    a_bar, b_bar = back(np.ones((2, 3)))
    assert_close(a_bar, np.stack([inverse.T] * 2), 1e-12)
    assert b_bar.dtype == np.float32
    assert_close(b_bar, -(inverse @ a.sum(axis=0).real @ inverse).T, 1e-6)


@pytest.mark.parametrize("shape", [(2, 2), (1, 1), (3, 3, 3), (3, 2)])
def test_shapes_that_do_not_match_are_quoted(shape):
    with pytest.raises(ValueError, match="gen_eig_full.*" + str(shape)[1:-1]):
        pf.gen_eig_full(np.ones((2, 3, 3)), np.ones(shape))


def test_a_second_matrix_that_is_not_finite():
    b = np.stack([np.eye(2), np.diag([np.inf, 1])])
    with pytest.raises(ValueError, match="NaN or infinity"):
        pf.gen_eig_vals(np.eye(2), b)
    w = jax.vmap(pf.gen_eig_vals, (None, 0))(np.diag([2.0, 1]), b)
    assert w[0].tolist() == [2, 1] and np.isnan(w[1]).all()


def test_second_derivatives_beside_an_infinite_value(rng):
    both = np.stack([gaussian(rng, (3, 3), complex), with_singular_values(rng, (3, 3), [2, 1])])
    weight, (da, db) = gaussian(rng, (4, 2), complex), gaussian(rng, (2, *both.shape), complex)
    da[1] = gaussian(rng, (3, 3)) @ both[1]  # This keeps b singular, so nothing warns.

    def loss(x):
        w, v = pf.gen_eig_full(x[0], x[1])
        return inner(weight[0], w[1:]) + inner(weight[1:], v[:, 1:])

    truth = inner(weight, oracle.second_derivative(lambda x: reference(x, 2), both, da, db))
    assert_close(inner(jax.jit(MODES[0](loss))(both, da).conj(), db), truth, 1e-10)
