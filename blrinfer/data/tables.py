"""Reading the rows of JSON and of delimited text, only as far as they are needed."""

import csv
import json
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from blrinfer.data.rows import has_words, is_chat, is_list_of_dicts, known_columns
from blrinfer.errors import BlrinferError

_CHUNK = 2**20
_SEPARATORS = "\t;,|"  # in the order in which they settle a tie
_LINES_TO_FIND_HEADER = 20
_CHARACTERS_TO_SNIFF = 1000
_COMMENT = re.compile(r"# |sep=|.*:$")  # a first cell
_NAME = re.compile(r"[\w.:#/()-]{0,30}\w\)?( [\w()]{1,20})?")  # one or two words, as in "Unnamed: 0"


def json_lines(file: IO[str]) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        try:
            yield from [json.loads(line)] if line.strip() else ()
        except json.JSONDecodeError as error:
            advice = "; a file with one value over many lines needs the suffix .json" * (line.strip() in ("[", "{"))
            raise BlrinferError(f"line {number} is not JSON: {error.msg}{advice}") from None


def json_rows(file: IO[str]) -> Iterator[Any]:
    """Yield the rows of a JSON list, or of concatenated JSON values.

    pyarrow's reader takes neither a list nor rows of differing types, and `json.load` would read gigabytes at once.
    """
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
        yield from _rows_in(value) if isinstance(value, dict) else [value]


def _rows_in(table: dict[str, Any]) -> list[Any]:
    """Return the rows of `{"data": [...]}`, `{"text": [...]}` or one of pandas' layouts. Any other is one row."""
    if any(map(is_chat, table.values())) or any(isinstance(table[name], str) for name in known_columns(table)):
        return [table]
    if isinstance(table.get("columns"), list) and isinstance(table.get("data"), list):
        return [dict(zip(map(str, table["columns"]), row, strict=True)) for row in table["data"]]
    if is_list_of_dicts(members := list(table.values())):
        if known_columns(members[0]) or all(map(str.isdecimal, table)):  # rows by their index
            return members
        return [{name: column.get(index) for name, column in table.items()} for index in members[0]]
    lists = {name: rows for name, rows in table.items() if isinstance(rows, list)}
    if len(lists) == 1 and isinstance(next(iter(*lists.values()), None), dict):
        return next(iter(lists.values()))
    if not lists or len(lists) < len(table):
        return [table]
    return [dict(zip(lists, row, strict=False)) for row in zip(*lists.values(), strict=False)]


def _separator(line: str) -> str:
    (sniffer := csv.Sniffer()).preferred = list(_SEPARATORS)
    start = line[:_CHARACTERS_TO_SNIFF].replace("'", "")  # an apostrophe would be taken for a quote
    return sniffer.sniff(start, _SEPARATORS).delimiter if set(_SEPARATORS) & set(start) else ","


def _cells(line: str) -> list[str]:
    """Return the cells of one line that are not empty."""
    return [cell.strip() for cell in next(csv.reader([line], delimiter=_separator(line))) if cell.strip()]


def _are_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell) and (has_words(cell) or len(cells) == 1) for cell in cells)


def _header_index(lines: list[str], requested: str | None) -> int:
    """Return the index of the header, which titles and comments may precede, or else that of the first row."""
    rows = [_cells(line) for line in lines]
    filled = [index for index, cells in enumerate(rows) if cells]
    # Each of the lines so far is a comment, or a title with an empty row below it.
    set_apart = True
    for place, index in enumerate(filled):
        cells, above = rows[index], [rows[earlier] for earlier in filled[:place]]
        if not all(_COMMENT.match(own[0]) or len(own) < max(2, len(cells)) for own in above):
            continue
        # Below a lone name, two words with a comma are that column's first row.
        names = _are_names(cells) and (set_apart or not _are_names(above[0]))
        if known_columns(cells, requested) or (names and (len(cells) > 1 or (set_apart and above))):
            return index
        is_title = len(cells) == 1 and " " in cells[0] and rows[index + 1 : index + 2] == [[]]
        set_apart &= is_title or bool(_COMMENT.match(cells[0]))
    return next((index for index in filled if not lines[index].startswith(("# ", "sep="))), filled[0] if filled else 0)


def _is_header(cells: list[str], below: list[str], requested: str | None) -> bool:
    """Return whether a first record has known names, short ones, or words above a number."""
    if known_columns(cells, requested) or known_columns(cells):
        return True
    above_number = any(
        has_words(cell) and own.strip() and not has_words(own) for cell, own in zip(cells, below, strict=False)
    )
    return (above_number and len(cells) > 1) or _are_names([cell.strip() for cell in cells if cell.strip()])


def _records(lines: Iterator[str], separator: str, spaced: bool, number: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's line number and cells. A space follows a `spaced` separator. `number` lines are past."""
    pending: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            pending.append(line)
            yield line

    try:
        # Unless it is strict, a stray quote makes one field of all the rows up to the next.
        for cells in csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, strict=True):
            yield number + 1, cells
            number += len(pending)
            pending.clear()
    except csv.Error as error:
        if separator != "\t":
            raise BlrinferError(f"line {number + 1} has a quote that does not enclose its field ({error})") from None
        # Between tabs, quotes are as often part of the text as they are CSV's.
        yield from enumerate(csv.reader(chain(pending, lines), delimiter="\t", quoting=csv.QUOTE_NONE), number + 1)


def delimited_rows(file: IO[str], name: str, requested: str | None) -> Iterator[dict[str, str]]:
    """Yield the rows of a CSV or TSV file. Without a header, its columns are named 1, 2 and so on."""
    csv.field_size_limit(2**30)
    if not (start := list(islice(file, _LINES_TO_FIND_HEADER))):
        return
    at = _header_index(start, requested)
    if any(_cells(line) for line in start[:at] if not line.startswith("sep=")):
        warnings.warn(f"{name} has its table from line {at + 1}, and the lines above it are left out", stacklevel=1)
    separator = _separator(start[at])
    spaced = f"{separator} " in start[at] and bool(_cells(start[at])[1:])
    records = _records(chain(start[at:], file), separator, spaced, at)
    records = (record for record in records if "".join(record[1]).strip())
    if not (head := list(islice(records, 2))):
        return
    first, names = head[0]
    if _is_header(names, head[-1][1], requested):
        del head[0]
    else:
        names = [str(number + 1) for number in range(len(names))]
    for number, cells in chain(head, records):
        if len(names) > 1 and "".join(cells[len(names) :]).strip():
            raise BlrinferError(f"line {number} has {len(cells)} fields, and line {first} has {len(names)}")
        yield dict(zip(names, cells if len(names) > 1 else [separator.join(cells)], strict=False))
