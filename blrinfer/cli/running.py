"""The commands that generate text from a checkpoint and list its layers."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from blrinfer.cli.options import Adapter, Device, Images, Json, Model, SamplingSeed, Trust
from blrinfer.cli.printing import activation_row, running_rows, table, write
from blrinfer.errors import BlrinferError
from blrinfer.sizes import size


def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue, or with --chat the user's message.")],
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 128,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    image: Images = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: SamplingSeed = None,
    adapter: Adapter = None,
    device: Device = None,
    _: Trust = False,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    if not 0 <= temperature < math.inf:
        raise BlrinferError(f"--temperature must be 0 or more, and {temperature:g} was given")
    import torch

    from blrinfer.data.images import read_image
    from blrinfer.integrations.peft.adapters import with_adapter
    from blrinfer.models.checkpoint.load import load_processor, load_to_run, load_tokenizer
    from blrinfer.models.devices import pick_device
    from blrinfer.models.generation import completion, prompts
    from blrinfer.models.memory import expand_segments

    target, tokenizer = pick_device(device), load_tokenizer(model)
    if image:
        inputs = prompts.image_prompt(load_processor(model), prompt, [read_image(own.expanduser()) for own in image])
    else:
        inputs = {"input_ids": prompts.prompt_tokens(tokenizer, prompt, chat)}
    expand_segments(target)
    loaded = with_adapter(load_to_run(model, target), adapter)
    if seed is not None:
        torch.manual_seed(seed)
    completion.stream(loaded, tokenizer, inputs.pop("input_ids"), max_new_tokens, temperature, write, **inputs)
    print()


def _listed(tiles: list[list[float]]) -> str:
    """Format a table with a number for each tile: all of a few, or else their range."""
    numbers = [number for row in tiles for number in row]
    return " ".join(map(str, numbers)) if len(numbers) <= 4 else f"{min(numbers)} to {max(numbers)}"


def _layer_row(layer: dict[str, Any]) -> tuple[str, ...]:
    shares = (f"{layer['keep']:.3f}", f"{layer['bits_per_weight']:.2f}")
    storage = layer.get("storage", "float") + (f" {_listed(layer['bits'])}" if "bits" in layer else "")
    storage += ", int8 inputs" * (layer.get("activations") == "int8")
    head = (layer["name"], "x".join(map(str, layer["shape"])), *shares, storage)
    if layer["kind"] == "dense":
        return (*head, "dense", "", "")
    tiles = ", ".join(f"{count} {kind}" for kind, count in layer["tiles"].items())
    return (*head, "x".join(map(str, layer["grid"])), tiles, _listed(layer["ranks"]))


def inspect(
    model: Model,
    as_json: Json = False,
    plot: Annotated[Path | None, Option(help="Draw the tiles' ranks into this file, such as ranks.png.")] = None,
    verify: Annotated[bool, Option("--verify", help="Read every tensor, and compare its checksum.")] = False,
    context: Annotated[
        int | None, Option(min=1, help="The tokens to count GPU memory for. Default: those of --fit-gpu, or 8192.")
    ] = None,
    _: Trust = False,
) -> None:
    """Check a checkpoint, and list each layer's bits, grid and ranks."""
    from blrinfer.eval.plot import draw_ranks
    from blrinfer.models.checkpoint.summary import inspect_source

    summary = inspect_source(model, verify, context)
    if plot:
        draw_ranks(summary, plot)
    if as_json:
        print(json.dumps(summary))
        return
    columns = ("Layer", "Out x in", "Keep", "Bits", "Storage", "Grid", "Tiles", "Ranks")
    table([columns, *map(_layer_row, summary["layers"])])
    print()
    table(
        [
            ("Source", summary["report"].get("source") or "not recorded"),
            ("Keep", f"{summary['keep']:.4f} ({summary['values']:,} of {summary['dense_values']:,} values)"),
            ("Bits", f"{summary['bits']:.3f} for each of those weights"),
            activation_row(summary),
            ("Embeddings", summary["embeddings"]),
            ("Size", f"{size(summary['bytes'])} in {summary['dtype']}"),
            *running_rows(summary["running"]),
            ("Format version", summary["format_version"]),
            *([("Checksums", f"all {summary['verified_tensors']} agree")] if verify else []),
        ]
    )
