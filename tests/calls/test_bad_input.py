"""Bad input gets a clear error, or NaN for that matrix alone, and odd input works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.support.functions import BY_NAME, call_on, every_function
from tests.support.helpers import assert_close, floats, gaussian
from tests.support.places import host


def spoiled(rng):
    """A sound matrix, one with infinity in a corner, and diag(nan, 2, 3, 4)."""
    a = gaussian(rng, (3, 4, 4))
    a[1, 0, 3], a[2] = np.inf, np.diag([np.nan, 2, 3, 4])
    return a


@every_function
def test_a_matrix_that_is_not_finite_is_an_error_without_tracing(name, untraced_place, rng):
    call, a = call_on(untraced_place, name), spoiled(rng)
    for bad in a, a[1], a[2], 1j * np.nan_to_num(a[1], posinf=0) + a[2].T:
        with pytest.raises(ValueError, match=r"shape \(.*4, 4\) holds NaN or infinity"):
            call(untraced_place(bad))


@every_function
def test_a_matrix_that_is_not_finite_gives_nan_for_itself_alone(name, jax_place, rng):
    call, a = call_on(jax_place, name), spoiled(rng)
    for together, alone in zip(floats(call(jax_place(a))), floats(call(a[0])), strict=True):
        assert np.isnan(together[1:]).all()
        np.testing.assert_allclose(abs(together[0]), abs(alone), atol=1e-12)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: pf.qr_compact(a, alg="cholesky").r,
        lambda a: pf.svd_trunc(a, 1, alg="partial").u,
        lambda a: pf.eig_full(a).v,
    ],
    ids=["qr", "partial", "eig"],
)
def test_so_does_its_gradient(f, jax_place, rng):
    a, w = gaussian(rng, (3, 12, 12)) * np.logspace(0, -6, 12), gaussian(rng, (1, 12, 1))
    gradient = jax.jit(jax.grad(lambda x: (f(x) * w).real.sum()))
    sound = gradient(jax_place(a))
    a[1, 0, 3], a[2, 5, 5] = -np.inf, np.nan
    found = host(gradient(jax_place(a)))
    assert_close(found[0], sound[0], 1e-9)
    assert np.isnan(found[1]).any() and np.isnan(found[2]).any()


@every_function
def test_empty_shapes(name, untraced_place):
    call = call_on(untraced_place, name)
    rectangles = [] if BY_NAME[name].square else [(3, 0), (0, 3), (2, 0, 3)]
    for shape in [(0, 0), (2, 0, 0), (0, 3, 3), *rectangles]:
        a = untraced_place(np.zeros(shape, complex))
        out, back = call.pullback(a)
        bars = out
        if isinstance(out, tuple):
            pairs = zip(out._fields, out, strict=True)
            bars = [None if name in ("info", "perm") else x for name, x in pairs]
        assert back(bars).shape == shape
        for x in floats([out, call.pushforward(a, a)[1]]):
            assert x.shape[: len(shape) - 2] == shape[:-2] and np.isfinite(x).all()


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (0, 2, 2)])
def test_empty_shapes_compile(shape, jax_place):
    def loss(a):
        results = pf.qr_compact(a), pf.svd_compact(a), pf.svd_split(a, 2), pf.left_polar(a)
        return sum(x.sum() for x in jax.tree.leaves(results) if x.dtype == float)

    value, gradient = jax.jit(jax.value_and_grad(loss))(jax_place(np.zeros(shape)))
    assert value == 0 and gradient.shape == shape


@pytest.mark.parametrize(
    "f", [pf.svd_trunc, pf.svd_split, pf.eigh_trunc, pf.eigh_subspace, pf.eig_trunc]
)
def test_with_nothing_kept_the_error_is_the_norm(f, untraced_place):
    a = untraced_place(np.diag([3.0, -4.0]))
    out, back = pf.pullback(f, a, 0)
    assert_close(out.info.error, 5.0, 1e-15)
    bars = [None] * (len(out) - 1) + [{"error": untraced_place(1.0)}]
    assert_close(back(bars), np.diag([0.6, -0.8]), 1e-15)
    assert_close(pf.pushforward(f, a, a, 0)[1].info.error, 5.0, 1e-15)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int64])
def test_integers_and_booleans_are_promoted(dtype, place):
    s = pf.svd_vals(place(np.array([[1, 1], [0, 0]], dtype)))
    assert type(s) is type(place(0.0)) and host(s).dtype == np.float64
    assert_close(s, [2**0.5, 0], 1e-15)


def test_lists_and_other_byte_orders_become_numpy_arrays():
    for a in [[0, 2], [1j, 0]], np.array([[0, 2], [1, 0]], ">f8"), np.matrix([[0, 2.0], [1, 0]]):
        s = pf.svd_vals(a)
        assert type(s) is np.ndarray and s.tolist() == [2, 1]


def test_numpy_keeps_double_precision_whatever_jax_is_set_to(rng):
    a = gaussian(rng, (40, 40)) * np.logspace(0, -8, 40)
    with jax.enable_x64(False):
        out, back = pf.pullback(pf.svd_trunc, a, 2, alg="partial")
        assert out.s.dtype == back((None, np.ones(2), None, None)).dtype == np.float64
        assert pf.svd_vals(jnp.arange(4).reshape(2, 2)).dtype == np.float32
    assert_close(out.s, np.linalg.svd(a, compute_uv=False)[:2], 1e-14)


def test_strict_promotion_does_not_get_in_the_way(rng):
    a = jnp.asarray(gaussian(rng, (3, 3), np.complex64))
    with jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(lambda x: pf.svd_split(x, 2).info.error)(a)
    assert gradient.dtype == np.complex64
    assert_close(np.linalg.norm(gradient), 1.0, 1e-5)


EYE = np.eye(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pf.svd_compact(np.ones(3)), ValueError, r"\[\.\.\., m, n\], got shape \(3,\)"),
        (lambda: pf.qr_compact(2.0), ValueError, r"got shape \(\)"),
        (lambda: pf.eigh_full(np.ones((2, 3))), ValueError, r"n, n\], got shape \(2, 3\)"),
        (lambda: jax.jit(pf.eig_vals)(np.ones((2, 3))), ValueError, r"got shape \(2, 3\)"),
        (lambda: pf.svd_vals(EYE.astype("float16")), TypeError, "float16 is not supported"),
        (lambda: pf.svd_vals(jnp.eye(2, dtype="bfloat16")), TypeError, "bfloat16 is not"),
        (lambda: pf.svd_vals([["a"]]), TypeError, "is not supported"),
        (lambda: pf.svd_vals([[1, 2], [3]]), ValueError, "do not form an array"),
        (lambda: pf.svd_vals(None), TypeError, "got NoneType"),
        (lambda: pf.svd_vals(np.ma.masked_equal(EYE, 0)), TypeError, "masked entries"),
        (lambda: pf.svd_vals(EYE, alg="fast"), ValueError, "alg='fast' is not one of"),
        (lambda: pf.qr_compact(EYE, alg="gesdd"), ValueError, "'cholesky', 'householder'"),
        (lambda: pf.svd_vals(EYE, tol=1), TypeError, "unknown option 'tol'"),
        (lambda: pf.svd_vals(EYE, gauge_tol=-1), ValueError, "gauge_tol must be finite and not"),
        (lambda: pf.svd_vals(EYE, rank_tol=np.nan), ValueError, "rank_tol must be finite"),
        (lambda: pf.svd_vals(EYE, fixgauge="no"), TypeError, "fixgauge must be True or False"),
        (lambda: pf.options(broadening="1").__enter__(), TypeError, "must be a real number"),
        (lambda: jax.jit(pf.svd_trunc)(EYE, 2), TypeError, "known before tracing"),
        (lambda: pf.svd_split(EYE, 2, (2, 0)), ValueError, r"powers must be a pair.*\(2, 0\)"),
        (lambda: pf.solve_triangular(EYE, EYE[:2]), ValueError, r"got shape \(2, 3\)"),
        (lambda: pf.solve_triangular(EYE, EYE, side="up"), ValueError, "got 'up'"),
        (lambda: pf.pullback(np.linalg.svd, EYE), TypeError, "pyfactor's own"),
        (lambda: pf.pullback(pf.solve_triangular, EYE), TypeError, "as a pair"),
        (lambda: pf.pullback(pf.qr_compact, EYE)[1]((EYE,)), ValueError, "for each of q, r"),
        (lambda: pf.pullback(pf.svd_vals, EYE)[1](EYE), ValueError, r"must have shape \(3,\)"),
        (lambda: pf.pullback(pf.eigh_trunc, EYE, 1)[1]((None, None, 1)), TypeError, "a dict"),
        (lambda: pf.pushforward(pf.svd_vals, EYE, 1j * EYE), TypeError, "da is complex"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu(cupy=True)
def test_nothing_is_moved_to_join_a_cupy_array():
    import cupy

    for other in EYE, jnp.eye(3):
        with pytest.raises(TypeError, match="nothing is moved unasked"):
            pf.solve_triangular(cupy.eye(3), other)
