"""Time Llama-3-8B's layers at keep 0.5 in each storage, against dense bfloat16 in cuBLAS, each in a CUDA graph.

python kernels/quantized_bench.py --out kernels/results/quantized.json
"""

import argparse
import statistics
import sys
from functools import partial
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from layers import LLAMA_3_8B, copies_for, layout_of

from blrinfer.eval.timing import time_in_turn
from blrinfer.formats.codecs import CODECS, FLOAT
from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels.dispatch import route_for
from blrinfer.kernels.plan import plan_for
from blrinfer.models.linear import CompressedLinear
from workbench.graphs import captured
from workbench.results import machine, write_results
from workbench.synthetic import random_weight

DTYPE, DEVICE = torch.bfloat16, torch.device("cuda", 0)
STORAGES = [name for name, codec in CODECS.items() if not codec.searched]


def layer_in(layout: TLRLayout, storage: str) -> CompressedLinear:
    return CompressedLinear(random_weight(layout, DTYPE, DEVICE, CODECS[storage]), None)


def measure(layout: TLRLayout, tokens: int) -> dict[str, float]:
    """Microseconds a call, with enough weights and inputs in each graph to keep the L2 cache cold."""
    random, graphs, counts = partial(torch.randn, dtype=DTYPE, device=DEVICE), {}, {}
    for name in ("dense", *STORAGES):
        size = layout.values * CODECS.get(name, FLOAT).bytes_per_value(DTYPE.itemsize)
        counts[name] = copies_for(size + 2 * tokens * sum(layout.shape))
        inputs = [random(tokens, layout.shape[1]) for _ in range(counts[name])]
        if name == "dense":
            graphs[name] = captured(partial(torch.mm, x, (random(layout.shape) / 64).T) for x in inputs)
            continue
        layers = [layer_in(layout, name) for _ in inputs]
        expected = inputs[0][::7].float() @ layers[0].compressed_weight.to_dense().T
        error = (layers[0](inputs[0])[::7] - expected).norm() / expected.norm()
        route = route_for(plan_for(layers[0].compressed_weight.key), tokens, DEVICE, DTYPE, False)
        if not error < (0.045 if route.rounds_source else 7e-3):
            raise RuntimeError(f"{name} is wrong at {tokens} tokens: relative error {error:.3g}")
        graphs[name] = captured(partial(layer, x) for layer, x in zip(layers, inputs, strict=True))
    return {name: round(1e6 * seconds / counts[name], 2) for name, seconds in time_in_turn(graphs, DEVICE, 15).items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,16,4096")
    parser.add_argument("--grids", default="strips:4,pivoted")
    parser.add_argument("--out", type=Path)
    args, rows = parser.parse_args(), []
    for grid, tokens in product(args.grids.split(","), map(int, args.tokens.split(","))):
        times = [measure(layout_of(shape, grid, 0.5), tokens) for shape in LLAMA_3_8B]
        for (height, width), found in zip(LLAMA_3_8B, times, strict=True):
            rows.append({"grid": grid, "layer": f"{width}->{height}", "tokens": tokens, "microseconds": found})
        gains = {name: statistics.geometric_mean(t["dense"] / t[name] for t in times) for name in STORAGES}
        print(f"{grid:10}{tokens:6}" + "".join(f"{name:>8} {gain:.2f}" for name, gain in gains.items()), flush=True)
        if args.out:
            write_results(args.out, machine(), rows)


if __name__ == "__main__":
    main()
