"""CTMRG at symmetric states: it converges entry by entry, and its gradient is right and silent."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.support.helpers import assert_close, gaussian, inner, slope

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))

import ctmrg
import generic_ctmrg
import heisenberg_ipeps as heisenberg
import ising


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def resonating():
    """The RVB tensor: each leg is a spin ½ or a hole, and one of them holds the site's spin."""
    a = np.zeros((2, 3, 3, 3, 3))
    a[0, 0, 2, 2, 2] = a[1, 1, 2, 2, 2] = 1
    return heisenberg.symmetrized(a)


def ordered():
    """A Néel state with U(1) symmetry: the spin is flipped if one leg is in its charged state."""
    spin, *legs = np.indices((2, 3, 3, 3, 3))
    a = 0.5 * np.random.default_rng(0).normal(size=spin.shape)
    a[0, 0, 0, 0, 0] = 1
    return heisenberg.symmetrized(a * (sum(leg == 1 for leg in legs) == spin))


def tilted_energy(a, env):
    """A field on the two measured spins. Without it, the RVB state is stationary."""
    return heisenberg.measured(np.reshape([1.2, 0.8], (2, 1, 1, 1, 1)) * a, env)


@jax.jit
def energy_and_gradient(a):
    def energy(a):
        a = heisenberg.symmetrized(a)
        found = ctmrg.converged(heisenberg.double_layer(a, a), heisenberg.open_boundary(3, 24))
        return tilted_energy(a, found.x), found

    return jax.value_and_grad(energy, has_aux=True)(a)


@pytest.mark.parametrize("state", [resonating, ordered], ids=["SU(2)", "U(1)"])
@pytest.mark.slow
def test_a_symmetric_state(state, jax_place, rng):
    a = state()
    (_, (env, info)), gradient = energy_and_gradient(jax_place(a))
    values = abs(np.linalg.eigvalsh(env.corner))
    values = np.sort(values[values > 0])
    assert info.residual < 1e-10 and (np.diff(values) < 1e-9 * values[1:]).sum() >= 4
    # Off the symmetric states the multiplets split, so the reference keeps their number.
    da = heisenberg.symmetrized(gaussian(rng, a.shape))
    kept = jax.tree.map(np.asarray, env)

    def energy(a):
        def leading(matrix, chi, _):
            w, v = np.linalg.eigh(matrix)
            order, mask = np.argsort(-abs(w))[:chi], np.arange(chi) < len(values)
            return v[:, order] * mask, np.diag(w[order] * mask)

        site, env = heisenberg.double_layer(*[heisenberg.symmetrized(a)] * 2), kept
        for _ in range(int(info.steps)):
            env = ctmrg.step(site, env, leading)
        return tilted_energy(heisenberg.symmetrized(a), env)

    assert_close(inner(da, np.asarray(gradient)), slope(energy, a, da, 1e-5), 1e-6)


@pytest.mark.slow
def test_a_complex_state_on_a_unit_cell(jax_place, rng):
    a = 0.2 * gaussian(rng, (2, 2, 2, 2, 2, 2, 2), complex)
    a[..., 0, 0, 0, 0] += 1
    da, start = (
        gaussian(rng, a.shape, complex),
        np.broadcast_to(np.eye(2, dtype=complex).ravel(), (4, 2, 2, 4)),
    )

    def energy(a):
        operators = np.concatenate([np.eye(2)[None], heisenberg.SPIN])
        both = jnp.einsum("yxsuldr,kst,yxtULDR->yxkuUlLdDrR", a.conj(), operators, a).reshape(
            2, 2, 4, 4, 4, 4, 4
        )
        env, info = generic_ctmrg.converged(both[:, :, 0], generic_ctmrg.boundary(start, 6))
        return generic_ctmrg.correlations(both[:, :, 0], both[:, :, 1:], env).real.sum(), info

    both = jax.jit(jax.value_and_grad(energy, has_aux=True))
    (_, info), gradient = both(jax_place(a))
    assert info.residual < 1e-10
    assert_close(
        (np.asarray(gradient) * da).real.sum(),
        slope(lambda a: both(jax_place(a))[0][0], a, da, 1e-5),
        1e-6,
    )


@pytest.mark.slow
def test_onsager_s_specific_heat_is_a_second_derivative():
    def log_z(beta):
        site = ising.site_tensor(beta)
        return ising.log_z_in(site, ctmrg.converged(site, ctmrg.boundary(jnp.eye(2)[0], 16)).x)

    found = jax.jit(lambda beta: beta**2 * jax.hessian(log_z)(beta))(0.38)
    assert_close(found, ising.onsager(np.array(0.38)).heat, 1e-8)


def test_an_iteration_that_has_settled_in_a_wandering_gauge_goes_on_from_match_gauge():
    a = resonating()
    site, advance = heisenberg.double_layer(a, a), jax.jit(ctmrg.step)
    old = heisenberg.open_boundary(3, 24)
    for _ in range(500):
        old = advance(site, old)
    new = advance(site, old)
    assert abs(new.edge - old.edge).max() > 0.01
    g, info = pf.match_gauge(np.asarray(new.edge), np.asarray(old.edge))
    assert info.residual < 1e-9
    _, info = ctmrg.converged(site, old._replace(isometry=new.isometry @ g), tol=1e-8)
    assert info.steps <= 2
