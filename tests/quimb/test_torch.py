"""quimb on PyTorch tensors, through our drivers."""

from itertools import product

import numpy as np
import pytest

import pyfactor as pf
from tests.quimb.test_quimb import (
    SPECTRUM,
    XX,
    XY,
    assert_same_split,
    autoray,
    best_rank,
    decomp,
    qtn,
    truncated,
)
from tests.support.helpers import assert_close, gaussian, inner, slope, warns, with_eigenvalues
from tests.support.places import host

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def registered():
    pf.quimb.register(backends=("jax", "torch"))
    yield
    pf.quimb.unregister()


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("method", ["svd", "eigh", "svd:eig", "svds"])
def test_tensors_are_split_as_quimb_splits_numpy_arrays(torch_place, torch, rng, method, dtype):
    x = with_eigenvalues(rng, SPECTRUM, dtype).astype(dtype)
    for absorb, renorm, cutoff in product(("both", "left", None), (0, 1, 2, 3), (0.0, 0.1)):
        options = {"absorb": absorb, "renorm": renorm, "cutoff": cutoff, "max_bond": 4}
        if method == "svds" and renorm:
            continue  # quimb passes it to no iterative method.
        ours = decomp.array_split(torch_place(x), method=method, cutoff_mode="rel", **options)
        assert {type(part) for part in ours} <= {torch.Tensor, type(None)}
        stock = decomp.array_split(x, method="svd", cutoff_mode="rel", **options)
        assert_same_split(host(ours), stock, 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("method", ["qr", "lq", "qr:cholesky", "polar_right", "polar_left"])
def test_the_methods_that_keep_everything(torch_place, rng, method):
    x = gaussian(rng, (3, 5) if method in ("lq", "polar_left") else (5, 3), complex)
    ours = decomp.array_split(torch_place(x), method=method)
    assert_same_split(host(ours), decomp.array_split(x, method=method))


def test_a_batch_a_positive_root_and_the_error(torch_place, torch, rng):
    x = np.stack([with_eigenvalues(rng, np.multiply(SPECTRUM, c), complex) for c in (1, 0.3)])
    info, options = {}, {"cutoff": 0.1, "cutoff_mode": 2}
    ours = decomp.svd_truncated(torch_place(x), info=info, **options)
    assert_same_split(host(ours), decomp.svd_truncated._default_fn(x, **options))
    assert type(info["error"]) is torch.Tensor
    assert_close(host(info["error"]), np.hypot(0.2, 0.05) * np.array([1, 0.3]), 1e-12)
    ours = decomp.eigh_truncated(torch_place(x[0]), positive=1, shift=True, **options)
    assert_same_split(host(ours), decomp.svd_truncated._default_fn(x[0], **options))


@pytest.mark.parametrize(
    "options", [{}, {"absorb": "left", "renorm": 1}, {"method": "eigh", "renorm": 2}]
)
def test_the_gradient_at_repeated_values(torch_place, torch, rng, options):
    x, (w, dx) = np.diag([2, 1, 1, 0.5]), gaussian(rng, (2, 4, 4))
    dx = dx + dx.T if "method" in options else dx
    expected = slope(lambda x: inner(w, best_rank(x, 3, options.get("renorm", 0))), x, dx)

    def loss(x):
        return (torch_place(w) * truncated(x, max_bond=3, **options)).sum()

    tensor = torch_place(x).requires_grad_()
    loss(tensor).backward()
    mapped = torch.func.vmap(torch.func.grad(loss))(torch_place([x, x]))
    for gradient in (tensor.grad, *mapped):
        assert_close(inner(dx, host(gradient)), expected, 1e-9)


def test_a_gate_on_a_product_state(torch):
    def gate_slope(theta):
        """Of ⟨X⊗Y⟩ = −sin 2θ, after exp(−iθ X⊗X)."""
        theta = torch.tensor(theta, dtype=torch.float64, requires_grad=True)
        psi = qtn.MPS_computational_state("0000", dtype="complex128")
        psi.apply_to_arrays(torch.tensor)
        gate = theta.cos() * torch.eye(4).double() - 1j * theta.sin() * torch.tensor(XX)
        state = psi.gate_split(gate, (1, 2), cutoff=0.0).to_dense().reshape(2, 4, 2)
        value = torch.einsum("aib,ij,ajb", state.conj(), torch.tensor(XY), state).real
        return torch.autograd.grad(value, theta)[0].item()

    for theta in (0.3, np.pi / 4):  # The last has two equal values.
        assert abs(gate_slope(theta) + 2 * np.cos(2 * theta)) < 1e-12
    with warns(pf.DegeneracyWarning, "with no cutoff, zero values are kept"):
        gate_slope(0.0)


def test_only_the_named_backends_are_replaced(torch):
    def ours():
        x, calls = torch.eye(2, requires_grad=True), ("linalg.svd", "linalg.qr", "linalg.eigh")
        return {"_Attached" in autoray.do(f, x)[0].grad_fn.name() for f in calls}

    assert ours() == {True}
    assert autoray.do("linalg.svd", torch.ones(3, 2), full_matrices=True)[0].shape == (3, 3)
    pf.quimb.unregister()
    pf.quimb.register()
    assert ours() == {False}
    pf.quimb.register("torch")
    assert ours() == {True}
