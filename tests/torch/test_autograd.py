"""Every function under PyTorch's autograd, against `gradcheck` and against high precision."""

import inspect

import numpy as np
import pytest

import pyfactor as pf
from tests.rules.test_rules import oblong, views
from tests.support import oracle
from tests.support.functions import BY_NAME, every_function, keep, skip_without_kernel
from tests.support.helpers import (
    assert_close,
    gaussian,
    inner,
    recorded,
    slope,
    warns,
    with_eigenvalues,
    with_singular_values,
)
from tests.support.places import host
from tests.support.views import View
from tests.torch.support import MODES, along, viewed


@every_function
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_gradcheck_and_gradgradcheck_agree(name, dtype, torch_place, torch, rng):
    function = BY_NAME[name]
    skip_without_kernel(function, torch_place)
    call, a = function.at(keep(2)), torch_place(oblong(rng, function, dtype)).requires_grad_()

    def f(a):
        out = call(a)
        return torch.cat([viewed(view, out).ravel() for view in views(function)])

    torch.manual_seed(0)
    quick = {"fast_mode": True, "atol": 1e-7, "rtol": 1e-6, "nondet_tol": 1e-13}
    assert torch.autograd.gradcheck(f, a, check_forward_ad=True, **quick)
    assert torch.autograd.gradgradcheck(f, a, check_fwd_over_rev=True, **quick)


def curvature_error(call, text, a, mode, place, rng):
    """Of the second derivative of a view along one direction, against the oracle's."""
    view, da = View(text), gaussian(rng, a.shape, a.dtype)
    truth = oracle.second_derivative(lambda x: view(call.reference(a.dtype)(x)), a, da, da)
    weight = gaussian(rng, truth.shape, a.dtype)
    curve = along(lambda x: viewed(view, call(x)), *map(place, (a, da, weight)))
    found = float(MODES[mode](curve)(place(np.zeros((), a.real.dtype))))
    return abs(found - inner(weight, truth)) / (1 + abs(truth).max())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "text", "dtype", "shape"),
    [
        ("svd_split(0.5,0.5)", "left right", np.complex128, (4, 5)),
        ("svd_split(0.5,-0.5)", "right' right", np.float64, (5, 4)),
        ("svd_split(0,1)", "left right", np.complex64, (4, 4)),
        ("left_polar", "w", np.complex128, (5, 4)),
        ("left_null_trunc", "basis basis'", np.float64, (4, 5)),
        ("eigh_subspace", "p b b p'", np.complex128, None),
        ("eigh_function", "f", np.float64, None),
    ],
)
def test_the_subspace_forms_are_exact_to_second_order_at_repeated_values(
    name, text, dtype, shape, mode, torch_place, rng
):
    values = [2.0, 2.0, 0.5, 0.5]
    a = (
        with_singular_values(rng, shape, values, dtype)
        if shape
        else with_eigenvalues(rng, values, dtype)
    )
    error = curvature_error(BY_NAME[name].at(keep(2)), text, a, mode, torch_place, rng)
    assert error < 2000 * np.finfo(dtype).eps


@pytest.mark.parametrize("mode", MODES)
def test_a_second_derivative_that_is_wrong_is_loud(mode, torch_place, rng):
    """The gradient of this loss is exact, and no vector form can follow it any further."""
    a, da = with_eigenvalues(rng, [2.0, 2.0, 1.0]), gaussian(rng, (3, 3))
    curve = along(lambda x: pf.eigh_vals(x) ** 2, *map(torch_place, (a, da, np.ones(3))))
    with warns(pf.DegeneracyWarning, "splits repeated values"):
        MODES[mode](curve)(torch_place(0.0))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("f", "dtype"), [(pf.svd_split, complex), (pf.eigh_subspace, float)])
def test_the_partial_solver_is_exact_to_second_order(f, dtype, mode, torch_place, rng):
    values = np.repeat(0.6 ** np.arange(20), 2)
    a = with_eigenvalues(rng, values, dtype)
    da, weight = gaussian(rng, (2, 40, 40), dtype) / 40

    def rebuilt(x, alg="partial_only"):
        first, second, _ = f(x, 4, alg=alg)
        return first @ second @ first.T if f is pf.eigh_subspace else first @ second

    found = MODES[mode](along(rebuilt, *map(torch_place, (a, da, weight))))(torch_place(0.0))
    at = [inner(weight, rebuilt(a + t * da, "full")) for t in 0.01 * np.arange(-3, 4)]
    assert_close(found, np.dot(at, [2, -27, 270, -490, 270, -27, 2]) / 180e-4, 1e-7)


def test_a_third_derivative_is_right_or_refused(torch_place, torch):
    a, b = np.diag([1.0, 2.0]), np.array([[1.0, 1.0], [1.0, -1.0]])

    def third(step):
        curve, grad = along(step, *map(torch_place, (a, b, np.eye(2)))), torch.func.grad
        return grad(grad(grad(curve)))(torch_place(0.0))

    def fourth_power(x):
        return torch.linalg.matrix_power(pf.left_polar(x).p, 4)

    assert_close(third(fourth_power), 24 * np.trace(a @ b @ b @ b), 1e-12)
    with pytest.raises(NotImplementedError, match="up to second order"):
        third(lambda x: pf.eigh_function(x, lambda w: w**4))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_sectors_have_gradients(dtype, torch_place, torch, rng):
    shapes = {"a": (6, 5), "b": (3, 7), "c": (4, 4), "d": (2, 1)}
    blocks, moves, weights = (
        {key: gaussian(rng, (2, *shape), dtype) for key, shape in shapes.items()} for _ in range(3)
    )

    def loss(blocks, place=np.asarray):
        left, right, info = pf.svd_split_blocks(blocks, 6)
        terms = ((place(w).conj() * (left[k] @ right[k])).real.sum() for k, w in weights.items())
        return sum(terms) + info.error.sum() + sum((s**3).sum() for s in info.values.values())

    found = host(torch.func.grad(loss)({k: torch_place(x) for k, x in blocks.items()}, torch_place))
    exact = {key: x.astype(np.result_type(x, float)) for key, x in blocks.items()}
    expected = slope(loss, exact, {key: x.astype(exact[key].dtype) for key, x in moves.items()})
    found = sum(inner(found[key], moves[key]) for key in shapes)
    assert_close(found, expected, 1e-4 if dtype is np.float32 else 1e-9)


def test_a_diagonal_holds_a_tensor_and_passes_its_gradient(torch_place, torch):
    values = torch_place([1.0, -3.0, 2.0]).requires_grad_()
    r = pf.qr_compact(pf.Diagonal(values)).r
    assert type(r.values) is type(r.to_dense()) is torch.Tensor and pf.is_hermitian(r)
    (r.values.sum() + 10 * pf.svd_trunc(pf.Diagonal(values), 1).s.sum()).backward()
    assert values.grad.tolist() == [1, -11, 1]


def test_two_arrays_that_broadcast_each_get_their_gradient(torch_place, torch, rng):
    t = torch_place(gaussian(rng, (3, 3)) + 4 * np.eye(3)).requires_grad_()
    b = torch_place(gaussian(rng, (2, 3, 2), complex)).requires_grad_()
    assert torch.autograd.gradcheck(pf.solve_triangular, (t, b), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(pf.solve_triangular, (t, b), fast_mode=True)


def test_a_warning_from_backward_names_the_line_of_the_call(torch_place, torch):
    a = torch_place(np.eye(2)).requires_grad_()
    with recorded() as found:
        s, line = pf.svd_trunc(a, 1).s, inspect.currentframe().f_lineno
        s.sum().backward()
    assert [(w.filename, w.lineno) for w in found] == [(__file__, line)]


@pytest.mark.parametrize("watched", [True, False])
def test_only_those_who_read_repeated_values_are_warned_in_forward_mode(
    watched, torch_place, torch
):
    a, da = torch_place(np.diag([2.0, 2.0, 1.0])), torch_place(np.ones((3, 3)))
    with recorded() as found:
        _, moved = torch.func.jvp(lambda x: pf.svd_split(x, 2), (a,), (da,))
        assert not watched or moved.info.values.shape == (2,)
    assert bool(found) == watched


def test_the_tangent_of_an_info_can_be_differentiated(torch_place, torch):
    def speed(t):
        a = torch.diag(torch.stack([2 + t, t]))
        return torch.func.jvp(lambda x: pf.svd_split(x, 1), (a,), (a * a,))[1].info.values.sum()

    assert_close(torch.func.grad(speed)(torch_place(1.0)), 6.0, 1e-14)


class TestEighFunction:
    def test_what_f_closes_over_gets_both_derivatives(self, torch_place, torch, rng):
        a = torch_place(with_eigenvalues(rng, [1.0, 1.0, -0.5], complex)).requires_grad_()
        beta = torch.nn.Parameter(torch_place(0.7))

        def f(a, beta):
            return pf.eigh_function(a, lambda w: torch.exp(-1j * beta * w) / (np.float64(2) + w))

        assert torch.autograd.gradcheck(f, (a, beta), check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(f, (a, beta), check_fwd_over_rev=True, fast_mode=True)

    def test_vmap_maps_what_f_closes_over(self, torch_place, torch):
        w, betas = np.array([1.0, 1.0, 2.0]), np.array([0.1, 0.5, 1.0])

        def z(beta, a):
            return pf.eigh_function(a, lambda w: torch.exp(-beta * w)).trace()

        both = torch.vmap(torch.func.grad(z, (0, 1)), (0, None))
        in_beta, in_a = both(torch_place(betas), torch_place(np.diag(w)))
        weights = np.exp(-np.outer(betas, w))
        assert_close(in_beta, -weights @ w, 1e-14)
        assert_close(in_a, -(betas[:, None] * weights)[..., None] * np.eye(3), 1e-14)

    def test_the_variable_of_a_loop_keeps_its_value_for_backward(self, torch_place, torch):
        a, total = torch_place(np.diag([1.0, 2.0])).requires_grad_(), 0
        for power in 2, 3:
            total = total + pf.eigh_function(a, lambda w: w**power).trace()  # noqa: B023
        total.backward()
        assert_close(a.grad, np.diag([5.0, 16.0]), 1e-14)

    def test_a_product_by_three_backward_passes_is_a_second_derivative(self, torch_place, torch):
        a = torch_place(np.eye(2))
        _, product = torch.autograd.functional.hvp(
            lambda x: pf.eigh_function(x, torch.exp).trace(), a, a
        )
        assert_close(product, np.e * np.eye(2), 1e-13)

    @pytest.mark.parametrize("f", [np.sin, lambda w: w if w.min() > 0 else -w])
    def test_a_function_that_cannot_be_recorded_is_named(self, f, torch_place):
        with pytest.raises(TypeError, match="write it with the functions of torch"):
            pf.eigh_function(torch_place(np.eye(2)), f)
