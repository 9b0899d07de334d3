"""The model adapter, which presents any model as a chain of blocks that can run one at a time.

A *sample* is a window of tokens, or one example input of any other model. A *stream* is a list of the hidden states
at one place in the chain, one for each sample. Samples are named by their indices, or *ids*.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from blrinfer.errors import BlrinferError, is_out_of_memory
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.examples import Example, call, float_outputs
from blrinfer.models.layers import (
    base_of,
    context_length,
    copy_module,
    dense_layers,
    free_parameter,
    shape_of,
    target_layers,
    weight_of,
)
from blrinfer.models.memory import empty_on
from blrinfer.models.streaming import StreamedModel
from blrinfer.models.tracing import Stop, Wiring, trace

Family = Literal["language", "image", "diffusion", "module"]
Samples = Tensor | list[Example]  # the tensor is windows of tokens, [windows, length]
Stream = list[Tensor]
Ids = Sequence[int]

DIT = "DiTTransformer2DModel"
_PROBE_TOKENS = 8


def is_dit(model: nn.Module) -> bool:
    return type(model).__name__ == DIT and type(model).__module__.startswith("diffusers.")


def family_of(model: nn.Module) -> Family:
    if not isinstance(model, PreTrainedModel):
        return "diffusion" if is_dit(model) else "module"
    if type(model).__name__.endswith("ForImageClassification"):
        return "image"
    causal = model.get_output_embeddings() is not None and not model.config.is_encoder_decoder and model.can_generate()
    return "language" if causal else "module"


class ModelAdapter:
    """Runs the parts of a model around its blocks, and calls each block with the arguments that the model would.

    Windows of tokens have one length and no padding, so `batch_size` of them run together under the same arguments.
    Streams rest on `home`. With `for_fitting`, weights and streams are float32, and products bfloat16 where that pays.
    """

    def __init__(
        self,
        source: StreamedModel,
        device: torch.device,
        samples: Samples,
        batch_size: int = 1,
        home: torch.device | None = None,
        for_fitting: bool = False,
    ) -> None:
        self.source, self.device, self.samples, self.home = source, device, samples, home or device
        self.is_text, self.batch_size = isinstance(samples, Tensor), batch_size
        self._targets = target_layers(model := source.meta_model)
        self._base = next(f"{name}." for name, module in model.named_modules() if module is base_of(model))
        widest = max(min(shape_of(layer)) for layer in self._targets.values())
        self.hidden_size: int = source.config.get_text_config().hidden_size if self.is_text else widest
        self.half = for_fitting and bfloat16_pays(device, self.hidden_size)
        self._dtype = torch.float32 if for_fitting else None
        self._arguments: dict[int, list[Any]] = {}
        self._prepare()

    def _prepare(self) -> None:
        def note_output(block: nn.Module, inputs: Any, output: Any) -> None:
            self._in_tuple = not isinstance(output, Tensor)
            raise Stop

        # Embeddings are large, and looking tokens up needs no wider type.
        self.model = self.source.on(self.device, 0, None if self.is_text else self._dtype)
        first = self.model.get_submodule(self.source.path)[0]
        with first.register_forward_hook(note_output), torch.no_grad(), suppress(Stop):
            self.call(self.model, [0])

    def __len__(self) -> int:
        return len(self.source.blocks)

    def path(self, index: int) -> str:
        """Return what precedes the names within a block, in the whole model."""
        return f"{self.source.path}.{index}."

    def record_name(self, index: int, name: str) -> str:
        """Return the name of a block's layer in the base model, which is what checkpoints and recipes use."""
        return (self.path(index) + name).removeprefix(self._base)

    def stored_dtype(self, index: int, name: str) -> torch.dtype:
        return weight_of(self._targets[self.record_name(index, name)]).dtype

    def block(self, index: int, model: StreamedModel | None = None) -> nn.Module:
        """Read a block of the source, or of that model. Its parameters may be replaced, but not written to."""
        return (model or self.source).block(index, self.device, self._dtype).requires_grad_(False)

    def copy(self, block: nn.Module) -> nn.Module:
        return copy_module(block, shared=self.source.config)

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
        return trace(
            block, layers, partial(self.run, index, block, [0], hidden), hidden.size(1) if self.is_text else None
        )

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.half, cache_enabled=False)

    def call(self, model: Callable[..., Any], ids: Ids) -> list[Tensor]:
        """Run a whole model on those samples, and return its floating-point outputs."""
        with self.precision():
            if isinstance(self.samples, Tensor):
                return [model(input_ids=self.samples[list(ids)].to(self.device), use_cache=False).logits]
            # A block that runs twice would otherwise find its own keys from the first time.
            model = partial(model, use_cache=False) if getattr(self.source.config, "use_cache", False) else model
            return float_outputs(call(model, self.samples[ids[0]], self.device, torch.float32))

    def _key(self, ids: Ids) -> int:
        return len(ids) if self.is_text else id(self.samples[ids[0]])

    def _around_blocks(self, ids: Ids, last: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Run the model with its blocks cut out. Return the first one's input, and the outputs that follow `last`."""
        calls: list[tuple[Tensor, tuple[Any, ...], dict[str, Any]]] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop("hidden_states")
            calls.append((hidden, args[1:], kwargs))
            if len(calls) == len(self):
                if last is None:
                    raise Stop
                hidden = last.to(hidden.device, hidden.dtype, copy=True)
            return (hidden, None) if self._in_tuple else hidden

        outputs, blocks = [], self.model.get_submodule(self.source.path)
        forwards = [block.forward for block in blocks]
        for block in blocks:
            block.forward = stand_in
        try:
            with suppress(Stop):
                outputs = self.call(self.model, ids)
        finally:
            for block, forward in zip(blocks, forwards, strict=True):
                block.forward = forward
        if len(calls) != len(self) or any(own[0] is not calls[0][0] for own in calls):
            raise BlrinferError("it does not run its blocks one straight after another")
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

    def run(self, index: int, block: Callable[..., Any], ids: Ids, hidden: Tensor) -> Tensor:
        """Call `block` as the model calls its block of that index, on those samples' hidden states."""
        if self._key(ids) not in self._arguments:
            self._around_blocks(ids, None)
        args, kwargs = self._arguments[self._key(ids)][index]
        with self.precision():
            output = block(hidden.clone(), *args, **kwargs)  # which it may change in place
        return (output[0] if self._in_tuple else output).to(self._dtype)

    def run_all(self, index: int, block: Callable[..., Any], stream: Stream) -> Stream:
        return self.stream(self.run(index, block, *batch) for batch in self.batches(stream))

    def through_blocks(self, samples: Samples) -> Stream:
        """Take these samples in place of the earlier ones, and return their stream at the last block's output."""
        self.samples = samples
        stream = self.embed()
        for index in range(len(self)):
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
        return [sample for batch in batches for sample in (batch.split(1) if self.is_text else [batch])]


class WholeModelAdapter(ModelAdapter):
    """Presents a model that cannot run a block at a time as one block. Its hidden state is its outputs, as a column."""

    def _prepare(self) -> None:
        """There are no parts around the one block."""

    def __len__(self) -> int:
        return 1

    def path(self, index: int) -> str:
        return ""

    def block(self, index: int, model: StreamedModel | None = None) -> nn.Module:
        return (model or self.source).on(self.device, len(self.source.blocks), self._dtype).requires_grad_(False)

    def embed(self) -> Stream:
        return [torch.zeros(1, 1, device=self.home)] * len(self.samples)

    def run(self, index: int, block: Callable[..., Any], ids: Ids, hidden: Tensor) -> Tensor:
        if not (outputs := self.call(block, ids)):
            raise BlrinferError("the module returns no floating-point tensor, so its error cannot be measured")
        self._arguments[self._key(ids)] = [output.shape for output in outputs]
        return torch.cat([output.flatten().float() for output in outputs])[:, None]

    def outputs(self, ids: Ids, hidden: Tensor) -> list[Tensor]:
        shapes = self._arguments[self._key(ids)]
        return list(map(Tensor.view, hidden.split([shape.numel() for shape in shapes]), shapes))


@torch.no_grad()
def obstacle_to_blockwise(source: StreamedModel, device: torch.device, samples: Samples) -> str | None:
    """Return why the model cannot run a block at a time, or None if that gives its outputs on two samples.

    Both samples run under the second's arguments, which shows any that depend on the tokens or keep a state. Each
    block gets fresh arguments, so one that reads what an earlier block left in them, such as keys, fails.
    """
    inside = {layer for block in source.blocks for layer in block.modules() if layer is not block}
    if not inside >= set(target_layers(source.meta_model).values()):
        return "its linear layers are not all in one list of blocks"
    try:
        adapter = ModelAdapter(source, device, samples, for_fitting=not isinstance(samples, Tensor))
        checked = 0 if adapter.is_text else 1
        expected, stream = adapter.call(adapter.model, [checked]), adapter.embed()
        for index in range(len(adapter)):
            shape, stream = adapter.embed()[1].shape, adapter.run_all(index, adapter.block(index), stream)
            if stream[1].shape != shape:
                return "its blocks change the shape of the hidden state"
        pairs = list(zip(adapter.outputs([checked], stream[checked]), expected, strict=True))
        if any((apart.float() - whole).norm() > 1e-2 * whole.float().norm() for apart, whole in pairs):
            return "its blocks take more than the hidden state"
    except Exception as error:  # the model's own code may raise any
        if is_out_of_memory(error):
            raise
        return str(error) if isinstance(error, BlrinferError) else f"a block fails on its own, with {error!r}"
    return None if pairs else "it returns no floating-point tensor"


def require_blockwise(source: StreamedModel, device: torch.device) -> None:
    """Refuse a language model whose blocks need more than the hidden state, such as the tokens."""
    length = min(_PROBE_TOKENS, context_length(source.config) or _PROBE_TOKENS)
    vocabulary = source.meta_model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
    if obstacle := obstacle_to_blockwise(source, device, tokens):
        raise BlrinferError(
            f"{type(source.meta_model).__name__} cannot run a block at a time, because {obstacle}; blrinfer.compress "
            "with example_inputs runs a model whole, and so does eval without a baseline or a cap"
        )
