"""Reading the text of one file piece by piece, in any of several formats and encodings."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow.ipc
import pyarrow.parquet

from blrinfer.errors import BlrinferError
from blrinfer.models.generation import chat_text

_SEPARATOR = "\n\n"  # between rows, and between files
_CHUNK = 2**20
TABLES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
PLAIN = (".txt", ".text", ".md", ".raw")
_ARCHIVES = (".7z", ".bz2", ".tar", ".tgz", ".xz", ".zip", ".zst")
_USUAL_COLUMNS = ("text", "messages", "content", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def format_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _open_text(path: Path) -> IO[str]:
    """Open UTF-8 or UTF-16 text, gzipped or not, with newlines normalized and any byte-order mark removed."""
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    raw: Any = gzip.open(path) if zipped else path.open("rb")  # noqa: SIM115
    start, encoding = raw.peek(2)[:2], "utf-8-sig"
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif len(start) == 2 and start.count(0) == 1:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    return io.TextIOWrapper(raw, encoding)


def _json_lines(file: IO[str]) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        try:
            yield from [json.loads(line)] if line.strip() else ()
        except json.JSONDecodeError as error:
            raise BlrinferError(f"line {number} is not JSON: {error.msg}") from None


def _json_values(file: IO[str]) -> Iterator[Any]:
    """Yield the rows of a JSON list, or of concatenated JSON values, reading only as far as needed."""
    text, decode, gap = file.read(_CHUNK).lstrip(), json.JSONDecoder().raw_decode, re.compile(r"[\s,\]]*")
    at = int(unclosed := text.startswith("["))
    while True:
        skipped = gap.match(text, at)[0]  # type: ignore[index]
        at, unclosed = at + len(skipped), unclosed and "]" not in skipped
        try:
            value, at = decode(text, at)
        except json.JSONDecodeError as error:
            if not (more := file.read(max(_CHUNK, len(text) - at))):
                if at == len(text) and unclosed:
                    raise BlrinferError("it ends in the middle of its list") from None
                if at == len(text):
                    return
                raise BlrinferError(f"it is not JSON: {error.msg}, at {text[error.pos :][:30]!r}") from None
            text, at = text[at:] + more, 0
            continue
        yield from _rows_in(value)


def _rows_in(value: Any) -> list[Any]:
    """Return the rows of `{"data": [...]}` or of `{"text": [...]}`. Any other value is a single row."""
    if not isinstance(value, dict) or any(map(_is_chat, value.values())):
        return [value]
    lists = {name: rows for name, rows in value.items() if isinstance(rows, list)}
    if not lists or any(isinstance(value[name], str) for name in value if name.lower() in _USUAL_COLUMNS):
        return [value]
    if len(lists) == 1 and isinstance(next(iter(*lists.values()), None), dict):
        return next(iter(lists.values()))
    if len(lists) < len(value):
        return [value]
    return [dict(zip(lists, row, strict=False)) for row in zip(*lists.values(), strict=False)]


def _csv_rows(file: IO[str]) -> Iterator[dict[str, str]]:
    header = next((line for line in file if line.strip()), "")
    separator = max(",;\t|", key=header.count)
    csv.field_size_limit(2**30)
    # Unless it is strict, a stray quote makes one field of all the rows up to the next.
    reader, parsed = csv.reader(chain([header], file), delimiter=separator, strict=True), 0
    try:
        names, parsed = next(reader, []), reader.line_num
        for row in reader:
            if len(row) > len(names) > 1:
                raise BlrinferError(f"line {reader.line_num} has {len(row)} fields, and the header {len(names)}")
            if "".join(row).strip():
                yield dict(zip(names, row if len(names) > 1 else [separator.join(row)], strict=False))
            parsed = reader.line_num
    except csv.Error as error:
        raise BlrinferError(f"line {parsed + 1} has a quote that does not enclose its field ({error})") from None


def _rows(path: Path, suffix: str) -> Iterator[Any]:
    """Yield the rows of a file in one of the formats in `TABLES`."""
    if suffix == ".parquet":
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(256):
                yield from batch.to_pylist()
    elif suffix == ".arrow":  # the stream format, which `datasets` saves
        with pyarrow.memory_map(str(path)) as file:
            for batch in pyarrow.ipc.open_stream(file):
                yield from batch.to_pylist()
    else:
        with _open_text(path) as file:
            yield from {".json": _json_values, ".csv": _csv_rows, ".tsv": _csv_rows}.get(suffix, _json_lines)(file)


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(member, dict) for member in value)


def _is_chat(value: Any) -> bool:
    return _is_list_of_dicts(value) and all(
        "role" in message or {"from", "value"} <= message.keys() for message in value
    )


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    if "role" in turn:
        return turn
    return {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn["value"]}


def _may_hold_text(value: Any) -> bool:
    """Return whether a value is non-numeric text or nested. Counting the nested keeps an id from being chosen."""
    return _is_list_of_dicts(value) or (isinstance(value, str) and not re.fullmatch(r"[-+.\d]+", value))


def _text_column(row: Mapping[str, Any], requested: str | None) -> str:
    names = {name.strip().lower(): name for name in row}
    if found := next((names[n] for n in ([requested.lower()] if requested else _USUAL_COLUMNS) if n in names), None):
        return found
    candidates = [name for name, value in row.items() if _may_hold_text(value)]
    if len(candidates) == 1 and not requested:
        return candidates[0]
    problem = f"it has no column {requested!r}" if requested else "its text column is not clear"
    example = (candidates or ["NAME"])[0]
    raise BlrinferError(f"{problem}; add #{example} to its name, or another of: {', '.join(candidates or row)}")


def _texts(rows: Iterable[Any], requested: str | None, tokenizer: Any) -> Iterator[str]:
    column = None
    for number, row in enumerate(rows, 1):
        if isinstance(row, dict):
            column = column if column in row else _text_column(row, requested or column and column.strip())  # noqa: RUF021
            row = row[column]
        if _is_chat(row):
            if not getattr(tokenizer, "chat_template", None):
                raise BlrinferError("it holds chats, and the model has no chat template; use its instruct version")
            row = chat_text(tokenizer, list(map(_message, row)))
        if not isinstance(row, str | None):
            raise BlrinferError(f"row {number} holds neither text nor a list of messages")
        # JSON can hold half of a surrogate pair, as where an emoji was cut. No tokenizer takes that.
        yield re.sub("[\ud800-\udfff]", "\ufffd", (row or "").replace("\r\n", "\n"))


def joined(parts: Iterable[Iterable[str]]) -> Iterator[str]:
    for number, part in enumerate(parts):
        yield _SEPARATOR if number else ""
        yield from part


def read_file(path: Path, name: str, column: str | None, tokenizer: Any) -> Iterator[str]:
    """Yield a file's text in pieces. `name` gives its format, and is what an error calls it."""
    try:
        if not path.is_file():
            raise BlrinferError("it is a pipe or a device, and a text is read more than once; save it to a file")
        if (suffix := format_of(name)) in _ARCHIVES:
            raise BlrinferError("of archives, only a gzipped file is read; unpack it")
        if suffix in TABLES:
            yield from joined([text] for text in _texts(_rows(path, suffix), column, tokenizer))
            return
        with _open_text(path) as file:
            while chunk := file.read(_CHUNK):
                if "\0" in chunk:
                    raise BlrinferError("it is a binary file")
                yield chunk
    except UnicodeError:
        raise BlrinferError(f"{name} is neither UTF-8 nor UTF-16 text; save it as UTF-8") from None
    except (BlrinferError, OSError, EOFError, RecursionError, zlib.error, pyarrow.ArrowException) as error:
        raise BlrinferError(f"cannot read {name}: {error}") from None
