"""What the formulas need from an array library, and the two that run eagerly: NumPy and CuPy."""

import sys
from collections.abc import Callable
from functools import cache
from typing import cast

import numpy as np

from .._core.libraries import PLUG_INS, Array, PlugIn, library_of
from . import openblas  # noqa: F401 (before anything else loads SciPy)
from .base import Backend, complex_dtype
from .device import CPU, GPU, Device
from .numpy import NUMPY

__all__ = [
    "CPU",
    "GPU",
    "NUMPY",
    "Array",
    "Backend",
    "Device",
    "backend_of",
    "complex_dtype",
]

backend_of = cast(Callable[[Array], Backend], library_of)


class _Numpy(PlugIn):
    def owns(self, x: object) -> bool:
        return isinstance(x, np.ndarray | np.generic)

    def library(self, x: Array) -> Backend:
        return NUMPY


@cache
def _cupy_backend(device: int) -> Backend:
    from .cupy import backend_on

    return backend_on(device)


class _Cupy(PlugIn):
    def owns(self, x: object) -> bool:
        # Without importing CuPy: whoever has such an array has done that.
        return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def library(self, x: Array) -> Backend:
        return _cupy_backend(x.device.id)


PLUG_INS.extend([_Numpy(), _Cupy()])
