"""Imports point one way, only one folder knows JAX, and the rest works without it."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "pyfactor"
# Each may import those before it.
LAYERS = [
    *("_core", "_backends", "_algorithms", "_rules", "julia", "_calls", "_api", "_jax", "_torch"),
    *("quimb", "_pickles", "__init__", "_check", "__main__"),
]
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports(module):
    package = ".".join(("pyfactor", *module.parts[:-1]))
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_a_module_imports_only_the_layers_below_it(module):
    layer = module.parts[0].removesuffix(".py")
    for name in imports(module):
        library, used = [*name.split("."), ""][:2]
        assert not name.startswith("jax._src")
        assert library != "jax" or layer == "_jax", name
        assert library != "torch" or layer == "_torch", name
        assert library != "cupy" or module == Path("_backends/cupy.py"), name
        if library == "pyfactor":
            assert LAYERS.index(used if used in LAYERS else "__init__") <= LAYERS.index(layer), name


def test_no_cycle_runs_through_the_families_of_rules():
    uses = {}
    for module in (m for m in MODULES if m.parts[0] == "_rules" and len(m.parts) == 3):
        others = {n.split(".")[2] for n in imports(module) if n.startswith("pyfactor._rules.")}
        uses.setdefault(module.parts[1], set()).update(others - {module.parts[1]})
    assert next(TopologicalSorter(uses).static_order()) == "common"


def run(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=PACKAGE.parent, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_importing_the_package_starts_nothing_optional():
    optional = {"cupy", "juliacall", "quimb", "torch"}
    script = f"import sys, pyfactor; print(*{optional} & set(sys.modules))"
    assert run("-c", script) == ""


def test_everything_works_on_numpy_arrays_without_jax():
    assert run("-m", "tests.project.without_jax") == "done"


@pytest.mark.parametrize("order", ["jax, pyfactor", "pyfactor, jax"])
def test_jax_knows_our_results_in_either_order_of_imports(order):
    script = f"import {order}; print(jax.jit(lambda d: d)(pyfactor.Diagonal([2.0])).values[0])"
    assert run("-c", script) == "2.0"
