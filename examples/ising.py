"""Energy and specific heat of the 2D Ising model, as first and second derivative of ln Z.

CTMRG goes through `pf.eigh_subspace` and TRG through `pf.svd_split`, both zero-padded inside
`lax.scan`. The results are checked against Onsager's solution.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ctmrg
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import trg
from jax import Array

import pyfactor as pf

CHI = 16
CTMRG_STEPS = 200
TRG_STEPS = 20
CRITICAL_BETA = float(np.log(1 + np.sqrt(2)) / 2)


class Observables(NamedTuple):
    """Per site, at each inverse temperature `beta`."""

    beta: np.ndarray
    energy: np.ndarray
    heat: np.ndarray


def onsager(beta: np.ndarray) -> Observables:
    """The exact solution: Onsager, Phys. Rev. 65, 117 (1944)."""
    tanh = np.tanh(2 * beta)
    modulus, other = 2 * tanh / np.cosh(2 * beta), 2 * tanh**2 - 1
    k, e = scipy.special.ellipkm1(other**2), scipy.special.ellipe(modulus**2)
    energy = -(1 + 2 / np.pi * other * k) / tanh
    heat = 2 / np.pi * (beta / tanh) ** 2 * (2 * (k - e) - (1 - other) * (np.pi / 2 + other * k))
    return Observables(beta, energy, heat)


def half_bond(beta: Array) -> Array:
    """`w[spin, bond]`, such that `w @ w.T` holds the Boltzmann weights exp(β s s')."""
    even, odd = jnp.sqrt(jnp.cosh(beta)), jnp.sqrt(jnp.sinh(beta))
    return jnp.array([[even, odd], [even, -odd]])


def site_tensor(beta: Array) -> Array:
    w = half_bond(beta)
    return jnp.einsum("su,sl,sd,sr->uldr", w, w, w, w)


def log_z_by_ctmrg(beta: Array, factorize: ctmrg.Factorize = ctmrg.leading_subspace) -> Array:
    site = site_tensor(beta)
    # Spins that point up on the boundary choose one of the two ordered states.
    env = ctmrg.run(site, ctmrg.boundary(half_bond(beta)[0], CHI), CTMRG_STEPS, factorize)
    return log_z_in(site, env)


def log_z_in(site: Array, env: ctmrg.Environment) -> Array:
    # Lattices of L×L, L×(L+2) and (L+2)×(L+2) sites: in this ratio all but four sites cancel.
    large = ctmrg.enlarged_corner(site, env)
    corner, edge = env.corner, env.edge
    half = jnp.einsum("ij,jak,kbl,lm->iabm", corner, edge, edge, corner)
    small_z, large_z = (jnp.sum((c @ c) ** 2) for c in (corner, large))
    return jnp.log(large_z * small_z / jnp.sum(half**2) ** 2) / 4


def log_z_by_trg(beta: Array, split: trg.Split = trg.balanced_split) -> Array:
    return trg.log_z(trg.padded(site_tensor(beta), CHI), TRG_STEPS, split)


def differentiate(log_z: Callable[[Array], Array]) -> Callable[[np.ndarray], Observables]:
    """The energy is −∂ ln Z/∂β, and the specific heat β² ∂² ln Z/∂β²."""
    # With one parameter, forward mode is the cheapest, and stores none of the steps.
    derivatives = jax.jit(lambda beta: jax.jvp(jax.jacfwd(log_z), (beta,), (1.0,)))

    def observables(beta: np.ndarray) -> Observables:
        first, second = np.transpose([derivatives(b) for b in beta])
        return Observables(beta, -first, beta**2 * second)

    return observables


def check(name: str, found: Observables, energy_tol: float, heat_tol: float) -> bool:
    """Print the largest distances from Onsager's solution, and say whether they are allowed."""
    exact = onsager(found.beta)
    energy, heat = np.abs(found.energy - exact.energy).max(), np.abs(found.heat - exact.heat).max()
    passed = bool(energy <= energy_tol and heat <= heat_tol)
    print(
        f"{name:<26} error of energy {energy:.1e} (limit {energy_tol:.0e}), "
        f"of specific heat {heat:.1e} (limit {heat_tol:.0e})  {'ok' if passed else 'FAILED'}"
    )
    return passed


def plot(path: Path, by_ctmrg: list[Observables], by_trg: Observables) -> None:
    from matplotlib.figure import Figure  # Here, so that only a plot needs matplotlib.

    exact = onsager(np.linspace(0.28, 0.62, 1000))
    joined = Observables(*np.concatenate(by_ctmrg, axis=1))
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    labels = {"energy": "energy  −∂ ln Z / ∂β", "heat": "specific heat  β² ∂² ln Z / ∂β²"}
    for axes, (field, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        axes.plot(exact.beta, getattr(exact, field), color="0.4", lw=1, label="Onsager")
        axes.plot(joined.beta, getattr(joined, field), ".", label=f"CTMRG, χ={CHI}")
        axes.plot(by_trg.beta, getattr(by_trg, field), "s", mfc="none", label=f"TRG, χ={CHI}")
        axes.set(xlabel="inverse temperature β", ylabel=label)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="PATH", help="where to save a plot")
    args = parser.parse_args(argv)
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"argument --plot: there is no folder {args.plot.parent}")

    by_ctmrg, by_trg = differentiate(log_z_by_ctmrg), differentiate(log_z_by_trg)
    hot = by_ctmrg(np.linspace(0.3, 0.4, 11))
    cold = by_ctmrg(np.linspace(0.46, 0.61, 20))
    passed = [
        check("CTMRG, beta 0.30 to 0.40", hot, 1e-10, 1e-9),
        check("CTMRG, beta 0.46 to 0.61", cold, 1e-10, 1e-8),
        check("TRG, beta 0.40", by_trg(np.array([0.4])), 1e-4, 1e-3),
    ]
    if args.plot:
        plot(args.plot, [hot, cold], by_trg(np.linspace(0.3, 0.6, 13)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
