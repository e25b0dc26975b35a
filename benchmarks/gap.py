"""The error of first and second derivatives of an SVD, against the gap between two of its values.

The loss is ½‖x − b‖², where `x` is the matrix rebuilt from its factors. So at every gap the
gradient is `a − b`, and the Hessian is the identity. Run it as `python -m benchmarks.gap`.
"""

import argparse
import statistics
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pyfactor as pf

GAPS = np.logspace(0, -16, 65)
OTHER_VALUES = (1, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05)
SIZE = len(OTHER_VALUES) + 1
DRAWS = 3
# x/(x² + 1e-12) for 1/x, with nothing masked and nothing checked, as tensor-network codes have it.
LORENTZIAN = {"broadening": 1e-6, "degeneracy_tol": 0, "rank_tol": 0, "gauge_tol": 0}
ORDERS = ("gradient", "Hessian-vector product")

Rebuild = Callable[[Array], Array]


def by_split(a: Array, **options: Any) -> Array:
    left, right, _ = pf.svd_split(a, SIZE, **options)
    return left @ right


def by_vectors(svd: Callable[[Array], Any], a: Array) -> Array:
    u, s, vh = svd(a)
    return (u * s) @ vh


CONTENDERS: dict[str, Rebuild] = {
    "jnp.linalg.svd": partial(by_vectors, jnp.linalg.svd),
    "broadening 1e-6": partial(by_vectors, partial(pf.svd_compact, **LORENTZIAN)),
    "pf.svd_compact": partial(by_vectors, pf.svd_compact),
    "pf.svd_split": by_split,
}


class Sample(NamedTuple):
    gap: float
    error: float  # Relative, in the Frobenius norm.
    warned: bool


def draw(rng: np.random.Generator, gap: float) -> tuple[np.ndarray, ...]:
    """The matrix, the target `b` and a direction."""
    u, v = np.linalg.qr(rng.standard_normal((2, SIZE, SIZE)))[0]
    return (u * (1 + gap, *OTHER_VALUES)) @ v.T, *rng.standard_normal((2, SIZE, SIZE))


def gradient_of(rebuild: Rebuild) -> Callable[[Array, Array], Array]:
    return jax.grad(lambda a, b: jnp.sum((rebuild(a) - b) ** 2) / 2)


def samples(rebuild: Rebuild, order: str) -> list[Sample]:
    gradient, rng, found = gradient_of(rebuild), np.random.default_rng(0), []

    @jax.jit
    def result_and_truth(a: Array, b: Array, da: Array) -> tuple[Array, Array]:
        if order == ORDERS[0]:
            return gradient(a, b), a - b
        return jax.jvp(lambda a: gradient(a, b), (a,), (da,))[1], da

    for gap in np.repeat(GAPS, DRAWS):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result, truth = map(np.asarray, result_and_truth(*draw(rng, gap)))
            jax.effects_barrier()
        warned = any(issubclass(w.category, pf.PyfactorWarning) for w in caught)
        found.append(Sample(gap, np.linalg.norm(result - truth) / np.linalg.norm(truth), warned))
    return found


def summary(found: list[Sample]) -> str:
    silent = [x.error for x in found if not x.warned]
    warned = [x.gap for x in found if x.warned]
    return (
        f"worst silent error {np.nanmax(silent):.0e}, NaN in {np.isnan(silent).sum()} of "
        f"{len(found)}, " + (f"warns from a gap of {max(warned):.0e}" if warned else "never warns")
    )


def plot(path: Path, results: dict[str, dict[str, list[Sample]]]) -> None:
    from matplotlib.figure import Figure  # Here, so that only a plot needs matplotlib.

    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, (order, contenders) in zip(figure.subplots(1, 2), results.items(), strict=True):
        for color, (name, found) in zip(("0.6", "C1", "C0", "C2"), contenders.items(), strict=True):
            gap, error, warned = np.transpose(found)
            for shown, marker, label in (
                (warned == 0, ".", name),
                (warned == 1, "x", f"{name} warns"),
            ):
                if shown.any():
                    axes.loglog(gap[shown], error[shown], marker, color=color, ms=4, label=label)
        axes.set(xlabel="gap between two singular values", title=order, ylim=(1e-17, 1e17))
        axes.invert_xaxis()
    figure.axes[0].set_ylabel("relative error")
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=100)


def call_time(**options: Any) -> float:
    """The median time of a compiled gradient, in ms."""
    gradient = jax.jit(gradient_of(partial(by_split, **options)))
    a, b, _ = map(jnp.asarray, draw(np.random.default_rng(0), 1))
    times = timeit.repeat(lambda: gradient(a, b).block_until_ready(), number=1, repeat=2000)
    return 1e3 * statistics.median(times)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="PATH", help="where to save a plot")
    args = parser.parse_args(argv)
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"argument --plot: there is no folder {args.plot.parent}")

    results = {
        order: {name: samples(rebuild, order) for name, rebuild in CONTENDERS.items()}
        for order in ORDERS
    }
    for order, contenders in results.items():
        for name, found in contenders.items():
            print(f"{order:<24}{name:<17}{summary(found)}")
    print(f"a call takes {call_time():.3f} ms, or {call_time(gauge_tol=0):.3f} ms with gauge_tol=0")
    if args.plot:
        plot(args.plot, results)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
