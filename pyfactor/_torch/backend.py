"""PyTorch tensors: what enters and leaves, full precision, and solves that autograd can follow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._backends.base import Array, Solver, T
from .._backends.device import CPU, Card, Device
from .._backends.eager import Constants, Override
from .._core.errors import NoKernelError
from .array import NUMPY_DTYPES, Wrapped, bare, wrapped
from .containers import flat, mapped, rebuilt
from .formula import Formula, Linear, Tensors, is_transformed, jvp, or_zeros, vjp
from .kernels import TorchKernels
from .namespace import Namespace


def _without_shortcuts(settings: Any) -> Override:
    """Products in float32 may otherwise be rounded to TF32 or bfloat16."""
    name = "fp32_precision"
    return Override(partial(getattr, settings, name), partial(setattr, settings, name), "ieee")


_FULL_PRECISION = {
    "cpu": _without_shortcuts(torch.backends.mkldnn.matmul),
    "cuda": _without_shortcuts(torch.backends.cuda.matmul),
}


def _detached(x: Any) -> Any:
    return Wrapped(x.tensor.detach()) if type(x) is Wrapped else x


@dataclass(frozen=True)
class TorchBackend(TorchKernels):
    place: torch.device
    depth: int = 0  # How many derivatives autograd is about to take of the formulas.
    constants: Constants = field(default_factory=Constants, compare=False)

    library = "PyTorch"
    differentiates = True

    @property
    def is_last_order(self) -> bool:
        return not self.depth

    @staticmethod
    def on(place: torch.device) -> "TorchBackend":
        if place.type not in _FULL_PRECISION:
            raise NoKernelError(
                f"PyTorch tensors must be on the CPU or on CUDA, and this one is on {place}; "
                "move it with a.cpu()"
            )
        device = CPU
        if place.type == "cuda":
            about = torch.cuda.get_device_properties(place)
            card = Card(about.name, f"{about.major}.{about.minor}")
            device = replace(Device.of("rocm" if torch.version.hip else "cuda", [card]), eager=True)
        return TorchBackend(device, Namespace(place), place)

    def adopted(self, name: str, x: T) -> T:
        def adopt(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and (leaf.layout != torch.strided or leaf.is_nested):
                raise TypeError(f"{name}: the tensor is sparse or nested; pass a dense one")
            if isinstance(leaf, Tensor) and leaf.dtype not in NUMPY_DTYPES:
                raise TypeError(
                    f"{name}: dtype {leaf.dtype} is not supported; convert the tensor with "
                    "a.float() or a.double()"
                )
            return wrapped(leaf)

        return mapped(adopt, x)

    def returned(self, x: T) -> T:
        return mapped(bare, x)

    @contextmanager
    def arithmetic(self, like: Array = None) -> Iterator[None]:
        # NumPy computes the `steering` numbers, on both sides of a mask.
        with np.errstate(all="ignore"), _FULL_PRECISION[self.place.type], ExitStack() as block:
            if torch.is_autocast_enabled(self.place.type):
                block.enter_context(torch.autocast(self.place.type, enabled=False))
            yield

    def fixed(self, make: Callable[..., Array], *args: Any) -> Array:
        def made() -> Array:
            # It outlives the mode and the transformation in which it was first wanted.
            with torch.inference_mode(False):
                x = self.xp.asarray(make(self.xp, *args))
            return Wrapped(torch.func.debug_unwrap(x.tensor))

        # Each stream has its own, since it does not wait for the work of the others.
        stream = torch.accelerator.current_stream(self.place) if self.device.accelerator else None
        return self.constants.get((make, args, stream), made)

    def each_vector(self, fn: Callable[[Array], Array], x: Array) -> Array:
        return super().each_vector(fn, x.tensor)

    def is_symbolic(self, x: Array) -> bool:
        x = bare(x)
        recorded = x.requires_grad and torch.is_grad_enabled()
        return recorded or is_transformed(x) or forward_ad.unpack_dual(x).tangent is not None

    def constant(self, x: T) -> T:
        return mapped(_detached, x)

    def steering(self, x: Array) -> Array:
        return np.array(x.tolist(), x.dtype).reshape(x.shape) if type(x) is Wrapped else x

    def on_device(self, route: Callable[..., T], *arrays: Array) -> T:
        tensors, given = flat(self.constant(arrays))

        def evaluate(_: int, tensors: Tensors) -> Tensors:
            results, structure = flat(route(self, *rebuilt(given, tensors)))
            return *results, structure

        if not any(map(is_transformed, tensors)):
            return route(self, *rebuilt(given, tensors))
        *results, structure = Formula(evaluate, self.arithmetic)(*tensors)
        return rebuilt(structure, results)

    def linear_solve(
        self, operator: Callable[[T], T], rhs: T, solve: Solver, adjoint_solve: Solver | None = None
    ) -> tuple[T, Any]:
        """The correction `solve(rhs − operator(x))` is zero, but its derivative is not.

        It is a step of Newton's method, with the operator frozen in `solve`. Each such step makes
        the solution exact to one more order in whatever the operator and `rhs` depend on.
        """
        if not self.depth:
            return solve(rhs)
        with torch.no_grad():
            solution, report = self.constant(solve(rhs))
        (xs, structure), bs = flat(solution), flat(rhs)[0]

        def on_tensors(solver: Solver, tensors: Tensors) -> Tensors:
            with self.arithmetic():  # Autograd may call this from a thread of its own.
                return flat(solver(rebuilt(structure, tensors))[0])[0]

        maps = partial(on_tensors, solve), partial(on_tensors, adjoint_solve or solve)
        for _ in range(self.depth):
            images = flat(operator(rebuilt(structure, xs)))[0]
            residuals = (b - image for b, image in zip(bs, images, strict=True))
            steps = Linear.apply(*maps, *(r - r.detach() for r in residuals))
            xs = [x + step for x, step in zip(xs, steps, strict=True)]
        return rebuilt(structure, xs), report

    def next_order(self, linear: Callable[..., T], like: T, zero: Array, *arrays: Any) -> T:
        if self.depth:
            return linear(zero, *self.constant(arrays))
        return mapped(self.xp.zeros_like, like)

    def jvp(self, fn: Callable[[T], Array], x: T, dx: T) -> Array:
        tensors, structure = flat(x)
        return Wrapped(*jvp(lambda xs: [fn(rebuilt(structure, xs)).tensor], tensors, flat(dx)[0]))

    def vjp(self, fn: Callable[[T], Array], x: T, cotangent: Array) -> T:
        (tensors, structure), bar = flat(x), [cotangent.tensor]
        everything = [True] * len(tensors)
        recording, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        # Inference mode records nothing, and its tensors have to be copied to leave it.
        with torch.inference_mode(False), torch.set_grad_enabled(recording):
            xs = [x.clone() for x in tensors] if inference else tensors
            bars = vjp(lambda xs: [fn(rebuilt(structure, xs)).tensor], xs, everything, bar)
        return rebuilt(structure, or_zeros(bars, tensors))
