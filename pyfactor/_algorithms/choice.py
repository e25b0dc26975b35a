"""What `alg="auto"` picks. docs/performance.md has the measurements behind each threshold."""

from typing import Any, NamedTuple

import numpy as np

from .._backends.base import BATCHED_JACOBI_SIZE
from .._backends.device import Device

_SMALLEST_CHOLESKY_QR = 32
# Up to so many entries, one Householder QR is over before Python has launched the Cholesky passes.
_LARGEST_EAGER_HOUSEHOLDER = 2**18
# A ground state takes some 200 products, and its derivative more.
_FEWEST_KRYLOV_PRODUCTS = 400


class Crossover(NamedTuple):
    """Where the partial solver starts to beat the full factorization."""

    smallest: int  # The size n = min(m, n) of the matrix.
    ratio: int  # The least n/block.
    full_cost: float  # Block products that cost as much as a full factorization, over n/block.
    narrowest: int = 0  # Below this width of the block, a product gets no faster.

    def pays(self, size: int, columns: int) -> bool:
        return size >= max(self.smallest, self.ratio * block_size(columns))

    def product_budget(self, size: int, columns: int) -> float:
        """The number of block products beyond which the full factorization is faster."""
        return self.full_cost * size / max(block_size(columns), self.narrowest)


# (accelerator, singular) -> real, complex. Complex numbers slow the products more than the rest.
_CROSSOVERS = {
    (False, True): (Crossover(128, 6, 6.0), Crossover(128, 8, 4.0)),
    (False, False): (Crossover(384, 8, 2.5), Crossover(384, 12, 1.7)),
    (True, True): (Crossover(512, 4, 10.0), Crossover(768, 4, 10.0)),
    (True, False): (Crossover(512, 4, 6.0), Crossover(768, 4, 6.0)),
}
# singular -> real, complex, on a GPU whose kernels are launched from Python. The solver then takes
# as long as its thousand launches, until the matrix is large. No threshold is below a compiled one.
_EAGER_CROSSOVERS = {
    True: (Crossover(1536, 4, 10.0, 128), Crossover(1280, 4, 10.0, 128)),
    False: (Crossover(2048, 4, 6.0, 128), Crossover(2048, 4, 6.0, 128)),
}


def _products_are_cheap(device: Device, dtype: np.dtype[Any]) -> bool:
    return device.accelerator and (device.fast_double or np.finfo(dtype).bits == 32)


def choose_qr(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    if device.eager and len(shape) == 2 and shape[0] * shape[1] <= _LARGEST_EAGER_HOUSEHOLDER:
        return "householder"
    large = min(shape[-2:]) >= _SMALLEST_CHOLESKY_QR
    return "cholesky" if large and _products_are_cheap(device, dtype) else "householder"


def choose_svd(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    if not device.accelerator:
        return "gesdd"
    if not device.svd_drivers:
        return "newton_schulz"
    if max(shape[-2:]) <= BATCHED_JACOBI_SIZE:
        return "gesvdj"
    return "newton_schulz" if _products_are_cheap(device, dtype) else "gesvd"


def block_size(columns: int) -> int:
    """How many vectors the partial solver carries in order to keep `columns`."""
    return columns + max(columns, 8)


def krylov_budget(device: Device, size: int, block: int) -> float:
    """The products of the Krylov solver that take as long as a full `eigh`, or 0 if too few."""
    budget = size / (8 if device.accelerator else 3) / (4 if device.eager else 1) / block**0.5
    return budget if budget >= _FEWEST_KRYLOV_PRODUCTS else 0


def crossover(device: Device, dtype: np.dtype[Any], singular: bool) -> Crossover:
    for_real, for_complex = (
        _EAGER_CROSSOVERS[singular] if device.eager else _CROSSOVERS[device.accelerator, singular]
    )
    return for_complex if dtype.kind == "c" else for_real
