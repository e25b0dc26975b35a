"""A circuit on quimb's MPS, compiled and differentiated, that learns to prepare a given state.

The target has equal Schmidt values, and quimb's default cutoff makes the bonds depend on the data.
After `pf.quimb.register()` neither stands in the way of `jax.jit` and `jax.grad`.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import quimb.tensor as qtn
import scipy.optimize
from jax import Array

import pyfactor as pf

SITES, BONDS = 4, (0, 2, 1)  # Two layers of a brick wall; each gate acts on a site and the next.
TARGET = np.array([np.pi / 4, np.pi / 4, 0.4])
GENERATOR = np.kron([[0.0, -1.0], [1.0, 0.0]], [[0.0, 1.0], [1.0, 0.0]])  # −i Y⊗X


def gate(angle: Array) -> Array:
    return jnp.cos(angle) * np.eye(4) + jnp.sin(angle) * GENERATOR


def by_quimb(angles: Array) -> Array:
    psi = qtn.MPS_computational_state("0" * SITES)
    psi.apply_to_arrays(jnp.asarray)
    for site, angle in zip(BONDS, angles, strict=True):
        psi = psi.gate_split(gate(angle), (site, site + 1))
    return psi.to_dense().ravel()


def by_state_vector(angles: Array) -> Array:
    """The same circuit with no factorization."""
    psi = jnp.zeros(2**SITES).at[0].set(1)
    for site, angle in zip(BONDS, angles, strict=True):
        psi = jnp.einsum("st,atb->asb", gate(angle), psi.reshape(2**site, 4, -1)).ravel()
    return psi


def main() -> int:
    pf.quimb.register()
    target = jax.jit(by_state_vector)(TARGET)
    ours, exact = (
        jax.jit(jax.value_and_grad(lambda angles, run=run: 1 - (run(angles) @ target) ** 2))
        for run in (by_quimb, by_state_vector)
    )
    # Not zero: at the identity, a cutoff hides the directions that raise the rank.
    start, equal_values = np.full(len(BONDS), 0.1), np.array([np.pi / 4, -0.3, np.pi / 4])
    mismatch = np.max([abs(ours(x)[1] - exact(x)[1]) for x in (start, equal_values)])
    options = {"ftol": 0, "gtol": 1e-9}
    best = scipy.optimize.minimize(ours, start, jac=True, method="L-BFGS-B", options=options)
    infidelity = float(exact(best.x)[0])
    print(f"gradient error  {mismatch:.1e}  (against the state vector)")
    print(f"infidelity      {infidelity:.1e}  (after {best.nit} steps of L-BFGS)")
    if not (mismatch <= 1e-12 and infidelity <= 1e-12):
        print("FAILED: one of them is above 1e-12", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
