"""One conversion from source to destination: what is checked first, where it works, and how it is handed over."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from blrinfer.converters.config import Config
from blrinfer.converters.context import Run
from blrinfer.converters.methods.embeddings import embedding_storage
from blrinfer.converters.pipeline import convert
from blrinfer.converters.resources import bytes_for_layers, fitting_gpu, plan_conversion
from blrinfer.converters.resume import SUFFIX, Busy, Scratch, fingerprint, folder_beside, resumable
from blrinfer.converters.tasks import LanguageModeling, task_type
from blrinfer.converters.validation import check_source, prepared
from blrinfer.converters.verdict import warn_of_quality
from blrinfer.data.sources import pieces
from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup
from blrinfer.errors import BlrinferError, option
from blrinfer.integrations.peft.adapters import merged
from blrinfer.integrations.peft.bases import Adapter
from blrinfer.integrations.transformers.plugin import publishable
from blrinfer.models.adapter.rehearsal import stand_in
from blrinfer.models.checkpoint.card import card_text
from blrinfer.models.checkpoint.extras import Extras, folder_of, source_weights
from blrinfer.models.checkpoint.load import (
    commit_of,
    load_as_dense,
    load_meta_model,
    load_preprocessor,
    load_processor,
    open_streamed,
)
from blrinfer.models.checkpoint.modules import as_compressed
from blrinfer.models.checkpoint.save import check_savable, save, save_streamed
from blrinfer.models.checkpoint.schema import WIDENED, quantization_method
from blrinfer.models.families import modality_of
from blrinfer.models.layers import named_tensors, target_towers, tensor_bytes
from blrinfer.models.memory import HOST, LIBRARY_BYTES, MemoryBudget
from blrinfer.models.streaming import StreamedModel
from blrinfer.sizes import size


class Job:
    """Making one checks the source and the options, before any weight of a transformers model is downloaded.

    With `config_only`, as in a dry run, a folder needs no more than its config. An `adapter` is merged into the
    source as that is read.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        source: Any,
        config: Config,
        memory: MemoryBudget,
        preprocessor: Any = None,
        examples: Any = None,
        processes: ProcessGroup = SINGLE_PROCESS,
        config_only: bool = False,
        adapter: Adapter | None = None,
    ) -> None:
        self.source, self.adapter, self.memory, self.processes = source, adapter, memory, processes
        self.in_memory, model = check_source(source, config)
        kind = task_type(model, config, examples)
        self.meta_model, is_language = model, issubclass(kind, LanguageModeling)
        self.plan = plan_conversion(model, config, memory, processes.size, is_language)
        if adapter is not None:
            self._try_adapter(adapter)
            if preprocessor is None and (config.images is None or any(adapter.folder.glob("*processor*"))):
                preprocessor = adapter.preprocessor()
        self._folder, given = None, preprocessor
        if name := isinstance(model, PreTrainedModel) and model.name_or_path:
            stored = self.in_memory is None
            with suppress(*[BlrinferError] * (not stored)):  # a model object may have outlived its folder
                self._folder = folder_of(name, commit_of(name))
            # A model may have come without one, and only some calibrations need it.
            needed = (
                examples is None and not config_only and (stored if kind is LanguageModeling else config.calibrates)
            )
            with suppress(*[BlrinferError] * (not needed)):
                load = load_preprocessor if config.images is None else load_processor
                preprocessor = load(name) if given is None else given
        if config.images is not None and not config_only and not hasattr(preprocessor, "image_processor"):
            raise BlrinferError("describing images needs the model's processor; pass it as tokenizer=")
        on_text = isinstance(model, PreTrainedModel) and modality_of(model) == "text" and examples is None
        if on_text and config.calibration not in ("self", "none"):
            tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
            any(pieces(config.calibration, "train", option("calibration"), tokenizer))
        self.extras = Extras.of(self._folder, given)
        if config.fit_gpu is not None:
            config = fitting_gpu(model, config)
        if config.max_size is not None:  # a large vocabulary's tokenizer takes bits from the blocks
            config = replace(config, embedding_dtype=embedding_storage(model, config, self._extra_bytes(config)))
            bytes_for_layers(model, self._extra_bytes(config), config)
            self.plan = plan_conversion(model, config, memory, processes.size, is_language)
        self.task = kind(config, preprocessor, examples)

    def _extra_bytes(self, config: Config) -> int:
        """Return what counts against the size beside the model. What is carried over never goes to a GPU."""
        return self.extras.nbytes if config.size_flag == "max_size" and config.counts_bytes else 0

    def _try_adapter(self, adapter: Adapter) -> None:
        """Refuse an adapter that does not fit, by merging it into a base whose weights have no values."""
        if self.in_memory is not None:
            raise BlrinferError(f"{adapter.name} is an adapter of a model that transformers does not load")
        tensors = named_tensors(model := load_meta_model(self.source))
        blank = {name: torch.zeros((), dtype=own.dtype).expand_as(own) for name, own in tensors.items()}
        merged(StreamedModel(model, blank.__getitem__), adapter.folder)

    def _add_tensors(self, loaded: Any) -> None:
        """Find what the source's files hold beyond the model that was loaded from them."""
        assert self._folder is not None
        widened = quantization_method(self.meta_model.config) in WIDENED
        self.extras = self.extras.with_tensors(self._folder, loaded, widened)
        check_savable(loaded.config)

    @torch.no_grad()
    def rehearse(self, output: Path, scratch_dir: Path | None) -> None:
        """Raise what `to_folder` would before its work, but read no weight, and write nothing."""
        self._require_disk(output)
        folder = folder_beside(output, scratch_dir)
        scratch = Scratch(next(path for path in (folder, *folder.parents) if path.exists()), self.processes)
        scratch.require(self.plan.scratch_bytes)
        if self.in_memory is None and source_weights(Path(self.source)):
            self._add_tensors(load_as_dense(self.source, device_map="meta"))
            bytes_for_layers(self.meta_model, self._extra_bytes(self.task.config), self.task.config)
        run = Run(MemoryBudget(HOST, self.memory.bytes), self.processes, scratch, progress=False)
        self.task.rehearse(run, self.in_memory or stand_in(self.meta_model), self.plan)

    def _identity(self) -> dict[str, Any]:
        """Return all that must be the same for a run to resume from another."""
        config, stored = self.task.config, not isinstance(self.source, nn.Module)
        commit = commit_of(self.source) if stored else None
        model = [str(self.source), fingerprint(str(self.source)), commit] if stored else fingerprint(self.source)
        inputs = [fingerprint(config.calibration), fingerprint(config.images), fingerprint([self.task.examples])]
        adapter = {} if self.adapter is None else {"adapter": fingerprint(str(self.adapter.folder))}
        return (
            adapter
            | asdict(config)
            | {"model": model, "calibration data": inputs, "device type": self.memory.device.type}
        )

    @contextmanager
    def _converted(self, folder: Path, identity: dict[str, Any], progress: bool) -> Iterator[tuple[StreamedModel, Any]]:
        """Yield the compressed model and its records. It reads from the scratch folder, which goes afterwards."""
        with torch.inference_mode(False), resumable(folder, identity, self.processes) as scratch, ExitStack() as stack:
            scratch.require(self.plan.scratch_bytes)
            if (dense := self.in_memory) is None:
                dense = stack.enter_context(open_streamed(self.source, scratch.folder))
                self._add_tensors(dense.meta_model)
                dense = dense if self.adapter is None else merged(dense, self.adapter.folder)
                dense = prepared(dense, list(target_towers(self.meta_model)))
            plan = self.plan._replace(extra_bytes=self._extra_bytes(self.task.config))
            model, records = convert(Run(self.memory, self.processes, scratch, progress), self.task, dense, plan)
            records.carry(list(self.extras.unused), self.extras.tensor_bytes)
            if (adapter := self.adapter) is not None:  # `recover` must not take the base for the teacher
                base = {key: records.report[key] for key in ("source", "revision")}
                records.report |= {"source": adapter.name, "revision": adapter.commit, "base": base}
            if model.config is not None:
                model.config.quantization_config = records
            if self.processes.is_main:
                warn_of_quality(records.report)
            yield model, records

    def _require_disk(self, output: Path) -> None:
        parent = next(path for path in output.resolve().parents if path.exists())
        if (free := shutil.disk_usage(parent).free) < self.plan.output_bytes:
            raise BlrinferError(
                f"the checkpoint needs {size(self.plan.output_bytes)}, and {parent} has {size(free)} free"
            )

    def to_folder(self, output: Path, scratch_dir: Path | None, overwrite: bool, progress: bool) -> Any:
        """Write the checkpoint, and return its report in the main process. A transformers model is never whole."""
        self._require_disk(output)
        with self._converted(folder_beside(output, scratch_dir), self._identity(), progress) as (model, records):
            if self.processes.is_main and model.config is None:
                save(as_compressed(model.whole(HOST), records), output, overwrite)
            elif self.processes.is_main:
                save_streamed(model, self.extras, card_text(records.report), output, overwrite)
        return records.report if self.processes.is_main else None

    def to_memory(self, scratch_dir: str | os.PathLike[str] | None, progress: bool) -> Any:
        """Return the compressed model. With a `scratch_dir`, an interrupted call resumes from a folder in it."""
        with ExitStack() as stack:
            if scratch_dir is None:
                folder, identity = (
                    Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blrinfer-")), "work"),
                    {},
                )
            else:
                folder = Path(scratch_dir, f"blrinfer-{fingerprint(identity := self._identity())[:16]}{SUFFIX}")
            try:
                model, records = stack.enter_context(self._converted(folder, identity, progress))
            except Busy:  # the same call in another process, which this one need not wait for
                own = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blrinfer-", dir=scratch_dir)))
                model, records = stack.enter_context(self._converted(own / "work", {}, progress))
            fits = tensor_bytes(model.meta_model) + LIBRARY_BYTES <= self.memory.bytes
            device = self.memory.device if fits else HOST
            result = model.whole(
                next(self.source.parameters()).device if isinstance(self.source, nn.Module) else device
            )
        return as_compressed(result, records) if model.config is None else publishable(result, self.extras.in_memory())
