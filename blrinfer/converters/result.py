"""The compressed model as it grows, a block at a time. Its new tensors stay in the scratch folder."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from blrinfer.converters.config import Config
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.pruning import NeuronOrder
from blrinfer.converters.resume import Scratch
from blrinfer.data.text import source_name
from blrinfer.formats.codecs import FLOAT
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.weight import Weight
from blrinfer.models.checkpoint.card import source_metadata
from blrinfer.models.checkpoint.load import commit_of
from blrinfer.models.checkpoint.schema import FORMAT_VERSION, BlrinferConfig, apply_records, layer_records
from blrinfer.models.checkpoint.summary import summarize, uncompressed
from blrinfer.models.experts import experts_in
from blrinfer.models.footprint import running_memory
from blrinfer.models.layers import as_stored, target_layers, target_towers, tensor_bytes
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.streaming import StreamedModel


class Result:
    def __init__(self, source: StreamedModel, scratch: Scratch) -> None:
        self._source, self._scratch, self.embeddings = source, scratch, FLOAT.name
        self._steps: dict[str, str] = {}  # the step that holds each new tensor
        self._unread: dict[str, Tensor] = {}
        self._reordered: dict[str, Any] = {}
        self.model = source.variant(self._read)

    def _read(self, name: str) -> Tensor:
        if name not in self._steps:
            return self._source.read(name)
        if name not in self._unread:  # a block's tensors are read together, and its file is opened once for them
            self._unread = self._scratch.load(self._steps[name])["tensors"]
        return self._unread.pop(name)

    def save_block(
        self, run: Conversion, index: int, layers: Mapping[str, nn.Module], mlps: list[NeuronOrder], spare: Any
    ) -> None:
        """Record a block's new layers as a finished step, with what the budget has to `spare` after them."""
        names, tensors = {name: run.adapter.record_name(index, name) for name in layers}, dict[str, Tensor]()
        for name, layer in layers.items():
            tensors |= layer.state_dict(prefix=f"{run.adapter.path(index)}{name}.")
        compressed = {name: layer for name, layer in layers.items() if isinstance(layer, CompressedLinear)}
        records = {names[name]: layer.compressed_weight.to_record() for name, layer in compressed.items()}
        reordered = {
            names[mlp.consumer]: {"producers": [names[name] for name in mlp.producers], "neurons": len(mlp.order)}
            for mlp in mlps
        }
        self._scratch.save(f"fit-{index}", {"tensors": tensors, "records": (records, reordered), "spare": spare})

    def load_block(self, index: int) -> Any:
        """Put a block that has been saved into the model, and return what the budget had to spare."""
        return self._load_step(f"fit-{index}")["spare"]

    def _load_step(self, step: str) -> Any:
        saved = self._scratch.load(step)
        apply_records(self.model.meta_model, *saved["records"])
        self._steps |= dict.fromkeys(saved["tensors"], step)
        self._reordered |= saved["records"][1]
        return saved

    def _make_one_dense_tile(self) -> None:
        """Store the first layer as a compressed one with the same values."""
        name, dense = next(iter(target_layers(model := self.model.meta_model).items()))
        path = next(path for path, module in model.named_modules() if module is dense)
        height, width = (matrix := as_stored(dense, self._read(f"{path}.weight"))).shape
        tile = TLRLayout((height,), (width,), ((width,),), ((width,),), alignment=math.gcd(width, 64))
        weight = Weight.encode(tile, [matrix.T.flatten(), matrix.new_empty(0)])
        tensors = CompressedLinear(weight, None).state_dict(prefix=f"{path}.")
        self._scratch.save("tile", {"tensors": tensors, "records": ({name: weight.to_record()}, {})})
        self._load_step("tile")

    def records(self, config: Config, figures: Mapping[str, Any]) -> BlrinferConfig:
        """Return the checkpoint's records, with a report that ends with these figures."""
        model, source = self.model.meta_model, self._source.meta_model
        if self.embeddings == "int8" and not layer_records(model):
            # Without blrinfer, transformers stops only at a compressed layer, and would take the codes for weights.
            self._make_one_dense_tile()
        summary = summarize(model)
        report = {
            "source": getattr(source, "name_or_path", ""),
            "revision": commit_of(getattr(source, "name_or_path", "")),
            "card": source_metadata(source),
            "keep": summary["keep"],
            "bits": summary["bits"],
            "structure": config.structure,
            "grid": config.grid and str(config.grid),
            "factor_dtype": config.factor_dtype,
            "embedding_dtype": self.embeddings,
            "activation_dtype": config.activation_dtype,
            "int8_activations": summary["int8_activations"],
            "max_size": None if config.fit_gpu else config.max_size,
            "max_bits": config.bits,
            "tensor_parallel": config.tensor_parallel,
            "seed": config.seed,
            "calibration": source_name(config.calibration),
            "dense_bytes": tensor_bytes(source),
            "bytes": tensor_bytes(model),
            "uncompressed": uncompressed(model),
            **figures,
        }
        if config.fit_gpu is not None:
            report |= {"fit_gpu": config.fit_gpu, "running": running_memory(model, report["bytes"], config.context)}
        forms = {"embeddings": self.embeddings, "experts": "split" if experts_in(model) else "stacked"}
        towers = list(target_towers(model)) if len(self._source.towers) > 1 else []
        layers = layer_records(model)
        return BlrinferConfig(
            format_version=FORMAT_VERSION,
            layers=layers,
            reordered=self._reordered,
            report=report,
            towers=towers,
            **forms,
        )
