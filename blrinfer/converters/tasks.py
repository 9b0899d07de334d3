"""All that the pipeline needs to know of a kind of model: its samples, its loss, and how its quality is measured."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from blrinfer.converters.calibration.data import Split, denoising_inputs, split_images, split_text
from blrinfer.converters.calibration.sampling import bare_prompts, sample
from blrinfer.converters.config import Config
from blrinfer.converters.context import Run
from blrinfer.converters.resources import Plan, batch_tokens
from blrinfer.errors import BlrinferError, option
from blrinfer.eval.images import classify
from blrinfer.eval.perplexity import evaluate_within
from blrinfer.eval.scores import ROWS_AT_ONCE, output_error
from blrinfer.models.adapter import ModelAdapter, WholeModelAdapter, family_of, obstacle_to_blockwise, require_blockwise
from blrinfer.models.embeddings import EMBEDDING_BITS
from blrinfer.models.layers import check_tokens
from blrinfer.models.streaming import StreamedModel

_COSTLY_TEXT = 256  # tokens. Sampled texts that are shorter add over 1% to the perplexity


def _cross_entropy_gradient(logits: Tensor, labels: Tensor, out: Tensor) -> None:
    """Write the gradient for logits [rows, classes] in parts, as autograd would hold four float32 copies of them."""
    for ours, wanted, part in zip(*(side.split(ROWS_AT_ONCE) for side in (logits, labels, out)), strict=True):
        part.copy_(ours.softmax(-1, dtype=torch.float32).scatter_add_(1, wanted, -torch.ones_like(wanted).float()))


@dataclass
class Task:
    """Any module, calibrated on the user's `examples`, with the squared error of its outputs as the loss."""

    UNCALIBRATED: ClassVar[str] = "which lose far more quality"

    config: Config
    preprocessor: Any  # a tokenizer or an image processor
    examples: Any = None

    def samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        """Return the samples. Of eight batches of examples or more, the last eighth is held out."""
        if self.examples is None:
            return self._own_samples(run, source, plan) if self.config.calibrates else Split([], [])
        if isinstance(self.examples, DataLoader | Iterator) or (isinstance(self.examples, list) and not self.examples):
            given = "an empty list" if isinstance(self.examples, list) else f"a {type(self.examples).__name__}"
            raise BlrinferError(f"example_inputs takes a batch or a list of them, and was given {given}")
        batches = self.examples if isinstance(self.examples, list) else [self.examples]
        return Split(batches[: (used := len(batches) - len(batches) // 8)], batches[used:])

    def _own_samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        name = type(source.meta_model).__name__
        raise BlrinferError(f"a {name} calibrates on example_inputs; pass them to blrinfer.compress")

    def adapter(self, run: Run, source: StreamedModel, samples: Any, plan: Plan) -> ModelAdapter:
        """Return the adapter over this process's shard of the samples."""
        obstacle = (
            obstacle_to_blockwise(source, run.device, samples[:1] * 2) if samples else "it has no inputs to trace"
        )
        if obstacle:
            run.say(f"The model is compressed as one block, because {obstacle}")
        own = run.processes.shard(samples) if self.config.calibrates else samples
        return (WholeModelAdapter if obstacle else ModelAdapter)(
            source, run.device, own, 1, plan.home, for_fitting=True
        )

    def _generator(self, number: int) -> torch.Generator:
        return torch.Generator().manual_seed(self.config.seed + number)

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        """Return a gradient at the outputs of one sample, whose second moment is the curvature of the loss."""
        generator = self._generator(number)
        return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]

    def figures(self, run: Run, model: StreamedModel, source: StreamedModel, split: Split) -> dict[str, Any]:
        """Return the report's figures. Those on calibration inputs flatter, and so have another name."""
        found: dict[str, Any] = {"calibration_batches": len(split.calibration)}
        if batches := split.held_out or split.calibration:
            both = (own.on(run.device, len(own.blocks)) for own in (model, source))
            found["held_out" if split.held_out else "on_calibration"] = self._compare(*both, batches=batches)
        return found

    def _compare(self, *models: nn.Module, batches: list[Any]) -> dict[str, float]:
        return {"output_error": output_error(models[0], models[1], batches)}


class Denoising(Task):
    def _own_samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        if self.config.calibration != "self":
            return super()._own_samples(run, source, plan)
        return denoising_inputs(run, source.on(run.device, len(source.blocks)), plan.samples, self.config.seed)


class ImageClassification(Task):
    """Labels are drawn from the model's own predictions, which makes the loss its divergence from the dense model."""

    def _own_samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        if self.preprocessor is None:
            raise BlrinferError("reading images needs the model's image processor; pass it as tokenizer=")
        return split_images(self.config, self.preprocessor, plan.samples)

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        logits = next(output for output in outputs if output.dim() == 2)  # a loss may come before them
        labels = torch.multinomial(logits.float().softmax(-1).cpu(), 1, generator=self._generator(number))
        gradients = [torch.zeros_like(output) for output in outputs]
        own = next(gradient for gradient in gradients if gradient.dim() == 2)
        _cross_entropy_gradient(logits, labels.to(logits.device), own)
        return gradients

    def _compare(self, *models: nn.Module, batches: list[Any]) -> dict[str, float]:
        return classify(models[0], models[1], batches, None, False)


class LanguageModeling(Task):
    """A causal language model, calibrated on windows of text, with the next-token loss."""

    UNCALIBRATED = (
        "and a language model comes out unusable: its perplexity runs to thousands or millions. "
        "The default calibration needs no data set either"
    )

    def samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        if not run.scratch.done("windows"):
            require_blockwise(source, run.device)
            run.scratch.save("windows", self._own_samples(run, source, plan))
        return run.scratch.load("windows", [Split])

    def _own_samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        if self.config.calibration not in ("self", "none"):
            split = split_text(self.config, self.preprocessor, plan.samples, plan.held_out, plan.length)
            check_tokens(source.meta_model, torch.cat(split))
            return split
        (resident, piece, batch), count = plan.sampling, plan.samples + plan.held_out
        if (pieces := -(-plan.length // piece)) > 1:  # a window is then several short texts
            advice = f". That costs quality, which a {option('calibration')} text would keep" * (piece < _COSTLY_TEXT)
            run.say(f"To save memory and time, the model samples texts of {piece} tokens{advice}")
        prompts = bare_prompts(source.meta_model, self.preprocessor, count * pieces)
        windows = sample(run, source.on(run.device, resident), prompts, piece, self.config.seed, batch).view(count, -1)
        return Split(windows[: plan.samples, : plan.length], windows[plan.samples :, : plan.length])

    def adapter(self, run: Run, source: StreamedModel, samples: Any, plan: Plan) -> ModelAdapter:
        tokens = batch_tokens(run.device, source.config.get_text_config().hidden_size)
        own = run.processes.shard(samples) if self.config.calibrates else samples
        return ModelAdapter(source, run.device, own, max(1, tokens // plan.length), plan.home, for_fitting=True)

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        gradient = torch.zeros_like(logits := outputs[0])
        _cross_entropy_gradient(logits[0, :-1], samples[number, 1:, None].to(logits.device), gradient[0, :-1])
        return [gradient]

    def figures(self, run: Run, model: StreamedModel, source: StreamedModel, split: Split) -> dict[str, Any]:
        return {
            "calibration_windows": list(split.calibration.shape),
            "calibration_sha256": hashlib.sha256(split.calibration.numpy().tobytes()).hexdigest(),
            "held_out": evaluate_within(run.memory, [model, source], split.held_out, processes=run.processes),
        }


TASKS = {"language": LanguageModeling, "image": ImageClassification, "diffusion": Denoising, "module": Task}


def task_type(model: nn.Module, config: Config, examples: Any) -> type[Task]:
    """Return the task for a model, and refuse options that it has no use for."""
    kind = TASKS[family := family_of(model)]
    if examples is not None:
        if config.calibration not in ("self", "none") or config.samples is not None:
            raise BlrinferError("example_inputs are the calibration; drop calibration and samples")
        kind = Task if kind is LanguageModeling else kind
    if kind is not LanguageModeling and config.seq_len is not None:
        raise BlrinferError(f"{option('seq_len')} is for a language model that calibrates on text")
    if family != "language" and config.embedding_dtype in EMBEDDING_BITS:
        raise BlrinferError(f"{option('embedding_dtype')} is for language models")
    return kind
