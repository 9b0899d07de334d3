"""The model card of a checkpoint, made from its report."""

import html
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData, hf_hub_download

from blrinfer.errors import explained
from blrinfer.progress import printable
from blrinfer.sizes import size

CARD = "README.md"
_MARK = "<!-- blrinfer writes this card again at each save, unless it has been edited. Checksum: {:08x} -->\n"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_TASKS = {"ForCausalLM": "text-generation", "LMHeadModel": "text-generation"}
_TASKS |= {"ForImageClassification": "image-classification"}
_SETTINGS = (
    "structure",
    "grid",
    "factor_dtype",
    "embedding_dtype",
    "activation_dtype",
    "max_size",
    "seed",
    "calibration",
    "calibration_windows",
)


def _on_hub(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not Path(source).exists()


def _public_name(source: object) -> str:
    """Return a hub id, or a folder's own name. The folders above it often name their owner."""
    return name if _on_hub(name := str(source or "")) else Path(name).name


def _inherited(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a card's metadata that also hold for the compressed model, if they are text."""
    lists = {key: own if isinstance(own := fields.get(key), list) else [own] for key in _INHERITED}
    return {key: fields[key] for key, own in lists.items() if all(isinstance(text, str) for text in own)}


def source_metadata(model: Any) -> dict[str, Any]:
    """Return the licence, languages and task of a dense model's card. Its class may give the task instead."""
    source, fields = str(getattr(model, "name_or_path", "")), {}
    if source:
        with suppress(Exception):  # a model needs no card, and YAML's errors share no base class with the hub's
            file = Path(source, CARD) if Path(source).exists() else Path(hf_hub_download(source, CARD))
            fields = ModelCard(file.read_text("utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
    task = next((task for suffix, task in _TASKS.items() if type(model).__name__.endswith(suffix)), None)
    return _inherited({"pipeline_tag": task} | fields)


def _escape(value: object) -> str:
    """Format a value on one line, with Markdown and HTML escaped."""
    text = f"{value:.4g}" if isinstance(value, float) else printable(" ".join(str(value).split())[:300])
    return re.sub(r"[\\`*_\[\]|~$:@!]", lambda found: f"&#{ord(found[0])};", html.escape(text))


def _table(title: str, rows: Iterable[tuple[str, object]]) -> str:
    lines = [f"| {_escape(name.replace('_', ' '))} | {_escape(value)} |" for name, value in rows if value is not None]
    return "\n".join([f"## {title}\n\n| | |\n|---|---|", *lines]) if lines else ""


def _how_to_load(name: str, dense: bool, needs_like: bool) -> str:
    if dense:
        return (
            "Its compressed layers are multiplied out, so it loads as any dense model does.\n\n"
            f'```python\nimport transformers\n\npipe = transformers.pipeline(model="{name}")\n```'
        )
    like = ", like=dense_model" * needs_like
    return (
        "Its linear layers are block low-rank, quantized or both, so it needs the Python package blrinfer.\n\n"
        f'```python\nimport blrinfer\n\nmodel = blrinfer.load("{name}"{like})\n```'
    )


@explained("the report in the checkpoint's config is damaged")
def card_text(
    report: Mapping[str, Any],
    dense: bool = False,
    tags: Iterable[str] = (),
    name: str = "path/to/this/model",
    needs_like: bool = False,
) -> str:
    """Return the card's Markdown. `dense` is for an export, and `needs_like` for a module that no library builds."""
    source, inherited = _public_name(report.get("source") or report.get("imported_from")), report.get("card", {})
    metadata = ModelCardData(
        base_model=source if "/" in source else None, tags=["blrinfer", *tags], **_inherited(inherited)
    )
    shares = [(key, report.get(key)) for key in ("keep", "bits")]
    if rounded := report.get("int8_activations"):
        shares.append(("arithmetic with int8 activations", f"{rounded:.1%}"))
    sizes = [(key, size(report[key])) for key in ("dense_bytes", "bytes") if key in report and not dense]
    recovered = report.get("recoveries", [{}])[-1]
    recovered = recovered | {"teacher": _public_name(recovered.get("teacher")) or None}
    quality = recovered.get("after") or report.get("held_out") or {}
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_escape(Path(source).name or 'A model')}, compressed by blrinfer",
        _how_to_load(name, dense, needs_like),
        _table("Source and size", [("source", source or None), *shares, *sizes]),
        _table("Settings", [(key, report.get(key)) for key in (*_SETTINGS, "calibration_sha256")]),
        _table("Recovery", [(key, recovered.get(key)) for key in ("method", "teacher", "text", "steps", "batch_size")]),
        _table("Quality on held-out inputs, with the dense model as baseline", sorted(quality.items())),
        "The figures are from when blrinfer made the model. The source's licence applies to it.",
    ]
    return _signed("\n\n".join(filter(None, sections)) + "\n\n")


def _signed(text: str) -> str:
    return text + _MARK.format(zlib.crc32(text.encode()))


def is_users_card(folder: Path) -> bool:
    """Return whether the folder has a README that someone else wrote or edited."""
    if not (folder / CARD).exists():
        return False
    text = (folder / CARD).read_text("utf-8", "replace")
    return text != _signed(text[: -len(_MARK.format(0))])


def write_card(folder: Path, text: str) -> None:
    (folder / CARD).write_text(text, "utf-8")
