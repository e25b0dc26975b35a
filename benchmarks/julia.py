"""What it costs to reach Julia: an SVD with backend="julia" under `jit`, beside Julia's own time.

Run it as `python -m benchmarks.julia`, once for each PYFACTOR_JULIA_TRANSPORT.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pyfactor as pf
from pyfactor.julia._transport import package_folder


def value(backend: str | None, a: jax.Array, *_: jax.Array) -> Any:
    return pf.svd_compact(a, backend=backend)


def gradient(backend: str | None, a: jax.Array, *cotangents: jax.Array) -> Any:
    out, back = jax.vjp(lambda a: tuple(value(backend, a)), a)
    return out, back(cotangents)


def seconds_of(work: Callable[..., Any], arrays: list[jax.Array]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work(*arrays))
    return time.perf_counter() - start


def measure(work: Callable[..., Any], arrays: list[np.ndarray], rounds: int) -> np.ndarray:
    """Seconds `[rounds, 3]`: in Julia alone, through JAX, and native. They take turns."""
    file = Path(__file__).with_suffix(".jl")
    alone = pf.julia.function(work.__name__, np.float64(0), file=file, project=package_folder())
    on_device = jax.device_put(arrays)
    timers = [partial(alone, *arrays)] + [
        partial(seconds_of, jax.jit(partial(work, backend)), on_device)
        for backend in ("julia", None)
    ]

    def rested(timer: Callable[[], float]) -> float:
        # The idle threads of one BLAS spin for a while, and would slow the other.
        time.sleep(0.15)
        return timer()

    return np.array([[rested(timer) for timer in timers] for _ in range(rounds + 2)])[2:]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.julia", description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    if min(args.size, args.rounds) < 1:
        parser.error("--size and --rounds must be at least 1")

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    rng, n = np.random.default_rng(0), args.size
    arrays = [rng.standard_normal(shape) for shape in [(n, n), (n, n), (n,), (n, n)]]
    print(f"{n}×{n} float64 through {pf.julia.start()}, medians of {args.rounds} rounds")
    for work in (value, gradient):
        times = measure(work, arrays, args.rounds)
        alone, through, native = 1e3 * np.median(times, axis=0)
        low, middle, high = np.percentile(times[:, 1] / times[:, 0] - 1, [25, 50, 75])
        print(
            f"{work.__name__:8}  Julia alone {alone:.1f} ms  backend='julia' {through:.1f} ms  "
            f"native {native:.1f} ms  overhead {middle:.1%} (quartiles {low:.1%}, {high:.1%})"
        )


if __name__ == "__main__":
    main()
