"""Operators: products with a vector beside ARPACK's, and a spin ring against its closed form.

`python -m benchmarks.operators [products] [ring] --spins 20`
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg

import pyfactor as pf

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import fidelity_susceptibility as ring

Apply = Callable[[np.ndarray], np.ndarray]


def _counted(apply: Apply, n: int, solve: Callable[[Apply], Any]) -> tuple[int, float, float]:
    """The vectors that `solve` multiplies, its seconds, and the residual over the value."""
    columns = []

    def counting(x: np.ndarray) -> np.ndarray:
        columns.append(x.size // n)
        return apply(x.reshape(n, -1)).reshape(x.shape)

    start = time.perf_counter()
    w, v = solve(counting)[:2]
    seconds = time.perf_counter() - start
    return sum(columns), seconds, np.linalg.norm(apply(v) - v * w) / abs(w[0])


def _compare(label: str, apply: Apply, n: int, hermitian: bool) -> None:
    def ours(apply: Apply) -> Any:
        a = pf.Operator(apply, shape=(n, n), dtype=float)
        return pf.eigh_trunc(a, pf.truncrank(1, "smallest")) if hermitian else pf.eig_trunc(a, 1)

    def arpack(apply: Apply) -> Any:
        a = scipy.sparse.linalg.LinearOperator((n, n), apply, dtype=float)
        given = {"v0": np.random.default_rng(0).normal(size=n), "tol": mine[2]}
        if hermitian:
            return scipy.sparse.linalg.eigsh(a, 1, which="SA", **given)
        return scipy.sparse.linalg.eigs(a, 1, **given)

    mine = _counted(apply, n, ours)
    theirs = _counted(apply, n, arpack)
    cells = (
        f"{count} | {seconds:.3g} | {residual:.0e}" for count, seconds, residual in (mine, theirs)
    )
    print(f"| {label} | {' | '.join(cells)} | {mine[0] / theirs[0]:.2f} |", flush=True)


def products(spins: int) -> None:
    """ARPACK is asked for the residual that pyfactor has reached."""
    print("| Case | Products | s | Residual | ARPACK's products | s | Residual | Ratio |")
    print("| --- " * 8 + "|")
    bonds = ring.bond_energies(spins)
    _compare(
        f"Critical ring of {spins} spins",
        lambda x: ring.apply_hamiltonian(x, 1, bonds),
        2**spins,
        True,
    )
    a = np.random.default_rng(0).normal(size=(2, 64, 64))

    def transfer(x: np.ndarray) -> np.ndarray:
        return sum(m @ x.T.reshape(-1, 64, 64) @ m.T for m in a).reshape(-1, 64**2).T

    _compare("Transfer matrix of a Gaussian MPS, χ=64", transfer, 64**2, False)


def derivatives(spins: int) -> None:
    arguments = 1.0, jnp.asarray(ring.bond_energies(spins))
    start = time.perf_counter()
    compiled = ring.observables.lower(*arguments).compile()
    middle = time.perf_counter()
    found = np.array(compiled(*arguments))
    times = f"compiled in {middle - start:.1f} s, and ran in {time.perf_counter() - middle:.1f} s"
    errors = zip(ring.Observables._fields, abs(found / ring.exact(1.0, spins) - 1), strict=True)
    print(f"{spins} spins {times}. Relative errors:", *(f"{name} {x:.0e}" for name, x in errors))


def main() -> None:
    parts = {"products": products, "ring": derivatives}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--spins", type=int, default=20)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for part in args.parts:
        parts[part](args.spins)


if __name__ == "__main__":
    main()
