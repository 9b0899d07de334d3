"""A checkpoint's folder: which of its files blrinfer wrote, and replacing those files and no others."""

import glob
import json
import os
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from blrinfer.errors import BlrinferError, CannotWrite, option
from blrinfer.models.checkpoint.card import CARD, is_users_card
from blrinfer.models.checkpoint.schema import METHOD

MANIFEST = "blrinfer_files.json"  # the files that blrinfer wrote, each with its CRC-32 unless it holds weights
EXPORTED = "exported_by_blrinfer"  # a field in the config of a dense export
WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

_CONFIG = "config.json"
# What every save writes. A checkpoint without a manifest is taken to own these, and its weights.
_STANDARD = {_CONFIG, "generation_config.json", "preprocessor_config.json", "chat_template.jinja", CARD}
_STANDARD |= {"tokenizer.json", "tokenizer_config.json"}
# Loaders read these too, so one that is left over would become part of the next model.
_ALSO_LOADED = {"added_tokens.json", "special_tokens_map.json", "adapter_config.json"}
# What transformers' own `save_pretrained` writes. Any other file of a save only accompanies the model.
_MODEL_FILES = re.compile(r"(generation_|adapter_)?config\.json|[^/]*\.py|(adapter_)?model[^/]*\.safetensors[^/]*")
_TOKENIZER_FILES = re.compile(r"[^/]*(token|vocab|merges)[^/]*")


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


def _has_our_config(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / _CONFIG).read_text("utf-8"))
        return config.get(EXPORTED) or config.get("quantization_config", {}).get("quant_method") == METHOD
    return False


def _checksum(path: Path) -> int | None:
    return None if path.suffix == ".safetensors" else zlib.crc32(path.read_bytes())


def _manifest(folder: Path) -> dict[str, int | None] | None:
    try:
        listed = json.loads((folder / MANIFEST).read_text("utf-8"))
        return listed if isinstance(listed, dict) else dict.fromkeys(map(str, listed))
    except (OSError, ValueError, TypeError):
        return None


def _manifest_text(checksums: Mapping[str, int | None]) -> str:
    return json.dumps({name: checksums[name] for name in sorted(checksums.keys() - {MANIFEST})}, indent=2)


def manifest_for(folder: Path, names: set[str]) -> str:
    """Return the text of a manifest that lists these files of the folder."""
    return _manifest_text({name: _checksum(folder / name) for name in names})


def _own_files(folder: Path) -> set[str]:
    """Return the relative paths of the files in the folder that blrinfer wrote."""
    present = _files(folder)
    if (manifest := _manifest(folder)) is not None:
        listed = {MANIFEST, *manifest}
    else:
        listed = {*_STANDARD, MANIFEST, *filter(WEIGHTS.fullmatch, present)} if _has_our_config(folder) else set()
    return (listed & present) - ({CARD} if is_users_card(folder) else set())


def companions(names: set[str]) -> set[str]:
    """Return those of a save's files that only accompany the model, such as its tokenizer's."""
    return {name for name in names if not _MODEL_FILES.fullmatch(name) and not name.endswith(".safetensors")}


def yielding(new: Path, names: set[str], folder: Path, where: object) -> set[str]:
    """Return the files of a new save that give way to versions that the user has put in `folder`.

    A tokenizer's files give way together. A warning says so, and calls the folder `where`.
    """
    written, offered = _manifest(folder) or {}, companions(names) - {CARD, MANIFEST}
    present = {name: _checksum(folder / name) for name in offered if (folder / name).is_file()}
    theirs = {name for name, found in present.items() if found not in (written.get(name), _checksum(new / name))}
    if theirs:
        warnings.warn(f"{where} has its own {', '.join(sorted(theirs))}, which this save leaves there", stacklevel=4)
    if any(map(_TOKENIZER_FILES.fullmatch, theirs)):
        theirs |= set(filter(_TOKENIZER_FILES.fullmatch, offered))
    return theirs | ({CARD} if is_users_card(folder) else set())


def check_destination(folder: Path, overwrite: bool, **inputs: str | os.PathLike[str] | None) -> None:
    """Refuse an output folder that cannot be written or that holds an input, before any work is done."""
    for name, path in inputs.items():
        if path is not None and Path(path).exists() and Path(path).resolve().is_relative_to(folder.resolve()):
            raise BlrinferError(f"{folder} holds the {name}; choose another folder for the output")
    if folder.exists() and not folder.is_dir():
        raise BlrinferError(f"{folder} is a file; choose a folder for the output")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise BlrinferError(f"{folder} holds the working directory; choose a new folder for the output")
    if folder.is_dir() and any(folder.iterdir()):
        # Without a config, a manifest marks a replacement that was cut short.
        if not (own := _own_files(folder)) or ((folder / _CONFIG).exists() and not _has_our_config(folder)):
            raise BlrinferError(f"{folder} is not empty and is no blrinfer checkpoint; choose another folder")
        if not overwrite:
            raise BlrinferError(f"{folder} already holds a checkpoint; pass {option('overwrite', True)} to replace it")
        for name in sorted(_files(folder) - own - {CARD}):
            if name in _STANDARD | _ALSO_LOADED or WEIGHTS.fullmatch(name):
                raise BlrinferError(f"{folder} holds your {name}, which would be read as the new model's; move it out")
    parent = next(path for path in folder.resolve().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BlrinferError(f"cannot write {folder}: {parent} is not a writable folder")


def _install(new: Path, folder: Path, stale: set[str], kept: Set[str] = frozenset()) -> set[str]:
    """Move a complete checkpoint's files into the folder, delete the `stale` ones, and return the names written.

    The config is deleted first and arrives last, so a mixture of two checkpoints never loads. `kept` names the new
    files that stay behind.
    """
    names = _files(new) - kept - {MANIFEST} - ({CARD} if is_users_card(folder) else set())
    earlier = {name: (_manifest(folder) or {}).get(name) for name in _own_files(folder) - kept}
    checksums = {name: _checksum(new / name) for name in names}
    (new / MANIFEST).write_text(_manifest_text(checksums | earlier), "utf-8")
    if not folder.exists():
        new.rename(folder)
        return names | {MANIFEST}
    (new / MANIFEST).replace(folder / MANIFEST)
    for name in (*names & {_CONFIG}, *stale - {MANIFEST}):  # a save of an adapter alone brings no config
        (folder / name).unlink(missing_ok=True)
    for name in sorted(names, key=_CONFIG.__eq__):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(folder / name)
    left = {name: checksum for name, checksum in earlier.items() if name not in stale}
    (new / MANIFEST).write_text(_manifest_text(left | checksums), "utf-8")
    (new / MANIFEST).replace(folder / MANIFEST)
    return names | {MANIFEST}


@contextmanager
def _staging(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a path in a hidden, temporary folder, after removing those that killed runs left."""
    for leftover in parent.glob(f"{glob.escape(prefix)}*"):
        # A killed run leaves only "new". Anything else may be the only copy of something.
        if leftover.is_dir() and set(os.listdir(leftover)) <= {"new"}:
            shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as staging:
        yield Path(staging, "new")


def save_into(folder: Path, write: Callable[[Path], None]) -> set[str]:
    """Put what `write` saves into any folder, as `save_pretrained` does, and return the names written."""
    if (folder := Path(os.path.expanduser(folder))).is_file():
        raise BlrinferError(f"{folder} is a file; choose a folder")
    folder.mkdir(parents=True, exist_ok=True)
    # The processes of a distributed run all save into one folder, and each clears only its own leftovers.
    with _staging(folder, f".blrinfer-{os.environ.get('RANK', 0)}-") as new:
        new.mkdir()
        write(new)
        if not (names := _files(new)):  # as in every process of a distributed run but the first
            return names
        # A single file of an earlier save would be loaded in place of new shards.
        stale = set(filter(WEIGHTS.fullmatch, _files(folder))) if any(map(WEIGHTS.fullmatch, names)) else set()
        if theirs := stale - names - _own_files(folder):
            raise BlrinferError(f"{folder} holds your {min(theirs)}, which this save would delete; move it out")
        return _install(new, folder, stale, yielding(new, names, folder, folder))


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden path to write a checkpoint to. Once it is complete, it replaces the one in `folder`."""
    check_destination(folder, overwrite)
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _staging(folder.parent, f".{folder.name}.blrinfer-") as new:
            yield new
            if clash := (_files(new) & _files(folder)) - (own := _own_files(folder)) - {CARD}:
                raise CannotWrite(f"{folder} holds your {min(clash)}, and so does the new model; move yours out")
            _install(new, folder, own)
    except (OSError, SafetensorError) as error:
        raise CannotWrite(f"cannot write {folder}: {error}") from error
