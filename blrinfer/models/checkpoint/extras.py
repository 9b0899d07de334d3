"""What a checkpoint carries over from its source unchanged: the other files, and tensors that the model ignores."""

import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from glob import escape
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, snapshot_download
from safetensors.torch import save_file
from torch import Tensor

from blrinfer.compat import read_weight_file, to_stored_layout
from blrinfer.errors import explained
from blrinfer.models.checkpoint.card import CARD
from blrinfer.models.checkpoint.folder import MANIFEST
from blrinfer.models.checkpoint.sources import Source
from blrinfer.models.checkpoint.verify import header_for, stored_shapes, weight_files
from blrinfer.models.layers import target_layers

INDEX = "model.safetensors.index.json"

_FORMATS = "safetensors bin pt pth pkl ckpt h5 msgpack ot onnx onnx_data gguf tflite nemo mlmodel"
_WEIGHTS = [*(f"*.{suffix}" for suffix in _FORMATS.split()), "*.index.json"]
# What a training run leaves beside a model, which may be private and is no part of it.
_PRIVATE = [".*", "*.env", "*.jsonl", "*.parquet", "*.arrow", "*.log", "runs", "wandb", "__pycache__", "*.unfinished"]
_REWRITTEN = ("config.json", "generation_config.json", "adapter_config.json", CARD, MANIFEST)
_TOKENIZER = ["*token*", "vocab*", "merges.txt", "*.model", "*chat_template*"]
# What a source in FP8 or MXFP4 stores for a weight, beside that weight or in its place. Loading uses them up.
_CODES = re.compile(r"(.+)(?:_scale_inv|_blocks|_scales)|(.+\.)(?:activation_scale|input_scale|scale|qscale_\w+)")
_BYTES_A_NAME = 100  # that a header or an index takes beside the name itself


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _module_folders(folder: Path) -> list[str]:
    """Return the subfolders that sentence-transformers loads, which may have weights of their own."""
    if not (file := folder / "modules.json").is_file():
        return []
    with explained(f"cannot read {file}"):
        return [module["path"] for module in json.loads(file.read_text("utf-8-sig")) if module["path"]]


def snapshot(name: str, revision: str | None, **patterns: Any) -> Path:
    """Download some files of a repository. Some releases would ask the hub about a commit even in offline mode."""
    return Path(snapshot_download(name, revision=revision, local_files_only=is_offline_mode(), **patterns))


def folder_of(source: Source, revision: str | None = None) -> Path:
    """Return the folder of a model's files. From the hub it downloads all but the model's weights."""
    if Path(source).is_dir():
        return Path(source)
    with explained(f"cannot download the files of {source}"):
        folder = snapshot(str(source), revision, ignore_patterns=_WEIGHTS + _PRIVATE)
        if modules := [f"{escape(name)}/*" for name in _module_folders(folder)]:
            snapshot(str(source), revision, allow_patterns=modules)
    return folder


def _other_files(folder: Path) -> dict[str, Path | bytes]:
    """Return the files to carry. A subfolder with a model in it, such as an export or an earlier epoch, stays."""
    found, modules = dict[str, Path | bytes](), _module_folders(folder)
    for entry in sorted(folder.iterdir()):
        if entry.name in _REWRITTEN or _matches(entry.name, _PRIVATE):
            continue
        files = [path for path in (entry, *sorted(entry.rglob("*"))) if path.is_file()]
        names = [path.relative_to(folder) for path in files]
        if entry.name in modules or not any(_matches(name.name, (*_WEIGHTS, "config.json")) for name in names):
            public = (name for name in names if not any(_matches(part, _PRIVATE) for part in name.parts))
            found |= {name.as_posix(): folder / name for name in public}
    return found


def source_weights(folder: Path) -> list[Path]:
    """Return the files that transformers would read a dense model from, or none if the folder has no weights."""
    if any((folder / name).exists() for name in ("model.safetensors", INDEX)):
        return weight_files(folder)
    return sorted(folder.glob("pytorch_model*.bin"))


def _stored_names(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors on the meta device under every name that a file may give them, less the base model's prefix."""
    state = {name: tensor.to("meta") for name, tensor in state.items()}
    both = state | to_stored_layout(model, state)
    return {name.removeprefix(f"{model.base_model_prefix}."): tensor for name, tensor in both.items()}


def write_index(folder: Path, shards: Mapping[Path, Collection[str]], total: int) -> None:
    """Give weight files their standard names, and an index if there are several. `shards` has each one's tensors."""
    count = len(shards)
    files = [f"model{f'-{n + 1:05}-of-{count:05}' if count > 1 else ''}.safetensors" for n in range(count)]
    for path, file in zip(shards, files, strict=True):
        path.rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, names in zip(files, shards.values(), strict=True) for name in names}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


@dataclass
class Extras:
    """A source's other files by their relative paths, and its tensors by the names in its files."""

    files: dict[str, Path | bytes] = field(default_factory=dict)
    preprocessor: Any = None  # a tokenizer or processor that takes the place of the source's
    unused: dict[str, Tensor] = field(default_factory=dict)  # that the model has no place for
    recast: dict[str, Tensor] = field(default_factory=dict)  # that loading gives another type, less the prefix
    growth: int = 0  # the bytes that those take beyond their loaded type's

    @classmethod
    def of(cls, folder: Path | None, preprocessor: Any = None) -> "Extras":
        files = {} if folder is None else _other_files(folder)
        if hasattr(getattr(preprocessor, "tokenizer", preprocessor), "get_vocab"):
            files = {name: file for name, file in files.items() if not _matches(name, _TOKENIZER)}
        return cls(files, preprocessor)

    def with_tensors(self, folder: Path, model: Any, widened: bool = False) -> "Extras":
        """Compare the folder's weight files with the model that was loaded from them, and perhaps `widened`.

        transformers' own list of unused tensors would not do: it hides some, such as multi-token prediction heads.
        """
        state, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
        targets = {id(layer.weight) for layer in target_layers(model).values()}
        known = _stored_names(model, state)
        others = _stored_names(model, {name: tensor for name, tensor in state.items() if id(tensor) not in targets})
        found = replace(self, unused={}, recast={}, growth=0)
        for file in source_weights(folder):
            for name, tensor in read_weight_file(file).items():  # which maps it, and reads nothing
                if (short := name.removeprefix(prefix)) not in known:
                    if not (widened and (code := _CODES.fullmatch(short)) and (code[1] or f"{code[2]}weight") in known):
                        found.unused[name] = tensor
                elif widened and tensor.itemsize == 1:
                    continue
                elif {tensor.dtype, known[short].dtype} != {model.dtype} and tensor.is_floating_point():
                    found.recast[short] = tensor
                    found.growth += max(0, tensor.nbytes - others[short].nbytes) if short in others else 0
        return found

    def with_named_tensors(self, folder: Path, names: Collection[str]) -> "Extras":
        """Take those tensors from a checkpoint that lists them as carried over."""
        files = map(read_weight_file, weight_files(folder) if names else ())
        return replace(self, unused={name: own for file in files for name, own in file.items() if name in names})

    def in_memory(self) -> "Extras":
        """Return a copy that outlives the source's folder."""
        files = {name: file if isinstance(file, bytes) else file.read_bytes() for name, file in self.files.items()}
        return Extras(dict(files), self.preprocessor, {name: tensor.clone() for name, tensor in self.unused.items()})

    @property
    def tensor_bytes(self) -> int:
        """What the checkpoint's tensors take beyond the model's."""
        return sum(tensor.nbytes for tensor in self.unused.values()) + self.growth

    @property
    def nbytes(self) -> int:
        """A bound on what all this adds to a checkpoint."""
        with tempfile.TemporaryDirectory() as folder:
            Extras(preprocessor=self.preprocessor).write_files(Path(folder))
            sizes = [file.stat().st_size for file in Path(folder).rglob("*")]
        sizes += [len(file) if isinstance(file, bytes) else file.stat().st_size for file in self.files.values()]
        names = sum(4 * len(name) + 2 * _BYTES_A_NAME for name in self.unused) + _BYTES_A_NAME * len(self.files)
        return sum(sizes) + names + self.tensor_bytes

    def as_stored(self, name: str, tensor: Tensor) -> Tensor:
        """Return the source's tensor in place of one that differs from it only by the type that loading gave it."""
        own = self.recast.get(name)
        return own if own is not None and own.to(tensor.dtype).equal(tensor) else tensor

    def write_files(self, folder: Path) -> None:
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(file) if isinstance(file, bytes) else shutil.copyfile(file, folder / name)
        if self.preprocessor is not None:
            self.preprocessor.save_pretrained(folder)

    def save_pretrained(self, folder: Path) -> None:
        """Complete a folder that transformers has saved a model to. The unused tensors become one more shard."""
        self.write_files(folder)
        if not self.unused or not source_weights(folder):  # as when only an adapter was saved
            return
        shards: dict[Path, Collection[str]] = {file: stored_shapes([file]) for file in weight_files(folder)}
        saved = {name for names in shards.values() for name in names}
        if tensors := {name: own.clone().contiguous() for name, own in self.unused.items() if name not in saved}:
            save_file(tensors, last := folder / "unused.safetensors", header_for(tensors))
            shards[last] = tensors
            write_index(folder, shards, sum(own.nbytes for file in shards for own in read_weight_file(file).values()))
