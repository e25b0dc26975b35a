"""Times and peak memory of compiled JAX functions and of PyTorch functions."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

_LARGEST_BALLAST = 45e9
_MOST_ITERATIONS = 24


@dataclass
class Runner:
    """`run` returns when the work is done. `peak` gives the bytes beyond the arguments."""

    run: Callable[[], Any]
    peak: Callable[[], float | None]


def _jax_peak(compiled: Any, run: Callable[[], Any]) -> float | None:
    device = jax.devices()[0]
    if device.platform == "cpu":
        # XLA's own buffers; LAPACK's workspace is not visible.
        analysis = compiled.memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes
    # The allocator's peak cannot be reset, so fill the card up to it and see how far it rises.
    stats = device.memory_stats()
    missing = stats["peak_bytes_in_use"] - stats["bytes_in_use"]
    if missing > _LARGEST_BALLAST:
        return None
    piece = 2**26
    ballast = [
        jnp.zeros(min(piece, missing - start), "uint8") for start in range(0, missing, piece)
    ]
    jax.block_until_ready(ballast)
    before = device.memory_stats()["bytes_in_use"]
    run()
    return device.memory_stats()["peak_bytes_in_use"] - before


def jax_runner(compiled: Any, arguments: tuple[Any, ...]) -> Runner:
    def run() -> Any:
        return jax.block_until_ready(compiled(*arguments))

    return Runner(run, lambda: _jax_peak(compiled, run))


def autograd_runner(loss: Callable[..., Any], tensors: list[Any]) -> Runner:
    """`run` returns the gradient of `loss(*tensors)` for each of them."""
    import torch

    tensors, on_gpu = [x.clone().requires_grad_() for x in tensors], tensors[0].is_cuda

    def run() -> Any:
        gradients = torch.autograd.grad(loss(*tensors), tensors)
        if on_gpu:
            torch.cuda.synchronize()
        return gradients

    def peak() -> float | None:
        if not on_gpu:
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before

    return Runner(run, peak)


def torch_runner(loss: Callable[..., Any], arguments: tuple[Any, ...]) -> Runner:
    """For JAX's `arguments`, with the gradient for the first."""
    import torch

    a, *rest = (torch.from_dlpack(x).clone() for x in arguments)
    return autograd_runner(lambda a: loss(a, *rest), [a])


def fewest_iterations(
    loss: Callable[..., Any], arguments: tuple[Any, ...], gradient: Any
) -> dict[str, Runner]:
    """`loss(iterations, *arguments)` with the fewest that give the `gradient`, if any do."""
    import torch

    wanted = torch.from_dlpack(gradient).conj()
    goal = max(1e-8, 1e3 * torch.finfo(wanted.dtype).eps)
    for iterations in range(_MOST_ITERATIONS):
        runner = torch_runner(partial(loss, iterations), arguments)
        if (runner.run()[0] - wanted).norm() <= goal * wanted.norm():
            return {f"torch: svd_lowrank, niter={iterations}": runner}
    return {}


def time_together(runners: dict[str, Runner], seconds: float) -> dict[str, dict[str, float]]:
    """Median and half the interquartile range in ms, of runners that are already warm.

    They take turns, so that a drift of the machine hits all alike. Each gets three runs at least
    and about `seconds` in all.
    """
    samples: dict[str, list[float]] = {name: [] for name in runners}

    def due(name: str) -> bool:
        return len(samples[name]) < 3 or (sum(samples[name]) < seconds and len(samples[name]) < 200)

    while names := [name for name in runners if due(name)]:
        for name in names:
            turn = time.perf_counter()
            while due(name) and (start := time.perf_counter()) < turn + seconds / 8:
                runners[name].run()
                samples[name].append(time.perf_counter() - start)
    timings = {}
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        timings[name] = {"ms": 1e3 * median, "spread": 1e3 * (high - low) / 2, "runs": len(times)}
    return timings


def profile(run: Callable[[], Any], top: int = 14) -> list[tuple[str, int, float]]:
    """The XLA operations of one run that take longest: name, number of kernels, and ms.

    The last entries sum up "all" and, on a GPU, the matrix "products".
    """
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    on_gpu = jax.default_backend() == "gpu"
    times: dict[str, list[float]] = defaultdict(list)
    for plane in data.planes:
        for line in plane.lines if ("GPU" in plane.name) == on_gpu else ():
            for event in line.events:
                operation = dict(event.stats).get("hlo_op", "")
                if operation and not operation.startswith(("while", "cond", "call")):
                    # A GPU kernel's name says more than that of the graph that launched it.
                    times[event.name[:48] if on_gpu else operation].append(event.duration_ns / 1e6)
    totals = sorted(((name, len(t), sum(t)) for name, t in times.items()), key=lambda x: -x[2])
    sums = {"products": [x for x in totals if "gemm" in x[0]]} if on_gpu else {}
    return totals[:top] + [
        (name, sum(x[1] for x in part), sum(x[2] for x in part))
        for name, part in (sums | {"all": totals}).items()
    ]
