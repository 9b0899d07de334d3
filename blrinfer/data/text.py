"""Cutting a text into windows of tokens."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blrinfer.data.sources import pieces, without_column
from blrinfer.errors import BlrinferError, option
from blrinfer.models.layers import context_length

WIKITEXT = "Salesforce/wikitext:wikitext-2-raw-v1"
_CHARACTERS_AT_ONCE = 2**22  # a tokenizer needs a few hundred bytes of memory for each character


class Text(NamedTuple):
    windows: Tensor  # [windows, length]
    whole: bool  # whether the text was read to its end


def source_name(source: str) -> str:
    """Return a text's name for a report. A local path loses its parent folders."""
    name, column = without_column(source)
    path = Path(name)
    return path.resolve().name + (f"#{column}" if column else "") if path.exists() else source


def window_length(config: Any, requested: int | None, default: int) -> int:
    limit = context_length(config)
    if requested is None:
        return min(default, limit or default)
    if requested < 2:
        raise BlrinferError(f"a window needs at least 2 tokens, and {option('seq_len')} is {requested}")
    if limit and requested > limit:
        raise BlrinferError(f"{option('seq_len', requested)} is longer than the model's context of {limit} tokens")
    return requested


def _chunks(strings: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield long chunks that end before a line or a word, each with whether it is the last."""
    buffer, count = [], 0
    for string in strings:
        buffer.append(string)
        if (count := count + len(string)) > _CHARACTERS_AT_ONCE:
            text = "".join(buffer)
            end = next((at for gap in "\n " if (at := text.rfind(gap, len(text) // 2)) > 0), len(text))
            yield text[:end], False
            buffer, count = [text[end:]], len(text) - end
    yield "".join(buffer), True


def leading_bos(tokenizer: Any) -> list[int]:
    """Return the beginning-of-sequence token in a list if the tokenizer starts a text with it, or else no token."""
    bos = getattr(tokenizer, "bos_token_id", None)
    return [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []


def read_windows(
    source: str, split: str, flag: str, tokenizer: Any, length: int, enough: int | None = None, special: bool = False
) -> Text:
    """Tokenize a text into windows of `length` tokens, and drop the remainder.

    Where the tokenizer starts a text with BOS, so does each window: a model such as Gemma is lost without it. `special`
    follows the papers instead, which add the special tokens once. Reading stops after the chunk that reaches `enough`.
    """
    found: list[Tensor] = []
    bos = [] if special else leading_bos(tokenizer)
    width = length - len(bos)
    for part, whole in _chunks(pieces(source, split, flag, tokenizer)):  # noqa: B007
        tokens = tokenizer(part, add_special_tokens=special and not found, verbose=False)["input_ids"]
        found.append(torch.tensor(tokens, dtype=torch.long))
        if len(found) == 1 and tokens[:1] == bos:  # a chat template writes its own
            found[0] = found[0][1:]
        if (count := sum(map(len, found))) // width >= (enough or sys.maxsize):
            break
    if count < width:
        raise BlrinferError(
            f"the text has {count} tokens, fewer than one window of {length}; give more text or a smaller "
            + option("seq_len")
        )
    windows = torch.cat(found)[: count // width * width].view(-1, width)
    return Text(pad(windows, (1, 0), value=bos[0]) if bos else windows, whole)
