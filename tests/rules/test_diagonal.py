"""A `Diagonal` gives what its dense matrix gives, with no dense work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.support.functions import BY_NAME, FUNCTIONS, Cut, keep
from tests.support.helpers import assert_close, gaussian, inner, recorded, warns
from tests.support.places import host
from tests.support.views import View

REFUSE = ["qr_pivoted", "eigh_function", "schur_full", "schur_vals"]
REFUSE += [function.name for function in FUNCTIONS if function.pencil]
TAKE = [function for function in FUNCTIONS if function.name not in REFUSE]
MAIN = [f for f in TAKE if f.powers in (None, (0.5, -0.5), (1, 0), (0, 1), (0, 0))]
CUTS = (
    keep(2),
    Cut(pf.trunctol(atol=1.2), 3, 4),
    Cut(pf.truncrank(3, "smallest") & pf.truncerror(atol=0.6), 2, 3),
)


def is_diagonal(x):
    return isinstance(x, pf.Diagonal)


def dense(tree):
    return jax.tree.map(lambda x: x.to_dense() if is_diagonal(x) else x, tree, is_leaf=is_diagonal)


def gradient(call, view, d, weight):
    out, back = call.pullback(d)
    bars = view.cotangents(dense(out), weight)

    def like(bar, x):
        return pf.Diagonal(bar.diagonal(0, -2, -1)) if is_diagonal(x) and bar is not None else bar

    return back(tuple(map(like, bars, out)) if isinstance(out, tuple) else like(bars, out))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("function", TAKE, ids=lambda f: f.name)
def test_results_and_derivatives_are_those_of_the_dense_matrix(
    function, dtype, untraced_place, rng
):
    values = np.array([[1.5, -3, 0.5, 2.2], [-0.4, 1.6, 2.4, -3.1]])
    d, dd = (
        (values + 0.03 * gaussian(rng, (2, 4), dtype)).astype(dtype),
        gaussian(rng, (2, 4), dtype),
    )
    d, dd, tolerance = pf.Diagonal(d), pf.Diagonal(dd), 200 * np.finfo(dtype).eps
    for cut in CUTS if function.truncated and function.powers in (None, (1, 0)) else CUTS[:1]:
        call = function.at(cut).on(untraced_place)
        (out, dout), truths = dense(call.pushforward(d, dd)), call.pushforward(dense(d), dense(dd))
        plain = dense(call(d))
        for x, truth in zip(jax.tree.leaves(plain), jax.tree.leaves(truths[0]), strict=True):
            assert x.shape == truth.shape and x.dtype == truth.dtype
        for text in function.views:
            view = View(text, (1,) * (cut.width if function.truncated else 4), batch=1)
            np.testing.assert_allclose(view(plain), view(truths[0]), tolerance, tolerance)
            np.testing.assert_allclose(
                view.tangent(out, dout), view.tangent(*truths), *[tolerance] * 2
            )
            weight = gaussian(rng, view(out).shape, view(out).dtype)
            found, expected = gradient(call, view, d, weight), call.gradient(view, dense(d), weight)
            assert found.dtype == dtype
            np.testing.assert_allclose(found.values, expected.diagonal(0, 1, 2), *[tolerance] * 2)


@pytest.mark.parametrize("name", REFUSE)
def test_the_others_say_what_to_do(name):
    with pytest.raises(TypeError, match=f"{name} does not take a Diagonal; pass a.to_dense"):
        BY_NAME[name].at(keep(1))(pf.Diagonal([1.0, 2.0]))


@pytest.mark.parametrize("name", [f.name for f in MAIN])
def test_empty_zero_and_spoiled_entries(name, untraced_place):
    call = BY_NAME[name].at(keep(2), gauge_tol=0).on(untraced_place)
    for shape in (0,), (2, 0), (0, 3), (3,):
        d = pf.Diagonal(np.zeros(shape, complex))
        out, back = call.pullback(d)
        bars = [None if hasattr(x, "rank") else x for x in out] if isinstance(out, tuple) else out
        assert back(bars).shape == d.shape
        everything = out, back(bars), call.pushforward(d, pf.Diagonal(d.values + 1))
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(everything))
    with pytest.raises(ValueError, match="NaN or infinity"):
        call(pf.Diagonal([1, np.inf]))


def test_which_factors_are_diagonal():
    d = pf.Diagonal([2, -1])
    for f in pf.qr_compact, pf.qr_full, pf.lq_compact, pf.lq_full, pf.left_polar, pf.right_orth:
        assert all(map(is_diagonal, f(d)))
    assert is_diagonal(pf.exponential(a=d)) and not any(map(is_diagonal, pf.svd_compact(d)))
    assert (d.shape, d.dtype, repr(d)) == ((2, 2), float, "Diagonal(array([ 2., -1.]))")


def test_wrong_arguments():
    d = pf.Diagonal([2.0, 1.0])
    with pytest.raises(ValueError, match=r"got shape \(\)"):
        pf.Diagonal(3.0)
    with pytest.raises(ValueError, match="alg='qr'"):
        pf.svd_trunc(d, 1, alg="qr")
    with pytest.raises(TypeError, match="da must be a Diagonal"):
        pf.pushforward(pf.svd_vals, d, np.ones(2))
    with pytest.raises(TypeError, match="cotangent of r must be a Diagonal"):
        pf.pullback(pf.qr_compact, d)[1]((None, np.eye(2)))
    with pytest.raises(ValueError, match="backend='julia' takes no Diagonal"):
        pf.svd_vals(d, backend="julia")
    with pf.options(backend="julia"):
        assert pf.svd_vals(d).tolist() == [2, 1]


def test_entries_of_all_sizes_keep_their_digits():
    d = pf.Diagonal([1e-300, -1e300j, 1.0])
    assert pf.svd_vals(d).tolist() == [1e300, 1, 1e-300]
    assert_close(pf.qr_compact(d).q.values, [1, -1j, 1], 1e-15)
    assert_close(pf.svd_trunc(d, 0).info.error, 1e300, 1e-15)


@pytest.mark.parametrize(
    ("name", "text", "mask", "values", "naming"),
    [
        ("svd_vals", "m s", (1, 0, 0), [2, -2, 1], "repeated values"),
        ("eig_vals", "m w", (1, 0, 0), [2j, 1, 2j], "repeated values"),
        ("eigh_full", "v m v'", (0, 1, 0), [2, 2, 1], "basis"),
        ("svd_vals", "m s", (1, 1, 1), [2, 0, 1], "zero"),
        ("qr_compact", "r", None, [2, 0, 1], "zero"),
        ("svd_split(0.5,0.5)", "left right", None, [2, 0, 0], "trunctol"),
        ("svd_split(1,0)", "left right", None, [3, 2j, 2], "multiplet_tol"),
        ("eigh_subspace", "p p'", None, [3, 2, 2], "multiplet_tol"),
        ("eigh_trunc", "error", None, [3, 2, 2], "multiplet_tol"),
        ("left_null_trunc", "basis basis'", None, [3, 2, 2], "multiplet_tol"),
    ],
)
def test_a_kink_or_a_jump_warns(name, text, mask, values, naming, rng):
    call, view, d = BY_NAME[name].at(keep(2)), View(text, mask), pf.Diagonal(values)
    with warns(pf.PyfactorWarning, naming):
        found = gradient(call, view, d, gaussian(rng, view(dense(call(d))).shape))
    assert np.isfinite(found.values).all()
    with warns(pf.DegeneracyWarning):
        call.pushforward(d, pf.Diagonal([1.0, 2, 4]))


@pytest.mark.parametrize(
    ("name", "text", "values", "expected"),
    [
        ("svd_split(0.5,0.5)", "left right", [2j, 1, -2], [1, 0, 9]),
        ("svd_split(1,0)", "left right", [0, 0, 3j], [1, 0, 9]),
        ("eigh_subspace", "p b p'", [2, 2, 1], [1, 5, 0]),
        ("left_orth", "v c", [0, 0, 1], [1, 5, 9]),
        ("svd_trunc", "u s vh", [3, 3 + 1e-12, 0], [1, 5, 0]),
    ],
)
def test_repeated_close_or_zero_entries_are_silent_where_that_is_exact(
    name, text, values, expected
):
    weight = np.arange(1.0, 10).reshape(3, 3)
    found = gradient(BY_NAME[name].at(keep(2)), View(text), pf.Diagonal(values), weight)
    assert_close(found.values, expected, 1e-15)


@pytest.mark.parametrize("rank", [2, 3, 4])
@pytest.mark.parametrize("f", [pf.svd_trunc, pf.svd_split, pf.eigh_subspace, pf.eig_trunc])
def test_every_value_of_a_cluster_that_is_cut_may_cross_the_cut(f, rank, untraced_place):
    d = pf.Diagonal(untraced_place([[6.0, 5, 4, 3, 2, 1, 1], [2, 1, 2, 3, 2, 1, 2]]))
    for moved in range(7):
        with recorded() as warned:
            dd = pf.Diagonal(untraced_place(np.eye(7)[[6, moved]]))
            pf.pushforward(f, d, dd, rank)
        assert any("cuts through" in str(w.message) for w in warned) == (moved % 2 == 0), moved


def test_so_may_one_that_the_loss_weighs_by_itself(jax_place):
    gradient = jax.jit(jax.vmap(jax.grad(lambda d: pf.eigh_subspace(d, 2).b[0, 0])))
    assert_close(gradient(pf.Diagonal(jax_place([[3.0, 2, 2]]))).values, [[1, 0, 0]], 0)
    with warns(pf.DegeneracyWarning, "cuts through"):
        gradient(pf.Diagonal(jax_place([[2.0, 2, 2]])))


def test_a_cotangent_of_rounding_noise_is_no_alarm():
    back = pf.pullback(pf.svd_vals, pf.Diagonal([2.0, 2.0, 0.0]))[1]
    assert back(np.array([1e-16, -2e-16, 1e-16])).values.tolist() == [1e-16, -2e-16, 1e-16]


@pytest.mark.parametrize("function", MAIN, ids=lambda f: f.name)
def test_a_silent_derivative_is_the_slope_from_both_sides(function, request, rng):
    # The step is below √eps, within which ±λ keep their order.
    call, step, silent = function.at(keep(2)), 1e-9, 0
    for _ in range((request.config.getoption("--cases") or 400) // 40):
        dtype = rng.choice([float, complex])
        values = rng.choice([2, 2, -2, 1, 1, 0, 0.5, 3] + [2j] * (dtype is complex), 3).astype(
            dtype
        )
        mask = tuple(rng.permutation([1, *rng.integers(2, size=2 - function.truncated)]))
        view, dd = View(rng.choice(function.views), mask), gaussian(rng, 3, dtype)
        lost = np.sort(abs(values.real if function.spectrum == "eigh" else values))
        if function.truncated and (lost[1] == 0 or (lost[0] == 0 and view.text == "error")):
            continue  # A cut through zeros is taken at fixed rank, and the error's slope at 0 is 0.
        below, here, above = (
            view(dense(call(pf.Diagonal(values + t * dd)))) for t in (-step, 0, step)
        )
        weight, d = gaussian(rng, here.shape, here.dtype), pf.Diagonal(values)
        for mode in "reverse", "forward":
            with recorded() as warned:
                if mode == "reverse":
                    slope = inner(gradient(call, view, d, weight).values, dd)
                else:
                    slope = inner(
                        weight, view.tangent(*dense(call.pushforward(d, pf.Diagonal(dd))))
                    )
            if not warned:
                silent += 1
                for change in above - here, here - below:
                    assert abs(inner(weight, change) / step - slope) < 1e-3, (mode, values, view)
    assert silent


def test_a_long_diagonal_needs_no_square_matrix(untraced_place, rng):
    values = gaussian(rng, (2, 100_000), complex)
    values[:, :2] = [-9j, 9j]
    d, order = pf.Diagonal(untraced_place(values)), np.argsort(-abs(values), stable=True)
    w = np.take_along_axis(values, order, axis=-1)
    w[:, :2] = [9j, -9j]
    assert_close(pf.eig_vals(d), w, 0)
    assert_close(pf.eigh_vals(d), np.sort(values.real), 0)
    (top, v, _), back = pf.pullback(pf.eig_trunc, d, 3)
    assert_close(values[..., None] * host(v), host(v * top[:, None]), 0)
    assert_close(back((top, None, None)).values, values * (abs(values) >= abs(w[:, 2:3])), 0)
    s, back = pf.pullback(pf.svd_vals, d)
    assert_close(back(s).values, values, 1e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_real_entries_are_sorted_by_their_bits(dtype, place, rng):
    values = gaussian(rng, (2, 5000), dtype).round(2) * np.array([[1], [1e-30]], dtype)
    d = pf.Diagonal(place(values))
    w = np.take_along_axis(values, np.lexsort((-values, -abs(values))), axis=-1)
    np.testing.assert_array_equal(host(pf.eig_vals(d)), w)
    np.testing.assert_array_equal(host(pf.pullback(pf.eig_vals, d)[0]), w)
    np.testing.assert_array_equal(host(pf.svd_vals(d)), abs(w))
    np.testing.assert_array_equal(host(pf.eigh_vals(d)), np.sort(values))


def test_under_jax_the_gradient_is_a_diagonal_and_can_be_differentiated(jax_place, rng):
    values, dd = gaussian(rng, (2, 2, 4), complex)
    weight = gaussian(rng, (4, 4), complex)

    def loss(d):
        (q, r), (left, right, info) = pf.qr_compact(d), pf.svd_split(d, 2, (0.5, 1))
        extra = q.values * r.values**3 + pf.exponential(d).values + pf.eig_vals(d) ** 2
        return inner(weight, left @ right) + inner(weight[0], extra) + info.error * info.values[0]

    def along(t):
        return np.array([loss(pf.Diagonal(x)) for x in values + t * dd])

    moving = pf.Diagonal(jax_place(values)), pf.Diagonal(jax_place(dd))
    found = jax.jit(lambda d, dd: jax.jvp(jax.vmap(jax.grad(loss)), (d,), (dd,)))(*moving)
    slope, curvature = ((host(x.values) * dd).real.sum(axis=-1) for x in found)
    assert_close(slope, (along(1e-6) - along(-1e-6)) / 2e-6, 1e-8)
    assert_close(curvature, (along(1e-4) - 2 * along(0) + along(-1e-4)) / 1e-8, 1e-6)


def test_under_jax_a_spoiled_entry_spoils_its_own_matrix(jax_place):
    s = host(pf.svd_vals(pf.Diagonal(jnp.asarray(jax_place([[1, -2], [np.nan, 3]])))))
    assert s[0].tolist() == [2, 1] and np.isnan(s[1]).all()


def test_the_error_of_entries_near_the_largest_number(jax_place):
    def error(d):
        return pf.svd_trunc(pf.Diagonal(d), 1).info.error

    value, gradient = jax.value_and_grad(error)(jax_place(np.array([3e38, 2e38], "f4")))
    assert_close(value, 2e38, 1e-6)
    assert_close(gradient, [0, 1], 1e-6)
