"""Repeated values and zeros: subspace forms are exact there, and vector forms exact or loud."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from tests.support import oracle
from tests.support.functions import BY_NAME, Cut, keep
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
from tests.support.places import host
from tests.support.second_order import MODES, Curvature, forward_over_reverse, reverse_over_reverse
from tests.support.views import INFO, View

GAPS = (1, 1e-2, 1e-4, 1e-6, 2e-8, 1e-9, 1e-12, 1e-15, 0)
NONZERO = pf.trunctol(rtol=1e-12)
PADDED = Cut(4 & pf.trunctol(rtol=0.2), 3, 4)
FULL_RANK = ("left_orth", "right_orth", "left_polar", "right_polar", "eigh_function")
SPLITS = [f"svd_split({p})" for p in ("0.5,0.5", "1,0", "0,1", "0,0", "-0.5,1", "0.5,-1")]
both_dtypes = pytest.mark.parametrize("dtype", [np.float64, np.complex128])


def matrix(rng, function, values, dtype=np.complex128, extra=(0, 0)):
    if function.square:
        return with_eigenvalues(rng, values, dtype)
    return with_singular_values(rng, np.add(len(values), extra), values, dtype)


def triplet(gap, *rest):
    return (1 + gap, 1 + gap / 3, 1, *rest)


def factor_views(function):
    return [View(text) for text in function.views if text.split()[-1] not in INFO]


def first_order_errors(rng, call, view, a):
    """Of forward and of reverse mode, each as a function, so that its warnings can be told."""
    da = gaussian(rng, a.shape, a.dtype)
    truth = call.true_tangent(view, a, da)
    weight, size = gaussian(rng, truth.shape, view(call(a)).dtype), 1 + abs(truth).max()
    return (
        lambda: abs(call.tangent(view, a, da) - truth).max() / size,
        lambda: abs(inner(call.gradient(view, a, weight), da) - inner(weight, truth)) / size,
    )


def assert_exact(rng, call, view, a, tolerance=1e-10):
    for error in first_order_errors(rng, call, view, a):
        assert error() < tolerance, view


# Subspace forms.


@both_dtypes
@pytest.mark.parametrize("name", [*FULL_RANK, "eigh_subspace", *SPLITS])
def test_subspace_forms_are_exact_at_every_gap(name, dtype, rng):
    function = BY_NAME[name]
    # What is discarded, how, and the extra rows and columns. Each gap meets half of them.
    settings = [
        ((0.1,), keep(3), (1, 0)),
        ((0, 0), Cut(NONZERO, 3, 5), (0, 0)),
        ((0.1, 0.1), PADDED, (0, 0)),
        ((0,), Cut(NONZERO, 3, 4), (0, 1)),
    ]
    if not function.truncated:
        settings = [((), None, extra) for extra in ((2, 0), (0, 0), (0, 2), (1, 0))]
    for i, gap in enumerate(GAPS):
        for rest, cut, extra in settings[(i + (dtype is np.float64)) % 2 :: 2]:
            a, call = matrix(rng, function, triplet(gap, *rest), dtype, extra), function.at(cut)
            da, views = gaussian(rng, a.shape, dtype), factor_views(function)

            def all_views(x, call=call, views=views):
                out = call.reference(dtype)(x)
                return np.concatenate([view(out).ravel() for view in views])

            truth = oracle.derivative(all_views, a, da)
            tangents = [call.tangent(view, a, da) for view in views]
            assert_close(np.concatenate([x.ravel() for x in tangents]), truth, 1e-10)
            weights = [gaussian(rng, x.shape, dtype) for x in tangents]
            gradient = sum(call.gradient(v, a, w) for v, w in zip(views, weights, strict=True))
            expected = inner(np.concatenate([x.ravel() for x in weights]), truth)
            assert abs(inner(gradient, da) - expected) < 1e-10 * abs(truth).max()


@pytest.mark.parametrize("name", [SPLITS[0], "eigh_subspace", "eigh_function", "left_polar"])
def test_jax_is_as_exact_at_every_gap(name, jax_place, rng):
    call, rest = BY_NAME[name].at(PADDED), (0.1,) * BY_NAME[name].truncated
    a = np.array([matrix(rng, call.function, triplet(gap, *rest), extra=(1, 0)) for gap in GAPS])
    view, (da, weight) = (
        View(call.function.views[0], batch=1),
        gaussian(rng, (2, *a.shape), complex),
    )

    @jax.jit
    def both_modes(a):
        tangent = jax.jvp(lambda a: view(call(a)), (a,), (da,))[1]
        return tangent, jax.grad(lambda a: inner(weight, view(call(a))))(a)

    tangent, gradient = host(both_modes(jax_place(a)))
    assert_close(tangent, call.tangent(view, a, da), 1e-11)
    assert_close(gradient.conj(), call.gradient(view, a, weight), 1e-11)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("svd_split(0.5,-0.5)", (1, 0)),
        ("svd_split(1,0)", (0, 1)),
        ("eigh_subspace", (0, 0)),
        ("eigh_function", (0, 0)),
        ("left_orth", (1, 0)),
        ("right_polar", (1, 0)),
    ],
)
@pytest.mark.slow
def test_second_derivatives_are_exact_at_every_gap(name, extra, mode, jax_place, rng):
    function = BY_NAME[name]
    curvature = Curvature(function.at(PADDED), factor_views(function), mode, jax_place)
    # What follows the triplet is kept, discarded, or a discarded zero.
    for i, gap in enumerate((*GAPS, 0, 0)):
        last = [(0.7,), (0.1,), (0,)][i % 3] if function.truncated else ()
        a = matrix(rng, function, triplet(gap, *last), extra=extra)
        cut = PADDED._replace(rank=3 + (last == (0.7,)))
        assert curvature.error(rng, a, cut=cut) < 1e-8, gap


@pytest.mark.parametrize(
    ("name", "view", "other"),
    [
        ("svd_split(0.5,0.5)", "left", "svd_trunc"),
        ("svd_split(1,0)", "m right", "svd_trunc"),
        ("eigh_subspace", "p m p'", "eigh_trunc"),
        ("eigh_subspace", "b", "eigh_trunc"),
        ("left_orth", "v", "qr_compact"),
        ("right_orth", "c", "lq_compact"),
    ],
)
def test_a_loss_that_depends_on_the_basis_of_the_bond_warns(name, view, other, rng):
    call, view = BY_NAME[name].at(keep(2)), View(view, (1, 0))
    a = matrix(rng, call.function, (3, 2, 1))
    with warns(pf.GaugeWarning, other):
        call.gradient(view, a, gaussian(rng, view(call(a)).shape, a.dtype))


# Vector forms.

# The values are (3, 2, 2, 1), so the masks mean the same in ascending order.
VECTOR_FORMS = [
    ("svd_compact", "u m s vh", "u m vh", "svd_split"),
    ("svd_trunc", "u m s vh", "u m vh", "svd_split"),
    ("eigh_full", "v m w v'", "v m v'", "eigh_subspace"),
    ("eigh_trunc", "v m w v'", "v m v'", "eigh_subspace"),
]


@both_dtypes
@pytest.mark.parametrize("gap", [0, 1e-12])
@pytest.mark.parametrize(("name", "product", "projector", "other"), VECTOR_FORMS)
def test_a_vector_form_warns_just_when_the_loss_needs_more_than_it_has(
    name, product, projector, other, gap, dtype, rng
):
    call = BY_NAME[name].at(keep(4))
    a = matrix(rng, call.function, (3, 2 + gap, 2, 1), dtype, (1, 0))
    for text, mask, category in [
        (product, (1, 0, 0, 1), None),
        (projector, (0, 1, 1, 0), None),
        (product, (0, 1, 1, 0), pf.DegeneracyWarning),
        (projector, (0, 1, 0, 0), pf.GaugeWarning),
    ]:
        forward, reverse = first_order_errors(rng, call, View(text, mask), a)
        with warns(pf.DegeneracyWarning, other):
            assert np.isfinite(forward())
        if category:
            with warns(category, other):
                assert np.isfinite(reverse())
        else:
            assert reverse() < 1e-10


@pytest.mark.parametrize("name", ["svd_vals", "eigh_vals", "eig_vals", "eigh_subspace", SPLITS[0]])
def test_repeated_values_may_be_summed_but_not_told_apart(name, rng):
    call = BY_NAME[name].at(keep(4))
    a, text = matrix(rng, call.function, (3, 2, 2, 1)), call.function.views[-1]
    view = View(text, (1, 1, 1, 1))
    power = len(view.names) - 1
    expected = 2 * a if power == 2 else np.matmul(*np.linalg.svd(a)[::2])
    assert_close(call.gradient(view, a, np.eye(4)), expected, 1e-13)
    with warns(pf.DegeneracyWarning, "repeated values"):
        call.gradient(view, a, np.diag([0.0, 1, 0, 0]))
    with warns(pf.DegeneracyWarning, "splits repeated values"):
        call.tangent(view, a, gaussian(rng, a.shape, a.dtype))
    assert_close(call.tangent(view, a, a), power * view(call(a)), 1e-13)


@pytest.mark.parametrize(
    ("row", "mode"), [(0, reverse_over_reverse), (3, forward_over_reverse)], ids=["svd", "eigh"]
)
def test_a_vector_form_is_exact_or_loud_at_second_order(row, mode, jax_place, rng):
    name, product, _, other = VECTOR_FORMS[row]
    call = BY_NAME[name].at(keep(3))
    curvature = Curvature(call, [View(product, (1, 1, 0))], mode, jax_place)
    discarded = (0.5, 0.5) if call.function.truncated else ()
    assert curvature.error(rng, matrix(rng, call.function, (3, 2, 1, *discarded))) < 1e-12
    with warns(pf.DegeneracyWarning, other):
        assert np.isfinite(curvature.error(rng, matrix(rng, call.function, (3, 2, 2, *discarded))))
    # Rounding is divided by the square of the gap, long before the values count as equal.
    for gap in 1e-2, 1e-4, 1e-5, 1e-6, 1e-7:
        with recorded() as warned:
            error = curvature.error(rng, matrix(rng, call.function, (2 + gap, 2, 1, *discarded)))
        assert gap < 1e-4 and other in str(warned[0].message) if warned else error < 1e-5, gap


@pytest.mark.parametrize(("name", "product", "projector", "other"), VECTOR_FORMS)
def test_tiny_values_warn_only_if_their_gap_blows_up_rounding(name, product, projector, other, rng):
    call = BY_NAME[name].at(keep(3))
    a = matrix(rng, call.function, (1, 3e-13, 1e-13))
    weight, vectors = with_eigenvalues(rng, (1, 2, 3), complex), product[0]
    assert_close(call.gradient(View(product, (1, 1, 1)), a, weight), weight, 1e-12)
    # One vector of the two does turn that fast, while their span does not.
    call.gradient(View(f"{vectors} m {vectors}'", (0, 1, 0)), a, weight)
    span = (1, 1, 0) if name == "eigh_full" else (0, 1, 1)
    with warns(pf.DegeneracyWarning, "divided by their gap, may change the gradient"):
        call.gradient(View(f"{vectors} m {vectors}'", span), a, weight)


@both_dtypes
@pytest.mark.parametrize("shape", [(5, 3), (3, 3), (3, 5)])
@pytest.mark.parametrize("multiple", [0, 2])
def test_qr_is_exact_before_a_dependent_column_and_loud_from_it_on(multiple, shape, dtype, rng):
    call, a = BY_NAME["qr_compact"].at(), gaussian(rng, shape, dtype)
    a[:, 1] = multiple * a[:, 0]
    assert_close(np.matmul(*call(a)), a, 1e-14)
    for text in "q m r", "q m q'":
        assert first_order_errors(rng, call, View(text, (1, 0, 0)), a)[1]() < 1e-12
        for error in first_order_errors(rng, call, View(text, (1, 1, 0)), a):
            with warns(pf.DegeneracyWarning, "left_orth"):
                assert np.isfinite(error())


def test_the_error_of_eig_trunc_warns_of_a_defective_discarded_part_and_the_kept_pair_not(rng):
    call, a = BY_NAME["eig_trunc"].at(keep(1)), np.array([[3.0, 1, 2], [0, 1, 1], [0, 0, 1]])
    assert_exact(rng, call, View("v w v'"), a)
    with warns(pf.DegeneracyWarning, "defective"):
        call.gradient(View("error"), a, np.ones((1, 1)))


@pytest.mark.parametrize("split", [3e-9, 3e-9j])
def test_a_small_share_of_the_error_in_the_loss_warns_of_a_defective_discarded_part(split):
    """The share is below gauge_tol, but the error's slope is of order 1/split."""

    def loss(a):
        w, _, info = pf.eig_trunc(a, 1)
        return w.real.sum() + 1e-9 * info.error

    a = jnp.array([[3, 1, 2], [0, split, 1], [0, 0, -split]])
    with warns(pf.DegeneracyWarning, "defective"):
        jax.grad(loss)(a)


# Cuts and zeros.

TRUNCATED = [
    ("svd_trunc", "u s vh"),
    (SPLITS[0], "left right"),
    ("eigh_trunc", "v w v'"),
    ("eigh_subspace", "p b p'"),
    ("eig_trunc", "v w v'"),
]


@pytest.mark.parametrize(("name", "text"), TRUNCATED)
def test_a_cut_through_a_multiplet_warns_and_multiplet_tol_is_the_way_out(name, text, rng):
    function = BY_NAME[name]
    a = matrix(rng, function, (3, 2, 2, 1), extra=(0, 1))
    whole = function.at(Cut(pf.truncrank(2, multiplet_tol=1e-6), 1, 2))
    for view in View(text), View("error"):
        for error in first_order_errors(rng, function.at(keep(2)), view, a):
            with warns(pf.DegeneracyWarning, "multiplet_tol"):
                assert np.isfinite(error())
        assert_exact(rng, whole, view, a)


@pytest.mark.parametrize("name", ["svd_trunc", "eigh_trunc", "eig_trunc"])
def test_a_cut_that_the_loss_does_not_reach_is_silent(name, rng):
    call = BY_NAME[name].at(keep(2))
    a, view = matrix(rng, call.function, (3, 2, 2, 1)), View(call.function.views[0], (1, 0))
    assert first_order_errors(rng, call, view, a)[1]() < 1e-12


@pytest.mark.parametrize("name", ["svd_split(1,0)", "svd_split(0,1)", "eigh_subspace"])
def test_a_cut_through_zeros_has_the_gradient_at_fixed_rank(name, rng):
    call = BY_NAME[name].at(keep(3))
    a, weight = with_eigenvalues(rng, (2, 1, 0, 0, 0), complex), gaussian(rng, (5, 5), complex)
    weight, null = weight + adjoint(weight), np.eye(5) - a @ np.linalg.pinv(a, 1e-10)
    view = View(call.function.views[0])
    # Only the directions that keep the rank are promised.
    found, expected = call.gradient(view, a, weight), weight - null @ weight @ null
    assert_close(found - null @ found @ null, expected, 1e-13)


@pytest.mark.parametrize(
    ("name", "text", "extra"),
    [
        ("svd_compact", "u s vh", (0, 0)),
        ("svd_vals", "s", (0, 1)),
        ("svd_split(1,0)", "left right", (0, 1)),
        ("left_orth", "v c", (1, 0)),
        ("left_polar", "w p", (0, 0)),
        ("right_polar", "p", (1, 0)),
    ],
)
def test_with_nothing_truncated_a_derivative_that_raises_the_rank_warns(name, text, extra, rng):
    call = BY_NAME[name].at(keep(3))
    a = matrix(rng, call.function, (2, 1, 0), extra=extra)
    for error in first_order_errors(rng, call, View(text), a):
        with warns(pf.DegeneracyWarning, "raise the rank"):
            assert np.isfinite(error())


def test_a_zero_that_is_asked_for_is_exact_if_its_isometry_is_determined_and_else_warns(rng):
    a = with_singular_values(rng, (4, 3), (2, 1, 0), complex)
    smallest, view = Cut(pf.truncrank(1, "smallest"), 1, 1, ascending=True), View("left right")
    assert first_order_errors(rng, BY_NAME["svd_split(1,0)"].at(smallest), view, a)[1]() < 1e-12
    for error in first_order_errors(rng, BY_NAME["svd_split(0,1)"].at(smallest), view, a):
        with warns(pf.DegeneracyWarning, "raise the rank"):
            assert np.isfinite(error())


@pytest.mark.parametrize("mode", MODES)
def test_the_second_derivative_at_a_zero_that_is_asked_for_warns(rng, mode):
    a = with_singular_values(rng, (4, 3), (2, 1, 0))
    call = BY_NAME["svd_split(1,0)"].at(Cut(pf.truncrank(1, "smallest"), 1, 1, ascending=True))
    with warns(pf.DegeneracyWarning):
        assert np.isfinite(Curvature(call, [View("left right")], mode).error(rng, a))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("powers", [(0.5, 0.5), (-0.5, 0), (1, -1)])
def test_a_kept_zero_under_a_root_or_inverse_warns_whatever_the_cotangent(powers, scale):
    out, back = pf.pullback(pf.svd_split, np.diag([scale, 0.0]), 2, powers)
    with warns(pf.DegeneracyWarning, "trunctol"):
        assert not back((0 * out.left, 0 * out.right, None)).any()


@pytest.mark.parametrize("scale", [1e-90, 1, 1e90])
def test_a_kept_block_of_zeros_is_judged_at_the_scale_of_the_matrix(scale):
    _, back = pf.pullback(pf.svd_split, np.diag([scale, 0.0]), pf.truncrank(1, "smallest"))
    with warns(pf.DegeneracyWarning, "raise the rank"):
        back((None, None, {"values": np.array([1 / scale])}))


# Options.

# A problem for each check: the function, the view, its mask, the values, and options.
LOUD = [
    ("svd_compact", "u", None, (3, 2, 1), {"fixgauge": False}),
    ("svd_compact", "u m u'", (1, 0, 0), (2, 2, 1), {}),
    ("svd_compact", "u s vh", None, (2, 2, 1), {}),
    ("svd_compact", "u vh", None, (2, 1, 0), {}),
    ("svd_vals", "s", None, (2, 1, 0), {}),
    ("svd_trunc", "u s vh", None, (3, 2, 2), {}),
    (SPLITS[0], "left right", None, (1, 0, 0), {}),
    (SPLITS[0], "left", None, (3, 2, 1), {}),
    (SPLITS[0], "values", None, (2, 2, 1), {}),
    ("left_polar", "w", None, (2, 1, 0), {}),
    ("left_orth", "v", None, (3, 2, 1), {}),
    ("qr_compact", "q r", None, (1, 0, 0), {}),
    ("eigh_full", "v w v'", None, (2, 2, 1), {}),
    ("eigh_subspace", "p b p'", None, (3, 2, 2), {}),
    ("eig_full", "v w v'", None, (2, 2, 1), {}),
    ("eig_trunc", "error", None, (3, 2, 2), {}),
]


@pytest.mark.parametrize(("name", "text", "mask", "values", "options"), LOUD)
def test_gauge_tol_zero_silences_a_check_and_changes_nothing_else(
    name, text, mask, values, options, rng
):
    call, view = BY_NAME[name].at(keep(2), **options), View(text, mask)
    a = matrix(rng, call.function, values)
    da, weight = (gaussian(rng, x.shape, x.dtype) for x in (a, view(call(a))))
    with warns(pf.PyfactorWarning, name.partition("(")[0]):
        loud = call.gradient(view, a, weight), call.tangent(view, a, da)
    with pf.options(gauge_tol=0):
        np.testing.assert_array_equal(call.gradient(view, a, weight), loud[0])
        np.testing.assert_array_equal(call.tangent(view, a, da), loud[1])


def test_gauge_tol_zero_leaves_no_callback_at_second_order():
    def program(**options):
        loss = lambda a: pf.eigh_subspace(a, 1, **options).info.values.sum() ** 2  # noqa: E731
        return jax.jit(reverse_over_reverse(loss)).lower(np.eye(2), np.eye(2)).as_text()

    assert "callback" in program() and "callback" not in program(gauge_tol=0)


def test_gauge_tol_is_the_share_of_the_cotangent_that_may_be_undetermined():
    def pull(**options):
        return pf.pullback(pf.eigh_vals, np.eye(2), **options)[1](np.array([1, 1 + 1e-4]))

    with warns(pf.DegeneracyWarning, "7.1e-05"):
        pull()
    assert_close(pull(gauge_tol=1e-3), np.eye(2), 2e-4)


def test_a_cotangent_that_is_all_rounding_noise_is_silent(rng):
    _, back = pf.pullback(pf.eigh_full, np.eye(3))
    back((None, 1e-15 * gaussian(rng, (3, 3))))
    with warns(pf.GaugeWarning):
        back((None, 1e-8 * gaussian(rng, (3, 3))))


def test_degeneracy_tol_says_which_values_are_equal():
    view, weight = View("v w v'"), np.ones((2, 2))
    for gap, loud, exact in (5e-9, None, 1e-12), (1e-5, 1e-4, None):
        a, at = np.diag([1, 1 + gap]), BY_NAME["eigh_full"].at
        with warns(pf.DegeneracyWarning, "eigh_subspace"):
            at(degeneracy_tol=loud).gradient(view, a, weight)
        assert_close(at(degeneracy_tol=exact).gradient(view, a, weight), weight, 1e-15 / gap)


def test_rank_tol_says_which_values_are_zero():
    view, weight = View("left right"), np.ones((2, 2))
    for small, loud, exact in (1e-16, None, 1e-18), (1e-9, 1e-8, None):
        a, at = np.diag([1, small]), partial(BY_NAME[SPLITS[0]].at, keep(2))
        with warns(pf.DegeneracyWarning, "trunctol"):
            at(rank_tol=loud).gradient(view, a, weight)
        assert_close(at(rank_tol=exact).gradient(view, a, weight), weight, 1e-7)


@pytest.mark.parametrize("scale", [1, 1e5])
@pytest.mark.parametrize("name", ["eigh_full", "eigh_trunc", "eigh_subspace", "eig_full"])
def test_broadening_is_a_lorentzian_relative_to_the_largest_value(name, scale):
    call, gap, width = BY_NAME[name].at(keep(1), broadening=0.01), 0.06 * scale, 0.02 * scale
    a, da = np.diag([2 * scale, 2 * scale - gap]), 1 - np.eye(2)
    mask = {"eigh_full": (0, 1), "eig_full": (1, 0)}.get(name, (1,))
    view = View("p p'" if name == "eigh_subspace" else "v m v'", mask)
    expected = da * gap / (gap**2 + width**2)
    assert_close(call.tangent(view, a, da), expected, 1e-13)
    assert_close(inner(call.gradient(view, a, da), da), inner(expected, da), 1e-13)


def test_broadening_widens_the_sums_of_singular_values_too():
    call, da = BY_NAME["svd_compact"].at(broadening=0.5), np.array([[0.0, 1], [-1, 0]])
    assert_close(call.tangent(View("u vh"), np.diag([2.0, 1]), da), 2 * da * 3 / (9 + 1), 1e-14)


# Functions of a matrix.


def test_gradients_reach_what_the_function_closes_over_at_both_orders(jax_place, rng):
    a, weight = with_eigenvalues(rng, (1, 1, -0.5), complex), gaussian(rng, (3, 3), complex)
    da = with_eigenvalues(rng, (1, 2, 3), complex)

    def loss(x):
        return inner(weight, pf.eigh_function(a + x[0] * da, lambda w: jnp.exp(1j * x[1] * w)))

    def exact_gradient(x):
        b = a + x[0] * da
        slopes = (scipy.linalg.expm_frechet(1j * x[1] * b, 1j * d)[1] for d in (x[1] * da, b))
        return np.array([inner(weight, slope) for slope in slopes])

    x, step = np.array([0, 0.7]), 1e-5
    both = jax.jit(jax.jacfwd(lambda x: (jax.grad(loss)(x),) * 2, has_aux=True))
    hessian, gradient = host(both(jax_place(x)))
    assert_close(gradient, exact_gradient(x), 1e-13)
    rises = [exact_gradient(x + h) - exact_gradient(x - h) for h in step * np.eye(2)]
    assert_close(hessian, np.array(rises) / (2 * step), 1e-8)


def test_eigh_function_refuses_a_third_derivative():
    def loss(t):
        return pf.eigh_function(t * jnp.eye(2), jnp.exp, gauge_tol=0).sum()

    assert jax.eval_shape(jax.hessian(loss), 1.0).shape == ()
    with pytest.raises(NotImplementedError, match="up to second order"):
        jax.eval_shape(jax.jacfwd(jax.hessian(loss)), 1.0)


@pytest.mark.parametrize(
    ("f", "slope"),
    [(np.sqrt, lambda w: 0.5 / np.sqrt(w)), (abs, np.sign), (np.sign, np.zeros_like)],
    ids=["root", "kink", "jump"],
)
def test_a_function_that_is_rough_at_an_eigenvalue_warns_if_that_is_reached(f, slope):
    _, back = pf.pullback(pf.eigh_function, np.diag([0.0, 4]), f, derivative=slope)
    with warns(pf.DegeneracyWarning, "no finite derivative"):
        assert np.isfinite(back(np.ones((2, 2)))).all()
    assert_close(back(1 - np.eye(2)), (1 - np.eye(2)) * f(4.0) / 4, 1e-14)
    pf.pullback(pf.eigh_function, np.diag([0.0, 4]), f, derivative=slope, gauge_tol=0)[1](np.eye(2))


# Scale.


@pytest.mark.parametrize(("dtype", "scale"), [(np.complex128, 1e290), (np.float32, 1e30)])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        *TRUNCATED,
        ("svd_compact", "u s vh"),
        ("svd_split(0,1)", "left right"),
        ("qr_compact", "q r"),
        ("left_orth", "v c"),
        ("right_polar", "p wh"),
        ("eig_full", "v w v'"),
    ],
)
def test_results_derivatives_and_warnings_do_not_depend_on_the_scale(name, text, dtype, scale, rng):
    call, view, tolerance = BY_NAME[name].at(keep(2)), View(text), 300 * np.finfo(dtype).eps
    a, tied = (matrix(rng, call.function, x, dtype, (1, 0)) for x in ((3, 2, 1), (3, 2, 2)))
    da, weight = (gaussian(rng, x.shape, x.dtype) for x in (a, view(call(a))))

    def heard(a):
        with recorded() as warned:
            call.gradient(view, a, weight)
            call.tangent(view, a, da)
        return {(w.category, str(w.message).partition("(relative")[0]) for w in warned}

    for factor in scale, 1 / scale:
        assert_close(view(call(a * factor)) / factor, view(call(a)), tolerance)
        assert_close(call.tangent(view, a * factor, da), call.tangent(view, a, da), tolerance)
        assert_close(
            call.gradient(view, a * factor, weight), call.gradient(view, a, weight), tolerance
        )
        assert heard(tied * factor) == heard(tied)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(4, 4), (6, 4), (4, 6)])
@pytest.mark.parametrize("small", [(1e-3, 1e-6), (1e-3, 1e-13), (1e-12, 1e-13)])
def test_an_ill_conditioned_polar_form_is_accurate_or_warns(small, shape, dtype, rng):
    a = with_singular_values(rng, shape, (1, 0.5, *small), dtype)
    weight, (out, back) = gaussian(rng, shape, dtype), pf.pullback(pf.left_polar, a)
    with recorded() as warned:
        error = abs(back((weight @ out.p, adjoint(out.w) @ weight)) - weight).max()
    assert error < 1e-6 or "left_orth" in str(warned[0].message)
    assert not warned or error > 1e-9
