"""A heat map of the ranks in a checkpoint: a row for each block, and a cell for each tile."""

import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blrinfer.errors import BlrinferError

_MAX_LABELS = 4  # in one layer's cell


def _tiles(layer: Mapping[str, Any]) -> Iterator[tuple[float, str]]:
    """Yield each tile's rank as a fraction of its full rank, and its label."""
    if layer["kind"] == "dense":
        yield 1.0, ""
    elif layer["kind"] == "blast":
        yield layer["rank"] / min(layer["shape"]), str(layer["rank"])
    else:
        for height, ranks in zip(layer["heights"], layer["ranks"], strict=True):
            for width, rank in zip(layer["widths"], ranks, strict=True):
                fraction = min(1.0, rank / min(height, width))
                yield fraction, str(rank) if fraction < 1 else ""


def draw_ranks(summary: Mapping[str, Any], path: Path) -> None:
    """Save the heat map to a file. The empty part of a cell stands for an MLP's pruned neurons."""
    if find_spec("matplotlib") is None:
        raise BlrinferError("--plot needs matplotlib: pip install 'blrinfer[plot]'")
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    cells = []
    for layer in summary["layers"]:
        inside = re.fullmatch(r".*?\b(\d+)\.(.+)", layer["name"])
        cells.append((int(inside[1]), inside[2], layer) if inside else (0, layer["name"], layer))
    rows, columns = sorted({cell[0] for cell in cells}), list(dict.fromkeys(cell[1] for cell in cells))
    figure = Figure((min(40, 2 + 1.1 * len(columns)), min(40, 2.2 + 0.17 * len(rows))), layout="constrained")
    axes, boxes, fractions = figure.subplots(), [], []
    for block, name, layer in cells:
        tiles, top = list(_tiles(layer)), rows.index(block) - 0.45
        kept = min(now / before for now, before in zip(layer["shape"], layer["source_shape"], strict=True))
        step = 0.94 * kept / len(tiles)
        for number, (fraction, label) in enumerate(tiles):
            left = columns.index(name) - 0.47 + number * step
            boxes.append([(left, top), (left + step, top), (left + step, top + 0.9), (left, top + 0.9)])
            fractions.append(fraction)
            if len(tiles) <= _MAX_LABELS:
                colour = "black" if fraction > 0.55 else "white"
                axes.text(left + step / 2, top + 0.5, label, ha="center", va="center", size=6, color=colour)
    collection = PolyCollection(boxes, array=fractions, clim=(0, 1), edgecolors="white", linewidths=0.4)
    axes.add_collection(collection)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5), ylabel="block")
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(range(0, len(rows), step := max(1, len(rows) // 10)), map(str, rows[::step]))
    axes.set_title(
        f"Ranks of tiles at keep {summary['keep']:.2f} and {summary['bits']:.2f} bits. A gap is pruned neurons"
    )
    figure.colorbar(collection, label="rank over full rank; 1 is dense", aspect=40)
    try:
        figure.savefig(path, dpi=100)
    except (ValueError, OSError) as error:
        raise BlrinferError(f"cannot write {path}: {error}") from None
