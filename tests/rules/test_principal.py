"""Roots, logarithms and powers where they are hard, and where they do not exist."""

from functools import partial

import jax
import jax.numpy as jnp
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
    isometry,
    recorded,
    relative_error,
    warns,
    with_eigenvalues,
)
from tests.support.places import host

# Ours, its further arguments, SciPy's, and the same function of a number.
KINDS = {
    "root": (pf.squareroot, (), scipy.linalg.sqrtm, oracle.mp.sqrt),
    "log": (pf.logarithm, (), scipy.linalg.logm, oracle.mp.log),
    "power": (
        pf.power,
        (0.25,),
        partial(scipy.linalg.fractional_matrix_power, t=0.25),
        lambda w: w**0.25,
    ),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def ours(kind, a):
    return KINDS[kind][0](a, *KINDS[kind][1])


def by_eigenvalues(kind, a):
    """At 70 digits. Repeated values that are not on a diagonal have been split by rounding."""
    w, v = oracle.eig(a, 1e-8)
    return (v * np.array([*map(KINDS[kind][3], w)], object)) @ oracle.inverse(v)


def gallery():
    rng, n = np.random.default_rng(0), 5
    q, u, noise = isometry(rng, n, n), isometry(rng, n, n, complex), gaussian(rng, (n, n))
    plain, grades = 3 * np.eye(n) + noise / 2, np.logspace(0, -12, n)
    steep = np.diag(np.linspace(1, 2, n)) + 100 * np.triu(noise, 1)
    angle = np.pi - 1e-5
    turn = 1.7 * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return {
        "ill conditioned": (q * grades) @ q.T,
        "scaled basis": plain * grades / grades[:, None],
        "graded": plain * grades * grades[:, None],
        "upper": steep,
        "lower": steep.T,
        "permuted": (steep + 1e4 * np.eye(n, k=1))[np.ix_(*[[3, 0, 4, 2, 1]] * 2)],
        "far from normal": q @ steep @ q.T,
        "far from normal, complex": u @ steep @ adjoint(u),
        "Jordan": q @ (2 * np.eye(n) + np.eye(n, k=1)) @ q.T,
        "around the cut": q @ scipy.linalg.block_diag(turn, plain[2:, 2:]) @ q.T,
        "below the cut": (u * [-1.3 - 1e-9j, 1, 2, 1j, 4]) @ adjoint(u),
        "near the identity": np.eye(n) + 1e-9 * noise,
        "a cycle": np.roll(np.eye(n), 1, axis=0),
    }


GALLERY = gallery()


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::scipy.linalg.LinAlgWarning")
@every_kind
@pytest.mark.parametrize("name", GALLERY)
def test_values_are_as_accurate_as_scipys(name, kind, untraced_place):
    a = GALLERY[name]
    truth = oracle.rounded(by_eigenvalues(kind, oracle.exact(a)))
    found = host(ours(kind, untraced_place(a)))
    assert found.dtype == a.dtype
    # Either error is one draw of the rounding, times the condition of the problem.
    assert_close(found, truth, 30 * relative_error(KINDS[kind][2](a), truth) + 1e-14)


@every_kind
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("permuted", 1e-13), ("Jordan", 1e-13), ("far from normal", 1e-6), ("below the cut", 1e-13)],
)
def test_hard_derivatives(name, tolerance, kind, untraced_place, rng):
    """Far from normal, a rounding of the entries changes the true derivative by 1e-8."""
    a, (f, more, *_) = GALLERY[name], KINDS[kind]
    da, weight = gaussian(rng, (2, *a.shape), a.dtype)
    truth = oracle.derivative(partial(by_eigenvalues, kind), a, da)
    tangent = pf.pushforward(f, untraced_place(a), untraced_place(da), *more)[1]
    gradient = host(pf.pullback(f, untraced_place(a), *more)[1](untraced_place(weight)))
    assert_close(tangent, truth, tolerance)
    assert abs(inner(gradient, da) - inner(weight, truth)) < tolerance * np.linalg.norm(truth) * 5


def test_the_slope_that_eig_full_misses(untraced_place):
    corner = np.outer([1.0, 0, 0], [0, 1, 0])
    back = pf.pullback(pf.squareroot, untraced_place(np.diag([4.0, 4, 1])))[1]
    assert_close(back(untraced_place(corner)), corner / 4, 1e-15)


@every_kind
@pytest.mark.parametrize(("dtype", "scale"), [(np.complex128, 2.0**800), (np.float32, 2.0**96)])
def test_any_scale(kind, dtype, scale, untraced_place, rng):
    a = (gaussian(rng, (4, 4), dtype) + 5 * np.eye(4)).astype(dtype)
    for factor in scale, 1 / scale:
        truth = KINDS[kind][2](a.astype(complex))
        size = float(KINDS[kind][3](oracle.mp.mpf(factor)))
        truth = truth + size * np.eye(4) if kind == "log" else truth * size
        allowed = np.finfo(dtype).eps * (20 + np.log(scale) * (kind == "power"))
        assert_close(ours(kind, untraced_place(a * factor)), truth, allowed)


@pytest.mark.parametrize("mode", [jax.jacfwd, pytest.param(jax.jacrev, marks=pytest.mark.slow)])
def test_second_derivatives_at_a_jordan_block_reach_the_exponent(mode, jax_place, rng):
    a = np.array([[2, 1, 0], [0, 2, 0], [0, 0, 2]], complex)
    (b, c, weight), f = gaussian(rng, (3, 3, 3), complex), oracle
    # Reverse mode takes the power, whose rule holds that of the logarithm.
    with_power = mode is jax.jacrev

    def loss(t):
        x = a + t[0] * b + t[1] * c
        return inner(weight, pf.power(x, 0.3 + t[1]) if with_power else pf.squareroot(x))

    def truth(t):
        x = f.exact(a) + f.exact(b) * t[0] + f.exact(c) * t[1]
        y = f.power(x, f.mp.mpf(0.3) + t[1]) if with_power else f.squareroot(x)
        return np.array((y * weight.conj()).sum().real)

    unit, zero = np.eye(2), np.zeros(2)
    expected = [[f.second_derivative(truth, zero, x, y) for x in unit] for y in unit]
    assert_close(jax.jit(mode(jax.grad(loss)))(jax_place(zero)), expected, 1e-12)


@pytest.mark.parametrize("wrap", [np.diag, pf.Diagonal])
def test_the_exponent_broadcasts_and_has_a_gradient(wrap):
    w, p = np.array([0.5, 2.0, 0.0]), np.array([2.0, 0.5 + 1j])
    powers = np.exp(np.outer(p, np.log(w[:2])))
    y = pf.power(wrap(w), p)
    found = y.values if wrap is pf.Diagonal else y.diagonal(0, 1, 2)
    # The zero enters as eps, so p log a has a norm of 70, and that many eps for its error.
    assert_close(found, np.pad(powers, [(0, 0), (0, 1)]), 1e-13)
    a_bar, p_bar = pf.pullback(pf.power, (wrap(w[:2]), 2))[1](wrap(np.ones(2)))
    assert_close(*jax.tree.leaves((a_bar, wrap(2 * w[:2]))), 1e-14)
    assert_close(p_bar, w[:2] ** 2 @ np.log(w[:2]), 1e-14)
    # Only the exponent moves, so the zero is harmless.
    moved = pf.pushforward(pf.power, (wrap(w), 2), (None, 1))[1]
    assert_close(jax.tree.leaves(moved)[0].sum(), p_bar, 1e-13)
    with pytest.raises(ValueError, match="p holds NaN"):
        pf.power(wrap(w), np.nan)


def test_a_real_diagonal_to_a_complex_power_under_pytorch(torch_place, torch):
    w, p = np.array([1.0, 2.0]), 0.5 + 1j

    def loss(w):
        return pf.power(pf.Diagonal(w), p).values.real.sum()

    expected = np.diag(p * (p - 1) * w ** (p - 2)).real
    assert_close(torch.func.hessian(loss)(torch_place(w)), expected, 1e-14)


@pytest.mark.parametrize("p", [0, 1, 5, 2.0, -3])
def test_whole_powers_take_any_eigenvalues(p, untraced_place, rng):
    a, da = with_eigenvalues(rng, [2, -1, -1]) + np.eye(3, k=1) / 8, gaussian(rng, (3, 3))
    # The power of [[a, da], [0, a]] holds the value, and beside it the tangent.
    both = np.linalg.matrix_power(np.block([[a, da], [0 * a, a]]), int(p))
    found = host(pf.pushforward(pf.power, untraced_place(a), untraced_place(da), p))
    assert_close(np.hstack(found), both[:3], 1e-14)
    d = pf.Diagonal(untraced_place([2.0, -1.0]))
    assert_close(pf.pushforward(pf.power, d, d, p)[1].values, p * np.array([2.0, -1]) ** p, 1e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("kind", ["root", "power"])
def test_a_singular_matrix_has_a_root_but_no_derivative(kind, dtype, untraced_place, rng):
    (f, more, _, of_number), v = KINDS[kind], isometry(rng, 6, 3, dtype)
    values, exponent = np.array([3.0, 1, 0.5]), more[0] if more else 0.5
    a = untraced_place(((v * values) @ adjoint(v)).astype(dtype))
    root, back = pf.pullback(f, a, *more)
    # Rounding leaves eigenvalues of eps in the null space, and the root is that of those.
    assert_close(root, (v * values**exponent) @ adjoint(v), np.finfo(dtype).eps ** exponent)
    with warns(pf.DegeneracyWarning, "an eigenvalue is zero"):
        assert np.isfinite(host(back(a))).all()
    for padded in np.diag([16.0, 0]), np.zeros((2, 2)):
        found = host(ours(kind, untraced_place(padded)))
        assert found.ravel()[1:].tolist() == [0, 0, 0]
        assert_close(found[0, 0], float(of_number(oracle.mp.mpf(padded[0, 0]))), 1e-14)


@every_kind
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("values", [(-1, -1, 1, 1), (-4, -0.1, 2, 3), (-2, -2, -2, -2)])
def test_negative_eigenvalues_of_a_complex_matrix_lie_above_the_cut(values, dtype, kind, rng):
    v, (f, more, _, of_number) = isometry(rng, 4, 4, dtype), KINDS[kind]
    a = ((v * values) @ adjoint(v)).astype(dtype)
    truth = (v * [complex(of_number(oracle.mp.mpc(w))) for w in values]) @ adjoint(v)
    found, back = pf.pullback(f, a, *more)
    assert_close(found, truth, 200 * np.finfo(dtype).eps)
    with warns(pf.DegeneracyWarning, "jumps"):
        back(a)


@pytest.mark.parametrize("a", [[[-7, 9], [-1, -1]], [[-5, 1], [-1, -3]]])
def test_so_does_a_jordan_block_that_rounding_scatters_across_it(a):
    a = np.array(a, complex)
    root, back = pf.pullback(pf.squareroot, a)
    assert_close(root, 2j * np.eye(2) + (a + 4 * np.eye(2)) / 4j, 1e-14)
    with warns(pf.DegeneracyWarning, "jumps"):
        back(a)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_zeros_of_a_singular_matrix_stay_out_of_the_slope_in_the_exponent(dtype, rng):
    a, p = with_eigenvalues(rng, [3, 2, 0, 0, 0], dtype), dtype(0.05)
    slope = np.trace(pf.pushforward(pf.power, (a, p), (None, dtype(1)))[1])
    assert_close(slope, 3**p * np.log(3) + 2**p * np.log(2), 300 * np.finfo(dtype).eps)


def test_a_large_matrix_is_not_singular_for_its_many_small_values(rng):
    values = np.logspace(0, -5, 200)
    log = pf.logarithm(with_eigenvalues(rng, values, np.float32))
    assert_close(np.trace(log), np.log(values).sum(), 1e-4)


@every_kind
def test_a_batch_in_forward_mode_under_pytorch(kind, torch_place, torch, rng):
    a, da = gaussian(rng, (2, 2, 3, 3)) + 5 * np.eye(3)
    found = torch.func.jvp(partial(ours, kind), (torch_place(a),), (torch_place(da),))[1]
    assert_close(found, pf.pushforward(KINDS[kind][0], a, da, *KINDS[kind][1])[1], 1e-13)


def refusals():
    rng = np.random.default_rng(0)
    for dtype in np.float32, np.float64:
        for values in (3, 2, -1), (1, -1, -1), (3, -2, -2):
            for kind in KINDS:
                yield kind, with_eigenvalues(rng, values, dtype), "negative real axis.*astype"
    yield "root", -np.eye(3), "negative real axis"
    yield "root", pf.Diagonal(np.array([1.0, -1])), "negative real axis"
    yield "log", pf.Diagonal(np.array([1.0, 0])), "singular"
    yield "log", with_eigenvalues(rng, [1, 2, 0]), "singular"
    yield "root", np.eye(3, k=1), "Jordan block"
    turn = isometry(rng, 2, 2)
    yield "root", turn @ np.eye(2, k=1) @ turn.T, "Jordan block"
    yield "power", np.eye(3, k=2), "Jordan"


@pytest.mark.parametrize(("kind", "a", "cause"), list(refusals()))
def test_what_does_not_exist_is_an_error_that_says_why(kind, a, cause, untraced_place):
    with pytest.raises(np.linalg.LinAlgError, match=cause):
        ours(kind, jax.tree.map(untraced_place, a))


@pytest.mark.parametrize("p", [-1, -0.5, 1j])
def test_so_is_the_inverse_of_a_singular_matrix(p):
    with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[1\] of the batch.*singular"):
        pf.power(np.stack([np.eye(2), np.ones((2, 2))]), p)


def test_under_jax_it_is_nan_for_that_matrix_and_a_warning(jax_place, rng):
    good = [GALLERY["far from normal"], GALLERY["a cycle"], np.diag([4.0, 1, 1, 1, 0])]
    a = np.stack([*good, with_eigenvalues(rng, [3, 2, 1, -1, -1]), np.full((5, 5), np.nan)])
    with recorded() as found:
        roots = host(jax.vmap(pf.squareroot)(jax_place(a)))
    assert ["negative real axis" in str(w.message) for w in found] == [True]
    assert np.isnan(roots[3:]).all()
    for root, matrix in zip(roots, good, strict=False):
        assert_close(root, pf.squareroot(matrix), 1e-7)


def test_a_diagonal_warns_only_where_its_derivative_meets_a_zero():
    d = pf.Diagonal(jnp.array([4.0, 0.0]))
    assert jax.grad(lambda d: pf.squareroot(d).values[0])(d).values.tolist() == [0.25, 0]
    with warns(pf.DegeneracyWarning, "an eigenvalue is zero"):
        jax.grad(lambda d: pf.squareroot(d).values[1])(d)
    assert_close(pf.squareroot(pf.Diagonal(np.array([-4 + 0j]).conj())).values, [2j], 1e-15)


def test_bad_exponents():
    with pytest.raises(ValueError, match=r"p must broadcast with the batch \(2,\)"):
        pf.power(np.ones((2, 1, 1)), np.ones(3))
    with pytest.raises(TypeError, match="power: p: expected"):
        pf.power(np.eye(2), "half")
