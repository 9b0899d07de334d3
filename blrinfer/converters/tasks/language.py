"""Tasks for causal language models, which calibrate on windows of text and, if they can see, on images too."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from blrinfer.converters.calibration.data import Split, split_text
from blrinfer.converters.calibration.inputs import captioned, split_pictures
from blrinfer.converters.calibration.sampling import bare_prompts, sample
from blrinfer.converters.context import Run
from blrinfer.converters.resources import Plan, batch_tokens
from blrinfer.converters.tasks.base import Task, cross_entropy_gradient, token_divergence
from blrinfer.errors import explained, option
from blrinfer.eval.perplexity import evaluate_within
from blrinfer.models.adapter import ModelAdapter, require_blockwise
from blrinfer.models.adapter.probing import probe_tokens
from blrinfer.models.layers import check_tokens
from blrinfer.models.streaming import StreamedModel

_COSTLY_TEXT = 256  # tokens. Sampled texts that are shorter add over 1% to the perplexity
_CAPTION_TOKENS = 128


class LanguageModeling(Task):
    """A causal language model, calibrated on windows of text, with the next-token loss."""

    UNCALIBRATED = (
        "and a language model comes out unusable: its perplexity runs to thousands or millions. "
        "The default calibration needs no data set either"
    )
    PREDICTS_TOKENS = True

    @property
    def tokenizer(self) -> Any:
        return getattr(self.preprocessor, "tokenizer", self.preprocessor)

    def _probe_text(self, run: Run, source: StreamedModel) -> None:
        self._adapter_types = {0: (kind := require_blockwise(source, run.device))}
        self._check_room(kind(source, run.device, probe_tokens(source)[:1], for_fitting=True))

    def samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        self._probe_text(run, source)
        if not run.scratch.done("windows"):
            run.scratch.save("windows", self._own_samples(run, source, plan))
        return run.scratch.load("windows", [Split])

    def _own_samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        if self.config.calibration not in ("self", "none"):
            split = split_text(self.config, self.tokenizer, plan.samples, plan.held_out, plan.length)
            check_tokens(source.meta_model, torch.cat(split))
            return split
        (resident, piece, batch), count = plan.sampling, plan.samples + plan.held_out
        if (pieces := -(-plan.length // piece)) > 1:  # a window is then several short texts
            advice = f". That costs quality, which a {option('calibration')} text would keep" * (piece < _COSTLY_TEXT)
            run.say(f"To save memory and time, the model samples texts of {piece} tokens{advice}")
        prompts = bare_prompts(source.meta_model, self.tokenizer, count * pieces)
        with explained(f"{type(source.meta_model).__name__} needs a {option('calibration')} text, as it cannot sample"):
            windows = sample(run, source.on(run.device, resident), prompts, piece, self.config.seed, batch)
        windows = windows.view(count, -1)
        return Split(windows[: plan.samples, : plan.length], windows[plan.samples :, : plan.length])

    def rehearse(self, run: Run, source: StreamedModel, plan: Plan) -> None:
        self._probe_text(run, source)
        if self.config.calibration in ("self", "none"):
            plan = plan._replace(samples=1, held_out=1, length=3, sampling=plan.sampling._replace(length=3, batch=2))
        elif self.tokenizer is None:  # as of a folder with only a config
            return
        LanguageModeling._own_samples(self, run, source, plan)

    def probe(self, run: Run, source: StreamedModel, samples: Any) -> None:
        """Windows of text were probed before they were sampled."""
        if not isinstance(samples, Tensor):
            super().probe(run, source, samples)

    def adapter(self, run: Run, source: StreamedModel, samples: Any, plan: Plan, tower: int = 0) -> ModelAdapter:
        tokens = batch_tokens(run.device, source.config.get_text_config().hidden_size)
        own = run.processes.shard(samples) if self.config.calibrates else samples
        kind = self._adapter_types[tower]
        return kind(source, run.device, own, max(1, tokens // plan.length), plan.home, for_fitting=True)

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        gradient = torch.zeros_like(logits := outputs[0])
        cross_entropy_gradient(logits[0, :-1], samples[number, 1:, None].to(logits.device), gradient[0, :-1])
        return [gradient]

    def figures(self, run: Run, model: StreamedModel, source: StreamedModel, split: Split) -> dict[str, Any]:
        return {
            "calibration_windows": list(split.calibration.shape),
            "calibration_sha256": hashlib.sha256(split.calibration.numpy().tobytes()).hexdigest(),
            "held_out": evaluate_within(run.memory, [model, source], split.held_out, processes=run.processes),
        }


class Captioning(LanguageModeling):
    """A vision-language model, calibrated on windows of text and on its own descriptions of the user's images."""

    def _captions(self, run: Run, source: StreamedModel, plan: Plan, paths: list[Any], length: int) -> list[Any]:
        model, numbered = source.on(run.device, plan.sampling.resident), list(enumerate(paths, self.config.seed))
        with explained(f"{type(model).__name__} cannot describe an image, so drop {option('images')}"):
            return [
                captioned(model, self.preprocessor, path, seed, length)
                for seed, path in run.track(numbered, "Captions")
            ]

    def samples(self, run: Run, source: StreamedModel, plan: Plan) -> Split:
        """The captions come first in calibration. The held-out part is the split of the text, and the captions."""
        paths, text = split_pictures(self.config, plan.samples), super().samples(run, source, plan)
        if not run.scratch.done("captions"):
            run.scratch.save("captions", self._captions(run, source, plan, [*paths[0], *paths[1]], _CAPTION_TOKENS))
        captions, used = run.scratch.load("captions"), len(paths.calibration)
        windows = [{"input_ids": window} for window in text.calibration.split(1)]
        return Split(captions[:used] + windows, (text, captions[used:]))

    def rehearse(self, run: Run, source: StreamedModel, plan: Plan) -> None:
        paths = split_pictures(self.config, plan.samples).calibration[:1]
        super().rehearse(run, source, plan)
        if self.preprocessor is not None:
            self.probe(run, source, self._captions(run, source, plan, paths, 2))

    def adapter(self, run: Run, source: StreamedModel, samples: Any, plan: Plan, tower: int = 0) -> ModelAdapter:
        seen = samples if tower == 0 else [example for example in samples if len(example) > 1]
        return Task.adapter(self, run, source, seen, plan, tower)

    def loss_gradient(self, outputs: list[Tensor], samples: Any, number: int) -> list[Tensor]:
        return [self._drawn_gradient(outputs[0], number)]

    def unseen_samples(self, split: Split, least: int) -> Any:
        text, captions = split.held_out
        windows = [{"input_ids": window} for window in text.held_out.split(1)]
        return captions + windows if len(captions) >= least else split.calibration

    def figures(self, run: Run, model: StreamedModel, source: StreamedModel, split: Split) -> dict[str, Any]:
        text, captions = split.held_out
        return super().figures(run, model, source, text) | {
            "calibration_images": len(split.calibration) - len(text.calibration),
            "held_out_captions": token_divergence(model.on(run.device, 0), source.on(run.device, 0), captions),
        }
