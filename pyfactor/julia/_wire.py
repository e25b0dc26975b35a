"""One call to Julia, written into an arena. julia/src/bridge/wire.jl reads it.

An arena holds room for the reply, then the request, then the arrays. All of it is data.
"""

import io
import math
import numbers
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._backends import Array
from .._core.warnings import Problem, emit, site_at
from ._transport import JuliaError, JuliaWarning, Transport

DTYPES = ("float32", "float64", "complex64", "complex128", "int32", "int64", "bool")
_REPLY_BYTES = 32768
_ALIGNMENT = 64


class Spec(NamedTuple):
    """An array as Julia sees it: without the batch axes, which Julia loops over."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Request:
    """An encoded operation and its arrays. `None` is one that Julia sees as `nothing`."""

    name: str
    operation: bytes
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec | None, ...]

    def __repr__(self) -> str:
        return self.name

    def batch(self, inputs: Sequence[Array]) -> tuple[int, ...]:
        return inputs[0].shape[: inputs[0].ndim - len(present(self.inputs)[0].shape)]


def present(items: Sequence[Any]) -> list[Any]:
    return [item for item in items if item is not None]


def encode(value: Any) -> bytes:
    """A `None`, boolean, number, string, or a nested sequence of those."""
    if value is None:
        return b"n"
    if isinstance(value, bool | np.bool_):
        return struct.pack("=c?", b"b", value)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"an integer must fit in 64 bits, got {value}")
        return struct.pack("=cq", b"i", value)
    if isinstance(value, numbers.Real):
        return struct.pack("=cd", b"f", value)
    if isinstance(value, numbers.Complex):
        return struct.pack("=cdd", b"c", value.real, value.imag)
    if isinstance(value, str):
        text = value.encode(errors="surrogateescape")
        return struct.pack("=cq", b"s", len(text)) + text
    if isinstance(value, tuple | list):
        return struct.pack("=cq", b"l", len(value)) + b"".join(map(encode, value))
    raise TypeError(f"expected None, a boolean, a number, a string or a tuple, got {value!r}")


def flipped(x: Array, spec: Spec) -> Array:
    """`x` with the axes after its batch reversed. Row-major, that is Julia's memory order."""
    batch = x.ndim - len(spec.shape)
    return x.transpose((*range(batch), *reversed(range(batch, x.ndim))))


def all_flipped(arrays: Sequence[Array], specs: Sequence[Spec | None]) -> list[Array]:
    return [flipped(x, spec) for x, spec in zip(arrays, present(specs), strict=True)]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@lru_cache(maxsize=256)
def _layout(request: Request, count: int) -> tuple[bytes, list[int], int]:
    """What comes before the arrays, the offset of each array, and the size of the arena."""
    entries: list[Any] = []
    size = 0
    for spec in request.inputs + request.outputs:
        entries.append(spec and (size, spec.dtype.name, spec.shape))
        size += _aligned(count * math.prod(spec.shape) * spec.dtype.itemsize) if spec else 0
    split = len(request.inputs)
    text = request.operation + encode((count, entries[:split], entries[split:]))
    start = _aligned(_REPLY_BYTES + len(text))
    head = struct.pack("=qq", len(text), start).ljust(_REPLY_BYTES, b"\0") + text
    return head, [start + entry[0] for entry in present(entries)], start + size


def _reply(arena: Array) -> tuple[str, dict[tuple[str, int], list[str]]]:
    """The text of Julia's error, or none, and those of its warnings by their file and line."""
    reply = io.BytesIO(arena[:_REPLY_BYTES])

    def number() -> int:
        return int(struct.unpack("=q", reply.read(8))[0])

    def text() -> str:
        return reply.read(number()).decode(errors="replace")

    error = text()
    logged: dict[tuple[str, int], list[str]] = {}
    for _ in range(number()):
        line, file = number(), text()
        logged.setdefault((file, line), []).append(text())
    return error, logged


def exchange(
    transport: Transport, request: Request, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    """Fill `outputs` from `inputs`: the NumPy arrays that are present, each `flipped`.

    Julia touches only the arena, so a caller that is interrupted may free its arrays at once.
    """
    head, offsets, size = _layout(request, math.prod(request.batch(inputs)))
    with transport.arena(size) as arena:
        arena[: len(head)] = np.frombuffer(head, np.uint8)
        for x, offset in zip(inputs, offsets, strict=False):
            np.ndarray(x.shape, x.dtype, arena, offset)[...] = x
        transport.handle(arena)
        error, logged = _reply(arena)
        if not error:
            for x, offset in zip(outputs, offsets[len(inputs) :], strict=True):
                x[...] = np.ndarray(x.shape, x.dtype, arena, offset)
    try:
        for (file, line), texts in logged.items():
            # A compiled program has no Python stack, so the warning points into the Julia source.
            problem = Problem("julia", JuliaWarning, "\n".join(texts))
            emit(site_at(file, line, "pyfactor.julia"), request.name, problem, math.nan)
    finally:  # A filter may turn a warning into an exception, which must not hide the error.
        if error:
            raise JuliaError(f"{request.name}: Julia threw {error}")
