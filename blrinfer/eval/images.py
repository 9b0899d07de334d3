"""An image classifier's accuracy on a folder of images, and its agreement with a baseline."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blrinfer.data.images import ImageBatches, list_images
from blrinfer.errors import BlrinferError
from blrinfer.integrations.peft.adapters import with_adapter
from blrinfer.models.checkpoint.load import load_image_processor, load_to_run
from blrinfer.models.devices import pick_device
from blrinfer.models.examples import Example, outputs_of
from blrinfer.models.memory import enforcing, memory_budget
from blrinfer.progress import track


def _labels(paths: Sequence[Path], config: Any) -> Tensor | None:
    """Return each image's class, from a folder name that is a class index, a label or an unambiguous synonym."""
    classes: dict[str, set[int]] = {}
    for number, label in config.id2label.items():
        for synonym in label.split(","):
            classes.setdefault(synonym.strip().lower(), set()).add(number)
    known = {name: numbers.pop() for name, numbers in classes.items() if len(numbers) == 1}
    known = {str(n): n for n in config.id2label} | known | {label.lower(): n for n, label in config.id2label.items()}
    found = [known.get(path.parent.name.lower()) for path in paths]
    if all(label is None for label in found):
        return None
    if None in found:
        raise BlrinferError(f"the folder {paths[found.index(None)].parent} names no class of the model, as others do")
    return torch.tensor(found)


def _proportion(name: str, hits: Tensor) -> dict[str, float]:
    mean = hits.double().mean().item()
    return {name: mean, f"{name}_standard_error": math.sqrt(mean * (1 - mean) / len(hits))}


@torch.no_grad()
def classify(
    model: Any, baseline: Any, batches: Sequence[Example], labels: Tensor | None, progress: bool
) -> dict[str, float]:
    models = [model] if baseline is None else [model, baseline]
    rows = [[outputs_of(one, batch)[0].cpu() for one in models] for batch in track(batches, "Evaluating", progress)]
    ours, *others = (torch.cat(parts).log_softmax(-1) for parts in zip(*rows, strict=True))
    if not all(scores.isfinite().all() for scores in (ours, *others)):
        raise BlrinferError("the logits are not finite")
    result: dict[str, float] = {"images": len(ours)}
    if labels is not None:
        result |= _proportion("accuracy", ours.argmax(-1) == labels)
    for theirs in others:
        if labels is not None:
            result |= _proportion("baseline_accuracy", theirs.argmax(-1) == labels)
        result |= _proportion("agreement", ours.argmax(-1) == theirs.argmax(-1))
        result["kl_divergence"] = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    return result


def measure_images(
    name: str,
    folder: str,
    baseline_name: str | None,
    device: str | None,
    cap: int | None = None,
    adapter: Path | None = None,
) -> dict[str, Any]:
    memory, paths = memory_budget(pick_device(device), cap), list_images(folder, "--images")
    with enforcing(memory):
        model = with_adapter(load_to_run(name, memory.device, "image"), adapter)
        baseline = load_to_run(baseline_name, memory.device, "image") if baseline_name else None
        if baseline is not None and baseline.config.id2label != model.config.id2label:
            raise BlrinferError(f"{baseline_name} has other classes than {name}, so they cannot be compared")
        if (labels := _labels(paths, model.config)) is None and baseline is None:
            raise BlrinferError(f"no folder in {folder} names a class of the model; pass --baseline for agreement")
        result = classify(model, baseline, ImageBatches(paths, load_image_processor(name)), labels, True)
    return {**result, "model": name, "baseline": baseline_name, "protocol": f"all images under {Path(folder).name}"}
