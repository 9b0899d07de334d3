"""The studies' plots."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_LONE_POINT = {"marker": "x", "linestyle": "none", "markersize": 9, "zorder": 3}  # shows over another method's dot


def _label(axes: Any, **labels: str) -> None:
    axes.set(**labels, ylabel="WikiText-2 perplexity")
    axes.grid(alpha=0.3)


def _cut_off(axes: Any, rows: list[dict[str, Any]], across: str, colours: dict[str, str]) -> None:
    """A ruined model would squeeze all the others together, so its figure stands at the top edge."""
    found = [row["perplexity"] for row in rows]
    axes.set(ylim=(0.95 * min(found), top := min(2.6 * min(found), 1.1 * max(found))))
    for row in (row for row in rows if row["perplexity"] > top):
        style = {"color": colours[row["method"]], "ha": "center", "va": "top"}
        axes.text(row[across], 0.99 * top, f"↑ {row['perplexity']:.0f}", **style)


def plot_sizes(rows: list[dict[str, Any]], model: str, path: Path) -> None:
    axes = Figure((6.4, 4.4), layout="constrained").subplots()
    colours = {method: f"C{n}" for n, method in enumerate(dict.fromkeys(row["method"] for row in rows))}
    for method, colour in colours.items():
        own = sorted((row["bits"], row["perplexity"]) for row in rows if row["method"] == method)
        if method == "dense":
            axes.axhline(own[0][1], color="black", linestyle=":", label=method)
        else:
            axes.plot(*zip(*own, strict=True), "o-", color=colour, label=method, markersize=5)
    _label(axes, title=model, xlabel="bits a weight in the blocks' linear layers")
    _cut_off(axes, rows, "bits", colours)
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    models, methods = (list(dict.fromkeys(row[field] for row in rows)) for field in ("model", "method"))
    figure = Figure((4.2 * len(models), 4.6), layout="constrained")
    lines, colours = {}, {method: f"C{n}" for n, method in enumerate(methods)}
    for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        for method, colour in colours.items():
            own = [(row["keep"], row["perplexity"]) for row in rows if (row["model"], row["method"]) == (model, method)]
            if own and method == "dense":
                lines[method] = axes.axhline(own[0][1], color="black", linestyle=":")
            elif own:
                mark = {"marker": "o"} if len(own) > 1 else _LONE_POINT
                (lines[method],) = axes.plot(*zip(*own, strict=True), **mark, color=colour)
        _label(axes, title=model.split("/")[1], xlabel="keep")
        _cut_off(axes, [row for row in rows if row["model"] == model], "keep", colours)
        axes.set(xlim=(0.46, 0.84))
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
