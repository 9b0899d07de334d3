"""Running a model one block at a time, with nothing known about its architecture."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import (
    PreTrainedModel,
)

from blrinfer.errors import BlrinferError
from blrinfer.models.layers import context_length, find_blocks, free_parameter
from blrinfer.models.memory import empty_on
from blrinfer.models.streaming import StreamedModel

_PROBE_TOKENS = 8
DIT = "DiTTransformer2DModel"


class Stop(Exception):
    """Raised by a hook that has seen all it needs of a forward pass."""


def _refusal(source: StreamedModel, cause: str) -> BlrinferError:
    return BlrinferError(
        f"{type(source.meta_model).__name__} cannot run a block at a time, because {cause}; blrinfer.compress with "
        "example_inputs runs a model whole, and so does eval without a baseline or a cap"
    )


class Blockwise:
    """The parts of a model around its blocks, and the arguments with which it calls each block.

    Windows have one length and no padding, so those arguments depend on the batch size alone. A *stream* is a
    tensor [windows, length, hidden]. Streams rest on `home`, and come to the device a batch at a time.
    """

    def __init__(
        self, source: StreamedModel, device: torch.device, length: int, tokens: int, home: torch.device
    ) -> None:
        """`tokens` is the size of a batch."""
        self.source, self.device, self.home, self._length = source, device, home, length
        self.prefix, self.blocks = find_blocks(source.meta_model)
        self.batch_size = max(1, tokens // length)
        self._arguments: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}
        self._model, self._in_tuple = source.on(device, resident=0), False
        handle = self._model.get_submodule(source.path)[0].register_forward_hook(self._note_output)
        with torch.no_grad(), suppress(Stop):
            self._model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
        handle.remove()

    def _note_output(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._in_tuple = not isinstance(output, Tensor)
        raise Stop

    def precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _carried(self, hidden: Tensor) -> Tensor:
        """A hidden state in the form in which it goes from block to block."""
        return hidden

    def _around_blocks(self, tokens: Tensor, last: Tensor | None) -> tuple[Tensor, Any]:
        """Run the model with its blocks cut out. Gives the first block's input, and the logits for `last`."""
        calls: list[tuple[Tensor, tuple[Any, ...], dict[str, Any]]] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop("hidden_states")
            calls.append((hidden, args[1:], kwargs))
            if len(calls) == len(self.blocks):
                if last is None:
                    raise Stop
                hidden = last.to(hidden.device, hidden.dtype)
            return (hidden, None) if self._in_tuple else hidden

        logits, blocks = None, self._model.get_submodule(self.source.path)
        for block in blocks:
            block.forward = stand_in
        try:
            with suppress(Stop), self.precision():
                logits = self._model(input_ids=tokens.to(self.device), use_cache=False).logits
        finally:
            for block in blocks:
                del block.forward
        if len(calls) != len(self.blocks) or any(call[0] is not calls[0][0] for call in calls):
            raise _refusal(self.source, "it does not run its blocks one straight after another")
        self._arguments[len(tokens)] = [call[1:] for call in calls]
        return self._carried(calls[0][0]), logits

    def embed(self, tokens: Tensor) -> Tensor:
        """tokens: [windows, length] -> the stream at the first block's input."""
        return self.stream((self._around_blocks(part, None)[0] for part in tokens.split(self.batch_size)), len(tokens))

    def logits(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """The logits that follow from the last block's output."""
        return self._around_blocks(tokens, hidden)[1]

    @contextmanager
    def without_ends(self) -> Iterator[None]:
        """Give up the memory of the embeddings and the head, while neither `embed` nor `logits` is needed."""
        free_parameter(self._model.get_input_embeddings().weight)
        free_parameter(self._model.get_output_embeddings().weight)
        yield
        self._model = self.source.on(self.device, resident=0)

    def run(self, index: int, block: Callable[..., Any], hidden: Tensor) -> Tensor:
        """Call `block` as the model calls its block of that index, on one batch."""
        if len(hidden) not in self._arguments:
            self._around_blocks(torch.zeros(len(hidden), self._length, dtype=torch.long), None)
        args, kwargs = self._arguments[len(hidden)][index]
        with self.precision():
            output = block(self._brought(hidden), *args, **kwargs)
        return self._carried(output[0] if self._in_tuple else output)

    def run_all(self, index: int, block: Callable[..., Any], hidden: Tensor) -> Tensor:
        return self.stream((self.run(index, block, part) for part in hidden.split(self.batch_size)), len(hidden))

    def through_blocks(self, tokens: Tensor) -> Tensor:
        """The stream at the last block's output. Each block is read once."""
        hidden = self.embed(tokens)
        for index in range(len(self.blocks)):
            hidden = self.run_all(index, self.source.block(index, self.device), hidden)
        return hidden

    def _brought(self, part: Tensor) -> Tensor:
        return part.to(self.device, non_blocking=self.device.type == "cuda")

    def batches(self, *streams: Tensor) -> Iterator[tuple[Tensor, ...]]:
        for parts in zip(*(stream.split(self.batch_size) for stream in streams), strict=True):
            yield tuple(map(self._brought, parts))

    def picked(self, stream: Tensor, windows: Tensor) -> Tensor:
        """Those windows, on the device. Gathering them on the host would take longer than a block's work on them."""
        if stream.device.type == self.device.type:
            return stream[windows]
        return torch.stack([self._brought(stream[window]) for window in windows.tolist()])

    def stream(self, parts: Iterable[Tensor], windows: int) -> Tensor:
        """The batches as one stream. `torch.cat` would hold it twice."""
        whole, done = None, 0
        for part in parts:
            if whole is None:
                whole = empty_on(self.home, self.device, (windows, *part.shape[1:]), part.dtype)
            whole[done : (done := done + len(part))] = part
        assert whole is not None and done == windows
        return whole


@torch.no_grad()
def require_blockwise(source: StreamedModel, device: torch.device) -> None:
    """Refuse a model whose blocks need more than the hidden state, such as the tokens or an earlier block's keys.

    Two short windows go through each block in turn, and the first must come out as it does from the whole model.
    """
    length = min(_PROBE_TOKENS, context_length(source.config) or _PROBE_TOKENS)
    vocabulary = source.meta_model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
    try:
        whole = source.on(device, resident=0)(input_ids=tokens[:1], use_cache=False).logits.float()
        runner = Blockwise(source, device, length, length, device)
        apart = runner.logits(tokens[:1], runner.through_blocks(tokens)[:1])
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(source, f"a block fails apart from the others, with {error!r}") from error
    if (apart - whole).norm() > 1e-2 * whole.norm():
        raise _refusal(source, "its blocks take more than the hidden state")


Family = Literal["language", "image", "diffusion", "module"]


def family_of(model: nn.Module) -> Family:
    if not isinstance(model, PreTrainedModel):
        return "diffusion" if is_dit(model) else "module"
    if type(model).__name__.endswith("ForImageClassification"):
        return "image"
    causal = model.get_output_embeddings() is not None and not model.config.is_encoder_decoder and model.can_generate()
    return "language" if causal else "module"


def is_dit(model: nn.Module) -> bool:
    return type(model).__name__ == DIT and type(model).__module__.startswith("diffusers.")
