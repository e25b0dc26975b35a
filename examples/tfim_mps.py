"""The ground state of the transverse-field Ising chain, H = −Σ Z Z − g Σ X, as a variational MPS.

A sweep of `pf.qr_compact` brings free tensors into left-canonical form, so the state is normalized
and L-BFGS needs no constraint. The gradient of the energy flows through every QR.
"""

import argparse
import sys
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

import pyfactor as pf

SITES, CHI = 16, 8
TOLERANCE = 1e-5  # Relative. L-BFGS is slow to tune the smallest Schmidt values, and stops early.
X, Z = np.array([[0.0, 1.0], [1.0, 0.0]]), np.diag([1.0, -1.0])


def exact_energy(g: float) -> float:
    """The open chain is one of free fermions, whose energies are these singular values."""
    return -float(np.linalg.svd(g * np.eye(SITES) + np.eye(SITES, k=1), compute_uv=False).sum())


class Left(NamedTuple):
    """All that lies left of a bond, in the orthonormal basis of that bond."""

    r: Array  # What the QR of the last site left over.
    h: Array  # The Hamiltonian so far.
    z: Array  # Z on the last site.


def absorb(left: Left, tensor: Array, g: float) -> Left:
    """Take in `tensor[left, spin, right]`."""
    q, r = pf.qr_compact(jnp.tensordot(left.r, tensor, 1).reshape(-1, tensor.shape[-1]))
    one = jnp.eye(len(left.h))
    h = jnp.kron(left.h, np.eye(2)) - jnp.kron(left.z, Z) - g * jnp.kron(one, X)
    return Left(r / jnp.linalg.norm(r), q.T @ h @ q, q.T @ jnp.kron(one, Z) @ q)


def energy(tensors: Array, g: float) -> Array:
    left = Left(jnp.ones((1, 1)), jnp.zeros((1, 1)), jnp.zeros((1, 1)))
    # The bond doubles until it reaches χ. From there on all sites have one shape.
    growing = CHI.bit_length() - 1
    for site in range(growing):
        left = absorb(left, tensors[site, : 2**site, :, : 2 ** (site + 1)], g)
    left, _ = jax.lax.scan(lambda left, a: (absorb(left, a, g), None), left, tensors[growing:])
    return left.h[0, 0]  # The first basis vector closes the last bond.


def optimize(g: float) -> float:
    shape = SITES, CHI, 2, CHI
    value_and_grad = jax.jit(jax.value_and_grad(lambda x: energy(x.reshape(shape), g)))
    start = np.eye(CHI)[:, None] + np.random.default_rng(0).normal(size=shape)
    options = {"maxiter": 600, "ftol": 1e-15, "gtol": 1e-8}
    result = scipy.optimize.minimize(
        value_and_grad, start.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return float(result.fun)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-g", type=float, default=1.0, help="the field; 1, the default, is critical"
    )
    g = parser.parse_args(argv).g
    if not np.isfinite(g):
        parser.error(f"the field must be finite, got {g}")

    found, exact = optimize(g), exact_energy(g)
    excess = (found - exact) / abs(exact)
    print(f"energy  {found:.9f}  ({SITES} sites, chi={CHI}, g={g:g})")
    print(f"exact   {exact:.9f}\nexcess  {excess:.1e}, relative")
    if not -1e-12 <= excess <= TOLERANCE:
        print(f"FAILED: not within {TOLERANCE:g} above the exact energy", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
