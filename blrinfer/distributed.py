"""Data parallelism over torch.distributed, for a job started by `torchrun` or `accelerate launch`."""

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
    """The processes of one job. Each must make the same calls in the same order. Rows are dealt out in turn."""

    rank: int = 0
    size: int = 1
    is_local_main: bool = True  # the first process on its machine

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, rows: Any) -> Any:
        """Return this process's rows of a tensor or a list."""
        return rows[self.rank :: self.size]

    def local_indices(self, indices: Iterable[int]) -> list[int]:
        """Map global row indices to this process's local indices, leaving out the rows of other processes."""
        return [index // self.size for index in indices if index % self.size == self.rank]

    def all_gather(self, value: Item) -> list[Item]:
        """Return every process's value, which must be on the host."""
        found: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value)
        return found

    def unshard(self, shard: Iterable[Item]) -> list[Item]:
        """Return all the rows in their order, from each process's shard of them."""
        shards = self.all_gather(list(shard))
        return [shards[n % self.size][n // self.size] for n in range(sum(map(len, shards)))]

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply the function to each item in one process, and return all the results in every process."""
        return self.unshard(map(function, self.shard(items)))

    def barrier(self) -> None:
        self.all_gather(None)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def process_group(device: torch.device) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """Yield the group that a launcher started, or one of a single process, and this process's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS, device
        return
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", local_rank % torch.cuda.device_count()))
    # A process may wait for the others through all of a large block's decompositions.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    yield ProcessGroup(dist.get_rank(), dist.get_world_size(), local_rank == 0), device
    dist.destroy_process_group()
