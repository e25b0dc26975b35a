"""pyfactor.julia.function, against the same functions written in JAX."""

import linecache
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.julia.support import FUNCTIONS
from tests.support.helpers import adjoint, assert_close, gaussian, inner, recorded, warns

pytestmark = pytest.mark.usefixtures("julia")

Type = jax.ShapeDtypeStruct


def function(name, outputs=lambda x, *_, **__: x):
    return pf.julia.function(name, outputs, file=FUNCTIONS)


gram = function("gram", lambda a, b: Type((a.shape[1], b.shape[1]), np.result_type(a, b)))


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (np.complex128, np.complex128, 1e-14),
        (np.float64, np.complex128, 1e-14),
        (np.float32, np.float32, 1e-6),
    ],
)
def test_conjugation_and_memory_order(rng, first, second, tolerance):
    a, b = gaussian(rng, (4, 2), first), gaussian(rng, (4, 3), second)
    weight = gaussian(rng, (2, 3), second)
    on_numpy = gram(np.asfortranarray(a), np.repeat(b, 2, axis=0)[::2])
    assert isinstance(on_numpy, np.ndarray)
    assert_close(on_numpy, adjoint(a) @ b, tolerance)
    actual = jax.grad(lambda a, b: inner(weight, gram(a, b)), (0, 1))(a, b)
    expected = jax.grad(lambda a, b: inner(weight, adjoint(a) @ b), (0, 1))(a, b)
    for x, y in zip(actual, expected, strict=True):
        assert x.dtype == y.dtype
        assert_close(x, y, tolerance)


def test_indices_mean_the_same_in_both_languages(rng):
    x = gaussian(rng, (2, 3, 4))
    expected = x + np.tensordot([100, 10, 1], np.indices(x.shape) + 1, 1)
    for put in (np.asarray, jnp.asarray):
        assert_close(function("label")(put(x)), expected, 1e-15)


def test_jit_vmap_and_scan(rng):
    a, b = gaussian(rng, (3, 2, 3), np.complex128), gaussian(rng, (3, 3), np.complex128)

    def gradients(product):
        def loss(a, b):
            return jax.lax.scan(lambda x, _: (product(a, x), None), b, length=3)[0].imag.sum()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1)), in_axes=(1, None)))(a, b)

    for x, y in zip(gradients(gram), gradients(lambda a, b: adjoint(a) @ b), strict=True):
        assert_close(x, y, 1e-13)


def test_numbers_integers_keywords_and_several_outputs():
    power = function("power", lambda x, *_, **__: (x, Type((), x.dtype), Type((), "int32")))
    x = jnp.array([1.0, 3.0, 2.0])
    y, total, top = power(x, 0.5, 2, offset=1)
    assert (y.tolist(), float(total), int(top)) == ([1.5, 5.5, 3.0], 6.0, 2)
    # The second output is unused, and its cotangent arrives as zero.
    dx, dscale = jax.grad(lambda x, scale: power(x, scale, 2)[0].sum(), (0, 1))(x, 0.5)
    assert (dx.tolist(), float(dscale)) == ([1.0, 3.0, 2.0], 14.0)
    assert jax.grad(lambda x: power(x, 0.5, 2)[1])(x).tolist() == [1.0, 1.0, 1.0]


def test_the_shape_of_an_rrule():
    gradients = jax.grad(function("Rules.triple_first"), (0, 1))(1.0, 1.0)
    assert [float(x) for x in gradients] == [3.0, 0.0]


def pulled_back(entries, y):
    back = jax.vjp(lambda x: function("returning")(x, y, entries=entries), np.ones(2))[1]
    return back(np.ones(2))[0].tolist()


@pytest.mark.parametrize(
    ("entries", "y"),
    [
        *((f"{head} dx dy", 1.0) for head in ("none", "fields", "float0", "zeros")),
        ("int0 dx none", 1),
        ("float0 dx none", 1),
        ("dx dy", 1),
        ("dx int0", np.ones(2, int)),
    ],
)
def test_what_may_stand_for_the_tangent_of_the_function_or_of_an_integer(entries, y):
    assert pulled_back(entries, y) == [3.0, 3.0]


@pytest.mark.parametrize(
    ("entries", "y", "message"),
    [
        ("dx dy none", 1.0, "tangent of the function itself, .* but it is a Vector"),
        ("thunk dy no_tangent", 1.0, "tangent of the function itself, .* but it is a .*Thunk"),
        ("zeros dy none", 1.0, "got 3 entries"),
        ("dx dx dy", 1.0, "got 3 entries"),
        ("dx", 1.0, "a gradient for each of its 2 arguments"),
        ("none dx dy none", 1.0, "a gradient for each of its 2 arguments"),
        ("dy dx", 1.0, r"gradient 1 of returning has size \(\)"),
        ("no_tangent dx", 1, "gradient 2 of returning .* belongs to integers"),
    ],
)
def test_gradients_that_are_out_of_place(entries, y, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        pulled_back(entries, y)


def test_julia_may_overwrite_its_arguments():
    x = np.ones(3)
    y, back = jax.vjp(function("overwrite"), x)
    assert function("overwrite")(x).tolist() == y.tolist() == back(x)[0].tolist() == [2.0] * 3
    assert x.tolist() == [1.0] * 3


def test_the_pullback_sees_the_same_random_numbers():
    value, slope = jax.value_and_grad(function("random_multiple"))(1.0)
    assert 0 < value == slope


def test_empty_arrays():
    assert jax.grad(lambda x: function("twice")(x).sum())(np.ones((0, 3))).shape == (0, 3)


def test_text_arrives_as_data(tmp_path):
    text = '"); exit(3) # $(exit(4)) \\ \n\0 λ'
    file = tmp_path / 'a "b" $(exit(5)) \\ λ.jl'
    file.write_bytes(FUNCTIONS.read_bytes())
    echo = pf.julia.function("code_units", Type((len(text.encode()),), "int32"), file=file)
    assert bytes(echo(0, text=text).tolist()).decode() == text


def test_a_file_is_read_again_once_it_has_changed(tmp_path):
    file = tmp_path / "constant.jl"
    for value in (1, 2):
        file.write_text(f"f(x) = {value}, nothing")
        os.utime(file, (value, value))
        assert pf.julia.function("f", Type((), "int64"), file=file)(0) == value


def test_a_package_of_the_users_project(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "Project.toml").write_text(
        'name = "Mine"\nuuid = "0b5c4a4e-6a3f-4f0e-9d0e-3d1c2b7a9f11"\n'
    )
    (tmp_path / "src" / "Mine.jl").write_text(
        "module Mine\n__precompile__(false)\nsquare(x) = x^2, ȳ -> (2x * ȳ,)\nend"
    )
    square = pf.julia.function("Mine.square", lambda x: x, project=tmp_path)
    assert jax.grad(square)(3.0) == 6


@pytest.mark.parametrize(
    ("name", "outputs", "message"),
    [
        ("absent", np.ones(2), "`absent` not defined"),
        ("no_pullback", np.ones(2), r"must return \(outputs, pullback\)"),
        ("twice", np.ones(3), r"output 1 of twice has size \(2,\), but \(3,\)"),
        ("twice", (np.ones(2), np.ones(2)), "returned 1 outputs, but 2 were declared"),
        ("made_complex", np.ones(2), "is complex, but Float64 was declared"),
        ("gram", np.ones(2), "no method matching gram"),
    ],
)
def test_a_function_that_breaks_the_contract(name, outputs, message):
    with pytest.raises(pf.julia.JuliaError, match=message):
        function(name, outputs)(np.ones(2))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bare_gradient", "must return a tuple"),
        ("short_gradient", "gradient 1 of short_gradient has size"),
        ("trailing_nothing", "each of its 1 arguments, got 2 entries"),
        ("forward_only", "returned nothing for its pullback"),
        ("drifting", "changed when it was computed again"),
    ],
)
def test_a_pullback_that_breaks_the_contract(name, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.grad(lambda x: function(name)(x).sum())(np.ones(2)).block_until_ready()


def test_forward_mode_is_refused():
    with pytest.raises(NotImplementedError, match="twice: Julia gives no forward-mode"):
        jax.jvp(function("twice"), (1.0,), (1.0,))


def test_a_warning_points_to_its_line_in_julia():
    with recorded() as found:
        assert function("grumbling")(np.ones(2)).tolist() == [2.0, 2.0]
    (warning,) = found
    assert warning.category is pf.julia.JuliaWarning
    assert str(warning.message) == "grumbling: λ is off by 2.0\n  size = 2"
    assert "@warn" in linecache.getline(warning.filename, warning.lineno)


def test_warnings_of_a_batch_and_of_a_pullback_in_compiled_code():
    gradient = jax.jit(jax.vmap(jax.grad(function("grumbling"))))
    with pf.diagnostics() as found:
        assert gradient(np.arange(20.0)).tolist() == [2.0] * 20
    assert [(x.kind, x.message) for x in found] == [
        ("julia", "grumbling: λ is off by 0.0\n  size = 1"),
        ("julia", "grumbling: on the way back"),
    ]


def test_a_warning_before_an_error():
    with warns(pf.julia.JuliaWarning, "is off"), pytest.raises(pf.julia.JuliaError):
        function("grumbling")(1.0, fail=True)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(pf.julia.JuliaError, match="gave up"):
            function("grumbling")(1.0, fail=True)
        with pytest.raises(pf.julia.JuliaWarning):
            function("grumbling")(1.0)


def test_more_warnings_than_the_reply_holds():
    with recorded() as found:
        assert function("chatty")(1.0) == 2
    assert [len(str(w.message).splitlines()) for w in found] == [8]
