"""Every pullback and pushforward is a linear map that JAX can transpose, with the checks on."""

from functools import partial

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import bicgstab, cg, gmres

import pyfactor as pf
from tests.support.functions import BY_NAME, call_on, every_function
from tests.support.helpers import assert_close, gaussian, inner, slope, warns
from tests.support.places import JAX_CPU, host
from tests.support.views import View


def transposed(f, like, times=1):
    """`like` is an argument of `f`."""
    for _ in range(times):
        f, like = partial(_first, jax.linear_transpose(f, like)), jax.eval_shape(f, like)
    return f


def _first(f, x):
    return f(x)[0]


def pullback_of(f, a):
    return partial(_first, jax.vjp(f, a)[1])


def by_lineax(solver):
    def solve(operator, b):
        operator = lineax.FunctionLinearOperator(operator, jax.eval_shape(lambda: b))
        return lineax.linear_solve(operator, b, solver).value

    return solve


def by_neumann_series(operator, b):
    def series(operator, b):
        return lax.fori_loop(0, 40, lambda _, x: x + b - operator(x), b)

    return lax.custom_linear_solve(operator, b, series, series)


SOLVERS = {
    "gmres": lambda operator, b: gmres(operator, b, tol=1e-13, solve_method="incremental")[0],
    "bicgstab": lambda operator, b: bicgstab(operator, b, tol=1e-13)[0],
    "custom_linear_solve": by_neumann_series,
    "lineax": by_lineax(lineax.GMRES(rtol=1e-13, atol=1e-13)),
}


def first_view(name, place=JAX_CPU):
    """A function of the table, as a map to one array, and a complex matrix for it."""
    function, rng = BY_NAME[name], np.random.default_rng(3)
    tall = name.startswith(("qr", "left"))
    a = gaussian(rng, (3, 3) if function.square else (4, 3) if tall else (3, 4), complex)
    view = View(function.views[0], (1,) * (2 if function.truncated else 3))
    return call_on(place, name), view, a


@every_function
@pytest.mark.slow
def test_the_transpose_of_a_pullback_is_the_pushforward(name, jax_place, rng):
    call, view, a = first_view(name, jax_place)
    da = gaussian(rng, a.shape, complex)

    @jax.jit
    def pushed(a, da):
        f = lambda x: view(call(x))  # noqa: E731
        return transposed(pullback_of(f, a), f(a), times=3)(da)

    assert_close(pushed(jax_place(a), jax_place(da)), call.tangent(view, a, da), 1e-11)


@every_function
@pytest.mark.slow
def test_each_solver_takes_each_derivative(name):
    # The solvers fail, if they do, while they trace. The next tests run them.
    call, view, a = first_view(name)

    def solutions(a):
        def f(x):
            return view(call(x))

        (out, by_hand), forth = call.pullback(a), jax.linearize(f, a)[1]

        def operator(x):
            moved = call.pushforward(a, x)[1]
            by_jax = transposed(forth, a)(forth(x))
            return by_jax + by_hand(view.cotangents(out, view.tangent(out, moved)))

        # Each solver transposes its operator, which is traced just once for them all.
        operator = jax.jit(operator)
        return [solve(operator, a) for solve in SOLVERS.values()]

    assert {x.shape for x in jax.eval_shape(solutions, a)} == {a.shape}


def truncation(a):
    left, right, _ = pf.svd_split(a, 2)
    return left @ right


@pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
def test_the_adjoint_equation_of_a_fixed_point(solve, jax_place, rng):
    a, b = np.eye(3, 4) * [3, 2, 0.5, 0] + 0.1 * gaussian(rng, (3, 4)), gaussian(rng, (3, 4))
    jacobian = np.array(
        [slope(truncation, a, unit.reshape(a.shape)).ravel() for unit in np.eye(a.size)]
    )
    expected = np.linalg.solve(np.eye(a.size) - 0.2 * jacobian, b.ravel()).reshape(a.shape)

    @jax.jit
    def adjoint_state(a, b):
        back = pullback_of(truncation, a)
        return solve(lambda x: x - 0.2 * back(x), b)

    assert_close(adjoint_state(jax_place(a), jax_place(b)), expected, 1e-9)


def test_the_solution_of_such_an_equation_has_a_gradient(rng):
    a, b = np.eye(3, 4) * [3, 2, 0.5, 0] + 0.1 * gaussian(rng, (3, 4)), gaussian(rng, (3, 4))

    def loss(qr, a):
        back = pullback_of(lambda x: qr(x)[1] ** 2, a)
        return inner(b, by_neumann_series(lambda x: x - 0.02 * back(x), b))

    ours, theirs = (
        jax.jit(jax.grad(partial(loss, qr)))(a) for qr in (pf.qr_compact, jnp.linalg.qr)
    )
    assert_close(ours, theirs, 1e-10)


def test_a_newton_step_by_conjugate_gradients(rng):
    a, b = gaussian(rng, (2, 3, 3))

    def step(qr, a):
        def loss(x):
            return (abs(qr(x)[1]) ** 2 * b).sum() + 20 * (x**2).sum()

        gradient, hessian = jax.linearize(jax.grad(loss), a)
        return cg(transposed(hessian, a), gradient, tol=1e-13)[0]

    ours, theirs = (jax.jit(partial(step, qr))(a) for qr in (pf.qr_compact, jnp.linalg.qr))
    assert_close(ours, theirs, 1e-10)


def test_a_transposed_map_still_checks_what_it_is_given(jax_place):
    a, weight = jax_place(np.eye(2)), jax_place(np.diag([1.0, 2.0]))
    back = pullback_of(pf.svd_vals, a)
    with warns(pf.DegeneracyWarning, "the tangent splits"):
        host(transposed(back, jnp.ones(2))(weight))
    with warns(pf.DegeneracyWarning, "the loss uses repeated values"):
        host(transposed(back, jnp.ones(2), times=2)(weight.diagonal()))


def test_the_checks_of_a_pencil_run_when_only_b_moves():
    with warns(pf.DegeneracyWarning, "repeated values"):
        jax.grad(lambda b: pf.gen_eig_vals(jnp.eye(2), b)[0].real)(jnp.eye(2))


def test_the_derivative_of_a_linear_map_in_its_argument_is_checked():
    """At zero the argument itself shows nothing, so the checks must see its tangent."""
    weight, zero = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.zeros((2, 2))

    def rebuilt(a):
        u, s, vh = pf.svd_compact(a)
        return (u * s[None]) @ vh

    def derivatives(a):
        back, push = jax.vjp(rebuilt, a)[1], jax.linearize(rebuilt, a)[1]
        yield lambda: jax.jvp(back, (zero,), (weight,))[1][0]
        yield lambda: jax.jvp(push, (zero,), (weight,))[1]
        yield lambda: jax.grad(lambda t: jnp.vdot(weight, push(t)))(zero)

    for derivative in derivatives(jnp.diag(jnp.array([2.0, 1.0]))):
        assert_close(derivative(), weight, 1e-14)
    for derivative in derivatives(jnp.eye(2)):
        with warns(pf.DegeneracyWarning, "repeated values"):
            derivative()
