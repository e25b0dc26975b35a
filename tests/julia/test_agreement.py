"""backend="julia" against the native rules, which share no code with it."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from pyfactor.julia._factorizations import FUNCTIONS as IN_JULIA
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    recorded,
    warns,
    with_eigenvalues,
    with_singular_values,
)
from tests.support.views import field, mirrored

pytestmark = pytest.mark.usefixtures("julia")

# The other two have no gauge, so they need losses of their own, in test_block_forms.py.
FUNCTIONS = [name for name in IN_JULIA if name not in ("svd_split", "eigh_subspace")]
DTYPES = [np.float32, np.float64, np.complex64, np.complex128]


def arguments(name, trunc=2):
    return (trunc,) if name.endswith("trunc") else ()


def differentiable(out):
    names = getattr(out, "_fields", ["values"])
    return ["error" if name == "info" else name for name in names]


def weights_for(rng, out, names=None):
    arrays = {name: field(out, name) for name in names or differentiable(out)}
    return {name: gaussian(rng, x.shape, x.dtype) for name, x in arrays.items()}


def separated(rng, name, shape, dtype):
    """Matrices whose values are far from each other and from zero."""
    *batch, m, n = shape
    values = np.linspace(3, 1, min(m, n))

    def one():
        if name.startswith("eig"):
            signs = (-1) ** np.arange(n)
            return with_eigenvalues(rng, values * signs, dtype) + gaussian(rng, (n, n), dtype) / 30
        a = with_singular_values(rng, (m, n), values, dtype)
        if name == "qr_compact" and m < n:
            a[:, :m] = with_singular_values(rng, (m, m), values, dtype)
        return a

    return np.array([one() for _ in np.ndindex(*batch)], dtype).reshape(shape)


def assert_same(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        assert isinstance(x, jax.Array) == isinstance(y, jax.Array)
        assert_close(*(np.asarray(z, complex) for z in (x, y)), tolerance)


def assert_agrees(rng, f, a, *args, **options):
    """The result, and the gradient through each of its fields and through all."""
    tolerance = 1e-10 if np.finfo(a.dtype).bits == 64 else 1e-4
    expected, native = pf.pullback(f, a, *args, **options)
    actual, julia = pf.pullback(f, a, *args, backend="julia", **options)
    assert_same(actual, expected, tolerance)
    assert_same(f(a, *args, backend="julia", **options), expected, tolerance)
    for names in [None, *([name] for name in differentiable(expected))]:
        bars = mirrored(expected, weights_for(rng, expected, names))
        gradient, due = julia(bars), native(bars)
        assert (gradient.dtype, gradient.shape) == (a.dtype, a.shape)
        # A gradient that vanishes, as that of `u` for a 1×1 matrix, is rounding noise.
        size = abs(due).max(initial=1 / abs(a).max(initial=1))
        assert abs(gradient - due).max(initial=0) <= tolerance * size, names


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(rng, name, dtype):
    shapes = [(5, 5), (2, 3, 4, 4), (1, 1), (0, 0), (0, 3, 3)]
    if not name.startswith("eig"):
        shapes += [(7, 4), (3, 6), (2, 5, 3), (2, 3, 5), (4, 1), (1, 4), (3, 0)]
    for shape in shapes:
        a = separated(rng, name, shape, dtype)
        assert_agrees(rng, getattr(pf, name), a, *arguments(name))


@pytest.mark.parametrize(
    "trunc",
    [
        pf.notrunc(),
        0,
        10**30,
        pf.truncrank(2, "smallest_magnitude"),
        pf.truncrank(2, "largest"),
        pf.truncrank(2, "smallest"),
        pf.truncrank(3, multiplet_tol=0.22),
        pf.truncrank(9, multiplet_tol=0.22) & pf.truncerror(rtol=0.3) & 3,
        pf.trunctol(atol=1.7),
        pf.trunctol(rtol=0.6),
        pf.truncerror(atol=2),
        pf.truncerror(rtol=0.3, p=1),
        pf.truncerror(atol=1.7, p=np.inf),
        4 & pf.trunctol(atol=2.2),
        pf.truncrank(1, "smallest_magnitude") | 2,
    ],
    ids=str,
)
def test_strategies(rng, trunc):
    for f in (pf.svd_trunc, pf.eigh_trunc, pf.eig_trunc):
        # The two matrices keep different numbers of values.
        a = separated(rng, f.__name__, (2, 5, 5), np.complex128) * np.array([[[1]], [[0.62]]])
        assert_agrees(rng, f, a, trunc)
        assert_agrees(rng, f, a[0], trunc, trim=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_options_scales_and_strides(rng, name):
    f, args = getattr(pf, name), arguments(name)
    a = separated(rng, name, (4, 4), np.complex128)
    assert_agrees(rng, f, a, *args, broadening=0.1)
    assert_agrees(rng, f, a, *args, degeneracy_tol=0.3, gauge_tol=0)
    for scale in (1e-150, 1e150):
        assert_agrees(rng, f, a * scale, *args)
    assert_agrees(rng, f, np.repeat(a, 2, axis=1)[::-1, ::-2].T, *args)


def test_named_algorithms_and_a_guess(rng):
    a = separated(rng, "svd", (5, 4), np.float64)
    for alg in ("gesdd", "gesvd", "full"):
        assert_agrees(rng, pf.svd_trunc, a, 2, alg=alg)
    assert_agrees(rng, pf.svd_trunc, a, 2, guess=pf.svd_trunc(a, 2), alg="full")


def test_the_order_of_ties(rng):
    dense = 1 - np.cumsum(rng.uniform(0, 1e-8, 60))
    spectra = [
        np.array([1, 1j, -1j, -1, 0.6 + 0.8j, -0.6 - 0.8j, 2, -2]),
        dense * rng.choice([-1, 1], 60),
        dense * np.exp(1j * rng.choice([-2, -1, 1, 2], 60)),
        dense + 1j * rng.permutation(dense),
    ]
    for w, which in itertools.product(spectra, ["largest_magnitude", "smallest", "largest"]):
        a, trunc = np.diag(rng.permutation(w).astype(complex)), pf.truncrank(len(w), which)
        for f in (pf.eig_trunc, pf.eigh_trunc):
            assert_close(f(a, trunc, backend="julia").w, f(a, trunc).w, 1e-15)


def test_near_ties_of_the_pivot_go_to_the_first():
    a = np.array([[1e-12, 1j], [-1j, 0]])
    assert_same(pf.eigh_full(a, backend="julia"), pf.eigh_full(a), 1e-14)


def findings(back, bars):
    """The gradient, and the warnings without their sizes."""
    with recorded() as found:
        gradient = back(bars)
    texts = {(w.category, re.sub(r"\d[\d.e+-]*", "", str(w.message))) for w in found}
    return gradient, texts


def troubled(rng, name, dtype):
    """Matrices with repeated, zero or defective values, or dependent columns."""
    if name.startswith("eig"):
        spectra = [[3, 2, 2, 1], [3, 3, -2, 1], [3, -2, 1, 1], [3, -2, 0, 0], [3, 2, -2, 0]]
        yield from (with_eigenvalues(rng, w, dtype) for w in spectra)
    else:
        spectra = [[3, 2, 2, 1], [3, 3, 2, 1], [3, 2, 1, 1], [3, 2, 1, 0], [3, 2, 0, 0], [3, 0, 0]]
        for s, shape in itertools.product(spectra, [(4, 4), (6, 4), (4, 5)]):
            yield with_singular_values(rng, shape, s, dtype)
    if name.startswith("eig_"):
        for w in ([3, 2, 1, 1], [3, 3, 2, 1], [3, 2, 2, 1], [3, 2, 0, 0]):
            yield (np.diag(w) + np.eye(4, k=1)).astype(dtype)
    if name == "qr_compact":
        yield np.array([[1, 1, 0], [1, 1 + 1e3 * np.finfo(dtype).eps, 1]], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_findings(rng, name, dtype):
    """Both are silent, with one gradient, or both give the same warnings."""
    f, loud, tolerance = getattr(pf, name), 0, 1e-10 if np.finfo(dtype).bits == 64 else 1e-4
    for a in troubled(rng, name, dtype):
        out, native = pf.pullback(f, a, *arguments(name))
        theirs, julia = pf.pullback(f, a, *arguments(name), backend="julia")
        # No gauge fixes the sign of a real right null vector.
        flipped = name == "svd_compact" and not np.allclose(theirs.vh, out.vh, atol=1e-3)
        for names in [None, *([name] for name in differentiable(out))]:
            bars = mirrored(out, weights_for(rng, out, names))
            (actual, said), (expected, due) = findings(julia, bars), findings(native, bars)
            assert said == due, (a, names)
            loud += bool(due)
            if not due and not (flipped and names == ["vh"]):
                assert_close(actual, expected, tolerance)
    assert loud


@pytest.mark.parametrize("f", [pf.svd_compact, pf.eigh_full, pf.eig_full])
def test_a_free_phase(rng, f):
    a = separated(rng, f.__name__, (4, 4), np.complex128)
    weight, name = gaussian(rng, (4, 4), np.complex128), "u" if f is pf.svd_compact else "v"

    def gradient(**options):
        """Of a loss of the projector on the first vector."""
        out, back = pf.pullback(f, a, **options)
        bar = (weight + adjoint(weight)) @ field(out, name) * [1, 0, 0, 0]
        return back(mirrored(out, {name: bar}))

    assert_close(gradient(backend="julia", fixgauge=False), gradient(), 1e-10)
    out, back = pf.pullback(f, a, backend="julia", fixgauge=False)
    with warns(pf.GaugeWarning, f"{f.__name__}: the loss depends on the phase"):
        back(mirrored(out, {name: weight}))


@pytest.mark.parametrize("name", ["svd_compact", "svd_trunc", "eigh_full", "eigh_trunc"])
@pytest.mark.parametrize(("small", "loud"), [(1e-8, False), (1e-12, True)])
def test_near_ties(rng, name, small, loud):
    """The span of two vectors turns slowly, but each is divided by their gap."""
    a = with_eigenvalues(rng, [1, 0.5, 3 * small, 2 * small, small / 10], complex)
    weight, vectors = with_eigenvalues(rng, range(5), complex), "u" if "svd" in name else "v"
    for backend in (None, "julia"):
        out, back = pf.pullback(getattr(pf, name), a, *arguments(name, 4), backend=backend)
        values = out.s if "svd" in name else out.w
        bar = weight @ field(out, vectors) * (values < 0.1)
        said = findings(back, mirrored(out, {vectors: bar}))[1]
        # Across a cut the span itself turns fast, so the rounding is small beside the gradient.
        due = loud and not name.endswith("trunc")
        assert ["values lie so close" in text for _, text in said] == [True] * due


def test_the_sign_of_a_pair_of_null_vectors():
    a, corner = np.diag([1.0, 0.0]), np.diag([0.0, 1.0])
    for backend in (None, "julia"):
        with warns(pf.GaugeWarning, "zero singular value"):
            pf.pullback(pf.svd_compact, a, backend=backend)[1]((corner, None, corner))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("qr_compact", (3, 5), np.complex128),
        ("svd_compact", (5, 3), np.complex64),
        ("svd_vals", (3, 5), np.float32),
        ("svd_trunc", (2, 4, 5), np.complex128),
        ("eigh_trunc", (4, 4), np.complex128),
        ("eig_full", (4, 4), np.float64),
        ("eig_trunc", (4, 4), np.complex128),
    ],
)
def test_jit_and_vmap(rng, name, shape, dtype):
    f, args = getattr(pf, name), arguments(name)
    a = separated(rng, name, (3, *shape), dtype)
    expected, back = pf.pullback(f, a, *args)
    weights = weights_for(rng, expected)

    def loss(a, weights):
        out = f(a, *args, backend="julia")
        return sum((field(out, key) * w.conj()).real.sum() for key, w in weights.items()), out

    mapped = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), in_axes=(-1, 0)))
    gradient, out = jax.device_get(mapped(np.moveaxis(a, 0, -1), weights))
    tolerance = 1e-10 if np.finfo(dtype).bits == 64 else 1e-4
    assert_same(out, expected, tolerance)
    assert_same(gradient.conj(), back(mirrored(expected, weights)), tolerance)


def test_scan_checkpoint_and_a_block_of_options(rng):
    a, weight = (separated(rng, "qr", (4, 4), np.complex128) for _ in range(2))

    @jax.checkpoint
    def step(x, _):
        q, r = pf.qr_compact(x)
        return r @ q, None

    loss = jax.jit(lambda a: inner(weight, jax.lax.scan(step, a, length=3)[0]))
    expected = jax.value_and_grad(loss)(a)
    with pf.options(backend="julia"):
        assert "pyfactor_julia" in str(jax.make_jaxpr(loss)(a))
        assert_same(jax.value_and_grad(loss)(a), expected, 1e-10)


def test_jacrev_and_pullback_on_jax_arrays(rng):
    a = separated(rng, "eigh", (3, 3), np.float64)
    v = pf.eigh_full(a).v
    projectors = np.einsum("ik,jk->kij", v, v)
    assert_close(jax.jacrev(lambda a: pf.eigh_vals(a, backend="julia"))(a), projectors, 1e-10)
    _, back = pf.pullback(pf.eigh_vals, jnp.asarray(a), backend="julia")
    assert_same(back(jnp.array([0.0, 1.0, 0.0])), jnp.asarray(projectors[1]), 1e-10)


def test_a_warning_from_compiled_code(rng):
    a = np.stack([with_eigenvalues(rng, w) for w in ([3, 2, 1], [3, 2, 2])])
    weight = gaussian(rng, (3, 3))

    def gradient(**options):
        def loss(a):
            return inner(weight, pf.eigh_full(a, backend="julia", **options).v)

        return jax.jit(jax.vmap(jax.grad(loss)))(a)

    with warns(pf.GaugeWarning, "eigh_full: the loss depends on the basis"):
        gradient()
    with recorded() as found:
        gradient(gauge_tol=0)
    assert not found


def test_a_matrix_that_is_not_finite(rng):
    a = separated(rng, "svd", (3, 4, 3), np.float64)
    a[0, 1, 1], a[2, 0, 0] = np.inf, np.nan

    def loss(a):
        u, s, _, info = pf.svd_trunc(a, 2, backend="julia")
        return u.sum() + s.sum() + info.error

    values, gradients = jax.vmap(jax.value_and_grad(loss))(a)
    assert np.isnan(values[::2]).all() and np.isnan(gradients[::2]).all()
    _, back = pf.pullback(pf.svd_trunc, a[1], 2)
    assert_close(gradients[1], back((np.ones((4, 2)), np.ones(2), None, {"error": 1.0})), 1e-10)
    with pytest.raises(ValueError, match="NaN or infinity"):
        pf.svd_trunc(a, 2, backend="julia")


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (lambda f, a: jax.jvp(f, (a,), (a,)), "no forward-mode"),
        (lambda f, a: jax.jit(jax.jacfwd(f))(a), "no forward-mode"),
        (lambda f, a: jax.hessian(f)(a), "first derivatives"),
        (lambda f, a: jax.jacrev(jax.grad(f))(a), "first derivatives"),
        (lambda _, a: pf.pushforward(pf.svd_vals, a, a, backend="julia"), "no forward-mode"),
    ],
    ids=["jvp", "jacfwd", "hessian", "reverse twice", "pushforward"],
)
def test_forward_mode_and_higher_orders_are_refused(derivative, message):
    with pytest.raises(NotImplementedError, match=f"svd_vals: Julia .*{message}.*native backend"):
        derivative(lambda a: pf.svd_vals(a, backend="julia").sum(), np.diag([2.0, 1.0]))


def test_a_program_for_a_gpu_is_refused():
    traced = jax.jit(lambda a: pf.svd_vals(a, backend="julia")).trace(np.eye(2))
    with pytest.raises(ValueError, match=r"svd_vals: Julia runs on the CPU.*cuda"):
        traced.lower(lowering_platforms=("cuda",))
