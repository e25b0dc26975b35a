"""The scale that a matrix is divided by."""

import numpy as np
import pytest

from pyfactor._backends import backend_of
from pyfactor._rules.common.scaling import scale_of
from tests.support.places import host


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex64])
def test_the_scale_is_the_power_of_four_below_the_largest_entry(place, dtype):
    limits = np.finfo(dtype)
    sizes = [0, 0.2, 0.25, 1 - limits.eps, 1, 3.9, 4, 100, limits.tiny, limits.max, np.inf, np.nan]
    a = place(np.array([[[0, -size]] for size in sizes], dtype))
    backend = backend_of(a)
    with backend.arithmetic(a):
        scale, finite = host(backend.returned(scale_of(backend, backend.adopted("test", a))))
    extremes = [16 * limits.tiny, 2.0 ** (limits.maxexp - 6)]
    assert scale[:-2].tolist() == [1, 1 / 16, 0.25, 0.25, 1, 1, 4, 64, *extremes]
    assert scale.dtype == limits.dtype and finite.tolist() == [True] * 10 + [False] * 2
