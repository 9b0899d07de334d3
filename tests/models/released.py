"""Tiny checkpoints of every stored kind, which every later release must open. They are never written again.

`python -m tests.models.released` writes those of KINDS that are not there yet.
"""

from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import blrinfer
from blrinfer.models.checkpoint.schema import layer_records
from blrinfer.models.layers import compressed_layers
from blrinfer.models.linear import CompressedLinear
from tests import tiny

FOLDER = Path(__file__).parent / "format-1"
KINDS = {
    "pivoted": {},
    "outer-pivots": {},
    "grid": {"structure": "tlr", "grid": "2x2"},
    "monarch": {"structure": "monarch", "grid": "2x2"},
    "interleaved": {"structure": "monarch", "grid": "2x2"},
    "blast": {"structure": "blast", "grid": "2x2"},
    "int8": {"factor_dtype": "int8", "embedding_dtype": "int8"},
    "fp8": {"factor_dtype": "fp8"},
    "int4": {"factor_dtype": "int4"},
    "experts": {},
    "trellis": {"bits": 1.5, "embedding_dtype": "int4"},
    "int5-embeddings": {"embedding_dtype": "int5"},
    "int6-embeddings": {"embedding_dtype": "int6"},
}


def _dense(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 96, "initializer_range": 0.2, "tie_word_embeddings": True}
    if kind == "int5-embeddings":  # whose rows are padded
        sizes |= {"hidden_size": 48, "tie_word_embeddings": False}
    if kind == "trellis":  # whose ranks go in steps of 16
        sizes |= {"hidden_size": 64, "intermediate_size": 200}
    config = (
        transformers.MixtralConfig(**sizes, num_local_experts=2)
        if kind == "experts"
        else transformers.Qwen2Config(**sizes)
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write(kind):
    torch.manual_seed(0)
    dense = _dense(kind)
    if kind == "outer-pivots":  # input channels without weight cannot be pivots
        for layer in dense.model.layers[0].mlp.up_proj, dense.model.layers[0].mlp.gate_proj:
            layer.weight.detach()[:, :16] = 0
    if kind == "trellis":  # random weights would all stay dense
        for layer in dense.model.layers[0].self_attn.v_proj, dense.model.layers[0].mlp.up_proj:
            layer.weight.detach().copy_(layer.weight[:, :12] @ layer.weight[:12])
    model = blrinfer.compress(dense, 0.6, **KINDS[kind], **tiny.QUICK)
    if kind == "interleaved":
        for name, layer in compressed_layers(model).items():
            weight = layer.compressed_weight._replace(layout=replace(layer.layout, interleaved=True))
            new = CompressedLinear(weight, layer.bias)
            for buffer, tensor in layer.named_buffers():
                new.register_buffer(buffer, tensor)
            model.set_submodule(name, new)
        model.config.quantization_config.layers = layer_records(model)
    model.save_pretrained(FOLDER / kind)
    (FOLDER / kind / "README.md").unlink()
    save_file({"logits": tiny.logits(model.float())[0, -4:].contiguous()}, FOLDER / f"{kind}.logits")


if __name__ == "__main__":
    for kind in KINDS:
        if not (FOLDER / kind).exists():
            write(kind)
