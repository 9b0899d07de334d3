"""`blrinfer compress`: from a stored model to a checkpoint, neither of which is ever whole in memory."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from blrinfer.converters.compress import compress_other
from blrinfer.converters.language import convert
from blrinfer.converters.planning import plan_conversion, require_memory, stored_language_model
from blrinfer.converters.scratch import resumable
from blrinfer.converters.settings import Settings
from blrinfer.converters.unfinished import fingerprint, folder_for
from blrinfer.data.sources import local_text, pieces
from blrinfer.distributed import process_group
from blrinfer.errors import BlrinferError
from blrinfer.models.checkpoint.card import card_text
from blrinfer.models.checkpoint.folder import check_destination
from blrinfer.models.checkpoint.load import load_complete, load_tokenizer, open_streamed
from blrinfer.models.checkpoint.save import check_savable, save, save_streamed
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.devices import pick_device
from blrinfer.models.memory import enforcing, memory_budget
from blrinfer.sizes import size


def _require_disk(output: Path, needed: float) -> None:
    parent = next(path for path in output.resolve().parents if path.exists())
    if (free := shutil.disk_usage(parent).free) < needed:
        raise BlrinferError(f"the checkpoint needs {size(needed)}, and {parent} has {size(free)} free")


def compress_to(
    output: Path,
    source: str,
    settings: Settings,
    device: str | None = None,
    cap: int | None = None,
    scratch_dir: Path | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any] | None:
    """Gives the report, in the first process alone. After an interruption, the same call goes on."""
    check_destination(output, overwrite, source=source, text=local_text(settings.calibration))
    with process_group(pick_device(device)) as (processes, where):
        memory, build_meta_model = memory_budget(where, cap), stored_language_model(source, settings)
        if build_meta_model is None:
            if processes.size > 1:
                raise BlrinferError("only a language model's work can be shared; run one process")
            with enforcing(memory):
                model = load_complete(source, device_map=where)
                save(compress_other(model, None, None, settings, where, progress), output, overwrite)
            return inspect(output)["report"]

        plan, tokenizer = plan_conversion(build_meta_model, settings, memory, processes.size), load_tokenizer(source)
        require_memory(plan)
        if settings.calibration not in ("self", "none"):  # so that a mistake in it comes before the download
            any(pieces(settings.calibration, "train", "--calibration", tokenizer))
        run = {
            **asdict(settings),
            "model": [source, fingerprint(source), getattr(build_meta_model.config, "_commit_hash", None)],
            "text file": fingerprint(settings.calibration),
            "device type": where.type,
            "process count": processes.size,
        }
        folder = folder_for(output, scratch_dir)
        if folder.resolve().is_relative_to(output.resolve()):
            raise BlrinferError("--scratch-dir is inside the output folder, which appears only at the end; move it out")
        _require_disk(output, plan.output_bytes)
        with resumable(folder, run, processes) as scratch:
            scratch.require(plan.scratch_bytes)
            with open_streamed(source, scratch.folder) as dense:
                check_savable(dense.config)
                result = convert(
                    dense.with_split_experts(),
                    tokenizer,
                    settings,
                    plan,
                    scratch,
                    progress and processes.is_main,
                    processes,
                )
                if processes.is_main:
                    save_streamed(
                        result, tokenizer, card_text(result.config.quantization_config.report), output, overwrite
                    )
    return result.config.quantization_config.report if processes.is_main else None
