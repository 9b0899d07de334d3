"""Finding the files of a user's text: one file, those of a folder, or those of a data set on the hub."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from blrinfer.data.files import PLAIN, TABLES, format_of, joined, read_file
from blrinfer.errors import BlrinferError

_SPLIT = re.compile(r"(?<![^/._-])(train|test|validation|valid|val|dev|eval)(?![^/._-])")
# A folder, or a file with at most a shard's number, that has only a split's name.
_PLAINLY_SPLIT = re.compile(rf"(^|/){_SPLIT.pattern}(/|([._-]\d[^/]*|\.[^/]*)$)")
_DESCRIPTIONS = re.compile(r"(.*/)?(readme(\.md|\.txt)|licen[cs]e(\.md|\.txt)|dataset_infos?\.json)")
_MOST_NAMED = 5


def _in_split(names: Iterable[str], split: str) -> list[str]:
    return [name for name in names if split in _SPLIT.findall(name.lower())]


def _of_splits(names: list[str]) -> list[str]:
    """Return the names that belong to a split: plainly, or as `wiki.train.txt` does beside `wiki.test.txt`."""
    patterns, splits = {name: _SPLIT.sub("*", re.sub(r"\d+", "0", name.lower())) for name in names}, defaultdict(set)
    for name, pattern in patterns.items():
        splits[pattern].add(tuple(_SPLIT.findall(name.lower())))
    return [name for name in names if _PLAINLY_SPLIT.search(name.lower()) or len(splits[patterns[name]]) > 1]


def _is_card(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.readline(16).strip().endswith(b"---")


def _folder_files(folder: Path, split: str) -> list[tuple[Path, str]]:
    """Return the path and name of each text file in a folder, or only of the split's. A warning names the others."""
    found = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    visible = sorted(name for name in found if "/." not in f"/{name}")
    names = [name for name in visible if format_of(name) in TABLES + PLAIN]
    if (folder / "config.json").exists() or not names:
        raise BlrinferError(f"{folder} is a folder {'of a model' if names else 'with no text files in it'}")
    # What `datasets` saves beside its rows is their description and its caches.
    names = [name for name in names if re.search(r"(^|/)data-\d+-of-\d+\.arrow$", name)] or names
    # Among notes a README is one more note. Beside tables, or with a card's metadata, it describes the data.
    if any(format_of(name) in TABLES or (name == "README.md" and _is_card(folder / name)) for name in names):
        names = [name for name in names if not _DESCRIPTIONS.fullmatch(name.lower())] or names
    names = _in_split(_of_splits(names), split) or names
    if others := sorted(set(visible) - set(names)):
        named = ", ".join(others[:_MOST_NAMED]) + f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        warnings.warn(f"of the {len(visible)} files in {folder}, the {split} text leaves out {named}", stacklevel=1)
    return [(folder / name, str(folder / name)) for name in names]


def _hub_files(name: str, split: str, flag: str) -> Iterator[tuple[Path, str]]:
    """Yield the local path and name of each file of a data set's split, downloading it only when it is needed."""
    repository, _, subset = name.partition(":")
    try:
        files = _in_split(sorted(huggingface_hub.list_repo_files(repository, repo_type="dataset")), split)
        files = [file for file in files if not subset or subset in file.split("/")[:-1]]
        kind = next((kind for kind in TABLES + PLAIN[:1] if kind in map(format_of, files)), None)
        if not (files := [file for file in files if format_of(file) == kind]):
            raise BlrinferError(f"the data set {name} has no files of a {split} split; pass a text file with {flag}")
        subsets = sorted({part for file in files for part in file.split("/")[:-1]} - {split, "data"})
        if len(subsets) > 1 and not subset:
            raise BlrinferError(f"{name} has several subsets; name one as {name}:SUBSET ({', '.join(subsets[:20])})")
        for file in files:
            yield Path(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset")), file
    except BlrinferError:
        raise
    except Exception as error:  # the hub client's errors share no base class but this one
        raise BlrinferError(
            f"{name} is no file here, and cannot be reached among the hub's data sets ({type(error).__name__}). "
            f"Pass a text file with {flag}"
        ) from error


def without_column(source: str) -> tuple[str, str | None]:
    """Split `FILE#column` into the file, with `~` expanded, and the column or None."""
    name, mark, column = (source := os.path.expanduser(source)).rpartition("#")
    return (name, column) if mark and not Path(source).exists() else (source, None)


def local_text(source: str) -> str | None:
    """Return the path that a text source names, or None for "self" and "none", which read no file."""
    return None if source in ("self", "none", "") else without_column(source)[0]


def pieces(source: str, split: str, flag: str, tokenizer: Any = None) -> Iterator[str]:
    """Return an iterator over consecutive pieces of a text. Rows and files are joined by two newlines.

    A data set is `owner/name` or `owner/name:subset`, and `#column` may follow any source. `flag` is the option to
    name in an error.
    """
    source, column = without_column(source)
    if not source:
        raise BlrinferError(f"{flag} is empty; it takes a file or a data set (owner/name)")
    files: Iterable[tuple[Path, str]] = [(path := Path(source), source)]
    if path.is_dir():
        files = _folder_files(path, split)
    elif not path.exists():
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) or format_of(source) in TABLES + PLAIN:
            raise BlrinferError(f"the file {source} does not exist; {flag} takes a file or a data set (owner/name)")
        files = _hub_files(source, split, flag)
    return joined(read_file(path, name, column, tokenizer) for path, name in files)
