"""Telling kinds of model apart by what they read and what they give, whatever their architecture."""

from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel

Family = Literal["language", "image", "encoder", "seq2seq", "diffusion", "module"]
Modality = Literal["text", "image", "audio"]

DIT = "DiTTransformer2DModel"
_MODALITIES: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_features": "audio",
    "input_values": "audio",
}
_GENERATING_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM")


def is_dit(model: nn.Module) -> bool:
    return type(model).__name__ == DIT and type(model).__module__.startswith("diffusers.")


def modality_of(kind: Any) -> Modality | None:
    """Return what a transformers class reads first. An auto class does not say, and is taken to read text."""
    return _MODALITIES.get(str(getattr(kind, "main_input_name", "input_ids")))


def class_family(kind: Any, config: Any) -> Family:
    """Return the family of a transformers class, or of an auto class, under that config."""
    if kind.__name__.endswith("ForImageClassification"):
        return "image"
    generates = kind.can_generate() if issubclass(kind, PreTrainedModel) else kind.__name__ in _GENERATING_AUTO_CLASSES
    if generates and not config.is_encoder_decoder:
        return "language"
    return "module" if modality_of(kind) is None else "seq2seq" if generates else "encoder"


def family_of(model: nn.Module) -> Family:
    """Return the model's family. A vision-language model is a language model, and a reward model an encoder."""
    if not isinstance(model, PreTrainedModel):
        return "diffusion" if is_dit(model) else "module"
    family = class_family(type(model), model.config)
    return "module" if family == "language" and model.get_output_embeddings() is None else family
