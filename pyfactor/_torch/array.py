"""A tensor with the methods of a NumPy array, which is what the formulas are written for.

The two differ in many small ways: `size` is a method of a tensor, a sum over no axes sums them all,
and a real matrix does not multiply a complex one. Each difference is settled here, once. Users
never see this class: their tensors are wrapped on the way in, and unwrapped on the way out.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Axis: TypeAlias = int | tuple[int, ...] | None

NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in map(np.dtype, "?bhiqBHIQefdFD")}
_TORCH_DTYPES = {ours: theirs for theirs, ours in NUMPY_DTYPES.items()}


def torch_dtype(dtype: Any) -> torch.dtype:
    return _TORCH_DTYPES[np.dtype(dtype)]


def bare(x: Any) -> Any:
    """The tensor inside `x`, or whatever else it is."""
    return x.tensor if type(x) is Wrapped else x


def wrapped(x: Any) -> Any:
    return Wrapped(x) if isinstance(x, Tensor) else x


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def operands(x: Tensor, y: Any) -> tuple[Tensor, Any]:
    """`x` and a tensor or a Python number, which PyTorch combines as NumPy would `x` and `y`."""
    if type(y) is Wrapped:
        return x, y.tensor
    if type(y) is np.ndarray and y.ndim:
        return x, torch.from_numpy(y).to(x.device)
    if not is_inexact(x):
        # PyTorch would make an integer times a float single precision.
        x = x.to(_TORCH_DTYPES[np.result_type(NUMPY_DTYPES[x.dtype], y)])
    return x, y.item() if isinstance(y, np.generic | np.ndarray) else y


def _binary(function: Callable[[Any, Any], Tensor]) -> Any:
    def method(self: "Wrapped", other: Any) -> "Wrapped":
        if type(other) is Wrapped:
            return Wrapped(function(self.tensor, other.tensor))
        return Wrapped(function(*operands(self.tensor, other)))

    return method


def _unary(function: Callable[[Tensor], Tensor]) -> Any:
    return lambda self: Wrapped(function(self.tensor))


def reduced(function: Callable[..., Tensor], x: Tensor, axis: Axis, **keywords: Any) -> "Wrapped":
    if axis == ():
        return Wrapped(function(x[..., None], dim=-1, **keywords | {"keepdim": False}))
    return Wrapped(function(x, **keywords) if axis is None else function(x, dim=axis, **keywords))


def _reduction(function: Callable[..., Tensor]) -> Any:
    def method(self: "Wrapped", axis: Axis = None, keepdims: bool = False) -> "Wrapped":
        return reduced(function, self.tensor, axis, **({"keepdim": True} if keepdims else {}))

    return method


def ordered(x: Tensor) -> Tensor:
    """`x` in a dtype that can be sorted."""
    return x.to(torch.uint8) if x.dtype == torch.bool else x


def _matmul(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == y.dtype:
        return torch.matmul(x, y)
    dtype = torch.promote_types(x.dtype, y.dtype)
    return torch.matmul(x.to(dtype), y.to(dtype))


class Wrapped:
    __slots__ = ("tensor",)
    __array_ufunc__ = None  # So that a NumPy number on the left leaves the operation to us.

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    shape = property(lambda self: tuple(self.tensor.shape))
    dtype = property(lambda self: NUMPY_DTYPES[self.tensor.dtype])
    size = property(lambda self: self.tensor.numel())
    ndim, nbytes, device = (
        property(operator.attrgetter(f"tensor.{name}")) for name in ("ndim", "nbytes", "device")
    )
    real, imag = property(_unary(torch.real)), property(_unary(torch.imag))

    __add__ = __radd__ = _binary(torch.add)
    __mul__ = __rmul__ = _binary(torch.mul)
    __and__ = __rand__ = _binary(torch.bitwise_and)
    __or__ = __ror__ = _binary(torch.bitwise_or)
    __sub__, __rsub__ = _binary(torch.sub), _binary(torch.rsub)
    __truediv__, __rtruediv__ = _binary(torch.div), _binary(lambda x, y: torch.div(y, x))
    __pow__, __rpow__ = _binary(torch.pow), _binary(lambda x, y: torch.pow(y, x))
    __floordiv__, __mod__ = _binary(torch.floor_divide), _binary(torch.remainder)
    __xor__, __matmul__ = _binary(torch.bitwise_xor), _binary(_matmul)
    __lshift__, __rshift__ = _binary(operator.lshift), _binary(operator.rshift)
    __eq__, __ne__ = _binary(torch.eq), _binary(torch.ne)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (torch.lt, torch.le, torch.gt, torch.ge))
    __neg__, __abs__, __invert__ = map(_unary, (torch.neg, torch.abs, torch.bitwise_not))
    conj, copy, ravel = map(_unary, (torch.conj, torch.clone, torch.ravel))
    max, min, any, all = map(_reduction, (torch.amax, torch.amin, torch.any, torch.all))
    _sum = _reduction(torch.sum)

    def sum(self, axis: Axis = None, keepdims: bool = False, dtype: Any = None) -> "Wrapped":
        result = self._sum(axis, keepdims)
        return result if dtype is None else result.astype(dtype)

    def argmax(self, axis: int) -> "Wrapped":
        return Wrapped(ordered(self.tensor).argmax(axis))

    def astype(self, dtype: Any, copy: bool = False) -> "Wrapped":
        return Wrapped(self.tensor.to(torch_dtype(dtype), copy=copy))

    def view(self, dtype: Any) -> "Wrapped":
        return Wrapped(self.tensor.resolve_neg().view(torch_dtype(dtype)))

    def reshape(self, *shape: Any) -> "Wrapped":
        return Wrapped(self.tensor.reshape(*shape or [()]))

    def swapaxes(self, first: int, second: int) -> "Wrapped":
        return Wrapped(self.tensor.transpose(first, second))

    def diagonal(self, offset: int, first: int, second: int) -> "Wrapped":
        return Wrapped(self.tensor.diagonal(offset, first, second))

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def __getitem__(self, index: Any) -> "Wrapped":
        index = tuple(map(bare, index)) if type(index) is tuple else bare(index)
        return Wrapped(self.tensor[index])

    def __setitem__(self, index: Any, value: "Wrapped") -> None:
        self.tensor[index] = value.tensor

    def __iter__(self) -> Iterator["Wrapped"]:
        return map(Wrapped, self.tensor)

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        try:
            return int(self.tensor)
        except RuntimeError as error:
            if "vmap" not in str(error):
                raise
            raise TypeError("under vmap, a number has no single value") from error
