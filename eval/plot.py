"""The study's plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter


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
                (lines[method],) = axes.plot(*zip(*own, strict=True), "o-", color=f"C{colour}", markersize=4)
        axes.set(title=model.split("/")[1], xlabel="keep", ylabel="WikiText-2 perplexity", yscale="log")
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 3, 5)),
            major_formatter=ScalarFormatter(),
            minor_formatter=NullFormatter(),
        )
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
