"""Perplexity against keep, for the default method and its baselines. Runs in --out are repeated only with --again.

python eval/study.py --valid wikitext2-valid.txt --test wikitext2-test.txt
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from plot import plot

from blrinfer.converters.api import compress_to
from blrinfer.converters.config import Config, Method, RecoveryConfig
from blrinfer.converters.recover import recover_to
from blrinfer.eval.perplexity import measure
from blrinfer.formats.grid import Grid
from blrinfer.models.checkpoint.summary import inspect
from workbench.results import machine, write_results

SMALL, GPT2, LARGER = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M"
METHODS = {
    "default": Config(),
    "default, self-sampled": Config(),
    "pivoted low rank": Config(grid=Grid()),
    "plain low rank": Config(structure="lowrank"),
    "Monarch": Config(structure="monarch"),
    "BLAST": Config(structure="blast"),
    "SVD-LLM recipe": Config(
        structure="lowrank",
        method=Method(use_fisher=False, global_allocation=False, correct_drift=False, reconstruction_epochs=0),
    ),
}
KEEPS = dict.fromkeys(METHODS, (0.8, 0.5)) | {"default, self-sampled": (0.8,), "Monarch": (0.5,), "BLAST": (0.5,)}
RECOVERED = ", then recover"  # after the name of a method


class Run(NamedTuple):
    model: str
    method: str
    keep: float

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.]+", "-", f"{self.model.split('/')[1]} {self.method} {self.keep}")


RUNS = [
    *(Run(LARGER, "default", keep) for keep in (0.5, 0.8)),
    *(Run(model, method, keep) for method in METHODS for keep in KEEPS[method] for model in (SMALL, GPT2)),
    *(Run(model, "dense", 1.0) for model in (SMALL, GPT2, LARGER)),
    *(Run(SMALL, method + RECOVERED, keep) for method, keep in (("default", 0.5), ("default", 0.8), ("BLAST", 0.5))),
]


def run_of(row: dict[str, Any]) -> Run:
    return Run(*(row[field] for field in Run._fields))


def scored(run: Run, source: str | Path, test: str, **more: Any) -> dict[str, Any]:
    result = measure(str(source), test, seq_len=1024)
    figures = {name: round(result[name], 3) for name in ("perplexity", "perplexity_standard_error")}
    stored = {} if run.method == "dense" else inspect(source)
    return {**run._asdict(), **figures, "stored_keep": stored.get("keep"), "bytes": stored.get("bytes"), **more}


def compressed(args: argparse.Namespace, run: Run) -> Path:
    folder = args.checkpoints / run.name
    if not folder.exists():
        calibration = "self" if run.method.endswith("self-sampled") else args.valid
        config = replace(METHODS[run.method], keep=run.keep, calibration=calibration, samples=128, seq_len=1024)
        compress_to(folder, run.model, config, progress=False)
    return folder


def work(args: argparse.Namespace, run: Run) -> dict[str, Any]:
    """Return one run's row, measured on a checkpoint that has been saved and loaded again."""
    torch.cuda.empty_cache()
    if not run.method.endswith(RECOVERED):
        return scored(run, run.model if run.method == "dense" else compressed(args, run), args.test)
    folder, start = compressed(args, run._replace(method=run.method.removesuffix(RECOVERED))), time.monotonic()
    recover_to(args.checkpoints / run.name, folder, None, RecoveryConfig(args.valid), overwrite=True)
    return scored(run, args.checkpoints / run.name, args.test, recover_seconds=round(time.monotonic() - start))


def rows_of(args: argparse.Namespace, runs: list[Run]) -> Iterator[dict[str, Any]]:
    """Yield the rows. Recoveries go last, from the others' checkpoints, and singly: each takes half the free memory."""
    for late, workers in ((False, args.workers), (True, 1)):
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            yield from pool.imap_unordered(partial(work, args), [r for r in runs if (RECOVERED in r.method) == late])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--valid", required=True, help="the calibration text")
    parser.add_argument("--test", required=True, help="the text to measure on")
    parser.add_argument("--only", default="", help="a pattern for the names of the runs, such as gpt2-default-0.5")
    parser.add_argument("--again", action="store_true", help="repeat the runs that --out holds, and replace their rows")
    parser.add_argument("--workers", type=int, default=1, help="conversions to share the GPU; set OMP_NUM_THREADS too")
    parser.add_argument("--checkpoints", type=Path, help="a folder to keep the checkpoints in, and to reuse them from")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "study.json")
    args = parser.parse_args()

    rows = json.loads(args.out.read_text())["rows"] if args.out.exists() else []
    done = set() if args.again else set(map(run_of, rows))
    runs = [run for run in RUNS if run not in done and re.search(args.only, run.name)]
    with tempfile.TemporaryDirectory() as folder:
        args.checkpoints = args.checkpoints or Path(folder)
        for row in rows_of(args, runs):
            print(row, flush=True)
            rows = sorted([*(old for old in rows if run_of(old) != run_of(row)), row], key=run_of)
            write_results(args.out, machine(), rows)
    plot(rows, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
