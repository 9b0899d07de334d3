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

from blrinfer.compat import commit_hash
from blrinfer.converters.config import Config
from blrinfer.converters.context import Run
from blrinfer.converters.methods.embeddings import embedding_storage
from blrinfer.converters.pipeline import convert
from blrinfer.converters.resources import plan_conversion, preprocessor_bytes
from blrinfer.converters.resume import SUFFIX, Busy, fingerprint, folder_beside, resumable
from blrinfer.converters.tasks import LanguageModeling, task_type
from blrinfer.converters.validation import check_source
from blrinfer.converters.verdict import warn_of_quality
from blrinfer.data.sources import pieces
from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup
from blrinfer.errors import BlrinferError, option
from blrinfer.integrations.transformers.plugin import publishable
from blrinfer.models.checkpoint.card import card_text
from blrinfer.models.checkpoint.load import load_preprocessor, open_streamed
from blrinfer.models.checkpoint.modules import as_compressed
from blrinfer.models.checkpoint.save import check_savable, save, save_streamed
from blrinfer.models.layers import tensor_bytes
from blrinfer.models.memory import HOST, LIBRARY_BYTES, MemoryBudget
from blrinfer.models.streaming import StreamedModel
from blrinfer.sizes import size


class Job:
    """Making one checks the source and the options, before any weight of a transformers model is downloaded."""

    @torch.inference_mode(False)
    def __init__(
        self,
        source: Any,
        config: Config,
        memory: MemoryBudget,
        preprocessor: Any = None,
        examples: Any = None,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.source, self.memory, self.processes = source, memory, processes
        self.in_memory, model = check_source(source, config.recipe)
        kind = task_type(model, config, examples)
        self.plan = plan_conversion(model, config, memory, processes.size, kind is LanguageModeling)
        if preprocessor is None and isinstance(model, PreTrainedModel) and model.name_or_path:
            # A model may have come without one, and only some calibrations need it. Saving the result warns of that.
            needed = examples is None and (self.in_memory is None if kind is LanguageModeling else config.calibrates)
            with suppress(*[BlrinferError] * (not needed)):
                preprocessor = load_preprocessor(model.name_or_path)
        if kind is LanguageModeling and config.calibration not in ("self", "none"):
            any(pieces(config.calibration, "train", option("calibration"), preprocessor))
        if config.max_size is not None:  # a large vocabulary's tokenizer takes bits from the blocks
            config = replace(config, embedding_dtype=embedding_storage(model, config, preprocessor_bytes(preprocessor)))
        self.task = kind(config, preprocessor, examples)
        self._commit = None if self.in_memory else commit_hash(model.config)

    def _identity(self) -> dict[str, Any]:
        """Return all that must be the same for a run to resume from another."""
        config, stored = self.task.config, not isinstance(self.source, nn.Module)
        model = [str(self.source), fingerprint(str(self.source)), self._commit] if stored else fingerprint(self.source)
        inputs = [fingerprint(config.calibration), fingerprint([self.task.examples])]
        return asdict(config) | {"model": model, "calibration data": inputs, "device type": self.memory.device.type}

    @contextmanager
    def _converted(self, folder: Path, identity: dict[str, Any], progress: bool) -> Iterator[tuple[StreamedModel, Any]]:
        """Yield the compressed model and its records. It reads from the scratch folder, which goes afterwards."""
        with torch.inference_mode(False), resumable(folder, identity, self.processes) as scratch, ExitStack() as stack:
            scratch.require(self.plan.scratch_bytes)
            if (dense := self.in_memory) is None:
                dense = stack.enter_context(open_streamed(self.source, scratch.folder)).with_split_experts()
                check_savable(dense.config)
            model, records = convert(Run(self.memory, self.processes, scratch, progress), self.task, dense, self.plan)
            if model.config is not None:
                model.config.quantization_config = records
            if self.processes.is_main:
                warn_of_quality(records.report)
            yield model, records

    def to_folder(self, output: Path, scratch_dir: Path | None, overwrite: bool, progress: bool) -> Any:
        """Write the checkpoint, and return its report in the main process. A transformers model is never whole."""
        parent = next(path for path in output.resolve().parents if path.exists())
        if (free := shutil.disk_usage(parent).free) < self.plan.output_bytes:
            raise BlrinferError(
                f"the checkpoint needs {size(self.plan.output_bytes)}, and {parent} has {size(free)} free"
            )
        with self._converted(folder_beside(output, scratch_dir), self._identity(), progress) as (model, records):
            if self.processes.is_main and model.config is None:
                save(as_compressed(model.whole(HOST), records), output, overwrite)
            elif self.processes.is_main:
                save_streamed(model, self.task.preprocessor, card_text(records.report), output, overwrite)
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
        return as_compressed(result, records) if model.config is None else publishable(result, self.task.preprocessor)
