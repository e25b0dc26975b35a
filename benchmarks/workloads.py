"""One value-and-gradient evaluation of the examples, on pyfactor and on `jnp.linalg`.

Each workload returns `(contenders, args)`. A contender is an un-jitted function of `*args` that
returns `(value, gradient)`; all but QR-CTMRG run the same example code, and differ only in the
factorization. One with "gpu" in its name does not run on a CPU. float64 must be enabled.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import ctmrg
import generic_ctmrg
import heisenberg_ipeps as heisenberg
import ising
import trg as levin_nave

Workload = tuple[dict[str, Callable[..., tuple[Array, Array]]], tuple[Any, ...]]
Eigh = Callable[[Array], tuple[Array, Array]]
SVD = Callable[[Array], tuple[Array, Array, Array]]

# Steps that prepare the input, and steps that are timed.
CTMRG_SETUP_STEPS, CTMRG_STEPS = 30, 16
TRG_SETUP_STEPS, TRG_STEPS = 7, 3
GENERIC_SETUP_SWEEPS, QR_SETUP_STEPS = 8, 300
# What gives a gradient to about 1e-6.
GENERIC_TOL, UNROLLED_STEPS, UNROLLED_SWEEPS = 1e-6, 20, 12


def _lorentzian_inverse(x: Array, values: Array) -> Array:
    """The usual stand-in for 1/x (Liao et al., Phys. Rev. X 9, 031041).

    Its width is that of rounding noise, so that it changes the gradient as little as it can.
    """
    return x / (x**2 + (1e-14 * jnp.abs(values).max()) ** 2)


@jax.custom_vjp
def _broadened_eigh(a: Array) -> tuple[Array, Array]:
    return tuple(jnp.linalg.eigh(a))


def _eigh_backward(factors: tuple[Array, ...], cotangents: tuple[Array, ...]) -> tuple[Array]:
    (w, v), (w_bar, v_bar) = factors, cotangents
    inner = jnp.diag(w_bar) + _lorentzian_inverse(w[None, :] - w[:, None], w) * (v.T @ v_bar)
    return (v @ ((inner + inner.T) / 2) @ v.T,)


_broadened_eigh.defvjp(lambda a: (_broadened_eigh(a),) * 2, _eigh_backward)


def _svd(a: Array, algorithm: lax.linalg.SvdAlgorithm | None = None) -> tuple[Array, Array, Array]:
    return tuple(lax.linalg.svd(a, full_matrices=False, algorithm=algorithm))


def _broadened(svd: SVD) -> SVD:
    """The same SVD of a real square matrix, with a broadened derivative."""

    def backward(factors: tuple[Array, ...], cotangents: tuple[Array, ...]) -> tuple[Array]:
        (u, s, vh), (u_bar, s_bar, vh_bar) = factors, cotangents
        left, right = u.T @ u_bar, vh @ vh_bar.T
        left, right = (left - left.T) / 2, (right - right.T) / 2
        inner = _lorentzian_inverse(s[None, :] - s[:, None], s) * (left + right)
        inner += _lorentzian_inverse(s[None, :] + s[:, None], s) * (left - right)
        return (u @ (inner + jnp.diag(s_bar)) @ vh,)

    broadened = jax.custom_vjp(lambda a: svd(a))
    broadened.defvjp(lambda a: (svd(a),) * 2, backward)
    return broadened


def _subspace_by(eigh: Eigh) -> ctmrg.Factorize:
    def factorize(matrix: Array, chi: int, _previous: Array) -> tuple[Array, Array]:
        w, v = eigh(matrix)
        kept = jnp.argsort(-jnp.abs(w))[:chi]
        return v[:, kept], jnp.diag(w[kept])

    return factorize


def _split_by(svd: SVD) -> levin_nave.Split:
    def split(matrices: Array, chi: int) -> tuple[Array, Array]:
        u, s, vh = jax.vmap(svd)(matrices)
        root = jnp.sqrt(s[:, :chi])
        return u[:, :, :chi] * root[:, None, :], root[:, :, None] * vh[:, :chi]

    return split


def simple_update(D: int, tau: float = 0.1, steps: int = 40) -> np.ndarray:
    """A Heisenberg iPEPS from imaginary-time evolution, for a realistic corner spectrum.

    All four bonds take the gate 1 − τ S·S at once, and are cut back to D in the mean field of
    their weights (Jiang, Weng and Xiang, Phys. Rev. Lett. 101, 090603).
    """
    half_gate = np.concatenate([np.eye(2)[None], tau**0.5 * heisenberg.SPIN])
    a, weights = np.eye(2)[0].reshape(2, 1, 1, 1, 1), np.ones(1)
    for _ in range(steps):
        for _leg in range(4):
            a = np.einsum("kst,tuldr->sldruk", half_gate, a, optimize=True)
            a = a.reshape(*a.shape[:4], -1)
        a = heisenberg.symmetrized(a)
        root = np.sqrt(np.kron(weights, [1, tau / 4, tau / 4, tau / 4]))
        rest = (a * np.einsum("u,l,d->uld", root, root, root)[..., None]).reshape(-1, len(root))
        weights, basis = np.linalg.eigh(rest.T @ rest)
        weights, basis = np.abs(weights[::-1][:D]) / weights[-1], basis[:, ::-1][:, :D]
        for _leg in range(4):
            a = np.tensordot(a, basis, (1, 0))
    # Noise lifts the exact U(1) multiplets, as an optimisation without symmetries does. The
    # contenders from jnp.linalg have no derivative at them.
    noise = heisenberg.symmetrized(np.random.default_rng(0).normal(size=a.shape))
    return heisenberg.symmetrized(heisenberg.symmetrized(a) + 0.02 * noise)


def _energy_by_qr(a: Array, env: ctmrg.Environment, steps: int, remat: bool = False) -> Array:
    """Unrolled QR-CTMRG on `jnp.linalg`. With `remat`, the backward pass repeats each step."""
    a = heisenberg.symmetrized(a)
    site = heisenberg.double_layer(a, a)

    def step(env: ctmrg.Environment, _: None) -> tuple[ctmrg.Environment, None]:
        return ctmrg.qr_step(site, env, jnp.linalg.qr), None

    return heisenberg.measured(
        a, lax.scan(jax.checkpoint(step) if remat else step, env, length=steps)[0]
    )


@partial(jax.jit, static_argnums=1)
def _settled(a: Array, chi: int) -> ctmrg.Environment:
    full, start = (
        partial(ctmrg.leading_subspace, alg="full"),
        heisenberg.open_boundary(a.shape[-1], chi),
    )
    return ctmrg.run(heisenberg.double_layer(a, a), start, CTMRG_SETUP_STEPS, full)


def ipeps(D: int, chi: int) -> Workload:
    """The Heisenberg energy and its gradient, through CTMRG from a converged environment."""
    factorizations = {
        "pyfactor": ctmrg.leading_subspace,
        "pyfactor, cold": partial(ctmrg.leading_subspace, warm=False),
        "jax": _subspace_by(jnp.linalg.eigh),
        "jax: eigh, broadened": _subspace_by(_broadened_eigh),
    }
    a = jnp.asarray(simple_update(D))
    contenders = {
        name: jax.value_and_grad(partial(heisenberg.energy, steps=CTMRG_STEPS, factorize=factorize))
        for name, factorize in factorizations.items()
    }
    contenders["jax: QR-CTMRG"] = jax.value_and_grad(partial(_energy_by_qr, steps=CTMRG_STEPS))
    return contenders, (a, _settled(a, chi))


def fixed_ipeps(D: int, chi: int) -> Workload:
    """The same by QR-CTMRG, implicit and unrolled, from the environment of a nearby tensor.

    "exact" is the reference for both gradients.
    """

    def implicit(tol: float, a: Array, env: ctmrg.Environment) -> Array:
        a = heisenberg.symmetrized(a)
        found = ctmrg.converged_by_qr(heisenberg.double_layer(a, a), env, tol)
        return heisenberg.measured(a, found.x)

    @jax.jit
    def nearby(a: Array) -> ctmrg.Environment:
        # At the larger sizes, a step with the enlarged corner would take most of the time.
        random = jax.random.normal(jax.random.key(0), (chi, D * D, chi))
        edge = heisenberg.open_boundary(D, chi).edge + 1e-2 * (random + random.T) / chi
        start = ctmrg.Environment(
            jnp.diag(0.9 ** jnp.arange(chi)), edge, jnp.zeros((chi * D * D, chi))
        )
        site = heisenberg.double_layer(a, a)
        return lax.fori_loop(0, QR_SETUP_STEPS, lambda _, env: ctmrg.qr_step(site, env), start)

    a = jnp.asarray(simple_update(D))
    noise = heisenberg.symmetrized(np.random.default_rng(1).normal(size=a.shape))
    losses = {
        "pyfactor": partial(implicit, 1e-8 if D > 6 else 3e-8),
        "jax: QR-CTMRG": partial(_energy_by_qr, steps=UNROLLED_STEPS, remat=D > 6),
        "exact": partial(implicit, 3e-10 if D > 6 else 1e-11),
    }
    start = nearby(heisenberg.symmetrized(a + 1e-3 * noise))
    return {name: jax.value_and_grad(loss) for name, loss in losses.items()}, (a, start)


def _projectors_by(svd: SVD) -> generic_ctmrg.Projectors:
    def projectors(quadrants: list[Array], chi: int, _: Array) -> tuple[Array, Array, Array]:
        upper, lower = quadrants[0] @ quadrants[1], quadrants[2] @ quadrants[3]
        u, s, vh = jax.vmap(jax.vmap(svd))(upper @ lower)
        # What is smaller is mostly the rounding in the product.
        kept = s[..., :chi] > 1e-12 * s[..., :1]
        root = jnp.where(kept, jnp.where(kept, s[..., :chi], 1) ** -0.5, 0)[..., None]
        p, q = lower @ (root * vh[..., :chi, :]).mT, (root * u[..., :chi].mT) @ upper
        return p, q, kept.sum(axis=-1)

    return projectors


def _unaligned(quadrants: list[Array], chi: int, _: Array) -> tuple[Array, Array, Array]:
    return generic_ctmrg.by_pyfactor(quadrants, chi, None)


def _layers(a: Array) -> Array:
    """The double layers of a 2×2 cell: the plain one, and then one for each spin operator."""
    operators = np.concatenate([np.eye(2)[None], heisenberg.SPIN])
    both = jnp.einsum("yxsuldr,kst,yxtULDR->yxkuUlLdDrR", a, operators, a)
    return both.reshape(2, 2, len(operators), *[a.shape[-1] ** 2] * 4)


def _cell_energy(advance: Any, a: Array, env: generic_ctmrg.Environment) -> tuple[Array, Any]:
    """`advance(sites, env)` gives the environment, and a report that is passed on."""
    tensors = _layers(a)
    env, report = advance(tensors[:, :, 0], env)
    return -2 * generic_ctmrg.correlations(tensors[:, :, 0], tensors[:, :, 1:], env).sum(), report


def _cell(D: int, seed: int, size: float) -> Array:
    shape = (2, 2, 2, D, D, D, D)
    return jnp.asarray(size * np.random.default_rng(seed).normal(size=shape) / (2 * D**4) ** 0.5)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _swept(a: Array, chi: int, sweeps: int, projectors: Any) -> generic_ctmrg.Environment:
    legs = np.broadcast_to(np.eye(a.shape[-1]).ravel(), (4, 2, 2, a.shape[-1] ** 2))
    start = generic_ctmrg.boundary(legs, chi)
    return generic_ctmrg.run(_layers(a)[:, :, 0], start, sweeps, projectors)[0]


def _cell_gradients(advances: dict[str, Any]) -> dict[str, Any]:
    return {
        name: jax.value_and_grad(partial(_cell_energy, advance), has_aux=True)
        for name, advance in advances.items()
    }


def generic_ipeps(D: int, chi: int) -> Workload:
    """The Heisenberg energy of a 2×2 cell, through one sweep from a converged environment.

    Beside the energy, each contender returns how much of χ each move has used.
    """
    polar = partial(_svd, algorithm=lax.linalg.SvdAlgorithm.POLAR)
    variants = {
        "pyfactor": _unaligned,
        "jax: svd, broadened": _projectors_by(_broadened(_svd)),
        "jax: gpu polar svd, broadened": _projectors_by(_broadened(polar)),
    }
    if D > 4:  # There the default driver takes half a minute for each run.
        del variants["jax: svd, broadened"]
    a = simple_update(D) + _cell(D, 1, 0.02)
    sweeps = {n: partial(generic_ctmrg.run, sweeps=1, projectors=f) for n, f in variants.items()}
    return _cell_gradients(sweeps), (a, _swept(a, chi, GENERIC_SETUP_SWEEPS, _unaligned))


def fixed_generic_ipeps(D: int, chi: int) -> Workload:
    """The same cell, implicit and unrolled, from the environment of a nearby one."""
    advances = {
        "pyfactor": partial(generic_ctmrg.converged, tol=GENERIC_TOL),
        "jax: pyfactor, unrolled": partial(generic_ctmrg.run, sweeps=UNROLLED_SWEEPS),
        "exact": partial(generic_ctmrg.converged, tol=1e-8),
    }
    a = simple_update(D) + _cell(D, 1, 0.02)
    start = _swept(a + _cell(D, 2, 1e-3), chi, UNROLLED_STEPS, generic_ctmrg.by_pyfactor)
    return _cell_gradients(advances), (a, start)


def trg(chi: int) -> Workload:
    """ln Z of the critical Ising model, and its gradient by a tensor that has grown to full rank.

    Zero padding would make the steps cheaper for pyfactor, and the plain gradients NaN.
    """
    polar = partial(_svd, algorithm=lax.linalg.SvdAlgorithm.POLAR)
    splits = {
        "pyfactor": levin_nave.balanced_split,
        "jax": _split_by(_svd),
        "jax: svd, broadened": _split_by(_broadened(_svd)),
        "jax: gpu polar svd": _split_by(polar),
        "jax: gpu polar svd, broadened": _split_by(_broadened(polar)),
    }

    @jax.jit
    def grown(beta: float) -> Array:
        start = levin_nave.padded(ising.site_tensor(beta), chi)
        return levin_nave.run(start, TRG_SETUP_STEPS, splits["jax"])[0]

    contenders = {
        name: jax.value_and_grad(partial(levin_nave.log_z, steps=TRG_STEPS, split=split))
        for name, split in splits.items()
    }
    return contenders, (grown(ising.CRITICAL_BETA),)
