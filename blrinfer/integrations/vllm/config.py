"""What vLLM sees of blrinfer: a quantization config, and the methods that run its layers.

Every user of vLLM who has blrinfer installed imports this module, so the rest is imported when a checkpoint needs it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


@register_quantization_config("blrinfer")
class BlrinferVllmConfig(QuantizationConfig):
    def __init__(self, split_experts: bool = False) -> None:
        super().__init__()
        self.split_experts = split_experts

    @classmethod
    def get_name(cls) -> str:
        return "blrinfer"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 70  # before Ampere the layers run in plain torch

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BlrinferVllmConfig":
        from blrinfer.models.checkpoint.schema import BlrinferConfig

        return cls(BlrinferConfig(**config).experts == "split")

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        from blrinfer.integrations.vllm.experts import ExpertsMethod
        from blrinfer.integrations.vllm.loading import check_settings, take_over_loading

        if not isinstance(layer, (LinearBase, RoutedExperts) if self.split_experts else LinearBase):
            return None
        check_settings()
        take_over_loading()
        return LinearMethod() if isinstance(layer, LinearBase) else ExpertsMethod(layer.moe_config)


class LinearMethod(LinearMethodBase):
    """Runs a linear layer of any kind. Until loading gives it its `shard`, the layer's `weight` receives a probe."""

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **options: Any
    ) -> None:
        probe: Any = nn.Parameter(torch.full((sum(output_partition_sizes), 1), -1), requires_grad=False)
        probe.output_dim, probe.weight_loader = 0, options["weight_loader"]
        layer.register_parameter("weight", probe)
        layer.shard, self.inputs = None, input_size_per_partition

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.shard(x) if bias is None else layer.shard(x) + bias
