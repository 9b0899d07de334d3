"""The converter from end to end for image classifiers, diffusion transformers and any other module."""

import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from blrinfer.converters.determinism import repeatably
from blrinfer.converters.examples import Examples
from blrinfer.converters.modules import ModuleFitter
from blrinfer.converters.report import described
from blrinfer.converters.settings import Settings
from blrinfer.errors import BlrinferError
from blrinfer.eval.images import classify
from blrinfer.eval.scores import output_error
from blrinfer.models.adapter import family_of
from blrinfer.models.checkpoint.modules import as_compressed
from blrinfer.models.layers import base_of, copy_module, replace_layer, unshare, weight_of, working_copy


def _trainable(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return layer


def _quality(result: nn.Module, model: nn.Module, examples: Examples, device: torch.device) -> dict[str, Any]:
    """Figures on calibration inputs flatter, and so have another name."""
    if not (batches := examples.held_out or examples.calibration):
        return {}
    ours, theirs = working_copy(result, device), working_copy(model, device)
    if family_of(model) == "image":
        figures = classify(ours, theirs, batches, None, False)
    else:
        figures = {"output_error": output_error(ours, theirs, batches)}
    return {"held_out" if examples.held_out else "on_calibration": figures}


@torch.inference_mode(False)
@torch.no_grad()
def convert_module(
    model: nn.Module, examples: Examples, settings: Settings, device: torch.device, progress: bool
) -> Any:
    """The compressed module, where the source is."""
    if settings.max_size is not None or settings.embedding_dtype == "int8":
        raise BlrinferError("--max-size and --embedding-dtype are for language models; use --keep and --factor-dtype")
    if settings.calibration == "none":
        warnings.warn("without calibration the tiles are plain SVDs, which lose far more quality", stacklevel=2)
    result = copy_module(model, None)
    base = base_of(result)
    if settings.changes_layers:
        calibration = [] if settings.calibration == "none" else examples.calibration

        def fit() -> dict[str, nn.Module]:
            fitter = ModuleFitter(model, calibration, settings, device, progress)
            return fitter.run(family_of(model) == "image", lambda name: weight_of(base.get_submodule(name)).dtype)

        for name, layer in repeatably(device, fit).items():
            replace_layer(base, name, _trainable(layer.to(weight_of(base.get_submodule(name)).device)))
    unshare(result, model)
    records = described(result, model, settings, {}, {"calibration_batches": len(examples.calibration)})
    if isinstance(result, PreTrainedModel):
        result.config.quantization_config = records
    else:
        as_compressed(result, records)
    records.report |= _quality(result.eval(), model, examples, device)
    return result
