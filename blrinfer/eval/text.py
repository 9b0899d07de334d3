"""Reading text from a file or a data set on the hub, and cutting it into windows of tokens."""

import codecs
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import pyarrow.parquet
import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.models.walk import context_length

WIKITEXT = "Salesforce/wikitext:wikitext-2-raw-v1"


def _read_file(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BlrinferError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def _rows(file: str | Path) -> list[str]:
    try:
        columns = pyarrow.parquet.read_schema(file).names
        if "text" not in columns:
            raise BlrinferError(f"{Path(file).name} has no column 'text'; it has {', '.join(columns)}")
        return [row or "" for row in pyarrow.parquet.read_table(file, columns=["text"])["text"].to_pylist()]
    except pyarrow.ArrowException as error:
        raise BlrinferError(f"{file} is not a readable parquet file: {error}") from None


def _read_data_set(name: str, split: str, flag: str) -> str:
    repository, _, subset = name.partition(":")
    try:
        files = huggingface_hub.list_repo_files(repository, repo_type="dataset")
        pattern = re.compile(rf"({re.escape(subset) + '/' if subset else '.*/|'})({split}\b.*)\.parquet")
        chosen = sorted(filter(pattern.fullmatch, files))
        subsets = sorted({file.split("/")[0] for file in chosen if "/" in file})
        if len(subsets) > 1:
            raise BlrinferError(f"{name} has several subsets; name one as {name}:SUBSET ({', '.join(subsets)})")
        paths = [huggingface_hub.hf_hub_download(repository, file, repo_type="dataset") for file in chosen]
    except BlrinferError:
        raise
    except Exception as error:  # the hub client's errors share no base class but this one
        raise BlrinferError(
            f"{name} is no file here, and cannot be reached among the hub's data sets ({type(error).__name__}). "
            f"Pass a text file with {flag}"
        ) from error
    if not paths:
        raise BlrinferError(f"the data set {name} has no {split} split in parquet; pass a text file with {flag}")
    return "\n\n".join(row for path in paths for row in _rows(path))


def read_text(source: str, split: str, flag: str) -> str:
    """The text of a file, or the rows of a data set's split joined by two newlines.

    A data set is `owner/name` or `owner/name:subset`. `flag` is the option to name in an error.
    """
    path = Path(source)
    if path.is_file():
        return "\n\n".join(_rows(path)) if path.suffix == ".parquet" else _read_file(path)
    if path.is_dir():
        raise BlrinferError(f"{source} is a folder; {flag} takes a file or a data set")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) or path.suffix in (".txt", ".parquet"):
        raise BlrinferError(f"the file {source} does not exist; {flag} takes a file or a data set (owner/name)")
    return _read_data_set(source, split, flag)


def source_name(source: str) -> str:
    """How a report names a text: a file without the folders that led to it."""
    return Path(source).name if Path(source).is_file() else source


def window_length(config: Any, asked: int | None, default: int) -> int:
    limit = context_length(config)
    if asked is None:
        return min(default, limit or default)
    if asked < 2:
        raise BlrinferError(f"a window needs at least 2 tokens, and --seq-len is {asked}")
    if limit and asked > limit:
        raise BlrinferError(f"--seq-len {asked} is longer than the model's context of {limit} tokens")
    return asked


def windows_of(text: str, tokenizer: Any, length: int, special_tokens: bool = False) -> Tensor:
    """The text, tokenized as one string, as [windows, length]. The tail is dropped."""
    tokens = tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]
    if len(tokens) < length:
        raise BlrinferError(
            f"the text has {len(tokens)} tokens, fewer than one window of {length}; "
            "give more text or a smaller --seq-len"
        )
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
