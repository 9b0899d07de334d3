"""Finding a model's blocks and their linear layers by walking its modules, whatever the architecture."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from blrinfer.errors import BlrinferError
from blrinfer.models.devices import running_dtype
from blrinfer.models.linear import CompressedLinear

NEURON_ORDER = "neuron_order"  # the buffer, on an MLP's last layer, that holds each neuron's original index


def is_dense(module: nn.Module) -> bool:
    """Whether the module is a plain affine map. A subclass with a forward of its own may not be one."""
    # Falcon's only adds the bias in a step of its own.
    return type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"


def dense_layers(block: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in block.named_modules() if is_dense(module)}


def compressed_layers(model: nn.Module) -> dict[str, CompressedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, CompressedLinear)}


def as_stored(layer: Any, weight: Tensor) -> Tensor:
    """Turn a weight [out, in] into the orientation that the layer keeps, or back. GPT-2's is transposed."""
    return weight.T if isinstance(layer, Conv1D) else weight


def weight_of(layer: Any) -> Tensor:
    """A dense layer's weight, [out, in]."""
    return as_stored(layer, layer.weight)


def bias_of(layer: Any) -> Tensor | None:
    return layer.bias


def set_dense(layer: Any, weight: Tensor, bias: Tensor | None) -> None:
    """Give a dense layer new parameters, leaving the old tensors, which others may share, as they are."""
    trainable = layer.weight.requires_grad
    layer.weight = nn.Parameter(as_stored(layer, weight).contiguous(), trainable)
    layer.bias = None if bias is None else nn.Parameter(bias, trainable)
    if isinstance(layer, Conv1D):
        layer.nf, layer.nx = weight.shape
    else:
        layer.out_features, layer.in_features = weight.shape


def shape_of(layer: Any) -> tuple[int, int]:
    """[out, in], of a dense or a compressed layer."""
    height, width = layer.layout.shape if isinstance(layer, CompressedLinear) else weight_of(layer).shape
    return height, width


def source_shape_of(layer: Any) -> tuple[int, int]:
    """The layer's shape in the dense model, which is larger if its MLP was narrowed."""
    return getattr(layer, "source_shape", None) or shape_of(layer)


def replace_layer(parent: nn.Module, name: str, layer: Any) -> None:
    layer.source_shape = source_shape_of(parent.get_submodule(name))
    parent.set_submodule(name, layer)


def resize(layer: Any, height: int, width: int) -> None:
    """Give a dense layer another shape, with parameters that have no values yet."""
    layer.source_shape, bias = source_shape_of(layer), bias_of(layer)
    set_dense(layer, layer.weight.new_empty(height, width), None if bias is None else bias.new_empty(height))


def free_parameter(parameter: Tensor) -> None:
    """Let go of a parameter's memory. It keeps its shape, and reads as zeros."""
    parameter.data = parameter.new_zeros(()).expand_as(parameter)


def copy_module(module: Any, device: torch.device | None, dtype: torch.dtype | None = None, keep: tuple = ()) -> Any:
    """A copy whose parameters share memory with the original wherever they need no conversion.

    Objects in `keep` are shared, not copied.
    """
    memo: dict[int, Any] = {id(kept): kept for kept in keep}
    for parameter in module.parameters():
        data = parameter.detach().to(device, dtype if parameter.is_floating_point() else None)
        memo[id(parameter)] = nn.Parameter(data, parameter.requires_grad)
    # A module may remember a result of its last pass, and deepcopy refuses a tensor that has a history.
    remembered = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    memo |= {id(value): value.detach() for value in remembered if not value.is_leaf}
    return copy.deepcopy(module, memo).to(device)


def working_copy(model: Any, device: torch.device) -> Any:
    stored = next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    dtype = running_dtype(stored, device)
    return copy_module(model, device, None if dtype == stored else dtype).eval()


def unshare(copied: nn.Module, original: nn.Module) -> None:
    shared = {parameter.data_ptr() for parameter in original.parameters()}
    for parameter in copied.parameters():
        if parameter.data_ptr() in shared:
            parameter.data = parameter.data.clone()


def base_of(model: Any) -> nn.Module:
    """The model without its head. Layer names are relative to it, so they hold for every head."""
    return model.base_model if hasattr(model, "base_model_prefix") else model


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_tokens(model: Any, tokens: Tensor) -> None:
    if tokens.max() >= model.get_input_embeddings().num_embeddings:
        raise BlrinferError(f"the tokenizer gives tokens that {model.name_or_path} has no embedding for")


def cache_keyword(model: nn.Module) -> str:
    """The name of the model's argument for its cache, which depends on the architecture and on transformers."""
    arguments = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of transformer blocks, and its name within the base model."""
    lists = [
        (name, module)
        for name, module in base_of(model).named_modules()
        if isinstance(module, nn.ModuleList) and (dense_layers(module) or compressed_layers(module))
    ]
    if not lists:
        raise BlrinferError(f"{type(model).__name__} has no list of blocks with linear layers in them")
    return max(lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()))


def target_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers that keep is a share of, by their names in the base model.

    In a model of transformers or diffusers they are those inside its blocks. In any other module they are all.
    """
    from_library = any(kind.__name__ in ("PreTrainedModel", "ModelMixin") for kind in type(model).__mro__)
    prefix, root = find_blocks(model) if from_library else ("", model)
    modules = root.named_modules(prefix=prefix)
    return {name: layer for name, layer in modules if name and (is_dense(layer) or isinstance(layer, CompressedLinear))}


def tensor_bytes(model: nn.Module) -> int:
    """The bytes of the tensors that a checkpoint of the model holds. Tied ones count once."""
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return sum(tensor.nbytes for tensor in tensors.values())
