"""Figures as a person reads them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_FIGURES = (
    ("perplexity", "Perplexity", ".3f", ""),
    ("baseline_perplexity", "Baseline's perplexity", ".3f", ""),
    ("ratio", "Ratio", ".4f", ""),
    ("accuracy", "Accuracy", ".1%", ""),
    ("baseline_accuracy", "Baseline's accuracy", ".1%", ""),
    ("kl_divergence", "KL divergence", ".4f", " nats"),
    ("top_token_agreement", "Top-token agreement", ".1%", ""),
    ("agreement", "Top-class agreement", ".1%", ""),
    ("output_error", "Relative error of the output", ".4f", ""),
)


def grouped(names: Sequence[str]) -> str:
    """Names that differ only in their numbers, as one pattern with its count."""
    patterns: dict[str, list[str]] = {}
    for name in names:
        patterns.setdefault(re.sub(r"\b\d+\b", "*", name), []).append(name)
    return ", ".join(f"{key} ({len(own)})" if own[1:] else own[0] for key, own in patterns.items()) or "nothing"


def table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in columns that line up."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def quality_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The figures that a result has, each with its standard error where it has one."""
    rows = []
    for key, name, style, unit in _FIGURES:
        if key in quality:
            error = quality.get(f"{key}_standard_error")
            rows.append((name, f"{quality[key]:{style}}{'' if error is None else f' +/- {error:{style}}'}{unit}"))
    return rows
