"""The tensor renormalization group (TRG) of Levin and Nave, Phys. Rev. Lett. 99, 120601 (2007).

Each step splits the tensors of a square lattice along alternating diagonals, and joins the four
halves around every second plaquette into one tensor of a lattice with half as many sites.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

import pyfactor as pf

# (a batch of matrices, χ) -> (left, right), each with the square root of the χ largest values
Split = Callable[[Array, int], tuple[Array, Array]]


def balanced_split(matrices: Array, chi: int) -> tuple[Array, Array]:
    """The default factorization."""
    # Neither a cut through a multiplet nor the square root of a zero has a derivative.
    trunc = pf.truncrank(chi, multiplet_tol=1e-6) & pf.trunctol(rtol=1e-12)
    left, right, _ = pf.svd_split(matrices, trunc)
    return left, right


def padded(tensor: Array, chi: int) -> Array:
    """Widen each leg to χ with zeros, because `scan` needs fixed shapes."""
    return jnp.pad(tensor, (0, chi - tensor.shape[0]))


def step(tensor: Array, split: Split = balanced_split) -> Array:
    """Coarse-grain `tensor[up, left, down, right]`."""
    chi = tensor.shape[0]
    diagonals = jnp.stack([tensor, jnp.einsum("uldr->ldru", tensor)])
    left, right = split(diagonals.reshape(2, chi**2, chi**2), chi)
    up_left, left_down = left.reshape(2, chi, chi, chi)
    down_right, right_up = right.reshape(2, chi, chi, chi)
    # The plaquette has the bonds n, w, s and e; each half points its new leg away from it.
    upper = jnp.einsum("awn,ned->adwe", down_right, left_down)
    lower = jnp.einsum("bsw,esc->webc", right_up, up_left)
    return jnp.einsum("adwe,webc->abcd", upper, lower)


def run(tensor: Array, steps: int, split: Split = balanced_split) -> tuple[Array, Array]:
    """The tensor that stands for 2^steps sites, and the ln Z per site taken out of its scale."""

    def rescaled_step(tensor: Array, _: None) -> tuple[Array, Array]:
        tensor = step(tensor, split)
        scale = jnp.linalg.norm(tensor.ravel())
        return tensor / scale, jnp.log(scale)

    tensor, logs = lax.scan(rescaled_step, tensor, length=steps)
    return tensor, logs @ 0.5 ** jnp.arange(1, steps + 1)


def log_z(tensor: Array, steps: int, split: Split = balanced_split) -> Array:
    """ln Z per site on a torus of 2^steps sites."""
    tensor, extracted = run(tensor, steps, split)
    return extracted + jnp.log(jnp.einsum("ulul", tensor)) / 2**steps
