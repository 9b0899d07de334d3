"""The model card of a checkpoint, made from its report."""

import html
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from blrinfer.errors import explained
from blrinfer.sizes import size

CARD = "README.md"
_MARK = "<!-- blrinfer writes this card again at each save. Remove this line to keep your changes. -->"
_SETTINGS = (
    "structure",
    "grid",
    "factor_dtype",
    "embedding_dtype",
    "max_size",
    "seed",
    "calibration",
    "calibration_windows",
)


def _escape(value: object) -> str:
    """Format a value on one line, with Markdown and HTML escaped."""
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())[:300]
    return re.sub(r"[\\`*_\[\]|~$:@!]", lambda found: f"&#{ord(found[0])};", html.escape(text))


def _table(title: str, rows: Iterable[tuple[str, object]]) -> str:
    lines = [f"| {_escape(name.replace('_', ' '))} | {_escape(value)} |" for name, value in rows if value is not None]
    return "\n".join([f"## {title}\n\n| | |\n|---|---|", *lines]) if lines else ""


@explained("the report in the checkpoint's config is damaged")
def card_text(report: Mapping[str, Any], dense: bool = False, tags: Iterable[str] = ()) -> str:
    """Return the card's Markdown. `dense` is for an export, which loads without blrinfer."""
    source = str(report.get("source") or report.get("imported_from") or "")
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not Path(source).exists()
    metadata = ModelCardData(base_model=source if on_hub else None, tags=["blrinfer", *tags])
    shares = [(name, report.get(name)) for name in ("keep", "bits")]
    sizes = [(name, size(report[name])) for name in ("dense_bytes", "bytes") if name in report and not dense]
    recovered = report.get("recoveries", [{}])[-1]
    quality = recovered.get("after") or report.get("held_out") or {}
    sections = [
        f"---\n{metadata.to_yaml()}\n---\n{_MARK}",
        f"# {_escape(Path(source).name or 'A model')}, compressed by blrinfer",
        "Its compressed layers are multiplied out, so it loads as any dense model does."
        if dense
        else "Its linear layers are block low-rank, quantized or both. Open it with `blrinfer.load`, or "
        "`import blrinfer` before `from_pretrained`.",
        _table("Source and size", [("source", source or None), *shares, *sizes]),
        _table("Settings", [(name, report.get(name)) for name in (*_SETTINGS, "calibration_sha256")]),
        _table("Recovery", [(name, recovered.get(name)) for name in ("teacher", "text", "steps", "batch_size")]),
        _table("Quality on held-out inputs, with the dense model as baseline", sorted(quality.items())),
        "The figures are from when blrinfer made the model. The source's licence applies to it.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def is_users_card(folder: Path) -> bool:
    """Return whether the folder has a README that someone else wrote, or took over by removing the mark."""
    return (folder / CARD).exists() and _MARK not in (folder / CARD).read_text("utf-8", "replace")


def write_card(folder: Path, text: str) -> None:
    (folder / CARD).write_text(text, "utf-8")
