"""The context that the steps of one run share, and the deterministic mode that they run in."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from blrinfer.converters.config import Config, Offload
from blrinfer.converters.resume import Scratch
from blrinfer.distributed import ProcessGroup
from blrinfer.formats.grid import Shards
from blrinfer.models.adapter import ModelAdapter
from blrinfer.models.devices import require_float64
from blrinfer.models.memory import HOST, MemoryBudget
from blrinfer.progress import say, track

Item = TypeVar("Item")


@dataclass
class Run:
    """Where a conversion or a recovery works. Only the main process shows progress."""

    memory: MemoryBudget
    processes: ProcessGroup
    scratch: Scratch
    progress: bool
    forecast: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # the seconds of each step, in order

    def __post_init__(self) -> None:
        require_float64(self.device)

    @property
    def device(self) -> torch.device:
        return self.memory.device

    def say(self, line: str) -> None:
        say(line, self.progress and self.processes.is_main)

    def track(self, items: Sequence[Item], description: str) -> Iterator[Item]:
        after = list(self.forecast).index(description) + 1 if description in self.forecast else len(self.forecast)
        later = sum(list(self.forecast.values())[after:])
        return track(items, description, self.progress and self.processes.is_main, later)


@dataclass
class Conversion(Run):
    """A run once it has its calibration samples. The adapter holds this process's shard of them."""

    config: Config
    adapter: ModelAdapter
    offload: Offload | None = None
    keep_fits_on_device: bool = False  # finished fits stay there, and do not rest on the host

    @property
    def shelf(self) -> torch.device:
        """Where a block's weights and statistics rest between their uses."""
        return HOST if self.offload else self.device

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type of the operands of large products, and of the streams on disk."""
        return torch.bfloat16 if self.adapter.half else torch.float32

    def config_for(self, rows: int, shards: Shards | None = None) -> Config:
        """Return the config for a layer that saw that many rows, with its damping and its shards.

        An example of any model but a language model gives few independent gradients, so its Fisher matrix needs it too.
        """
        config = self.config.damped_for(rows, self.adapter.hidden_size, fisher_too=not self.adapter.is_text)
        return replace(config, shards=shards)


Result = TypeVar("Result")


@contextmanager
def deterministic_mode(mode: str) -> Iterator[None]:
    """Enter one of torch's deterministic modes, without its costly filling of new tensors."""
    options: Any = torch.utils.deterministic
    earlier, fills = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode)
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(earlier)
        options.fill_uninitialized_memory = fills


def repeatably(device: torch.device, job: Callable[[], Result]) -> Result:
    """Run the job so that one seed gives one result. On a GPU, sums such as attention's gradient have no fixed order.

    If torch cannot fix the order of one of its operations, the job starts again without, after a warning.
    """
    if device.type != "cuda":
        return job()
    try:
        with deterministic_mode("error"):  # the mode that only warns leaves attention as it is
            return job()
    except RuntimeError as error:
        operation = re.match(r"(.+?) does not have a deterministic implementation", str(error))
        if operation is None:
            raise
    warnings.warn(f"{operation[1]} has no fixed order on a GPU, so another run may give other weights", stacklevel=2)
    return job()
