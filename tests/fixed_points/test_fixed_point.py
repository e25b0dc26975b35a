"""Implicit derivatives of small maps against closed forms, and what goes wrong with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.support.helpers import assert_close, gaussian, recorded, slope, warns, with_eigenvalues
from tests.support.places import JAX_CPU, TORCH_CPU, host
from tests.torch.support import MODES, by_backward, by_dual_numbers, by_grad, by_jvp

A, B = np.random.default_rng(0).normal(size=(2, 40, 40, 2)) @ [1, 1j] / 40


def antilinear(x, t, a):
    """A contraction that is linear only over the real numbers, with a counter beside it."""
    return {
        "z": (a @ x["z"]).conj() + 0.1 * t * x["z"] / (1 + abs(x["z"]) ** 2) + t**2,
        "n": x["n"] + 1,
    }


def by_iterating(t):
    x = {"z": np.zeros(40, complex), "n": 0}
    for _ in range(60):
        x = antilinear(x, t, A)
    return (B[0] * x["z"]).real.sum()


def loss(t, put):
    start = {"z": put(np.zeros(40, complex)), "n": put(0)}
    x, _ = pf.fixed_point(lambda x, t: antilinear(x, t, put(A)), start, t)
    return (put(B[0]) * x["z"]).real.sum()


def derivative(t):
    return slope(by_iterating, t, 1.0, 1e-3)


def test_the_value_and_the_info(place):
    x, info = pf.fixed_point(
        lambda x, a: (x + a / x) / 2, place(np.ones(3, "float32")), place(np.float32(9))
    )
    assert host(x).tolist() == [3, 3, 3] and x.dtype == place(np.float32(0)).dtype
    assert info.converged and 4 <= int(info.steps) <= 8 and float(info.residual) < 1e-6
    x, info = pf.fixed_point(lambda x, _: x / 2 + 1, place(0.0), None, tol=1e-3)
    assert int(info.steps) == 10 and float(x) == 2 - 2**-9


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.slow
def test_jax_to_second_order_under_vmap(outer, inner, jax_place):
    def first(t):
        return inner(loss)(t, jnp.asarray)

    found = jax.jit(jax.vmap(lambda t: (first(t), outer(first)(t))))(jax_place([0.5, 1.0]))
    expected = [(derivative(t), slope(derivative, t, 1.0, 1e-3)) for t in (0.5, 1.0)]
    assert_close(found, np.transpose(expected), 1e-8)


def test_jax_reaches_a_closure_inside_a_scan_and_start_gets_nothing():
    def fourth_root(a, start):
        def root(a, _):
            return pf.fixed_point(lambda x, _: (x + a / x) / 2, start, None).x, None

        return jax.lax.scan(root, a, length=2)[0]

    assert_close(jax.grad(fourth_root, (0, 1))(16.0, 1.0), (1 / 32, 0.0), 1e-10)
    assert_close(jax.grad(jax.grad(fourth_root))(16.0, 1.0), -3 / 2048, 1e-9)


def test_the_memory_does_not_grow_with_the_steps():
    def memory(steps):
        def total(a):
            return pf.fixed_point(
                lambda x, a: jnp.tanh(a * x + 1), 0 * a, a, max_steps=steps
            ).x.sum()

        return (
            jax.jit(jax.grad(total))
            .lower(np.ones(1000))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert memory(10_000) == memory(100) < 200 * 8000


@pytest.mark.parametrize("mode", [by_backward, by_dual_numbers, by_grad, by_jvp])
def test_pytorch_to_first_order(mode, torch_place):
    assert_close(mode(lambda t: loss(t, torch_place))(torch_place(0.5)), derivative(0.5), 1e-9)


@pytest.mark.parametrize("mode", MODES)
def test_pytorch_to_second_order(mode, torch_place):
    found = MODES[mode](lambda t: loss(t, torch_place))(torch_place(0.5))
    assert_close(found, slope(derivative, 0.5, 1.0, 1e-3), 1e-8)


def test_pytorch_under_vmap_and_what_it_refuses(torch_place, torch):
    found = torch.func.vmap(by_grad(lambda t: loss(t, torch_place)))(torch_place([0.5, 1.0]))
    assert_close(found, [derivative(0.5), derivative(1.0)], 1e-9)
    a, total = torch_place(4.0).requires_grad_(), 0
    with pytest.raises(ValueError, match="put that tensor among the params"):
        pf.fixed_point(lambda x, _: (x + a / x) / 2, torch_place(1.0), None)
    for c in 1, 2:
        total = total + pf.fixed_point(lambda x, a: (x + c * a / x) / 2, torch_place(1.0), a).x  # noqa: B023
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        total.backward()


def power_step(p, a, align=True):
    """Towards the leading invariant subspace."""
    return pf.left_orth(a @ p, align=p if align else None).v


@pytest.fixture
def subspace(rng):
    return (
        with_eigenvalues(rng, [-3, 2, 2, 1, 0.5, 0.1]),
        gaussian(rng, (6, 3)),
        gaussian(rng, (6, 6)),
    )


def gradient_by(place, f, a):
    return (by_backward(f) if place.torch else jax.jit(jax.grad(f)))(place(a))


@pytest.fixture(
    params=[JAX_CPU, pytest.param(TORCH_CPU, marks=pytest.mark.torch)], ids=["jax", "torch"]
)
def differentiating(request):
    return request.param


@pytest.mark.parametrize("tol", [None, 1e-4])
def test_the_checks_run_once_and_allow_for_the_residual(tol, differentiating, subspace):
    a, start, w = subspace

    def found(a, contracts):
        p = pf.fixed_point(power_step, differentiating(start), a, tol=tol).x
        return (differentiating(w) * (p @ p.T if contracts else p @ differentiating(start).T)).sum()

    (p, _, _), back = pf.pullback(pf.eigh_subspace, a, 3)
    gradient = host(gradient_by(differentiating, lambda a: found(a, True), a))
    assert_close(
        (gradient + gradient.T) / 2, back(((w + w.T) @ p, None, None)), 10 * (tol or 1e-10)
    )
    with pf.diagnostics() as raised:
        gradient_by(differentiating, lambda a: found(a, False), a)
    assert [(entry.kind, entry.count) for entry in raised] == [("bond_basis", 1)]


def test_forward_mode_checks_the_whole_tangent():
    def top(t):
        def step(x, t):
            return t * jnp.array([1.0, -1]), pf.eigh_vals(jnp.eye(2) + jnp.diag(x[0]))

        return pf.fixed_point(step, (jnp.zeros(2), jnp.zeros(2)), t).x[1][0]

    for mode in jax.jacfwd, jax.grad:
        with warns(pf.DegeneracyWarning, "repeated values"):
            jax.jit(mode(top))(0.0)


def test_a_wandering_gauge_is_named_and_a_slow_iteration_is_not(place, subspace):
    a, start, _ = map(place, subspace)
    with warns(pf.ConvergenceWarning, "The gauge looks like the cause"):
        info = pf.fixed_point(lambda p, a: power_step(p, a, False), start, a, max_steps=80).info
    assert not info.converged and info.steps == 80
    causes = {"Raise max_steps": lambda x, _: 0.99 * x + 1, "gave NaN": lambda x, _: x * np.nan}
    for cause, step in causes.items():
        with warns(pf.ConvergenceWarning, cause):
            pf.fixed_point(step, start, None, max_steps=50)


def test_a_derivative_that_does_not_exist_or_is_not_found_is_loud(differentiating):
    def neutral(t):
        return pf.fixed_point(lambda x, t: x + t, differentiating(np.ones(3)), t).x.sum()

    def slow(t):
        rates = differentiating(np.linspace(0, 0.999, 50))
        return pf.fixed_point(
            lambda x, t: rates * x + t, 0 * rates + 1 / (1 - rates), t, max_steps=8
        ).x.sum()

    with warns(pf.ConvergenceWarning, "leaves some direction unchanged"):
        gradient_by(differentiating, neutral, 0.0)
    with warns(pf.ConvergenceWarning, "for the derivative stopped"):
        gradient_by(differentiating, slow, 1.0)


@pytest.mark.parametrize(
    ("step", "start", "keywords", "message"),
    [
        (lambda x, _: x[1:], np.ones(3), {}, "must keep the structure"),
        (lambda x, _: 1j * x, np.ones(3), {}, "complex128"),
        (lambda x, _: (x,), np.ones(3), {}, "must keep the structure"),
        (lambda x, _: x, np.arange(3), {}, "no floating-point array"),
        (lambda x, _: x, "x", {}, "pytree of arrays"),
        (None, 1.0, {}, "must be functions"),
        (lambda x, _: x, 1.0, {"max_steps": 0}, "positive integer"),
        (lambda x, _: x, 1.0, {"tol": -1}, "not negative"),
        (lambda x, _: x, 1.0, {"watch": lambda x: ()}, "no floating-point array"),
    ],
)
def test_bad_input(step, start, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pf.fixed_point(step, start, None, **keywords)


def test_a_whole_result_can_be_carried(rng):
    a = jnp.asarray(with_eigenvalues(rng, [3, 2, 2, 1]))

    def kept(a):
        start = pf.eigh_subspace(a, 3)
        return pf.fixed_point(
            lambda last, a: pf.eigh_subspace(a, 3, align=last), start, a
        ).x.b.trace()

    with recorded() as found:
        gradient = jax.jit(jax.grad(kept))(a)
    p = np.linalg.eigh(a)[1][:, 1:]
    assert not found
    assert_close(gradient, p @ p.T, 1e-12)


def test_a_slow_iteration_is_not_taken_for_rounding():
    def step(x, rate):
        return x + (1.5 - x) * np.float32(1 - rate)

    x, info = pf.fixed_point(step, np.float32(1), 0.9995, max_steps=50000)
    # A step below half an eps is lost, so it cannot come nearer than that over 1 − rate.
    assert info.converged and abs(x - 1.5) < 3e-4
    with warns(pf.ConvergenceWarning, "Raise max_steps"):
        pf.fixed_point(step, np.float32(1), 0.99, max_steps=300)


@pytest.mark.parametrize("tol", [None, 1e-7])
def test_a_large_part_of_the_state_does_not_hide_a_small_one(tol):
    start = np.float32(1e4), np.float32(1)
    x, _ = pf.fixed_point(
        lambda x, a: (x[0], x[1] + (a - x[1] ** 2) / 20), start, np.float32(2), tol=tol
    )
    assert abs(x[1] - 2**0.5) < 1e-4


def test_nor_is_a_steady_push_of_that_size_followed_for_ever():
    info = pf.fixed_point(lambda x, _: x + 1e-11, np.ones(2), None).info
    assert info.converged and info.steps < 30


def test_zero_is_a_fixed_point_like_any_other():
    x, info = pf.fixed_point(lambda x, _: np.tanh(0.8 * x), np.ones(2), None)
    assert info.converged and abs(x).max() < 1e-20


def test_a_random_key_is_carried_along():
    def root(a):
        start = jnp.ones(()), jax.random.key(0)
        return pf.fixed_point(lambda x, a: ((x[0] + a / x[0]) / 2, x[1]), start, a).x[0]

    assert abs(jax.grad(root)(4.0) - 0.25) < 1e-12


def test_pytorch_sees_a_closure_that_only_the_last_steps_use(torch_place):
    start, a = torch_place(np.ones(())), torch_place(np.array(4.0)).requires_grad_()
    with pytest.raises(ValueError, match="among the params"):
        pf.fixed_point(lambda x, b: (x + (b if x < 1.5 else a) / x) / 2, start, 1 * a)


def test_a_parameter_may_be_infinite(torch_place):
    start, p = torch_place(np.ones(())), torch_place(np.array([np.inf, 4])).requires_grad_()
    x, _ = pf.fixed_point(lambda x, p: (x + p[1] / x) / 2 + (-p[0]).exp(), start, p)
    x.backward()
    assert_close(p.grad, [0, 0.25], 1e-12)
