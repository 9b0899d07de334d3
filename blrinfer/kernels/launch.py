"""Launching a Triton kernel without the cost of its argument binder.

`kernel[grid](...)` works out a specialization from every argument, on every call, and that takes longer
than a decode kernel runs. The kernels here specialize on their constants alone, so a launch can keep the
compiled kernel and call it directly.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.compat import current_raw_stream, launch_compiled

# Activations are contiguous, and may have any leading dimensions. A factor is a tensor, or its codec's tuple of them.
StageKernel = Callable[[Tensor, Any, Tensor | None, Tensor, Tensor], None]  # source, factor, bias, target, table
# The input, intermediates and output; the factors, in the layout's order; the bias; the table.
LayerKernel = Callable[[Sequence[Tensor], Sequence[Any], Tensor | None, Tensor], None]

_compiled: dict[tuple[Any, ...], Any] = {}
_built: set[tuple[Any, ...]] = set()


class _Watching(threading.local):
    launches: list[Any] | None = None  # where this thread notes its launches, while `replay.py` records a call


watching = _Watching()


class Variant(NamedTuple):
    """What selects a kernel's compiled code, beside its constants."""

    device: torch.device
    dtype: torch.dtype
    bias: bool


def vector_ready(tensor: Tensor) -> Tensor:
    """Return the tensor contiguous and 16-byte aligned, as a copy only if it is not."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Launcher:
    """One variant of a kernel on one device. Pointer arguments must be 16-byte aligned."""

    def __init__(self, kernel: Any, constants: dict[str, Any], options: dict[str, Any], variant: Any) -> None:
        """`variant` names whatever else selects the compiled code: the device, dtypes and None arguments."""
        self.kernel, self.constants, self.options = kernel, constants, options
        self._tail = tuple(constants[name] for name in kernel.arg_names[-len(constants) :])
        self._key = (kernel, self._tail, tuple(options.items()), variant)
        self.compiled = _compiled.get(self._key)

    def build(self, *args: Any) -> None:
        """Compile for arguments of these types, so that the first call only has to load the code."""
        if self._key not in _built:
            self.kernel.warmup(*args, grid=(1,), **self.constants, **self.options)
            _built.add(self._key)

    def __call__(self, programs: int | tuple[int, int], device: int, *args: Any) -> None:
        grid = (programs, 1) if isinstance(programs, int) else programs
        if self.compiled is None:
            # The interpreter returns None, and so comes this way every time.
            self.compiled = self.kernel[grid](*args, **self.constants, **self.options)
            _compiled[self._key] = self.compiled
        else:
            launch_compiled(self.compiled, grid, current_raw_stream(device), *args, *self._tail)
        if watching.launches is not None:
            watching.launches.append((self.compiled, grid, (*args, *self._tail)))
