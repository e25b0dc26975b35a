"""Every public function on NumPy arrays, in a process in which JAX cannot be imported."""

import doctest
import inspect
import pickle
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np

sys.modules["jax"] = None

import pyfactor as pf  # noqa: E402

rng = np.random.default_rng(0)


def the_examples_in_the_docstrings():
    """With NumPy in the place of `jnp`. Those that call JAX itself are left out."""
    ran = 0
    for name in pf.__all__:
        text = getattr(pf, name).__doc__
        if "jax.grad(" not in text:
            names = {"pf": pf, "np": np, "jnp": np}
            test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
            failed, attempted = doctest.DocTestRunner().run(test)
            assert not failed, name
            ran += attempted > 0
    assert ran > 45


def the_derivatives():
    """Against a central difference of the squared lengths of the rows of the first output."""
    a, da, b = rng.normal(size=(3, 3, 3))
    # So that a has a real logarithm, and b is positive definite.
    a, b = a + 4 * np.eye(3), b + 4 * np.eye(3)
    extra = {"trunc": 2, "f": np.sin, "b": b, "p": 0.3}
    for f in (getattr(pf, name) for name in pf.__all__):
        wanted = inspect.signature(f).parameters if inspect.isfunction(f) else {}
        # The rows of a right null basis are free to mix, so their lengths have no derivative.
        if "options" not in wanted or "a" not in wanted or f is pf.right_null_trunc:
            continue
        more = [extra[name] for name in wanted if name in extra]
        keywords = {"derivative": np.cos} if "derivative" in wanted else {}

        def invariant(out):
            first = out[0] if isinstance(out, tuple) else out
            return first, (abs(first) ** 2).sum(axis=-1)

        pair, rest = ((a, b), more[1:]) if "b" in wanted else (a, more)
        moved = (da, None) if "b" in wanted else da
        out, dout = pf.pushforward(f, pair, moved, *rest, **keywords)
        ahead, behind = (invariant(f(a + h * da, *more))[1] for h in (1e-6, -1e-6))
        slope = 2 * (invariant(out)[0].conj() * invariant(dout)[0]).real.sum(axis=-1)
        assert np.allclose(slope, (ahead - behind) / 2e-6, atol=1e-6), f.__name__


def sectors_in_nested_containers():
    Pair = namedtuple("Pair", "first second")
    blocks = {"odd": [np.diag([3.0, 1.0]), None], "even": Pair(np.diag([4.0]), (np.diag([2.0]),))}
    (_, s, _, info), back = pf.pullback(pf.svd_trunc_blocks, blocks, 2)
    assert s["odd"][0].tolist() == [3, 0] and info.rank["even"] == Pair(1, (0,))
    gradient = back((None, None, None, {"error": 5**0.5}))
    assert np.allclose(gradient["odd"][0], np.diag([0, 1])) and gradient["odd"][1] is None
    assert np.allclose(gradient["even"].second[0], 2)
    for arguments, cause in [
        ((blocks, 2, {"odd": 1}), "structure of blocks"),
        (({"odd": [np.ones(2)]}, 2), "blocks['odd'][0]"),
    ]:
        try:
            pf.svd_split_blocks(*arguments)
        except ValueError as error:
            assert cause in str(error), error
        else:
            raise AssertionError(cause)


def options_and_diagnostics():
    with pf.diagnostics() as found:
        pf.pullback(pf.svd_vals, np.eye(2))[1](np.arange(2.0))
        with pf.options(gauge_tol=0):
            pf.pullback(pf.svd_vals, np.eye(2))[1](np.arange(2.0))
    assert [(entry.kind, entry.filename) for entry in found] == [("cluster_values", __file__)]


def released_pickles():
    stored = pickle.loads((Path(__file__).parents[1] / "calls" / "released.pickle").read_bytes())
    assert stored["svd_split"].info.rank == 2


the_examples_in_the_docstrings()
the_derivatives()
sectors_in_nested_containers()
options_and_diagnostics()
released_pickles()
print("done")
