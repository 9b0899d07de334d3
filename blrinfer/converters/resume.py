"""The scratch folder, which holds each finished step of a run so that the same run can resume from it."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from blrinfer.data.sources import without_column
from blrinfer.distributed import ProcessGroup
from blrinfer.errors import BlrinferError, CannotWrite, explained, option
from blrinfer.models.memory import trim_host_memory
from blrinfer.sizes import size

SUFFIX = ".unfinished"
_RUN = "run.json"


class Busy(BlrinferError):
    """Another run holds the scratch folder."""


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, Tensor):
        yield repr((value.shape, value.dtype)).encode()
        yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    elif isinstance(value, nn.Module):
        yield from _contents([repr(value), repr(getattr(value, "config", None)), value.state_dict()])
    elif isinstance(value, Mapping | list | tuple):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _contents(part)
    else:
        yield repr(value).encode()


def fingerprint(value: Any) -> str:
    """Return a hash of modules, tensors and plain values, or for a path of its files' names, sizes and times."""
    if isinstance(value, str | Path):
        root = Path(without_column(str(value))[0])
        files = {path.relative_to(root): path for path in (root, *root.rglob("*")) if path.is_file()}
        own = (name for name in files if not any(part[0] == "." or part.endswith(SUFFIX) for part in name.parts))
        value = [(str(name), files[name].stat().st_size, files[name].stat().st_mtime_ns) for name in sorted(own)]
    digest = hashlib.sha256()
    for part in _contents(value):
        digest.update(part)
    return digest.hexdigest()


@contextmanager
def _without_crc() -> Iterator[None]:
    """torch would take as long to sum a stream as to write it, and never reads the sum."""
    earlier = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(earlier)


class Scratch:
    """A *step* is the same in all processes, and one on each machine writes it. A *stream* is one process's own."""

    def __init__(self, folder: Path, processes: ProcessGroup) -> None:
        self.folder, self._processes = folder, processes

    def require(self, needed: float) -> None:
        """Refuse a disk without room for that many bytes, less those that are here already."""
        held = sum(file.stat().st_size for end in ("step", "stream") for file in self.folder.glob(f"*.{end}"))
        if (free := shutil.disk_usage(self.folder).free) < needed - held:
            raise (CannotWrite if held else BlrinferError)(
                f"this needs {size(needed - held)} of scratch disk, and {self.folder.parent} has {size(free)} free; "
                f"make room, or name another disk with {option('scratch_dir')}"
            )

    def write(self, name: str, value: Any) -> None:
        """Write text or anything that torch saves. The file appears only once it is whole."""
        partial = self.folder / f".{name}.{self._processes.rank}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file, _without_crc():
                file.write(value.encode()) if isinstance(value, str) else torch.save(value, file)
            partial.replace(self.folder / name)
        except (OSError, RuntimeError) as error:  # torch turns the first into the second
            reason = error.__context__ or error
            raise CannotWrite(f"cannot write to {self.folder} ({reason}); make room, and run this again") from None
        finally:
            with suppress(OSError):
                partial.unlink()

    def _read(self, name: str, classes: Sequence[type] = ()) -> Any:
        damaged = explained(f"{self.folder / name} is damaged, so the folder must be deleted")
        with damaged, torch.serialization.safe_globals(list(classes)):
            return torch.load(self.folder / name, "cpu", weights_only=True, mmap=True)

    def save_stream(self, name: str, stream: list[Tensor]) -> None:
        self.write(f"{name}-{self._processes.rank}.stream", stream)

    def load_stream(self, name: str, device: torch.device) -> list[Tensor]:
        return [sample.to(device) for sample in self._read(f"{name}-{self._processes.rank}.stream")]

    def drop_stream(self, name: str) -> None:
        (self.folder / f"{name}-{self._processes.rank}.stream").unlink(missing_ok=True)

    def done(self, step: str) -> bool:
        return all(self._processes.all_gather((self.folder / f"{step}.step").exists()))

    def save(self, step: str, value: Any = None) -> None:
        """Record a step's result. It returns once every machine has it, so that what led to it can be dropped."""
        self._processes.barrier()
        if self._processes.is_local_main:
            self.write(f"{step}.step", value)
        trim_host_memory()
        self._processes.barrier()

    def load(self, step: str, classes: Sequence[type] = ()) -> Any:
        """Return a step's result, with its tensors mapped from the file. It may hold objects of those classes only."""
        return self._read(f"{step}.step", classes)


def _earlier_run(folder: Path) -> dict[str, Any] | None:
    """Return what identifies the run that made the folder, or None if it is new. Refuse a folder of the user's."""
    if not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*"))):
        return None
    try:
        return dict(json.loads((folder / _RUN).read_text()))
    except (OSError, ValueError, TypeError):
        raise BlrinferError(f"{folder} is in the way; move it, or choose another output") from None


@contextmanager
def _held(folder: Path, rank: int) -> Iterator[None]:
    """Hold a lock on the folder, which the system lets go of if the process is killed."""
    _earlier_run(folder)  # so that no lock is left among the user's files
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (lock := FileLock(folder / f".lock-{rank}")).acquire(timeout=0)
    except Timeout:
        raise Busy(f"another run is at work in {folder}") from None
    except OSError as error:
        raise CannotWrite(f"cannot write to {folder} ({error}); make room, and run this again") from None
    try:
        yield
    finally:
        lock.release()


def _check_same_run(folder: Path, run: dict[str, Any]) -> None:
    if (earlier := _earlier_run(folder)) is None:
        return
    if changed := [name for name, value in json.loads(json.dumps(run)).items() if earlier.get(name) != value]:
        raise BlrinferError(
            f"{folder} holds an unfinished run with another {', '.join(changed)}; "
            "repeat that run's command, or delete the folder"
        )


def folder_beside(output: Path, parent: Path | None = None) -> Path:
    """Return the scratch folder for an output: by default beside it."""
    folder = (parent or output.resolve().parent) / f"{output.resolve().name}{SUFFIX}"
    if folder.resolve().is_relative_to(output.resolve()):
        raise BlrinferError(f"{option('scratch_dir')} is inside the output folder, which appears only at the end")
    return folder


@contextmanager
def resumable(folder: Path, run: dict[str, Any], processes: ProcessGroup) -> Iterator[Scratch]:
    """Yield the scratch folder of a run. `run` is everything that must be the same to resume from it.

    The folder stays after an interruption. It goes at the end, and after an early error that would only come again.
    """
    spent = False
    try:
        with _held(folder, processes.rank):
            _check_same_run(folder, run := run | {"process count": processes.size})
            processes.barrier()
            try:
                (scratch := Scratch(folder, processes)).write(_RUN, json.dumps(run))
                yield scratch
                processes.barrier()
                spent = True
            except BlrinferError as error:
                spent = not isinstance(error, CannotWrite) and not any(folder.glob("fit-*"))
                raise
            finally:
                spent = spent or not any(folder.glob("*.step"))
    finally:
        if spent and processes.is_local_main:
            shutil.rmtree(folder, ignore_errors=True)
