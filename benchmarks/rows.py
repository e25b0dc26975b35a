"""The rows of the benchmark, in groups."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .problems import Problem, full_eigh, full_qr, full_svd, kernels, root, truncated
from .sectors import joint_split, shapes_between
from .small import quimb_peps, scanned_splits, splits

_FULL = {"svd_compact": full_svd, "qr_compact": full_qr, "eigh_full": full_eigh}


class Row(NamedTuple):
    name: str
    build: Callable[[], Problem]
    peers: tuple[str, ...] = ("jax", "torch")
    memory: bool = True  # False where the input is too small to be the unit of memory.


def _label(dtype: str) -> str:
    return "" if dtype == "float64" else f", {dtype}"


def full(
    name: str,
    shape: tuple[int, ...],
    spectrum: str = "Gaussian",
    dtype: str = "float64",
    algs: tuple[str, ...] = (),
) -> Row:
    label = f"{name} {'×'.join(map(str, shape))}, {spectrum}{_label(dtype)}"
    return Row(label, partial(_FULL[name], shape, spectrum, dtype, algs))


def trunc(
    name: str,
    n: int,
    k: int,
    spectrum: str = "j^-3",
    dtype: str = "float64",
    algs: tuple[str, ...] = (),
    compare: bool = True,
) -> Row:
    label = f"{name} {n}×{n}, keep {k}, {spectrum}{_label(dtype)}"
    return Row(label, partial(truncated, name, n, k, spectrum, dtype, algs, compare))


def _alone(rows: list[Row]) -> list[Row]:
    return [row._replace(peers=()) for row in rows]


def _workload(name: str, *sizes: int) -> Problem:
    from . import workloads

    contenders, arguments = getattr(workloads, name)(*sizes)
    return Problem(tuple(arguments), contenders)


def table(gpu: bool) -> list[Row]:
    if not gpu:
        return [
            full("svd_compact", (512, 512)),
            full("qr_compact", (2048, 1024)),
            full("eigh_full", (1024, 1024)),
            trunc("svd_trunc", 1024, 64),
            trunc("svd_trunc", 2048, 64),
            trunc("svd_trunc", 1024, 64, "Gaussian"),
            trunc("eigh_subspace", 2048, 64),
        ]
    return [
        full("svd_compact", (256, 256), "graded"),
        full("svd_compact", (1024, 1024), "graded"),
        full("svd_compact", (1024, 1024), "graded", "complex128"),
        full("svd_compact", (1024, 1024)),
        full("svd_compact", (2048, 2048), "graded"),
        full("svd_compact", (256, 64, 64)),
        full("qr_compact", (2048, 1024)),
        full("qr_compact", (16384, 256)),
        full("eigh_full", (1024, 1024)),
        trunc("svd_trunc", 1024, 64),
        trunc("svd_trunc", 4096, 128),
        trunc("svd_trunc", 4096, 128, "j^-1"),
        trunc("svd_trunc", 2048, 128, "Gaussian"),
        trunc("eigh_subspace", 4096, 128),
    ]


def small(gpu: bool) -> list[Row]:
    shapes = [(16 + 3 * i, 12 + 2 * i) for i in range(4 if gpu else 12)]
    rows = [
        Row("svd_split 28×24, keep 8", partial(splits, [(28, 24)], 8)),
        full("svd_compact", (28, 24)),
        full("qr_compact", (28, 24)),
        full("eigh_full", (28, 28)),
        trunc("svd_trunc", 28, 8, "j^-1"),
        trunc("eigh_subspace", 28, 8, "j^-1"),
        Row("svd_split 700×640, keep 16, j^-2", partial(splits, [(700, 640)], 16, 2)),
        Row(f"svd_split of {len(shapes)} shapes, keep 8", partial(splits, shapes, 8)),
        Row("svd_split 12×12, keep 6, 200 steps of a scan", partial(scanned_splits, 12, 6, 200)),
    ]
    if not gpu and importlib.util.find_spec("quimb"):
        rows.append(Row("quimb, 3×4 PEPS, max_bond=3", partial(quimb_peps, 3, 4, 3)))
    return [row._replace(peers=("jax",), memory=False) for row in rows]


def sectors(gpu: bool) -> list[Row]:
    """Small sectors, then large ones for the partial solver, then ever more of them."""

    def row(count: int, smallest: int, largest: int, k: int) -> Row:
        name = f"svd_split_blocks, {count} sectors of {smallest} to {largest}, keep {k}"
        build = partial(joint_split, shapes_between(count, smallest, largest), k)
        return Row(name, build, ("jax",), memory=False)

    rows = [row(7, 11, 96, 48), row(11, 4, 368, 100)] if gpu else [row(12, 2, 41, 24)]
    rows += [row(15, 2, 113, 64), row(7, 64, 2048 if gpu else 768, 32)]
    return rows + [row(count, 2, 96 if gpu else 41, 24) for count in (5, 25, 100)]


def single(gpu: bool) -> list[Row]:
    n = 1024 if gpu else 512
    return [
        full("svd_compact", (n, n), "graded", "float32"),
        full("qr_compact", (2048, 1024), dtype="float32"),
        full("eigh_full", (1024, 1024), "graded", "float32"),
        trunc("svd_trunc", 4096 if gpu else 1024, 64, "j^-1", "float32"),
    ]


def roots(gpu: bool) -> list[Row]:
    n = 1024 if gpu else 256
    return [
        Row(f"squareroot {n}×{n}{_label(dtype)}", partial(root, n, dtype), peers=())
        for dtype in ("float64", "complex128")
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
    rows = [Row("iPEPS D=4, χ=64", partial(_workload, "ipeps", 4, 64), ("jax",))]
    if gpu:
        rows.append(Row("iPEPS D=6, χ=100", partial(_workload, "ipeps", 6, 100), ("jax",)))
        rows.append(Row("TRG χ=48", partial(_workload, "trg", 48), ("jax",)))
    return [row._replace(memory=False) for row in rows]


def _generic(D: int, chi: int) -> Problem:
    def accuracy(ours: Any, references: Any, *_: Any) -> dict[str, Any]:
        ((_, used), gradient), ((_, their_used), theirs) = ours, references["jax"]
        apart = abs(gradient - theirs).max() / abs(theirs).max()
        return {"gradient": apart, "χ in use": used.mean(), "by the peer": their_used.mean()}

    problem = _workload("generic_ipeps", D, chi)
    peer = problem.contenders["jax: gpu polar svd, broadened" if D > 3 else "jax: svd, broadened"]
    return replace(problem, accuracy=accuracy, references={"jax": peer})


def generic(gpu: bool) -> list[Row]:
    return [
        Row(f"generic iPEPS D={D}, χ={chi}", partial(_generic, D, chi), ("jax",), memory=False)
        for D, chi in ([(4, 64), (6, 100)] if gpu else [(3, 32)])
    ]


def _fixed(name: str, D: int, chi: int) -> Problem:
    def accuracy(ours: Any, references: Any, *_: Any) -> dict[str, Any]:
        exact, theirs = (references[name][1] for name in ("exact", "jax"))
        errors = (((x - exact) ** 2).sum() / (exact**2).sum() for x in (ours[1], theirs))
        return dict(zip(("gradient", "the peer's gradient"), (x**0.5 for x in errors), strict=True))

    problem = _workload(name, D, chi)
    exact = problem.contenders.pop("exact")
    _, unrolled = problem.contenders.values()
    return replace(problem, accuracy=accuracy, references={"exact": exact, "jax": unrolled})


def fixed(gpu: bool) -> list[Row]:
    c4v, cell = ("C4v", "fixed_ipeps"), ("generic", "fixed_generic_ipeps")
    cases = [(c4v, 6, 100), (c4v, 8, 256), (cell, 4, 64)] if gpu else [(c4v, 3, 32), (cell, 2, 16)]
    return [
        Row(f"{kind} fixed point, D={D}, χ={chi}", partial(_fixed, name, D, chi), ("jax",))
        for (kind, name), D, chi in cases
    ]


GROUPS = {
    group.__name__: group
    for group in (
        table,
        small,
        sectors,
        single,
        roots,
        scaling,
        crossover,
        vendor,
        workloads,
        generic,
        fixed,
    )
}
