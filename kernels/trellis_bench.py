"""Time Llama-3-8B's layers in 4-bit trellis codes, beside dense bfloat16 and vLLM's operators, each in a CUDA graph.

python kernels/trellis_bench.py --peers --out kernels/results/trellis.json
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from layers import LLAMA_3_8B, copies_for, trellis_weight

from blrinfer.eval.timing import time_in_turn
from blrinfer.models.linear import CompressedLinear
from workbench.graphs import captured
from workbench.results import machine, write_results

DTYPE, DEVICE = torch.bfloat16, torch.device("cuda", 0)
Ours = tuple[str, float, str]  # the back end, the keep and the activations
OURS: list[Ours] = list(product(("triton", "triton-portable"), (1.0, 0.5), ("int8", "float")))
LEAST_CALLS = 16  # in a graph of short calls, whose own launch takes some microseconds


def dense(height: int, width: int) -> Callable[[torch.Tensor], torch.Tensor]:
    return partial(torch.mm, mat2=torch.randn(height, width, dtype=DTYPE, device=DEVICE).div_(64).T)


def coded(variant: Ours, height: int, width: int) -> CompressedLinear:
    return CompressedLinear(trellis_weight((height, width), *variant[1:], DEVICE), None)


@torch.no_grad()
def check(variant: Ours, counts: list[int]) -> None:
    """Compare each layer with float32, which also leaves its kernels in Triton's disk cache."""
    os.environ["BLRINFER_BACKEND"] = variant[0]
    for shape in LLAMA_3_8B:
        layer = coded(variant, *shape)
        weight = layer.compressed_weight.to_dense().float()
        for tokens in counts:
            x = torch.randn(tokens, shape[1], dtype=DTYPE, device=DEVICE)
            expected = x[::7].float() @ weight.T
            error = (layer(x)[::7] - expected).norm() / expected.norm()
            if not error < (0.016 if variant[2] == "int8" else 8e-3):
                raise RuntimeError(f"{variant} is wrong at {tokens} tokens: relative error {error:.3g}")


@torch.no_grad()
def measure(shape: tuple[int, int], tokens: int, peers: dict[str, Any]) -> dict[str, float]:
    """Return microseconds a call, with enough weights and inputs in each graph to keep the L2 cache cold."""
    ours = {f"{own[0]}, keep {own[1]}, {own[2]}": (partial(coded, own), own[1] / 2, own[0]) for own in OURS}
    graphs, counts = {}, {}
    torch.cuda.empty_cache()  # of the last graphs' pools, which a capture cannot free
    for name, (make, size, *backend) in ({"dense": (dense, 2)} | ours | peers).items():
        os.environ["BLRINFER_BACKEND"] = backend[0] if backend else "auto"
        copies = copies_for(size * math.prod(shape) + 2 * tokens * sum(shape))
        inputs = torch.randn(copies, tokens, shape[1], dtype=DTYPE, device=DEVICE)
        calls = cycle(partial(make(*shape), x) for x in inputs)
        counts[name] = copies * (math.ceil(LEAST_CALLS / copies) if tokens < 1024 else 1)
        graphs[name] = captured(next(calls) for _ in range(counts[name]))
    return {name: round(1e6 * seconds / counts[name], 2) for name, seconds in time_in_turn(graphs, DEVICE, 15).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,16,32,64,128,256,1024,4096")
    parser.add_argument("--peers", action="store_true", help="time vLLM's operators too")
    parser.add_argument("--out", type=Path)
    args, rows, peers = parser.parse_args(), [], {}
    counts = [int(count) for count in args.tokens.split(",")]
    with multiprocessing.get_context("spawn").Pool(min(2 * len(OURS), os.cpu_count() or 1)) as pool:
        pool.starmap(check, product(OURS, (counts[::2], counts[1::2])), chunksize=1)
    if args.peers:
        from peers import PEERS as peers

    gains: dict[str, str] = {}
    for tokens in counts:
        times = [measure(shape, tokens, peers) for shape in LLAMA_3_8B]
        for (height, width), found in zip(LLAMA_3_8B, times, strict=True):
            rows.append({"layer": f"{width}->{height}", "tokens": tokens, "microseconds": found})
        for name in times[0]:
            gains[name] = gains.get(name, "") + f"{statistics.geometric_mean(t['dense'] / t[name] for t in times):6.2f}"
        if args.out:
            write_results(args.out, machine(), rows)
    print(f"{'tokens':34}" + "".join(f"{tokens:6}" for tokens in counts))
    print("\n".join(f"{name:34}{line}" for name, line in gains.items()))


if __name__ == "__main__":
    main()
