"""Steps of recovery or of LoRA on a checkpoint of a real shape, with random codes, under a cap on GPU memory.

python models/training_bench.py recover --cap 11GiB
python models/training_bench.py lora --cap 11GiB

The LoRA step is then timed without the cap, in turn with the same step on bitsandbytes' NF4.
"""

import argparse
import gc
import json
import math
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from capped_bench import step
from shapes import LLAMA_3_8B, build, build_meta_model, save_built
from torch import Tensor

import blrinfer
from blrinfer.eval.timing import time_in_turn
from blrinfer.models.devices import pick_device
from blrinfer.models.layers import dense_layers, find_blocks
from blrinfer.sizes import parse_size
from workbench.results import machine
from workbench.synthetic import one_word_tokenizer

RECOVERY_STEPS = 2


def random_teacher(shape: Path, device: torch.device) -> Any:
    """Return a dense model on the host. Its parameters of one shape share memory, and each is read as if it did not."""
    model, values = build_meta_model(shape), dict[torch.Size, Tensor]()
    for own in model.parameters():
        if own.shape not in values:
            new = torch.ones_like(own, device=device)
            values[own.shape] = (new.normal_(std=0.02) if own.dim() > 1 else new).cpu()
    model.load_state_dict({name: values[own.shape] for name, own in model.named_parameters()}, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model.eval()


def nf4_model(shape: Path, device: torch.device) -> Any:
    """Return a random model with bitsandbytes' layers, at transformers' default of no second quantization."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    blocks = find_blocks(model := build_meta_model(shape))[1]
    shapes = {name: layer.weight.shape for name, layer in dense_layers(blocks).items()}
    for name in shapes:
        blocks.set_submodule(name, torch.nn.Identity())
    model.to_empty(device=device).init_weights()
    for name, (height, width) in shapes.items():
        layer = Linear4bit(width, height, False, torch.bfloat16, False, "nf4", device="meta")
        values = torch.randn(height, width, dtype=torch.bfloat16, device=device) / math.sqrt(width)
        layer.weight = Params4bit(values, False, compress_statistics=False, quant_type="nf4", module=layer).to(device)
        blocks.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    return model


def lora_step(model: Any, tokens: int) -> Callable[[], Tensor]:
    """Return a function that takes one step of AdamW with gradient checkpointing, and returns the loss."""
    import peft

    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 1e-4, fused=True)
    window = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)

    def call() -> Tensor:
        with torch.autocast(window.device.type, torch.bfloat16):
            loss = model(input_ids=window, labels=window, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return call


def recover(args: argparse.Namespace, folder: Path, device: torch.device) -> None:
    (text := folder.with_name("text.txt")).write_text("word " * 4 * args.tokens)
    options = {"calibration": text, "tokenizer": one_word_tokenizer(), "samples": 0, "seq_len": args.tokens}
    call = partial(blrinfer.recover, folder, random_teacher(args.shape, device), **options, max_gpu_memory=args.cap)
    model = step("recover", device, partial(call, steps=RECOVERY_STEPS, batch_size=1))
    print(json.dumps(model.config.quantization_config.report["recoveries"][-1]))


def lora(args: argparse.Namespace, folder: Path, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(parse_size(args.cap, "--cap") / torch.cuda.mem_get_info()[1])
    calls = {"blrinfer": lora_step(blrinfer.load(folder, device_map=str(device)), args.tokens)}
    losses = step("lora", device, lambda: [calls["blrinfer"]().item() for _ in range(3)])
    if not all(map(math.isfinite, losses)):
        raise RuntimeError(f"the loss is not finite: {losses}")
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)
    calls["nf4"] = lora_step(nf4_model(args.shape, device), args.tokens)
    print(json.dumps({"losses": losses, "nf4_loss": calls["nf4"]().item()}), flush=True)
    print(json.dumps({"seconds_a_step": time_in_turn(calls, device, rounds=5)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", choices=["recover", "lora"])
    parser.add_argument("--variant", default="bits-3", help="bits-B, or bits-B-keep-K")
    parser.add_argument("--cap", default="11GiB")
    parser.add_argument("--shape", type=Path, default=LLAMA_3_8B)
    parser.add_argument("--tokens", type=int, help="in a window: by default recover's 1024, or 2048 for LoRA")
    args, device = parser.parse_args(), pick_device(None)
    args.tokens = args.tokens or {"recover": 1024, "lora": 2048}[args.training]
    print(json.dumps(machine()), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        save_built(build(args.shape, args.variant, device), folder := Path(scratch) / "model")
        gc.collect()
        torch.cuda.empty_cache()
        (lora if args.training == "lora" else recover)(args, folder, device)


if __name__ == "__main__":
    main()
