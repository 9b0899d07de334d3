"""Finding the adapter that gives a model's own outputs, by trying each on two samples."""

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError, is_out_of_memory
from blrinfer.models.adapter.blockwise import ModelAdapter, Samples, tower_layers
from blrinfer.models.adapter.recording import RecordingAdapter
from blrinfer.models.adapter.whole import WholeModelAdapter
from blrinfer.models.layers import context_length
from blrinfer.models.streaming import StreamedModel

_PROBE_TOKENS = 8


@torch.no_grad()
def obstacle_to_blockwise(
    source: StreamedModel,
    device: torch.device,
    samples: Samples,
    tower: int = 0,
    kind: type[ModelAdapter] = ModelAdapter,
) -> str | None:
    """Return why a tower cannot run a block at a time, or None if that gives the model's outputs on two samples.

    Windows of tokens both run under the second's arguments, which shows any that depend on the tokens or keep a state.
    Each block gets fresh arguments, so one that reads what an earlier block left in them, such as keys, fails.
    """
    inside = {layer for block in source.blocks for layer in block.modules() if layer is not block}
    if not inside >= set(tower_layers(source, tower).values()):
        return "its linear layers are not all in one list of blocks"
    try:
        adapter = kind(source, device, samples, for_fitting=not isinstance(samples, Tensor), tower=tower)
        checked = 0 if adapter.is_text else 1
        expected, stream = adapter.call(adapter.model, [checked]), adapter.embed()
        for index in adapter.indices:
            with adapter.fresh_arguments():
                shape, stream = stream[1].shape, adapter.run_all(index, adapter.block(index), stream)
            if stream[1].shape != shape:
                return "its blocks change the shape of the hidden state"
        outputs = adapter.outputs([checked], stream[checked])
        pairs = list(zip(outputs, expected, strict=True))
        if any((apart.float() - whole).norm() > 1e-2 * whole.float().norm() for apart, whole in pairs):
            return "its blocks take more than the hidden state"
        if source.config and pairs and all(map(torch.equal, outputs, adapter.outputs([checked], 1 - stream[checked]))):
            return "its outputs do not come from its last block"
    except Exception as error:  # the model's own code may raise any
        if is_out_of_memory(error):
            raise
        return str(error) if isinstance(error, BlrinferError) else f"a block fails on its own, with {error!r}"
    return None if pairs else "it returns no floating-point tensor"


def adapter_type(
    source: StreamedModel, device: torch.device, samples: Samples, tower: int = 0
) -> tuple[type[ModelAdapter], str | None]:
    """Return the cheapest adapter that suits a tower, and the reason if that is the one for the whole model."""
    for kind in (ModelAdapter, RecordingAdapter)[: 2 if source.config else 1]:
        if (obstacle := obstacle_to_blockwise(source, device, samples, tower, kind)) is None:
            return kind, None
    return WholeModelAdapter, obstacle


def probe_tokens(source: StreamedModel) -> Tensor:
    """Return two short windows of random tokens."""
    length = min(_PROBE_TOKENS, context_length(source.config) or _PROBE_TOKENS)
    vocabulary = source.meta_model.get_input_embeddings().num_embeddings
    return torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))


def require_blockwise(source: StreamedModel, device: torch.device) -> type[ModelAdapter]:
    """Return the adapter for a language model on windows of text, or refuse one that cannot run a block at a time."""
    kind, obstacle = adapter_type(source, device, probe_tokens(source))
    if obstacle:
        raise BlrinferError(
            f"{type(source.meta_model).__name__} cannot run a block at a time, because {obstacle}; blrinfer.compress "
            "with example_inputs runs a model whole, and so does eval without a baseline or a cap"
        )
    return kind
