"""A recovery from end to end: from one checkpoint's folder to another's."""

import math
import os
import warnings
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

from blrinfer.converters.calibration import Windows
from blrinfer.converters.determinism import repeatably
from blrinfer.converters.recovery.corpus import gather
from blrinfer.converters.recovery.settings import Recovery
from blrinfer.converters.recovery.state import State
from blrinfer.converters.recovery.student import Student
from blrinfer.converters.recovery.train import distil
from blrinfer.converters.unfinished import fingerprint, folder_for
from blrinfer.data.sources import local_text
from blrinfer.data.text import source_name, window_length
from blrinfer.errors import BlrinferError
from blrinfer.eval.perplexity import evaluate_within, least_bytes
from blrinfer.integrations.transformers.plugin import publishable
from blrinfer.models.checkpoint.folder import check_destination
from blrinfer.models.checkpoint.load import load, load_meta_model, load_tokenizer, open_streamed, require
from blrinfer.models.checkpoint.save import save
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.devices import bfloat16_pays, pick_device
from blrinfer.models.footprint import footprint
from blrinfer.models.layers import shape_of, target_layers
from blrinfer.models.memory import LIBRARY_BYTES, MemoryBudget, enforcing, memory_budget
from blrinfer.models.streaming import StreamedModel

_STATISTICS_TOKENS = 2**16
_BYTES_A_WEIGHT = 80  # the student's tiles, roots and optimizer, and the teacher


def _accelerator(device: torch.device, config: Any) -> Accelerator:
    """bfloat16 where it pays, unless `accelerate launch` names another precision."""
    half = bfloat16_pays(device, config.get_text_config().hidden_size)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION") or ("bf16" if half else "no")
    if device.index:
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", str(device))
    sharing = DistributedDataParallelKwargs(broadcast_buffers=False)
    return Accelerator(cpu=device.type == "cpu", mixed_precision=precision, kwargs_handlers=[sharing])


def _with_defaults(settings: Recovery, config: Any, on_cpu: bool) -> Recovery:
    return replace(
        settings,
        steps=settings.steps or (100 if on_cpu else 1000),
        seq_len=window_length(config, settings.seq_len, 512 if on_cpu else 1024),
        batch_size=settings.batch_size or (2 if on_cpu else 8),
    )


def _require_memory(model: Any, teacher: Any, settings: Recovery, memory: MemoryBudget) -> None:
    assert settings.batch_size and settings.seq_len
    size, tokens = footprint(model, memory.device), settings.batch_size * settings.seq_len
    weights = sum(math.prod(shape_of(layer)) for layer in target_layers(model).values())
    kept_blocks = 2 if settings.gradient_checkpointing else size.blocks
    a_token = size.itemsize * (4 * size.vocabulary + kept_blocks * (4 * size.widest + 16 * size.hidden))
    needed = LIBRARY_BYTES + _BYTES_A_WEIGHT * weights + 4 * size.end_bytes + tokens * a_token
    needed = max(needed, least_bytes([size, footprint(teacher, memory.device)], settings.seq_len))
    memory.require(needed, "recovering this model", "; a smaller --batch-size and --gradient-checkpointing need less")


def _trained(
    model: Any,
    teacher: StreamedModel,
    tokenizer: Any,
    settings: Recovery,
    memory: MemoryBudget,
    state: State,
    accelerator: Accelerator,
) -> tuple[Windows, Student, dict[str, float]]:
    """With the windows, and the model's held-out figures before the training."""
    assert settings.steps and settings.seq_len and settings.batch_size
    device, length, blocks = memory.device, settings.seq_len, len(teacher.blocks)
    # Each window is seen about twice: sampling one costs about as much as training on it.
    wanted = -(-settings.steps * settings.batch_size * accelerator.num_processes // 2)
    windows = state.windows(
        lambda: gather(teacher.on(device, blocks), tokenizer, settings, length, wanted, accelerator)
    )
    torch.cuda.empty_cache()  # the sampler took half of what was free
    before = evaluate_within(memory, [StreamedModel.of(model), teacher], windows.held_out)

    count = max(1, min(_STATISTICS_TOKENS // length, wanted // 4) // accelerator.num_processes)
    mine = (torch.arange(count) + accelerator.process_index * count) % len(windows.calibration)
    batches = windows.calibration[mine].to(device).split(settings.batch_size)
    student = Student(model, batches, accelerator, settings.gradient_checkpointing)
    # Under a cap, each step reads the teacher's blocks one at a time.
    beside = teacher.on(device, 0 if memory.capped else blocks)
    distil(student, beside, windows, settings, before["kl_divergence"], state, accelerator)
    accelerator.end_training()
    return windows, student, before


@torch.no_grad()
def recover(
    folder: Path,
    output: Path,
    teacher_name: str | None,
    settings: Recovery,
    device: str | None,
    overwrite: bool,
    cap: int | None = None,
) -> dict[str, Any] | None:
    """Write the recovered model to `output`. Gives the record of the run, in the main process alone."""
    report, config = inspect(folder)["report"], require(folder, "language")
    teacher_name = teacher_name or report.get("source")
    if not teacher_name:
        raise BlrinferError(f"{folder} does not say which model it was made from; name that with --teacher")
    check_destination(output, overwrite, source=folder, teacher=teacher_name, text=local_text(settings.text))
    try:
        teacher_skeleton = load_meta_model(teacher_name)
    except BlrinferError as error:
        raise BlrinferError(f"the teacher, which --teacher names, cannot be opened: {error}") from error
    accelerator = _accelerator(pick_device(device), config)
    settings = _with_defaults(settings, config, accelerator.device.type == "cpu")
    assert settings.steps and settings.seq_len and settings.batch_size
    run = {
        **{name: value for name, value in asdict(settings).items() if name != "gradient_checkpointing"},
        "model": fingerprint(folder),
        "text file": fingerprint(settings.text),
        "teacher": teacher_name,
        "process count": accelerator.num_processes,
    }
    state = State(folder_for(output), run, accelerator)

    tokenizer, model = load_tokenizer(folder), load(folder)
    memory = memory_budget(accelerator.device, cap)
    _require_memory(model, teacher_skeleton, settings, memory)
    with enforcing(memory), open_streamed(teacher_name) as teacher:
        if teacher.meta_model.get_input_embeddings().num_embeddings != model.get_input_embeddings().num_embeddings:
            raise BlrinferError(f"the teacher {teacher_name} has another vocabulary than {folder}")
        training = partial(_trained, model, teacher, tokenizer, settings, memory, state, accelerator)
        windows, student, before = repeatably(memory.device, training)
        if not accelerator.is_main_process:
            return None
        result = student.stored(model)
        del student
        after = evaluate_within(memory, [StreamedModel.of(result), teacher], windows.held_out)
    if not after["kl_divergence"] < before["kl_divergence"]:
        warnings.warn("training did not lower the held-out divergence, so the weights are unchanged", stacklevel=2)
        result, after = model, before
    record = {
        "teacher": teacher_name,
        "text": source_name(settings.text),
        "windows": list(windows.calibration.shape),
        "steps": settings.steps,
        "batch_size": settings.batch_size * accelerator.num_processes,
        "seed": settings.seed,
        "before": before,
        "after": after,
    }
    result.config.quantization_config.report.setdefault("recoveries", []).append(record)
    save(publishable(result, tokenizer), output, overwrite)
    state.remove()
    return record
