"""Our drivers against quimb's own, and quimb's algorithms through ours."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from pyfactor.quimb import _splits
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    slope,
    warns,
    with_eigenvalues,
    with_singular_values,
)

autoray = pytest.importorskip("autoray")
qtn = pytest.importorskip("quimb.tensor")
decomp = qtn.decomp

ROOT = Path(__file__).resolve().parents[2]
SPECTRUM = [3, 1.5, 0.7, 0.2, 0.05]
ABSORBS = list(decomp._ABSORB_MAP)
MODES = list(decomp._CUTOFF_MODE_MAP)
X, Y = np.array([[0, 1], [1, 0]], complex), np.array([[0, -1j], [1j, 0]])


@pytest.fixture(autouse=True)
def registered():
    pf.quimb.register()
    with jax.numpy_rank_promotion("allow"):  # quimb relies on it.
        yield
    pf.quimb.unregister()


def assert_same_split(ours, stock, tolerance=1e-12):
    """Equal, up to one phase for each column of the left factor and row of the right one."""
    assert [x is None for x in ours] == [x is None for x in stock]
    left, s, right = (None if x is None else np.asarray(x) for x in ours)
    if s is not None:
        assert_close(s, stock[1], tolerance)
    if left is not None:
        phase = np.exp(1j * np.angle((left.conj() * stock[0]).sum(axis=-2)))
        assert_close(left * phase[..., None, :], stock[0], tolerance)
    if right is not None:
        if left is None:
            phase = np.exp(1j * np.angle((right * stock[2].conj()).sum(axis=-1)))
        assert_close(right * phase.conj()[..., None], stock[2], tolerance)


def compare(name, x, **options):
    """On a NumPy array our driver runs the formulas of the JAX one, with nothing to compile."""
    stock = getattr(decomp, name)._default_fn(x, **options)
    assert_same_split(getattr(_splits, name)(x, **options), stock)


@pytest.mark.parametrize("mode", MODES)
def test_every_cutoff_with_every_bond_and_renormalisation(rng, mode):
    wide = with_singular_values(rng, (5, 7), SPECTRUM, complex)
    signed = with_eigenvalues(rng, np.multiply(SPECTRUM, [1, -1, 1, -1, -1]), complex)
    positive = with_eigenvalues(rng, SPECTRUM)
    for cutoff, max_bond, renorm in product((-1, 0, 0.03, 0.3, 99), (-1, 2, 9), (0, 1, 2, 3)):
        options = {"cutoff": cutoff, "cutoff_mode": mode, "max_bond": max_bond, "renorm": renorm}
        compare("svd_truncated", wide, **options)
        if isinstance(mode, int):
            compare("eigh_truncated", signed, absorb=None, **options)
            compare("eigh_truncated", positive, positive=1, **options)


@pytest.mark.parametrize("absorb", ABSORBS)
@pytest.mark.parametrize("dtype", [float, complex])
def test_every_absorb(rng, absorb, dtype):
    code = decomp._ABSORB_MAP[absorb]
    for renorm in (0, 1, 2):
        options = {"cutoff": 0.1, "renorm": renorm}
        x = with_singular_values(rng, (6, 5), SPECTRUM, dtype)
        compare("svd_truncated", x, absorb=absorb, **options)
        compare("eigh_truncated", with_eigenvalues(rng, SPECTRUM, dtype), absorb=code, **options)
    for shape in ((5, 3), (2, 3, 5)):
        x = gaussian(rng, shape, dtype)
        if code in (None, 2, 0, 12, -12):
            with pytest.raises(ValueError, match="needs singular values"):
                _splits.qr_stabilized(x, absorb)
            continue
        left, _, right = ours = _splits.qr_stabilized(x, absorb)
        # quimb's phases are those of a real diagonal, which LAPACK always gives.
        stock = decomp.qr_stabilized._default_fn(x, absorb)
        assert_same_split(ours, stock)
        assert_close(*((right, stock[2]) if left is None else (left, stock[0])), 1e-12)


@pytest.mark.parametrize("mode", ["abs", "rel"])
def test_a_batch_shares_its_threshold_and_its_bond(rng, mode):
    spectra = [SPECTRUM, [1, 0.9, 0.8, 0.1, 0.01], [0.02, 0.015, 0.01, 0.005, 0.001]]
    x = np.stack([with_eigenvalues(rng, values, complex) for values in spectra])
    for name, cutoff, renorm in product(("svd_truncated", "eigh_truncated"), (0.25, 0.75), (0, 2)):
        compare(name, x, cutoff=cutoff, cutoff_mode=decomp._CUTOFF_MODE_MAP[mode], renorm=renorm)
    with pytest.raises(ValueError, match="only cutoff_mode='abs' or 'rel'"):
        _splits.svd_truncated(x, cutoff=0.1, cutoff_mode="rsum2")


@pytest.mark.parametrize("absorb", [None, 0, 1])
@pytest.mark.parametrize("cutoff", [0.0, 1e-10])
def test_eigh_with_a_shift_and_negative_values(rng, absorb, cutoff):
    x = with_eigenvalues(rng, [2, 1, 0.001, -0.1], complex)
    for shift in (False, True, 0.01):
        compare("eigh_truncated", x, cutoff=cutoff, absorb=absorb, positive=1, shift=shift)


def test_exact_zeros_and_the_error():
    x = np.diag([2.0, 1.0, 0.0])
    compare("svd_truncated", x, cutoff=0.0, renorm=2)
    compare("svd_truncated", 0 * x, cutoff=1e-10, renorm=2, absorb="s")
    for info, expected in (({}, {"error": 1}), ({"error": None}, {"error": 1}), ({0: 0}, {0: 0})):
        _splits.svd_truncated(x, max_bond=1, info=info)
        assert info == expected


@pytest.mark.parametrize(
    "options",
    [
        {"method": "svd", "cutoff": 0.01, "cutoff_mode": "rsum2", "renorm": True, "absorb": None},
        {"method": "eigh", "cutoff": 0.1, "max_bond": 4, "absorb": "left"},
        {"method": "svd:eig", "cutoff": 0.1},
        {"method": "lq"},
        {"method": "qr:cholesky"},
        {"method": "polar_right"},
        {"method": "polar_left"},
    ],
    ids=lambda options: options["method"],
)
def test_jax_arrays_give_what_stock_quimb_gives(rng, options):
    x = with_eigenvalues(rng, SPECTRUM, complex)
    x = jnp.asarray(gaussian(rng, (5, 3), complex) if "polar" in options["method"] else x)
    ours = decomp.array_split(x, **options)
    assert "pyfactor" in str(jax.make_jaxpr(lambda x: decomp.array_split(x, **options))(x))
    pf.quimb.unregister()
    assert_same_split(ours, jax.tree.map(np.asarray, decomp.array_split(x, **options)))


def test_unregister_restores_and_other_calls_pass_through():
    def routes():
        x, calls = jnp.eye(2), ("linalg.svd", "linalg.qr", "linalg.eigh", "svd_truncated")
        programs = [jax.make_jaxpr(lambda x, f=f: autoray.do(f, x))(x) for f in calls]
        return {"pyfactor" in str(program) for program in programs}

    pf.quimb.register()
    assert routes() == {True}
    assert_close(autoray.do("linalg.svd", -jnp.eye(1))[2], -np.eye(1), 0)
    assert autoray.do("linalg.svd", jnp.ones((3, 2)), full_matrices=True)[0].shape == (3, 3)
    assert autoray.get_lib_fn("numpy", "svd_truncated") is decomp.svd_truncated_numpy
    for _ in range(2):
        pf.quimb.unregister()
        assert routes() == {False}


@pytest.mark.parametrize("backends", ["pytorch", ("jax", "numpy"), ()])
def test_an_unknown_backend_is_refused(backends):
    with pytest.raises(ValueError, match="backends must be some of"):
        pf.quimb.register(backends)


def test_quimb_is_imported_only_by_register():
    code = (
        "import sys, pyfactor.quimb; pyfactor.quimb.unregister()\n"
        "assert not {'quimb', 'autoray'} & set(sys.modules)\n"
        "sys.modules['quimb'] = None; pyfactor.quimb.register()"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "ImportError: pyfactor.quimb needs quimb" in done.stderr


def truncated(x, **options):
    left, right = qtn.Tensor(x, "ab").split("a", get="arrays", **options)
    return left @ right


def best_rank(x, k, renorm=0):
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    factor = np.linalg.norm(s, renorm) / np.linalg.norm(s[:k], renorm) if renorm else 1
    return (u[:, :k] * s[:k] * factor) @ vh[:k]


@pytest.mark.parametrize(
    ("options", "compiled"),
    [
        ({}, False),
        ({"absorb": "left", "renorm": 1}, True),
        ({"method": "eigh", "renorm": 2}, True),
        ({"method": "svd:eig"}, True),
    ],
)
def test_the_gradient_at_repeated_values(rng, options, compiled):
    x, (w, dx) = np.diag([2, 1, 1, 0.5]), gaussian(rng, (2, 4, 4))
    dx = dx + dx.T if "method" in options else dx
    gradient = jax.grad(lambda x: inner(w, truncated(x, max_bond=3, **options)))
    found = (jax.jit(gradient) if compiled else gradient)(jnp.asarray(x))
    expected = slope(lambda x: inner(w, best_rank(x, 3, options.get("renorm", 0))), x, dx)
    assert_close(inner(dx, found), expected, 1e-9)


@pytest.mark.parametrize("method", ["svds", "isvd", "rsvd", "eigsh"])
def test_an_iterative_method_takes_traced_arrays_while_registered(method):
    x = np.diag([2, 1, 1, 0.5])
    assert_close(
        jax.jit(lambda x: truncated(x, method=method, max_bond=3))(x), x * (x > 0.5), 1e-14
    )
    pf.quimb.unregister()
    assert decomp._SPLIT_FNS[method] is getattr(decomp, method)


def test_a_cutoff_pads_under_jit_and_trims_outside(rng):
    x = jnp.asarray(with_singular_values(rng, (5, 4), [2, 1]))

    def split(x):
        return qtn.Tensor(x, "ab").split("a", get="arrays")

    left, right = jax.jit(split)(x)
    assert left.shape == (5, 4) and not left[:, 2:].any()
    assert_close(left @ right, x, 1e-14)
    assert split(x)[0].shape == (5, 2)


def test_sdc_compression_has_an_exact_gradient_under_jit(rng):
    psi = qtn.MPS_rand_state(4, 3, seed=1)
    x, w = psi[1].data, gaussian(rng, (16, 1))
    dx = gaussian(rng, x.shape)
    psi.apply_to_arrays(jnp.asarray)

    def loss(x):
        moved = psi.copy()
        moved[1].modify(data=x)
        compressed = qtn.tensor_network_1d_compress(moved, 2, method="sdc", optimize="greedy")
        return inner(w, compressed.to_dense(optimize="greedy"))

    both = jax.jit(jax.value_and_grad(loss))
    assert_close(inner(both(x)[1], dx), slope(lambda x: both(x)[0], x, dx), 1e-8)


def correlation(theta, generator, observable, **options):
    """The expectation after exp(−iθ generator) on the middle of |0000⟩."""
    psi = qtn.MPS_computational_state("0000", dtype="complex128")
    psi.apply_to_arrays(jnp.asarray)
    gate = jnp.cos(theta) * np.eye(4) - 1j * jnp.sin(theta) * generator
    state = psi.gate_split(gate, (1, 2), **options).to_dense().reshape(2, 4, 2)
    return jnp.einsum("aib,ij,ajb", state.conj(), observable, state).real


XX, XY = np.kron(X, X), np.kron(X, Y)


def gate_slope(**options):
    """Of ⟨X⊗Y⟩ = −sin 2θ."""
    return jax.grad(lambda theta: correlation(theta, XX, XY, **options))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_gate_on_a_product_state_with_no_cutoff(transform):
    gradient = transform(gate_slope(cutoff=0.0))
    with warns(pf.DegeneracyWarning, "with no cutoff, zero values are kept"):
        assert np.isfinite(gradient(0.0))
    for theta in (1e-3, 0.3, np.pi / 4):  # The last has two equal values.
        assert abs(gradient(theta) + 2 * np.cos(2 * theta)) < 1e-12


def test_a_gate_at_the_identity_does_as_the_manual_says():
    assert_close(jax.jit(gate_slope(cutoff=0.0, absorb="right"))(0.0), -2.0, 1e-14)
    with_cutoff = jax.jit(gate_slope())
    assert with_cutoff(0.0) == 0
    assert abs(with_cutoff(9e-6)) < 1e-12
    assert_close(with_cutoff(2e-5), -2 * np.cos(4e-5), 1e-11)


def test_a_kept_zero_warns_even_if_no_cotangent_shows_it():
    def loss(x):
        return 0 * _splits.svd_truncated(x, cutoff=0.0, absorb="rfactor")[2].sum()

    with warns(pf.DegeneracyWarning, "with no cutoff"):
        jax.jit(jax.grad(loss))(np.diag([1.0, 0, 0])[:, :2])


def test_qr_is_exact_for_any_loss_at_full_rank_and_for_a_contracted_bond_below_it(rng):
    w, dx, full = gaussian(rng, (3, 3, 4), complex)
    deficient = gaussian(rng, (3, 1), complex) @ gaussian(rng, (1, 4), complex)

    def loss(x, contracted):
        q, _, r = decomp.array_split(x, method="qr")
        return jnp.where(contracted, inner(w, q @ r) ** 2, inner(w[:, :3], q))

    def stock(x):
        return inner(w[:, :3], decomp.qr_stabilized._default_fn(x)[0])

    gradient = jax.jit(jax.grad(loss))
    assert_close(inner(gradient(full, False).conj(), dx), slope(stock, full, dx), 1e-9)
    assert_close(gradient(deficient, True).conj(), 2 * inner(w, deficient) * w, 1e-13)
    with warns(pf.GaugeWarning, "qr_stabilized"):
        gradient(deficient, False)
    curvature = jax.jit(jax.hessian(lambda t, x: loss(x + t * dx, True)))
    for x in (full, deficient):
        assert_close(curvature(0.0, x), 2 * inner(w, dx) ** 2, 1e-12)


def test_an_isometry_can_be_isometrized(rng):
    x, w = np.eye(3, 2), gaussian(rng, (3, 2))
    gradient = jax.jit(jax.grad(lambda x: inner(w, decomp.isometrize(x, "svd"))))(x)
    assert_close(gradient, w - x @ (adjoint(x) @ w + adjoint(w) @ x) / 2, 1e-14)
