"""The records of a model that has just been compressed."""

from collections.abc import Mapping
from typing import Any

from blrinfer.converters.settings import Settings
from blrinfer.eval.text import source_name
from blrinfer.models.plugin import BlrinferConfig
from blrinfer.models.records import FORMAT_VERSION, layer_records
from blrinfer.models.summary import summarize, tensor_bytes


def described(
    result: Any, source: Any, settings: Settings, reordered: Mapping[str, Any], more: Mapping[str, Any]
) -> BlrinferConfig:
    report = {
        "source": getattr(source, "name_or_path", ""),
        "keep": summarize(result)["keep"],
        "structure": settings.structure,
        "seed": settings.seed,
        "calibration": source_name(settings.calibration),
        "dense_bytes": tensor_bytes(source),
        "bytes": tensor_bytes(result),
        **more,
    }
    layers = layer_records(result)
    return BlrinferConfig(format_version=FORMAT_VERSION, layers=layers, reordered=reordered, report=report)
