"""The commands that write a checkpoint."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blrinfer.cli.options import Adapter, Cap, Checkpoint, Device, Json, Model, Overwrite, Seed, Trust, Window
from blrinfer.cli.printing import activation_row, grouped, quality_rows, running_rows, share_rows, table
from blrinfer.progress import say
from blrinfer.sizes import duration, parse_share, parse_size, size


def compress(
    model: Model,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: the model's name plus -blr.")] = None,
    keep: Annotated[
        str | None, Option(metavar="SHARE", help="The share of the blocks' linear weights to store. Default: 0.8.")
    ] = None,
    bits: Annotated[
        float | None, Option(help="Make the best model at this many bits a weight, from 1 to 16. --keep is then a cap.")
    ] = None,
    structure: Annotated[
        str | None, Option(help="auto (pivoted tiles, the default), tlr, lowrank, monarch or blast.")
    ] = None,
    grid: Annotated[str | None, Option(help="strips:N or ROWSxCOLS. Default: the MLP in strips.")] = None,
    calibration: Annotated[
        str,
        Option(help="self (sampled from the model), a file, a data set, a folder of images or recordings, or none."),
    ] = "self",
    samples: Annotated[int | None, Option(help="Calibration windows. Default: 128 on a GPU, 32 on a CPU.")] = None,
    seq_len: Window = None,
    images: Annotated[
        Path | None, Option(help="A folder of images, for a vision-language model to calibrate on beside its text.")
    ] = None,
    towers: Annotated[bool, Option("--towers", help="Compress the vision tower too. It needs --images.")] = False,
    seed: Seed = 0,
    device: Device = None,
    revision: Annotated[str | None, Option(help="The branch, tag or commit of a model on the hub.")] = None,
    recipe: Annotated[Path | None, Option(help="A TOML file with a structure, a grid, exclusions or ranks.")] = None,
    overwrite: Overwrite = False,
    factor_dtype: Annotated[
        str, Option(help="int8, fp8, int4, or auto: the model's type, or the best under --bits and --max-size.")
    ] = "auto",
    embedding_dtype: Annotated[
        str, Option(help="int8, int6, int5, int4, float, or auto: what suits --max-size, and else float.")
    ] = "auto",
    activation_dtype: Annotated[
        str, Option(help="int8, float, or auto: trellis-coded layers round their inputs where that loses little.")
    ] = "auto",
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Make the best model whose files fit, such as 5GB.")
    ] = None,
    fit_gpu: Annotated[
        str | None, Option(metavar="SIZE", help="Make the best model that runs on a card of this size, such as 12GB.")
    ] = None,
    context: Annotated[int | None, Option(help="The tokens that are to fit that card. Default: 8192.")] = None,
    tensor_parallel: Annotated[int, Option(help="Cut tiles at the shards of this many GPUs, for serving.")] = 1,
    max_gpu_memory: Cap = None,
    scratch_dir: Annotated[
        Path | None, Option(help="Where to keep files while it works. Default: beside the output.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate size, memory, disk and time.")] = False,
    as_json: Json = False,
    _: Trust = False,
) -> None:
    """Compress a model and save it as a checkpoint. After an interruption, run it again to resume."""
    share, cap = parse_share(keep, "--keep"), parse_size(max_gpu_memory, "--max-gpu-memory")
    say(f"Opening {model}", os.environ.get("RANK", "0") == "0")  # importing torch alone takes seconds
    from blrinfer.converters.api import compress_to
    from blrinfer.converters.config import Config

    windows: dict[str, Any] = {"calibration": calibration, "samples": samples, "seq_len": seq_len, "seed": seed}
    windows |= {"images": images and str(images), "towers": towers}
    sizes = {
        "bits": bits,
        "factor_dtype": factor_dtype,
        "embedding_dtype": embedding_dtype,
        "activation_dtype": activation_dtype,
        "max_size": parse_size(max_size, "--max-size"),
        "fit_gpu": parse_size(fit_gpu, "--fit-gpu"),
        "context": context,
    }
    config = Config.from_options(share, structure, grid, recipe, **windows, **sizes, tensor_parallel=tensor_parallel)
    output = output or Path(f"{Path(model).resolve().name}-blr")
    report = compress_to(output, model, config, device, cap, scratch_dir, overwrite, revision=revision, dry_run=dry_run)
    if report is None:  # in a distributed run, only the first process reports
        return
    if as_json:
        print(json.dumps(report))
    elif dry_run:
        _print_estimate(report, config)
    else:
        _print_report(output, report)
    if all(flag is None for flag in (keep, bits, max_size, fit_gpu, recipe)) and factor_dtype == "auto":
        say("No size was given, so keep is 0.8. To save memory, try --bits 4: a quarter of 16-bit weights' bytes.")


def _print_estimate(found: dict[str, Any], config: Any) -> None:
    on_device, planned = found["device_bytes"], [("Memory and time", "planned only for a language model on text")]
    if found["seconds"] is not None:
        planned = [
            ("GPU to convert", "none, on the CPU" if on_device is None else f"{size(on_device)} at the least"),
            ("Host memory", f"about {size(found['host_bytes'])}"),
            ("Time", f"roughly {duration(found['seconds'])} on {found['device']}, the download aside"),
        ]
    table(
        [
            *share_rows(found, "at most " * config.counts_bytes),
            ("Embeddings", found["embedding_dtype"]),
            ("Size", f"{size(found['dense_bytes'])} -> {size(found['bytes'])}, embeddings included"),
            *running_rows(found["running"]),
            ("Scratch disk", size(found["scratch_bytes"])),
            *planned,
        ]
    )


def _print_report(output: Path, report: dict[str, Any]) -> None:
    calibration = report["calibration"]
    before, after, rows = report["dense_bytes"], report["bytes"], []
    if held_out := report.get("held_out"):
        origin = "sampled from the dense model" if calibration in ("self", "none") else f"of {calibration}"
        count = next((f"{held_out[unit]} {unit}" for unit in ("tokens", "images") if unit in held_out), "inputs")
        name = "Held-out text" if "tokens" in held_out else "Held out"
        rows = [(name, f"{count} {origin}; the baseline is the dense model"), *quality_rows(held_out)]
    if captions := report.get("held_out_captions"):
        rows += [("Held-out captions", f"{captions['tokens']} tokens by the dense model"), *quality_rows(captions)]
    table(
        [
            ("Saved", output),
            *share_rows(report),
            activation_row(report),
            ("Embeddings", report["embedding_dtype"]),
            ("Size", f"{size(before)} -> {size(after)} ({after / before:.1%}), embeddings included"),
            *running_rows(report.get("running")),
            ("Uncompressed", grouped(report["uncompressed"])),
            *rows,
        ]
    )


def import_checkpoint(
    source: Annotated[str, Argument(help="A hub id or a folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the checkpoint.")],
    overwrite: Overwrite = False,
) -> None:
    """Turn a checkpoint of the original BLAST or Monarch code into one of blrinfer's."""
    from blrinfer.converters.importing import import_checkpoint

    found = import_checkpoint(source, output, overwrite)
    kinds = Counter(layer["kind"] for layer in found["layers"])
    table(
        [
            ("Saved", output),
            ("Layers", ", ".join(f"{count} {kind}" for kind, count in kinds.items())),
            *share_rows(found),
            ("Size", size(found["bytes"])),
        ]
    )


def export(
    folder: Checkpoint,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the dense model.")],
    adapter: Adapter = None,
    overwrite: Overwrite = False,
    _: Trust = False,
) -> None:
    """Multiply the layers out into an ordinary checkpoint, for tools that do not know this format."""
    from blrinfer.converters.exporting import export

    dense_bytes = export(folder, output, overwrite, adapter)
    table([("Saved", output), ("Size", size(dense_bytes))])


def recover(
    folder: Checkpoint,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the recovered model.")],
    teacher: Annotated[str | None, Option(help="Default: the model that DIR was made from.")] = None,
    text: Annotated[
        str,
        Option(
            "--text",
            "--calibration",
            help="self (sampled from the teacher), a file, a data set, or a folder of images or recordings.",
        ),
    ] = "self",
    images: Annotated[
        Path | None, Option(help="A folder of images, for a vision-language model to train on beside its text.")
    ] = None,
    method: Annotated[str, Option(help="tiles, frozen, or auto: the fullest that fits in memory.")] = "auto",
    steps: Annotated[int | None, Option(help="Default: 1000 on a GPU, 100 on a CPU.")] = None,
    samples: Annotated[
        int | None, Option(help="Windows for the teacher to sample. Default: enough for two passes.")
    ] = None,
    seq_len: Window = None,
    batch_size: Annotated[
        int | None, Option(help="Windows a step and process. Default: 8 on a GPU, 2 on a CPU.")
    ] = None,
    rate: Annotated[
        float | None, Option(help="The learning rate, relative to the model's error. Default: 0.005.")
    ] = None,
    gradient_checkpointing: Annotated[bool, Option("--gradient-checkpointing", help="Trade time for memory.")] = False,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    max_gpu_memory: Cap = None,
    _: Trust = False,
) -> None:
    """Win back quality by distillation from the dense model. After an interruption, run it again to resume."""
    cap = parse_size(max_gpu_memory, "--max-gpu-memory")
    from blrinfer.converters.config import RecoveryConfig
    from blrinfer.converters.recover import recover_to
    from blrinfer.models.checkpoint.summary import inspect

    rate = RecoveryConfig.rate if rate is None else rate
    options = steps, samples, seq_len, batch_size, rate, gradient_checkpointing, seed, method
    config = RecoveryConfig(text, *options, images=None if images is None else str(images))
    if record := recover_to(output, folder, teacher, config, device, overwrite, cap):
        found = inspect(output)
        table([("Saved", output), ("Method", record["method"]), *share_rows(found), ("Size", size(found["bytes"]))])
        after = record["after"]
        count = next((f"{after[unit]} held-out {unit}" for unit in ("tokens", "images") if unit in after), None)
        print(f"On {count or 'held-out inputs'}, with the teacher as baseline:")
        pairs = zip(quality_rows(record["before"]), quality_rows(record["after"]), strict=True)
        table([("", "Before", "After"), *((name, old, new) for (name, old), (_, new) in pairs)])
