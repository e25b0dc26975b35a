"""One backend for each array library, and the choice among them."""

import numpy as np

from .base import CPU, GPU, Array, Backend, Device, Finding
from .jax import JAX
from .numpy import NUMPY

__all__ = ["CPU", "GPU", "JAX", "NUMPY", "Array", "Backend", "Device", "Finding", "backend_of"]


def backend_of(x: Array) -> Backend:
    return NUMPY if isinstance(x, np.ndarray | np.generic) else JAX
