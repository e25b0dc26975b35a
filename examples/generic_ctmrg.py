"""CTMRG for a 2×2 unit cell with no symmetry (Corboz, Rice and Troyer, PRL 113, 046402 (2014)).

`pf.oblique_projectors` truncates each bond from the four quadrants, without multiplying them. The
script hides the Ising model's symmetry behind a random matrix on every bond, and checks the energy
and its derivative at the fixed point against Onsager's solution.

Directions count anticlockwise from the top. A site has the legs up, left, down, right. Around it
lie edge 0, corner 0, edge 1, corner 1 and so on, and the bonds of each follow that ring.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ising
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pyfactor as pf

CHI, BETA = 12, 0.35

# (four quadrants that follow the ring from the top right, χ, the last sweep's p) -> p, q, rank
Projectors = Callable[[list[Array], int, Array], tuple[Array, Array, Array]]


class Environment(NamedTuple):
    corners: Array  # [direction, row, column, χ, χ]
    edges: Array  # [direction, row, column, χ, towards the site, χ]
    projectors: Array  # [direction, row, column, χ·d, χ], the p that made each edge


def by_pyfactor(
    quadrants: list[Array], chi: int, previous: Array | None
) -> tuple[Array, Array, Array]:
    upper, lower = pf.Product(*quadrants[:2]), pf.Product(*quadrants[2:])
    # Neither a cut through a multiplet nor the inverse of a zero has a derivative.
    trunc = pf.truncrank(chi, multiplet_tol=1e-6) & pf.trunctol(rtol=1e-20)
    p, q, info = pf.oblique_projectors(upper, lower, trunc, align=previous)
    return p, q, info.rank


def turned(sites: Array, times: int) -> Array:
    """With the leg in that direction first."""
    return jnp.moveaxis(sites, range(-4, times - 4), range(-times, 0))


def shifted(x: Array, rows: int, columns: int) -> Array:
    """For each site of the cell, what belongs to the one that lies so far down and right."""
    return jnp.roll(x, (-rows, -columns), (0, 1))


def quadrant(sites: Array, env: Environment, i: int) -> Array:
    """Corner `i` with its two edges and the site, as a matrix for each site of the cell."""
    ring = jnp.einsum("...xua,...ab->...xub", env.edges[i], env.corners[i])
    ring = jnp.einsum("...xub,...bly->...xuly", ring, env.edges[(i + 1) % 4])
    whole = jnp.einsum("...xuly,...uldr->...xryd", ring, turned(sites, i))
    return whole.reshape(2, 2, -1, whole.shape[-2] * whole.shape[-1])


def normalized(x: Array) -> Array:
    return x / jnp.linalg.vector_norm(x, axis=tuple(range(2, x.ndim)), keepdims=True)


def left_move(sites: Array, env: Environment, projectors: Projectors) -> tuple[Environment, Array]:
    """Every site passes its left environment, and itself, to its right neighbour."""
    (corners, edges, earlier), (chi, d) = env, env.edges.shape[-3:-1]
    patch = (3, 0, 1), (0, 0, 0), (1, 1, 0), (2, 1, 1)
    quadrants = [shifted(quadrant(sites, env, i), *at) for i, *at in patch]
    p, q, rank = projectors(quadrants, chi, earlier[1])
    earlier = earlier.at[1].set(lax.stop_gradient(p))
    p, q = p.reshape(2, 2, chi, d, chi), q.reshape(2, 2, chi, chi, d)  # For the bond below.
    top = jnp.einsum("...xua,...ab,...buj->...xj", edges[0], corners[0], shifted(p, -1, 0))
    bottom = jnp.einsum("...ibd,...ba,...ady->...iy", q, corners[1], edges[2])
    edge = jnp.einsum("...ibu,...bly->...iuly", shifted(q, -1, 0), edges[1])
    edge = jnp.einsum("...iuly,...uldr->...iryd", edge, sites)
    edge = jnp.einsum("...iryd,...ydj->...irj", edge, p)
    top, bottom, edge = (shifted(normalized(x), 0, -1) for x in (top, bottom, edge))
    corners = corners.at[0].set(top).at[1].set(bottom)
    return Environment(corners, edges.at[1].set(edge), earlier), rank


def rotated(sites: Array, env: Environment) -> tuple[Array, Environment]:
    """The lattice turned clockwise, so that its bottom is on the left."""
    parts = (jnp.rot90(jnp.roll(x, -1, axis=0), -1, (1, 2)) for x in env)
    return jnp.rot90(turned(sites, 1), -1), Environment(*parts)


def run(
    sites: Array, env: Environment, sweeps: int, projectors: Projectors = by_pyfactor
) -> tuple[Environment, Array]:
    """Four moves make a sweep. Also returns how much of χ each move has used."""

    def move(state: tuple[Array, Environment], _: None) -> tuple[tuple[Array, Environment], Array]:
        env, rank = left_move(*state, projectors)
        return rotated(state[0], env), rank

    (_, env), ranks = lax.scan(move, (sites, env), length=4 * sweeps)
    return env, ranks


def converged(sites: Array, env: Environment, tol: float | None = None) -> pf.FixedPoint:
    """The environment of the infinite lattice. The projectors are only carried along."""

    def sweep(env: Environment, sites: Array) -> Environment:
        # No projector need be much more exact than the fixed point.
        with pf.options(residual_tol=(tol or 0) / 100):
            return run(sites, env, 1)[0]

    return pf.fixed_point(sweep, env, sites, tol=tol, watch=lambda env: env[:2])


def boundary(legs: Array, chi: int) -> Environment:
    """A product boundary, padded to χ. `legs[direction, row, column]` closes that leg of a site."""
    d, zeros = legs.shape[-1], partial(jnp.zeros, dtype=legs.dtype)
    corners = zeros((4, 2, 2, chi, chi)).at[..., 0, 0].set(1)
    edges = zeros((4, 2, 2, chi, d, chi)).at[..., 0, :, 0].set(legs)
    return Environment(corners, edges, zeros((4, 2, 2, chi * d, chi)))


def correlations(sites: Array, observed: Array, env: Environment) -> Array:
    """`⟨O O⟩` on the average bond, for each of the tensors `observed [row, column, O, legs]`."""

    def half(env: Environment, tensors: Array, i: int) -> Array:
        """All on one side of a horizontal bond: the left for `i = 0`, and the right for 2."""
        c, t, _ = env
        ring = jnp.einsum("...xua,...ab,...bly->...xuly", t[i], c[i], t[i + 1])
        ring = jnp.einsum("...xuly,...kuldr->...kxryd", ring, turned(tensors, i))
        rest = jnp.einsum("...ya,...adz->...ydz", c[i + 1], t[(i + 2) % 4])
        return jnp.einsum("...kxryd,...ydz->...kxrz", ring, rest)

    def horizontal(tensors: Array, env: Environment) -> Array:
        left, right = half(env, tensors, 0), shifted(half(env, tensors, 2), 0, 1)
        both = jnp.einsum("...xrz,...zrx->...", left, right)
        return (both[..., 1:] / both[..., :1]).mean(axis=(0, 1))

    tensors = jnp.concatenate([sites[:, :, None], observed], axis=2)
    return (horizontal(tensors, env) + horizontal(*rotated(tensors, env))) / 2


def ising_energy(beta: Array) -> Array:
    down, right = np.eye(2) + 0.3 * np.random.default_rng(0).normal(size=(2, 2, 2, 2, 2))
    up, left = (np.linalg.inv(np.roll(g, 1, axis)).mT for axis, g in enumerate((down, right)))
    gauges, w = np.stack([up, left, down, right]), ising.half_bond(beta)
    spins = jnp.einsum("yxsu,yxsl,yxsd,yxsr->yxsuldr", *(w @ gauges))
    sites, signed = spins.sum(axis=2), spins[:, :, :1] - spins[:, :, 1:]
    env, _ = converged(sites, boundary(np.linalg.inv(gauges)[..., 0], CHI))
    return -2 * correlations(sites, signed, env)[0]


def main() -> int:
    energy, slope = jax.jit(jax.value_and_grad(ising_energy))(BETA)
    found = ising.Observables(np.array(BETA), energy, -(BETA**2) * slope)
    return 0 if ising.check(f"generic CTMRG, beta {BETA}", found, 1e-9, 1e-8) else 1


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
