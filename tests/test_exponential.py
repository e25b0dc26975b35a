"""The matrix exponential, over the range of norms, and its derivatives of every order."""

import jax
import numpy as np
import pytest

import pyfactor as pf
from tests import oracle
from tests.helpers import adjoint, assert_close, gaussian, inner
from tests.places import host

KINDS = {
    "generic": lambda x: x,
    "unitary": lambda x: x - adjoint(x),
    "decaying": lambda x: -x @ adjoint(x) / 8,
    "jordan": lambda x: np.eye(4) * x[0, 0] + np.eye(4, k=1),
}


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.float64, np.complex128])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_all_norms_matches_the_oracle(kind, dtype, untraced_place, rng):
    sizes = [1e-20, 0.01, 0.3, 1, 12]
    a = np.stack([KINDS[kind](gaussian(rng, (4, 4), dtype)) * x for x in sizes]).astype(dtype)
    da = gaussian(rng, a.shape, dtype)
    found = host(pf.pushforward(pf.exponential, untraced_place(a), untraced_place(da)))
    for x, dx, value, tangent in zip(a, da, *found, strict=True):
        tolerance = 8 * np.finfo(dtype).eps * (1 + np.linalg.norm(x, 2))
        assert value.dtype == tangent.dtype == dtype
        assert_close(value, oracle.rounded(oracle.exponential(oracle.exact(x))), tolerance)
        assert_close(tangent, oracle.derivative(oracle.exponential, x, dx), tolerance)


@pytest.mark.parametrize("corner", [1e4, 1e8, 1e17])
def test_a_large_corner_does_not_cost_the_diagonal_its_digits(corner, untraced_place):
    found = host(pf.exponential(untraced_place([[1, corner], [0, -1]])))
    np.testing.assert_allclose(found, [[np.e, corner * np.sinh(1)], [0, 1 / np.e]], rtol=1e-12)


def test_extreme_norms_end_in_the_right_limit(place):
    a = np.array([np.eye(2, k=1) * 1e300, -1.7e308 * np.eye(2), np.zeros((2, 2)), 800 * np.eye(2)])
    found = host(pf.exponential(place(a)))
    np.testing.assert_allclose(found[:3], [np.eye(2) + a[0], np.zeros((2, 2)), np.eye(2)], 1e-12)
    assert not np.isfinite(found[3]).all()


def test_the_third_derivative_in_mixed_modes(jax_place, rng):
    a, b, weight = gaussian(rng, (3, 2, 2), complex)

    def loss(t):
        return inner(weight, pf.exponential(a + t * b + t**2 * b.T))

    def exact(t):
        x = oracle.exact(a) + t * oracle.exact(b) + t**2 * oracle.exact(b.T)
        return (oracle.exponential(x) * weight.conj()).sum().real

    third = jax.jit(jax.jacfwd(jax.grad(jax.grad(loss))))(jax_place(0.0))
    assert_close(third, float(oracle.mp.diff(exact, 0, 3, h=1e-15)), 1e-13)
