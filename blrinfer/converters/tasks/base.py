"""The task of any module, from which the others derive, and that of a diffusion transformer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from blrinfer.converters.calibration.data import Split, denoising_inputs
from blrinfer.converters.config import Config
from blrinfer.converters.context import Run
from blrinfer.converters.resources import Plan
from blrinfer.errors import BlrinferError, option
from blrinfer.eval.scores import ROWS_AT_ONCE, output_error
from blrinfer.models.adapter import ModelAdapter, WholeModelAdapter, adapter_type
from blrinfer.models.examples import outputs_of
from blrinfer.models.layers import dense_layers, target_towers, weight_of
from blrinfer.models.streaming import StreamedModel

NOTHING_LEFT = "no linear layer is left to compress: each must be selected, and run once in a pass"
_ROUNDING_NATS = 0.005  # that int8 activations may add for each token, which is half a per cent of the perplexity
_ROUNDING_ERROR = 0.02  # of the outputs, relative, where the loss is their squared error


def token_divergence(model: nn.Module, baseline: nn.Module, batches: list[Any]) -> dict[str, float]:
    """Compare two models whose first output is logits [..., vocabulary], over all its positions."""
    divergences, agreements = [], []
    for batch in batches:
        ours, theirs = (outputs_of(one, batch)[0].flatten(0, -2).log_softmax(-1) for one in (model, baseline))
        divergences.append(torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours)).sum(-1).cpu())
        agreements.append((ours.argmax(-1) == theirs.argmax(-1)).double().cpu())
    if not (divergence := torch.cat(divergences)).isfinite().all():
        raise BlrinferError("the logits are not finite")
    agreement = torch.cat(agreements).mean().item()
    return {"tokens": len(divergence), "kl_divergence": divergence.mean().item(), "top_token_agreement": agreement}


def cross_entropy_gradient(logits: Tensor, labels: Tensor, out: Tensor) -> None:
    """Write the gradient for logits [rows, classes] in parts, as autograd would hold four float32 copies of them."""
    for ours, wanted, part in zip(*(side.split(ROWS_AT_ONCE) for side in (logits, labels, out)), strict=True):
        part.copy_(ours.softmax(-1, dtype=torch.float32).scatter_add_(1, wanted, -torch.ones_like(wanted).float()))


@dataclass
class Task:
    """Any module, calibrated on the user's `examples`, with the squared error of its outputs as the loss."""

    UNCALIBRATED: ClassVar[str] = "which lose far more quality"
    PREDICTS_TOKENS: ClassVar[bool] = False  # whether the loss is the cross-entropy of the first output

    config: Config
    preprocessor: Any  # a tokenizer, a feature extractor or a processor
    examples: Any = None
    _adapter_types: dict[int, type[ModelAdapter]] = field(default_factory=dict, init=False)  # by tower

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

    def rehearse(self, run: Run, source: StreamedModel, plan: Plan) -> None:
        """Raise what a run would, from reading the samples to probing the model, at next to no cost."""
        if self.config.calibrates and self.examples is None:
            self._own_samples(run, source, plan._replace(samples=1))

    def probe(self, run: Run, source: StreamedModel, samples: Any) -> None:
        """Choose each tower's adapter. Refuse a tower that has nothing to compress, before any is worked on."""
        names = list(target_towers(source.meta_model)) if len(source.towers) > 1 else ["model"]
        for tower, name in enumerate(names):
            untraced = WholeModelAdapter, "it has no inputs to trace"
            kind, obstacle = adapter_type(source, run.device, samples[:1] * 2, tower) if samples else untraced
            if obstacle:
                whole = kind(source, run.device, samples[:1], for_fitting=True, tower=tower)
                first = whole.indices[0]
                if not whole.wiring(first, whole.block(first), whole.embed(), lambda _: True).names:
                    raise BlrinferError(f"in the {name}, {NOTHING_LEFT}")
                run.say(f"The {name} is compressed as one block, because {obstacle}")
            else:
                self._check_room(kind(source, run.device, samples[:1], for_fitting=True, tower=tower))
            self._adapter_types[tower] = kind

    def _check_room(self, adapter: ModelAdapter) -> None:
        """Refuse a size that the layers which must stay dense would fill. One block of each build is traced."""
        source, config, stream = adapter.source, self.config, adapter.embed()
        traced, left, total = dict[tuple[str, ...], list[str]](), dict[str, int](), 0
        for index in adapter.indices:
            sizes = {name: weight_of(layer).numel() for name, layer in dense_layers(source.blocks[index]).items()}
            if (build := tuple(sizes)) not in traced:
                traced[build] = adapter.wiring(index, adapter.block(index), stream, lambda _: True).names
            left |= {adapter.record_name(index, name): sizes[name] for name in sizes.keys() - traced[build]}
            total += sum(sizes.values())
        share = sum(left.values()) / total
        for name, taken in (("bits", share * 8 * source.dtype.itemsize), ("keep", share)):
            if left and taken >= (given := getattr(config, name) or math.inf) and not config.recipe.ranks:
                raise BlrinferError(
                    f"{option(name)} is {given:g}, and the layers that must stay dense take {taken:.3g} alone. Those, "
                    f"such as {min(left)}, share a weight or do not run once for each token of the calibration"
                )

    def adapter(self, run: Run, source: StreamedModel, samples: Any, plan: Plan, tower: int = 0) -> ModelAdapter:
        """Return a tower's adapter over this process's shard of the samples."""
        own = run.processes.shard(samples) if self.config.calibrates else samples
        return self._adapter_types[tower](source, run.device, own, 1, plan.home, for_fitting=True, tower=tower)

    def _generator(self, number: int) -> torch.Generator:
        return torch.Generator().manual_seed(self.config.seed + number)

    def _drawn_gradient(self, logits: Tensor, number: int) -> Tensor:
        """Return the cross-entropy's gradient at logits [..., classes], for labels that are drawn from them."""
        rows, generator = logits.flatten(0, -2), self._generator(number)
        parts = (part.float().softmax(-1).cpu() for part in rows.split(ROWS_AT_ONCE))
        labels = torch.cat([torch.multinomial(part, 1, generator=generator) for part in parts])
        cross_entropy_gradient(rows, labels.to(rows.device), gradient := torch.zeros_like(rows))
        return gradient.view_as(logits)

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        """Return a gradient at the outputs of one sample, whose second moment is the curvature of the loss."""
        generator = self._generator(number)
        return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]

    def unseen_samples(self, split: Split, least: int) -> Any:
        """Return the held-out samples in the form of the calibration's, or those if fewer than `least` are held out."""
        return split.held_out if len(split.held_out) >= least else split.calibration

    def rounding_allowance(self, outputs: list[Tensor]) -> float:
        """Return the loss that int8 activations may add to the sample that has these outputs."""
        if self.PREDICTS_TOKENS:
            return _ROUNDING_NATS * outputs[0].shape[:-1].numel()
        return _ROUNDING_ERROR**2 / 2 * sum(output.float().square().sum().item() for output in outputs)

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
