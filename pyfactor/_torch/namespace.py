"""The part of NumPy's namespace that the formulas use, for the tensors on one device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .array import Wrapped, bare, operands, ordered, torch_dtype

# These take and return the same arguments in both libraries.
_ALIKE = (
    *("abs", "argmin", "argwhere", "ceil", "clip", "cumsum", "exp", "floor", "full_like", "hypot"),
    *("isfinite", "isinf", "isnan", "log", "log2", "moveaxis", "nan_to_num", "sqrt", "tril"),
    *("triu", "zeros_like"),
)


def _alike(function: Callable[..., Tensor]) -> Callable[..., Wrapped]:
    return lambda *args, **keywords: Wrapped(function(*map(bare, args), **keywords))


def _extreme(of_tensors: Callable[..., Tensor], with_number: Callable[..., Tensor]) -> Any:
    def extreme(x: Any, y: Any) -> Wrapped:
        x, y = operands(x.tensor, y) if type(x) is Wrapped else operands(y.tensor, x)
        return Wrapped(of_tensors(x, y) if isinstance(y, Tensor) else with_number(x, y))

    return staticmethod(extreme)


class Namespace:
    inf = np.inf
    broadcast_shapes, result_type = map(staticmethod, (np.broadcast_shapes, np.result_type))
    maximum = _extreme(torch.maximum, torch.clamp_min)
    minimum = _extreme(torch.minimum, torch.clamp_max)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers: dict[tuple[int, torch.dtype], Tensor] = {}
        vars(self).update({name: _alike(getattr(torch, name)) for name in _ALIKE})

    def asarray(self, x: Any, dtype: Any = None) -> Wrapped:
        if isinstance(x, list | tuple) and x:
            return self.stack([self.asarray(item, dtype) for item in x])
        if not isinstance(x, Wrapped | Tensor):
            x = torch.from_numpy(np.array(x, dtype, order="C")).to(self._device)
        x = Wrapped(bare(x))
        return x if dtype is None else x.astype(dtype)

    def full(self, shape: Sequence[int], value: Any, dtype: Any) -> Wrapped:
        return Wrapped(torch.full(shape, value, dtype=torch_dtype(dtype), device=self._device))

    def zeros(self, shape: Sequence[int], dtype: Any) -> Wrapped:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Sequence[int], dtype: Any) -> Wrapped:
        return self.full(shape, 1, dtype)

    def ones_like(self, x: Wrapped, dtype: Any = None) -> Wrapped:
        return self.ones(x.shape, dtype or x.dtype)

    def arange(self, *limits: int, dtype: Any = "int64") -> Wrapped:
        return Wrapped(torch.arange(*limits, dtype=torch_dtype(dtype), device=self._device))

    def eye(self, *sizes: int, dtype: Any) -> Wrapped:
        return Wrapped(torch.eye(*sizes, dtype=torch_dtype(dtype), device=self._device))

    def _number(self, value: Any, like: Tensor) -> Any:
        """PyTorch launches a kernel to make a number a tensor, so the two commonest are kept."""
        if type(value) is not int or value not in (0, 1):
            return value
        if (value, like.dtype) not in self._numbers:
            # The copy from the host is over when it returns, so every stream may use the result.
            with torch.inference_mode(False):
                number = torch.tensor(value, dtype=like.dtype, device=self._device)
            self._numbers[value, like.dtype] = torch.func.debug_unwrap(number)
        return self._numbers[value, like.dtype]

    def where(self, mask: Any, x: Any, y: Any) -> Wrapped:
        if type(x) is Wrapped:
            x, y = operands(x.tensor, y)
            y = self._number(y, x)
        elif type(y) is Wrapped:
            y, x = operands(y.tensor, x)
            x = self._number(x, y)
        mask = mask if type(mask) is Wrapped else self.asarray(mask)
        return Wrapped(torch.where(mask.tensor, x, y))

    def fmax(self, x: Wrapped, y: float) -> Wrapped:
        return Wrapped(torch.fmax(x.tensor, x.tensor.new_full((), y)))

    def frexp(self, x: Wrapped) -> tuple[Wrapped, ...]:
        return tuple(map(Wrapped, torch.frexp(x.tensor)))

    def ldexp(self, x: Wrapped, exponent: Wrapped) -> Wrapped:
        # PyTorch's own may compute the power in single precision.
        return Wrapped(x.tensor * torch.exp2(exponent.tensor.to(x.tensor.dtype)))

    def broadcast_to(self, x: Wrapped, shape: Sequence[int]) -> Wrapped:
        try:
            return x if x.shape == shape else Wrapped(x.tensor.expand(shape))
        except RuntimeError as error:
            raise ValueError(str(error)) from None

    def expand_dims(self, x: Wrapped, axes: Sequence[int]) -> Wrapped:
        return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)

    def concatenate(self, arrays: Sequence[Wrapped], axis: int) -> Wrapped:
        return Wrapped(torch.cat([x.tensor for x in arrays], axis))

    def stack(self, arrays: Sequence[Wrapped], axis: int = 0) -> Wrapped:
        return Wrapped(torch.stack([x.tensor for x in arrays], axis))

    def split(self, x: Wrapped, cuts: int | Sequence[int], axis: int) -> list[Wrapped]:
        # The gradient of `tensor_split` would be one whole array for each part.
        n = x.shape[axis]
        sizes = [n // cuts] * cuts if isinstance(cuts, int) else np.diff([0, *cuts, n]).tolist()
        return [*map(Wrapped, x.tensor.split(sizes, axis))]

    def pad(self, x: Wrapped, widths: Sequence[tuple[int, int]]) -> Wrapped:
        last_first = [width for pair in reversed(widths) for width in pair]
        return Wrapped(torch.constant_pad_nd(x.tensor, last_first))

    def repeat(self, x: Wrapped, count: int) -> Wrapped:
        return Wrapped(x.tensor.repeat_interleave(count))

    def flip(self, x: Wrapped, axis: int) -> Wrapped:
        return Wrapped(x.tensor.flip(axis))

    def take_along_axis(self, x: Wrapped, index: Wrapped, axis: int) -> Wrapped:
        return Wrapped(torch.take_along_dim(x.tensor, index.tensor.long(), axis))

    def argmax(self, x: Wrapped, axis: int) -> Wrapped:
        return x.argmax(axis)

    def sort(self, x: Wrapped, axis: int) -> Wrapped:
        return Wrapped(x.tensor.sort(axis).values)

    def argsort(self, x: Wrapped, axis: int, stable: bool = True) -> Wrapped:
        return Wrapped(ordered(x.tensor).argsort(dim=axis, stable=stable))

    def lexsort(self, keys: Wrapped) -> Wrapped:
        order = self.arange(keys.shape[-1])
        for key in keys:
            order = order[self.argsort(key[order], -1)]
        return order
