"""A transverse-field Ising ring by exact diagonalisation, differentiated in the field.

The Hamiltonian is a `pf.Operator`, so its matrix is never formed. The ground energy, its first two
derivatives and the fidelity susceptibility are checked against the free-fermion solution.
"""

import argparse
import sys
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pyfactor as pf


class Observables(NamedTuple):
    energy: float
    slope: float
    curvature: float
    susceptibility: float


def bond_energies(spins: int) -> np.ndarray:
    """`−Σ ZᵢZᵢ₊₁` for each state, whose bits are its spins."""
    states = np.arange(2**spins)
    walls = np.bitwise_count(states ^ ((states >> 1) | ((states & 1) << (spins - 1))))
    return 2.0 * walls - spins


def apply_hamiltonian(x: Array, field: Array, bonds: Array) -> Array:
    """`H x` for `H = −Σ ZᵢZᵢ₊₁ − field Σ Xᵢ`. Each column of `x` is a state."""
    spins = len(bonds).bit_length() - 1
    flipped = sum(x.reshape(2**i, 2, -1)[:, ::-1].reshape(x.shape) for i in range(spins))
    return bonds[:, None] * x - field * flipped


def ground_state(field: Array, bonds: Array) -> tuple[Array, Array]:
    h = pf.Operator(apply_hamiltonian, field, bonds, shape=(len(bonds),) * 2, dtype=float)
    w, v, _ = pf.eigh_trunc(h, pf.truncrank(1, "smallest"))
    return w[0], v[:, 0]


@jax.jit
def observables(field: Array, bonds: Array) -> Observables:
    """The susceptibility is `‖dψ/dh‖²`, which peaks at the phase transition."""

    def with_slope(field: Array) -> tuple[Array, Array, Array]:
        (energy, state), slope = jax.value_and_grad(ground_state, has_aux=True)(field, bonds)
        return energy, slope, state

    (energy, slope, _), (_, curvature, change) = jax.jvp(with_slope, (field,), (1.0,))
    return Observables(energy, slope, curvature, change @ change)


def exact(field: float, spins: int) -> Observables:
    """Pfeuty, Ann. Phys. 57, 79 (1970). Each fermion mode has its own Bogoliubov angle."""
    k = np.pi * (2 * np.arange(spins) + 1) / spins
    along, across = field - np.cos(k), np.sin(k)
    e = np.hypot(along, across)
    terms = -e, -along / e, -(across**2) / e**3, across**2 / e**4 / 8
    return Observables(*np.sum(terms, axis=1))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", type=int, default=12, choices=range(4, 29), metavar="4..28")
    spins = parser.parse_args(argv).spins
    bonds, worst = jnp.asarray(bond_energies(spins)), 0.0
    print("field", *(f"{name:>16}" for name in Observables._fields))
    for field in 0.9, 1.0, 1.1:
        found = np.array(observables(field, bonds))
        print(f"{field:5}", *(f"{x:16.10f}" for x in found))
        worst = np.maximum(worst, abs(found / exact(field, spins) - 1).max())
    print(f"largest relative error {worst:.1e} (limit 1e-08)")
    return 0 if worst <= 1e-8 else 1


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
