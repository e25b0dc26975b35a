"""svd_split and eigh_subspace in Julia, against closed forms and against the native rules."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from pyfactor._rules.svd.split import POWERS
from tests.julia.test_agreement import assert_same, findings, separated, weights_for
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    warns,
    with_eigenvalues,
    with_singular_values,
)
from tests.support.views import View, mirrored

pytestmark = pytest.mark.usefixtures("julia")

SPLIT_VIEWS = ["left right", "left left'", "right' right", "error", "values"]
SUBSPACE_VIEWS = ["p b p'", "p p'", "p b b p'", "error", "values"]


def compare(rng, f, a, *args, **options):
    """Both warn alike, or are silent with one gradient. Returns the number of loud losses."""
    tolerance, loud = 1e-10 if np.finfo(a.dtype).bits == 64 else 1e-4, 0
    calls = [pf.pullback(f, a, *args, backend=backend, **options) for backend in ("julia", None)]
    for text in SPLIT_VIEWS if f is pf.svd_split else SUBSPACE_VIEWS:
        view = View(text, batch=a.ndim - 2)
        like = view(calls[1][0])
        weight = gaussian(rng, like.shape, like.dtype)
        (actual, said), (expected, due) = (
            findings(back, view.cotangents(out, weight)) for out, back in calls
        )
        assert said == due, (a, args, text)
        assert (actual.dtype, actual.shape) == (a.dtype, a.shape)
        loud += bool(due)
        if not due:
            # A gradient that vanishes, as that of a whole projector, is rounding noise.
            size = abs(expected).max(initial=1 / abs(a).max(initial=1))
            assert abs(actual - expected).max(initial=0) <= tolerance * size, (a, args, text)
    return loud


def assert_agrees(rng, f, a, *args, **options):
    actual, expected = (f(a, *args, backend=backend, **options) for backend in ("julia", None))
    assert_same(actual, expected, 1e-10 if np.finfo(a.dtype).bits == 64 else 1e-4)
    assert not compare(rng, f, a, *args, **options)


# Each further type costs Julia seconds to compile.
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_results_and_gradients(rng, dtype):
    for shape in [(5, 5), (2, 3, 4, 4), (1, 1), (0, 0), (0, 3, 3)]:
        assert_agrees(rng, pf.eigh_subspace, separated(rng, "eigh", shape, dtype), 3)
    for shape in [(5, 5), (2, 6, 4), (2, 1, 4, 7), (1, 4), (3, 0), (0, 3, 3)]:
        assert_agrees(rng, pf.svd_split, separated(rng, "svd", shape, dtype), 3)
    for powers in itertools.product(POWERS, repeat=2):
        assert_agrees(rng, pf.svd_split, separated(rng, "svd", (4, 6), dtype), 3, powers)


@pytest.mark.parametrize("f", [pf.svd_split, pf.eigh_subspace])
def test_strategies_options_and_scales(rng, f):
    # The two matrices keep different numbers of values.
    a = separated(rng, f.__name__, (2, 5, 5), np.complex128) * np.array([[[1]], [[0.62]]])
    for trunc in [pf.notrunc(), 0, pf.trunctol(atol=1.7), pf.truncrank(2, "smallest")]:
        assert_agrees(rng, f, a, trunc)
    assert_agrees(rng, f, a[0], pf.trunctol(atol=1.7), trim=True)
    assert_agrees(rng, f, a, 3, broadening=0.1)
    assert_agrees(rng, f, a, 3, align=f(a + gaussian(rng, a.shape, a.dtype), 3))
    for scale in (1e-100, 1e100):
        assert_agrees(rng, f, a * scale, 3)
        if f is pf.svd_split:
            assert_agrees(rng, f, a * scale, 3, (-0.5, -0.5))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("powers", [(0.5, 0.5), (1, 0), (0, 1), (0, 0), (1, 1), (-1, 0)])
def test_a_split_at_repeated_and_zero_values(rng, powers, dtype):
    def loud(s, trunc):
        shapes = [(4, 4), (6, 4), (4, 5)]
        matrices = (with_singular_values(rng, shape, s, dtype) for shape in shapes)
        return sum(compare(rng, pf.svd_split, a, trunc, powers) for a in matrices)

    # Of the five losses, only that of info.values tells the repeated values apart.
    assert loud([2, 2, 2, 1], 3) == loud([3, 3, 1, 1], 2) == 3
    assert loud([3, 2, 2, 1], 2) == 15
    assert loud([3, 2, 0, 0], pf.trunctol(rtol=1e-4)) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_subspace_at_repeated_and_zero_values(rng, dtype):
    def loud(w, trunc):
        return compare(rng, pf.eigh_subspace, with_eigenvalues(rng, w, dtype), trunc)

    assert loud([2, 2, -2, 1], 3) == loud([3, 3, 1, 1], 2) == loud([3, 2, 0, 0], 4) == 1
    assert loud([3, 2, 2, 1], 2) == 5
    assert loud([3, -2, 0, 0], pf.trunctol(rtol=1e-4)) == 0


def through_the_product(a, weight, trunc, powers, backend="julia"):
    out, back = pf.pullback(pf.svd_split, a, trunc, powers, backend=backend)
    return findings(back, View("left right").cotangents(out, weight))


@pytest.mark.parametrize("powers", [(0.5, 0.5), (1, 0), (0, 1), (0, 0), (1, 1), (0, -1)])
def test_kept_zeros_of_a_split(rng, powers):
    """The null vectors are arbitrary, so a silent gradient is compared along a fixed rank."""
    truncations = [3, 4, pf.truncrank(3, "smallest")]
    for shape, trunc in itertools.product([(4, 4), (6, 4), (4, 5)], truncations):
        a, weight = with_singular_values(rng, shape, [3, 2], complex), gaussian(rng, shape, complex)
        (actual, said), (expected, due) = (
            through_the_product(a, weight, trunc, powers, backend) for backend in ("julia", None)
        )
        assert said == due, (shape, trunc)
        along = gaussian(rng, shape[:1] * 2, complex) @ a + a @ gaussian(
            rng, shape[1:] * 2, complex
        )
        assert due or inner(actual, along) == pytest.approx(inner(expected, along), abs=1e-10)


@pytest.mark.parametrize(("shape", "powers"), [((6, 4), (1, 0)), ((4, 6), (0, 1))])
def test_an_absorbed_split_is_exact_where_the_rank_rises(rng, shape, powers):
    a, weight = with_singular_values(rng, shape, [2, 2], complex), gaussian(rng, shape, complex)
    gradient, said = through_the_product(a, weight, 4, powers)
    assert not said
    assert_close(gradient, weight, 1e-13)


@pytest.mark.parametrize(("which", "loud"), [("largest_magnitude", False), ("largest", True)])
def test_zeros_of_a_subspace_are_padding_only_at_the_largest_magnitudes(which, loud):
    trunc = pf.truncrank(2, which)
    _, back = pf.pullback(pf.eigh_subspace, np.diag([2 + 0j, 0, 0]), trunc, backend="julia")
    assert bool(findings(back, (None, np.eye(2), None))[1]) == loud


def test_a_cut_that_only_the_rest_of_the_block_feels():
    """The loss is the phase of the kept value, whose vectors no cotangent reaches."""
    out, back = pf.pullback(pf.svd_split, np.eye(2, dtype=complex), 1, backend="julia")
    with warns(pf.DegeneracyWarning, "cuts through repeated values"):
        back(View("left right").cotangents(out, 1j * out.left @ out.right))


@pytest.mark.parametrize("f", [pf.svd_split, pf.eigh_subspace])
def test_a_loss_that_depends_on_the_bond(rng, f):
    a = separated(rng, f.__name__, (4, 4), np.complex128)
    out, back = pf.pullback(f, a, 2, backend="julia")
    for name in out._fields[:2]:
        with warns(pf.GaugeWarning, f"{f.__name__}: the loss changes when a unitary rotates"):
            back(mirrored(out, weights_for(rng, out, [name])))


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-7])
def test_closed_forms_under_jit_and_vmap(rng, gap):
    """With nothing cut the factors give back the matrix, or its inverse, whatever the gaps."""
    values = [2 + gap, 2, 2 - gap, 1]
    a = np.stack([with_singular_values(rng, (4, 4), values, complex) for _ in range(2)])
    h = np.stack([with_eigenvalues(rng, values, complex) for _ in range(2)])
    for actual, expected, x in [(*INVERSES, a), (*SQUARES, h)]:
        assert_close(actual(x), expected(x), 1e-13)


def gradient_through(f):
    weight = gaussian(np.random.default_rng(0), (4, 4), complex)
    return jax.jit(jax.vmap(jax.grad(lambda a: inner(weight, f(a)))))


def inverse_by_split(a):
    left, right, _ = pf.svd_split(a, 4, (-0.5, -0.5), backend="julia")
    return adjoint(left @ right)


def square_by_subspace(a):
    p, b, _ = pf.eigh_subspace(a + adjoint(a), 4, backend="julia")
    return p @ b @ b @ adjoint(p)


INVERSES = [*map(gradient_through, [inverse_by_split, jnp.linalg.inv])]
SQUARES = [
    *map(gradient_through, [square_by_subspace, lambda a: (a + adjoint(a)) @ (a + adjoint(a))])
]


@pytest.mark.parametrize("powers", [(0.5, 0.5), (1, 0), (0, 1)])
def test_the_hidden_block_of_a_split_is_a_whole_matrix(rng, powers):
    a, weight = separated(rng, "svd", (4, 5), complex), gaussian(rng, (3, 3), complex)

    def gradient(backend):
        _, back = jax.vjp(lambda a: pf.svd_split(a, 3, powers, backend=backend).info._block, a)
        return back(weight)[0]

    assert_close(gradient("julia"), gradient(None), 1e-10)
