"""Writing a checkpoint so that a failure leaves nothing half done."""

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from blrinfer.errors import BlrinferError, CannotWrite, explained
from blrinfer.models.card import write_card
from blrinfer.models.checksums import header_for, sort_headers
from blrinfer.models.memory import HOST
from blrinfer.models.opening import Source
from blrinfer.models.records import METHOD
from blrinfer.models.streaming import Streamed

EXPORTED = "exported_by_blrinfer"  # a field of the config, by which --overwrite knows a dense output
_SHARD_BYTES = 2**27  # a shard ends with the block that takes it past this
# What a model and its tokenizer are saved as, and what the hub's client and file browsers leave beside them.
_REPLACEABLE = (
    *("*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "*.py", "README.md", "merges.txt", "vocab.*"),
    *("additional_chat_templates", "__pycache__", ".cache", ".gitattributes", ".DS_Store"),
)


def _is_output(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        return (
            config["quantization_config"]["quant_method"] == METHOD
            if "quantization_config" in config
            else config[EXPORTED]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def check_destination(folder: Path, overwrite: bool, **inputs: Source | None) -> None:
    """Refuse a destination that `save` would refuse, or that would replace an input, before the work is done."""
    for name, path in inputs.items():
        if path is not None and Path(path).exists() and Path(path).resolve().is_relative_to(folder.resolve()):
            raise BlrinferError(f"{folder} holds the {name}; choose another folder for the output")
    if folder.exists() and not folder.is_dir():
        raise BlrinferError(f"{folder} is a file; choose a folder for the output")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise BlrinferError(f"{folder} holds the working directory; choose a new folder for the output")
    if folder.is_dir() and any(folder.iterdir()):
        if not _is_output(folder):
            raise BlrinferError(f"{folder} is not empty and is no blrinfer checkpoint; choose another folder")
        if not overwrite:
            raise BlrinferError(f"{folder} already holds a checkpoint; pass --overwrite to replace it")
        if others := [path.name for path in folder.iterdir() if not any(map(path.match, _REPLACEABLE))]:
            raise BlrinferError(f"{folder} also holds {min(others)}, which --overwrite would delete; move that out")
    parent = next(path for path in folder.resolve().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BlrinferError(f"cannot write {folder}: {parent} is not a writable folder")


def _staging_prefix(folder: Path) -> str:
    return f".{folder.name}.blrinfer-"


def clear_staging(folder: Path) -> None:
    """Remove what a killed run had half written for this folder. An earlier checkpoint that it had moved stays."""
    folder = folder.resolve()
    for staging in folder.parent.glob(f"{glob.escape(_staging_prefix(folder))}*"):
        if not (staging / "old").exists():
            shutil.rmtree(staging)


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A path beside the destination to write to. The result moves into place only once it is whole."""
    check_destination(folder, overwrite)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_staging_prefix(folder), dir=folder.parent))
    try:
        yield staging / "new"
        if folder.exists():
            folder.rename(staging / "old")
        (staging / "new").rename(folder)
    except (OSError, SafetensorError) as error:
        raise CannotWrite(f"cannot write {folder}: {error}") from error
    finally:
        if (staging / "old").exists() and not folder.exists():
            (staging / "old").rename(folder)
        shutil.rmtree(staging)


def save(model: Any, folder: Path, overwrite: bool) -> None:
    with staged(folder, overwrite) as new:
        model.save_pretrained(new)


def check_savable(config: Any) -> None:
    """transformers opens some configs that it refuses to save, which would otherwise show only after the work."""
    with tempfile.TemporaryDirectory() as folder, explained(f"the config of {config.name_or_path} cannot be saved"):
        config.save_pretrained(folder)


def write_generation_config(model: Any, folder: Path) -> None:
    """As it is. transformers can refuse to save one that it loads, such as a temperature without sampling."""
    if (config := getattr(model, "generation_config", None)) is not None:
        config.validate()  # as a load will
        config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def _shards(model: Streamed) -> Iterator[dict[str, Tensor]]:
    """The tensors, under the names and in the shapes that transformers would save."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.outline.state_dict(keep_vars=True)
    parts: dict[str, list[str]] = {}
    tied = {name for name, first in model.outline.all_tied_weights_keys.items() if state[name] is state[first]}
    for name in (name for name in state if name not in tied):
        block = name.removeprefix(f"{model.path}.").partition(".")[0]
        parts.setdefault(block if name.startswith(f"{model.path}.") else name, []).append(name)
    shard: dict[str, Tensor] = {}
    for left, names in zip(reversed(range(len(parts))), parts.values(), strict=True):
        shard |= {name: model.value(name, state[name], HOST).detach() for name in names}
        if not left or sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield {name: part.contiguous() for name, part in revert_weight_conversion(model.outline, shard).items()}
            shard = {}


def save_streamed(model: Streamed, preprocessor: Any, card: str, folder: Path, overwrite: bool) -> None:
    """The config goes last, so that not even the hidden folder of a killed run can be loaded."""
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
            places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (new / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        sort_headers(new)
        write_card(new, card)
        write_generation_config(model.outline, new)
        if preprocessor is not None:
            preprocessor.save_pretrained(new)
        if model.outline._auto_class is not None:  # its architecture is remote code, which must travel with it
            custom_object_save(model.outline, new, config=model.config)
        model.config.architectures, model.config.dtype = [type(model.outline).__name__], model.dtype
        model.config.save_pretrained(new)
