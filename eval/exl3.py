"""EXL3's trellis quantizer, from exllamav3, as a peer for models of Llama's architecture. It needs a GPU.

Each layer goes through exllamav3's `quantize_exl3` with the defaults of its converter. As there, a block's Hessians
come from the outputs of the quantized blocks before it. The blocks are run by transformers, which needs only the
quantizer's kernels of exllamav3's extension.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peers import Quantized, require_llama
from torch import Tensor, nn

from blrinfer.models.adapter import ModelAdapter, Stream
from blrinfer.models.checkpoint.load import load
from blrinfer.models.devices import pick_device
from blrinfer.models.streaming import StreamedModel

GATE, UP = "mlp.gate_proj", "mlp.up_proj"
# The layers of a group read the same input.
GROUPS = (tuple(f"self_attn.{n}_proj" for n in "qkv"), ("self_attn.o_proj",), (GATE, UP), ("mlp.down_proj",))
DEFAULTS = {"apply_out_scales": None, "scaled_hessian": True, "mul1": True, "device_ratios": None}


def statistics(adapter: ModelAdapter, index: int, block: Any, stream: Stream) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the summed Hessian [in, in] of each group's first layer, and the sensitivity [out] of gate and up."""
    from exllamav3.modules.mlp import gated_act_slopes

    hessians, slopes, mlp = defaultdict[str, Any](float), defaultdict[str, Any](float), block.mlp

    def add_inputs(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, 1).float()
        hessians[name] += rows.T @ rows

    def add_slopes(_: nn.Module, inputs: tuple[Tensor]) -> None:
        gate, up = (nn.functional.linear(inputs[0], layer.weight) for layer in (mlp.gate_proj, mlp.up_proj))
        for name, slope in zip((UP, GATE), gated_act_slopes(mlp.config.hidden_act, gate, up, 0), strict=True):
            slopes[name] += slope.square().sum((0, 1)) / adapter.samples.numel()

    with ExitStack() as hooks:
        hooks.enter_context(mlp.register_forward_pre_hook(add_slopes))
        for first, *_ in GROUPS:
            hooks.enter_context(block.get_submodule(first).register_forward_pre_hook(partial(add_inputs, first)))
        adapter.run_all(index, block, stream)
    energy = mlp.down_proj.weight.float().square().sum(0)
    return hessians, {name: (own * energy).cpu() for name, own in slopes.items()}


@torch.no_grad()
def exl3(source: str, windows: Tensor, _folder: Path, bits: float) -> Quantized:
    """Quantize every layer to the same rate, as the converter does when asked for a whole or a half number of bits."""
    from exllamav3.modules.quant.exl3_lib.quantize import quantize_exl3

    require_llama(model := load(source), "EXL3")
    adapter = ModelAdapter(StreamedModel.of(model), device := pick_device(None), windows, batch_size=8)
    stream, weights, stored = adapter.embed(), {}, 0
    for index in adapter.indices:
        hessians, sensitivities = statistics(adapter, index, block := adapter.block(index), stream)
        for group in GROUPS:
            shared = {"H": hessians.pop(group[0]), "count": windows.numel(), "finalized": False, "device": device}
            for name in group:
                layer = block.get_submodule(name)
                settings = {"K": bits, "seed": index, "devices": [device], "out_sensitivity": sensitivities.get(name)}
                transposed = layer.weight.T.to(torch.float32, copy=True).contiguous()
                decoded, _, tensors = quantize_exl3(transposed, shared, DEFAULTS | settings, return_weight_q=True)
                layer.weight = nn.Parameter(decoded.T.to(layer.weight.dtype).contiguous(), requires_grad=False)
                weights[adapter.record_name(index, name)] = layer.weight.cpu()
                stored += sum(tensor.nbytes for tensor in tensors.values())
        stream = adapter.run_all(index, block, stream)
        print(f"EXL3 {bits}: block {index} is done", flush=True)
    return Quantized(weights, stored)
