"""`blrinfer recover`: distillation from one checkpoint's folder to another's, with every layout kept as it is."""

import math
import os
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from blrinfer.converters.calibration.data import Split, recovery_windows
from blrinfer.converters.config import RecoveryConfig
from blrinfer.converters.context import Run, repeatably
from blrinfer.converters.resume import Scratch, fingerprint, folder_beside, resumable
from blrinfer.converters.training.distillation import Student, distil
from blrinfer.data.sources import local_text
from blrinfer.data.text import source_name, window_length
from blrinfer.distributed import SINGLE_PROCESS, process_group
from blrinfer.errors import BlrinferError, option
from blrinfer.eval.perplexity import evaluate_within, least_bytes
from blrinfer.integrations.transformers.plugin import publishable
from blrinfer.models.checkpoint.folder import check_destination
from blrinfer.models.checkpoint.load import load, load_meta_model, load_tokenizer, open_streamed, require
from blrinfer.models.checkpoint.save import save
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.checkpoint.verify import verify, weight_files
from blrinfer.models.devices import bfloat16_pays, pick_device
from blrinfer.models.footprint import footprint
from blrinfer.models.layers import shape_of, target_layers
from blrinfer.models.memory import LIBRARY_BYTES, MemoryBudget, enforcing, memory_budget
from blrinfer.models.streaming import StreamedModel

_SAVING = "saving"
_STATISTICS_TOKENS = 2**16
_BYTES_A_WEIGHT = 80  # the student's tiles, roots and optimizer, and the teacher
_PRECISIONS = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # as `accelerate launch` names them


def _require_memory(model: Any, teacher: Any, config: Any, memory: MemoryBudget) -> None:
    size, tokens = footprint(model, memory.device), config.batch_size * config.seq_len
    weights = sum(math.prod(shape_of(layer)) for layer in target_layers(model).values())
    kept_blocks = 2 if config.gradient_checkpointing else size.blocks
    a_token = size.itemsize * (4 * size.vocabulary + kept_blocks * (4 * size.widest + 16 * size.hidden))
    needed = LIBRARY_BYTES + _BYTES_A_WEIGHT * weights + 4 * size.end_bytes + tokens * a_token
    needed = max(needed, least_bytes([size, footprint(teacher, memory.device)], config.seq_len))
    advice = f"; a smaller {option('batch_size')} and {option('gradient_checkpointing')} need less"
    memory.require(needed, "recovering this model", advice)


def _recovered(run: Run, model: Any, teacher: StreamedModel, tokenizer: Any, config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the better of the model and its recovered copy, and the record's figures."""
    device, processes, blocks = run.device, run.processes, len(teacher.blocks)
    half = bfloat16_pays(device, model.config.get_text_config().hidden_size)
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION") or ("bf16" if half else "no")) not in _PRECISIONS:
        raise BlrinferError(f"the mixed precision is {precision}, and must be one of {', '.join(_PRECISIONS)}")
    # Each window is seen about twice: sampling one costs about as much as training on it.
    wanted = -(-config.steps * config.batch_size * processes.size // 2)
    if not run.scratch.done("windows"):
        run.scratch.save(
            "windows", recovery_windows(run, teacher.on(device, blocks), tokenizer, config, config.seq_len, wanted)
        )
        torch.cuda.empty_cache()  # the sampler took half of what was free
    windows = run.scratch.load("windows", [Split])

    def measure(scored: Any) -> dict[str, float]:
        return evaluate_within(run.memory, [StreamedModel.of(scored), teacher], windows.held_out, processes=processes)

    count = max(1, min(_STATISTICS_TOKENS // config.seq_len, wanted // 4) // processes.size) * processes.size
    batches = processes.shard(windows.calibration[torch.arange(count) % len(windows.calibration)]).to(device)
    before = measure(model)
    options = _PRECISIONS[precision], config.gradient_checkpointing, before["kl_divergence"]
    student = Student(run, model, batches.split(config.batch_size), *options)
    # Under a cap, each step reads the teacher's blocks one at a time.
    fell = distil(student, teacher.on(device, 0 if run.memory.capped else blocks), windows, config)
    result = student.stored(model) if fell else model
    del student
    if not fell or not (after := measure(result))["kl_divergence"] < before["kl_divergence"]:
        warnings.warn("training did not lower the held-out divergence, so the weights are unchanged", stacklevel=2)
        result, after = model, before
    sizes = {
        "windows": list(windows.calibration.shape),
        "steps": config.steps,
        "batch_size": config.batch_size * processes.size,
    }
    return result, sizes | {"seed": config.seed, "before": before, "after": after}


@torch.no_grad()
def recover(
    folder: Path,
    output: Path,
    teacher: str | None,
    config: RecoveryConfig,
    device: str | None,
    overwrite: bool,
    cap: int | None = None,
) -> dict[str, Any] | None:
    """Write the recovered model to `output`. Return the record of the run in the main process, and else None."""
    report, stored = inspect(folder)["report"], require(folder, "language")
    if not (teacher := teacher or report.get("source")):
        raise BlrinferError(f"{folder} does not say which model it was made from; name that with {option('teacher')}")
    # A run that was killed as it wrote the output may replace that.
    overwrite = overwrite or Scratch(folder_beside(output), SINGLE_PROCESS).done(_SAVING)
    check_destination(output, overwrite, source=folder, teacher=teacher, text=local_text(config.text))
    verify(weight_files(folder), required=False)  # or the damage would come out under a new checksum
    try:
        meta_teacher = load_meta_model(teacher)
    except BlrinferError as error:
        raise BlrinferError(f"the teacher, which {option('teacher')} names, cannot be opened: {error}") from error
    steps, length, batch_size = (100, 512, 2) if pick_device(device).type == "cpu" else (1000, 1024, 8)
    length = window_length(stored, config.seq_len, length)
    config = replace(config, steps=config.steps or steps, seq_len=length, batch_size=config.batch_size or batch_size)
    same = asdict(config) | {
        "model": fingerprint(folder),
        "text file": fingerprint(config.text),
        "teacher": [teacher, fingerprint(teacher)],
    }
    del same["gradient_checkpointing"]
    tokenizer, model = load_tokenizer(folder), load(folder)
    if meta_teacher.get_input_embeddings().num_embeddings != model.get_input_embeddings().num_embeddings:
        raise BlrinferError(f"the teacher {teacher} has another vocabulary than {folder}")

    with process_group(pick_device(device)) as (processes, where):
        _require_memory(model, meta_teacher, config, memory := memory_budget(where, cap))
        with (
            resumable(folder_beside(output), same, processes) as scratch,
            enforcing(memory),
            open_streamed(teacher) as dense,
        ):
            run = Run(memory, processes, scratch, progress=True)
            result, record = repeatably(where, lambda: _recovered(run, model, dense, tokenizer, config))
            record = {"teacher": teacher, "text": source_name(config.text), **record}
            check_destination(output, overwrite)
            scratch.save(_SAVING)
            if processes.is_main:
                result.config.quantization_config.report.setdefault("recoveries", []).append(record)
                save(publishable(result, tokenizer), output, overwrite)
    return record if processes.is_main else None
