"""Time one forward pass of five whole models in every structure, with random weights and the shipped recipes.

python models/structures_bench.py --out models/results/structures.json

On a GPU each pass is a CUDA graph. Low rank and TLR, in four strips, have the ranks of BLAST's recipe.
"""

import argparse
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
import transformers
from torch import nn

from blrinfer.converters.recipe import Recipe
from blrinfer.eval.timing import time_in_turn
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.grid import Grid
from blrinfer.models.checkpoint.summary import summarize
from blrinfer.models.devices import pick_device
from blrinfer.models.examples import float_outputs
from blrinfer.models.layers import base_of, bias_of, copy_module, replace_layer, shape_of, target_layers, tensor_bytes
from blrinfer.models.linear import CompressedLinear
from workbench.graphs import captured
from workbench.results import machine, write_results
from workbench.synthetic import monarch_layout, random_weight, varied_layout

RECIPES = Path(__file__).parents[1] / "converters" / "recipes"
MODELS = ("gpt2", "vit-b", "llama-3.2-1b", "llama-7b", "dit-xl-2")
DTYPE = torch.bfloat16
_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}


def dense_model(name: str) -> tuple[nn.Module, dict[str, Any]]:
    """Return the model and its inputs. The default configs are those of GPT2-S, ViT-B, Llama-7B and DiT-XL/2."""
    if name == "dit-xl-2":
        from diffusers import DiTTransformer2DModel

        steps, latents = torch.randint(1000, (64,)), torch.randn(64, 4, 32, 32, dtype=DTYPE)
        inputs = {"hidden_states": latents, "timestep": steps, "class_labels": steps}
        return nn.Module.to(DiTTransformer2DModel(out_channels=8), DTYPE), inputs
    if name == "vit-b":
        config = transformers.ViTConfig(num_labels=1000)
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224, dtype=DTYPE)}
        return transformers.AutoModelForImageClassification.from_config(config, dtype=DTYPE), inputs
    config = {
        "gpt2": transformers.GPT2Config(),
        "llama-7b": transformers.LlamaConfig(),
        "llama-3.2-1b": transformers.LlamaConfig(**_LLAMA_1B, vocab_size=128256, tie_word_embeddings=True),
    }[name]
    inputs = {"input_ids": torch.randint(1000, (1, 384 if name == "gpt2" else 1024)), "logits_to_keep": 1}
    return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE), inputs


def compressed(dense: nn.Module, recipe: Recipe, structure: str, device: torch.device) -> nn.Module:
    model, blocks = copy_module(dense), Grid.parse(recipe.grid).rows
    recipe.check(target_layers(model))
    for name, layer in target_layers(model).items():
        (height, width), rank, bias = shape_of(layer), recipe.rank_of(name), bias_of(layer)
        if rank is None:
            continue
        if structure == "blast":
            layout = BlastLayout(blocks, blocks, height // blocks, width // blocks, rank)
            new = CompressedLinear(random_weight(layout, DTYPE, device), bias)
        elif structure == "tlr":
            strips = varied_layout(height, width, Grid(4, strips=True), rank * (height + width) / (height * width))
            new = CompressedLinear(random_weight(strips, DTYPE, device), bias)
        else:
            equal = monarch_layout(height, width, 1 if structure == "lowrank" else blocks, rank, structure == "monarch")
            new = CompressedLinear(random_weight(equal, DTYPE, device), bias)
        replace_layer(base_of(model), name, new)
    return model


def measure(name: str, device: torch.device) -> list[dict[str, Any]]:
    with device:
        dense, inputs = dense_model(name)
    models = {"dense": dense.eval().to(device)}
    for structure in ("lowrank", "tlr", "monarch", "blast"):
        if (path := RECIPES / f"{name}-{'monarch' if structure == 'monarch' else 'blast'}.toml").exists():
            models[structure] = compressed(dense, Recipe.read(path), structure, device)
    calls = {structure: partial(model, **inputs) for structure, model in models.items()}
    for structure, call in calls.items():
        if not float_outputs(call())[0].isfinite().all():
            raise RuntimeError(f"{name} in {structure} gives values that are not finite")
    timed = {structure: captured([call]) if device.type == "cuda" else call for structure, call in calls.items()}
    return [
        {
            "model": name,
            "structure": structure,
            "keep": round(summarize(models[structure])["keep"], 4),
            "bytes": tensor_bytes(models[structure]),
            "milliseconds": round(1e3 * seconds, 3),
        }
        for structure, seconds in time_in_turn(timed, device, rounds=7).items()
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="", help=f"a pattern for {', '.join(MODELS)}")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    device, rows = pick_device(args.device), []
    for name in (name for name in MODELS if re.search(args.models, name)):
        torch.cuda.empty_cache()  # a graph cannot use what the allocator has kept of the model before
        rows += (found := measure(name, device))
        for row in found:
            gain, size = found[0]["milliseconds"] / row["milliseconds"], row["bytes"] / found[0]["bytes"]
            print(f"{name:14}{row['structure']:9}{row['milliseconds']:9.2f} ms {gain:5.2f}x, {size:.0%} of the bytes")
        if args.out:
            write_results(args.out, machine() | {"device": device.type}, rows)


if __name__ == "__main__":
    main()
