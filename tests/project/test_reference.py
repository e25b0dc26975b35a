"""The reference names everything public, and its table of devices is true."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import pyfactor as pf
from pyfactor._core.options import _ALL_ALGORITHMS, OptionValues
from pyfactor.julia._factorizations import FUNCTIONS as IN_JULIA
from tests.support.functions import BY_NAME, FUNCTIONS, keep
from tests.support.lowering import calls, lowered, squares

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
HOST_ONLY = [function.name for function in FUNCTIONS if not function.on_gpu]


def test_every_public_name_option_and_algorithm_is_there():
    names = [*pf.__all__, *(f"julia.{name}" for name in pf.julia.__all__)]
    names += [*OptionValues.__annotations__, *(f'"{alg}"' for alg in _ALL_ALGORITHMS)]
    assert [name for name in names if not re.search(rf"(`|pf\.){name}[`(.]", PAGE)] == []


def test_the_table_of_devices():
    rows = [line.split("|")[1:-1] for line in PAGE.splitlines() if "✓" in line]
    listed = {
        name: [mark.strip() == "✓" for mark in marks]
        for names, *marks in rows
        for name in re.findall(r"\w+", names)
    }
    assert {function.f.__name__ for function in FUNCTIONS} <= set(listed)
    for name, marks in listed.items():
        assert marks == [True, name not in HOST_ONLY, name in IN_JULIA], name


@pytest.mark.parametrize("name", HOST_ONLY)
def test_a_program_for_a_gpu_is_refused_where_there_is_no_kernel(name):
    with pytest.raises(pf.NoKernelError, match=rf"{name}.*no GPU kernel.*device_put"):
        lowered(lambda a: BY_NAME[name].at()(a), (3, 3), "cuda")


@pytest.mark.parametrize("name", HOST_ONLY)
def test_so_is_an_array_on_a_gpu_and_the_way_out_works(name, place):
    if not place.gpu:
        pytest.skip("the array is on the CPU already")
    call, a = BY_NAME[name].at(), place(np.diag([1.0, 2.0]))
    with pytest.raises(pf.NoKernelError, match="no GPU kernel"):
        call(a)
    if isinstance(a, jax.Array):
        out = call(jax.device_put(a, jax.devices("cpu")[0]))
    else:
        out = call(a.cpu() if place.torch else a.get())
    assert np.asarray(getattr(out, "w", out)).real.round(9).tolist() == [2, 1]


@pytest.mark.parametrize("name", ["qr_pivoted", "svd_full", "left_null_trunc", "exponential"])
def test_the_others_stay_on_the_gpu(name):
    call, shape = BY_NAME[name].at(keep(2)), (4, 4) if BY_NAME[name].square else (6, 4)
    text = lowered(jax.grad(lambda a: squares(call(a)[:2])), shape, "cuda")
    assert "dot_general" in text
    assert not [kernel for kernel in calls(text) if re.search("lapack|hybrid|callback", kernel)]
