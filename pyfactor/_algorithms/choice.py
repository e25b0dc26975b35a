"""What `alg="auto"` picks. docs/performance.md has the measurements behind each threshold."""

from typing import Any

import numpy as np

from .._backends.base import BATCHED_JACOBI_SIZE, Device

_SMALLEST_CHOLESKY_QR = 32

# (on a GPU, singular) -> the smallest matrix, and its smallest ratio to the block of vectors.
_PARTIAL_FROM = {
    (False, True): (128, 6),
    (False, False): (384, 8),
    (True, True): (768, 4),
    (True, False): (1024, 4),
}
# (on a GPU, singular) -> block products that cost as much as a full factorization, over n/block.
_FULL_COST = {(False, True): 6.0, (False, False): 2.5, (True, True): 10.0, (True, False): 6.0}


def _products_are_cheap(device: Device, dtype: np.dtype[Any]) -> bool:
    return device.gpu and (device.fast_double or np.finfo(dtype).bits == 32)


def choose_qr(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    large = min(shape[-2:]) >= _SMALLEST_CHOLESKY_QR
    return "cholesky" if large and _products_are_cheap(device, dtype) else "householder"


def choose_svd(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    if not device.gpu:
        return "gesdd"
    if max(shape[-2:]) <= BATCHED_JACOBI_SIZE:
        return "gesvdj"
    return "newton_schulz" if _products_are_cheap(device, dtype) else "gesvd"


def block_size(columns: int) -> int:
    """How many vectors the partial solver carries in order to keep `columns`."""
    return columns + max(columns, 8)


def partial_pays(device: Device, size: int, columns: int, singular: bool) -> bool:
    smallest, ratio = _PARTIAL_FROM[device.gpu, singular]
    return size >= max(smallest, ratio * block_size(columns))


def product_budget(device: Device, size: int, columns: int, singular: bool) -> float:
    """The number of block products beyond which the full factorization is faster."""
    return _FULL_COST[device.gpu, singular] * size / block_size(columns)
