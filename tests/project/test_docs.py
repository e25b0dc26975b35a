"""The examples in docstrings, and the code in the README and the manual."""

import doctest
import importlib.util
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.julia.support import julia_is_available
from tests.support.places import has_cupy, has_gpu, has_torch

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: (\w+) -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
AVAILABLE = {
    "": lambda: True,
    "gpu": has_gpu,
    "cupy": lambda: has_gpu() and has_cupy(),
    "torch": has_torch,
    "julia": julia_is_available,
}


@pytest.mark.parametrize("name", [name for name in pf.__all__ if callable(getattr(pf, name))])
@pytest.mark.slow
def test_the_docstring(name):
    subject = getattr(pf, name)
    names = {"pf": pf, "np": np, "jax": jax, "jnp": jnp}
    test = doctest.DocTestParser().get_doctest(subject.__doc__, names, name, None, 0)
    assert test.examples or isinstance(subject, type)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.gpu] * gpu)
        for page in PAGES
        for gpu in {False, bool(re.search("needs: (gpu|cupy)", page.read_text()))}
        if BLOCK.search(page.read_text())
    ],
)
@pytest.mark.slow
def test_the_code_of_a_page_runs(page):
    if page.stem == "quimb" and not importlib.util.find_spec("quimb"):
        pytest.skip("quimb is not installed")
    names = {"__name__": "__main__"}
    for need, code in BLOCK.findall(page.read_text()):
        if AVAILABLE[need]():
            with jax.numpy_rank_promotion("allow"):
                exec(compile(code, page.name, "exec"), names)


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_menu_of_the_site_lists_every_page():
    listed = re.findall(r" ([\w-]+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert set(listed) == {"index.md", *(page.name for page in PAGES[1:])}


def test_the_tutorial_quotes_the_warning_as_it_is_given():
    (quoted,) = re.findall(r"```text\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    (u, s, vh, _), back = pf.pullback(pf.svd_trunc, np.diag([2.0, 2.0, 1.0]), 2)
    ones = np.ones((3, 3))
    with pf.diagnostics() as found:
        back((ones @ vh.T * s, np.diag(u.T @ ones @ vh.T), (u * s).T @ ones, None))
    assert quoted.split() == f"{found[0].category.__name__}: {found[0].message}".split()
