"""Models of a real shape with random weights: dense, trellis coded, on one grid, or laid out by a map."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from blrinfer.formats.codecs import FLOAT
from blrinfer.formats.grid import Grid
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.integrations.transformers.plugin import publishable
from blrinfer.models.checkpoint.schema import FORMAT_VERSION, BlrinferConfig, layer_records
from blrinfer.models.joining import join_layers
from blrinfer.models.layers import dense_layers, find_blocks, replace_layer, resize, weight_of
from blrinfer.models.linear import CompressedLinear
from workbench.synthetic import random_weight, rotated_layout, varied_layout

HERE = Path(__file__).parent
LLAMA_3_8B = HERE / "llama-3-8b.json"


def build_meta_model(shape: Path) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(shape.read_text())), dtype="bfloat16")


def layer_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Return each linear layer's shape, by its name within the list of blocks, as in 0.mlp.up_proj."""
    return {name: tuple(weight_of(layer).shape) for name, layer in dense_layers(find_blocks(model)[1]).items()}


def layouts_of(model: Any, variant: str) -> dict[str, TLRLayout | list[int]]:
    """Return the layout of each layer that changes. A dense layer of a pruned MLP has only its shape."""
    if variant == "dense":
        return {}
    if (path := HERE / "maps" / f"{variant}.json").exists():
        rows = json.loads(path.read_text())["rows"]
        return {row["name"]: row.get("shape") or TLRLayout.from_record(row) for row in rows}
    shapes = layer_shapes(model).items()
    return {name: varied_layout(*shape, Grid.parse(variant), 0.5, seed=n) for n, (name, shape) in enumerate(shapes)}


def coded_layouts(model: Any, bits: int, keep: float) -> dict[str, tuple[RotatedLayout, Trellis]]:
    """Return each layer's layout and codec.

    Half of the tiles have the rate that gives `bits` for each dense weight, and a quarter each one bit more and less.
    """
    rate, found = round(bits / keep), {}
    steps = defaultdict[tuple[int, ...], Iterator[int]](lambda: cycle((0, 1, 0, -1)))
    for seed, (name, (height, width)) in enumerate(layer_shapes(model).items()):
        layout = rotated_layout(height, width, model.config.hidden_size, keep, seed)
        rates = tuple(tuple(rank and rate + next(steps[height, width]) for rank in row) for row in layout.ranks)
        found[name] = layout, Trellis(bits=rates, activations="int8")
    return found


def build(shape: Path, variant: str, device: torch.device) -> Any:
    """Return a random model. `variant` is dense, bits-B, bits-B-keep-K, a grid at keep 0.5, or a file in maps/."""
    model, forms = build_meta_model(shape), dict[str, Any]()
    blocks, scales = find_blocks(model)[1], {}
    if coded := re.fullmatch(r"bits-(\d)(?:-keep-([\d.]+))?", variant):
        forms = coded_layouts(model, int(coded[1]), float(coded[2] or 1))
    else:
        for name, layout in layouts_of(model, variant).items():
            if isinstance(layout, TLRLayout):
                forms[name] = layout, FLOAT
            else:
                resize(blocks.get_submodule(name), *layout)
    for name in forms:
        resize(blocks.get_submodule(name), 1, 1)
    model.to_empty(device=device).init_weights()
    for name, (layout, codec) in forms.items():
        weight = random_weight(layout, torch.bfloat16, device, codec)
        if (own := weight.tensors.get("input_scales")) is not None:
            # Layers that read one input share its scales, as the converter's do, and can therefore be joined.
            own.copy_(scales.setdefault(len(own), own))
        replace_layer(blocks, name, CompressedLinear(weight, None))
    return join_layers(model.eval())


def save_built(model: Any, folder: Path) -> None:
    """Save a model that `build` gave, with no pruned MLP, as a checkpoint."""
    records = {"layers": layer_records(model), "reordered": {}, "report": {}}
    model.config.quantization_config = BlrinferConfig(format_version=FORMAT_VERSION, **records)
    publishable(model).save_pretrained(folder)
