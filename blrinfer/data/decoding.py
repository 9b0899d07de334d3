"""Opening a file as text, whatever its compression and encoding."""

import codecs
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import charset_normalizer
from xopen import xopen

from blrinfer.errors import BlrinferError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")

_SAMPLE_BYTES = 2**20
# Given every code page, charset-normalizer takes French in cp1252 for cp1250, and even some text in UTF-8.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp932", "cp949", "gb18030", "big5"]
_WITHOUT_MARK = ["utf_16_le", "utf_16_be"]


@contextmanager
def _decompressed(path: Path) -> Iterator[Any]:
    # xopen goes by the content only for a file with no name. Browsers unpack a download and keep its suffix.
    with (
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as file,
        xopen(file, "rb", threads=0) as raw,
    ):
        yield raw


def _encoding(path: Path, name: str) -> str:
    with _decompressed(path) as raw:
        sample = bytearray(raw.read(_SAMPLE_BYTES))
        while sample[-1:] not in b"\0\n " and len(sample) < 2 * _SAMPLE_BYTES and (more := raw.read(4)):
            sample += more  # so that it ends with a whole character
    # Text that is valid UTF-8 is never left to statistics, which mistake code and mixed scripts for other encodings.
    if 50 * sample.count(0) <= len(sample):
        with suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(sample, len(sample) < _SAMPLE_BYTES)
            return "utf-8-sig"
    choices = _ENCODINGS + _WITHOUT_MARK * (0 in sample)
    if not (best := charset_normalizer.from_bytes(sample, cp_isolation=choices, preemptive_behaviour=False).best()):
        raise BlrinferError("it is a binary file, or its encoding is not clear; save it as UTF-8 text")
    if not best.encoding.startswith("utf"):
        warnings.warn(f"{name} is read as {best.encoding}; if that is wrong, save it as UTF-8", stacklevel=1)
    return "utf-8-sig" if best.encoding == "utf_8" else best.encoding


@contextmanager
def open_text(path: Path, name: str) -> Iterator[IO[str]]:
    """Yield the file's text, with newlines normalized and no byte-order mark. A warning calls the file `name`."""
    encoding = _encoding(path, name)
    try:
        with _decompressed(path) as raw, io.TextIOWrapper(raw, encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise BlrinferError(f"it starts in {error.encoding} and does not go on so; save it as UTF-8") from None
