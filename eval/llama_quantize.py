"""llama.cpp's quantizations with an importance matrix, as a peer for models of Llama's architecture.

It needs `llama-quantize` on the PATH, and the package gguf. The files hold only the blocks' linear layers. llama.cpp's
converter also reorders the rows of queries and keys, which is left out here: each row is quantized on its own.
"""

import gc
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peers import Quantized, require_llama
from torch import Tensor, nn

from blrinfer.models.checkpoint.load import load, load_to_run
from blrinfer.models.devices import pick_device
from blrinfer.models.layers import target_layers


@torch.no_grad()
def importance(model: Any, windows: Tensor) -> dict[str, Tensor]:
    """Return each layer's sum of squared inputs [in] over all tokens, as `llama-imatrix` collects it."""
    sums: dict[str, Tensor] = {}

    def add(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        sums[name] = sums.get(name, 0) + inputs[0].float().square().sum((0, 1))

    hooks = [layer.register_forward_pre_hook(partial(add, name)) for name, layer in target_layers(model).items()]
    for batch in windows.split(4):
        model.base_model(input_ids=batch.to(model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return {name: own.cpu() for name, own in sums.items()}


def gguf_names(model: Any) -> dict[str, str]:
    """Return the name that each layer's weight has in a GGUF file."""
    import gguf

    require_llama(model, "llama.cpp")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {name: f"{names[f'model.{name}']}.weight" for name in target_layers(model)}


def _finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_importance(path: Path, model: Any, windows: Tensor) -> None:
    import gguf

    writer, names = gguf.GGUFWriter(path, "llama"), gguf_names(model)
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", windows.shape[0])
    writer.add_uint32("imatrix.chunk_size", windows.shape[1])
    for name, sums in importance(model, windows).items():
        writer.add_tensor(f"{names[name]}.in_sum2", sums[None].numpy())
        writer.add_tensor(f"{names[name]}.counts", torch.full((1, 1), float(windows.numel())).numpy())
    _finish(writer)


def write_layers(path: Path, model: Any) -> None:
    """Write the weights in bfloat16, with the sizes by which llama.cpp chooses a type for each layer."""
    import gguf

    writer, names, config = gguf.GGUFWriter(path, "llama"), gguf_names(model), model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    for name, layer in target_layers(model).items():
        raw = layer.weight.detach().bfloat16().view(torch.uint8).numpy()
        writer.add_tensor(names[name], raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    _finish(writer)


def read_layers(path: Path, model: Any) -> Quantized:
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    tensors = {layer: stored[name] for layer, name in gguf_names(model).items()}

    def decoded(tensor: Any) -> Tensor:
        return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)).to(model.dtype)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        weights = dict(zip(tensors, pool.map(decoded, tensors.values()), strict=True))
    return Quantized(weights, sum(int(tensor.n_bytes) for tensor in tensors.values()))


def llama_cpp(source: str, windows: Tensor, folder: Path, kind: str) -> Quantized:
    """Quantize to a mixture of types that `llama-quantize` names, such as IQ4_XS."""
    matrix, dense, packed = (folder / f"{name}.gguf" for name in ("importance", "dense", "packed"))
    write_importance(matrix, load_to_run(source, pick_device(None)), windows)
    gc.collect()
    torch.cuda.empty_cache()  # what follows takes minutes, and needs no GPU
    write_layers(dense, model := load(source))
    threads = str(torch.get_num_threads())
    subprocess.run(["llama-quantize", "--imatrix", matrix, dense, packed, kind, threads], check=True)
    dense.unlink()
    return read_layers(packed, model)
