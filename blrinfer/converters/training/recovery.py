"""One recovery: its samples, its training and its verdict, for any kind of model."""

import gc
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from blrinfer.converters.calibration.data import Split, recovery_windows
from blrinfer.converters.config import Config, RecoveryConfig
from blrinfer.converters.context import Run, repeatably
from blrinfer.converters.resources import Plan, Sampling
from blrinfer.converters.resume import Scratch, fingerprint, resumable
from blrinfer.converters.tasks import Captioning, Denoising, LanguageModeling, task_type
from blrinfer.converters.training.distillation import Teacher, distil
from blrinfer.converters.training.loop import STATE
from blrinfer.converters.training.objective import Objective
from blrinfer.converters.training.planning import RecoveryPlan, plan_recovery
from blrinfer.converters.training.students import STUDENTS
from blrinfer.data.text import source_name, window_length
from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup
from blrinfer.errors import BlrinferError, explained, option
from blrinfer.models.checkpoint.load import (
    load_complete,
    load_meta_model,
    load_preprocessor,
    load_processor,
    open_streamed,
)
from blrinfer.models.checkpoint.modules import module_config
from blrinfer.models.devices import bfloat16_pays, start_backward_thread
from blrinfer.models.families import family_of, modality_of
from blrinfer.models.layers import check_tokens, copy_module, shape_of, target_layers, target_towers
from blrinfer.models.memory import MemoryBudget, enforcing
from blrinfer.models.streaming import StreamedModel

_STATISTICS_TOKENS = 2**16
_LEAST_PROBES, _MOST_PROBES = 8, 64  # samples for the statistics. The second is for any but windows of text
_INPUTS_A_BATCH, _MOST_INPUTS = 4, 2048  # images or latents, which all stay in the host's memory
_MOST_CAPTIONS = 512
_DIVERGENCES = ("kl_divergence", "caption_kl_divergence", "output_error")
_PRECISIONS = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # as `accelerate launch` names them


def records_of(model: Any) -> Any:
    """Return a model's `quantization_config`, or None. A module that is not from transformers has it itself."""
    holders = (model, getattr(model, "config", None))
    return next(filter(None, (getattr(own, "quantization_config", None) for own in holders)), None)


def _is_better(after: dict[str, float], before: dict[str, float]) -> bool:
    return all(after[name] < before[name] for name in _DIVERGENCES if name in before)


def _preprocessor(model: Any, config: RecoveryConfig, needed: bool) -> Any:
    """Return what reads the model's inputs, from the folder that it came from, or None."""
    if isinstance(model, PreTrainedModel) and model.name_or_path:
        with suppress(*[BlrinferError] * (not needed)):
            return (load_preprocessor if config.images is None else load_processor)(model.name_or_path)
    return None


class Recovery:
    """Making one checks the teacher, the options and the memory, before any work is done."""

    def __init__(
        self,
        model: Any,
        teacher: Any,
        config: RecoveryConfig,
        memory: MemoryBudget,
        preprocessor: Any = None,
        examples: Any = None,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        """`teacher` is a module, a folder or a hub id. Neither model is changed."""
        self.model, self.memory, self.processes = model, memory, processes
        self._name = None if isinstance(teacher, nn.Module) else str(teacher)
        self._meta: Any
        try:
            # Only transformers' models can be read a block at a time.
            self._teacher = load_complete(teacher) if self._name and module_config(teacher) is not None else teacher
            self._meta = self._teacher if isinstance(self._teacher, nn.Module) else load_meta_model(teacher)
        except BlrinferError as error:
            raise BlrinferError(f"the teacher, which {option('teacher')} names, cannot be opened: {error}") from error
        asked = Config(
            calibration=config.text, samples=config.samples or None, seq_len=config.seq_len, seed=config.seed
        )
        kind = task_type(model, asked := replace(asked, images=config.images), examples)
        if preprocessor is None and examples is None:
            preprocessor = _preprocessor(model, config, config.text != "self" or config.images is not None)
        if config.images is not None and not hasattr(preprocessor, "image_processor"):
            raise BlrinferError("describing images needs the model's processor; pass it as tokenizer=")
        self.task: Any = kind(asked, preprocessor, examples)
        self._on_text = isinstance(self.task, LanguageModeling)
        steps, length, batch_size = (100, 512, 2) if memory.device.type == "cpu" else (1000, 1024, 8)
        batch_size = config.batch_size or (batch_size if self._on_text else 1)
        self.config: Any = replace(config, steps=config.steps or steps, batch_size=batch_size)
        if self._on_text:
            self.config = replace(self.config, seq_len=window_length(model.config, config.seq_len, length))
            if family_of(self._meta) != "language":
                raise BlrinferError(f"the teacher is a {type(self._meta).__name__}, and not a causal language model")
            if len({len(own.get_input_embeddings().weight) for own in [model, self._meta]}) > 1:
                raise BlrinferError(f"the teacher {self._meta.name_or_path} has another vocabulary than the model")
            if config.images is None and len(target_towers(model)) > 1:
                warnings.warn(f"without {option('images')}, the vision tower is not trained", stacklevel=2)
        self._plan(config.method)

    def _plan(self, method: str, rank: int | None = None) -> RecoveryPlan:
        config = replace(self.config, method=method)
        return plan_recovery(self.model, self._meta, config, self.memory, self.processes, self._on_text, rank)

    def identity(self, source: Any) -> dict[str, Any]:
        """Return all that must be the same for a run to resume from another. `source` is the model or its folder."""
        teacher = fingerprint(self._teacher) if self._name is None else [self._name, fingerprint(self._name)]
        inputs = [fingerprint(self.config.text), fingerprint(self.config.images), fingerprint([self.task.examples])]
        same = asdict(self.config) | {"model": fingerprint(source), "text file": inputs, "teacher": teacher}
        del same["gradient_checkpointing"]
        return same

    @contextmanager
    def running(self, folder: Path, identity: dict[str, Any], progress: bool) -> Iterator[tuple[Any, Scratch]]:
        """Yield a recovered copy of the model, with the run's record in its report. The scratch folder goes after."""
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            scratch = stack.enter_context(resumable(folder, identity, self.processes))
            stack.enter_context(enforcing(self.memory))
            if isinstance(self._teacher, nn.Module):
                teacher = StreamedModel.of(self._teacher)
            else:
                teacher = stack.enter_context(open_streamed(self._teacher, scratch.folder))
            # A saved state is of one method and rank, and the free memory may have changed since.
            plan = self._plan(*scratch.load("method")) if scratch.done(STATE) else self._plan(self.config.method)
            run = Run(self.memory, self.processes, scratch, progress)
            start_backward_thread(run.device)
            result, record = repeatably(run.device, lambda: self._recovered(run, teacher, plan))
            given = source_name(self.config.text) if self.task.examples is None else "example_inputs"
            origin = {"teacher": self._name or getattr(self._teacher, "name_or_path", None), "text": given}
            records_of(result).report.setdefault("recoveries", []).append(origin | record)
            yield result, scratch

    def _windows(self, run: Run, teacher: StreamedModel, plan: RecoveryPlan, wanted: int) -> Split:
        if not run.scratch.done("windows"):
            if not plan.teacher_samples and self.config.samples != 0:
                run.say("The teacher is too large to sample from here, so the compressed model writes the text")
            writer = teacher if plan.teacher_samples else StreamedModel.of(self.model)
            resident = writer.on(run.device, len(writer.blocks) * (self.config.samples != 0))
            windows = recovery_windows(run, resident, self.task.tokenizer, self.config, self.config.seq_len, wanted)
            check_tokens(self.model, torch.cat(windows))
            run.scratch.save("windows", windows)
            del resident
            torch.cuda.empty_cache()  # the sampler took half of what was free
        return run.scratch.load("windows", [Split])

    def _inputs(self, run: Run, teacher: StreamedModel, wanted: int) -> Split:
        batched = isinstance(self.task, Denoising) or modality_of(self.model) == "image"
        count = self.config.samples or min(_MOST_INPUTS, max(32, wanted * (_INPUTS_A_BATCH if batched else 1)))
        training, held_out = self.task.samples(run, teacher, Plan(count, 0, 0))
        if not held_out and len(training) < 2:
            raise BlrinferError("example_inputs must be a list of at least two batches, as one is held out")
        return Split(training, held_out) if held_out else Split(training[:-1], training[-1:])

    def _with_captions(self, run: Run, teacher: StreamedModel, plan: RecoveryPlan, wanted: int) -> tuple[Split, Split]:
        """Return the windows with the teacher's descriptions of images: as the task measures them, and as batches."""
        sampling = Sampling(plan.teacher_samples * len(teacher.blocks), 0, 0)
        samples = self.task.samples(run, teacher, Plan(min(_MOST_CAPTIONS, wanted), 0, 0, sampling=sampling))
        text, captions = samples.held_out
        return samples, Split(samples.calibration, [*captions, *({"input_ids": own} for own in text.held_out.split(1))])

    def _precision(self) -> torch.dtype:
        width = max(min(shape_of(layer)) for layer in target_layers(self.model).values())
        half = bfloat16_pays(self.memory.device, width)
        if (name := os.environ.get("ACCELERATE_MIXED_PRECISION") or ("bf16" if half else "no")) not in _PRECISIONS:
            raise BlrinferError(f"the mixed precision is {name}, and must be one of {', '.join(_PRECISIONS)}")
        return _PRECISIONS[name]

    def _recovered(self, run: Run, teacher: StreamedModel, plan: RecoveryPlan) -> tuple[Any, dict[str, Any]]:
        """Return a copy of the better of the model and its trained form, and the record's figures."""
        config, precision, kind = self.config, self._precision(), STUDENTS[plan.method]
        run.say(f"The method is {plan.method}, which trains {kind.TRAINS.format(rank=plan.rank)}")
        # Each window is seen about twice: sampling one costs about as much as training on it.
        wanted = -(-config.steps * config.batch_size * run.processes.size // 2)
        if self._on_text:
            samples = trained = self._windows(run, teacher, plan, wanted)
            probes = max(_LEAST_PROBES, min(_STATISTICS_TOKENS // config.seq_len, wanted // 4))
            sizes: dict[str, Any] = {"windows": list(samples.calibration.shape)}
            if isinstance(self.task, Captioning):  # which finds the windows in the scratch folder
                samples, trained = self._with_captions(run, teacher, plan, wanted)
                sizes["images"] = len(trained.calibration) - sizes["windows"][0]
        else:
            samples = trained = self._inputs(run, teacher, wanted)
            probes, sizes = _MOST_PROBES, {"batches": len(samples.calibration)}

        def measure(model: Any) -> dict[str, float]:
            found = self.task.figures(run, StreamedModel.of(model), teacher, samples)
            captions = found.get("held_out_captions")
            return found["held_out"] | ({"caption_kl_divergence": captions["kl_divergence"]} if captions else {})

        with explained("the model cannot be compared with its teacher"):
            before = measure(self.model)
        objective = Objective(self.task, trained, run.device, plan.windows_at_once)
        run.scratch.save("method", [plan.method, plan.rank])
        student = kind(run, self.model, objective, precision, plan, probes)
        at_once = math.gcd(config.batch_size, plan.windows_at_once)
        fell = distil(student, Teacher(teacher, objective, plan.resident_teacher, at_once), config)
        result = student.stored() if fell else None
        del student
        gc.collect()  # its blocks and its changes refer to themselves
        if result is None or not _is_better(after := measure(result), before):
            warnings.warn("training did not lower the held-out divergence, so the weights are unchanged", stacklevel=2)
            result, after = copy_module(self.model), before
        sizes |= {"steps": config.steps, "batch_size": config.batch_size * run.processes.size, "seed": config.seed}
        return result, {"method": plan.method, **sizes, "before": before, "after": after}
