"""Tables and plots from saved results: `python -m benchmarks.report RESULTS.json --plots DIR`."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from .problems import OURS

Measured = dict[str, Any]


def best_peer(row: Measured, default: bool = False) -> str | None:
    """The fastest peer whose gradient is finite. A `default` one has no colon in its name."""
    timings = row["timings"]
    peers = [name for name in timings if name.startswith(("jax", "torch"))]
    peers = [name for name in peers if timings[name]["finite"] and not (default and ":" in name)]
    return min(peers, key=lambda name: timings[name]["ms"], default=None)


def speed_up(row: Measured, default: bool = False) -> float | None:
    peer, timings = best_peer(row, default), row["timings"]
    return timings[peer]["ms"] / timings[OURS]["ms"] if peer and OURS in timings else None


def _time(timing: dict[str, Any] | None) -> str:
    if timing is None:
        return ""
    digits = 2 if timing["ms"] < 10 else 1 if timing["ms"] < 100 else 0
    text = f"{timing['ms']:.{digits}f} ± {timing['spread']:.{digits}f}"
    return text if timing["finite"] else f"{text} (not finite)"


def _cells(row: Measured, names: list[str]) -> dict[str, str]:
    cells = {"Case": row["name"], **{f"{n}, ms": _time(row["timings"].get(n)) for n in names}}
    if ratio := speed_up(row, default=True):
        cells["Speed-up"] = f"{ratio:.3g}×"
    if ":" in (rival := best_peer(row) or ""):
        cells["Best rival"] = f"{rival}, {_time(row['timings'][rival])} ms"
        cells["Over it"] = f"{speed_up(row):.3g}×"
    if firsts := [t["first_call"] for t in row["timings"].values() if "first_call" in t]:
        cells["First call, s"] = " / ".join(f"{first['seconds']:.2f}" for first in firsts)
        cells["Compiler, MB"] = " / ".join(f"{first['bytes'] / 1e6:.0f}" for first in firsts)
    if "products" in row["profile"]:
        cells["Floor, ms"] = f"{row['profile']['products']:.3g}"
    for key, value in row["errors"].items():
        cells[key.capitalize()] = f"{value:.0f}" if value >= 1 else f"{value:.0e}"
    peaks = [row["timings"].get(name, {}).get("peak") for name in names]
    if any(peaks):
        copies = ["–" if peak is None else f"{peak / row['input_bytes']:.1f}" for peak in peaks]
        cells["Peak memory"] = " / ".join(copies)
    if row["warnings"]:
        cells["Warnings"] = "; ".join(row["warnings"])
    return cells


def markdown(rows: list[Measured]) -> str:
    """Peak memory is in copies of the input, in the order of the timed columns."""
    names = list(dict.fromkeys(name for row in rows for name in row["timings"]))
    names = [name for name in names if not name.startswith(("jax:", "torch:"))]
    cells = [_cells(row, names) for row in rows]
    header = list(dict.fromkeys(key for row in cells for key in row))
    lines = [
        header,
        ["---"] * len(header),
        *([row.get(key, "") for key in header] for row in cells),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot_speed_ups(axes: Any, rows: list[Measured]) -> None:
    rows = [row for row in reversed(rows) if speed_up(row)]
    for default, label in (True, "the default call of JAX or PyTorch"), (False, "the best rival"):
        places = [i + (0.2 if default else -0.2) for i in range(len(rows))]
        bars = axes.barh(places, [speed_up(row, default) for row in rows], 0.4, label=label)
        axes.bar_label(bars, fmt="%.3g×", padding=3, fontsize=7)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xscale="log", xlabel="speed-up over the peer")
    axes.set_xlim(0.5, 2 * max(speed_up(row, default=True) or 1 for row in rows))


def plot_scaling(axes: Any, rows: list[Measured]) -> None:
    sizes = [int(re.findall(r"(\d+)×", row["name"])[0]) for row in rows]
    for name in rows[0]["timings"]:
        label = 'alg="auto"' if name == OURS else f'alg="{name}"'
        axes.loglog(sizes, [row["timings"][name]["ms"] for row in rows], "o-", label=label)
    last = rows[-1]["timings"][OURS]["ms"]
    axes.loglog(sizes, [last * (n / sizes[-1]) ** 2 for n in sizes], "k:", label="∝ n²")
    axes.set(xlabel="n (svd_trunc, keep 64)", ylabel="value and gradient, ms")
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plots", type=Path, help="the folder for speed.png and scaling.png")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    print(results["machine"])
    for group, rows in results["groups"].items():
        print(f"\n{group}\n\n{markdown(rows)}")
    for group, draw, name in (
        ("table", plot_speed_ups, "speed"),
        ("scaling", plot_scaling, "scaling"),
    ):
        if args.plots and group in results["groups"]:
            from matplotlib.figure import Figure

            figure = Figure(figsize=(8, 5.5), layout="constrained")
            axes = figure.subplots()
            draw(axes, results["groups"][group])
            axes.set_title(results["machine"]["device"])
            axes.legend()
            figure.savefig(args.plots / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main()
