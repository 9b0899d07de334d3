"""The adapter for a tower whose blocks take only the hidden state from one another."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.examples import Example, call, float_outputs
from blrinfer.models.layers import (
    base_of,
    copy_module,
    dense_layers,
    free_parameter,
    moved,
    shape_of,
    target_layers,
    target_towers,
    weight_of,
)
from blrinfer.models.memory import empty_on
from blrinfer.models.streaming import StreamedModel
from blrinfer.models.tracing import Stop, Wiring, trace

Samples = Tensor | list[Example]  # the tensor is windows of tokens, [windows, length]
Stream = list[Tensor]
Ids = Sequence[int]

NOT_CHAINED = "it does not run its blocks one straight after another"


def tower_layers(source: StreamedModel, tower: int) -> dict[str, nn.Module]:
    """Return the target layers of one tower. A model with no more than one gives all of them."""
    layers = target_layers(source.meta_model)
    start = f"{list(target_towers(source.meta_model))[tower]}." if len(source.towers) > 1 else ""
    return {name: layer for name, layer in layers.items() if name.startswith(start)}


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    """Return the hidden state among a block's arguments, and the others."""
    if args:
        return args[0], args[1:], kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return kwargs[name], (), {key: value for key, value in kwargs.items() if key != name}


class ModelAdapter:
    """Runs the parts of a model around its blocks, and calls each block with the arguments that the model would.

    Windows of tokens have one length and no padding, so `batch_size` of them run together under the same arguments.
    Streams rest on `home`. With `for_fitting`, weights and streams are float32, and products bfloat16 where that pays.
    It presents one `tower`, whose blocks have these `indices` in the source. The others run as parts around it.
    """

    def __init__(
        self,
        source: StreamedModel,
        device: torch.device,
        samples: Samples,
        batch_size: int = 1,
        home: torch.device | None = None,
        for_fitting: bool = False,
        tower: int = 0,
    ) -> None:
        self.source, self.device, self.samples, self.home = source, device, samples, home or device
        self.is_text, self.batch_size = isinstance(samples, Tensor), batch_size
        self._joins_samples, model = self.is_text, source.meta_model
        self.indices, self._targets = (source.towers or [range(0)])[tower], tower_layers(source, tower)
        configs = (source.config, source.config.get_text_config(decoder=True)) if source.config else ()
        self._caches = any(getattr(config, "use_cache", False) for config in configs) and (
            model.can_generate() or "use_cache" in inspect.signature(model.forward).parameters
        )
        self._base = next(f"{name}." for name, module in model.named_modules() if module is base_of(model))
        widest = max(min(shape_of(layer)) for layer in self._targets.values())
        self.hidden_size: int = source.config.get_text_config().hidden_size if self.is_text else widest
        self.half = for_fitting and bfloat16_pays(device, self.hidden_size)
        self._dtype = torch.float32 if for_fitting else None
        self._arguments: dict[int, list[Any]] = {}
        self._prepare()

    def _prepare(self) -> None:
        def note_output(block: nn.Module, inputs: Any, output: Any) -> None:
            self._more_outputs = None if isinstance(output, Tensor) else len(output) - 1
            raise Stop

        # Embeddings are large, and looking tokens up needs no wider type.
        self.model = self.source.on(self.device, 0, None if self.is_text else self._dtype)
        with self._blocks()[0].register_forward_hook(note_output), torch.no_grad(), suppress(Stop):
            self.call(self.model, [0])
            raise BlrinferError(NOT_CHAINED)

    def _blocks(self) -> list[nn.Module]:
        return [self.model.get_submodule(self.source.paths[index]) for index in self.indices]

    def path(self, index: int) -> str:
        """Return what precedes the names within a block, in the whole model."""
        return f"{self.source.paths[index]}."

    def record_name(self, index: int, name: str) -> str:
        """Return the name of a block's layer in the base model, which is what checkpoints and recipes use."""
        return (self.path(index) + name).removeprefix(self._base)

    def stored_dtype(self, index: int, name: str) -> torch.dtype:
        return weight_of(self._targets[self.record_name(index, name)]).dtype

    def block(self, index: int, model: StreamedModel | None = None) -> nn.Module:
        """Read a block of the source, or of that model. Its parameters may be replaced, but not written to."""
        return (model or self.source).block(index, self.device, self._dtype).requires_grad_(False)

    def copy(self, block: nn.Module, device: torch.device | None = None) -> nn.Module:
        """Return a copy, which shares the tensors that are on that device already."""
        return copy_module(block, lambda _, tensor: moved(tensor, device or tensor.device), shared=self.source.config)

    def wiring(self, index: int, block: nn.Module, stream: Stream, wanted: Callable[[str], bool]) -> Wiring:
        """Trace a block on the first sample. Layers that share a weight, or whose name is not `wanted`, stay out."""
        model, layers = self.source.meta_model, dict[str, nn.Module]()
        owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        for name, layer in dense_layers(block).items():
            if (short := self.record_name(index, name)) in self._targets and wanted(short):
                layers |= {name: layer} if owners[id(self._targets[short].weight)] == 1 else {}
        if not stream:
            return Wiring([[name] for name in layers], [])
        hidden = self.load(stream, [0]).float()
        rows = self.samples.shape[1] if isinstance(self.samples, Tensor) else None
        return trace(block, layers, partial(self.run, index, block, [0], hidden), rows)

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.half, cache_enabled=False)

    def call(self, model: Callable[..., Any], ids: Ids) -> list[Tensor]:
        """Run a whole model on those samples, and return its floating-point outputs."""
        with self.precision():
            if isinstance(self.samples, Tensor):
                return [model(input_ids=self.samples[list(ids)].to(self.device), use_cache=False).logits]
            # A block that runs twice would otherwise find its own keys from the first time.
            model = partial(model, use_cache=False) if self._caches else model
            return float_outputs(call(model, self.samples[ids[0]], self.device, torch.float32))

    def _key(self, ids: Ids) -> int:
        return len(ids) if self.is_text else id(self.samples[ids[0]])

    def _around_blocks(self, ids: Ids, last: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Run the model with its blocks cut out. Return the first one's input, and the outputs that follow `last`."""
        calls: list[tuple[Tensor, tuple[Any, ...], dict[str, Any]]] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            calls.append(split_call(args, kwargs))
            hidden = calls[-1][0]
            if len(calls) == len(blocks):
                if last is None:
                    raise Stop
                hidden = last.to(hidden.device, hidden.dtype, copy=True)
            return hidden if self._more_outputs is None else (hidden, *[None] * self._more_outputs)

        outputs, blocks = [], self._blocks()
        forwards = [block.forward for block in blocks]
        for block in blocks:
            block.forward = stand_in
        try:
            with suppress(Stop):
                outputs = self.call(self.model, ids)
        finally:
            for block, forward in zip(blocks, forwards, strict=True):
                block.forward = forward
        if len(calls) != len(blocks) or any(own[0] is not calls[0][0] for own in calls):
            raise BlrinferError(NOT_CHAINED)
        if last is None:
            self._arguments[self._key(ids)] = [own[1:] for own in calls]
        return calls[0][0].to(self._dtype), outputs

    def embed(self) -> Stream:
        """Return the stream at the first block's input."""
        return self.stream(self._around_blocks(ids, None)[0] for (ids,) in self.batches())

    def outputs(self, ids: Ids, hidden: Tensor) -> list[Tensor]:
        """Return the model's floating-point outputs, such as logits, from the last block's output."""
        return self._around_blocks(ids, hidden)[1]

    @contextmanager
    def without_embeddings(self) -> Iterator[None]:
        """Free a language model's embeddings and head, while neither `embed` nor `outputs` is needed."""
        for layer in (self.model.get_input_embeddings(), self.model.get_output_embeddings()) if self.is_text else ():
            free_parameter(layer.weight)
        yield
        if self.is_text:
            self.model = self.source.on(self.device, 0)

    def _arguments_of(self, index: int, ids: Ids) -> Any:
        if self._key(ids) not in self._arguments:
            self._around_blocks(ids, None)
        return self._arguments[self._key(ids)][index - self.indices.start]

    @contextmanager
    def fresh_arguments(self) -> Iterator[None]:
        """Undo, after the context, whatever blocks have left in their arguments."""
        earlier, self._arguments = self._arguments, copy.deepcopy(self._arguments)
        yield
        self._arguments = earlier

    def run(self, index: int, block: Callable[..., Any], ids: Ids, hidden: Tensor) -> Tensor:
        """Call `block` as the model calls its block of that index, on those samples' hidden states."""
        args, kwargs = self._arguments_of(index, ids)
        with self.precision():
            output = block(hidden.clone(), *args, **kwargs)  # which it may change in place
        return (output if self._more_outputs is None else output[0]).to(self._dtype)

    def run_all(self, index: int, block: Callable[..., Any], stream: Stream) -> Stream:
        return self.stream(self.run(index, block, *batch) for batch in self.batches(stream))

    def through_blocks(self, samples: Samples) -> Stream:
        """Take these samples in place of the earlier ones, and return their stream at the last block's output."""
        self.samples = samples
        stream = self.embed()
        for index in self.indices:
            stream = self.run_all(index, self.block(index), stream)
        return stream

    def load(self, stream: Stream, ids: Ids) -> Tensor:
        """Return those samples as one batch on the device. Joining them on the host would take longer than a block."""
        parts = [stream[number].to(self.device, non_blocking=self.device.type == "cuda") for number in ids]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def batches(self, *streams: Stream) -> Iterator[tuple[Any, ...]]:
        """Yield each batch's ids, followed by its part of each stream."""
        for start in range(0, len(self.samples), self.batch_size):
            ids = range(len(self.samples))[start : start + self.batch_size]
            yield ids, *(self.load(stream, ids) for stream in streams)

    def stream(self, batches: Iterable[Tensor]) -> Stream:
        """Bring the batches home, as a stream."""
        if self.home != self.device:
            batches = (empty_on(self.home, self.device, batch.shape, batch.dtype).copy_(batch) for batch in batches)
        return [sample for batch in batches for sample in (batch.split(1) if self._joins_samples else [batch])]
