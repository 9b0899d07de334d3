"""Quantized embeddings and heads in vLLM, which gives each rank a range of the vocabulary."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from blrinfer.integrations.vllm.probes import moved
from blrinfer.models.layers import copy_module


class EmbeddingMethod(QuantizeMethodBase):
    """Runs a layer that has been given `rows` to look up, a `head` to multiply by, or both."""

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise TypeError("this method takes over a layer that vLLM has already built")

    def embedding(self, layer: Any, tokens: Tensor) -> Tensor:
        return layer.rows.decode(tokens)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.head(x) if bias is None else layer.head(x) + bias


def give_embeddings(model: nn.Module, stored: Any, held: Mapping[nn.Module, Mapping[str, Tensor]]) -> None:
    """Put codes in place of the dense vocabulary in vLLM's `model`. `stored` is the checkpoint's on the meta device.

    Many of vLLM's models build their embeddings without asking the quantization config, so this cannot be left to it.
    """
    rows, head = stored.get_input_embeddings(), stored.get_output_embeddings()
    tied = head is not None and head.weight is rows.weight
    codes: dict[nn.Module, Tensor] = {}

    def part(layer: Any, module: Any) -> nn.Module:
        like, owner, span = layer.weight, rows if tied else module, layer.shard_indices

        def own_rows(tensor: Tensor) -> Tensor:
            tensor = moved(tensor[span.org_vocab_start_index : span.org_vocab_end_index], like)
            return pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, layer.num_embeddings_per_partition - len(tensor)))

        if owner not in codes:
            codes[owner] = own_rows(held[owner]["weight"])
        tensors = {name: moved(own, like) for name, own in held[module].items() if name == "channel_scales"}
        tensors |= {"weight": codes[owner], "scales": own_rows(held[module]["scales"])}
        copy = copy_module(module, lambda name, old: tensors.get(name, old)).requires_grad_(False)
        copy.bias, copy.out_features = None, layer.num_embeddings_per_partition  # vLLM holds the bias
        return copy

    for layer in [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]:
        if (layer.org_vocab_size, layer.embedding_dim) != (rows.num_embeddings, rows.embedding_dim):
            continue
        if not isinstance(layer, ParallelLMHead):
            layer.rows = part(layer, rows)
        if tied or isinstance(layer, ParallelLMHead):  # some models use tied embeddings themselves as the head
            layer.head = part(layer, head)
        layer.quant_method, layer.weight = EmbeddingMethod(), nn.Parameter(layer.weight.new_empty(0), False)
