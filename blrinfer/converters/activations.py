"""The choice of the trellis-coded layers that round their activations to int8.

Rounding moves a token's output by some d. With g the gradient there, the loss is expected to grow by (g . d)^2 / 2,
which is the Fisher approximation. Each token has its own g, so one with massive activations counts for what it costs.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.calibration.data import Split
from blrinfer.converters.calibration.survey import forward_pass
from blrinfer.converters.context import Conversion, Run
from blrinfer.converters.resources import Plan
from blrinfer.converters.tasks.base import Task
from blrinfer.formats.trellis import FLOAT_TOKENS, Trellis
from blrinfer.formats.weight import Weight
from blrinfer.models.layers import NEURON_ORDER, base_of, compressed_layers, replace_layer
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.streaming import StreamedModel
from blrinfer.models.tracing import Wiring, differentiable, watching

Group = tuple[str, ...]  # layers that read one input


def coded_layers(model: nn.Module) -> dict[str, CompressedLinear]:
    """Return the trellis-coded layers, which are those that can round their activations."""
    return {name: own for name, own in compressed_layers(model).items() if isinstance(own.codec, Trellis)}


def _with_activations(layer: Any, dtype: str) -> CompressedLinear:
    tensors = list(layer.compressed_weight.tensors.values())
    twin = CompressedLinear(Weight.from_tensors(layer.layout, replace(layer.codec, activations=dtype), tensors), None)
    twin.bias = layer.bias
    if hasattr(layer, NEURON_ORDER):
        twin.register_buffer(NEURON_ORDER, getattr(layer, NEURON_ORDER))
    return twin.train(layer.training)


def set_activations(model: nn.Module, names: Iterable[str], dtype: str) -> None:
    """Replace these trellis-coded layers by ones that share their tensors, and have activations of that type."""
    for name in names:
        replace_layer(model, name, _with_activations(model.get_submodule(name), dtype))


def _block_losses(run: Conversion, index: int, wiring: Wiring) -> dict[Group, float]:
    """Return the loss of each group that this process's samples reach, and save the gradient at the block's input."""
    adapter, block = run.adapter, run.adapter.block(index)
    layers, losses = coded_layers(block), dict[Group, float]()
    groups = [tuple(filter(layers.__contains__, group)) for group in wiring.experts + wiring.groups]
    rounding = {name: _with_activations(layer, "int8") for name, layer in layers.items()}
    slopes: dict[str, list[Tensor]] = {}  # each call's g . d, [tokens]

    def note(name: str, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():  # a short input is padded, since it would not be rounded
            rows = x.reshape(-1, x.shape[-1])
            padded = nn.functional.pad(rows, (0, 0, 0, max(0, FLOAT_TOKENS + 1 - len(rows))))
            change = rounding[name](padded)[: len(rows)].view_as(y).sub_(y)
        found = slopes.setdefault(name, [])
        (y := differentiable(y)).register_hook(lambda g: found.append((g * change).sum(-1).float().flatten()))
        return y.clone()

    def backward(ids: range, hidden: Tensor, gradient: Tensor) -> Tensor:
        hidden = hidden.detach().float().requires_grad_()
        with torch.enable_grad(), watching(layers, note):
            output = adapter.run(index, block, ids, hidden)
        if output.requires_grad:
            output.backward(gradient.float())
        for group in groups:  # whose members get the same rounded input, so their errors are not independent
            if parts := [torch.cat(slopes[name]) for name in group if slopes.get(name) and len(slopes[name][0])]:
                losses[group] = losses.get(group, 0) + torch.stack(parts).sum(0).square().sum().item() / 2
        slopes.clear()
        return (torch.zeros_like(hidden) if hidden.grad is None else hidden.grad).to(run.compute_dtype)

    streams = [run.scratch.load_stream(f"{name}-{index}", adapter.home) for name in ("input", "gradient")]
    gradient = adapter.stream(backward(*batch) for batch in adapter.batches(*streams))
    if index - 1 in adapter.indices:
        run.scratch.save_stream(f"gradient-{index - 1}", gradient)
    for name in ("input", "gradient"):
        run.scratch.drop_stream(f"{name}-{index}")
    return {tuple(map(partial(adapter.record_name, index), group)): loss for group, loss in losses.items()}


def _tower_losses(run: Conversion, task: Task, samples: Any, wirings: Mapping[int, Wiring]) -> dict[Group, float]:
    """Return the loss of each group that the samples reach, as a share of what the task allows."""
    allowed, own, losses = list[float](), dict[Group, float](), dict[Group, float]()

    def loss_gradient(outputs: list[Tensor], number: int) -> list[Tensor]:
        allowed.append(task.rounding_allowance(outputs))
        return task.loss_gradient(outputs, samples, number)

    forward_pass(run, loss_gradient, "Activations, forward")
    with run.adapter.without_embeddings():
        for index in run.track(run.adapter.indices[::-1], "Activations, backward"):
            own |= _block_losses(run, index, wirings[index])
    total = max(sum(run.processes.all_gather(sum(allowed))), 1e-30)
    for found in run.processes.all_gather(own):
        losses |= {group: losses.get(group, 0) + loss / total for group, loss in found.items()}
    return losses


def within_allowance(losses: Mapping[Group, float], values: Mapping[str, int]) -> list[str]:
    """Return the layers of groups whose losses sum to at most 1, taken in order of loss over arithmetic."""
    costs = {group: loss / max(1, sum(map(values.__getitem__, group))) for group, loss in losses.items()}
    chosen, left = list[str](), 1.0
    for group in sorted(filter(lambda own: math.isfinite(costs[own]), costs), key=costs.__getitem__):
        if losses[group] <= left:
            chosen, left = [*chosen, *group], left - losses[group]
    return chosen


def round_activations(
    run: Run, task: Task, model: StreamedModel, split: Split, plan: Plan, towers: Mapping[int, Mapping[int, Wiring]]
) -> None:
    """Give int8 activations to the layers that the config asks for. `towers` has the wiring of each one's blocks."""
    layers, asked = coded_layers(base := base_of(model.meta_model)), task.config.activation_dtype
    if asked == "int8" and not layers:
        run.say("No layer took the trellis code, so none rounds its activations")
    if asked == "float" or not layers:
        return
    if asked == "auto" and not run.scratch.done("activations"):
        samples, losses = task.unseen_samples(split, run.processes.size), dict[Group, float]()
        for tower, wirings in towers.items():
            on_tower = Conversion(
                **vars(run), config=task.config, adapter=task.adapter(run, model, samples, plan, tower)
            )
            losses |= _tower_losses(on_tower, task, samples, wirings)
            del on_tower
        run.scratch.save("activations", within_allowance(losses, {n: own.layout.values for n, own in layers.items()}))
    set_activations(base, run.scratch.load("activations") if asked == "auto" else layers, "int8")
