"""What it costs to reach Julia: an SVD with backend="julia" under `jit`, beside Julia's own time.

Run it as `python -m benchmarks.julia`, once for each PYFACTOR_JULIA_TRANSPORT.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

import pyfactor as pf
from pyfactor.julia._session import transport
from pyfactor.julia._transport import package_folder


def value(backend: str | None, a: jax.Array, *_: jax.Array) -> Any:
    return pf.svd_compact(a, backend=backend)


def gradient(backend: str | None, a: jax.Array, *cotangents: jax.Array) -> Any:
    out, back = jax.vjp(lambda a: tuple(value(backend, a)), a)
    return out, back(cotangents)


def seconds_of(work: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work(*args))
    return time.perf_counter() - start


def measure(work: Callable[..., Any], arrays: list[np.ndarray], rounds: int) -> np.ndarray:
    """Seconds `[rounds, 4]`: Julia alone, through JAX, Julia's part of that, and native."""
    file = Path(__file__).with_suffix(".jl")
    alone = pf.julia.function(work.__name__, np.float64(0), file=file, project=package_folder())
    through, native = (jax.jit(partial(work, backend)) for backend in ("julia", None))
    on_device, handle = jax.device_put(arrays), transport().handle

    def one_round() -> list[float]:
        parts: list[float] = []
        with patch.object(transport(), "handle", lambda x: parts.append(seconds_of(handle, x))):
            total = seconds_of(through, *on_device)
        return [alone(*arrays), total, sum(parts), seconds_of(native, *on_device)]

    return np.array([one_round() for _ in range(rounds + 2)])[2:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.julia", description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args(argv)
    if min(args.size, args.rounds) < 1:
        parser.error("--size and --rounds must be at least 1")

    rng, n = np.random.default_rng(0), args.size
    arrays = [rng.standard_normal(shape) for shape in [(n, n), (n, n), (n,), (n, n)]]
    print(f"{n}×{n} float64 through {pf.julia.start()}, {args.rounds} rounds")
    for work in (value, gradient):
        times = 1e3 * measure(work, arrays, args.rounds)
        # The fastest, since Julia's collector doubles the time of some calls, with or without JAX.
        alone, through, _, native = times.min(axis=0)
        # Of one and the same call, so a drift of the machine does not reach it.
        outside = np.median(times[:, 1] - times[:, 2])
        print(
            f"{work.__name__}: Julia alone {alone:.1f} ms, through JAX {through:.1f} ms "
            f"({through / alone - 1:+.1%}), overhead outside Julia {outside:.1f} ms "
            f"({outside / alone:.1%}), native {native:.1f} ms"
        )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    main()
