"""The corner transfer matrix renormalization group (CTMRG) for a network with C4v symmetry.

One real tensor, the same under every rotation and reflection, tiles the plane. A corner `C` stands
for a quadrant of the plane and an edge `T` for half a row. Each step adds one row and one column,
and keeps the χ leading directions of the enlarged corner:

    C ─ T ─                             │
    │   │    ≈  p b pᵀ       C ← b      T ─ a ─   projected by p above and below  →  T
    T ─ a ─                             │
    │   │

`run` takes a fixed number of steps, and JAX differentiates through all of them. `converged`
iterates to the fixed point, and differentiates only that.

Nishino and Okunishi, J. Phys. Soc. Jpn. 65, 891 (1996); differentiated as by Liao, Liu, Wang and
Xiang, Phys. Rev. X 9, 031041 (2019).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

import pyfactor as pf

# (enlarged corner, χ, the previous step's isometry) -> (p, b)
Factorize = Callable[[Array, int, Array], tuple[Array, Array]]


class Environment(NamedTuple):
    corner: Array  # [χ, χ], symmetric
    edge: Array  # [χ, d, χ], symmetric in its outer legs
    isometry: Array  # [χ·d, χ], the p that made them


def leading_subspace(
    matrix: Array, chi: int, previous: Array, *, warm: bool = True, **options: Any
) -> tuple[Array, Array]:
    """The default factorization. `warm` starts it from the previous step's isometry."""
    # Symmetries repeat eigenvalues, and a cut through such a multiplet has no derivative.
    trunc = pf.truncrank(chi, multiplet_tol=1e-6)
    p, b, _ = pf.eigh_subspace(matrix, trunc, guess=previous if warm else None, **options)
    return p, b


def aligned_subspace(matrix: Array, chi: int, previous: Array) -> tuple[Array, Array]:
    """In the basis nearest to the previous one, so that the entries converge."""
    return leading_subspace(matrix, chi, previous, align=previous)


def boundary(vector: Array, chi: int) -> Environment:
    """Close every outer leg with `vector`. Padded with zeros, because `scan` needs fixed shapes."""
    d = vector.shape[0]
    corner = jnp.zeros((chi, chi)).at[0, 0].set(1)
    edge = jnp.zeros((chi, d, chi)).at[0, :, 0].set(vector)
    return Environment(corner, edge, jnp.zeros((chi * d, chi)))


def quadrant(site: Array, top: Array, side: Array) -> Array:
    """Join `top[k, up, j]`, `side[i, left, k]` and `site[up, left, down, right]`.

    The result is a matrix `[(i down), (j right)]`.
    """
    x = jnp.einsum("iluj,uldr->idjr", jnp.tensordot(side, top, 1), site)
    return x.reshape(x.shape[0] * x.shape[1], -1)


def enlarged_corner(site: Array, env: Environment) -> Array:
    # The corner is used as a full matrix: even where it is diagonal, its derivative is not.
    return quadrant(site, jnp.tensordot(env.corner, env.edge, 1), env.edge)


def normalized(x: Array) -> Array:
    # No stop_gradient here: the scale's derivatives would grow with each step, and cost digits.
    return x / jnp.linalg.norm(x.ravel())


def step(site: Array, env: Environment, factorize: Factorize = leading_subspace) -> Environment:
    chi, d, _ = env.edge.shape
    p, b = factorize(enlarged_corner(site, env), chi, env.isometry)
    edge = p.T @ quadrant(site, p.reshape(chi, d, chi), env.edge)
    edge = edge.reshape(chi, chi, d).transpose(0, 2, 1)
    # Rounding would otherwise let the reflection symmetry drift.
    edge = edge + edge.transpose(2, 1, 0)
    return Environment(normalized(b), normalized(edge), lax.stop_gradient(p))


def qr_step(site: Array, env: Environment, factorize: Any = None) -> Environment:
    """QR-CTMRG (arXiv:2505.00494): the isometry comes from `C·T`, with no enlarged corner.

    It has the fixed point of `step`, at a fraction of the cost, but needs a corner of full rank.
    `factorize(matrix)` may replace the aligned `left_orth`.
    """
    chi, d, _ = env.edge.shape
    matrix = jnp.tensordot(env.corner, env.edge, 1).reshape(chi * d, chi)
    p, rest = factorize(matrix) if factorize else pf.left_orth(matrix, align=env.isometry)
    edge = p.T @ quadrant(site, p.reshape(chi, d, chi), env.edge)
    edge = edge.reshape(chi, chi, d).transpose(0, 2, 1)
    edge = edge + edge.transpose(2, 1, 0)
    corner = jnp.einsum("arb,bj->ajr", edge, rest).reshape(chi, chi * d) @ p
    return Environment(normalized(corner + corner.T), normalized(edge), lax.stop_gradient(p))


def aligned_step(site: Array, env: Environment) -> Environment:
    return step(site, env, aligned_subspace)


def converged(
    site: Array,
    env: Environment,
    advance: Callable[[Array, Environment], Environment] = aligned_step,
    **settings: Any,
) -> pf.FixedPoint:
    """The environment of the infinite lattice, from any start. `settings` go to `fixed_point`."""
    # The isometry is only carried along, and its vectors of least weight are noisy.
    settings = {"watch": lambda env: env[:2], **settings}
    return pf.fixed_point(lambda env, site: advance(site, env), env, site, **settings)


def converged_by_qr(site: Array, env: Environment, tol: float) -> pf.FixedPoint:
    """The fastest way to a gradient, from the environment of a nearby site."""
    # The vectors next to the cut take hundreds of QR steps to settle, but have almost no weight in
    # any observable. The square of the corner weighs them as an observable does.
    return converged(site, env, qr_step, tol=tol, watch=lambda env: env.corner @ env.corner)


def run(
    site: Array, env: Environment, steps: int, factorize: Factorize = leading_subspace
) -> Environment:
    """Grow the lattice by `steps` rows and columns on every side."""
    return lax.scan(lambda env, _: (step(site, env, factorize), None), env, length=steps)[0]
