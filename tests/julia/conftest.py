"""A test that needs Julia asks for one of these fixtures, which skip it or fail it without."""

import pytest

from tests.julia.support import julia_is_available, juliacall_is_available, require


@pytest.fixture
def julia(request):
    reason = "Julia is missing: put julia on the PATH, or name it in PYFACTOR_JULIA_EXE"
    require(request.config, julia_is_available(), reason)


@pytest.fixture
def juliacall(request, julia):
    reason = "juliacall is missing or has no Julia project: see Testing in docs/julia.md"
    require(request.config, juliacall_is_available(), reason)


@pytest.fixture(params=["worker", "juliacall"])
def transport(request, julia):
    if request.param == "juliacall":
        request.getfixturevalue("juliacall")
    return request.param
