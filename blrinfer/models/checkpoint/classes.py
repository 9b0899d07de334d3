"""The class that a transformers config describes, and the kind of model that it is."""

from typing import Any

import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    PreTrainedModel,
)

from blrinfer.models.checkpoint.schema import METHOD, quantization_method
from blrinfer.models.families import Family, Modality, class_family, modality_of


def model_class(config: Any) -> Any:
    """Return the class that the model was saved as. For remote code it is the auto class that leads there."""
    name, remote = (config.architectures or [""])[0], getattr(config, "auto_map", None) or {}
    autos = [auto for auto, code in remote.items() if str(code).endswith(f".{name}") and hasattr(transformers, auto)]
    if autos:
        return getattr(transformers, max(autos, key=len))  # AutoModel often names the same class as a task's does
    saved: Any = getattr(transformers, name, None)
    if isinstance(saved, type) and issubclass(saved, PreTrainedModel):
        ours = quantization_method(config) == METHOD and not remote
        if ours or type(config) is getattr(saved, "config_class", None):
            return saved
    image = type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageClassification if image else AutoModelForCausalLM


def stored_family(config: Any) -> Family:
    return class_family(model_class(config), config)


def stored_modality(config: Any) -> Modality | None:
    return "image" if stored_family(config) == "image" else modality_of(model_class(config))
