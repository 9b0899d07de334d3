"""Finding a model's blocks and their linear layers by walking its modules, whatever the architecture."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from blrinfer.errors import BlrinferError
from blrinfer.models.linear import CompressedLinear, JoinedLinear

NEURON_ORDER = "neuron_order"  # the buffer, on an MLP's last layer, that holds each neuron's original index
_TOWERS = "blrinfer_towers"  # the attribute of a model that names its target towers


def is_dense(module: nn.Module) -> bool:
    """Return whether the module is a plain affine map. A subclass with a forward of its own may not be one."""
    # Falcon's only adds the bias in a step of its own.
    plain = nn.Linear.forward, JoinedLinear.forward, Conv1D.forward
    return type(module).forward in plain or type(module).__name__ == "FalconLinear"


def dense_layers(block: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in block.named_modules() if is_dense(module)}


def compressed_layers(model: nn.Module) -> dict[str, CompressedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, CompressedLinear)}


def as_stored(layer: Any, weight: Tensor) -> Tensor:
    """Turn a weight [out, in] into the orientation that the layer keeps, or back. GPT-2's is transposed."""
    return weight.T if isinstance(layer, Conv1D) else weight


def weight_of(layer: Any) -> Tensor:
    """Return a dense layer's weight as [out, in]."""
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
    """Return [out, in] for a dense or a compressed layer."""
    height, width = layer.layout.shape if isinstance(layer, CompressedLinear) else weight_of(layer).shape
    return height, width


def source_shape_of(layer: Any) -> tuple[int, int]:
    """Return the layer's shape in the dense model, which is larger if its MLP was pruned."""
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


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on that device. A matrix that was freed takes no memory there either."""
    freed = tensor.dim() == 2 and not any(tensor.stride())
    return tensor[:1, :1].to(device).as_strided(tensor.shape, (0, 0)) if freed else tensor.to(device)


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the parameters and buffers, a tied one under each of its names."""
    both = (find(prefix, remove_duplicate=False) for find in (module.named_parameters, module.named_buffers))
    return dict(chain(*both))


def copy_module(
    module: Any, value: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor, prefix: str = "", shared: Any = None
) -> Any:
    """Return a copy whose tensors `value` gives, from their names and the old ones. By default they share memory.

    Ties are kept, and the object `shared` is not copied.
    """
    memo: dict[int, Any] = {id(shared): shared}
    for name, tensor in named_tensors(module, prefix).items():
        if id(tensor) not in memo:
            new = value(name, tensor).detach()
            memo[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
    # A module may remember a result of its last pass, and deepcopy refuses a tensor that has a history.
    remembered = (own for part in module.modules() for own in vars(part).values() if isinstance(own, Tensor))
    return copy.deepcopy(module, memo | {id(own): own.detach() for own in remembered if not own.is_leaf})


def base_of(model: Any) -> nn.Module:
    """Return the model without its head. Layer names are relative to it, so they hold for every head."""
    return model.base_model if hasattr(model, "base_model_prefix") else model


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_tokens(model: Any, tokens: Tensor) -> None:
    if tokens.max() >= model.get_input_embeddings().num_embeddings:
        raise BlrinferError(f"the tokenizer gives tokens that {model.name_or_path} has no embedding for")


def cache_keyword(model: nn.Module) -> str:
    """Return the name of the model's argument for its cache, which depends on the architecture and on transformers."""
    arguments = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")


def find_towers(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Return the base model's lists of blocks with linear layers, such as an encoder's and a decoder's, by name."""
    towers: dict[str, nn.ModuleList] = {}
    for name, module in base_of(model).named_modules():
        outermost = isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{own}." for own in towers))
        if outermost and (dense_layers(module) or compressed_layers(module)):
            towers[name] = module  # type: ignore[assignment]
    return towers


def _dense_size(module: nn.Module) -> int:
    """Return the size of the module's own parameters in the dense model, so that compression changes no ranking."""
    if is_dense(module) or isinstance(module, CompressedLinear):
        return math.prod(source_shape_of(module))
    return sum(parameter.numel() for parameter in module.parameters(recurse=False))


def _text_towers(model: Any, towers: dict[str, nn.ModuleList]) -> dict[str, nn.ModuleList]:
    """Return the towers that lie nearest to a decoder's token embeddings, or all for any other model."""
    if len(towers) > 1 and getattr(model, "main_input_name", "") == "input_ids" and not model.config.is_encoder_decoder:
        with suppress(NotImplementedError, AttributeError):  # as from a model with no one table of embeddings
            embeddings = model.get_input_embeddings()
            path = next((name for name, module in base_of(model).named_modules() if module is embeddings), "")
            while path := path.rpartition(".")[0]:
                if near := {name: tower for name, tower in towers.items() if name.startswith(f"{path}.")}:
                    return near
    return towers


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """Return the name and the blocks of the main tower: the language model if there is one, or else the largest."""
    if not (towers := find_towers(model)):
        raise BlrinferError(f"{type(model).__name__} has no list of blocks with linear layers in them")
    return max(_text_towers(model, towers).items(), key=lambda pair: sum(map(_dense_size, pair[1].modules())))


def select_towers(model: nn.Module, names: Sequence[str]) -> None:
    """Choose the towers that are compressed, in place of the main one. Copies of the model keep the choice."""
    setattr(model, _TOWERS, tuple(names))


def target_towers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the towers that are compressed, by their names in the base model."""
    names = getattr(model, _TOWERS, None)
    return {name: base_of(model).get_submodule(name) for name in names} if names else dict([find_blocks(model)])


def target_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the linear layers that keep is a share of, by their names in the base model.

    In a model of transformers or diffusers they are those inside its target towers. In any other module they are all.
    """
    from_library = any(kind.__name__ in ("PreTrainedModel", "ModelMixin") for kind in type(model).__mro__)
    roots = target_towers(model) if from_library else {"": model}
    modules = (pair for prefix, root in roots.items() for pair in root.named_modules(prefix=prefix))
    return {name: layer for name, layer in modules if name and (is_dense(layer) or isinstance(layer, CompressedLinear))}


def tensor_bytes(model: nn.Module) -> int:
    """Return the bytes of the tensors that a checkpoint of the model holds. Tied ones count once."""
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return sum(tensor.nbytes for tensor in tensors.values())
