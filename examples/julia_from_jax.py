"""Differentiate through Julia code: a ring of spins in a transverse field, H = −Σ ZZ − h Σ X.

The function in ground_state.jl finds the ground state, and Julia's SVD its Schmidt values. The
derivatives in h are checked against the free-fermion solution and against finite differences.
"""

import sys
from functools import reduce
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pyfactor as pf

SITES = 6

ground_state = pf.julia.function(
    "ground_state",
    lambda h: (jax.ShapeDtypeStruct((), h.dtype), jax.ShapeDtypeStruct(h.shape[:1], h.dtype)),
    file=Path(__file__).with_name("ground_state.jl"),
)


def on_site(operator: list[list[int]], site: int) -> np.ndarray:
    return reduce(np.kron, [operator if i == site % SITES else np.eye(2) for i in range(SITES)])


def observables(field: Array) -> Array:
    """The energy, and the purity of half the ring."""
    x, z = [[0, 1], [1, 0]], [[1, 0], [0, -1]]
    bonds = sum(on_site(z, i) @ on_site(z, i + 1) for i in range(SITES))
    energy, state = ground_state(-bonds - field * sum(on_site(x, i) for i in range(SITES)))
    schmidt = pf.svd_vals(state.reshape(2 ** (SITES // 2), -1), backend="julia")
    return jnp.stack([energy, jnp.sum(schmidt**4)])


def exact_energy(field: Array) -> Array:
    momenta = np.pi * (2 * np.arange(SITES) + 1) / SITES
    return -jnp.sqrt(1 + field**2 - 2 * field * np.cos(momenta)).sum()


def main() -> int:
    fields, step = np.array([0.8, 1.0, 1.5]), 1e-5
    slopes = jax.jit(jax.vmap(jax.jacrev(observables)))(fields)
    purities = jax.jit(jax.vmap(lambda field: observables(field)[1]))
    exact = jax.vmap(jax.grad(exact_energy))(fields)
    differences = (purities(fields + step) - purities(fields - step)) / (2 * step)

    table = np.column_stack([fields, slopes[:, 0], exact, slopes[:, 1], differences])
    print("".join(f"{x:>14}" for x in ["h", "dE/dh", "exact", "d purity/dh", "differences"]))
    for row in table:
        print("".join(f"{x:14.8f}" for x in row))
    return 0 if np.abs(table[:, 1::2] - table[:, 2::2]).max() < 1e-8 else 1


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    sys.exit(main())
