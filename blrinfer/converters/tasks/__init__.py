"""All that the pipeline needs to know of a kind of model: its samples, its loss, and how its quality is measured."""

from typing import Any

from torch import nn

from blrinfer.converters.config import Config
from blrinfer.converters.tasks.base import Denoising, Task
from blrinfer.converters.tasks.encoders import Encoding, ImageClassification, SequenceToSequence
from blrinfer.converters.tasks.language import Captioning, LanguageModeling
from blrinfer.errors import BlrinferError, option
from blrinfer.models.embeddings import EMBEDDING_BITS
from blrinfer.models.families import family_of, modality_of

TASKS = {
    "language": LanguageModeling,
    "image": ImageClassification,
    "encoder": Encoding,
    "seq2seq": SequenceToSequence,
    "diffusion": Denoising,
    "module": Task,
}


def task_type(model: nn.Module, config: Config, examples: Any) -> type[Task]:
    """Return the task for a model, and refuse options that it has no use for."""
    kind = TASKS[family := family_of(model)]
    if examples is not None:
        if config.calibration not in ("self", "none") or config.samples is not None or config.images is not None:
            raise BlrinferError("example_inputs are the calibration; drop calibration, images and samples")
        kind = kind if family in ("image", "diffusion") else Task
    on_text = family in ("language", "encoder", "seq2seq") and modality_of(model) == "text" and examples is None
    if kind is not LanguageModeling and not on_text and config.seq_len is not None:
        raise BlrinferError(f"{option('seq_len')} is for a language model that calibrates on text")
    if family != "language" and config.embedding_dtype in EMBEDDING_BITS:
        raise BlrinferError(f"{option('embedding_dtype')} is for language models")
    if family != "language" and config.fit_gpu is not None:
        raise BlrinferError(f"{option('fit_gpu')} is for causal language models; give this one {option('max_size')}")
    if config.images is not None and (family != "language" or not config.calibrates):
        raise BlrinferError(
            f"{option('images')} is for a vision-language model that calibrates on text too; a model that reads only "
            f"images takes their folder as {option('calibration')}"
        )
    if kind is LanguageModeling and config.towers and config.images is None:
        raise BlrinferError(f"text does not reach a vision tower, so {option('towers', True)} needs {option('images')}")
    return kind if config.images is None else Captioning
