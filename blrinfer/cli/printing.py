"""Formatting of tables and quality metrics for the terminal."""

import re
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from blrinfer.progress import printable
from blrinfer.sizes import size

_LINE = 70  # characters of names
_METRICS = (
    ("perplexity", "Perplexity", ".3f", ""),
    ("baseline_perplexity", "Baseline's perplexity", ".3f", ""),
    ("ratio", "Ratio", ".4f", ""),
    ("accuracy", "Accuracy", ".1%", ""),
    ("baseline_accuracy", "Baseline's accuracy", ".1%", ""),
    ("kl_divergence", "KL divergence", ".4f", " nats"),
    ("caption_kl_divergence", "KL divergence on captions", ".4f", " nats"),
    ("top_token_agreement", "Top-token agreement", ".1%", ""),
    ("agreement", "Top-class agreement", ".1%", ""),
    ("output_error", "Relative error of the output", ".4f", ""),
)


def write(text: str) -> None:
    """Write a name or generated text to stdout at once, made safe for a terminal and its encoding."""
    print(printable(text, sys.stdout.encoding), end="", flush=True)


def grouped(names: Sequence[str]) -> str:
    """Join names into one short line, where those that differ only in their numbers become a pattern with a count."""
    patterns: dict[str, list[str]] = {}
    for name in names:
        patterns.setdefault(re.sub(r"\b\d+\b", "*", name), []).append(name)
    parts = [f"{key} ({len(same)})" if same[1:] else same[0] for key, same in patterns.items()]
    shown = max(1, sum(length <= _LINE for length in accumulate(len(part) + 2 for part in parts)))
    more = sum(map(len, list(patterns.values())[shown:]))
    return (", ".join(parts[:shown]) or "nothing") + f" and {more} more, which --json lists" * bool(more)


def table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in columns that line up."""
    cells = [[printable(str(cell), sys.stdout.encoding).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def share_rows(report: Mapping[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    """Return the rows for keep and bits, with `prefix` before each figure."""
    return [
        ("Keep", f"{prefix}{report['keep']:.4f} of the blocks' linear weights"),
        ("Bits", f"{prefix}{report['bits']:.3f} for each of those weights"),
    ]


def activation_row(report: Mapping[str, Any]) -> tuple[str, str]:
    share = report["int8_activations"]
    return "Activations", f"int8 in a prefill, for {share:.1%} of those layers' arithmetic" if share else "float"


def running_rows(memory: Mapping[str, int] | None) -> list[tuple[str, str]]:
    """Return the rows for the GPU memory that running a language model takes, or none for any other model."""
    if memory is None:
        return []
    parts = {"weights": "weights", "kv_cache": "KV cache", "workspace": "workspace", "cuda_context": "CUDA context"}
    return [
        ("GPU to run", f"about {size(memory['total'])} for {memory['context']} tokens"),
        ("", " + ".join(f"{name} {size(memory[key])}" for key, name in parts.items())),
    ]


def quality_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a label and a formatted value for each metric in the result, with its standard error if known."""
    rows = []
    for key, name, style, unit in _METRICS:
        if key in quality:
            error = quality.get(f"{key}_standard_error")
            rows.append((name, f"{quality[key]:{style}}{'' if error is None else f' +/- {error:{style}}'}{unit}"))
    return rows
