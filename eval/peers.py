"""GPTQ from llm-compressor, and AutoRound, as peers for `size_study.py`. `llama_quantize.py` and `exl3.py` have more.

Each gets a dense model's name, the calibration windows [windows, length] and an empty folder, where it saves its own
packed checkpoint. A peer's package is imported only when it runs.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader

from blrinfer.models.checkpoint.load import load, load_tokenizer
from blrinfer.models.devices import pick_device
from blrinfer.models.layers import target_layers

GROUP = 128  # weights that share a scale


class Quantized(NamedTuple):
    weights: dict[str, Tensor]  # decoded, [out, in], by the layer's name in the base model
    bytes: int  # of all that is stored for those layers, biases apart


def require_llama(model: Any, peer: str) -> None:
    if (kind := model.config.model_type) != "llama":
        raise ValueError(f"the study runs {peer} on Llama's architecture only, and the model is {kind}")


def packed_bytes(folder: Path, prefix: str, layers: Collection[str]) -> int:
    """Return the bytes of all tensors that a checkpoint holds for the named layers under a prefix, biases apart."""
    sizes = {key: own.nbytes for file in folder.glob("*.safetensors") for key, own in load_file(file).items()}
    total = 0
    for layer in (f"{prefix}.{name}." for name in layers):
        if not (own := [size for key, size in sizes.items() if key.startswith(layer) and key != f"{layer}bias"]):
            raise ValueError(f"{folder} has no tensor under {layer}")
        total += sum(own)
    return total


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: layer.weight.detach().to("cpu", copy=True) for name, layer in target_layers(model).items()}


def gptq(source: str, windows: Tensor, folder: Path, bits: int) -> Quantized:
    """Run GPTQ (Frantar et al., 2022) with activation ordering, zero points and a search for each group's range."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    grid = QuantizationArgs(num_bits=bits, symmetric=False, strategy="group", group_size=GROUP, observer="imatrix_mse")
    scheme = QuantizationScheme(targets=["Linear"], weights=grid)
    oneshot(
        model=(model := load(source)),
        processor=load_tokenizer(source),
        dataset=DataLoader([{"input_ids": window} for window in windows], batch_size=8),
        recipe=GPTQModifier(config_groups={"blocks": scheme}, ignore=["lm_head"], actorder="static"),
        sequential_offload_device=str(pick_device(None)),
    )
    weights = _weights(model)
    model.save_pretrained(folder, save_compressed=True)
    return Quantized(weights, packed_bytes(folder, model.base_model_prefix, weights))


@torch.enable_grad()
def auto_round(source: str, windows: Tensor, folder: Path, bits: int, steps: int = 200) -> Quantized:
    """Run AutoRound (Cheng et al., 2023) for so many steps a block. At 2 bits it advises its extension, and 1000."""
    from auto_round import AutoRound

    job = AutoRound(
        load(source),
        load_tokenizer(source),
        scheme=f"W{bits}A16",
        group_size=GROUP,
        dataset=list(windows.split(8)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        device_map=str(pick_device(None)),
        low_cpu_mem_usage=False,  # or it would move each finished block to the disk
        iters=steps,
        enable_alg_ext=bits == 2,
    )
    model, _ = job.quantize()
    weights = _weights(model)
    job.save_quantized(str(folder), format="auto_round")
    return Quantized(weights, packed_bytes(folder, model.base_model_prefix, weights))
