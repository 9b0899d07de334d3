"""Time every candidate configuration of each stage, beside the one that the shipped rules choose.

python kernels/tune.py --out tuning.json

In decoding, the two stages overlap and compete for shared memory, so confirm a change with bench.py.
"""

import argparse
import json
import multiprocessing
import os
from functools import partial
from itertools import product
from pathlib import Path

import torch
from layers import GRIDS, LLAMA_3_8B, copies_for, layout_of

from blrinfer.eval.timing import captured, time_in_turn
from blrinfer.kernels import reference, tuning
from blrinfer.kernels.dispatch import Plan, StageKernel, card_of
from blrinfer.kernels.hopper import HopperStage
from blrinfer.kernels.portable import PortableStage
from blrinfer.kernels.tables import JOB_WIDTHS, Placed
from blrinfer.kernels.tuning import HopperConfig, PortableConfig

Config = PortableConfig | HopperConfig
DTYPE = torch.bfloat16
SHAPES = (*LLAMA_3_8B, (1024, 4096))

# Each candidate with the least and the most tokens at which it is worth timing.
CANDIDATES: list[tuple[Config, int, int]] = [
    *((PortableConfig(16, 16, k, 4, stages, 4), 1, 16) for k, stages in ((512, 4), (256, 5))),
    *((PortableConfig(16, 32, 256, 4, 4, 4, prefetch), 1, 16) for prefetch in (0, 1024)),
    *((PortableConfig(16, 64, 128, 4, 5, 1, prefetch), 1, 16) for prefetch in (0, 512)),
    (PortableConfig(16, 128, 64, 4, 5, 1, 256), 1, 16),
    *((PortableConfig(64, 32, k, 4, 4, 1, 1024), 17, 256) for k in (128, 256)),
    *((PortableConfig(64, 64, k, 4, 5, 1, 512), 17, 256) for k in (64, 128)),
    (PortableConfig(128, 128, 64, 8, 3), 256, 4096),
    (PortableConfig(128, 128, 64, 4, 3), 1024, 4096),
    (PortableConfig(128, 256, 32, 8, 4), 1024, 4096),
    *((HopperConfig(width), 64, 2**20 if width > 1 else 1024) for width in JOB_WIDTHS),
]


def kernel_for(placed: Placed, config: Config) -> StageKernel | None:
    if isinstance(config, PortableConfig):
        return PortableStage(placed, config, True, DTYPE)
    return HopperStage(placed, config, card_of(torch.device("cuda")).processors, DTYPE) if placed.jobs else None


def operands(placed: Placed, tokens: int, copies: int) -> list[tuple[torch.Tensor | None, ...]]:
    stage, random = placed.stage, partial(torch.randn, dtype=DTYPE, device="cuda")
    sources, targets = random(copies, tokens, stage.source_width), random(copies, tokens, stage.target_width)
    return list(zip(sources, random(copies, stage.values) / 32, [None] * copies, targets, strict=True))


def plans(grids: list[str], keep: float) -> list[tuple[str, Plan]]:
    return [(f"{s[1]}->{s[0]} {grid}", Plan(layout_of(s, grid, keep))) for grid, s in product(grids, SHAPES)]


def build(grids: list[str], keep: float, config: Config) -> None:
    """Run a candidate once on every stage, which leaves its variants in Triton's disk cache."""
    for _, plan in plans(grids, keep):
        for placed in (plan.first, plan.second):
            if kernel := kernel_for(placed, config):
                kernel(*operands(placed, 16, 1)[0], plan.new_table("cuda"))
    torch.cuda.synchronize()


def time_stage(placed: Placed, table: torch.Tensor, tokens: int) -> dict[str, float]:
    stage = placed.stage
    sets = operands(placed, tokens, copies_for(2 * (stage.values + tokens * (stage.source_width + stage.target_width))))
    graphs = {"torch": captured(partial(reference.run, stage, *tensors) for tensors in sets)}
    target = sets[0][-1]
    expected = target.float()
    for config, least, most in CANDIDATES:
        if least <= tokens <= most and (kernel := kernel_for(placed, config)):
            target.fill_(torch.nan)
            graphs[repr(config)] = captured(partial(kernel, *tensors, table) for tensors in sets)
            error = (target - expected).norm() / expected.norm()
            if not error < 5e-3:
                raise RuntimeError(f"{config} is wrong at {tokens} tokens: relative error {error:.3g}")
    return {name: 1e6 * s / len(sets) for name, s in time_in_turn(graphs, table.device, rounds=5).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,16,32,64,128,256,512,1024,2048,4096")
    parser.add_argument("--grids", default=",".join(GRIDS))
    parser.add_argument("--keep", type=float, default=0.5)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    grids, counts = args.grids.split(","), [int(n) for n in args.tokens.split(",")]

    needed = [config for config, least, most in CANDIDATES if any(least <= n <= most for n in counts)]
    with multiprocessing.get_context("spawn").Pool(min(len(needed), os.cpu_count() or 1)) as pool:
        pool.map(partial(build, grids, args.keep), needed, chunksize=1)

    processors, rows = card_of(torch.device("cuda")).processors, []
    for (name, plan), tokens in product(plans(grids, args.keep), counts):
        for number, placed in enumerate((plan.first, plan.second), 1):
            times = time_stage(placed, plan.new_table("cuda"), tokens)
            best, chosen = min(times, key=times.get), repr(tuning.hopper_config(placed, tokens, processors))
            rule = f"{times[chosen]:.1f}" if chosen in times else "no candidate"
            print(f"{name}, stage {number}, {tokens} tokens: rule {rule}, best {times[best]:.1f} us, {best}")
            rows.append({"layer": name, "stage": number, "tokens": tokens, "microseconds": times})
        args.out.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
