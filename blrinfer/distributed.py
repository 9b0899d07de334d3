"""The processes that share one job, under `torchrun` or `accelerate launch`. A process on its own is a team of one."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ProcessGroup:
    """Every process must make the same calls, in the same order."""

    index: int = 0
    size: int = 1
    is_local_main: bool = True

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def share(self, rows: Tensor) -> Tensor:
        return rows[self.index :: self.size]

    def places(self, numbers: Tensor) -> Tensor:
        """Where those of the numbered rows that are this process's lie in its share."""
        return numbers[numbers % self.size == self.index] // self.size

    def gather(self, value: Item) -> list[Item]:
        """Every process's value, which must be on the host."""
        found: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value)
        return found

    def joined(self, share: Iterable[Item]) -> list[Item]:
        """All the rows, in their order, from each process's share of them."""
        shares = self.gather(list(share))
        return [shares[n % self.size][n // self.size] for n in range(sum(map(len, shares)))]

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.joined(map(function, items[self.index :: self.size]))

    def all(self, condition: bool) -> bool:
        return all(self.gather(condition))

    def wait(self) -> None:
        self.gather(None)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def process_group(device: torch.device) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """The team that the launcher started, if there was one, and this process's device of that type."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS, device
        return
    from accelerate import PartialState

    # A process may wait for the others through all of a large block's decompositions.
    state = PartialState(cpu=device.type == "cpu", timeout=timedelta(hours=2))
    yield (
        ProcessGroup(state.process_index, state.num_processes, state.is_local_main_process),
        device if device.type == "cpu" else state.device,
    )
    state.destroy_process_group()
