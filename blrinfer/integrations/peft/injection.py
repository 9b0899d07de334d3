"""Showing peft the dense model while it adds an adapter, so that the adapter is one that the dense model takes.

peft chooses its targets and shapes from stand-ins, which the real layers then replace. A sorted MLP with an adapter
computes its activations in the dense model's order and width, so the adapter's matrices are never rearranged.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.integrations.peft.layers import LoraExperts, LoraLinear, placeholder
from blrinfer.models.checkpoint.schema import BlrinferConfig
from blrinfer.models.experts import SplitExperts
from blrinfer.models.layers import NEURON_ORDER, base_of, source_shape_of
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.neurons import to_dense_order, to_stored_order

_LEAVE_LINEAR_LAYERS = ("LN_TUNING", "TRAINABLE_TOKENS")  # other methods of peft, which need nothing from here
_WITHOUT_WEIGHTS = (True, False, "gaussian", "orthogonal", "eva")  # initializations that do not read the base layer


def check_config(config: Any) -> None:
    """Refuse any adapter but a plain LoRA. Most others read or rewrite the dense weights."""
    refused = None
    if config.peft_type != "LORA":
        refused = config.peft_type.value
    elif config.init_lora_weights not in _WITHOUT_WEIGHTS:
        refused = f"init_lora_weights={config.init_lora_weights!r}"
    else:
        variants = [field.name for field in fields(config) if field.metadata.get("is_lora_variant")]
        names = ("use_dora", "lora_bias", "layer_replication", *variants)
        refused = next((name for name in names if getattr(config, name)), None)
    if refused:
        raise BlrinferError(f"blrinfer takes plain LoRA adapters, and this one has {refused}")


class _SortedMLP(NamedTuple):
    producers: list[Any]
    consumer: Any

    @property
    def layers(self) -> list[Any]:
        return [*self.producers, self.consumer]

    def use_dense_order(self) -> None:
        """Make the producers' outputs and the consumer's inputs those of the dense model. The MLP's result stays."""
        if not hasattr(self.consumer, "dense_neurons"):
            for layer in self.layers:
                layer.dense_neurons = source_shape_of(self.consumer)[1]
                layer.register_buffer("stored_neurons", getattr(self.consumer, NEURON_ORDER).long(), persistent=False)
            for layer in self.producers:
                layer.register_forward_hook(_spread_outputs)
            self.consumer.register_forward_pre_hook(_gather_inputs)


def _spread_outputs(layer: Any, _: Any, output: Tensor) -> Tensor:
    return to_dense_order(output, layer.stored_neurons, layer.dense_neurons, -1)


def _gather_inputs(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return to_stored_order(inputs[0], layer.stored_neurons, layer.dense_neurons, -1)


def _sorted_mlps(model: nn.Module) -> list[_SortedMLP]:
    found = {}
    for owner in model.modules():
        both = (getattr(holder, "quantization_config", None) for holder in (owner, getattr(owner, "config", None)))
        for records in (own for own in both if isinstance(own, BlrinferConfig)):
            # Where an earlier adapter wraps a layer, the layer comes later and takes the name.
            named = {name.replace(".base_layer", ""): own for name, own in base_of(owner).named_modules()}
            for name, record in records.reordered.items():
                if hasattr(consumer := named.get(name), NEURON_ORDER):
                    found[consumer] = _SortedMLP([named[producer] for producer in record["producers"]], consumer)
    if any(hasattr(module, NEURON_ORDER) and module not in found for module in model.modules()):
        raise BlrinferError("this is part of a compressed model with sorted MLPs; give peft the whole model")
    return list(found.values())


def _stand_in(real: Any) -> nn.Module:
    if isinstance(real, SplitExperts):
        dense: Any = nn.Module()
        dense.is_transposed = real.is_transposed
        for name in (name for name in real.stack_names() if "." not in name):
            dense.register_parameter(name, placeholder(real, *real.stack(name).shape))
        return dense
    height, width = source_shape_of(real)
    dense = nn.Linear(width, height, bias=False, device="meta")
    dense.weight, dense.bias = placeholder(real, height, width), real.bias  # peft may make the bias trainable
    return dense


def _swap(parent: nn.Module, replacements: dict[Any, Any]) -> None:
    for name, child in list(parent.named_children()):
        if child in replacements:
            setattr(parent, name, replacements[child])
        else:
            _swap(child, replacements)


def _check_weights_unused(model: nn.Module, config: Any, replaced: dict[Any, Any]) -> None:
    """Refuse options that would make peft copy or wrap a stand-in's weight, which has no values."""
    for name, module in model.named_modules():
        copied = name.endswith(tuple(config.modules_to_save or ())) and any(own in replaced for own in module.modules())
        # Of stacked experts, only those that lie in a submodule, as DBRX's do, take no adapter.
        own = [n for n in module.stack_names() if "." in n] if isinstance(module, SplitExperts) else ["weight"]
        targets = tuple(f".{target}" for target in config.target_parameters or ())
        wrapped = module in replaced and any(f".{name}.{part}".endswith(targets) for part in own)
        if copied or wrapped:
            keyword = "modules_to_save" if copied else "target_parameters"
            raise BlrinferError(f"{keyword} names {name}, which is compressed or sorted; use target_modules for it")


@torch.no_grad()
def _ignore_pruned(a: Tensor, order: Tensor) -> None:
    """Zero a new A's columns for pruned neurons. They then stay zero, and add no noise on the model that has them."""
    if not a.is_meta:
        a.copy_(to_dense_order(to_stored_order(a, order, a.shape[1], 1), order, a.shape[1], 1))


def _attach(model: nn.Module, adapter: str, replaced: dict[Any, Any], mlps: list[_SortedMLP]) -> None:
    """Fit peft's new layers to the real ones that they now wrap."""
    adapted = set()
    for lora in (module for module in model.modules() if isinstance(module, BaseTunerLayer)):
        if (real := lora.get_base_layer()) in replaced:
            adapted |= set(real.modules())
            lora.__class__ = LoraExperts if isinstance(real, SplitExperts) else LoraLinear
            if hasattr(real, NEURON_ORDER) and adapter in lora.lora_A:
                _ignore_pruned(lora.lora_A[adapter].weight, getattr(real, NEURON_ORDER))
    for mlp in mlps:
        if not adapted.isdisjoint(mlp.layers):
            mlp.use_dense_order()


@contextmanager
def as_dense(model: nn.Module, config: Any, adapter: str) -> Iterator[None]:
    """Within the context, the model has the dense model's modules and shapes, for peft to add an adapter to."""
    if config.peft_type in _LEAVE_LINEAR_LAYERS:
        yield
        return
    check_config(config)
    mlps = _sorted_mlps(model)
    if config.bias != "none" and any(layer.bias is not None for mlp in mlps for layer in mlp.producers):
        raise BlrinferError(f"this model's sorted MLPs store their biases in another order; drop bias={config.bias!r}")
    special = [module for module in model.modules() if isinstance(module, CompressedLinear | SplitExperts)]
    replaced = {real: _stand_in(real) for real in (*special, *(layer for mlp in mlps for layer in mlp.layers))}
    _check_weights_unused(model, config, replaced)
    _swap(model, replaced)
    try:
        yield
    finally:
        _swap(model, {stand_in: real for real, stand_in in replaced.items()})
    for real, stand_in in replaced.items():
        for parameter in set(real.parameters()) - set(stand_in.parameters()):
            parameter.requires_grad_(False)
    _attach(model, adapter, replaced, mlps)
