"""The studies' plots."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

_LONE_POINT = {"marker": "x", "linestyle": "none", "markersize": 9, "zorder": 3}  # shows over another method's dot


def _label(axes: Any, **labels: str) -> None:
    axes.set(**labels, ylabel="WikiText-2 perplexity", yscale="log")
    ticks = {"major_locator": LogLocator(subs=(1, 2, 3, 5)), "major_formatter": ScalarFormatter()}
    axes.yaxis.set(**ticks, minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)


def plot_sizes(rows: list[dict[str, Any]], model: str, path: Path) -> None:
    axes = Figure((6.4, 4.4), layout="constrained").subplots()
    for method in dict.fromkeys(row["method"] for row in rows):
        own = sorted((row["bits"], row["perplexity"]) for row in rows if row["method"] == method)
        if method == "dense":
            axes.axhline(own[0][1], color="black", linestyle=":", label=method)
        else:
            axes.plot(*zip(*own, strict=True), "o-", label=method, markersize=5)
    _label(axes, title=model, xlabel="bits a weight in the blocks' linear layers")
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    models, methods = (list(dict.fromkeys(row[field] for row in rows)) for field in ("model", "method"))
    figure = Figure((4.2 * len(models), 4.6), layout="constrained")
    lines = {}
    for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        for colour, method in enumerate(methods):
            own = [(row["keep"], row["perplexity"]) for row in rows if (row["model"], row["method"]) == (model, method)]
            if own and method == "dense":
                lines[method] = axes.axhline(own[0][1], color="black", linestyle=":")
            elif own:
                mark = {"marker": "o"} if len(own) > 1 else _LONE_POINT
                (lines[method],) = axes.plot(*zip(*own, strict=True), **mark, color=f"C{colour}")
        _label(axes, title=model.split("/")[1], xlabel="keep")
        # A ruined model would squeeze all the others together, so its figure stands at the top edge.
        found = [row for row in rows if row["model"] == model]
        least = min(row["perplexity"] for row in found)
        axes.set(yscale="linear", ylim=(0.95 * least, top := 2.6 * least), xlim=(0.46, 0.84))
        for row in (row for row in found if row["perplexity"] > top):
            style = {"color": f"C{methods.index(row['method'])}", "ha": "center", "va": "top"}
            axes.text(row["keep"], 0.99 * top, f"↑ {row['perplexity']:.0f}", **style)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
