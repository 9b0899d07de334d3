"""The folder beside an output, from which a run that was interrupted goes on."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from blrinfer.data.sources import without_column
from blrinfer.errors import BlrinferError, CannotWrite

_RUN = "run.json"


def folder_for(output: Path, parent: Path | None = None) -> Path:
    return (parent or output.resolve().parent) / f"{output.resolve().name}.unfinished"


def fingerprint(source: str | Path) -> str:
    """Of the names, sizes and times of a file, or of those in a folder. Anything else has no files."""
    paths = sorted(Path(source).iterdir()) if Path(source).is_dir() else [Path(without_column(str(source))[0])]
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def check_run(folder: Path, run: dict[str, Any]) -> None:
    """Refuse a folder that some other run has left. `run` is all that must be the same to go on from it."""
    if not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*"))):
        return
    try:
        earlier = json.loads((folder / _RUN).read_text())
        changed = [name for name, value in json.loads(json.dumps(run)).items() if earlier[name] != value]
    except (OSError, ValueError, KeyError, TypeError):
        raise BlrinferError(f"{folder} is in the way; move it, or choose another output") from None
    if changed:
        raise BlrinferError(
            f"{folder} holds an unfinished run with another {', '.join(changed)}; "
            "repeat that run's command, or delete the folder"
        )


@contextmanager
def writing(path: Path, writer: int = 0) -> Iterator[Path]:
    """A hidden path to write to, which becomes `path` once it is whole. Processes need different `writer` numbers."""
    partial = path.with_name(f".{path.name}.{writer}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise CannotWrite(f"cannot write to {path.parent} ({error}); make room, and run this again") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def note_run(folder: Path, run: dict[str, Any], writer: int = 0) -> None:
    with writing(folder / _RUN, writer) as path:
        path.write_text(json.dumps(run))
