"""Recovery's two entrances: `blrinfer.recover`, which returns a model, and the command, which writes one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blrinfer.compat import uncompiled
from blrinfer.converters.config import RecoveryConfig
from blrinfer.converters.resume import SUFFIX, Scratch, fingerprint, folder_beside
from blrinfer.converters.training.recovery import Recovery, records_of
from blrinfer.data.sources import local_text
from blrinfer.distributed import SINGLE_PROCESS, process_group
from blrinfer.errors import BlrinferError, option
from blrinfer.models.checkpoint.folder import check_destination
from blrinfer.models.checkpoint.load import load, pinned, trusting
from blrinfer.models.checkpoint.save import save
from blrinfer.models.checkpoint.schema import BlrinferConfig
from blrinfer.models.checkpoint.sources import Source
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.checkpoint.verify import verify, weight_files
from blrinfer.models.devices import pick_device
from blrinfer.models.examples import Example
from blrinfer.models.layers import copy_module
from blrinfer.models.memory import memory_budget
from blrinfer.sizes import parse_size

_SAVING = "saving"  # the step after which a run may have touched its output


@contextmanager
def _teacher(given: Any, report: dict[str, Any], name: object) -> Iterator[Any]:
    """Yield the teacher. By default that is the model's source, at the commit that it was made from."""
    if given is not None:
        yield given
        return
    if not (source := report.get("source")):
        raise BlrinferError(f"{name} does not say which model it was made from; name that with {option('teacher')}")
    with pinned(source, report["revision"]) if report.get("revision") else nullcontext():
        yield source


def _load_intact(folder: Source) -> Any:
    inspect(folder)
    verify(weight_files(Path(folder)), required=False)  # or the damage would come out under a new checksum
    return load(folder)


def recover(
    model: Source | nn.Module,
    teacher: Source | nn.Module | None = None,
    *,
    calibration: str | os.PathLike[str] = "self",
    images: str | os.PathLike[str] | None = None,
    example_inputs: list[Example] | None = None,
    method: str = "auto",
    steps: int | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    rate: float = RecoveryConfig.rate,
    gradient_checkpointing: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    max_gpu_memory: str | int | None = None,
    scratch_dir: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Distil a dense model into a compressed one, and return the result as a new model of the same size.

    Args:
        model: A compressed model, or its folder. It is not changed.
        teacher: The dense model, as a module, a folder or a hub id: by default the one that `model` was made from.
        calibration: "self" for inputs that the teacher samples, a text, or a folder of images or recordings.
        images: A folder of images, for a vision-language model to train on beside its text.
        example_inputs: What any other module trains on: a list of batches, of which the last eighth is held out.
        method: "tiles" trains every value, and "frozen" only what is cheap. "auto" is the fullest that fits.
        scratch_dir: Where to keep the training's state. If it is given, the same call resumes from there.

    The other arguments are the flags of the command, or as in `compress`. The figures before and after are the last of
    the report's `recoveries`.
    """
    options = steps, samples, seq_len, batch_size, rate, gradient_checkpointing, seed, method
    config = RecoveryConfig(os.fspath(calibration), *options, images=None if images is None else os.fspath(images))
    memory = memory_budget(pick_device(device), parse_size(max_gpu_memory, "max_gpu_memory"))
    with trusting(trust_remote_code), ExitStack() as stack:
        source = uncompiled(model)
        loaded = source if isinstance(source, nn.Module) else _load_intact(source)
        adapted = any(type(module).__module__.startswith("peft.") for module in loaded.modules())
        if adapted or not isinstance(records := records_of(loaded), BlrinferConfig):
            raise BlrinferError("recover takes a model that blrinfer has compressed, with no adapter on it")
        if any(parameter.is_meta for parameter in loaded.parameters()):
            raise BlrinferError("recover cannot train an offloaded model; pass its folder instead")
        teacher = stack.enter_context(_teacher(uncompiled(teacher), records.report, "the model"))
        job = Recovery(loaded, teacher, config, memory, tokenizer, example_inputs)
        identity = {} if scratch_dir is None else job.identity(source)
        parent = scratch_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="blrinfer-"))
        folder = Path(parent, f"blrinfer-{fingerprint(identity)[:16]}{SUFFIX}")
        result, _ = stack.enter_context(job.running(folder, identity, progress))
        # Until here it shares with the model all the tensors that did not change.
        return copy_module(result, lambda _, tensor: tensor.clone())


def recover_to(
    output: Path,
    folder: Path,
    teacher: str | None,
    config: RecoveryConfig,
    device: str | None = None,
    overwrite: bool = False,
    cap: int | None = None,
) -> dict[str, Any] | None:
    """Write the recovered model to `output`. Return the record of the run in the main process, and else None."""
    with _teacher(teacher or None, inspect(folder)["report"], folder) as dense:
        # A run that was killed as it wrote the output may replace that.
        overwrite = overwrite or Scratch(folder_beside(output), SINGLE_PROCESS).done(_SAVING)
        inputs = {"text": local_text(config.text), "images": config.images}
        check_destination(output, overwrite, source=folder, teacher=dense, **inputs)
        model = _load_intact(folder)
        with process_group(pick_device(device)) as (processes, where):
            job = Recovery(model, dense, config, memory_budget(where, cap), processes=processes)
            with job.running(folder_beside(output), job.identity(folder), progress=True) as (result, scratch):
                check_destination(output, overwrite)
                scratch.save(_SAVING)
                if processes.is_main:
                    save(result, output, overwrite)
    return records_of(result).report["recoveries"][-1] if processes.is_main else None
