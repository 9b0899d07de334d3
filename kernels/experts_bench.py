"""Time a block of Qwen3-30B-A3B's experts in 3-bit trellis codes, beside bfloat16 kernels, each in a CUDA graph.

python kernels/experts_bench.py --peers --out kernels/results/experts.json

A call runs from the tokens and the router's choices, which are uniformly random, to the weighted sum.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from blrinfer.eval.timing import time_in_turn
from blrinfer.formats.trellis import Trellis
from blrinfer.formats.weight import Weight
from blrinfer.models.experts import SplitExperts
from workbench.graphs import captured
from workbench.results import machine, write_results
from workbench.synthetic import experts_of, random_weight, rotated_layout

HIDDEN, NEURONS, EXPERTS, TOP_K = 2048, 768, 128, 8
DTYPE, DEVICE = torch.bfloat16, torch.device("cuda", 0)
OURS = {"3 bits": (3,), "2 to 4 bits": (2, 3, 4)}  # the rates that the experts take in turn
Inputs = tuple[Tensor, Tensor, Tensor]  # the tokens, their experts and their weights


@cache
def coded(name: str) -> SplitExperts:
    def weight(number: int, shape: tuple[int, int]) -> Weight:
        codec = Trellis(14, ((OURS[name][number % len(OURS[name])],),), "int8")
        return random_weight(rotated_layout(*shape, HIDDEN, 1.0), DTYPE, DEVICE, codec)

    shapes = (NEURONS, HIDDEN), (NEURONS, HIDDEN), (HIDDEN, NEURONS)
    return experts_of([[weight(number, shape) for shape in shapes] for number in range(EXPERTS)])


def in_float32(name: str, number: int) -> tuple[Tensor, ...]:
    """Return an expert's gate and up [2 * neurons, hidden], and its down [hidden, neurons]."""
    if name not in OURS:
        return tuple(stack[number].float() for stack in random_stacks())
    gate, up, down = (own.compressed_weight.to_dense() for own in deepcopy(coded(name).each[number]).float().values())
    return torch.cat([gate, up]), down


@cache
def random_stacks() -> tuple[Tensor, ...]:
    shapes = (EXPERTS, 2 * NEURONS, HIDDEN), (EXPERTS, HIDDEN, NEURONS)
    return tuple(torch.randn(shape, dtype=DTYPE, device=DEVICE).div_(shape[2] ** 0.5) for shape in shapes)


def in_torch(x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    (first, second), (experts, order) = random_stacks(), choices.flatten().sort()
    numbers = torch.arange(EXPERTS, dtype=experts.dtype, device=DEVICE)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = grouped_mm(x[order // TOP_K], first.mT, offs=ends).chunk(2, 1)
    results = grouped_mm(silu(gate) * up, second.mT, offs=ends)
    results = torch.empty_like(results).index_copy_(0, order, results)
    return (weights[:, None].to(DTYPE) @ results.view(len(x), TOP_K, HIDDEN))[:, 0]


def in_vllm(tuned: bool, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """vLLM has no tuned configuration of this shape for an H100, so the one for an H200 is tried too."""
    from vllm.model_executor.layers import fused_moe

    file = Path(fused_moe.__file__).with_name("configs") / f"E={EXPERTS},N={NEURONS},device_name=NVIDIA_H200.json"
    configs = {int(tokens): own for tokens, own in json.loads(file.read_text()).items() if tokens.isdigit()}
    with fused_moe.override_config(configs[min(configs, key=lambda own: abs(own - len(x)))] if tuned else None):
        return fused_moe.fused_experts(x, *random_stacks(), weights, choices)


DENSE = {"grouped_mm": in_torch, "vLLM": partial(in_vllm, False), "vLLM, tuned for an H200": partial(in_vllm, True)}


def call_of(name: str) -> Callable[..., Tensor]:
    return coded(name) if name in OURS else DENSE[name]


def inputs(tokens: int) -> list[Inputs]:
    """Return the calls of one graph. They come round to all experts, so none is in the L2 cache at its turn."""
    choices = torch.rand(tokens, EXPERTS, device=DEVICE).topk(TOP_K).indices
    turns = torch.arange(0, EXPERTS, TOP_K, device=DEVICE)[: None if tokens < 256 else 4]
    if tokens == 1:
        every = torch.randperm(EXPERTS, device=DEVICE).view(-1, 1, TOP_K)
    else:
        every = (choices + turns[:, None, None]) % EXPERTS
    xs = torch.randn(len(every), tokens, HIDDEN, dtype=DTYPE, device=DEVICE)
    return [(x, own.int(), torch.rand(own.shape, device=DEVICE).softmax(1)) for x, own in zip(xs, every, strict=True)]


@torch.no_grad()
def check(name: str, tokens: int) -> None:
    """Compare a call with float32, which also leaves its kernels in Triton's disk cache."""
    x, choices, weights = given = inputs(tokens)[0]
    found, expected = call_of(name)(*given)[::7], torch.zeros_like(x := x[::7].float())
    for number in choices.unique().tolist():
        first, second = in_float32(name, number)
        gate, up = (x @ first.T).chunk(2, 1)
        expected += silu(gate) * up @ second.T * (weights * (choices == number)).sum(1, True)[::7]
    rounded = name in OURS and "int8" in coded(name).kernels(tokens, TOP_K)[0]
    if not (error := (found - expected).norm() / expected.norm()) < (0.03 if rounded else 0.012):
        raise RuntimeError(f"{name} is wrong at {tokens} tokens: relative error {error:.3g}")


@torch.no_grad()
def measure(calls: dict[str, Callable[..., Tensor]], tokens: int) -> dict[str, float]:
    """Return microseconds a call."""
    every = inputs(tokens)
    graphs = {name: captured(partial(call, *given) for given in every) for name, call in calls.items()}
    return {name: round(1e6 * seconds / len(every), 2) for name, seconds in time_in_turn(graphs, DEVICE, 15).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,16,256,1024,4096")
    parser.add_argument("--peers", action="store_true", help="time vLLM's fused_experts too")
    parser.add_argument("--out", type=Path)
    args, rows = parser.parse_args(), []
    counts = [int(count) for count in args.tokens.split(",")]
    names = [*OURS, *(DENSE if args.peers else ["grouped_mm"])]
    with multiprocessing.get_context("spawn").Pool(min(8, os.cpu_count() or 1)) as pool:
        pool.starmap(check, product(names, counts), chunksize=1)
    for tokens in counts:
        times = measure({name: call_of(name) for name in names}, tokens)
        best = min(times[name] for name in names if name in DENSE)
        rows.append({"tokens": tokens, "kernels": coded("3 bits").kernels(tokens, TOP_K), "microseconds": times})
        print(f"{tokens:5} tokens: " + "; ".join(f"{n} {own:.1f} us ({best / own:.2f}x)" for n, own in times.items()))
        if args.out:
            write_results(args.out, machine(), rows)


if __name__ == "__main__":
    main()
