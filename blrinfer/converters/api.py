"""The converter's two entrances: `blrinfer.compress`, which returns a model, and the command, which writes one."""

import numbers
import operator
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blrinfer.compat import uncompiled
from blrinfer.converters.config import Config
from blrinfer.converters.estimate import estimate
from blrinfer.converters.job import Job
from blrinfer.data.sources import local_text
from blrinfer.distributed import process_group
from blrinfer.errors import BlrinferError
from blrinfer.integrations.peft.bases import resolved
from blrinfer.models.checkpoint.extras import source_weights
from blrinfer.models.checkpoint.folder import check_destination
from blrinfer.models.checkpoint.load import trusting
from blrinfer.models.checkpoint.sources import Source
from blrinfer.models.devices import pick_device
from blrinfer.models.examples import Example
from blrinfer.models.memory import memory_budget
from blrinfer.sizes import parse_share, parse_size


def compress(
    model: Source | nn.Module,
    keep: float | str | None = None,
    *,
    bits: float | None = None,
    structure: str | None = None,
    grid: str | None = None,
    calibration: str | os.PathLike[str] = "self",
    samples: int | None = None,
    seq_len: int | None = None,
    images: str | os.PathLike[str] | None = None,
    towers: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    recipe: str | os.PathLike[str] | None = None,
    example_inputs: Example | list[Example] | None = None,
    factor_dtype: str = "auto",
    embedding_dtype: str = "auto",
    activation_dtype: str = "auto",
    max_size: str | int | None = None,
    fit_gpu: str | int | None = None,
    context: int | None = None,
    tensor_parallel: int = 1,
    max_gpu_memory: str | int | None = None,
    scratch_dir: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Compress a model, and return the result as a new one with a `save_pretrained`. The source is not changed.

    Args:
        model: A hub id, a folder or a module. A stored LoRA adapter is merged into the base that it names.
        keep: The share of the blocks' linear weights to store, as 0.8 or "80%": by default 0.8.
        bits: What those layers may store for each of their weights, from 1 to 16. Each tile's rank and precision are
            then chosen together, and keep has no default: it is a cap on the arithmetic.
        structure: "auto", the default, for pivoted tiles on the grid that suits each layer; plain "tlr" or
            "lowrank"; "monarch" or "blast".
        grid: "strips:N" or "ROWSxCOLS", for every layer. By default the MLP is cut into strips, and Monarch and
            BLAST have 4x4.
        calibration: "self" for inputs that the model samples, a text, a folder of images or recordings, or "none".
        samples: Windows to calibrate on: by default 128 on a GPU and 32 on a CPU. Of images, 256 and 32.
        seq_len: Tokens in a window: by default 1024 on a GPU and 512 on a CPU.
        images: A folder of images, which a vision-language model describes and calibrates on beside its text.
        towers: Whether to compress the towers beside the main one too, such as a vision tower.
        seed: Chooses the windows.
        device: Where to work: by default a GPU if there is one. A model object's result comes back on that
            object's device, and any other result on this one.
        tokenizer: The tokenizer or processor: by default the one stored with the model. `save_pretrained`
            on the result writes it too.
        progress: Whether to show progress on stderr.
        recipe: A TOML file with a structure, a grid, layers to leave out, or ranks. Arguments override it.
        example_inputs: What any other module calibrates on: a tensor, a tuple of arguments or a dict of keywords,
            or a list of such batches.
        factor_dtype: "int8", "fp8" or "int4" for every layer. "auto" is the model's own type, or with `bits` or
            `max_size` the best for each layer.
        embedding_dtype: "int8", "int6", "int5" or "int4" for the embeddings and the head, or "float". With a
            `max_size` under nine tenths of the source, "auto" is the integer type that suits it, and else float.
        activation_dtype: "int8" to round the inputs of every trellis-coded layer in a prefill, or "float" for none.
            "auto" rounds them where the held-out loss is small.
        max_size: A cap on all the checkpoint's files, in bytes or as "5GB". Then keep has no default, and is a cap.
        fit_gpu: The memory of the card that is to run a language model, such as "12GB". The weights get what the KV
            cache, the workspace and the CUDA context leave, in the way of `max_size`.
        context: The tokens that are to fit that card: by default 8192, or the model's limit if that is lower.
        tensor_parallel: The number of GPUs that will serve the model together. Tiles are cut at the edges of their
            shards, so that each GPU holds and multiplies only its own.
        max_gpu_memory: A cap on the device's memory, in bytes or as "8GB". A result that is larger than the cap, or
            than what is free, comes back on the CPU.
        scratch_dir: Where to keep files while it works: by default the system's temporary folder. If it is
            given, the same call resumes from there after an interruption.
        revision: The branch, tag or commit of a model on the hub. All its files come from that one commit.
        trust_remote_code: Whether a stored model may run code of its own.

    The sizes, and the divergence from the source, are in `result.config.quantization_config.report`. A module that
    is not a transformers model has them in `result.quantization_config.report`.
    """
    if not isinstance(calibration, str | os.PathLike):
        raise BlrinferError(
            f"calibration takes a name or a path, and was given a {type(calibration).__name__}; save texts to a file"
        )
    if bits is not None and (isinstance(bits, bool) or not isinstance(bits, numbers.Real)):
        raise BlrinferError(f"bits takes a number such as 4 or 2.5, and {bits!r} was given")
    if not isinstance(grid, str | None):
        raise BlrinferError(f'grid takes a string such as "strips:4" or "4x4", and {grid!r} was given')
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise BlrinferError(f"tokenizer takes what AutoTokenizer loads, and was given a {type(tokenizer).__name__}")
    if not isinstance(model := uncompiled(model), nn.Module | str | os.PathLike):
        raise BlrinferError(f"compress takes a hub id, a folder or a module, and was given a {type(model).__name__}")
    model = model if isinstance(model, nn.Module) else os.path.expanduser(model)
    scratch_dir = scratch_dir and os.path.expanduser(scratch_dir)
    given = {"samples": samples, "seq_len": seq_len, "context": context}
    counts = {name: _whole(own, name) for name, own in given.items() if own is not None}
    config = Config.from_options(
        parse_share(keep, "keep"),
        structure,
        grid,
        recipe,
        **counts,
        calibration=os.fspath(calibration),
        images=None if images is None else os.path.expanduser(images),
        towers=bool(towers),
        seed=_whole(seed, "seed"),
        bits=None if bits is None else float(bits),
        factor_dtype=factor_dtype,
        embedding_dtype=embedding_dtype,
        activation_dtype=activation_dtype,
        max_size=parse_size(max_size, "max_size"),
        fit_gpu=parse_size(fit_gpu, "fit_gpu"),
        tensor_parallel=_whole(tensor_parallel, "tensor_parallel"),
    )
    memory = memory_budget(pick_device(device), parse_size(max_gpu_memory, "max_gpu_memory"))
    with trusting(trust_remote_code), resolved(model, revision) as (base, adapter):
        return Job(base, config, memory, tokenizer, example_inputs, adapter=adapter).to_memory(scratch_dir, progress)


def _whole(number: Any, name: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise BlrinferError(f"{name} takes a whole number, and {number!r} was given") from None


def compress_to(
    output: Path,
    source: str,
    config: Config,
    device: str | None = None,
    cap: int | None = None,
    scratch_dir: Path | None = None,
    overwrite: bool = False,
    progress: bool = True,
    revision: str | None = None,
    dry_run: bool = False,
) -> dict[str, Any] | None:
    """Compress a stored model into a folder. Return the report in the main process, and None in the others.

    A dry run makes the same checks, and returns estimates.
    """
    check_destination(output, overwrite, source=source, text=local_text(config.calibration), images=config.images)
    with resolved(source, revision) as (base, adapter), process_group(pick_device(device)) as (processes, where):
        check_destination(output, overwrite, source=base)
        config_only = dry_run and Path(base).is_dir() and not source_weights(Path(base))
        memory = memory_budget(where, cap)
        job = Job(base, config, memory, processes=processes, config_only=config_only, adapter=adapter)
        if not dry_run:
            return job.to_folder(output, scratch_dir, overwrite, progress)
        job.rehearse(output, scratch_dir)
        found = estimate(job.meta_model, job.task.config, job.plan, where, job.extras.tensor_bytes)
        return found if processes.is_main else None
