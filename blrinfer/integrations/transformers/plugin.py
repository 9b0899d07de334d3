"""The transformers plug-in, which lets `from_pretrained` open a compressed checkpoint."""

from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from blrinfer.compat import to_stored_layout
from blrinfer.errors import BlrinferError
from blrinfer.models.checkpoint.schema import METHOD, BlrinferConfig
from blrinfer.models.checkpoint.verify import check_tensors, header_for
from blrinfer.models.joining import join_layers
from blrinfer.models.linear import CompressedLinear

register_quantization_config(METHOD)(BlrinferConfig)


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
        self.folder = Path(kwargs["checkpoint_files"][0]).absolute().parent  # where a save finds the tokenizer
        # Otherwise a tensor that transformers renames as it loads would keep its stored type, alone.
        self.pre_quantized = False
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for layer in model.modules():
            if isinstance(layer, CompressedLinear):
                layer.place_table()
        # Factors and scales are ordinary floats, so the bans on casting and training quantized models do not apply.
        model.is_quantized = False
        return publishable(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        state = model.state_dict()
        return None, header_for(state | to_stored_layout(model, state))


def publishable(model: Any, preprocessor: Any = None) -> Any:
    """Make the model's `save_pretrained` and `push_to_hub` write a complete checkpoint, and join its layers."""
    # This module is imported while transformers is still importing its models, which publishing needs.
    from blrinfer.integrations.transformers.publishing import add_publishing

    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = BlrinferQuantizer(model.config.quantization_config)  # which writes the checksums
    join_layers(model)
    return add_publishing(model, preprocessor)
