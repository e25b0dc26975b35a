"""What is refused, or stays native, before Julia is needed."""

import inspect
import sys

import jax
import numpy as np
import pytest

import pyfactor as pf
from pyfactor._calls.plan import PLANNERS
from pyfactor.julia._factorizations import FUNCTIONS as IN_JULIA
from tests.julia.support import FUNCTIONS, run
from tests.support.helpers import assert_close
from tests.support.places import ALL_PLACES

A = np.array([[2.0, 1.0], [1.0, 3.0]])

NATIVE_ONLY = [f for f in PLANNERS if f.__name__ not in IN_JULIA]


@pytest.mark.parametrize("f", NATIVE_ONLY, ids=lambda f: f.__name__)
def test_a_function_that_julia_lacks(f):
    parameters = inspect.signature(f).parameters
    further = {"b": A, "trunc": 1, "f": np.sin, "p": 0.5}
    args = [A, *(x for name, x in further.items() if name in parameters)]
    args[0] = [A] if "blocks" in parameters else A
    with pytest.raises((ValueError, TypeError), match="backend") as caught:
        f(*args, backend="julia")
    if f is pf.oblique_projectors:  # It factors a product, which is refused as such.
        caught.match("oblique_projectors: backend='julia' takes no operator")
    elif "options" in parameters:
        caught.match(f"{f.__name__}: backend='julia' has only qr_compact")
    with pf.options(backend="julia"):
        actual = f(*args)
    np.testing.assert_equal(jax.tree.leaves(actual), jax.tree.leaves(f(*args)))


def test_a_diagonal_stays_native_in_a_block():
    with pf.options(backend="julia"):
        assert pf.svd_vals(pf.Diagonal([1.0, -3.0])).tolist() == [3.0, 1.0]


def test_what_stays_native_in_a_block_keeps_its_forward_mode():
    with pf.options(backend="julia"):
        tangent = jax.jvp(lambda a: pf.left_polar(a).p, (A,), (A,))[1]
    assert_close(tangent, A, 1e-14)


@pytest.mark.parametrize("f", [pf.svd_split, pf.eigh_subspace])
def test_a_block_of_options_leaves_the_forms_with_no_gauge_native(f, julia):
    def program(**options):
        return str(jax.make_jaxpr(lambda a: f(a, 1, **options).info.error)(A))

    with pf.options(backend="julia"):
        assert "pyfactor_julia" not in program()
        assert "pyfactor_julia" in program(backend="julia")


@pytest.mark.parametrize(
    ("trunc", "options", "message"),
    [
        (1, {"alg": "partial"}, "has no alg='partial'"),
        (1 & pf.truncfilter(lambda s: s > 0), {}, "cannot run the Python function"),
    ],
)
def test_what_julia_cannot_do(trunc, options, message):
    with pytest.raises(ValueError, match=f"svd_trunc: backend='julia' {message}"):
        pf.svd_trunc(A, trunc, backend="julia", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [p for p in ALL_PLACES if p.gpu], ids=lambda p: p.name)
def test_arrays_on_a_gpu(place):
    twice = pf.julia.function("twice", lambda x: x, file=FUNCTIONS)
    for f in (twice, lambda a: pf.svd_vals(a, backend="julia")):
        with pytest.raises(ValueError, match="Julia runs on the CPU"):
            f(place(A))


@pytest.mark.parametrize(
    ("name", "where", "error", "message"),
    [
        ("f(); exit()", {"file": FUNCTIONS}, ValueError, "expected a name"),
        (len, {"file": FUNCTIONS}, ValueError, "expected a name"),
        ("twice", {}, ValueError, "say where 'twice' is"),
        ("twice", {"file": "absent.jl"}, FileNotFoundError, "no file 'absent.jl'"),
        ("Package.f", {"project": FUNCTIONS.parent}, FileNotFoundError, "no Project.toml"),
    ],
)
def test_a_function_that_cannot_be_found(name, where, error, message):
    with pytest.raises(error, match=message):
        pf.julia.function(name, A, **where)


@pytest.mark.parametrize(
    ("outputs", "arrays", "keywords", "error", "message"),
    [
        (A, (), {}, TypeError, "at least one array"),
        (A, (A.astype(np.float16),), {}, TypeError, "argument 1 has dtype float16"),
        (A, (A, "text"), {}, TypeError, "argument 2 has dtype"),
        (A, (A,), {"x": A}, TypeError, "keyword 'x' must be a constant"),
        (A, (A,), {"x": 2**63}, ValueError, "64 bits"),
        ((2, 2), (A,), {}, TypeError, "outputs must give an array"),
        ((), (A,), {}, ValueError, "at least one array"),
        (A.astype(np.uint8), (A,), {}, TypeError, "an output has dtype uint8"),
    ],
)
def test_bad_arguments_of_a_function(outputs, arrays, keywords, error, message):
    with pytest.raises(error, match=f"twice: .*{message}"):
        pf.julia.function("twice", outputs, file=FUNCTIONS)(*arrays, **keywords)


WITHOUT_JULIA = """
import os, sys
import pyfactor as pf
assert "juliacall" not in sys.modules
sys.modules["juliacall"] = None
for name, value in [("EXE", ""), ("EXE", "absent"), ("TRANSPORT", "juliacall"), ("TRANSPORT", "x")]:
    os.environ["PYFACTOR_JULIA_" + name] = value
    try:
        pf.svd_vals([[1.0]], backend="julia")
    except (pf.julia.JuliaError, ValueError) as error:
        print(error)
"""


def test_without_julia_the_error_says_how_to_get_it(tmp_path):
    unset = dict.fromkeys(["PYFACTOR_JULIA_TRANSPORT", "PYTHON_JULIACALL_EXE"])
    said = run([sys.executable, "-c", WITHOUT_JULIA], PATH=str(tmp_path), **unset)
    for text in (
        "none is on the PATH. Get it from https://julialang.org/install",
        "PYFACTOR_JULIA_EXE='absent' is no executable",
        "is 'juliacall', but it is not installed (pip install juliacall)",
        "PYFACTOR_JULIA_TRANSPORT='x' is not 'juliacall' or 'worker'",
    ):
        assert text in said
