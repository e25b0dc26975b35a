"""Matrices of unequal shapes as a few stacks, each padded with zeros to one shape.

A stack is `[..., matrices, rows, columns]`, and each matrix sits in the top left corner.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from .._backends import Array, Backend, Device, backend_of

Shape: TypeAlias = tuple[int, ...]
Members: TypeAlias = tuple[int, ...]

# One more stack costs compile time, kernel launches and Python. It must save this many entries, on
# the CPU and on an accelerator, and this share of those that there are.
_ENTRIES_WORTH_A_STACK = {False: 2**15, True: 2**21}
_SHARE_WORTH_A_STACK = 1 / 3
# Up to this size cuSOLVER solves a whole batch of eigenproblems in about the time of one.
_BATCHED_EIGH_SIZE = 128
# A permutation is a constant of the program, with one number for each entry.
_LARGEST_SHUFFLED = 128**2


def envelope(shapes: Sequence[Shape]) -> Shape:
    """The smallest shape that holds each of them."""
    return tuple(map(max, zip(*shapes, strict=True)))


def _running_entries(shapes: Sequence[Shape]) -> list[int]:
    """The entries of a stack of the first shape, of the first two, and so on."""
    envelopes = accumulate(shapes, lambda *pair: envelope(pair))
    return [count * math.prod(shape) for count, shape in enumerate(envelopes, 1)]


def _divided(members: list[int], shapes: Sequence[Shape], least: float) -> list[list[int]]:
    """Cut a stack in two, by rows or by columns, for as long as that saves enough padding."""
    cuts = []
    for axis in (0, 1):
        ordered = sorted(members, key=lambda i: shapes[i][axis])
        heads, tails = (_running_entries([shapes[i] for i in x]) for x in (ordered, ordered[::-1]))
        cuts += [(heads[n - 1] + tails[-n - 1], n, ordered) for n in range(1, len(members))]
    whole = heads[-1]
    entries, n, ordered = min(cuts, key=lambda cut: cut[0], default=(whole, 0, members))
    if whole - entries <= max(least, _SHARE_WORTH_A_STACK * whole):
        return [members]
    return _divided(ordered[:n], shapes, least) + _divided(ordered[n:], shapes, least)


@lru_cache(maxsize=256)
def choose_stacks(
    device: Device, shapes: tuple[Shape, ...], kinds: tuple[Hashable, ...], copies: int = 1
) -> tuple[Members, ...]:
    """Which matrices share a stack. Those of different `kinds` never do.

    `copies` is the size of their batch. Within a stack, equal shapes are neighbours.
    """
    alike: dict[Hashable, list[int]] = {}
    for i, (shape, kind) in enumerate(zip(shapes, kinds, strict=True)):
        is_batched = device.accelerator and min(shape) <= _BATCHED_EIGH_SIZE
        alike.setdefault((kind, is_batched), []).append(i)
    least = _ENTRIES_WORTH_A_STACK[device.accelerator] / max(copies, 1)
    stacks = [own for members in alike.values() for own in _divided(members, shapes, least)]
    return tuple(tuple(sorted(own, key=lambda i: (shapes[i], i))) for own in stacks)


def joined(backend: Backend, arrays: Sequence[Array], batch_rank: int) -> Array:
    """The arrays side by side, flat behind their batch axes."""
    flat = [x.reshape(*x.shape[:batch_rank], math.prod(x.shape[batch_rank:])) for x in arrays]
    return backend.xp.concatenate(flat, axis=-1)


def _corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def fitted(x: Array, shape: Shape) -> Array:
    """`x`, with its last axes cut, or padded with zeros, to `shape`."""
    batch, own = x.shape[: x.ndim - len(shape)], x.shape[x.ndim - len(shape) :]
    common = tuple(map(min, own, shape))
    x = x if common == own else x[(..., *_corner(common))]
    if common == shape:
        return x
    widths = [(0, 0)] * len(batch) + [(0, n - m) for m, n in zip(common, shape, strict=True)]
    return backend_of(x).xp.pad(x, widths)


@lru_cache(maxsize=32)
def _shuffle(_: Any, shapes: tuple[Shape, ...], shape: Shape, inverse: bool) -> Array:
    """The places in a flat stack of the items' own entries, in order, and then of the padding."""
    padding = np.ones((len(shapes), *shape), dtype=bool)
    for i, own in enumerate(shapes):
        padding[(slice(i, i + 1), *_corner(own))] = False
    places = np.argsort(padding.ravel(), kind="stable")
    return (np.argsort(places) if inverse else places).astype("int32")


def _is_shuffled(x: Array, shapes: tuple[Shape, ...], shape: Shape) -> bool:
    """Whether to pad all items by one permutation. A compiler makes a kernel of each `pad`."""
    is_small = 0 < math.prod(shape) <= _LARGEST_SHUFFLED
    return is_small and len(set(shapes)) > 2 and backend_of(x).differentiates


def concatenated(stacks: Sequence[Array], shape: Shape) -> Array:
    """Several stacks as one, whose items have that `shape`. None of theirs is larger."""
    first, axis = stacks[0], stacks[0].ndim - len(shape) - 1
    backend, batch = backend_of(first), first.shape[:axis]
    shapes = tuple(x.shape[axis + 1 :] for x in stacks for _ in range(x.shape[axis]))
    xp, whole = backend.xp, (*batch, len(shapes), *shape)
    if not backend.differentiates:
        # Writing in place takes one kernel for each part, and `pad` would take several.
        result, stop = xp.zeros(whole, first.dtype), 0
        for x in stacks:
            start, stop = stop, stop + x.shape[axis]
            result[(..., slice(start, stop), *_corner(x.shape[axis + 1 :]))] = x
        return result
    if not _is_shuffled(first, shapes, shape):
        return xp.concatenate([fitted(x, shape) for x in stacks], axis=axis)
    places = backend.fixed(_shuffle, shapes, shape, True)
    flat = fitted(joined(backend, stacks, axis), places.shape)
    return flat[..., places].reshape(whole)


def _apart(x: Array) -> Array:
    """An item outside its stack, or its derivative, which must not stay a view of the stack.

    XLA would hand cuBLAS a pointer into the stack. cuBLAS fails unless that is aligned.
    """
    return backend_of(x).barrier(x)


def stacked(arrays: Sequence[Array], shape: Shape) -> Array:
    """One stack, whose items have that `shape`."""
    axis = arrays[0].ndim - len(shape)
    arrays = [_apart(x) if shape else x for x in arrays]
    return concatenated([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in arrays], shape)


def unstacked(stack: Array, shapes: Sequence[Shape]) -> list[Array]:
    """The inverse of `stacked`."""
    backend, shapes, axis = backend_of(stack), tuple(shapes), stack.ndim - len(shapes[0]) - 1
    batch, shape = stack.shape[:axis], stack.shape[axis + 1 :]
    if not backend.differentiates:
        return [stack[(*_corner(batch), i, *_corner(own))] for i, own in enumerate(shapes)]
    if backend.can_raise and stack.ndim == 1:
        return [*stack]  # Numbers have no padding.
    # If each item were cut from the whole stack, its cotangent would have the size of the stack.
    if _is_shuffled(stack, shapes, shape):
        *stops, size = accumulate(map(math.prod, shapes))
        places = backend.fixed(_shuffle, shapes, shape, False)[:size]
        flat = joined(backend, [stack], axis)[..., places]
        parts = backend.xp.split(flat, stops, axis=-1)
    else:
        parts = map(fitted, backend.xp.split(stack, len(shapes), axis=axis), shapes)
    items = [x.reshape((*batch, *own)) for x, own in zip(parts, shapes, strict=True)]
    return [_apart(x) if shape else x for x in items]
