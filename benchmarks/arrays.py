"""Calls on NumPy arrays beside SciPy and, with a GPU, on CuPy arrays beside `cupy.linalg`.

`python -m benchmarks.arrays [numpy] [cupy]` times the forward pass alone.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import pyfactor as pf

from .measure import Runner, time_together

Case = tuple[str, Callable[[], Any], Callable[[], Any]]


def _gaussian(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape)


def numpy_cases() -> Iterator[Case]:
    import scipy.linalg

    peers = {
        pf.svd_compact: partial(scipy.linalg.svd, full_matrices=False),
        pf.qr_compact: partial(scipy.linalg.qr, mode="economic"),
        pf.eigh_full: partial(scipy.linalg.eigh, driver="evd"),
        pf.eig_full: scipy.linalg.eig,
    }
    for n in 8, 512:
        for f, peer in peers.items():
            a = _gaussian(n, n)
            a = a + a.T if f is pf.eigh_full else a
            yield f"{f.__name__} {n}×{n}", partial(f, a, gauge_tol=0), partial(peer, a)


def cupy_cases() -> Iterator[Case]:
    import cupy

    def finished(f: Callable[..., Any], a: Any) -> None:
        f(a)
        cupy.cuda.get_current_stream().synchronize()

    svd = partial(cupy.linalg.svd, full_matrices=False)
    for f, peer, shape in [
        (pf.svd_compact, svd, (1024, 1024)),
        (pf.svd_compact, svd, (256, 64, 64)),
        (pf.qr_compact, cupy.linalg.qr, (2048, 1024)),
    ]:
        a, label = cupy.array(_gaussian(*shape)), f"{f.__name__} {'×'.join(map(str, shape))}"
        yield label, partial(finished, f, a), partial(finished, peer, a)


def main() -> None:
    libraries = {"numpy": numpy_cases, "cupy": cupy_cases}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=libraries)
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each contender")
    args = parser.parse_args()
    print("| Case | pyfactor, ms | peer, ms | Speed-up |\n| --- | --- | --- | --- |")
    for library in args.libraries:
        for label, *calls in libraries[library]():
            runners = {str(i): Runner(call, lambda: None) for i, call in enumerate(calls)}
            for call in calls:
                call()
            ours, peer = time_together(runners, args.seconds).values()
            times = " | ".join(f"{t['ms']:.3g} ± {t['spread']:.1g}" for t in (ours, peer))
            print(f"| {library}: {label} | {times} | {peer['ms'] / ours['ms']:.3g}× |", flush=True)


if __name__ == "__main__":
    main()
