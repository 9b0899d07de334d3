"""Compressing any module from example inputs, with nothing known of its blocks.

The loss, the price and the correction for drift are the language models'. The module runs whole in each pass, so the
statistics of all its layers exist at once.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import watching
from blrinfer.converters.budget import budget_for
from blrinfer.converters.drift import corrected
from blrinfer.converters.settings import Settings
from blrinfer.converters.spending import Spender
from blrinfer.converters.statistics import Statistics, Wiring, accumulate, moment
from blrinfer.converters.structures import start_fit
from blrinfer.converters.survey import BlockSurvey
from blrinfer.converters.tiles import LayerFit
from blrinfer.errors import BlrinferError
from blrinfer.models.adapter import Stop
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.examples import Example, call, float_outputs
from blrinfer.models.layers import base_of, bias_of, copy_module, set_dense, target_layers, weight_of
from blrinfer.progress import track


def _probe(output: Any, classifies: bool, generator: torch.Generator) -> Tensor:
    """A random loss. The second moments of its gradients are the curvature of the divergence, or the squared error."""
    if classifies:
        logits = output.logits.float()
        labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
        return nn.functional.cross_entropy(logits, labels, reduction="sum")
    parts = [part for part in float_outputs(output) if part.requires_grad]
    if not parts:
        raise BlrinferError("no floating-point output of the module has a gradient through its linear layers")
    noises = (torch.randn(part.shape, generator=generator, device=part.device) for part in parts)
    return torch.stack([(part * noise).sum() for part, noise in zip(parts, noises, strict=True)]).sum()


class ModuleFitter:
    """Holds the dense module, and a copy whose layers are fitted in the order they run. Both are float32."""

    def __init__(
        self, model: nn.Module, examples: Sequence[Example], settings: Settings, device: torch.device, progress: bool
    ) -> None:
        """Without examples, the tiles are fitted to the weights alone."""
        self._dense, self._student = (
            copy_module(model, device, torch.float32).eval().requires_grad_(False) for _ in range(2)
        )
        self._examples, self._settings, self._device, self._progress = examples, settings, device, progress
        self._layers = target_layers(self._dense)
        self._half = bfloat16_pays(device, max(min(weight_of(layer).shape) for layer in self._layers.values()))
        self._statistics, self._rows = Statistics(), Counter[str]()

    def _call(self, model: nn.Module, example: Example) -> Any:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._half, cache_enabled=False):
            return call(model, example, self._device, torch.float32)

    def _moment(self, left: Tensor, right: Tensor) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            left, right = (side.detach().reshape(-1, side.shape[-1]) for side in (left, right))
            return moment(left, right, torch.bfloat16 if self._half else torch.float32)

    def _trace(self) -> list[list[str]]:
        """Layers that read one tensor form a group. Those that share a weight, or do not run just once, stay dense."""
        owners = Counter(id(weight) for _, weight in self._dense.named_parameters(remove_duplicate=False))
        wanted = {
            name: layer
            for name, layer in self._layers.items()
            if owners[id(layer.weight)] == 1 and self._settings.recipe.selects(name)
        }
        if not self._examples:
            return [[name] for name in wanted]
        calls: list[tuple[str, Tensor]] = []
        with watching(wanted, lambda name, x, _: calls.append((name, x))):
            self._call(self._dense, self._examples[0])
        counts, groups = Counter(name for name, _ in calls), dict[int, list[str]]()
        for name, x in calls:
            if counts[name] == 1:
                groups.setdefault(id(x), []).append(name)
        return list(groups.values())

    def _gather(self, groups: list[list[str]], classifies: bool) -> None:
        """H is a mean over a layer's rows and G a sum, so a layer that sees fewer rows counts for less."""
        inputs, gradients = self._statistics.inputs, self._statistics.gradients

        def note(name: str, first: bool, _: nn.Module, arguments: tuple[Tensor, ...], y: Tensor) -> Tensor:
            if first:
                accumulate(inputs, name, self._moment(arguments[0], arguments[0]))
            self._rows[name] += y.shape[:-1].numel()
            y = y if y.requires_grad else y.detach().requires_grad_()
            y.register_hook(lambda gradient: accumulate(gradients, name, self._moment(gradient, gradient)))
            return y.clone()  # the module may go on to change it in place

        hooks = {name: partial(note, name, name == group[0]) for group in groups for name in group}
        handles = [self._layers[name].register_forward_hook(hook) for name, hook in hooks.items()]
        generator = torch.Generator(self._device).manual_seed(self._settings.seed)
        for example in track(self._examples, "Survey", self._progress):
            with torch.enable_grad():
                _probe(self._call(self._dense, example), classifies, generator).backward()
        for handle in handles:
            handle.remove()
        for first, *others in groups if self._examples else ():
            inputs |= dict.fromkeys(others, inputs[first].div_(max(1, self._rows[first])))
        for name, total in (*inputs.items(), *gradients.items()):
            if not total.isfinite().all():
                raise BlrinferError(f"the dense module gives values that are not finite at {name}")

    def _settings_for(self, name: str) -> Settings:
        """With few rows a channel, both moments need more damping."""
        settings = self._settings.for_tokens(self._rows[name], min(weight_of(self._layers[name]).shape))
        damping = max(settings.method.gradient_damping, settings.method.input_damping)
        return replace(settings, method=replace(settings.method, gradient_damping=damping))

    def _start(self, name: str, target: Tensor, inputs: Tensor | None) -> LayerFit:
        gradients = self._statistics.gradients.get(name)
        return start_fit(self._settings_for(name), min(target.shape), target, gradients, inputs)

    def _observe(self, model: nn.Module, names: list[str], example: Example) -> dict[str, tuple[Tensor, Tensor]]:
        seen: dict[str, tuple[Tensor, Tensor]] = {}

        def note(name: str, x: Tensor, y: Tensor) -> None:
            seen[name] = (x.clone(), y.float().clone())
            if len(seen) == len(names):
                raise Stop

        with watching({name: base_of(model).get_submodule(name) for name in names}, note):
            self._call(model, example)
        return seen

    def _started_after_drift(self, names: list[str]) -> dict[str, LayerFit]:
        """Fits that aim from the inputs that the layers really get at the dense module's outputs."""
        sums, rows = dict[str, Tensor](), 0
        for example in self._examples:
            ours, theirs = (self._observe(model, names, example) for model in (self._student, self._dense))
            # Rows that are routed by their values may differ between the two, and cannot be paired.
            if all(name in ours and name in theirs and ours[name][1].shape == theirs[name][1].shape for name in names):
                x = ours[names[0]][0]
                accumulate(sums, "", self._moment(x, x))
                for name in names:
                    accumulate(sums, name, self._moment(theirs[name][1] - ours[name][1], x))
                rows += x.shape[:-1].numel()
        fits, inputs = {}, sums[""] / rows if rows else self._statistics.inputs.get(names[0])
        for name in names:
            target, damping = weight_of(self._layers[name]), self._settings_for(name).method.input_damping
            if rows and inputs is not None:
                target = corrected(target, inputs, sums[name] / rows, damping)
            fits[name] = self._start(name, target, inputs)
        return fits

    def run(self, classifies: bool, dtype_of: Callable[[str], torch.dtype]) -> dict[str, nn.Module]:
        """The new layers, by their names in the base model."""
        groups, statistics = self._trace(), self._statistics
        if not groups:
            raise BlrinferError("no linear layer is left to compress: each must run once in a forward pass")
        self._gather(groups, classifies)
        wiring = Wiring(groups, None).only(lambda name: name in statistics.gradients or not self._examples)
        survey = BlockSurvey(wiring, [], {})
        for name in track(wiring.names, "Spectra", self._progress):
            fit = self._start(name, weight_of(self._layers[name]), statistics.inputs.get(name))
            survey.add(name, fit, self._settings.recipe.rank_of(name))
        total = sum(weight_of(layer).numel() for layer in self._layers.values())
        fitted = sum(weight_of(self._layers[name]).numel() for name in wiring.names)
        budget = budget_for([survey], total, fitted, self._settings)[1]

        layers, student = dict[str, nn.Module](), base_of(self._student)
        for names in track(wiring.groups, "Fit", self._progress):
            spender = Spender(self._settings, budget, dtype_of(names[0]))
            fits = spender.fit(0, self._started_after_drift(names), self._settings.method.sweeps)
            layers |= spender.store(student, dict(fits), "")
            for name, fit in fits.items():
                set_dense(layer := student.get_submodule(name), fit.weight, bias_of(layer))
                statistics.inputs.pop(name, None)
                statistics.gradients.pop(name, None)
        return layers
