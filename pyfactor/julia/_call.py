"""A request to Julia as an operation on arrays, of NumPy or of a library that stages it."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from .._backends import Array, backend_of
from .._rules.common.base import Arrays
from .._rules.common.running import runner_of
from ._session import transport
from ._wire import Request, Spec, all_flipped, exchange, present


def specs_of(arrays: Arrays, batch_rank: int = 0) -> tuple[Spec | None, ...]:
    return tuple(None if x is None else Spec(x.shape[batch_rank:], x.dtype) for x in arrays)


def refuse_device(name: str, where: str) -> NoReturn:
    raise ValueError(
        f"{name}: Julia runs on the CPU, and this is on {where}. Move the arrays to the host, with "
        "jax.device_put(a, jax.devices('cpu')[0]), a.cpu() or a.get(), or use the native backend"
    )


def require_host(name: str, x: Array) -> None:
    """A traced array does not show where it will run, so the lowering checks again."""
    if where := backend_of(x).away_from_host(x):
        refuse_device(name, where)


class Call(Request):
    """A request that can be carried out."""

    def fill(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """For NumPy arrays in Julia's memory order."""
        exchange(transport(), self, inputs, outputs)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """For NumPy arrays as they are."""
        batch = self.batch(inputs)
        results = [np.empty(batch + s.shape[::-1], s.dtype) for s in present(self.outputs)]
        self.fill(all_flipped(inputs, self.inputs), results)
        return [x[()] for x in all_flipped(results, self.outputs)]

    def __call__(self, *arrays: Array | None) -> Arrays:
        """One result for each of `outputs`. All arrays share their leading batch axes."""
        transport()  # Before any callback, since juliacall cannot start on a thread of XLA.
        inputs = present(arrays)
        results = iter(runner_of(inputs[0]).on_host(self, inputs))
        return tuple(spec and next(results) for spec in self.outputs)
