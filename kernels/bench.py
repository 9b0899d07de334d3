"""Time Llama-3-8B's layers against dense cuBLAS and three other baselines, each in a CUDA graph.

python kernels/bench.py --out kernels/results/layers.json
"""

import argparse
import math
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from layers import GRIDS, LLAMA_3_8B, copies_for, layout_of
from torch import Tensor
from torch.nn.functional import linear

from blrinfer.eval.timing import time_in_turn
from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels import ops
from blrinfer.kernels.plan import plan_for
from workbench.graphs import captured
from workbench.results import machine, write_results
from workbench.roofline import measure_ceilings, tlr_work
from workbench.synthetic import random_weight

DTYPE, DEVICE = torch.bfloat16, torch.device("cuda", 0)
# `torch` is the back end that makes one cuBLAS call for each strip or panel.
METHODS = ("auto", "triton", "triton-portable", "cublas", "torch", "low-rank", "bmm")


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE) / math.sqrt(shape[-1])


@torch.compile(fullgraph=True, dynamic=False)
def bmm_layer(x: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
    """One rank for all tiles. inner: [columns, rows * rank, width], outer: [rows, height, columns * rank]."""
    tokens, columns, rows = x.shape[0], inner.shape[0], outer.shape[0]
    middle = torch.bmm(x.view(tokens, columns, -1).transpose(0, 1), inner.mT)
    middle = middle.view(columns, tokens, rows, -1).permute(2, 1, 0, 3).reshape(rows, tokens, -1)
    return torch.bmm(middle, outer.mT).transpose(0, 1).reshape(tokens, -1)


def baseline(method: str, layout: TLRLayout) -> Callable[[Tensor], Tensor]:
    """A layer of the same size as the layout, with fresh weights. Ranks round down, in the baseline's favour."""
    height, width = layout.shape
    if method == "dense":
        return partial(linear, weight=random(height, width))
    if method == "low-rank":
        rank = layout.values // (height + width) // 64 * 64
        inner, outer = random(rank, width), random(height, rank)
        return lambda x: linear(linear(x, inner), outer)
    rows, columns = layout.grid
    rank = layout.values // (height * columns + width * rows) // 16 * 16
    inner, outer = (random(columns, rows * rank, width // columns), random(rows, height // rows, columns * rank))
    return partial(bmm_layer, inner=inner, outer=outer)


def measure(layout: TLRLayout, tokens: int, methods: list[str]) -> dict[str, float]:
    """Microseconds a call. Each graph runs through enough weights and inputs to keep the L2 cache cold."""
    copies = copies_for(2 * (layout.values + tokens * sum(layout.shape)))
    inputs = [torch.randn(tokens, layout.shape[1], dtype=DTYPE, device=DEVICE) for _ in range(copies)]
    weights = [random_weight(layout, DTYPE, DEVICE) for _ in range(copies)]
    table, pairs = plan_for(weights[0].key).new_table(DEVICE), list(zip(inputs, weights, strict=True))
    # The reference is float32, on tokens spread over the whole input.
    sample = torch.linspace(0, tokens - 1, min(tokens, 512), device=DEVICE).long()
    expected = inputs[0][sample].float() @ weights[0].to_dense().T
    graphs = {}
    for method in ("dense", *methods):
        if method in ("dense", "low-rank", "bmm"):
            if method == "bmm" and tokens > 1:
                for x in inputs:
                    torch._dynamo.mark_dynamic(x, 0)
            graphs[method] = captured(partial(baseline(method, layout), x) for x in inputs)
            continue
        os.environ["BLRINFER_BACKEND"] = method
        calls = [partial(ops.linear, x, list(w.tensors.values()), None, table, w.key) for x, w in pairs]
        error = (calls[0]()[sample] - expected).norm() / expected.norm()
        if not error < 5e-3:
            raise RuntimeError(f"{method} is wrong at {tokens} tokens: relative error {error:.3g}")
        graphs[method] = captured(calls)
    seconds = time_in_turn(graphs, DEVICE, rounds=15)
    return {method: round(1e6 * value / copies, 2) for method, value in seconds.items()}


def summarize(rows: list[dict[str, Any]], methods: list[str]) -> None:
    print("speed-up over dense: geometric mean of the layers (slowest layer)")
    print(f"{'grid':10}{'tokens':>7}" + "".join(f"{method:>17}" for method in methods))
    for grid, tokens in dict.fromkeys((row["grid"], row["tokens"]) for row in rows):
        times = [row["microseconds"] for row in rows if (row["grid"], row["tokens"]) == (grid, tokens)]
        gains = [[layer["dense"] / layer[method] for layer in times] for method in methods]
        cells = (f"{statistics.geometric_mean(gain):.2f} ({min(gain):.2f})" for gain in gains)
        print(f"{grid:10}{tokens:7}" + "".join(f"{cell:>17}" for cell in cells))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,16,1024,4096,16384")
    parser.add_argument("--grids", default=",".join(GRIDS))
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--keep", type=float, default=0.5)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    methods = args.methods.split(",")
    torch._dynamo.config.recompile_limit = 1000

    ceilings, rows = measure_ceilings(DEVICE, DTYPE), []
    head = machine() | ceilings._asdict()
    for grid, shape, tokens in product(args.grids.split(","), LLAMA_3_8B, map(int, args.tokens.split(","))):
        layout = layout_of(shape, grid, args.keep)
        work = tlr_work(layout, tokens, DTYPE.itemsize)
        rows.append(
            {
                "grid": grid,
                "layer": f"{shape[1]}->{shape[0]}",
                "keep": round(layout.values / math.prod(shape), 4),
                "tokens": tokens,
                **work._asdict(),
                "bound_microseconds": round(1e6 * work.bound(ceilings), 2),
                "microseconds": measure(layout, tokens, methods),
            }
        )
        torch.cuda.empty_cache()
        if args.out:
            write_results(args.out, head, rows)
    summarize(rows, methods)


if __name__ == "__main__":
    main()
