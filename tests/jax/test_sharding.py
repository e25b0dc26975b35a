"""Sharded batches and sharded rows, on four host devices and in two processes."""

import os
import re
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pyfactor as pf
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    warns,
    with_singular_values,
)

ROOT = Path(__file__).resolve().parents[2]
ROWS = 4 * 101  # No other array has this many of anything.


def mesh_of(kind, shape=(4,)):
    names = ("x", "y")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def differentiated(rng, f, a, mesh, ambient=True):
    """The compiled program, after checking its value and gradient against the NumPy route."""
    w, da = gaussian(rng, f(a).shape, a.dtype), gaussian(rng, a.shape, a.dtype)
    sharding = NamedSharding(mesh, P("x"))
    arguments = jax.device_put((a, w), sharding)
    with jax.set_mesh(mesh) if ambient else nullcontext():
        both = jax.value_and_grad(lambda x, w: (f(x) * w.conj()).real.sum())
        compiled = jax.jit(both).lower(*arguments).compile()
        value, gradient = compiled(*arguments)
    assert gradient.sharding.is_equivalent_to(sharding, a.ndim)
    assert_close(value, inner(w, f(a)), 1e-10)
    slope = inner(w, f(a + 1e-7 * da) - f(a - 1e-7 * da)) / 2e-7
    assert_close(inner(np.conj(gradient), da), slope, 1e-5)
    return compiled.as_text()


def _qr(a):
    return pf.qr_compact(a).q


def _split(a):
    def product(x):
        left, right, info = pf.svd_split(x, 2)
        return left @ right * info.values[..., :1, None]

    return product(a) if isinstance(a, np.ndarray) else jax.vmap(product)(a)


def _eigen(a):
    return pf.eig_trunc(a @ adjoint(a), 2).v


def _function(a):
    return pf.eigh_function(a @ adjoint(a), lambda x: x**0.5)


@pytest.mark.parametrize(
    ("f", "mesh", "ambient"),
    [
        (_qr, (AxisType.Explicit, (2, 2)), False),
        (_split, (AxisType.Explicit,), True),
        (_eigen, (AxisType.Auto,), False),
        (_function, (AxisType.Explicit,), True),
    ],
    ids=["qr", "split under vmap", "eig", "function"],
)
def test_a_sharded_batch_is_never_gathered(f, mesh, ambient, rng):
    a = gaussian(rng, (8, 3, 5), np.complex128)
    program = differentiated(rng, f, a, mesh_of(*mesh), ambient)
    assert not re.search("all-to-all|collective-permute", program)
    # A check that is raised sends the host a few numbers for each matrix.
    gathered = re.findall(r"= (.*) all-gather(?:-start)?\(", program)
    assert all(re.fullmatch(r"\w+\[8\]\{0\}", shape) for shape in gathered), gathered


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_matrix_on_the_last_device_warns_once(kind):
    a = np.stack([np.diag([2.0, 1])] * 7 + [np.eye(2)])
    a = jax.device_put(a, NamedSharding(mesh_of(kind), P("x")))
    with pf.diagnostics() as found:
        jax.jit(jax.grad(lambda a: pf.svd_trunc(a, 1).s.sum()))(a)
    assert [(entry.kind, entry.count) for entry in found] == [("cut", 1)]


def _tall_qr(a):
    q, r = pf.qr_compact(a, alg="sharded")
    return (q * r[:1]) @ r


def _tall_svd(a):
    u, s, vh, info = pf.svd_trunc(a, 3, alg="sharded")
    return (u * s[None]) @ vh * info.error + u @ vh.conj()


@pytest.mark.parametrize(
    ("f", "columns", "mesh"),
    [
        (_tall_qr, 6, (AxisType.Auto, (2, 2))),
        (_tall_qr, 6, (AxisType.Explicit,)),
        (_tall_svd, 20, (AxisType.Explicit,)),
        (_tall_svd, 90, (AxisType.Auto,)),
    ],
)
def test_no_device_holds_all_rows(f, columns, mesh, rng):
    values = 10 * np.arange(1.0, columns + 1) ** -2
    a = with_singular_values(rng, (ROWS, columns), values, np.complex128)
    program = differentiated(rng, f, a, mesh_of(*mesh), ambient=mesh[0] == AxisType.Explicit)
    shapes = {tuple(map(int, s.split(","))) for s in re.findall(r"\w\[([\d,]+)\]", program)}
    assert not [shape for shape in shapes if ROWS in shape or {4, 101} <= set(shape)]
    assert max(np.prod(shape) for shape in shapes) <= a.size / 2


def test_sharded_rows_of_low_rank_and_of_a_flat_spectrum(rng):
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("x"))
    a = with_singular_values(rng, (ROWS, 20), np.linspace(1, 1 - 1e-6, 20))
    low = a[:, [0, 0, 1]] * [1, 1, 0]
    q, r = map(np.asarray, pf.qr_compact(jax.device_put(low, sharding), alg="sharded"))
    assert_close(q @ r, low, 1e-14)
    assert_close(q.T @ q, np.eye(3), 1e-14)
    out = pf.svd_trunc(jax.device_put(a, sharding), 3, alg="sharded")
    assert not out.info.partial
    assert_close(out.s, np.linspace(1, 1 - 1e-6, 20)[:3], 1e-14)
    # With so few rows, the full route would gather the matrix.
    few = with_singular_values(rng, (40, 40), np.linspace(1, 1 - 1e-6, 40))
    with warns(pf.ConvergenceWarning):
        jax.block_until_ready(pf.svd_trunc(jax.device_put(few, sharding), 3, alg="sharded"))


def test_inside_shard_map_each_device_warns_for_itself():
    mesh, a = mesh_of(AxisType.Explicit), np.array([np.diag([2.0, x]) for x in (1, 1, 2, 1)])
    gradient = jax.grad(lambda x: pf.svd_vals(x)[:, 0].sum())
    spread = jax.shard_map(gradient, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    with warns(pf.DegeneracyWarning):
        found = np.asarray(jax.jit(spread)(jax.device_put(a, NamedSharding(mesh, P("x")))))
    assert_close(found[3], jnp.diag(jnp.array([1.0, 0.0])), 1e-15)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    command = [sys.executable, ROOT / "examples" / "sharded_svd.py", "--coordinator", address]
    settings = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    settings |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)}
    processes = [
        subprocess.Popen(
            [*command, "--processes", "2", "--process", str(index)],
            env=settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(2)
    ]
    try:
        for process in processes:
            output = process.communicate(timeout=400)[0]
            assert process.returncode == 0, output
            assert output.count("on 4 devices") == 2
    finally:
        for process in processes:
            process.kill()
