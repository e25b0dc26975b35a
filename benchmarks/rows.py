"""The rows of the benchmark, in groups, with the speed-up that each aims for."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .problems import Problem, full_eigh, full_qr, full_svd, kernels, truncated

_FULL = {"svd_compact": full_svd, "qr_compact": full_qr, "eigh_full": full_eigh}


class Row(NamedTuple):
    name: str
    build: Callable[[], Problem]
    target: float | None = None
    peers: tuple[str, ...] = ("jax", "torch")
    memory: bool = True  # False where the input is too small to be the unit of memory.


def _label(dtype: str) -> str:
    return "" if dtype == "float64" else f", {dtype}"


def full(
    name: str,
    shape: tuple[int, ...],
    spectrum: str = "Gaussian",
    dtype: str = "float64",
    target: float | None = None,
    algs: tuple[str, ...] = (),
) -> Row:
    label = f"{name} {'×'.join(map(str, shape))}, {spectrum}{_label(dtype)}"
    return Row(label, partial(_FULL[name], shape, spectrum, dtype, algs), target)


def trunc(
    name: str,
    n: int,
    k: int,
    spectrum: str = "j^-3",
    dtype: str = "float64",
    target: float | None = None,
    algs: tuple[str, ...] = (),
    compare: bool = True,
) -> Row:
    label = f"{name} {n}×{n}, keep {k}, {spectrum}{_label(dtype)}"
    return Row(label, partial(truncated, name, n, k, spectrum, dtype, algs, compare), target)


def _alone(rows: list[Row]) -> list[Row]:
    return [row._replace(peers=()) for row in rows]


def _workload(name: str, *sizes: int) -> Problem:
    from . import workloads

    contenders, arguments = getattr(workloads, name)(*sizes)
    return Problem(tuple(arguments), contenders)


def table(gpu: bool) -> list[Row]:
    if not gpu:
        return [
            full("svd_compact", (512, 512), target=0.85),
            full("qr_compact", (2048, 1024), target=0.85),
            full("eigh_full", (1024, 1024), target=0.85),
            trunc("svd_trunc", 1024, 64, target=1.5),
            trunc("svd_trunc", 2048, 64, target=5),
            trunc("svd_trunc", 1024, 64, "Gaussian", target=0.8),
            trunc("eigh_subspace", 2048, 64, target=3),
        ]
    return [
        full("svd_compact", (256, 256), "graded", target=4),
        full("svd_compact", (1024, 1024), "graded", target=8),
        full("svd_compact", (1024, 1024), "graded", "complex128", target=12),
        full("svd_compact", (1024, 1024), target=3.5),
        full("svd_compact", (2048, 2048), "graded", target=4),
        full("svd_compact", (256, 64, 64), target=50),
        full("qr_compact", (2048, 1024), target=2),
        full("qr_compact", (16384, 256), target=2.5),
        full("eigh_full", (1024, 1024), target=0.9),
        trunc("svd_trunc", 1024, 64, target=10),
        trunc("svd_trunc", 4096, 128, target=40),
        trunc("svd_trunc", 4096, 128, "j^-1", target=15),
        trunc("eigh_subspace", 4096, 128, target=3),
    ]


def single(gpu: bool) -> list[Row]:
    n = 1024 if gpu else 512
    return [
        full("svd_compact", (n, n), "graded", "float32"),
        full("qr_compact", (2048, 1024), dtype="float32"),
        full("eigh_full", (1024, 1024), "graded", "float32"),
        trunc("svd_trunc", 4096 if gpu else 1024, 64, "j^-1", "float32"),
    ]


def scaling(gpu: bool) -> list[Row]:
    sizes = (1024, 2048, 4096, 8192, 16384) if gpu else (512, 1024, 2048, 4096)
    return _alone([trunc("svd_trunc", n, 64, algs=("partial_only",), compare=False) for n in sizes])


def crossover(gpu: bool) -> list[Row]:
    shapes = [(256, 16), (512, 32), (512, 64), (1024, 128)]
    shapes += [(768, 48), (768, 96), (2048, 256)] if gpu else [(128, 8), (768, 32), (1024, 64)]
    # In float32 the neighbours at these cuts of j^-2 would count as equal.
    spectra = {"float64": "j^-2", "complex128": "j^-2", "float32": "j^-1"}
    rows = [
        trunc(name, n, k, spectrum, dtype, algs=("partial", "full"))
        for name in ("svd_trunc", "eigh_subspace")
        for dtype, spectrum in spectra.items()
        for n, k in sorted(shapes)
    ]
    rows += [
        full("qr_compact", shape, algs=("cholesky", "householder"))
        for shape in ([(64, 32), (256, 128), (64, 64, 16)] if gpu else [(512, 256), (2048, 1024)])
    ]
    if gpu:
        routes = ("newton_schulz", "gesvdj")
        rows += [full("svd_compact", shape, algs=routes) for shape in [(32, 32), (64, 64)]]
    return _alone(rows)


def vendor(gpu: bool) -> list[Row]:
    shapes = [(1024, 1024), (1024, 128), (2048, 1024)]
    shapes += [(2048, 2048), (4096, 256)] if gpu else [(2048, 128)]
    return [Row(f"kernels {m}×{n}", partial(kernels, m, n), peers=()) for m, n in shapes]


def workloads(gpu: bool) -> list[Row]:
    rows = [Row("iPEPS D=4, χ=64", partial(_workload, "ipeps", 4, 64), 2, ("jax",))]
    if gpu:
        rows.append(Row("iPEPS D=6, χ=100", partial(_workload, "ipeps", 6, 100), 2, ("jax",)))
        rows.append(Row("TRG χ=48", partial(_workload, "trg", 48), 10, ("jax",)))
    return [row._replace(memory=False) for row in rows]


GROUPS = {group.__name__: group for group in (table, single, scaling, crossover, vendor, workloads)}
