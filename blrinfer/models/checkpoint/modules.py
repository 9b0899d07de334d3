"""Checkpoints of modules that transformers does not load: diffusers' DiT, and any other `nn.Module`."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from blrinfer.compat import disable_fused_encoder
from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.models.checkpoint.card import card_text, write_card
from blrinfer.models.checkpoint.folder import save_into
from blrinfer.models.checkpoint.schema import BlrinferConfig, apply_records
from blrinfer.models.checkpoint.verify import check_shapes, header_for, sort_headers, stored_shapes
from blrinfer.models.devices import pick_device
from blrinfer.models.families import DIT, is_dit
from blrinfer.models.joining import join_layers
from blrinfer.models.layers import copy_module, source_shape_of, target_layers

_WEIGHTS = "model.safetensors"
_OWN_FIELDS = ("dtype", "linear_layers", "quantization_config")


def module_config(source: Any) -> dict[str, Any] | None:
    """Return the config of a folder that holds such a module, dense or compressed, or None for any other source."""
    try:
        config = json.loads((Path(source) / "config.json").read_text("utf-8"))
    except (OSError, ValueError):
        return None
    return config if isinstance(config, dict) and "_class_name" in config else None


def _names_by_tensor(model: nn.Module) -> list[tuple[list[str], Tensor]]:
    """Return each distinct tensor with all its names. Tied tensors are stored once, under the first."""
    found: dict[int, tuple[list[str], Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        found.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(found.values())


def _save(model: Any, save_directory: Any) -> None:
    save_into(Path(save_directory), partial(_write, model))


def _write(model: Any, folder: Path) -> None:
    config = json.loads(model.to_json_string()) if is_dit(model) else {"_class_name": type(model).__name__}
    config.pop("_name_or_path", None)
    config["linear_layers"] = {name: source_shape_of(layer) for name, layer in target_layers(model).items()}
    config["dtype"] = str(next(own.dtype for own in model.parameters() if own.is_floating_point())).removeprefix(
        "torch."
    )
    config["quantization_config"] = model.quantization_config.to_dict()
    tensors = {names[0]: tensor.detach().to("cpu", copy=True).contiguous() for names, tensor in _names_by_tensor(model)}
    save_file(tensors, folder / _WEIGHTS, header_for(tensors))
    sort_headers(folder)
    write_card(folder, card_text(model.quantization_config.report, needs_like=not is_dit(model)))
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")


def as_compressed(model: Any, records: BlrinferConfig) -> Any:
    """Give a module whose layers have been swapped its records and a `save_pretrained`."""
    model.quantization_config, model.save_pretrained = records, partial(_save, model)
    disable_fused_encoder(model)
    return join_layers(model.eval())


def _dit_class(config: Mapping[str, Any], folder: Path) -> Any:
    if config["_class_name"] != DIT:
        raise BlrinferError(
            f"{folder} holds a {config['_class_name']}, which blrinfer cannot build; "
            "in Python, pass one to blrinfer.compress, or to blrinfer.load as like="
        )
    try:
        from diffusers import DiTTransformer2DModel
    except ImportError:
        raise BlrinferError(f"{folder} holds a DiT, which needs diffusers: pip install 'blrinfer[diffusion]'") from None
    return DiTTransformer2DModel


def load_module(
    folder: Path, config: Mapping[str, Any], like: nn.Module | None, device_map: Any = None, dtype: Any = None
) -> Any:
    """Load a DiT, or a module with the architecture of the dense module `like`, which is not modified."""
    device = pick_device(None if device_map == "auto" else device_map or "cpu")
    dtype = None if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if "quantization_config" not in config:
        if like is not None:
            raise BlrinferError(f"{folder} is not a blrinfer checkpoint")
        return _dit_class(config, folder).from_pretrained(folder, torch_dtype=dtype).to(device)
    records = BlrinferConfig(**config["quantization_config"])
    if like is None:
        arguments = {key: value for key, value in config.items() if key not in _OWN_FIELDS}
        with init_empty_weights():
            model = _dit_class(config, folder).from_config(arguments)
    else:
        model = copy_module(like)
    apply_records(model, records.layers, records.reordered)
    needed, stored = _names_by_tensor(model), stored_shapes([folder / _WEIGHTS])
    check_shapes({names[0]: tensor for names, tensor in needed}, stored)
    if extra := stored.keys() - {names[0] for names, _ in needed}:
        raise CheckpointError(f"the checkpoint has the tensor {min(extra)}, and the module does not")
    tensors = load_file(folder / _WEIGHTS)
    for names, old in needed:
        new = tensors[names[0]].to(device, dtype if old.is_floating_point() else None, copy=True)
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        for name in names:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, new)
    return as_compressed(model.to(device), records)


def linear_layers_model(folder: Path, config: Mapping[str, Any], records: BlrinferConfig) -> nn.Module:
    """Build only the checkpoint's linear layers, on the meta device, and check their shapes against the file."""
    root = nn.Module()
    try:
        dtype = getattr(torch, config["dtype"])
        for name, (height, width) in config["linear_layers"].items():
            parent, (*path, last) = root, name.split(".")
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            parent.add_module(last, nn.Linear(width, height, bias=False, device="meta", dtype=dtype))
    except (KeyError, AttributeError, TypeError, ValueError, RuntimeError):
        raise CheckpointError("the checkpoint has no valid table linear_layers, or no valid dtype") from None
    apply_records(root, records.layers, records.reordered)
    stored = stored_shapes([folder / _WEIGHTS])
    # A dense layer may be tied to another tensor, or transposed, so only the factors are checked.
    check_shapes({name: tensor for name, tensor in root.state_dict().items() if not name.endswith("weight")}, stored)
    return root
