"""The compressed model as it grows, a block at a time. Its new layers stay in the scratch folder."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from blrinfer.converters.neurons import Reordering
from blrinfer.converters.scratch import Scratch
from blrinfer.models.checkpoint.schema import apply_records
from blrinfer.models.embeddings import in_8_bits, swap_embeddings
from blrinfer.models.layers import find_blocks
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.streaming import StreamedModel


class Fitted:
    def __init__(self, source: StreamedModel, scratch: Scratch) -> None:
        self._source, self._scratch, self._prefix = source, scratch, find_blocks(source.meta_model)[0]
        self._steps: dict[str, str] = {}  # the one that holds each new tensor
        self.reordered: dict[str, Any] = {}
        self.model = source.variant(self._read)

    def _read(self, name: str) -> Tensor:
        return self._scratch.tensor(self._steps[name], name) if name in self._steps else self._source.read(name)

    def round_embeddings(self) -> None:
        model, rounded = self.model.meta_model, {}
        old = [layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
        swap_embeddings(model)
        for weight, layer in zip(old, (model.get_input_embeddings(), model.get_output_embeddings()), strict=True):
            if id(weight) not in rounded:
                levels, scales = in_8_bits(weight)
                rounded[id(weight)] = nn.Parameter(levels, False), scales
            layer.weight, layer.scales = rounded[id(weight)][0], nn.Parameter(rounded[id(weight)][1].clone())

    def has(self, index: int) -> bool:
        return self._scratch.done(f"fit-{index}")

    def write(
        self, index: int, layers: Mapping[str, nn.Module], mlps: list[Reordering], spare: Sequence[float]
    ) -> None:
        """`spare` is what the budget has left over after this block."""
        full, short = f"{self.model.path}.{index}.", f"{self._prefix}.{index}."
        tensors: dict[str, Tensor] = {}
        for name, layer in layers.items():
            tensors |= layer.state_dict(prefix=f"{full}{name}.")
        records = {
            short + n: layer.compressed_weight.to_record()
            for n, layer in layers.items()
            if isinstance(layer, CompressedLinear)
        }
        reordered = {
            short + mlp.consumer: {"producers": [short + name for name in mlp.producers], "neurons": len(mlp.order)}
            for mlp in mlps
        }
        notes = {"names": list(tensors), "layers": records, "reordered": reordered, "spare": spare}
        self._scratch.finish(f"fit-{index}", tensors, **notes)

    def take(self, index: int) -> Sequence[float]:
        """Put a block that has been written into the model. Gives its `spare`."""
        notes = self._scratch.notes(step := f"fit-{index}")
        apply_records(self.model.meta_model, notes["layers"], notes["reordered"])
        self._steps |= dict.fromkeys(notes["names"], step)
        self.reordered |= notes["reordered"]
        return notes["spare"]
