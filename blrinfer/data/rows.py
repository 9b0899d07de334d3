"""Turning the rows of a table into text: one column's, a question's with its answer, or a chat's."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from blrinfer.errors import BlrinferError
from blrinfer.models.generation.prompts import chat_text

SEPARATOR = "\n\n"  # between the parts of a row, between rows, and between files

_TEXTS = ("text", "messages", "content", "conversations")
_PROMPTS = ("instruction", "question", "prompt", "problem", "query", "input")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "solution", "answer", "chosen")
_SYSTEMS = ("system", "system_prompt")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_ROWS_TO_JUDGE_BY = 64


def known_columns(names: Iterable[str], requested: str | None = None) -> list[str]:
    """Return the columns that their names single out: one of text, or those of an exchange, with the answer last."""
    spelled = {name.strip().lower(): name for name in names}

    def among(*choices: str) -> list[str]:
        return [spelled[choice] for choice in choices if choice in spelled]

    if requested:
        return among(requested.strip().lower())
    if texts := among(*_TEXTS):
        return texts[:1]
    prompt, answer = among(*_PROMPTS)[:1], among(*_ANSWERS)[:1]
    return list(dict.fromkeys(among(*_SYSTEMS) + prompt + among(*_CONTEXTS) + answer)) if prompt and answer else []


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(member, dict) for member in value)


def is_chat(value: Any) -> bool:
    return is_list_of_dicts(value) and all(
        "role" in message or {"from", "value"} <= message.keys() for message in value
    )


def has_words(cell: str) -> bool:
    """Return whether a cell is more than a number, a date or a time."""
    return not re.fullmatch(r"[-+.,:/%TZ\d\s]*(\d[eE][-+]?\d+)?", cell)


def _holds_text(values: Iterable[Any]) -> bool:
    """Return whether half of a column's values are words or nested. The nested keep an id from being chosen."""
    filled = [value for value in values if value not in (None, "")]
    texts = [value for value in filled if is_list_of_dicts(value) or (isinstance(value, str) and has_words(value))]
    return 2 * len(texts) >= len(filled) > 0


def _only_text_column(rows: Sequence[Mapping[str, Any]], requested: str | None) -> str:
    names = rows[0] if any(_holds_text([value]) for value in rows[0].values()) else dict.fromkeys(chain(*rows))
    candidates = [name for name in names if _holds_text(row.get(name) for row in rows)]
    if len(candidates) == 1 and not requested:
        return candidates[0]
    problem = f"it has no column {requested!r}" if requested else "its text column is not clear"
    example = (candidates or ["NAME"])[0]
    raise BlrinferError(f"{problem}; add #{example} to its name, or another of: {', '.join(candidates or names)}")


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Return a turn of OpenAI's or ShareGPT's form as chat templates take it, with its content in one string."""
    if "role" not in turn:
        turn = {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn["value"]}
    message = {key: value for key, value in turn.items() if value is not None}
    if isinstance(content := message.setdefault("content", ""), list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        message["content"] = "\n".join(part for part in parts if isinstance(part, str))
    for call in message.get("tool_calls") or ():
        with suppress(LookupError, TypeError, ValueError):  # only OpenAI's form has them as JSON in a string
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


class _Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._has_template = tokenizer, bool(getattr(tokenizer, "chat_template", None))

    def text(self, value: Any) -> str:
        if is_chat(value):
            if not self._has_template:
                raise BlrinferError("it is a chat, and the model has no chat template; use its instruct version")
            return chat_text(self._tokenizer, list(map(_message, value)))
        if not isinstance(value, str | None):
            raise BlrinferError("it holds neither text nor a list of messages")
        return value or ""

    def exchange(self, cells: Mapping[str, Any]) -> str:
        """Return the text of a prompt and its answer, which is the last cell. Either may be a list of messages."""
        turns: list[Any] = []
        for number, (name, cell) in enumerate(cells.items(), 1):
            role = "assistant" if number == len(cells) else "system" if name.strip().lower() in _SYSTEMS else "user"
            if is_chat(cell):
                repeats_prompt = role == "assistant" and _message(cell[0])["role"] != role
                turns = cell if repeats_prompt else turns + cell
            elif content := str(cell) if isinstance(cell, int | float) else self.text(cell):
                if turns and turns[-1].get("role") == role:
                    content = _message(turns.pop())["content"] + SEPARATOR + content
                turns.append({"role": role, "content": content})
        if self._has_template and turns:
            return self.text(turns)
        return SEPARATOR.join(_message(turn)["content"] for turn in turns)


def _fits_exchange(value: Any) -> bool:
    return isinstance(value, str | int | float | None) or is_chat(value)


def _columns(row: Mapping[str, Any], later: Iterator[Any], requested: str | None) -> tuple[list[str], Iterator[Any]]:
    """Return the columns to read, and the later rows. Some of those are looked at if no name tells."""
    columns = known_columns(row, requested)
    if len(columns) == 1 or (columns and all(_fits_exchange(row[name]) for name in columns)):
        return columns, later
    ahead = list(islice(later, _ROWS_TO_JUDGE_BY))
    rows = [row, *(own for own in ahead if isinstance(own, dict))]
    return [_only_text_column(rows, requested)], chain(ahead, later)


def _same_columns(row: Mapping[str, Any], columns: list[str]) -> list[str]:
    """Return a row's spelling of the first row's column, or its own parts of an exchange."""
    if columns[1:]:
        return known_columns(row)
    return columns if columns[0] in row else known_columns(row, columns[0])


def texts(rows: Iterable[Any], requested: str | None, tokenizer: Any) -> Iterator[str]:
    """Yield each row's text. `requested` names its column."""
    renderer, rows, columns, number, end = _Renderer(tokenizer), iter(rows), list[str](), 0, object()
    while (row := next(rows, end)) is not end:
        number += 1
        if isinstance(row, dict) and not columns:
            columns, rows = _columns(row, rows, requested)
        try:
            if not isinstance(row, dict):
                text = renderer.text(row)
            elif not (own := _same_columns(row, columns)):
                raise BlrinferError(f"it has no column {' or '.join(map(repr, columns))}")
            else:
                text = renderer.exchange({name: row[name] for name in own}) if own[1:] else renderer.text(row[own[0]])
        except BlrinferError as error:
            raise BlrinferError(f"row {number}: {error}") from None
        # JSON can hold half of a surrogate pair, as where an emoji was cut. No tokenizer takes that.
        yield re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\r\n", "\n"))
