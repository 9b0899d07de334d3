"""Tasks for transformers' models that read a user's texts, images or recordings: encoders and encoder-decoders."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.calibration.data import Split, split_images
from blrinfer.converters.calibration.inputs import generated, split_audio, split_passages
from blrinfer.converters.config import Config
from blrinfer.converters.context import Run
from blrinfer.converters.resources import Plan
from blrinfer.converters.tasks.base import Task, token_divergence
from blrinfer.errors import BlrinferError, explained, option
from blrinfer.eval.images import classify
from blrinfer.models.examples import outputs_of
from blrinfer.models.families import modality_of
from blrinfer.models.layers import context_length
from blrinfer.models.streaming import StreamedModel

_NEEDS = {
    "text": ("a text", "tokenizer"),
    "image": ("a folder of images", "image processor"),
    "audio": ("a folder of recordings", "feature extractor"),
}
_MOST_TARGET_TOKENS = 128
# Keys and values need the other tokens, whatever their gradients. The neurons that seem idle serve unseen classes.
_CLASSIFIER_METHOD: dict[str, Any] = {"gradient_share": 0.5, "hessian_prior": 0.5, "fisher_prior": 3.0, "prune": False}


class Encoding(Task):
    """An encoder, with any head or none: an embedding, reward or masked language model, or one for sound or images."""

    def _inputs(self, model: Any, plan: Plan) -> Split:
        data, reader = _NEEDS[modality := modality_of(model) or "image"]
        if self.preprocessor is None:
            raise BlrinferError(f"reading {data} needs the model's {reader}; pass it as tokenizer=")
        if self.config.calibration == "self":
            raise BlrinferError(
                f"a {type(model).__name__} cannot sample its own inputs, so it needs {data} as {option('calibration')}"
            )
        if modality == "text":
            return split_passages(self.config, self.preprocessor, model, plan.samples)
        return (split_images if modality == "image" else split_audio)(self.config, self.preprocessor, plan.samples)

    def _completed(self, model: Any, batch: dict[str, Tensor], number: int) -> dict[str, Tensor]:
        """Return a batch with all else that the model needs. A decoder that writes nothing reads the same text."""
        decodes = model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters
        if decodes and "input_ids" in batch:
            start = getattr(model.config, "decoder_start_token_id", None) or 0
            return batch | {"decoder_input_ids": nn.functional.pad(batch["input_ids"][:, :-1], (1, 0), value=start)}
        return batch

    def _tried(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the completed batch, or refuse a model that needs other inputs too, as CLIP does."""
        name, inputs = type(model).__name__, ", ".join(batch)
        with explained(f"a {name} needs example_inputs in Python, since it fails on {inputs} alone"):
            outputs_of(model, batch := self._completed(model, batch, 0))
        return batch

    def _own_samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        inputs, model = self._inputs(source.meta_model, plan), source.on(run.device, len(source.blocks))
        self._tried(model, inputs.calibration[0])
        batches = run.track([*inputs.calibration, *inputs.held_out], "Preparing inputs")
        done = [self._completed(model, batch, number) for number, batch in enumerate(batches)]
        return Split(done[: len(inputs.calibration)], done[len(inputs.calibration) :])

    def rehearse(self, run: Run, source: StreamedModel, plan: Plan) -> None:
        if self.config.calibrates:
            batch = self._inputs(source.meta_model, plan).calibration[0]
            self.probe(run, source, [self._tried(source.on(run.device, len(source.blocks)), batch)])


@dataclass
class ImageClassification(Encoding):
    """The loss is the squared error of all logits.

    The cross-entropy would not do. A classifier is sure of most images, which then have next to no gradient, so a few
    images and their classes would decide every rank, and every step of a recovery.
    """

    def __post_init__(self) -> None:
        self.config: Config = replace(self.config, method=replace(self.config.method, **_CLASSIFIER_METHOD))

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        logits = next(output for output in outputs if output.dim() == 2)  # a loss may come before them
        (gradient,) = super().loss_gradient([logits], samples, number)
        return [gradient if own is logits else torch.zeros_like(own) for own in outputs]

    def _compare(self, *models: nn.Module, batches: list[Any]) -> dict[str, float]:
        return classify(models[0], models[1], batches, None, False)


class SequenceToSequence(Encoding):
    """An encoder-decoder. Its decoder calibrates on what the dense model itself writes for each input."""

    PREDICTS_TOKENS = True

    def _completed(self, model: Any, batch: dict[str, Tensor], number: int) -> dict[str, Tensor]:
        limit = getattr(model.config, "max_target_positions", None) or context_length(model.config)
        length = min(_MOST_TARGET_TOKENS, (limit or 2 * _MOST_TARGET_TOKENS) // 2)
        # Given a text with no task in it, a model may answer in a word, which would leave its decoder few rows.
        forced = min(length, batch["input_ids"].shape[1]) if "input_ids" in batch else None
        tokens = generated(model, batch, self.config.seed + number, forced or length, forced)
        return batch | {"decoder_input_ids": tokens[:, :-1]}

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        return [self._drawn_gradient(outputs[0], number)]

    def _compare(self, *models: nn.Module, batches: list[Any]) -> dict[str, float]:
        return token_divergence(models[0], models[1], batches)
