"""pyfactor.julia.function for functions that have an rrule, with an imitation of ChainRules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.julia.support import RULES
from tests.support.helpers import adjoint, assert_close, gaussian, inner

pytestmark = pytest.mark.usefixtures("julia")

X = np.array([1.0, 3.0])


def function(name, outputs=X):
    return pf.julia.function(name, outputs, file=RULES / "plain.jl", project=RULES)


def test_a_function_of_julia_itself(rng):
    a, weight = gaussian(rng, (2, 3, 3), np.complex128)
    inverse = pf.julia.function("Base.inv", lambda a: a, project=RULES)
    expected = jax.grad(lambda a: inner(weight, jnp.linalg.inv(a)))(a)
    assert_close(jax.grad(lambda a: inner(weight, inverse(a)))(a), expected, 1e-12)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_keywords_conjugation_and_unused_outputs(rng, used):
    a, b = gaussian(rng, (3, 4, 2), np.float64), gaussian(rng, (4, 3), np.complex128)
    weights = gaussian(rng, (2, 3), np.complex128), gaussian(rng, (4, 3), np.complex128)

    def gradients(f):
        def loss(a, b):
            outputs = f(a, b, by=0.5)
            return sum(inner(weights[i], outputs[i]) for i in used)

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))(a, b)

    expected = gradients(lambda a, b, by: (by * adjoint(a) @ b, 2 * b))
    for x, y in zip(gradients(function("gram", weights)), expected, strict=True):
        assert_close(x, y, 1e-14)
    # It ran once, to show that it returns no pullback. Since then its rule has stood in.
    assert function("runs", np.int64(0))(0) == 1


@pytest.mark.parametrize("weight", [np.array([5.0, 7.0]), np.array([[5.0, 1.0], [2.0, 7.0]])])
@pytest.mark.parametrize(("name", "keywords"), [("squares", {}), ("nested", {"inner": "squares"})])
def test_a_diagonal_as_a_vector_or_a_matrix(name, keywords, weight):
    f = function(name, (weight, np.int64(0)))
    value, gradient = jax.value_and_grad(lambda x: inner(weight, f(x, **keywords)[0]))(X)
    assert (float(value), gradient.tolist()) == (68.0, [10.0, 42.0])


def test_a_rule_with_further_arguments_returned_as_it_is():
    halves = function("rule_in_place", (X, X))
    assert jax.grad(lambda x: halves(x)[0].sum())(X).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("name", "outputs", "keywords", "message"),
    [
        (
            "halves",
            (X, X),
            {},
            r"no rule fits halves\(::Vector.*\n +rrule\(halves!, A, out, alg; tol\)",
        ),
        ("halves", X, {}, r"(?s)It returned a Tuple.*f\(A\) = ChainRulesCore.rrule\(g, A, more"),
        ("rule_of_halves", X, {}, "returned nothing, as rrule does if no rule fits"),
        (
            "nested",
            X,
            {"inner": "cos"},
            "(?s)derivative of cos, which has no rrule.*Zygote.pullback",
        ),
        ("reported", (X, X), {}, r"(?s)output 2 of reported is a String.*f\(A\) = "),
    ],
)
def test_the_first_call_says_what_to_write(name, outputs, keywords, message):
    with pytest.raises(pf.julia.JuliaError, match=message):
        function(name, outputs)(X, **keywords)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unfinished", "gradient 1 of unfinished is not implemented by its rrule"),
        ("array_second", "got 3 entries. If they are an rrule's, pick those of the arrays"),
    ],
)
def test_a_gradient_that_the_rule_does_not_give(name, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.grad(lambda x: function(name)(x).sum())(X).block_until_ready()
