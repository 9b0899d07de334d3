"""The transformers plug-in, which lets `from_pretrained` open a compressed checkpoint."""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.formats.quantized import FLOAT
from blrinfer.models.checksums import header_for
from blrinfer.models.embeddings import swap_embeddings
from blrinfer.models.experts import split_experts
from blrinfer.models.layer import TLRLinear
from blrinfer.models.records import METHOD, check_known, check_version, swap_in
from blrinfer.models.shards import check_tensors


@register_quantization_config(METHOD)
class BlrinferConfig(QuantizationConfigMixin):
    """The `quantization_config` of a compressed model. docs/checkpoint.md describes the fields."""

    def __init__(self, /, **fields: Any) -> None:
        check_version(fields.get("format_version"))
        for name in ("layers", "reordered", "report"):
            if not isinstance(fields.get(name), dict):
                raise CheckpointError(f"the checkpoint's quantization_config has no JSON object {name!r}")
        self.quant_method = METHOD
        self.format_version: int = fields["format_version"]
        self.layers: dict[str, Any] = fields["layers"]
        self.reordered: dict[str, Any] = fields["reordered"]
        self.embeddings: str = fields.get("embeddings", FLOAT)
        check_known("the embeddings have storage", self.embeddings, (FLOAT, "int8"))
        self.experts: str = fields.get("experts", "stacked")
        check_known("the experts are", self.experts, ("stacked", "split"))
        self.report: dict[str, Any] = fields["report"]

    def apply_to(self, model: Any) -> None:
        """Give a model on the meta device the structure that these records describe."""
        if self.experts == "split":
            split_experts(model)
        swap_in(model, self.layers, self.reordered)
        if self.embeddings != FLOAT:
            swap_embeddings(model)


@register_quantizer(METHOD)
class BlrinferQuantizer(HfQuantizer):
    requires_calibration = True
    is_trainable = True
    is_qat_trainable = True
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not kwargs.get("checkpoint_files"):
            raise BlrinferError("a compressed model loads from its folder or the hub, not from a state_dict")
        self.quantization_config.apply_to(model)
        check_tensors(model, kwargs["checkpoint_files"])
        # Otherwise a tensor that transformers renames as it loads would keep its stored type, alone.
        self.pre_quantized = False
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for layer in model.modules():
            if isinstance(layer, TLRLinear):
                layer.place_table()
        # Factors and scales are ordinary floats, so the bans on casting and training quantized models do not apply.
        model.is_quantized = False
        from blrinfer.models.publishing import publishable  # which imports this module

        return publishable(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        from transformers.core_model_loading import revert_weight_conversion

        state = model.state_dict()
        return None, header_for(state | revert_weight_conversion(model, state))
