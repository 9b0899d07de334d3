"""Running a model one block at a time, with nothing known about its architecture."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.walk import copy_module, find_blocks

Hook = Callable[[str, Tensor, Tensor], None]  # called with a layer's name, its input and its output


class Stop(Exception):
    """Raised by a hook that has seen all it needs of a forward pass."""


@contextmanager
def watching(layers: Mapping[str, nn.Module], hook: Hook) -> Iterator[None]:
    """Call the hook after each of the layers runs, and end the forward pass quietly if it raises Stop."""

    def hook_for(name: str) -> Callable[..., None]:
        return lambda _, inputs, output: hook(name, inputs[0], output)

    handles = [layer.register_forward_hook(hook_for(name)) for name, layer in layers.items()]
    try:
        with suppress(Stop):
            yield
    finally:
        for handle in handles:
            handle.remove()


class Runner:
    """The parts of a model around its blocks, and the arguments with which it calls each block.

    Windows have one length and no padding, so those arguments depend on the batch size alone.
    """

    def __init__(self, model: Any, length: int) -> None:
        """`model` is the runner's own to change."""
        self.model, self.device = model.eval().requires_grad_(False), model.device
        self.prefix, self.blocks = find_blocks(model)
        self.hidden_size: int = model.config.get_text_config().hidden_size
        # A GPU needs some millions of values in each operation to outlast the host's time to launch it.
        tokens = 2048 if self.device.type == "cpu" else min(2**13, max(2**12, 2**23 // self.hidden_size))
        self.batch_size = max(1, tokens // length)
        self._half = bfloat16_pays(self.device, self.hidden_size)
        self.scratch_dtype = torch.bfloat16 if self._half else torch.float32
        self._length = length
        self._arguments: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}
        with torch.no_grad():
            probe = torch.zeros(1, length, dtype=torch.long, device=self.device)
            self._in_tuple = False
            handle = self.blocks[0].register_forward_hook(self._note_output)
            with suppress(Stop):
                model(input_ids=probe[:, :2], use_cache=False)
            handle.remove()

    def _note_output(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._in_tuple = not isinstance(output, Tensor)
        raise Stop

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._half, cache_enabled=False)

    def _around_blocks(self, tokens: Tensor, last: Tensor | None) -> tuple[Tensor, Any]:
        """Run the model with its blocks cut out. Gives the first block's input, and the logits for `last`."""
        calls: list[tuple[Tensor, tuple[Any, ...], dict[str, Any]]] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop("hidden_states")
            calls.append((hidden, args[1:], kwargs))
            if len(calls) == len(self.blocks):
                if last is None:
                    raise Stop
                hidden = last.to(hidden.dtype)
            return (hidden, None) if self._in_tuple else hidden

        logits = None
        for block in self.blocks:
            block.forward = stand_in
        try:
            with suppress(Stop), self.precision():
                logits = self.model(input_ids=tokens.to(self.device), use_cache=False).logits
        finally:
            for block in self.blocks:
                del block.forward
        if len(calls) != len(self.blocks) or any(call[0] is not calls[0][0] for call in calls):
            raise BlrinferError(f"{type(self.model).__name__} does not run its blocks one straight after another")
        self._arguments[len(tokens)] = [call[1:] for call in calls]
        return calls[0][0], logits

    def embed(self, tokens: Tensor) -> Tensor:
        """tokens: [windows, length] -> the first block's input, [windows, length, hidden], in float32."""
        return torch.cat([self._around_blocks(part, None)[0].float() for part in tokens.split(self.batch_size)])

    def logits(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """The logits that follow from the last block's output."""
        return self._around_blocks(tokens, hidden)[1]

    def block(self, index: int) -> nn.Module:
        """A float32 copy of a block. Its parameters may be replaced, but not written to."""
        return self.copy(self.blocks[index])

    def copy(self, block: nn.Module) -> nn.Module:
        return copy_module(block, self.device, torch.float32, keep=(self.model.config,))

    def run(self, index: int, block: Callable[..., Any], hidden: Tensor) -> Tensor:
        """Call `block` as the model calls its block of that index, on one batch."""
        if len(hidden) not in self._arguments:
            self.embed(torch.zeros(len(hidden), self._length, dtype=torch.long))
        args, kwargs = self._arguments[len(hidden)][index]
        with self.precision():
            output = block(hidden, *args, **kwargs)
        return (output[0] if self._in_tuple else output).float()

    def run_all(self, index: int, block: Callable[..., Any], hidden: Tensor) -> Tensor:
        return torch.cat([self.run(index, block, part) for part in hidden.split(self.batch_size)])

    def batches(self, *streams: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(stream.split(self.batch_size) for stream in streams), strict=True)
