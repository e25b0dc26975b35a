"""The ground state of the square-lattice Heisenberg model, as an iPEPS with one C4v tensor.

The energy comes from the fixed point of CTMRG, and its gradient from `jax.grad` through
`pf.fixed_point`. L-BFGS does the rest, and each evaluation starts from the last environment.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import ctmrg
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

import pyfactor as pf

# Energy per site for each D, from J. Hasik's github.com/jurajHasik/j1j2_ipeps_states.
PUBLISHED = {2: -0.660231093, 3: -0.6681274, 4: -0.6689673}
TOLERANCE = 1e-8

# Turning every second spin by π about y lets one tensor describe the antiferromagnet. Then
# S·S = −Σ O⊗O, summed over these three real operators: Sx, iSy and Sz.
SPIN = 0.5 * np.array([[[0, 1], [1, 0]], [[0, 1], [-1, 0]], [[1, 0], [0, -1]]])


def symmetrized(a: Array) -> Array:
    """The normalized C4v part of `a[spin, up, left, down, right]`."""
    a = a + a.transpose(0, 3, 2, 1, 4)
    a = a + a.transpose(0, 1, 4, 3, 2)
    a = a + a.transpose(0, 2, 1, 4, 3)
    return a / (a**2).sum() ** 0.5


def double_layer(ket: Array, bra: Array) -> Array:
    """The site tensor of ⟨bra|ket⟩."""
    return jnp.einsum("suldr,sULDR->uUlLdDrR", ket, bra).reshape(4 * [ket.shape[-1] ** 2])


def open_boundary(D: int, chi: int) -> ctmrg.Environment:
    """Ket and bra are joined at every outer leg."""
    return ctmrg.boundary(jnp.eye(D).ravel(), chi)


def energy(
    a: Array,
    env: ctmrg.Environment,
    steps: int,
    factorize: ctmrg.Factorize = ctmrg.leading_subspace,
) -> Array:
    """The energy per site of the tensor `a`, after `steps` of CTMRG from `env`."""
    a = symmetrized(a)
    return measured(a, ctmrg.run(double_layer(a, a), env, steps, factorize))


def converged_energy(
    a: Array, env: ctmrg.Environment, **settings: Any
) -> tuple[Array, pf.FixedPoint]:
    """The same at the fixed point, which is returned too. `settings` go to `ctmrg.converged`."""
    a = symmetrized(a)
    found = ctmrg.converged(double_layer(a, a), env, **settings)
    return measured(a, found.x), found


def measured(a: Array, env: ctmrg.Environment) -> Array:
    """The energy per site of the symmetric tensor `a` in its environment."""
    corner, edge, _ = env
    top = jnp.tensordot(corner, edge, 1)

    def half_plane(operator: Array) -> Array:
        """All that lies left of a bond, with `operator` on the last site."""
        site = double_layer(jnp.tensordot(operator, a, 1), a)
        return top.reshape(-1, len(corner)).T @ ctmrg.quadrant(site, top, edge)

    # The right half is the mirror image of the left one.
    halves = jax.vmap(half_plane)(jnp.concatenate([jnp.eye(2)[None], SPIN]))
    weights = (halves**2).sum(axis=(1, 2))
    bond = -weights[1:].sum() / weights[0]
    return 2 * bond


def optimize(D: int, chi: int, steps: int, seed: int, iterations: int) -> float:
    """The lowest energy that L-BFGS finds from a random tensor."""
    from tqdm import tqdm  # Here, so that the physics above can be imported without it.

    shape, env = (2, D, D, D, D), open_boundary(D, chi)

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def evaluate(x: Array, env: ctmrg.Environment) -> tuple[Array, pf.FixedPoint]:
        return converged_energy(x.reshape(shape), env, max_steps=steps)

    def value_and_grad(x: Array) -> tuple[Array, Array]:
        nonlocal env
        (value, (env, _)), gradient = evaluate(x, env)
        return value, gradient

    start = symmetrized(np.random.default_rng(seed).uniform(size=shape))
    with tqdm(total=iterations, desc="L-BFGS") as bar:

        def report(intermediate_result: scipy.optimize.OptimizeResult) -> None:
            bar.set_postfix_str(f"energy {intermediate_result.fun:.9f}", refresh=False)
            bar.update()

        result = scipy.optimize.minimize(
            value_and_grad,
            start.ravel(),
            jac=True,
            method="L-BFGS-B",
            callback=report,
            options={"maxiter": iterations, "maxcor": 50, "ftol": 1e-14, "gtol": 1e-7},
        )
        bar.total = bar.n  # Converging early is finishing.
    return float(result.fun)


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, got {text}")
        return int(text)

    return integer


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("-D", "--D", type=at_least(1), default=2, help="iPEPS bond dimension")
    parser.add_argument("--chi", type=at_least(1), default=16, help="environment bond dimension")
    parser.add_argument("--seed", type=at_least(0), default=0, help="of the random start")
    parser.add_argument("--steps", type=at_least(1), default=1000, help="CTMRG steps, at most")
    parser.add_argument("--iterations", type=at_least(1), default=200, help="of L-BFGS, at most")
    args = parser.parse_args(argv)

    found = optimize(args.D, args.chi, args.steps, args.seed, args.iterations)
    print(f"energy per site  {found:.9f}  (D={args.D}, chi={args.chi})")
    if args.D not in PUBLISHED:
        return 0
    distance = abs(found - PUBLISHED[args.D])
    print(f"published        {PUBLISHED[args.D]}\ndifference       {distance:.1e}")
    if args.D == 2 and args.chi >= 16 and not distance <= TOLERANCE:
        print(f"FAILED: more than {TOLERANCE:g} from the published energy", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    warnings.simplefilter("default", pf.ConvergenceWarning)  # A line search may stray too far.
    sys.exit(main())
