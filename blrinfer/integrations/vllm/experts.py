"""Compressed experts in vLLM, which routes the tokens and sums over the ranks. Each rank holds whole experts."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from blrinfer.errors import BlrinferError
from blrinfer.integrations.vllm.probes import moved
from blrinfer.models.experts import SplitExperts, experts_in
from blrinfer.models.linear import CompressedLinear


class ExpertsMethod(FusedMoEMethodBase):
    """Runs a layer once loading has given it `experts`, and `local_numbers` if other ranks have some of them."""

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        config = get_current_vllm_config()
        if config.lora_config is not None:
            raise BlrinferError("vLLM cannot add LoRA to a model with compressed experts; use --engine transformers")
        if config.parallel_config.data_parallel_size > 1:
            raise BlrinferError("compressed experts cannot be shared by --data-parallel-size; start several servers")
        self.like, self.grouped = torch.empty(0, dtype=layer.params_dtype), None

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if layer.local_numbers is not None:
            topk_ids = layer.local_numbers[topk_ids]
        if layer.apply_router_weight_on_input:  # which vLLM allows with one expert for each token
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        if self.grouped is None:
            return SplitExperts.forward(layer.experts, x, topk_ids, topk_weights)
        return self.grouped(x, topk_ids, topk_weights, layer.experts.activation)


def _own_numbers(layer: Any) -> list[int]:
    if layer.expert_map is not None:
        return (layer.expert_map[: layer.global_num_experts] >= 0).nonzero()[:, 0].tolist()
    if layer.global_num_experts < layer.moe_config.tp_size:
        raise BlrinferError(f"{layer.global_num_experts} experts cannot be shared by {layer.moe_config.tp_size} ranks")
    return list(range(layer.moe_config.tp_rank, layer.global_num_experts, layer.moe_config.tp_size))


def _give(layer: Any, experts: Any, held: Mapping[nn.Module, Mapping[str, Tensor]]) -> None:
    method, numbers = layer.quant_method, _own_numbers(layer)
    experts.each = nn.ModuleList(experts.each[number] for number in numbers)
    for module in (module for expert in experts.each for module in expert.values()):
        module.load_state_dict({n: moved(own, method.like).clone() for n, own in held[module].items()}, assign=True)
        if isinstance(module, CompressedLinear):
            module.place_table()
    layer.experts, layer.local_numbers = experts.requires_grad_(False), None
    if len(numbers) < layer.global_num_experts:  # the last entry is for vLLM's choice of -1
        layer.local_numbers = torch.full((layer.global_num_experts + 1,), -1, device=method.like.device)
        layer.local_numbers[numbers] = torch.arange(len(numbers), device=method.like.device)
    if not isinstance(grouped := experts.grouped(), str):
        method.grouped, grouped.among = grouped, layer.global_num_experts
    elif not get_current_vllm_config().model_config.enforce_eager:
        raise BlrinferError(f"the experts run one after another, since {grouped}; that needs --enforce-eager")


def give_experts(model: nn.Module, stored: Any, held: Mapping[nn.Module, Mapping[str, Tensor]]) -> set[str]:
    """Move the experts of the `stored` meta model into vLLM's `model`, and return the names of those that are left.

    The two libraries name a model's parts differently, but number its blocks alike.
    """
    left = experts_in(stored)
    for name, layer in list(model.named_modules()):
        if isinstance(getattr(layer, "quant_method", None), ExpertsMethod):
            found = [own for own in left if re.findall(r"\d+", own) == re.findall(r"\d+", name)]
            if len(found) != 1 or len(left[found[0]].each) != layer.global_num_experts:
                raise BlrinferError(f"the checkpoint has no experts that match vLLM's layer {name}")
            _give(layer, left.pop(found[0]), held)
    return set(left)
