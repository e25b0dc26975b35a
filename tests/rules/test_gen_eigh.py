"""The Hermitian pencil, in what the general tests leave out: a `b` that moves, or that is bad."""

import jax
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from tests.support import oracle
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    slope,
    warns,
    with_eigenvalues,
)
from tests.support.places import host


def pencil(rng, values, dtype=complex):
    b = with_eigenvalues(rng, np.linspace(0.2, 3, len(values)), dtype)
    factor = np.linalg.cholesky(b)
    return np.stack([factor @ with_eigenvalues(rng, values, dtype) @ adjoint(factor), b])


def kept_part(pair):
    """`v w vᴴ` of the two values that are largest in magnitude."""
    w, v = oracle.by_magnitude(1e-8, *oracle.gen_eigh(*pair, 1e-8))
    return (v[:, :2] * w[:2]) @ adjoint(v[:, :2])


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_both_matrices_move_the_pairs(dtype, untraced_place, rng):
    pair, tolerance = pencil(rng, [3, -2, 1, 0.5], dtype), 1000 * np.finfo(dtype).eps
    moves, given = gaussian(rng, pair.shape, dtype), (*map(untraced_place, pair),)
    truth = oracle.derivative(lambda x: np.vstack(oracle.gen_eigh(*x, 1e-8)), pair, moves)
    out, moved = host(pf.pushforward(pf.gen_eigh_full, given, (*map(untraced_place, moves),)))
    assert_close(out.w, scipy.linalg.eigvalsh(*pair), tolerance)
    assert_close(adjoint(out.v) @ pair[1] @ out.v, np.eye(4), tolerance)
    assert_close(np.vstack(moved), truth, tolerance)
    bars = [gaussian(rng, x.shape, x.dtype) for x in out]
    gradients = host(pf.pullback(pf.gen_eigh_full, given)[1]([*map(untraced_place, bars)]))
    assert_close(inner(np.stack(gradients), moves), inner(np.vstack(bars), truth), tolerance)


@pytest.mark.parametrize("name", ["gen_eigh_vals", "gen_eigh_subspace"])
def test_an_ill_conditioned_b_costs_the_lowest_value_its_condition_only_once(name, rng):
    a, b = with_eigenvalues(rng, [1, 2, 3, 4, 5]), with_eigenvalues(rng, np.logspace(0, -10, 5))
    w, v = map(oracle.rounded, oracle.gen_eigh(*oracle.exact([a, b]), 1e-8))
    if name == "gen_eigh_vals":
        _, b_bar = pf.pullback(pf.gen_eigh_vals, (a, b))[1](np.eye(5)[0])
    else:
        back = pf.pullback(pf.gen_eigh_subspace, (a, b), pf.truncrank(1, "smallest"))[1]
        _, b_bar = back((None, np.eye(1), None))
    assert_close(b_bar, -w[0] * np.outer(v[:, 0], v[:, 0]), 1e10 * 1e-15)


@pytest.mark.parametrize("m", [30, 3000, 30000])
def test_nor_does_it_hide_a_cut_through_equal_values(m):
    """These integers are exact, and so are the values 4, 4 and 1."""
    x = np.array([[m, m + 1, 7], [m + 2, m - 1, 3], [m - 3, m + 1, 11.0]])
    out, back = pf.pullback(pf.gen_eigh_subspace, (x * [4, 1, 4] @ x.T, x @ x.T), 1)
    with warns(pf.DegeneracyWarning, "cuts through repeated values"):
        back((np.diag([1.0, 2, 3]) @ out.p, np.eye(1), None))


def test_b_moves_the_error_of_the_cut(rng):
    pair = pencil(rng, [3, -2, 1, 0.5])
    moves = gaussian(rng, pair.shape, complex)
    moves = moves + adjoint(moves)
    truth = slope(lambda x: np.linalg.norm(scipy.linalg.eigvalsh(*x)[1:3]), pair, moves)
    assert_close(
        pf.pushforward(pf.gen_eigh_subspace, (*pair,), (*moves,), 2)[1].info.error, truth, 1e-9
    )
    gradients = pf.pullback(pf.gen_eigh_subspace, (*pair,), 2)[1]((None, None, {"error": 1.0}))
    assert_close(inner(np.stack(gradients), moves), truth, 1e-9)


def test_rounding_never_lets_a_singular_b_pass(rng):
    for _ in range(50):
        with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
            pf.gen_eigh_vals(np.eye(8), with_eigenvalues(rng, np.arange(8.0)))


def test_the_subspace_form_is_exact_at_repeated_values_to_second_order(jax_place, rng):
    pair, weight = pencil(rng, [2, 2, 1, 1]), gaussian(rng, (4, 4), complex)
    first, second = gaussian(rng, (2, *pair.shape), complex)

    def loss(t):
        p, b, _ = pf.gen_eigh_subspace(*(pair + t[0] * first + t[1] * second), 2)
        return inner(weight, p @ b @ adjoint(p))

    def both(t):
        return jax.value_and_grad(lambda t: jax.grad(loss)(t)[0])(t)

    found, curvature = jax.jit(both)(jax_place(np.zeros(2)))
    assert_close(found, inner(weight, oracle.derivative(kept_part, pair, first)), 1e-12)
    truth = oracle.second_derivative(kept_part, pair, first, second)
    assert_close(curvature[1], inner(weight, truth), 1e-11)


def test_second_derivatives_of_the_vectors_include_their_gauge(jax_place, rng):
    pair, weight = pencil(rng, [3, -2, 1]), gaussian(rng, (3, 3), complex)
    moves = gaussian(rng, pair.shape, complex)
    curvature = jax.jacfwd(
        jax.grad(lambda t: inner(weight, pf.gen_eigh_full(*(pair + t * moves)).v))
    )
    truth = oracle.second_derivative(lambda x: oracle.gen_eigh(*x, 1e-8)[1], pair, moves, moves)
    assert_close(jax.jit(curvature)(jax_place(np.zeros(()))), inner(weight, truth), 1e-11)


def test_the_vector_form_warns_when_b_splits_a_pair(rng):
    a, b = pencil(rng, [2, 2, 1])
    with warns(pf.DegeneracyWarning, "Use gen_eigh_subspace"):
        pf.pushforward(pf.gen_eigh_vals, (a, b), (None, np.diag([1.0, 0, 0])))


def test_the_partial_solver_with_a_guess_and_align(untraced_place, rng):
    pair = pencil(rng, [1, 1, *np.arange(2.0, 120) ** -2], float)
    moves, weight = gaussian(rng, pair.shape) / 100, gaussian(rng, pair.shape[1:])
    given, moves = (*map(untraced_place, pair),), moves + adjoint(moves)
    cold = pf.gen_eigh_subspace(*given, 2, alg="partial")
    earlier = host(cold.p) @ [[0.6, 0.8], [-0.8, 0.6]]
    out, back = pf.pullback(
        pf.gen_eigh_subspace, given, 2, alg="partial", align=untraced_place(earlier)
    )
    assert out.info.partial and out.info.products < cold.info.products
    assert_close(out.p, earlier, 1e-12)

    def loss(pair):
        v = scipy.linalg.eigh(*pair)[1][:, -2:]
        return inner(weight, v @ v.T)

    gradients = host(back((untraced_place((weight + weight.T) @ earlier), None, None)))
    assert_close(inner(np.stack(gradients), moves), slope(loss, pair, moves, 1e-3), 1e-9)


@pytest.mark.parametrize("values", [(2, 1, -1), (2, 1, 0), (0, 0, 0)])
def test_a_b_that_is_not_positive_definite(values, place, rng):
    b = np.stack([np.eye(3), with_eigenvalues(rng, values)])
    a = place(np.diag([1.0, 2, 3]))
    if isinstance(a, jax.Array):
        w = host(pf.gen_eigh_vals(a, place(b)))
        assert w[0].tolist() == [1, 2, 3] and np.isnan(w[1]).all()
    else:
        with pytest.raises(
            np.linalg.LinAlgError, match=r"b is not positive definite in matrix \[1"
        ):
            pf.gen_eigh_vals(a, place(b))
