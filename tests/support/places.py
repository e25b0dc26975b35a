"""Where a test's arrays can live."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np


@cache
def has_gpu():
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def has_cupy():
    return importlib.util.find_spec("cupy") is not None


def has_torch():
    return importlib.util.find_spec("torch") is not None


class Place(NamedTuple):
    name: str
    gpu: bool
    put: Callable

    @property
    def torch(self):
        return self.name.startswith("torch")

    def __call__(self, x):
        """A NumPy array, moved here."""
        return self.put(np.asarray(x))


def _fetched(x):
    if hasattr(x, "requires_grad"):
        return x.numpy(force=True)
    return x.get() if hasattr(x, "get") else np.asarray(x)


def host(tree):
    """Every array of a result, as NumPy's."""
    return jax.tree.map(_fetched, tree)


def _tensor(device, x):
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)  # The other cores run other tests.
    return torch.from_numpy(np.array(x)).to(device)


NUMPY = Place("numpy", False, np.array)
JAX_CPU = Place("jax-cpu", False, lambda x: jax.device_put(x, jax.devices("cpu")[0]))
JAX_GPU = Place("jax-gpu", True, lambda x: jax.device_put(x, jax.devices("cuda")[0]))
CUPY = Place("cupy", True, lambda x: importlib.import_module("cupy").array(x))
TORCH_CPU = Place("torch-cpu", False, partial(_tensor, "cpu"))
TORCH_GPU = Place("torch-gpu", True, partial(_tensor, "cuda"))

JAX_PLACES = (JAX_CPU, JAX_GPU)
TORCH_PLACES = (TORCH_CPU, TORCH_GPU)
UNTRACED_PLACES = (NUMPY, CUPY, *TORCH_PLACES)
ALL_PLACES = (*UNTRACED_PLACES, *JAX_PLACES)
