"""The commands that measure a model: its quality and its speed."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from blrinfer.cli.options import Adapter, Cap, Device, Json, Model, Trust
from blrinfer.cli.printing import quality_rows, table, write
from blrinfer.errors import BlrinferError
from blrinfer.sizes import parse_size, size


def evaluate(
    model: Model,
    text: Annotated[str | None, Option(help="A file or a data set. Default: WikiText-2 from the hub.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a window. Default: 2048, or the model's limit.")] = None,
    max_windows: Annotated[int | None, Option(min=1, help="Score only the first windows.")] = None,
    images: Annotated[
        str | None, Option(help="For an image classifier: a folder, with one for each class in it.")
    ] = None,
    tasks: Annotated[str | None, Option(help="Tasks of lm-evaluation-harness, such as piqa,arc_easy.")] = None,
    task_dir: Annotated[Path | None, Option(help="A folder with YAML files of your own tasks.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Score only the first examples of each task.")] = None,
    baseline: Annotated[str | None, Option(help="A model to compare with, such as the dense one.")] = None,
    adapter: Adapter = None,
    device: Device = None,
    max_gpu_memory: Cap = None,
    as_json: Json = False,
    _: Trust = False,
) -> None:
    """Measure perplexity or accuracy, and with --baseline the divergence from another model."""
    if images is not None and any(flag is not None for flag in (text, seq_len, max_windows)):
        raise BlrinferError("--text, --seq-len and --max-windows are for language models; drop them, or --images")
    cap = parse_size(max_gpu_memory, "--max-gpu-memory")
    if tasks is None and (task_dir or limit):
        raise BlrinferError("--task-dir and --limit are for --tasks; for a text, use --max-windows")
    if tasks is not None and any(flag is not None for flag in (text, images, max_windows)):
        raise BlrinferError("--tasks bring their own data; drop --text, --images and --max-windows")
    from blrinfer.eval.images import measure_images
    from blrinfer.eval.perplexity import measure
    from blrinfer.eval.tasks import measure_tasks

    result: dict[str, Any] | None
    if tasks is not None:
        names = [name.strip() for name in tasks.split(",")]
        result = measure_tasks(model, names, task_dir, limit, seq_len, baseline, device, cap, adapter)
    elif images is not None:
        result = measure_images(model, images, baseline, device, cap, adapter)
    else:
        result = measure(model, text, seq_len, max_windows, baseline, device, cap, adapter)
    if result is None:  # in a distributed run, only the first process reports
        return
    if as_json:
        print(json.dumps(result if adapter is None else result | {"adapter": str(adapter)}))
    elif tasks is not None:
        _print_tasks(result)
    else:
        unit = "tokens" if images is None else "images"
        table([*quality_rows(result), (unit.capitalize(), result[unit]), ("Protocol", result["protocol"])])


def _print_tasks(result: dict[str, Any]) -> None:
    models = list(filter(None, (result["tasks"], result["baseline_tasks"])))
    rows = [(task, key, *(f"{m[task][key]:.4f}" for m in models)) for task in models[0] for key in models[0][task]]
    table([("Task", "Figure", "Model", "Baseline")[: 2 + len(models)], *rows])


def _parse_token_counts(text: str) -> list[int]:
    if not all(part.strip().isdecimal() and int(part) > 0 for part in text.split(",")):
        raise BlrinferError(f"--tokens takes positive counts such as 512,2048, and {text!r} was given")
    return [int(part) for part in text.split(",")]


def _speed_row(name: str, metrics: dict[str, Any]) -> tuple[str, ...]:
    ours, theirs = metrics["model"], metrics["baseline"]
    peaks = (size(side["peak_bytes"]) if side.get("peak_bytes") else "-" for side in (ours, theirs))
    rates = (f"{side['tokens_per_second']:,.1f}" for side in (ours, theirs))
    kernels = ", ".join(f"{kernel} {count}" for kernel, count in ours["kernels"].items())
    return (name, *rates, f"{metrics['speed_up']:.2f}x", *peaks, kernels or "dense")


def bench(
    model: Model,
    baseline: Annotated[
        str | None, Option(help="Default: a dense model of the same shape, with random weights.")
    ] = None,
    tokens: Annotated[str | None, Option(help="Prompt lengths. Default: 512,2048 on a GPU, 256 on a CPU.")] = None,
    compiled: Annotated[bool, Option("--compile", help="Run both models under torch.compile.")] = False,
    device: Device = None,
    as_json: Json = False,
    _: Trust = False,
) -> None:
    """Time prefill and decode, and measure peak memory, beside the dense model."""
    counts = None if tokens is None else _parse_token_counts(tokens)
    from blrinfer.eval.speed import bench

    result = bench(model, baseline, counts, compiled, device)
    if as_json:
        print(json.dumps(result))
        return
    write(f"{result['device']}, {result['dtype']}, back end {result['backend']}. Baseline: {result['baseline']}.\n")
    decode = "Decode, CUDA graph" if result["decode"]["cuda_graph"] else "Decode"
    table(
        [
            ("", "Tokens/s", "Baseline", "Speed-up", "Peak memory", "Baseline", "Stages by kernel"),
            *(_speed_row(f"Prefill {row['tokens']}", row) for row in result["prefill"]),
            _speed_row(decode, result["decode"]),
        ]
    )
