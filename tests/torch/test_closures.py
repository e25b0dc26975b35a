"""A derivative that PyTorch cannot pass to a user's function is an error, and never zero."""

import numpy as np
import pytest

import pyfactor as pf
from tests.support.helpers import assert_close

LOWEST = pf.truncrank(1, "smallest")


def lowest(closed_over, passed):
    def apply(x, passed):
        return passed * x - closed_over * x.new_tensor(range(6))[:, None] * x

    return pf.eigh_trunc(pf.Operator(apply, passed, shape=(6, 6), dtype=passed.dtype), LOWEST).w[0]


def limit(closed_over, passed):
    return pf.fixed_point(lambda x, passed: x / 2 + closed_over * passed, passed, passed).x


@pytest.mark.parametrize("f", [lowest, limit])
@pytest.mark.parametrize("inner", ["none", "grad", "jacfwd"])
@pytest.mark.parametrize("outer", ["grad", "jacfwd"])
def test_a_closure_under_torch_func(f, inner, outer, torch_place, torch):
    one = torch_place(np.array(1.0))
    f = f if inner == "none" else getattr(torch.func, inner)(f, argnums=1)
    with pytest.raises(ValueError, match="put that tensor among the params"):
        getattr(torch.func, outer)(f)(one, one.clone())


def test_the_variable_of_a_loop_even_where_it_does_not_change_the_value(torch_place, torch):
    h, field = torch_place(np.diag([1.0, 2, 3])), torch_place(np.array(0.0)).requires_grad_()
    results = []
    for observable in h, h @ h:

        def apply(x, field):
            return h @ x + field * observable @ x  # noqa: B023

        operator = pf.Operator(apply, field, shape=(3, 3), dtype=h.dtype)
        results.append((pf.eigh_trunc(operator, 1).w, pf.fixed_point(apply, 0 * h, field).x))
    for result in results[0]:
        with pytest.raises(RuntimeError, match="reads 'observable', which was set again"):
            result.sum().backward()
    assert_close(torch.autograd.grad(results[1][0], field)[0], 9, 1e-13)


def test_the_adjoint_is_derived_in_inference_mode(torch_place, torch, rng):
    a = rng.normal(size=(30, 20))
    operator = pf.Operator(lambda x, a: a @ x, torch_place(a), shape=a.shape, dtype=float)
    with torch.inference_mode():
        assert_close(pf.svd_trunc(operator, 2).s, np.linalg.svd(a)[1][:2], 1e-13)
