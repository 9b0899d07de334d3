"""The kinds of model that differ in how they are loaded, calibrated and measured."""

from typing import Any, Literal

import transformers
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    PreTrainedModel,
)

from blrinfer.models.modules import is_dit
from blrinfer.models.records import METHOD, quantization_method

Family = Literal["language", "image", "diffusion", "module"]
NAMES = {"language": "a causal language model", "image": "an image classifier"}


def stored_family(config: Any) -> Family:
    """Of a transformers config."""
    image = type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return "image" if image else "language"


def model_class(config: Any) -> Any:
    """A compressed model opens as the class that it was saved from, and a dense one with its family's head."""
    compressed = quantization_method(config) == METHOD and not getattr(config, "auto_map", None)
    saved = getattr(transformers, (config.architectures or [""])[0], None) if compressed else None
    if isinstance(saved, type) and issubclass(saved, PreTrainedModel):
        return saved
    return AutoModelForImageClassification if stored_family(config) == "image" else AutoModelForCausalLM


def family_of(model: nn.Module) -> Family:
    if not isinstance(model, PreTrainedModel):
        return "diffusion" if is_dit(model) else "module"
    if type(model).__name__.endswith("ForImageClassification"):
        return "image"
    causal = model.get_output_embeddings() is not None and not model.config.is_encoder_decoder and model.can_generate()
    return "language" if causal else "module"
