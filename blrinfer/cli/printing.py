"""Figures as a person reads them."""

from collections.abc import Mapping, Sequence
from typing import Any


def size(count: int) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:.4g} {unit}"


def table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in columns that line up."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def quality_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("Perplexity", f"{quality['perplexity']:.3f} +/- {quality['perplexity_standard_error']:.3f}")]
    if "ratio" in quality:
        rows += [
            ("Baseline's perplexity", f"{quality['baseline_perplexity']:.3f}"),
            ("Ratio", f"{quality['ratio']:.4f} +/- {quality['ratio_standard_error']:.4f}"),
            ("KL divergence", f"{quality['kl_divergence']:.4f} nats a token"),
            ("Top-token agreement", f"{quality['top_token_agreement']:.1%}"),
        ]
    return rows
