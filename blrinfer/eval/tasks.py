"""Tasks of lm-evaluation-harness, on a stored model."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blrinfer.data.text import window_length
from blrinfer.errors import BlrinferError, explained
from blrinfer.eval.perplexity import least_bytes
from blrinfer.integrations.peft.adapters import open_adapted
from blrinfer.models.checkpoint.load import load_tokenizer
from blrinfer.models.devices import pick_device
from blrinfer.models.footprint import footprint
from blrinfer.models.memory import MemoryBudget, enforcing, memory_budget


def _run_harness(
    name: str,
    adapter: Path | None,
    tasks: list[str],
    manager: Any,
    limit: int | None,
    seq_len: int | None,
    memory: MemoryBudget,
) -> Any:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    tokenizer = load_tokenizer(name)
    with open_adapted(name, adapter) as model:
        size, length = footprint(model.meta_model, memory.device), window_length(model.config, seq_len, 2048)
        memory.require(needed := least_bytes([size, size], length), "evaluation", "; a smaller --seq-len needs less")
        resident = int(min(size.blocks, (memory.bytes - needed) / size.block_bytes))
        harness = HFLM(model.on(memory.device, resident), tokenizer=tokenizer, backend="causal", max_length=length)
        with explained(f"the harness cannot load or run {', '.join(tasks)}"):
            results = simple_evaluate(harness, tasks=tasks, task_manager=manager, limit=limit)["results"]
    return {
        task: {key.removesuffix(",none"): value for key, value in metrics.items() if "," in key and value != "N/A"}
        for task, metrics in results.items()
    }


def measure_tasks(
    model: str,
    tasks: list[str],
    folder: Path | None,
    limit: int | None,
    seq_len: int | None,
    baseline: str | None,
    device: str | None,
    cap: int | None,
    adapter: Path | None = None,
) -> dict[str, Any]:
    """Score the model and then the baseline, one in memory at a time. `folder` has YAML files of custom tasks."""
    if find_spec("lm_eval") is None:
        raise BlrinferError("--tasks needs lm-evaluation-harness: pip install 'blrinfer[tasks]'")
    if folder is not None and not folder.is_dir():
        raise BlrinferError(f"the folder {folder} does not exist")
    from lm_eval.tasks import TaskManager

    manager = None if folder is None else TaskManager(include_path=str(folder), include_defaults=False)
    if manager is None or not set(tasks) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder and str(folder))  # indexing the built-in tasks takes seconds
    if unknown := [task for task in tasks if task not in manager.all_tasks]:
        raise BlrinferError(f"there is no task {unknown[0]!r}; see `lm-eval ls tasks`, or add yours with --task-dir")
    with enforcing(memory := memory_budget(pick_device(device), cap)), redirect_stdout(sys.stderr):
        ours, theirs = (
            name and _run_harness(name, own, tasks, manager, limit, seq_len, memory)
            for name, own in ((model, adapter), (baseline, None))
        )
    return {"model": model, "baseline": baseline, "limit": limit, "tasks": ours, "baseline_tasks": theirs}
