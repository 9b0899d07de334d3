"""Running a model's blocks as the converter needs them: with float32 weights and streams, and watched by hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup
from blrinfer.models.adapter import Blockwise, Stop
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.layers import copy_module
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel

Hook = Callable[[str, Tensor, Tensor], None]  # called with a layer's name, its input and its output


@contextmanager
def watching(layers: Mapping[str, nn.Module], hook: Hook) -> Iterator[None]:
    """Call the hook after each of the layers runs, and end the forward pass quietly if it raises Stop."""

    def hook_for(name: str) -> Callable[..., None]:
        return lambda _, inputs, output: hook(name, inputs[0], output)

    handles = [layer.register_forward_hook(hook_for(name)) for name, layer in layers.items()]
    try:
        yield
    except Stop as stop:
        stop.__traceback__ = None  # from Python 3.12 it is part of a cycle, which would keep the pass's activations
    finally:
        for handle in handles:
            handle.remove()


def batch_tokens(device: torch.device, hidden_size: int) -> int:
    """A GPU needs some millions of values in each operation to outlast the host's time to launch it."""
    return 2048 if device.type == "cpu" else min(2**13, max(2**12, 2**23 // hidden_size))


class Runner(Blockwise):
    """Each process of the team has its share of the windows in its streams."""

    def __init__(
        self,
        source: StreamedModel,
        device: torch.device,
        length: int,
        home: torch.device = HOST,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.hidden_size: int = source.config.get_text_config().hidden_size
        self.processes, self.half = processes, bfloat16_pays(device, self.hidden_size)
        self.scratch_dtype = torch.bfloat16 if self.half else torch.float32
        super().__init__(source, device, length, batch_tokens(device, self.hidden_size), home)
        with torch.enable_grad():  # torch warns if cuBLAS is the first thing that its backward thread calls
            torch.ones(1, device=device, requires_grad=True).square().backward()

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.half, cache_enabled=False)

    def _carried(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def block(self, index: int, model: StreamedModel | None = None) -> nn.Module:
        """A float32 copy of the source's block, or that model's. Its parameters may be replaced, but not written to."""
        return (model or self.source).block(index, self.device, torch.float32).requires_grad_(False)

    def copy(self, block: nn.Module) -> nn.Module:
        return copy_module(block, self.device, torch.float32, keep=(self.source.config,))

    def windows_in(self, stream: Tensor) -> int:
        """Over the whole team."""
        return sum(self.processes.all_gather(len(stream)))

    def average(self, sums: Iterable[Tensor], stream: Tensor) -> None:
        """Turn sums over the stream's tokens into means over the whole team's."""
        tokens = self.windows_in(stream) * stream.shape[1]
        for total in sums:
            self.processes.all_reduce(total).div_(tokens)
