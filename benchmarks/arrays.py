"""Calls on the libraries that run eagerly: NumPy, CuPy and PyTorch.

`python -m benchmarks.arrays [numpy] [cupy]` times the forward pass alone, beside SciPy and
`cupy.linalg`. `gradients` (on a GPU) and `torch-cpu` time value and gradient, beside `torch.linalg`
under autograd.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import pyfactor as pf

from .measure import Runner, autograd_runner, time_together

# A label, and the contenders by name. The last is the peer.
Case = tuple[str, dict[str, Runner]]


def _pair(ours: Callable[[], Any], peer: Callable[[], Any]) -> dict[str, Runner]:
    return {"pyfactor": Runner(ours, lambda: None), "peer": Runner(peer, lambda: None)}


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
            yield f"{f.__name__} {n}×{n}", _pair(partial(f, a, gauge_tol=0), partial(peer, a))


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
        yield label, _pair(partial(finished, f, a), partial(finished, peer, a))


def _decaying(n: int, power: float, device: str) -> Any:
    import torch

    u, v = torch.linalg.qr(torch.tensor(_gaussian(2, n, n), device=device)).Q
    return (u * torch.arange(1, n + 1).to(u) ** -power) @ v


def _cupy_gradients(blocks: list[Any], weights: list[Any], k: int) -> list[Any]:
    """Of `Σ ⟨W, left right⟩`, where all the blocks together keep `k` values."""
    import cupy

    def cotangents(w: Any, left: Any, right: Any) -> tuple[Any, Any]:
        return w @ right.T, left.T @ w

    if len(blocks) == 1:
        (left, right, _), back = pf.pullback(pf.svd_split, blocks[0], k)
        gradients = [back((*cotangents(weights[0], left, right), None))]
    else:
        (left, right, _), back = pf.pullback(pf.svd_split_blocks, blocks, k)
        gradients = back(
            (*map(list, zip(*map(cotangents, weights, left, right), strict=True)), None)
        )
    cupy.cuda.get_current_stream().synchronize()
    return gradients


def _our_splits(blocks: list[Any], k: int) -> Any:
    if len(blocks) == 1:
        return [pf.svd_split(blocks[0], k)[:2]]
    return zip(*pf.svd_split_blocks(blocks, k)[:2], strict=True)


def _torch_splits(blocks: list[Any], k: int) -> Any:
    import torch

    factors = [torch.linalg.svd(a, full_matrices=False) for a in blocks]
    ranks = [k]
    if len(blocks) > 1:
        least = torch.cat([s.detach() for _, s, _ in factors]).topk(k).values[-1]
        ranks = torch.stack([(s >= least).sum() for _, s, _ in factors]).tolist()
    return [(u[:, :r] * s[:r], vh[:r]) for (u, s, vh), r in zip(factors, ranks, strict=True)]


def _split_loss(splits: Callable[..., Any], weights: list[Any], k: int, *blocks: Any) -> Any:
    terms = zip(weights, splits([*blocks], k), strict=True)
    return sum(((w @ right.mT) * left).sum() for w, (left, right) in terms)


def _agreeing(label: str, runners: dict[str, Runner]) -> Case:
    import torch

    *ours, expected = (runner.run() for runner in runners.values())
    for gradients in ours:
        for x, y in zip(map(torch.from_dlpack, gradients), expected, strict=True):
            assert abs(x - y).max() <= 1e-7 * abs(y).max(), label
    return label, runners


def _split_case(sizes: list[int], k: int, power: float, device: str) -> Case:
    import torch

    # No two sectors share a value.
    blocks = [_decaying(n, power, device) * (n / max(sizes)) ** 0.7 for n in sizes]
    weights = [torch.tensor(_gaussian(n, n), device=device) for n in sizes]
    runners = {
        name: autograd_runner(partial(_split_loss, splits, weights, k), blocks)
        for name, splits in (("PyTorch", _our_splits), ("peer", _torch_splits))
    }
    if device == "cuda":
        import cupy

        arrays = ([*map(cupy.from_dlpack, tensors)] for tensors in (blocks, weights))
        runners = {"CuPy": Runner(partial(_cupy_gradients, *arrays, k), lambda: None), **runners}
    n = max(sizes)
    what = f"{len(sizes)} sectors of {min(sizes)} to {n}" if len(sizes) > 1 else f"{n}×{n}"
    return _agreeing(f"svd_split {what}, keep {k}, j^-{power}", runners)


def gradient_cases() -> Iterator[Case]:
    sectors = [2, 5, 12, 25, 46, 74, 101, 113, 99, 72, 45, 24, 11, 4, 3]
    for sizes, k in ([128], 32), ([512], 32), ([1024], 64), ([3600], 100), (sectors, 100):
        yield _split_case(sizes, k, 2, "cuda")


def _full_loss(f: Callable[..., Any], w: Any, a: Any) -> Any:
    """It reaches every factor, and does not see their signs."""
    return sum((x * x * (w if x.ndim == 2 else w[0])).sum() for x in f(a))


def torch_cpu_cases() -> Iterator[Case]:
    import torch

    peers = {
        pf.svd_compact: partial(torch.linalg.svd, full_matrices=False),
        pf.qr_compact: torch.linalg.qr,
        pf.eigh_full: torch.linalg.eigh,
    }
    for n, (ours, peer) in product((128, 256, 512), peers.items()):
        a, w = torch.tensor(_gaussian(2, n, n))
        a = a + a.T if ours is pf.eigh_full else a
        runners = {
            name: autograd_runner(partial(_full_loss, f, w), [a])
            for name, f in (("PyTorch", ours), ("peer", peer))
        }
        yield _agreeing(f"{ours.__name__} {n}×{n}, Gaussian", runners)
    for n in 1024, 2048:
        yield _split_case([n], 64, 3, "cpu")


def _lines(label: str, runners: dict[str, Runner], seconds: float) -> Iterator[str]:
    for runner in runners.values():
        runner.run()
    timings, their_peak = time_together(runners, seconds), runners["peer"].peak()
    peer = timings.pop("peer")
    for name, ours in timings.items():
        times = " | ".join(f"{t['ms']:.3g} ± {t['spread']:.1g}" for t in (ours, peer))
        peak = runners[name].peak()
        memory = f"{peak / their_peak:.2g}×" if peak and their_peak else "–"
        yield f"| {label} | {name} | {times} | {peer['ms'] / ours['ms']:.3g}× | {memory} |"


def main() -> None:
    libraries = {
        "numpy": numpy_cases,
        "cupy": cupy_cases,
        "gradients": gradient_cases,
        "torch-cpu": torch_cpu_cases,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=libraries)
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each contender")
    args = parser.parse_args()
    print("| Case | On | pyfactor, ms | Peer, ms | Speed-up | Peak memory over the peer's |")
    print("| --- " * 6 + "|")
    for library in args.libraries:
        for label, runners in libraries[library]():
            print(*_lines(f"{library}: {label}", runners, args.seconds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
