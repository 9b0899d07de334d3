"""Models of a real shape with random weights: dense, on one grid, or laid out by a map."""

import json
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from blrinfer.formats.grid import Grid, rotation_for
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.models.checkpoint.schema import FORMAT_VERSION, BlrinferConfig, layer_records
from blrinfer.models.layers import dense_layers, find_blocks, replace_layer, resize, weight_of
from blrinfer.models.linear import CompressedLinear
from workbench.synthetic import random_weight, varied_layout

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


def build(shape: Path, variant: str, device: torch.device) -> Any:
    """Return a random model. `variant` is dense, a grid for every layer at keep 0.5, or a file's name in maps/."""
    model = build_meta_model(shape)
    blocks, layouts = find_blocks(model)[1], layouts_of(model, variant)
    for name, layout in layouts.items():
        resize(blocks.get_submodule(name), *((1, 1) if isinstance(layout, TLRLayout) else layout))
    model.to_empty(device=device).init_weights()
    for name, layout in layouts.items():
        if isinstance(layout, TLRLayout):
            replace_layer(blocks, name, CompressedLinear(random_weight(layout, torch.bfloat16, device), None))
    return model.eval()


def build_trellis(shape: Path, bits: int) -> Any:
    """Return a random model on the host, ready to be saved, in which each layer is one dense tile of trellis codes."""
    model = build_meta_model(shape)
    blocks, shapes, scales = find_blocks(model)[1], layer_shapes(model), {}
    for name in shapes:
        resize(blocks.get_submodule(name), 1, 1)
    model.to_empty(device="cpu").init_weights()
    for name, (height, width) in shapes.items():
        tile = RotatedLayout((height,), (width,), *[((width,),)] * 2, alignment=64, rotation=rotation_for(width))
        weight = random_weight(tile, torch.bfloat16, "cpu", Trellis(bits=((bits,),)))
        # Layers that read one input share its scales, as the converter's do, and can therefore be joined.
        weight.tensors["input_scales"].copy_(scales.setdefault(width, weight.tensors["input_scales"]))
        replace_layer(blocks, name, CompressedLinear(weight, None))
    records = {"layers": layer_records(model), "reordered": {}, "report": {}}
    model.config.quantization_config = BlrinferConfig(format_version=FORMAT_VERSION, **records)
    return model.eval()
