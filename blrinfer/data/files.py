"""Reading the text of one file piece by piece, in the format that its name gives."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.ipc
import pyarrow.parquet

from blrinfer.data.decoding import COMPRESSED, open_text
from blrinfer.data.rows import SEPARATOR, texts
from blrinfer.data.tables import delimited_rows, json_lines, json_rows
from blrinfer.errors import BlrinferError, explained

_CHUNK = 2**20
TABLES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
PLAIN = (".txt", ".text", ".md", ".raw")
_ARCHIVES = (".7z", ".tar", ".tgz", ".zip")


def format_of(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED else path.suffix


def _rows(path: Path, name: str, column: str | None) -> Iterator[Any]:
    """Yield the rows of a file in one of the formats in `TABLES`."""
    if (suffix := format_of(name)) == ".parquet":
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(256):
                yield from batch.to_pylist()
    elif suffix == ".arrow":  # the stream format, which `datasets` saves
        with pyarrow.memory_map(str(path)) as file:
            for batch in pyarrow.ipc.open_stream(file):
                yield from batch.to_pylist()
    else:
        with open_text(path, name) as file:
            if suffix in (".csv", ".tsv"):
                yield from delimited_rows(file, name, column)
            else:
                yield from json_rows(file) if suffix == ".json" else json_lines(file)


def joined(parts: Iterable[Iterable[str]]) -> Iterator[str]:
    for number, part in enumerate(parts):
        yield SEPARATOR if number else ""
        yield from part


def _pieces(path: Path, name: str, column: str | None, tokenizer: Any) -> Iterator[str]:
    if not path.is_file():
        raise BlrinferError("it is a pipe or a device, and a text is read more than once; save it to a file")
    if (suffix := format_of(name)) in _ARCHIVES:
        raise BlrinferError("it is an archive; unpack it, and give its folder")
    if suffix in TABLES:
        yield from joined([text] for text in texts(_rows(path, name, column), column, tokenizer))
        return
    with open_text(path, name) as file:
        while chunk := file.read(_CHUNK):
            if "\0" in chunk:
                raise BlrinferError("it is a binary file")
            yield chunk


def read_file(path: Path, name: str, column: str | None, tokenizer: Any) -> Iterator[str]:
    """Yield a file's text in pieces. `name` gives its format, and is what an error calls it."""
    with explained(f"cannot read {name}"):
        try:
            yield from _pieces(path, name, column, tokenizer)
        except BlrinferError as error:
            raise BlrinferError(f"cannot read {name}: {error}") from None
