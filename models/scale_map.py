"""Scale the kinds, grids and ranks that the converter chose for one model to another model's shape.

python models/scale_map.py CHECKPOINT models/maps/default-0.5.json

Each block takes the choices of the block at the same relative depth. An MLP keeps its share of neurons.
A tile keeps its kind, its side of pivots and its share of the dense values, times one factor that brings
the whole to the checkpoint's keep.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

from shapes import LLAMA_3_8B, build_meta_model, layer_shapes

from blrinfer.formats.grid import Grid, spare_rank, tile_values
from blrinfer.formats.tlr import Tile, TLRLayout
from blrinfer.models.checkpoint.summary import inspect
from workbench.results import write_results


def scaled_tile(source: Tile, height: int, width: int, side: str, alignment: int, factor: float) -> tuple[int, int]:
    """Return the rank and the number of pivots of the tile at its new size."""
    if source.kind == "dense":
        return (width if side == "inner" else height,) * 2
    share = (math.prod(source.outer_shape) + math.prod(source.inner_shape)) / (source.height * source.width)
    pivoted = source.kind == "pivoted"
    choices = [(r, r - spare_rank(r, alignment) if pivoted else 0) for r in range(0, min(height, width), alignment)]
    choices = [choice for choice in choices if tile_values(height, width, *choice) < height * width]
    return min(choices, key=lambda choice: abs(tile_values(height, width, *choice) - factor * share * height * width))


def scaled(source: TLRLayout, shape: tuple[int, ...], factor: float) -> TLRLayout:
    heights, widths, alignment = Grid(*source.grid).over(*shape)
    tiles = [
        scaled_tile(tile, heights[tile.row], widths[tile.column], source.pivot_side, alignment, factor)
        for tile in source.tiles
    ]
    rows = [tiles[start : start + len(widths)] for start in range(0, len(tiles), len(widths))]
    ranks, pivots = (tuple(tuple(tile[part] for tile in row) for row in rows) for part in (0, 1))
    return TLRLayout(heights, widths, ranks, pivots, source.pivot_side, alignment)


def scale(found: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> tuple[list[dict[str, Any]], float]:
    """Return a row for each layer that changes, and the keep of the whole."""
    layers = {layer["name"].split(".", 1)[1]: layer for layer in found["layers"]}
    depth, new_depth = (1 + max(int(name.split(".")[0]) for name in names) for names in (layers, shapes))
    sources, pruned = {}, {}
    for name in shapes:
        block, rest = name.split(".", 1)
        layer = layers[f"{int((int(block) + 0.5) * depth / new_depth)}.{rest}"]
        sides = zip(shapes[name], layer["shape"], layer["source_shape"], strict=True)
        pruned[name] = tuple(round(side * kept / whole / 64) * 64 for side, kept, whole in sides)
        if layer["kind"] != "dense":
            sources[name] = TLRLayout.from_record(layer)
    total, low, high = sum(map(math.prod, shapes.values())), 0.5, 2.0
    for _ in range(12):
        factor = (low + high) / 2
        layouts = {name: scaled(source, pruned[name], factor) for name, source in sources.items()}
        keep = sum(layouts[n].values if n in layouts else math.prod(shape) for n, shape in pruned.items()) / total
        low, high = (low, factor) if keep > found["keep"] else (factor, high)
    changed = (name for name in shapes if name in layouts or pruned[name] != shapes[name])
    return [{"name": n, **(layouts[n].to_record() if n in layouts else {"shape": pruned[n]})} for n in changed], keep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", type=Path, default=LLAMA_3_8B)
    args = parser.parse_args()
    found = inspect(args.checkpoint)
    rows, keep = scale(found, layer_shapes(build_meta_model(args.shape)))
    head = {"source": found["report"]["source"], "shape": args.shape.stem, "keep": round(keep, 4)}
    write_results(args.out, head, rows)


if __name__ == "__main__":
    main()
