"""Reading a user's text piece by piece, from files of several formats, a folder or a data set on the hub."""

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

import huggingface_hub
import pyarrow.parquet
from jinja2 import TemplateError

from blrinfer.errors import BlrinferError

_BETWEEN = "\n\n"  # rows, and files
_CHUNK = 2**20
_TABLES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_PLAIN = (".txt", ".text", ".md", ".raw")
_USUAL_COLUMNS = ("text", "messages", "content")


def _format(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _opened(path: Path) -> IO[str]:
    """With every line ending as one newline, and no byte-order mark."""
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
    """The members of a list, or values one after another, without reading past the one that is asked for."""
    text, decode, gap = file.read(_CHUNK).lstrip(), json.JSONDecoder().raw_decode, re.compile(r"[\s,\]]*")
    at = int(text.startswith("["))
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        try:
            value, at = decode(text, at)
        except json.JSONDecodeError as error:
            if not (more := file.read(max(_CHUNK, len(text) - at))):
                if at == len(text):
                    return
                raise BlrinferError(f"it is not JSON: {error.msg}, at {text[error.pos :][:30]!r}") from None
            text, at = text[at:] + more, 0
            continue
        yield from _unwrapped(value)


def _unwrapped(value: Any) -> list[Any]:
    """The rows of `{"data": [...]}` or of `{"text": [...]}`. Any other value is a row."""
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
    reader = csv.reader(chain([header], file), delimiter=separator)
    names = next(reader, [])
    for row in reader:
        if len(row) > len(names) > 1:
            raise BlrinferError(f"line {reader.line_num} has {len(row)} fields, and the header {len(names)}")
        if "".join(row).strip():
            yield dict(zip(names, row if len(names) > 1 else [separator.join(row)], strict=False))


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(256):
            yield from batch.to_pylist()


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _is_text(value: Any) -> bool:
    return _is_chat(value) or (isinstance(value, str) and not re.fullmatch(r"[-+.\d]+", value))


def _column(row: Mapping[str, Any], asked: str | None) -> str:
    names = {name.strip().lower(): name for name in row}
    if found := next((names[n] for n in ([asked.lower()] if asked else _USUAL_COLUMNS) if n in names), None):
        return found
    candidates = [name for name, value in row.items() if _is_text(value)]
    if len(candidates) == 1 and not asked:
        return candidates[0]
    problem = f"it has no column {asked!r}" if asked else "its text column is not clear"
    example = (candidates or ["NAME"])[0]
    raise BlrinferError(f"{problem}; add #{example} to its name, or another of: {', '.join(candidates or row)}")


def _texts(rows: Iterable[Any], asked: str | None, tokenizer: Any) -> Iterator[str]:
    column = None
    for number, row in enumerate(rows, 1):
        if isinstance(row, dict):
            column = column if column in row else _column(row, asked or column and column.strip())  # noqa: RUF021
            row = row[column]
        if _is_chat(row):
            if not getattr(tokenizer, "chat_template", None):
                raise BlrinferError("it holds chats, and the model has no chat template; use its instruct version")
            row = tokenizer.apply_chat_template(row, tokenize=False)
        if not isinstance(row, str | None):
            raise BlrinferError(f"row {number} holds neither text nor a list of messages")
        yield (row or "").replace("\r\n", "\n")


def _joined(parts: Iterable[Iterable[str]]) -> Iterator[str]:
    for number, part in enumerate(parts):
        yield _BETWEEN if number else ""
        yield from part


def _file(path: Path, name: str, column: str | None, tokenizer: Any) -> Iterator[str]:
    readers = {
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".json": _json_values,
        ".csv": _csv_rows,
        ".tsv": _csv_rows,
    }
    try:
        if (kind := _format(name)) == ".parquet":
            yield from _joined([text] for text in _texts(_parquet_rows(path), column, tokenizer))
            return
        with _opened(path) as file:
            if kind in readers:
                yield from _joined([text] for text in _texts(readers[kind](file), column, tokenizer))
                return
            while chunk := file.read(_CHUNK):
                if "\0" in chunk:
                    raise BlrinferError("it is a binary file")
                yield chunk
    except UnicodeError:
        raise BlrinferError(f"{name} is neither UTF-8 nor UTF-16 text; save it as UTF-8") from None
    except (BlrinferError, OSError, EOFError, zlib.error, csv.Error, TemplateError, pyarrow.ArrowException) as error:
        raise BlrinferError(f"cannot read {name}: {error}") from None


def _of_split(names: Iterable[str], split: str) -> list[str]:
    return [name for name in names if re.search(rf"(^|[/._-]){split}([/._-]|$)", name.lower())]


def _folder(folder: Path, split: str) -> list[tuple[Path, str]]:
    """Its files of known formats; if some are named for the split, those alone."""
    found = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    names = sorted(name for name in found if _format(name) in _TABLES + _PLAIN and "/." not in f"/{name}")
    if (folder / "config.json").exists() or not names:
        raise BlrinferError(f"{folder} is a folder {'of a model' if names else 'with no text files in it'}")
    return [(folder / name, str(folder / name)) for name in _of_split(names, split) or names]


def _data_set(name: str, split: str, flag: str) -> Iterator[tuple[Path, str]]:
    """A file is downloaded only when the ones before it have been read."""
    repository, _, subset = name.partition(":")
    try:
        files = _of_split(sorted(huggingface_hub.list_repo_files(repository, repo_type="dataset")), split)
        files = [file for file in files if not subset or subset in file.split("/")[:-1]]
        kind = next((kind for kind in _TABLES + _PLAIN[:1] if kind in map(_format, files)), None)
        if not (files := [file for file in files if _format(file) == kind]):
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
    name, mark, column = source.rpartition("#")
    return (name, column) if mark and not Path(source).exists() else (source, None)


def pieces(source: str, split: str, flag: str, tokenizer: Any = None) -> Iterator[str]:
    """Strings that make up the text. Rows and files are joined by two newlines.

    A data set is `owner/name` or `owner/name:subset`, and `#column` may follow any source. `flag` is the option to
    name in an error.
    """
    source, column = without_column(source)
    files: Iterable[tuple[Path, str]] = [(path := Path(source), source)]
    if path.is_dir():
        files = _folder(path, split)
    elif not path.exists():
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) or _format(source) in _TABLES + _PLAIN:
            raise BlrinferError(f"the file {source} does not exist; {flag} takes a file or a data set (owner/name)")
        files = _data_set(source, split, flag)
    return _joined(_file(path, name, column, tokenizer) for path, name in files)
