"""What the converter keeps on disk: streams between its passes, and each finished step."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from blrinfer.converters.unfinished import check_run, note_run, writing
from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup
from blrinfer.errors import BlrinferError, CannotWrite
from blrinfer.models.memory import trim_host_memory
from blrinfer.sizes import size


class Scratch:
    """Each process has streams of its own. A *step* is the same for all of them, and one a machine writes it."""

    def __init__(self, folder: Path, processes: ProcessGroup = SINGLE_PROCESS) -> None:
        self.folder, self._team = folder, processes

    def require(self, needed: float) -> None:
        """Refuse a disk without room for that many bytes, less those that are here already."""
        held = sum(file.stat().st_size for file in self.folder.glob("*.step"))
        held += sum(file.stat().st_size for file in self.folder.glob("*.stream"))
        if (free := shutil.disk_usage(self.folder).free) < needed - held:
            raise (CannotWrite if held else BlrinferError)(
                f"this needs {size(needed - held)} of scratch disk, and {self.folder.parent} has {size(free)} free; "
                "make room, or name another disk with --scratch-dir"
            )

    def _stream(self, name: str) -> Path:
        return self.folder / f"{name}-{self._team.rank}.stream"

    def put_stream(self, name: str, stream: Tensor) -> None:
        with writing(self._stream(name)) as path:
            save_file({"stream": stream.cpu()}, path)

    def stream(self, name: str, device: torch.device) -> Tensor:
        with safe_open(self._stream(name), "pt") as file:
            return file.get_tensor("stream").to(device)

    def drop_stream(self, name: str) -> None:
        self._stream(name).unlink(missing_ok=True)

    def _step(self, name: str) -> Path:
        return self.folder / f"{name}.step"

    def done(self, step: str) -> bool:
        return all(self._team.all_gather(self._step(step).exists()))

    def finish(self, step: str, tensors: Mapping[str, Tensor] | None = None, **notes: Any) -> None:
        """Returns once every machine has the step, so that what led to it can be dropped."""
        self._team.barrier()
        if self._team.is_local_main:
            with writing(self._step(step), self._team.rank) as path:
                stored = {name: tensor.cpu().contiguous() for name, tensor in (tensors or {}).items()}
                save_file(stored, path, {"notes": json.dumps(notes)})
        trim_host_memory()
        self._team.barrier()

    def notes(self, step: str) -> dict[str, Any]:
        with safe_open(self._step(step), "pt") as file:
            return json.loads(file.metadata()["notes"])

    def tensor(self, step: str, name: str) -> Tensor:
        with safe_open(self._step(step), "pt") as file:
            return file.get_tensor(name)

    def finish_with(self, step: str, value: object) -> None:
        torch.save(value, buffer := io.BytesIO())
        self.finish(step, {"value": torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()})

    def value(self, step: str, classes: Sequence[type]) -> Any:
        """What `finish_with` was given, which may hold objects of those classes and of no others."""
        with torch.serialization.safe_globals(list(classes)):
            return torch.load(io.BytesIO(self.tensor(step, "value").numpy().tobytes()), weights_only=True)


@contextmanager
def temporary(parent: str | os.PathLike[str] | None) -> Iterator[Scratch]:
    try:
        if parent is not None:
            Path(parent).mkdir(parents=True, exist_ok=True)
        made = tempfile.TemporaryDirectory(prefix="blrinfer-", dir=parent)
    except OSError as error:
        raise CannotWrite(f"cannot make a scratch folder: {error}") from None
    with made as folder:
        yield Scratch(Path(folder))


@contextmanager
def resumable(folder: Path, run: dict[str, Any], processes: ProcessGroup) -> Iterator[Scratch]:
    """The folder stays after an interruption. It goes at the end, and after an error that would only come again."""
    check_run(folder, run)
    processes.barrier()
    note_run(folder, run, processes.rank)
    lock = FileLock(folder / f".lock-{processes.rank}")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise BlrinferError(f"another run is at work in {folder}") from None
    finished = False
    try:
        yield Scratch(folder, processes)
        processes.barrier()
        finished = True
    except BlrinferError as error:
        finished = not isinstance(error, CannotWrite) and not any(folder.glob("fit-*"))
        raise
    finally:
        lock.release()
        if processes.is_local_main and (finished or not any(folder.glob("*.step"))):
            shutil.rmtree(folder, ignore_errors=True)
