"""The records of a model that has just been compressed."""

from collections.abc import Mapping
from typing import Any

from blrinfer.converters.settings import Settings
from blrinfer.data.text import source_name
from blrinfer.formats.quantized import FLOAT
from blrinfer.models.checkpoint.schema import FORMAT_VERSION, BlrinferConfig, layer_records
from blrinfer.models.checkpoint.summary import summarize, uncompressed
from blrinfer.models.embeddings import Int8Embedding
from blrinfer.models.experts import experts_in
from blrinfer.models.layers import tensor_bytes


def described(
    result: Any, source: Any, settings: Settings, reordered: Mapping[str, Any], more: Mapping[str, Any]
) -> BlrinferConfig:
    report = {
        "source": getattr(source, "name_or_path", ""),
        "keep": summarize(result)["keep"],
        "structure": settings.structure,
        "grid": settings.grid and str(settings.grid),
        "factor_dtype": settings.factor_dtype,
        "max_size": settings.max_size,
        "seed": settings.seed,
        "calibration": source_name(settings.calibration),
        "dense_bytes": tensor_bytes(source),
        "bytes": tensor_bytes(result),
        "uncompressed": uncompressed(result),
        **more,
    }
    layers = layer_records(result)
    embeddings = "int8" if any(isinstance(module, Int8Embedding) for module in result.modules()) else FLOAT
    forms = {"embeddings": embeddings, "experts": "split" if experts_in(result) else "stacked"}
    return BlrinferConfig(format_version=FORMAT_VERSION, layers=layers, reordered=reordered, report=report, **forms)
