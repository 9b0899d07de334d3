"""Load, prefill, generate and evaluate a checkpoint of a real shape under a cap on GPU memory.

python models/capped_bench.py --map default-0.5 --cap 8GiB
python models/capped_bench.py --map default-0.8 --cap 8GiB --max-size 6GB
python models/capped_bench.py --shape models/qwen3-14b.json --fit-gpu 12GB --tokens 8192

The codes are random, in int8. With --max-size the largest layers are in int4, until the files fit. With --fit-gpu they
are trellis codes of the size that `compress` gives for that card, the cap is what the CUDA context leaves of it, and
the tokens include those that are generated.
"""

import argparse
import gc
import json
import math
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from shapes import LLAMA_3_8B, build_meta_model, coded_layouts, layer_shapes, layouts_of
from torch import Tensor

from blrinfer.converters.config import Config
from blrinfer.converters.methods.embeddings import embedding_storage
from blrinfer.converters.resources import bytes_for_layers, fitting_gpu
from blrinfer.eval.perplexity import measure
from blrinfer.eval.speed import prefill, random_tokens
from blrinfer.formats.codecs import CODECS
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import BITS, panel_bytes
from blrinfer.formats.weight import Weight
from blrinfer.models.checkpoint.extras import Extras
from blrinfer.models.checkpoint.load import load_to_run
from blrinfer.models.checkpoint.save import save_streamed
from blrinfer.models.checkpoint.schema import FORMAT_VERSION, BlrinferConfig, apply_records
from blrinfer.models.devices import pick_device
from blrinfer.models.embeddings import swap_embeddings
from blrinfer.models.experts import experts_in, split_experts
from blrinfer.models.footprint import CUDA_CONTEXT_BYTES, running_memory
from blrinfer.models.generation.completion import generate
from blrinfer.models.layers import tensor_bytes
from blrinfer.models.memory import expand_segments
from blrinfer.models.streaming import StreamedModel, named_tensors
from blrinfer.sizes import parse_size
from workbench.results import machine
from workbench.synthetic import one_word_tokenizer

GENERATED = 32
HEADERS = 2**22  # bytes, with the norms, the config and the tokenizer


def records_of(model: Any, variant: str, most_bytes: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the records of the layers and of the MLPs. A layer that the map leaves dense is one dense tile."""
    layouts = {}
    for name, found in (layer_shapes(model) | layouts_of(model, variant)).items():
        dense = not isinstance(found, TLRLayout)
        layouts[name] = TLRLayout(*zip(found), *[((found[1],),)] * 2, alignment=64) if dense else found
    wide, narrow = CODECS["int8"].bytes_per_value(2), CODECS["int4"].bytes_per_value(2)
    size = HEADERS + 2 * model.get_input_embeddings().weight.numel() + wide * sum(x.values for x in layouts.values())
    layers, mlps = {}, {}
    for name, layout in sorted(layouts.items(), key=lambda pair: -pair[1].values):
        storage = "int4" if size > most_bytes else "int8"
        size -= layout.values * (wide - narrow) * (storage == "int4")
        layers[f"layers.{name}"] = {"kind": "tlr", "storage": storage, **layout.to_record()}
        if name.endswith("down_proj"):
            producers = [f"layers.{name}".replace("down", other) for other in ("gate", "up")]
            mlps[f"layers.{name}"] = {"producers": producers, "neurons": layout.shape[1]}
    return layers, mlps


def fitted_records(model: Any, config: Config) -> dict[str, Any]:
    """Return the records of trellis-coded layers that fill the config's size, at the two rates nearest to its mean."""
    forms, layers, left = coded_layouts(model, 3, 1), {}, bytes_for_layers(model, 0, config)
    left -= sum(2 * sum(layout.shape) for layout, _ in forms.values())  # the scales
    weights = sum(layout.values for layout, _ in forms.values())
    for name, (layout, codec) in forms.items():
        rate = min(max(BITS), round(8 * left / weights))
        rate -= rate * layout.values > 8 * left
        left -= sum(panel_bytes(tile.height, tile.width, rate) for tile in layout.tiles)
        weights -= layout.values
        codec = replace(codec, bits=tuple((rate,) * len(row) for row in layout.ranks))
        layers[f"layers.{name}"] = Weight(layout, codec, ()).to_record()
    return layers


def random_like(name: str, tensor: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))  # saving reads a tensor again, to check it
    if tensor.dtype == torch.int32:
        return torch.arange(len(tensor), dtype=torch.int32)
    if tensor.is_floating_point() and name.endswith("gate.weight"):  # a router
        return torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator) / math.sqrt(tensor.shape[1])
    if tensor.is_floating_point():
        return torch.full(tensor.shape, 2e-4 if name.endswith("scales") else 1.0, dtype=tensor.dtype)
    words = torch.empty(-(-tensor.nbytes // 8), dtype=torch.int64)  # eight bytes to a draw
    return words.random_(-(2**63), None, generator=generator).view(tensor.dtype)[: tensor.numel()].view(tensor.shape)


def write_checkpoint(args: argparse.Namespace, folder: Path) -> None:
    model = build_meta_model(args.shape)
    split_experts(model)
    if args.fit_gpu:
        config = fitting_gpu(model, Config(1.0, fit_gpu=parse_size(args.fit_gpu, "--fit-gpu"), context=args.tokens))
        layers, mlps, storage = fitted_records(model, config), dict[str, Any](), embedding_storage(model, config)
    else:
        layers, mlps = records_of(model, args.map, parse_size(args.max_size, "--max-size") or math.inf)
        storage = "int8"
    apply_records(model, layers, mlps)
    if storage != "float":
        swap_embeddings(model, storage)
    print(json.dumps({"embeddings": storage, "forecast": running_memory(model, tensor_bytes(model), args.tokens)}))
    forms = {"embeddings": storage, "experts": "split" if experts_in(model) else "stacked"}
    model.config.quantization_config = BlrinferConfig(
        format_version=FORMAT_VERSION, layers=layers, reordered=mlps, report={}, **forms
    )
    tensors = named_tensors(model)
    save_streamed(
        StreamedModel(model, lambda name: random_like(name, tensors[name])),
        Extras(preprocessor=one_word_tokenizer()),
        "",
        folder,
        False,
    )


def step(name: str, device: torch.device, call: Callable[[], Any]) -> Any:
    """Run the call, and print its time, compilation included, and the allocator's peak."""
    start, on_gpu = time.monotonic(), device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    result = call()
    if on_gpu:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_reserved() if on_gpu else None
    print(json.dumps({"step": name, "seconds": round(time.monotonic() - start, 1), "peak_bytes": peak}), flush=True)
    return result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--map", default="default-0.5", help="a file in maps/, or a grid at keep 0.5")
    parser.add_argument("--cap", default="8GiB")
    parser.add_argument("--max-size")
    parser.add_argument("--fit-gpu", help="a card's size, in place of the three flags above")
    parser.add_argument("--shape", type=Path, default=LLAMA_3_8B)
    parser.add_argument("--tokens", type=int, default=4096)
    args, device = parser.parse_args(), pick_device(None)
    cap = parse_size(args.fit_gpu, "--fit-gpu") - CUDA_CONTEXT_BYTES if args.fit_gpu else parse_size(args.cap, "--cap")
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(args, folder := Path(scratch) / "model")
        print(json.dumps(machine() | {"bytes": sum(file.stat().st_size for file in folder.iterdir())}), flush=True)
        expand_segments(device)  # as `blrinfer generate` does
        model = step("load", device, partial(load_to_run, folder, device))
        if not step("prefill", device, prefill(model, args.tokens)).isfinite().all():
            raise RuntimeError("the logits are not finite")
        prompt = random_tokens(model, args.tokens - GENERATED * bool(args.fit_gpu))
        step("generate", device, partial(generate, model, prompt, GENERATED, min_new_tokens=GENERATED, do_sample=False))
        if args.fit_gpu:
            return
        del model
        gc.collect()
        (text := Path(scratch) / "text.txt").write_text("word " * 2 * args.tokens)
        step("eval", device, partial(measure, str(folder), str(text)))


if __name__ == "__main__":
    main()
