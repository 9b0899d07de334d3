"""Writing a checkpoint so that a failure leaves nothing half done."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from blrinfer.compat import save_remote_code, to_stored_layout
from blrinfer.errors import CheckpointError, explained
from blrinfer.models.checkpoint.card import write_card
from blrinfer.models.checkpoint.extras import Extras, write_index
from blrinfer.models.checkpoint.folder import staged
from blrinfer.models.checkpoint.load import open_streamed
from blrinfer.models.checkpoint.verify import header_for, sort_headers, verify, weight_files
from blrinfer.models.layers import named_tensors
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel

_SHARD_BYTES = 2**27  # a shard ends with the block that takes it past this


def save(model: Any, folder: Path, overwrite: bool) -> None:
    with staged(folder, overwrite) as new:
        model.save_pretrained(new)


def check_savable(config: Any) -> None:
    """Raise an error before any work is done if the config is one that transformers loads but refuses to save."""
    with tempfile.TemporaryDirectory() as folder, explained(f"the config of {config.name_or_path} cannot be saved"):
        config.save_pretrained(folder)


def write_generation_config(model: Any, folder: Path) -> None:
    """Write the generation config unchanged. transformers refuses to save some, as a temperature with no sampling."""
    if (config := getattr(model, "generation_config", None)) is not None:
        config.validate()  # as a load will
        config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def _shards(model: StreamedModel, extras: Extras) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors one shard at a time, under the names and in the shapes that transformers would save."""
    meta_model = model.meta_model
    state, prefix = meta_model.state_dict(keep_vars=True), f"{meta_model.base_model_prefix}."
    parts: dict[int | str, list[str]] = {}
    ties = meta_model.all_tied_weights_keys.items()
    tied = {name for name, first in ties if name in state and state[name] is state.get(first)}
    for name in (name for name in state if name not in tied):
        parts.setdefault(name if (index := model.index_of(name)) is None else index, []).append(name)
    shard: dict[str, Tensor] = {}
    for remaining, names in zip(reversed(range(len(parts))), parts.values(), strict=True):
        shard |= {name: model.value(name, state[name], HOST).detach() for name in names}
        if not remaining or sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            stored = to_stored_layout(meta_model, shard)
            shard = {name: extras.as_stored(name.removeprefix(prefix), part) for name, part in stored.items()}
            yield _apart(shard if remaining else extras.unused | shard)
            shard = {}


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous tensors, of which none starts where another does. safetensors refuses those that overlap."""
    first = {tensor.data_ptr(): name for name, tensor in reversed(tensors.items())}
    return {name: (own if first[own.data_ptr()] == name else own.clone()).contiguous() for name, own in tensors.items()}


def _check_saved(model: StreamedModel, folder: Path) -> None:
    """Load a folder as a user would, a block at a time, and compare it with the model that was saved there."""
    verify(weight_files(folder))
    with warnings.catch_warnings(action="ignore"), open_streamed(folder, folder) as loaded:  # the source has warned
        if (found := type(loaded.meta_model).__name__) != type(model.meta_model).__name__:
            raise CheckpointError(f"the new checkpoint would load as a {found}, so it was not saved")
        theirs = named_tensors(loaded.meta_model)
        for name, tensor in model.meta_model.state_dict(keep_vars=True).items():
            ours = model.value(name, tensor, HOST)
            read = loaded.value(name, theirs[name], HOST).to(ours.dtype) if name in theirs else None
            if read is None or read.shape != ours.shape or not ((read == ours) | (ours != ours)).all():
                raise CheckpointError(f"transformers would not load {name} as it was written, so nothing was saved")


def save_streamed(model: StreamedModel, extras: Extras, card: str, folder: Path, overwrite: bool) -> None:
    """Save a model one shard at a time, and check it. The config comes last, so a killed run's folder never loads."""
    with staged(folder, overwrite) as new:
        new.mkdir()
        shards, total = dict[Path, list[str]](), 0
        for number, shard in enumerate(_shards(model, extras)):
            save_file(shard, file := new / str(number), header_for(shard))
            shards[file] = list(shard)
            total += sum(tensor.nbytes for tensor in shard.values())
        write_index(new, shards, total)
        sort_headers(new)
        extras.write_files(new)
        write_card(new, card)
        write_generation_config(model.meta_model, new)
        save_remote_code(model.meta_model, new, model.config)
        model.config.architectures, model.config.dtype = [type(model.meta_model).__name__], model.dtype
        model.config.save_pretrained(new)
        _check_saved(model, new)
