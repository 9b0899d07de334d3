"""How much of a device's memory a job may use."""

import ctypes
import math
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.compat import empty_pinned_cache, set_expandable_segments
from blrinfer.errors import BlrinferError, option
from blrinfer.models.devices import pick_device
from blrinfer.sizes import size

HOST = torch.device("cpu")
LIBRARY_BYTES = 2**27  # the workspaces of cuBLAS and cuSOLVER, and the allocator's rounding


def trim_host_memory() -> None:
    """Return freed pages to the operating system. glibc would keep them, in gaps that add up from block to block."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def empty_on(home: torch.device, device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor that is kept on `home` and copied to `device` for use.

    Host memory for a GPU is pinned: it transfers faster, and torch reuses it, which avoids page faults.
    """
    if home == HOST and device.type == "cuda":
        try:
            return torch.empty(shape, dtype=dtype, device=home, pin_memory=True)
        except RuntimeError:
            warnings.warn("the host cannot pin more memory, so this will take longer", stacklevel=1)
    return torch.empty(shape, dtype=dtype, device=home)


def release_pinned_memory(device: torch.device) -> None:
    """Free cached pinned memory, which torch would otherwise keep until the process ends."""
    if device.type == "cuda":
        empty_pinned_cache()


class MemoryBudget(NamedTuple):
    device: torch.device
    bytes: float  # infinite on a CPU without a cap
    capped: bool = False

    def require(self, needed: float, job: str, advice: str = "") -> None:
        if needed > self.bytes:
            limit = f"{option('max_gpu_memory')} gives" if self.capped else f"{self.device} has free"
            # Rounded up, so that the figure in the message is itself enough.
            raise BlrinferError(
                f"{job} needs {size(1.001 * needed)} of device memory, and {limit} {size(self.bytes)}{advice}"
            )


def memory_budget(device: torch.device, cap: int | None = None) -> MemoryBudget:
    """Return the least of the cap, the device's free memory and what torch's memory fraction allows."""
    free, device = math.inf, pick_device(device)  # which gives it an index
    if device.type == "cuda":
        unused, total = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total
        free = min(unused + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    return MemoryBudget(device, cap, True) if cap is not None and cap <= free else MemoryBudget(device, free)


def expand_segments(device: torch.device) -> bool:
    """Switch a GPU's expandable segments on, and return whether it did. Fixed ones can waste over a gigabyte in gaps.

    They may fail on WSL2, and a user's own settings stay.
    """
    native = device.type == "cuda" and sys.platform == "linux" and "microsoft" not in platform.release().lower()
    if expand := native and not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        set_expandable_segments(True)
    return expand


@contextmanager
def enforcing(memory: MemoryBudget) -> Iterator[None]:
    """Make torch's CUDA allocator enforce the budget's cap. On a CPU the cap only guides planning."""
    device = memory.device
    if device.type != "cuda" or not memory.capped:
        yield
        return
    earlier, total = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)[1]
    torch.cuda.empty_cache()
    allowed = (memory.bytes + torch.cuda.memory_allocated(device)) / total
    torch.cuda.set_per_process_memory_fraction(min(earlier, allowed), device)
    expand = expand_segments(device)
    try:
        yield
    finally:
        if expand:
            set_expandable_segments(False)
        torch.cuda.set_per_process_memory_fraction(earlier, device)
