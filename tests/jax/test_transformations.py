"""JAX's transformations, alone and nested, against finite differences of the plain function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pyfactor as pf
from pyfactor._algorithms.maps import formed
from pyfactor._rules.svd.vectors import SvdRule
from tests.support.helpers import adjoint, assert_close, gaussian, inner, recorded, warns
from tests.support.places import host


def _qr(a):
    q, r = pf.qr_compact(a)
    return (q * r[:1, :3]) @ r


def _svd(a):
    u, s, vh = pf.svd_compact(a)
    return (u * s[None] ** 2) @ vh


def _split(a):
    left, right, info = pf.svd_split(a, 2)
    return left @ right * info.error


def _subspace(a):
    p, b, _ = pf.eigh_subspace(a[:, :3], 2)
    return p @ b @ adjoint(p) @ a


def _eig(a):
    w, v, _ = pf.eig_trunc(a[:, :3], 1)
    return (v * w[None]) @ adjoint(v) @ a


def _values(a):
    return a * pf.svd_vals(a)[:, None]


def _function(a):
    return pf.eigh_function(a[:, :3], lambda x: x**3, derivative=lambda x: 3 * x**2) @ a


def _triangular(a):
    return pf.solve_triangular(a[:, :3], a, lower=True)


def named(*maps):
    return pytest.mark.parametrize("step", maps, ids=lambda f: f.__name__[1:])


def scanned(step):
    return lambda a: lax.scan(lambda x, _: (step(x), None), a, length=1)[0]


def mapped(step):
    return lambda a: jax.vmap(step, 1, 2)(jnp.stack([2 * a, a], 1))[..., 1]


def branched(step):
    return lambda a: lax.cond(a[0, 0].real < 100, step, lambda x: x, a)


class Curve:
    """`⟨W, step(A + t B)⟩` for a wide complex matrix, with derivatives from its NumPy values."""

    def __init__(self, rng, step):
        self.a, self.b, self.w = gaussian(rng, (3, 3, 4), np.complex128)
        h = 2e-3
        values = np.array([self.through(step)(t) for t in h * np.arange(-3, 4)])
        self.slope = values @ [-1, 9, -45, 0, 45, -9, 1] / (60 * h)
        self.curvature = values @ [2, -27, 270, -490, 270, -27, 2] / (180 * h**2)

    def through(self, step):
        return lambda t: inner(self.w, step(self.a + t * self.b))


def forward(f):
    return lambda t: jax.jvp(f, (t,), (1.0,))[1]


@pytest.mark.parametrize("wrap", [scanned, mapped, branched, jax.checkpoint])
@pytest.mark.parametrize("mode", [jax.grad, forward])
def test_first_derivatives(mode, wrap, jax_place, rng):
    curve = Curve(rng, _svd)
    assert_close(jax.jit(mode(curve.through(wrap(_svd))))(jax_place(0.0)), curve.slope, 1e-9)


@pytest.mark.parametrize(
    ("outer", "inner_mode", "wrap"),
    [
        (forward, forward, scanned),
        (jax.grad, forward, scanned),
        (forward, jax.grad, mapped),
        (jax.grad, jax.grad, mapped),
        (forward, jax.grad, jax.checkpoint),
        (jax.grad, jax.grad, jax.checkpoint),
        (jax.grad, jax.grad, branched),
    ],
)
def test_second_derivatives(outer, inner_mode, wrap, jax_place, rng):
    curve = Curve(rng, _qr)
    second = jax.jit(outer(inner_mode(curve.through(wrap(_qr)))))
    assert_close(second(jax_place(0.0)), curve.curvature, 1e-7)


@named(_svd, _split, _subspace, _eig, _values, _function, _triangular)
def test_second_derivatives_keep_the_rule_inside_a_scan(step, jax_place, rng):
    curve = Curve(rng, step)
    second = jax.jit(jax.grad(jax.grad(curve.through(scanned(step)))))
    assert_close(second(jax_place(0.0)), curve.curvature, 1e-7)


def test_a_scan_keeps_the_rule_of_a_call_that_only_the_outer_derivative_reaches(rng):
    curve = Curve(rng, _values)

    def loss(t, factor):
        return curve.through(scanned(lambda a: _values(a) * factor))(t)

    assert_close(jax.jit(jax.grad(jax.grad(loss, 1)))(0.0, 1.0), curve.slope, 1e-9)


def test_a_third_derivative_in_a_scan_is_right_or_refused():
    a, b = np.diag([1.0, 2.0]), np.array([[1.0, 1.0], [1.0, -1.0]])

    def third(step):
        trace = lambda t: scanned(step)(a + t * b).trace()  # noqa: E731
        return jax.jit(jax.grad(jax.grad(jax.grad(trace))))(0.0)

    def fourth_power(x):
        return jnp.diag(pf.eigh_vals(x) ** 4)

    assert_close(third(fourth_power), 24 * np.trace(a @ b @ b @ b), 1e-12)
    with pytest.raises(NotImplementedError, match="up to second order"):
        third(lambda x: pf.eigh_function(x, lambda w: w**4))


def test_the_hessian_of_a_log_determinant(jax_place, rng):
    a = gaussian(rng, (3, 3))
    hessian = jax.jit(jax.hessian(lambda x: jnp.log(pf.svd_vals(x)).sum()))(jax_place(a))
    inverse = np.linalg.inv(a)
    assert_close(hessian, -np.einsum("jk,li->ijkl", inverse, inverse), 1e-12)


def test_jacobians_and_linearize_agree_without_jit(rng):
    a, da = gaussian(rng, (2, 3, 4))
    expected = (_svd(a + 1e-6 * da) - _svd(a - 1e-6 * da)) / 2e-6
    for jacobian in jax.jacfwd, jax.jacrev:
        assert_close(np.tensordot(jacobian(_svd)(a), da), expected, 1e-8)
    assert_close(jax.linearize(_svd, a)[1](da), expected, 1e-8)


def test_vmap_of_grad_is_the_gradient_of_the_batch(jax_place, rng):
    a, w = gaussian(rng, (2, 2, 3, 3, 4), np.complex128)
    gradient = jax.grad(lambda x, w: (_split(x) * w.conj()).real.sum())
    gradients = host(jax.jit(jax.vmap(jax.vmap(gradient)))(jax_place(a), w))
    da = gaussian(rng, (3, 4), np.complex128)
    slope = inner(w[1, 2], _split(a[1, 2] + 1e-6 * da) - _split(a[1, 2] - 1e-6 * da)) / 2e-6
    assert_close(inner(gradients[1, 2].conj(), da), slope, 1e-7)


@pytest.mark.parametrize(("mode", "ran"), [(jax.grad, "pull"), (jax.jacfwd, "push")])
def test_each_mode_runs_its_own_hand_written_rule(mode, ran, monkeypatch):
    original = getattr(SvdRule, ran)

    def tripled(*args):
        arrays, check = original(*args)
        return jax.tree.map(lambda x: 3 * x, formed(arrays)), check

    monkeypatch.setattr(SvdRule, ran, tripled)
    # A tolerance of its own keeps the altered rule out of the other tests' caches.
    tol = {"pull": 3.125e-8, "push": 4.125e-8}[ran]
    gradient = mode(lambda a: pf.svd_compact(a, gauge_tol=tol).s.sum())(
        jnp.diag(jnp.array([2.0, 1.0]))
    )
    assert_close(gradient, 3 * np.eye(2), 1e-14)


def _phase_dependent(a):
    return pf.svd_compact(a, fixgauge=False).u.real.sum()


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        lambda f: jax.jit(jax.vmap(jax.grad(f))),
        lambda f: jax.jit(jax.grad(lambda a: lax.map(jax.checkpoint(f), a).sum())),
    ],
    ids=["eager", "vmap", "scan"],
)
def test_a_gauge_warning_gets_through(transform, jax_place, rng):
    a = jax_place(gaussian(rng, (2, 3, 3), np.complex128))
    with warns(pf.GaugeWarning, "svd_compact: the loss depends on the phase"):
        jax.block_until_ready(transform(_phase_dependent)(a))


def test_jit_notices_a_block_of_options(rng):
    a, gradient = gaussian(rng, (3, 3), np.complex128), jax.jit(jax.grad(_phase_dependent))
    with pf.options(gauge_tol=0), recorded() as found:
        gradient(a)
    assert not found
    with warns(pf.GaugeWarning):
        gradient(a)


def test_blocks_of_options_nest_and_a_keyword_wins(rng):
    a = gaussian(rng, (3, 3), np.complex128)

    def is_fixed(**options):
        u = pf.svd_compact(a, **options).u
        return not np.take_along_axis(u, abs(u).argmax(axis=0)[None], 0).imag.any()

    with pf.options(fixgauge=False):
        with pf.options(alg="cholesky"):
            assert not is_fixed() and is_fixed(fixgauge=True)
        with pf.options(fixgauge=True):
            assert is_fixed()
    assert is_fixed()
