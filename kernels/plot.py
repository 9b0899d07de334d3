"""Plot the layer benchmarks' results: speed-up against tokens, and the rooflines.

python kernels/plot.py
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"


def plot_sweep(rows: list[dict[str, Any]], path: Path) -> None:
    grids, layers = (list(dict.fromkeys(row[field] for row in rows)) for field in ("grid", "layer"))
    figure = Figure((4.2 * len(layers), 3.8), layout="constrained")
    for layer, axes in zip(layers, figure.subplots(1, len(layers), sharey=True), strict=True):
        for grid in grids:
            own = [row for row in rows if (row["grid"], row["layer"]) == (grid, layer)]
            gains = [row["microseconds"]["dense"] / row["microseconds"]["auto"] for row in own]
            axes.plot([row["tokens"] for row in own], gains, ".-", label=grid)
        axes.axhline(1, color="black", linestyle=":")
        axes.set(title=layer, xlabel="tokens", ylabel="speed-up over dense", xscale="log")
        axes.label_outer()
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def _roofline(results: dict[str, Any]) -> Any:
    """Axes with the ceilings drawn."""
    axes = Figure((6.4, 4.4), layout="constrained").subplots()
    peak, bandwidth = results["operations_per_second"] / 1e12, results["bytes_per_second"] / 1e12
    axes.plot([0.5, peak / bandwidth, 4000], [0.5 * bandwidth, peak, peak], "k", label="measured ceilings")
    axes.set(xscale="log", yscale="log", xlabel="operations a byte, intermediate included", ylabel="TFLOP/s")
    return axes


def plot_roofline(results: dict[str, Any], path: Path) -> None:
    axes, rows = _roofline(results), results["rows"]
    for grid in dict.fromkeys(row["grid"] for row in rows):
        own = [row for row in rows if row["grid"] == grid]
        rates = [row["operations"] / row["microseconds"]["auto"] / 1e6 for row in own]
        share = statistics.median(row["bound_microseconds"] / row["microseconds"]["auto"] for row in own)
        intensity = [row["operations"] / row["bytes"] for row in own]
        axes.plot(intensity, rates, ".", label=f"{grid}, median {share:.0%} of the bound")
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def plot_structures(results: dict[str, Any], path: Path) -> None:
    axes, layers = _roofline(results), [row["methods"] for row in results["rows"]]
    names = list(dict.fromkeys(name for layer in layers for name in layer))
    structures = list(dict.fromkeys(name.split(",")[0] for name in names))
    for name in names:
        own = [layer[name] for layer in layers if name in layer]
        points = [(one["operations"] / one["bytes"], one["operations"] / one["microseconds"] / 1e6) for one in own]
        style = {"color": f"C{structures.index(name.split(',')[0])}", "label": name, "markersize": 4}
        axes.plot(*zip(*points, strict=True), "x" if name.endswith("plain") else "o", **style)
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of the benchmarks' files")
    folder = parser.parse_args().results
    plot_sweep(json.loads((folder / "sweep.json").read_text())["rows"], folder / "sweep.png")
    plot_roofline(json.loads((folder / "layers.json").read_text()), folder / "roofline.png")
    plot_structures(json.loads((folder / "structures.json").read_text()), folder / "structures.png")


if __name__ == "__main__":
    main()
