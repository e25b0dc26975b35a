"""Every function of the table on generic matrices: its results, and its derivatives."""

import itertools

import jax
import numpy as np
import pytest

import pyfactor as pf
from pyfactor._calls.plan import PLANNERS
from tests.support import oracle
from tests.support.functions import BY_NAME, FUNCTIONS, keep, skip_without_kernel
from tests.support.helpers import adjoint, assert_close, gaussian, inner, with_singular_values
from tests.support.places import host
from tests.support.second_order import Curvature, forward_over_reverse, reverse_over_reverse
from tests.support.views import INFO, View, field, mirrored

DTYPES = (np.float64, np.complex128, np.float32, np.complex64)
VALUES = (3.0, 1.9, 1.1)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
# The other pairs of powers run the same lines, so they are tested in one dtype.
MAIN = [f for f in FUNCTIONS if f.powers in (None, (0.5, -0.5), (1, 0), (0, 1), (-1, 0.5))]
CASES = [(f, dtype) for f in FUNCTIONS for dtype in (DTYPES if f in MAIN else DTYPES[1:2])]
# Each function is compiled once: these for a second derivative, and the others for a first.
TWICE = {
    "lq_full": reverse_over_reverse,
    "svd_full": forward_over_reverse,
    "left_null": reverse_over_reverse,
    "left_null_trunc": reverse_over_reverse,
    "schur_full": reverse_over_reverse,
}


def cases(wanted=lambda function, dtype: True):
    chosen = [pytest.param(f, t, id=f"{f.name}-{t.__name__}") for f, t in CASES if wanted(f, t)]
    return pytest.mark.parametrize(("function", "dtype"), chosen)


every_case = cases()
double_cases = cases(lambda function, dtype: dtype in DTYPES[:2])


@pytest.fixture
def at(function, untraced_place):
    """`function.at`, for calls that run on each library that needs no compiling."""
    skip_without_kernel(function, untraced_place)
    return lambda *arguments, **options: function.at(*arguments, **options).on(untraced_place)


def tolerance(dtype):
    return 500 * np.finfo(dtype).eps


def matrices(rng, function, dtype):
    """Square, tall and wide, with well separated values."""
    if function.square:
        yield (np.diag([1.9, -3.0, 1.0]) + 0.2 * gaussian(rng, (3, 3), dtype)).astype(dtype)
    else:
        for shape in (3, 3), (5, 3), (3, 4):
            yield with_singular_values(rng, shape, VALUES, dtype)


def oblong(rng, function, dtype):
    """Wide, unless it takes a tall matrix to have a null space."""
    tall = function.completes and function.name.startswith(("qr", "left"))
    return [*matrices(rng, function, dtype)][1 if tall else -1]


def views(function, batch=0):
    mask = (1, 1) if function.truncated else (1, 1, 1)
    return [View(text, mask, batch) for text in function.views]


def field_names(function, out):
    if not isinstance(out, tuple):
        return [views(function)[0].names[-1]]
    return [name for name in out._fields if name not in ("info", "perm")] + [
        *INFO
    ] * function.truncated


def like(rng, x):
    return gaussian(rng, x.shape, x.dtype)


def test_the_table_lists_every_function():
    listed = {function.f for function in FUNCTIONS} | {pf.solve_triangular}
    listed |= {pf.svd_trunc_blocks, pf.svd_split_blocks}  # They take pytrees: see test_sectors.py.
    listed |= {pf.oblique_projectors}  # It takes two matrices and a rank: see tests/operators.
    assert {f.__name__ for f in PLANNERS if f not in listed} & set(pf.__all__) == set()


@every_case
def test_results_have_the_order_gauge_and_precision_of_the_oracle(function, dtype, at, rng):
    call = at(keep(2))
    for a in matrices(rng, function, dtype):
        out, truth = call(a), call.reference(dtype)(oracle.exact(a))
        for name in field_names(function, out):
            assert np.finfo(field(out, name).dtype).bits == np.finfo(dtype).bits
        compared = views(function) if function.completes else map(View, field_names(function, out))
        for view in compared:
            expected = oracle.rounded(view(truth))
            assert abs(view(out) - expected).max() <= tolerance(dtype) * max(abs(expected).max(), 1)


@cases(lambda function, dtype: function.rebuilds)
def test_the_factors_rebuild_the_matrix_and_its_tangent(function, dtype, at, rng):
    call, view = at(keep(3)), View(function.views[0], (1, 1, 1))
    seen = (lambda x: (x + adjoint(x)) / 2) if function.spectrum == "eigh" else (lambda x: x)
    for a in matrices(rng, function, dtype):
        da = like(rng, a)
        assert_close(view(call(a)), seen(a), tolerance(dtype))
        assert_close(call.tangent(view, a, da), seen(da), tolerance(dtype))
        assert_close(call.gradient(view, a, da), seen(da), tolerance(dtype))


@every_dtype
def test_the_gauge_is_exact_not_rounded(dtype, rng):
    a = gaussian(rng, (4, 4), dtype)
    r = pf.qr_compact(a).r
    assert not np.tril(r, -1).any() and not r.diagonal().imag.any() and r.diagonal().real.min() > 0
    for out in pf.eigh_full(a), pf.eig_full(a), pf.eigh_trunc(a, 2), pf.eig_trunc(a, 2):
        pivots = np.take_along_axis(out.v, abs(out.v).argmax(axis=0)[None], axis=0)
        assert not pivots.imag.any() and pivots.real.min() > 0


@every_case
def test_derivatives_match_the_oracle(function, dtype, at, rng):
    call = at(keep(2))
    for a in matrices(rng, function, dtype):
        da, reference = like(rng, a), call.reference(dtype)

        def all_views(x, reference=reference):
            out = reference(x)
            return np.concatenate([view(out).ravel() for view in views(function)])

        truths = oracle.derivative(all_views, a, da)
        for view in views(function):
            tangent = call.tangent(view, a, da)
            truth, truths = truths[: tangent.size].reshape(tangent.shape), truths[tangent.size :]
            weight, allowed = like(rng, tangent), tolerance(dtype) * (1 + abs(truth).max())
            gradient = call.gradient(view, a, weight)
            assert gradient.dtype == dtype
            assert abs(tangent - truth).max() <= allowed, view
            assert abs(inner(gradient, da) - inner(weight, truth)) <= 3 * allowed, view


@double_cases
def test_derivatives_match_finite_differences_of_the_function_itself(function, dtype, at, rng):
    call, step = at(keep(4)), 1e-6
    for shape in [(7, 7)] if function.square else [(9, 7), (7, 9)]:
        a, da = gaussian(rng, (2, *shape), dtype)
        for text in function.views:
            view = View(text, (1,) * (4 if function.truncated else 7))
            slope = (view(call(a + step * da)) - view(call(a - step * da))) / (2 * step)
            assert abs(call.tangent(view, a, da) - slope).max() < 1e-7 * (1 + abs(slope).max())


@pytest.mark.parametrize("fixgauge", [True, False])
@double_cases
def test_the_pullback_of_each_output_is_the_adjoint_of_the_pushforward(
    function, dtype, fixgauge, at, rng
):
    # With the checks off, for any cotangent at all: gauge-dependent ones, and those of padding.
    cut = keep(2)._replace(trunc=pf.trunctol(rtol=0.5))
    call = at(cut, gauge_tol=0, fixgauge=fixgauge)
    for a in matrices(rng, function, dtype):
        da = like(rng, a)
        (out, back), dout = call.pullback(a), call.pushforward(a, da)[1]
        bars = {name: like(rng, field(out, name)) for name in field_names(function, out)}
        for name, bar in bars.items():
            gradient = back(mirrored(out, {name: bar}))
            assert abs(inner(gradient, da) - inner(bar, field(dout, name))) < 1e-12, name
            if len(bars) > 1:
                zeros = {other: x * (other == name) for other, x in bars.items()}
                assert abs(back(mirrored(out, zeros)) - gradient).max() < 1e-13, name


@every_case
def test_a_batch_is_its_matrices_one_by_one_whatever_their_sizes(function, dtype, at, rng):
    most = 2 if function.branched else 10 if function.f is pf.exponential else 100
    call, sizes = at(keep(2)), np.array([1e-3, 1, most])
    a = np.array([[oblong(rng, function, dtype) for _ in range(2)] for _ in range(3)])
    a, da = (a * sizes[:, None, None, None]).astype(dtype), like(rng, a)
    for view, alone in zip(views(function, 2), views(function), strict=True):
        value, tangent = view(call(a)), call.tangent(view, a, da)
        weight = like(rng, value)
        gradient = call.gradient(view, a, weight)
        for i in (0, 1), (2, 0):
            # The derivative of a constant view is rounding noise, which a batch may change.
            slope = abs(value[i]).max() / abs(a[i]).max()
            for together, expected, floor in (
                (value, alone(call(a[i])), 0),
                (tangent, call.tangent(alone, a[i], da[i]), slope),
                (gradient, call.gradient(alone, a[i], weight[i]), slope),
            ):
                allowed = tolerance(dtype) * (abs(expected).max() + floor)
                np.testing.assert_allclose(together[i], expected, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    "name",
    [name for name in BY_NAME if "(" not in name and name not in TWICE] + ["svd_split(0.5,-0.5)"],
)
def test_jax_agrees_with_numpy(name, jax_place, rng):
    function = BY_NAME[name]
    skip_without_kernel(function, jax_place)
    call, a = function.at(keep(2)), oblong(rng, function, np.complex128)
    da, weights = like(rng, a), {view: like(rng, view(call(a))) for view in views(function)}

    def loss(a):
        out = call(a)
        return sum(inner(weight, view(out)) for view, weight in weights.items())

    value, gradient = host(jax.jit(jax.value_and_grad(loss))(jax_place(a)))
    assert_close(value, loss(a), 1e-12)
    assert_close(gradient.conj(), sum(call.gradient(v, a, w) for v, w in weights.items()), 1e-12)
    assert_close(
        inner(gradient.conj(), da),
        sum(inner(w, call.tangent(v, a, da)) for v, w in weights.items()),
        1e-12,
    )


@pytest.mark.parametrize(("name", "mode"), TWICE.items())
def test_second_derivatives_match_the_oracle(name, mode, jax_place, rng):
    function = BY_NAME[name]
    skip_without_kernel(function, jax_place)
    a = oblong(rng, function, complex)
    a = a if function.square else a[:, :2] if len(a) > a.shape[1] else a[:2]
    used = [View(text, (1,) * min(a.shape)) for text in function.views if not function.truncated]
    if function.truncated:
        # Kept values that repeat, beside a zero: what the truncated null space is for.
        a, used = with_singular_values(rng, (4, 3), [2, 2], complex), [View(function.views[0])]
    assert Curvature(function.at(keep(2)), used, mode, jax_place).error(rng, a) < 1e-11


@pytest.mark.parametrize(
    "function",
    [f for f in MAIN if f.f not in (pf.exponential, pf.eigh_function) and not f.branched],
    ids=lambda f: f.name,
)
def test_no_derivative_depends_on_the_scale(function, at, rng):
    call, view = at(keep(2)), views(function)[-1 if function.completes else 0]
    for dtype, scale in (np.complex128, 2.0**564), (np.float32, 2.0**84):
        a = oblong(rng, function, dtype)
        value = view(call(a))
        degree = round(np.log2(abs(view(call(4 * a))).max() / abs(value).max())) / 2
        weight = like(rng, value)
        expected = call.gradient(view, a, weight)
        for factor in scale, 1 / scale:
            assert_close(view(call(a * factor)) / factor**degree, value, tolerance(dtype))
            if degree >= 0:
                found = call.gradient(view, a * factor, weight) / factor ** (degree - 1)
                assert_close(found, expected, tolerance(dtype))


@every_dtype
@pytest.mark.parametrize(
    ("side", "lower", "flip"), list(itertools.product(("left", "right"), *[(False, True)] * 2))
)
def test_solve_triangular(side, lower, flip, dtype, rng):
    flags = {"side": side, "lower": lower, "adjoint": flip}
    t = gaussian(rng, (3, 3), dtype) + 4 * np.eye(3, dtype=dtype)
    b = gaussian(rng, (2, 3, 2) if side == "left" else (2, 2, 3), dtype)
    dt, db = like(rng, t), like(rng, b)

    def reference(both):
        return oracle.solve_triangular(both[:9].reshape(3, 3), both[9:].reshape(b.shape), **flags)

    both, moved = np.append(t, b), np.append(dt, db)
    x, dx = pf.pushforward(pf.solve_triangular, (t, b), (dt, db), **flags)
    assert_close(x, oracle.rounded(reference(oracle.exact(both))), tolerance(dtype))
    assert_close(dx, oracle.derivative(reference, both, moved), tolerance(dtype))
    x_bar = like(rng, x)
    t_bar, b_bar = pf.pullback(pf.solve_triangular, (t, b), **flags)[1](x_bar)
    assert abs(inner(t_bar, dt) + inner(b_bar, db) - inner(x_bar, dx)) < tolerance(dtype)
