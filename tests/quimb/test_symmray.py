"""symmray's block-sparse arrays, cut across their sectors by ours."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.support.helpers import assert_close

qtn, sr = map(pytest.importorskip, ("quimb.tensor", "symmray"))
W, OTHER = np.arange(9.0).reshape(3, 3), np.diag([3.0, 0.2, 0.1])


@pytest.fixture(autouse=True)
def registered():
    pf.quimb.register()
    with jax.numpy_rank_promotion("allow"):
        yield
    pf.quimb.unregister()


def split(b, put, **options):
    x = sr.Z2Array.from_blocks({(0, 0): b, (1, 1): put(OTHER)}, duals=(False, True))
    return qtn.Tensor(x, "ab").split("a", get="tensors", **options)


def loss(b, put, **options):
    left, right = split(b, put, **options)
    return (put(W) * (left @ right).data.blocks[0, 0]).sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("options", [{"cutoff": 0.0}, {"max_bond": 4}], ids=str)
def test_a_doublet_inside_a_sector(transform, options):
    gradient = transform(jax.grad(lambda b: loss(b, jnp.asarray, **options)))
    assert_close(gradient(np.diag([2.0, 2.0, 1.0])), W, 1e-14)


@pytest.mark.torch
@pytest.mark.parametrize("fermionic", [False, True])
def test_every_cut_is_that_of_stock_symmray(fermionic, torch):
    pf.quimb.register("torch")
    x = sr.utils.get_rand(
        "U1", (12, 10), fermionic=fermionic, seed=1, dtype="complex128", charge=2 * fermionic
    )
    tensors = x.copy()
    tensors.apply_to_arrays(torch.tensor)
    cuts = [
        {"max_bond": 1},
        {"max_bond": 5},
        {"cutoff": 0.5},
        {"cutoff": 0.2, "cutoff_mode": "rsum2"},
    ]
    for cut, absorb in product(cuts, ("both", "left", "right")):
        (left, _, right), stock = (y.svd_truncated(absorb=absorb, **cut) for y in (tensors, x))
        assert left.indices[1].chargemap == stock[0].indices[1].chargemap
        rebuilt = left @ right
        rebuilt.apply_to_arrays(np.asarray)
        assert rebuilt.allclose(stock[0] @ stock[2])


def test_a_multiplet_is_kept_whole_and_unregister_restores():
    method, b = sr.Z2Array._split_abelian_dynamic, jnp.diag(jnp.array([2.0, 2.0, 1.0]))
    assert split(b, jnp.asarray, max_bond=2)[0].shape == (6, 3)
    pf.quimb.unregister()
    assert sr.Z2Array._split_abelian_dynamic is method.__wrapped__
