"""The folder from which an interrupted recovery goes on."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from blrinfer.converters.calibration import Windows
from blrinfer.converters.unfinished import check_run, note_run, writing


class State:
    """Holds the run's settings, its windows and its latest training state. Each appears whole or not at all."""

    def __init__(self, folder: Path, run: dict[str, Any], accelerator: Accelerator) -> None:
        """`run` is everything that must be the same for a later run to go on from this one."""
        self.folder, self._run, self._accelerator = folder, run, accelerator
        self._windows = folder / "windows.safetensors"
        check_run(folder, run)
        accelerator.wait_for_everyone()

    def windows(self, gather: Callable[[], Windows]) -> Windows:
        if self._windows.exists():
            return Windows(**load_file(self._windows))
        windows = gather()
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            note_run(self.folder, self._run)
            with writing(self._windows) as path:
                save_file({name: part.clone() for name, part in windows._asdict().items()}, path)
        return windows

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))

    def restore(self) -> int:
        """Load the latest training state, if there is one. Gives the steps that it has behind it."""
        if not (saved := self._saved()):
            return 0
        self._accelerator.load_state(str(saved[-1]))
        return int(saved[-1].name.removeprefix("step-"))

    def save(self, steps: int) -> None:
        self._accelerator.save_state(str(self.folder / "writing"))
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            (self.folder / "writing").rename(self.folder / f"step-{steps:012}")
            for earlier in self._saved()[:-1]:
                shutil.rmtree(earlier)
        self._accelerator.wait_for_everyone()

    def remove(self) -> None:
        shutil.rmtree(self.folder)
