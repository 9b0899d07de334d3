"""Writing a checkpoint so that a failure leaves nothing half done."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from blrinfer.compat import save_remote_code, to_stored_layout
from blrinfer.errors import explained
from blrinfer.models.checkpoint.card import write_card
from blrinfer.models.checkpoint.folder import staged
from blrinfer.models.checkpoint.verify import header_for, sort_headers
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


def _shards(model: StreamedModel) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors one shard at a time, under the names and in the shapes that transformers would save."""
    state = model.meta_model.state_dict(keep_vars=True)
    parts: dict[str, list[str]] = {}
    tied = {name for name, first in model.meta_model.all_tied_weights_keys.items() if state[name] is state[first]}
    for name in (name for name in state if name not in tied):
        block = name.removeprefix(f"{model.path}.").partition(".")[0]
        parts.setdefault(block if name.startswith(f"{model.path}.") else name, []).append(name)
    shard: dict[str, Tensor] = {}
    for remaining, names in zip(reversed(range(len(parts))), parts.values(), strict=True):
        shard |= {name: model.value(name, state[name], HOST).detach() for name in names}
        if not remaining or sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield {name: part.contiguous() for name, part in to_stored_layout(model.meta_model, shard).items()}
            shard = {}


def save_streamed(model: StreamedModel, preprocessor: Any, card: str, folder: Path, overwrite: bool) -> None:
    """Save a model one shard at a time. The config is written last, so a killed run's staging folder never loads."""
    with staged(folder, overwrite) as new:
        new.mkdir()
        contents, total = [], 0
        for number, shard in enumerate(_shards(model)):
            save_file(shard, new / str(number), header_for(shard))
            contents.append(list(shard))
            total += sum(tensor.nbytes for tensor in shard.values())
        count = len(contents)
        files = [f"model{f'-{n + 1:05}-of-{count:05}' if count > 1 else ''}.safetensors" for n in range(count)]
        for number, file in enumerate(files):
            (new / str(number)).rename(new / file)
        if count > 1:
            weight_map = {name: file for file, names in zip(files, contents, strict=True) for name in names}
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (new / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        sort_headers(new)
        write_card(new, card)
        write_generation_config(model.meta_model, new)
        if preprocessor is not None:
            preprocessor.save_pretrained(new)
        save_remote_code(model.meta_model, new, model.config)
        model.config.architectures, model.config.dtype = [type(model.meta_model).__name__], model.dtype
        model.config.save_pretrained(new)
