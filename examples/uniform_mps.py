"""The ground state of an infinite transverse-field Ising chain, as a uniform MPS.

The energy needs the two fixed points of the χ²×χ² transfer matrix. That is a `pf.Operator`, which
costs χ³ to apply, and `pf.eig_trunc` gives both with their gradient. The optimised energy is
checked against the exact one.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from jax import Array

import pyfactor as pf

CHI, FIELD = 6, 1.5
X, Z = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1])


def apply_transfer(x: Array, a: Array) -> Array:
    """`x ↦ Σₛ aˢ x aˢᵀ`, for the tensor `a[left, s, right]`. Each column is a χ×χ matrix."""
    chi = a.shape[0]
    half = jnp.einsum("isj,jln->isln", a, x.reshape(chi, chi, -1))
    return jnp.einsum("isln,ksl->ikn", half, a).reshape(x.shape)


def energy(a: Array) -> Array:
    """Per site, for `H = −Σ ZᵢZᵢ₊₁ − FIELD Σ Xᵢ`."""
    chi = a.shape[0]
    transfer = pf.Operator(apply_transfer, a, shape=(chi**2, chi**2), dtype=a.dtype)
    w, v, left, _ = pf.eig_trunc(transfer, 1, left=True)
    # The two fixed points have the overlap 1, so only the eigenvalue is left to divide by.
    right, left = v.reshape(chi, chi), left.conj().reshape(chi, chi)
    pair = jnp.einsum("isj,jtk->istk", a, a).reshape(chi, 4, chi)
    density = jnp.einsum("il,isk,ltm,km->st", left, pair, pair, right) / w[0] ** 2
    return jnp.sum(density.real * (-np.kron(Z, Z) - FIELD * np.kron(X, np.eye(2))))


def exact_energy() -> float:
    """Pfeuty, Ann. Phys. 57, 79 (1970)."""
    return -2 / np.pi * (1 + FIELD) * scipy.special.ellipe(4 * FIELD / (1 + FIELD) ** 2)


def optimize() -> float:
    both = jax.jit(jax.value_and_grad(lambda x: energy(x.reshape(CHI, 2, CHI))))
    start = np.random.default_rng(0).uniform(size=2 * CHI**2)
    options = {"ftol": 1e-13, "gtol": 1e-7, "maxiter": 500, "maxcor": 50}
    return scipy.optimize.minimize(both, start, jac=True, method="L-BFGS-B", options=options).fun


def main() -> int:
    found, exact = optimize(), exact_energy()
    print(f"energy {found:.10f}, exact {exact:.10f}, above it by {found - exact:.1e} (limit 1e-06)")
    return 0 if -1e-12 <= found - exact <= 1e-6 else 1


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
