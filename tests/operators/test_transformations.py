"""Operators under JAX and PyTorch: both modes, second order, `jit` and `vmap`."""

import re

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax.experimental import sparse

import pyfactor as pf
from tests.operators.support import EIG, FORMS, LOWEST, SVD, graded_halves, named, noise_like
from tests.support.helpers import adjoint, assert_close, gaussian, inner, slope, warns
from tests.support.places import host
from tests.torch.support import MODES


def line(form, rng, dtype, n=70):
    """A matrix, a direction and a weight, and the first two derivatives of the loss there."""
    a = form.matrix(rng, n, dtype, (3, 2, 1.5) if form.kind == "eig" else (2, 2, 1.5))
    da, w = noise_like(rng, a), gaussian(rng, a.shape, dtype)
    da = da + adjoint(da) if form.kind == "eigh" else da

    def first(t):
        return slope(lambda t: inner(w, form.reference(a + t * da)), t, 1.0, 1e-3)

    return (a, da, w), first(0.0), slope(first, 0.0, 1.0, 1e-3)


@pytest.mark.parametrize(
    ("form", "dtype"), [(SVD, complex), (LOWEST, float), (EIG, float)], ids=named
)
@pytest.mark.slow
def test_jax_reaches_what_apply_closes_over_to_second_order(form, dtype, jax_place, rng):
    arrays, first, second = line(form, rng, dtype)

    def loss(t, a, da, w):
        moved = pf.Operator(lambda x: a @ x + t * (da @ x), shape=a.shape, dtype=a.dtype)
        return (w.conj() * form.kept(moved)).real.sum()

    both = jax.jit(lambda t, *xs: jax.jvp(lambda t: jax.grad(loss)(t, *xs), (t,), (1.0,)))
    assert_close(both(0.0, *map(jax_place, arrays)), (first, second), 1e-6)


def test_vmap_over_parameters_and_reverse_mode_twice(jax_place):
    n, fields = 64, jax_place([0.5, 2.0])

    def energy(field):
        """A ring whose sites alternate between ±field: the energy is −√(4 + field²)."""

        def apply(x, params):
            return (
                params["signs"][:, None] * params["field"] * x
                + jnp.roll(x, 1, 0)
                + jnp.roll(x, -1, 0)
            )

        params = {"field": field, "signs": (-1) ** jnp.arange(n)}
        h = pf.Operator(apply, params, shape=(n, n), dtype=float)
        return pf.eigh_trunc(h, pf.truncrank(1, "smallest")).w[0]

    found = jax.jit(jax.vmap(jax.grad(jax.grad(energy))))(fields)
    assert_close(found, -4 / (4 + host(fields) ** 2) ** 1.5, 1e-11)


def test_projectors_under_jit_keep_their_small_values_and_form_no_large_array(jax_place, rng):
    values = np.array([1, 1e-10, 1e-10, 1e-20, 1e-22, 1e-24])
    a, b = graded_halves(rng, 53, values)
    a, b, w = (
        np.concatenate([a, 0 * a]),
        np.concatenate([b, 0 * b, 0 * b], axis=1),
        gaussian(rng, (53, 53)),
    )

    def loss(a, b):
        p, q, info = pf.oblique_projectors(a, b, 4)
        return jnp.sum(w * (p @ q)), jax.lax.stop_gradient(info.values)

    program = jax.jit(jax.grad(loss, has_aux=True)).lower(jax_place(a), jax_place(b)).compile()
    gradient, found = host(program(jax_place(a), jax_place(b)))
    assert abs(found / values[:4] - 1).max() < 1e-4
    assert not re.search(r"\[(106,159|159,106)\]", program.as_text())
    (p, q, _), back = pf.pullback(pf.oblique_projectors, (a, b), 4)
    assert_close(gradient, back((w @ q.T, p.T @ w, None))[0], 1e-4)


def test_bcoo_and_lineax_are_taken_as_they_are(rng):
    a = SVD.matrix(rng, 7, float)
    u, s, vh = np.linalg.svd(a)

    def norm(a):
        return pf.svd_trunc(a, 1).s[0]

    value, gradient = jax.jit(jax.value_and_grad(norm, allow_int=True))(sparse.BCOO.fromdense(a))
    assert_close(value, s[0], 1e-14)
    assert_close(gradient.data, np.outer(u[:, 0], vh[0]).ravel(), 1e-13)
    halves = [jax.ShapeDtypeStruct((n,), float) for n in (5, 7)]

    def by_lineax(a):
        return norm(lineax.FunctionLinearOperator(lambda x: a @ jnp.concatenate(x), halves))

    assert_close(jax.jit(jax.grad(by_lineax))(a), np.outer(u[:, 0], vh[0]), 1e-13)


def test_a_traced_flaw_is_nan_and_a_warning():
    def lowest(a):
        return pf.eigh_trunc(pf.Operator(lambda x: a @ x, shape=(4, 4), dtype=float), 1).w[0]

    a = jnp.stack([jnp.diag(jnp.arange(4.0)), jnp.tri(4)])
    with warns(pf.PyfactorWarning, "not Hermitian"):
        good, bad = jax.jit(jax.vmap(lowest))(a)
    assert good == 3 and np.isnan(bad)
    with pytest.raises(ValueError, match="not Hermitian"):
        lowest(a[1])


@pytest.mark.parametrize("form", FORMS, ids=named)
@pytest.mark.parametrize(
    ("mode", "dtype"), [("double backward", complex), ("hessian", float), ("jvp twice", float)]
)
def test_pytorch_reaches_the_params_to_second_order(form, mode, dtype, torch_place, rng):
    arrays, _, second = line(form, rng, dtype, n=40)
    a, da, w = map(torch_place, arrays)

    def loss(t):
        moved = pf.Operator(lambda x, t: a @ x + t * (da @ x), t, shape=a.shape, dtype=a.dtype)
        return (w.conj() * form.kept(moved)).real.sum()

    assert_close(MODES[mode](loss)(torch_place(0.0)), second, 1e-6)


def test_gradcheck_and_vmap_of_projectors(torch_place, torch, rng):
    a, b = (
        torch_place(x).requires_grad_()
        for x in graded_halves(rng, 14, 0.7 ** np.arange(14), complex)
    )

    def projector(a, b):
        p, q, info = pf.oblique_projectors(pf.Product(a, b), b, 2)
        return p @ q * info.error

    assert torch.autograd.gradcheck(projector, (a, b), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(projector, (a, b), fast_mode=True)
    mapped = torch.func.vmap(projector, (0, None))(torch.stack([a, b]), b)
    assert_close(mapped[1], projector(b, b), 1e-12)


def test_pytorch_refuses_a_gradient_that_it_would_lose(torch_place):
    d = torch_place(np.arange(30.0)[:, None]).requires_grad_()
    closure = pf.Operator(lambda x: d * x, shape=(30, 30), dtype=d.dtype, like=d)
    with pytest.raises(ValueError, match="put that tensor among the params"):
        pf.eigh_trunc(closure, 1)


def test_a_function_that_has_changed_by_the_time_of_backward_is_an_error(torch_place):
    d, total = torch_place(np.arange(30.0)[:, None]).requires_grad_(), 0
    for factor in 1, 2:
        a = pf.Operator(lambda x, d: factor * d * x, d, shape=(30, 30), dtype=d.dtype)  # noqa: B023
        total = total + pf.eigh_trunc(a, 1).w[0]
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        total.backward()
