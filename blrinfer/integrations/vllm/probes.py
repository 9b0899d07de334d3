"""Probes, which show where vLLM's code for a model would put each row of a compressed weight.

That code renames, stacks, reorders and shards weights, each architecture in its own way, and none of it suits packed
factors. So in place of a weight [out, in] it gets a *probe* [out, 1], whose entries name the weight and the row.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.compat import to_stored_layout
from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import MAX_FEATURES, DenseLayout
from blrinfer.formats.weight import Weight
from blrinfer.integrations.vllm.shards import ABSENT, Shard
from blrinfer.models.checkpoint.schema import BlrinferConfig
from blrinfer.models.embeddings import QuantizedRows
from blrinfer.models.experts import experts_in
from blrinfer.models.layers import NEURON_ORDER, as_stored, base_of, dense_layers, shape_of, source_shape_of
from blrinfer.models.linear import CompressedLinear


class Source(NamedTuple):
    """A stored weight, and its row and its column at each place of the dense matrix that vLLM expects."""

    name: str
    weight: Weight
    rows: Tensor
    columns: Tensor


def _neuron_places(order: Tensor, neurons: int, ranks: int, dense_order: bool) -> Tensor:
    """Return the stored neuron at each of an MLP's places: at its own, or else spread evenly over the ranks."""
    places = torch.full((neurons,), ABSENT)
    if dense_order:
        places[order.long()] = torch.arange(len(order))
        return places
    if len(order) < ranks:
        raise BlrinferError(f"an MLP that is pruned to {len(order)} neurons cannot be shared among {ranks} ranks")
    for rank, (start, stop) in enumerate(pairwise(len(order) * rank // ranks for rank in range(ranks + 1))):
        places[neurons * rank // ranks :][: stop - start] = torch.arange(start, stop)
    return places


class Probes:
    """The probes for one checkpoint. Its dense `model`, on the meta device, is given the layers of its `records`.

    LoRA adds to a layer's dense outputs, so with `dense_order` a sorted MLP takes and gives its neurons in their
    original places. Otherwise it keeps their stored order, and is as narrow as it was pruned.
    """

    def __init__(self, model: Any, records: BlrinferConfig, ranks: int, dense_order: bool) -> None:
        self._model, self._reordered, self._ranks, self._dense_order = model, records.reordered, ranks, dense_order
        self._dense = dense_layers(base := base_of(model))
        records.apply_to(model)
        in_mlps = [name for last, mlp in records.reordered.items() for name in (*mlp["producers"], last)]
        self._layers = {name: base.get_submodule(name) for name in (*records.layers, *in_mlps)}
        owners = experts_in(model).values()
        self._routed = {layer for own in owners for expert in own.each for layer in expert.values()}
        self._layers = {name: layer for name, layer in self._layers.items() if layer not in self._routed}
        self._sources: list[Source] = []
        self.unused = set(self._layers)  # those that no shard has taken
        self.held: dict[nn.Module, dict[str, Tensor]] = {}  # the stored tensors that vLLM was not given

    def translate(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Pass on a checkpoint's tensors, but for each compressed or sorted layer a probe and a bias of dense size.

        Experts and quantized embeddings are held back too.
        """
        ends = [module for module in self._model.modules() if isinstance(module, QuantizedRows)]
        modules, paths = _by_stored_name(self._model, {*self._layers.values(), *ends, *self._routed}), {}
        for name, tensor in tensors:
            path, _, last = name.rpartition(".")
            module = modules.get(path.removeprefix(f"{self._model.base_model_prefix}."))
            if module is None or (module in ends and last == "bias"):
                yield name, tensor
            else:
                self.held.setdefault(module, {})[last], paths[module] = tensor, path
        rows, columns = self._sorted_places()
        for name, layer in self._layers.items():
            height, width = shape_of(layer)
            places = rows.get(name, torch.arange(height)), columns.get(name, torch.arange(width))
            probe = self._add(Source(name, _weight(layer, self.held[layer]), *places))
            yield f"{paths[layer]}.weight", as_stored(self._dense[name], probe)
            if (bias := self.held[layer].get("bias")) is not None:
                yield f"{paths[layer]}.bias", torch.where(places[0] == ABSENT, 0, bias[places[0]])

    def _sorted_places(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the rows of the layers that feed a sorted MLP's neurons, and the columns of those that read them."""
        rows, columns = {}, {}
        for last, mlp in self._reordered.items():
            order, neurons = self.held[self._layers[last]][NEURON_ORDER], source_shape_of(self._layers[last])[1]
            places = columns[last] = _neuron_places(order, neurons, self._ranks, self._dense_order)
            for name in mlp["producers"]:  # one that fuses gate and up holds the neurons twice
                starts = range(0, shape_of(self._layers[name])[0], len(order))
                rows[name] = torch.cat([torch.where(places == ABSENT, ABSENT, places + start) for start in starts])
        return rows, columns

    def _add(self, source: Source) -> Tensor:
        self._sources.append(source)
        return torch.arange(len(source.rows))[:, None] + (len(self._sources) - 1) * MAX_FEATURES

    def for_dense(self, matrix: Tensor) -> Tensor:
        """Return the probe for a matrix [out, in] that has reached a layer as it is stored."""
        weight = Weight.encode(DenseLayout(*matrix.shape), [matrix])
        return self._add(Source("a dense layer", weight, *map(torch.arange, matrix.shape)))

    def to_dense(self, probe: Tensor) -> Tensor:
        """Return the rows [out, in] of the one weight that a probe [out, 1] names."""
        source = self._sources[int(probe[0]) // MAX_FEATURES]
        self.unused.discard(source.name)
        padded = nn.functional.pad(source.weight.to_dense(), (0, 1, 0, 1))  # so that ABSENT finds zeros
        return padded[source.rows[probe[:, 0] % MAX_FEATURES]][:, source.columns]

    def shard(self, probe: Tensor, inputs: int, rank: int, like: Tensor) -> tuple[Shard, Tensor]:
        """Return what a layer with this probe [rows] runs, and the mask of those rows that it gives.

        It takes `inputs` columns, the `rank`th such if the weight has more. `like` has its device and type.
        """
        numbers, counts = (probe // MAX_FEATURES).unique_consecutive(return_counts=True)
        sources = [self._sources[number] for number in numbers.tolist()]
        self.unused -= {source.name for source in sources}
        places = (probe % MAX_FEATURES).split(counts.tolist())
        rows = [source.rows[own] for source, own in zip(sources, places, strict=True)]
        columns = sources[0].columns
        if len(columns) % inputs:
            raise BlrinferError(f"vLLM gives {inputs} inputs to {sources[0].name}, which has {len(columns)}")
        columns, given = columns.view(-1, inputs)[rank if len(columns) > inputs else 0], torch.cat(rows) != ABSENT
        if not self._dense_order:
            rows, columns = [own[own != ABSENT] for own in rows], columns[columns != ABSENT]
        weights = [_moved(source.weight, like) for source in sources]
        return Shard(list(zip(weights, rows, strict=True)), columns), given | self._dense_order


def _by_stored_name(model: Any, modules: set[nn.Module]) -> dict[str, nn.Module]:
    """Return the modules by their names without the base model's prefix, and by those that transformers saves."""
    found = {}
    for path, module in model.named_modules():
        if module in modules:
            for name in (own := f"{path}.weight", *to_stored_layout(model, {own: torch.empty(0)})):
                found[name.removeprefix(f"{model.base_model_prefix}.").removesuffix(".weight")] = module
    return found


def _weight(layer: nn.Module, tensors: Mapping[str, Tensor]) -> Weight:
    if isinstance(layer, CompressedLinear):
        return Weight.from_tensors(layer.layout, layer.codec, [tensors[n] for n in layer.compressed_weight.tensors])
    return Weight.encode(DenseLayout(*shape_of(layer)), [as_stored(layer, tensors["weight"])])


def moved(tensor: Tensor, like: Tensor) -> Tensor:
    """Return a stored tensor on the device of `like`, and in its type unless it holds codes."""
    return tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)


def _moved(weight: Weight, like: Tensor) -> Weight:
    return Weight.from_tensors(weight.layout, weight.codec, [moved(own, like) for own in weight.tensors.values()])
