"""Launching a Triton kernel without the cost of its argument binder.

`kernel[grid](...)` works out a specialization from every argument, on every call, and that takes longer
than a decode kernel runs. The kernels here specialize on their constants alone, so a launch can keep the
compiled kernel and call it directly.
"""

from typing import Any

import torch

_compiled: dict[tuple[Any, ...], Any] = {}


class Launcher:
    """One variant of a kernel on one device. Pointer arguments must be 16-byte aligned."""

    def __init__(self, kernel: Any, constants: dict[str, Any], options: dict[str, Any], variant: Any) -> None:
        """`variant` names whatever else selects the compiled code: the device, dtypes and None arguments."""
        self.kernel, self.constants, self.options = kernel, constants, options
        self._tail = tuple(constants[name] for name in kernel.arg_names[-len(constants) :])
        self._key = (kernel, self._tail, tuple(options.items()), variant)
        self.compiled = _compiled.get(self._key)

    def __call__(self, programs: int, device: int, *args: Any) -> None:
        if self.compiled is None:
            # The interpreter returns None, and so comes this way every time.
            self.compiled = self.kernel[(programs,)](*args, **self.constants, **self.options)
            _compiled[self._key] = self.compiled
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            self.compiled[programs, 1, 1](*args, *self._tail, stream=stream)
