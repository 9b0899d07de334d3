"""Time a layer with other configurations, beside those that the shipped rules choose.

python kernels/tune.py --out tuning.json
python kernels/tune.py --grids trellis --keep 1 --out tuning.json

The two stages overlap and compete for shared memory, so they are timed together: one is varied while the other stays
at the best found so far.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from layers import GRIDS, LLAMA_3_8B, copies_for, layout_of, trellis_weight

from blrinfer.eval.timing import time_in_turn
from blrinfer.kernels.backends import card_of
from blrinfer.kernels.dispatch import Route, choose, request_for
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.plan import JOB_WIDTHS, Plan, plan_for
from blrinfer.kernels.trellis.rounding import run_rounded
from blrinfer.kernels.trellis.tuning import LongConfig, StripConfig, UnpackedConfig, WarpgroupConfig
from blrinfer.kernels.tuning import HopperConfig, PortableConfig
from workbench.graphs import captured
from workbench.results import machine, write_results
from workbench.routes import route_with
from workbench.synthetic import random_weight

Config = Any  # None is plain torch
Pair = tuple[Config, Config]
DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
VARIANT = Variant(DEVICE, DTYPE, bias=False)
SHAPES = (*LLAMA_3_8B, (1024, 4096))

# Each candidate with the least and the most tokens at which it is worth timing.
CANDIDATES: list[tuple[Config, int, int]] = [
    *((PortableConfig(16, 16, k, 4, stages, 4), 1, 16) for k, stages in ((512, 4), (256, 5))),
    *((PortableConfig(16, 32, 256, 4, 4, 4, prefetch), 1, 16) for prefetch in (0, 1024)),
    *((PortableConfig(16, 64, 128, 4, 5, 1, prefetch), 1, 16) for prefetch in (0, 512)),
    (PortableConfig(16, 128, 64, 4, 5, 1, 256), 1, 16),
    *((PortableConfig(64, 32, k, 4, 4, 1, 1024), 17, 256) for k in (128, 256)),
    *((PortableConfig(64, 64, k, 4, 5, 1, 512), 17, 256) for k in (64, 128)),
    (PortableConfig(128, 128, 64, 8, 3), 256, 2**20),
    (PortableConfig(128, 256, 32, 8, 4), 1024, 2**20),
    *((HopperConfig(width), 64, 2**20 if width > 1 else 1024) for width in JOB_WIDTHS),
    (None, 17, 2**20),
]
ON_TRELLISES: list[tuple[Config, int, int]] = [
    *((StripConfig(16, 8, w, w, 1, 72 if w == 4 else 64, ahead), 1, 8) for w in (4, 8, 16) for ahead in (0, 2)),
    (StripConfig(32, 8, 8, 8, 1, 128), 1, 8),
    *((StripConfig(rows, 16, w, w, 1, 128), 9, 16) for rows, w in ((16, 8), (32, 4), (32, 8), (32, 16))),
    *((config, 17, 32) for config in (StripConfig(32, 32, 8, 8), StripConfig(64, 32, 8, 4))),
    (StripConfig(64, 32, 4, 2, 1, 168, 4), 17, 32),
    *((StripConfig(128 // split, 64, 4, split, ahead=8 // split), 33, 128) for split in (1, 2)),
    *((UnpackedConfig(*sizes), 129, 2**20) for sizes in ((128, 128, 128, 8, 3), (64, 128, 128, 4, 4))),
    *((WarpgroupConfig(tokens, 1, 8 if tokens == 64 else 4), 33, 16 * tokens) for tokens in (64, 128, 256)),
    *((config, 1025, 2**20) for config in (LongConfig(), LongConfig(128, 6))),
]


def operands(plan: Plan, tokens: int, copies: int) -> list[tuple[Any, ...]]:
    """Return arguments for a route. The copies share their intermediate, output and table."""
    (height, width), random = plan.shape, partial(torch.randn, dtype=DTYPE, device=DEVICE)
    tensors = random_weight(plan.layout, DTYPE, DEVICE, plan.codec).tensors.values()
    shared = [random(tokens, size) for size in (*plan.intermediates * (not plan.encoded), height)]
    factors, table = plan.by_factor if plan.encoded else list, plan.new_table(DEVICE)
    return [
        ((random(tokens, width), *shared), factors([*map(torch.clone, tensors)]), None, table) for _ in range(copies)
    ]


def route_of(plan: Plan, pair: Pair, hopper: bool, tokens: int) -> Route:
    return route_with(plan, pair, hopper, VARIANT, card_of(DEVICE).processors, tokens)


def plans(args: argparse.Namespace) -> list[tuple[str, Plan]]:
    def plan(grid: str, shape: tuple[int, int]) -> Plan:
        if grid == "trellis":
            return plan_for(trellis_weight(shape, args.keep, "int8", DEVICE).key)
        return Plan(layout_of(shape, grid, args.keep))

    return [(f"{s[1]}->{s[0]} {grid}", plan(grid, s)) for grid, s in product(args.grids.split(","), SHAPES)]


def chosen(plan: Plan, tokens: int, hopper: bool) -> Pair:
    found = choose(request_for(plan, tokens, "auto" if hopper else "triton-portable", VARIANT))
    return tuple(found[0][1] if found[0][0].whole_layer else (config for _, config in found))


def candidates(plan: Plan, tokens: int, hopper: bool) -> list[Config]:
    """The portable path is tuned on its own kernel alone, and a trellis's two factors need the same kernel."""
    fitting = [c for c, least, most in (ON_TRELLISES if plan.encoded else CANDIDATES) if least <= tokens <= most]
    if not plan.encoded:
        return [config for config in fitting if hopper or isinstance(config, PortableConfig)]
    alike = [config for config in fitting if type(config) is type(chosen(plan, tokens, hopper)[0])]
    return alike if tokens > 1024 else [config._replace(parts=own) for config in alike for own in (1, 2, 4, 8)]


def build(args: argparse.Namespace, config: Config, tokens: int) -> None:
    """Run a candidate once on every stage, which leaves its variants in Triton's disk cache."""
    for _, plan in plans(args):
        if config in candidates(plan, tokens, not args.portable):
            route_of(plan, (config, config), not args.portable, tokens).run(*operands(plan, tokens, 1)[0])
    torch.cuda.synchronize()


def search(plan: Plan, tokens: int, hopper: bool) -> dict[Pair, float]:
    """Microseconds for each pair that was tried. The first is the rules' choice."""
    size = plan.layout.values * (0.5 if plan.encoded else 2)
    sets = operands(plan, tokens, copies_for(size + 2 * tokens * sum(plan.layout.shape)))
    (partial(run_rounded, plan) if plan.encoded else route_of(plan, (None, None), False, tokens).run)(*sets[-1])
    target = sets[-1][0][-1]
    expected, graphs = target.float(), {}

    def timed(pairs: Iterable[Pair]) -> dict[Pair, float]:
        for pair in pairs:
            target.fill_(torch.nan)
            graphs[pair] = captured(partial(route_of(plan, pair, hopper, tokens).run, *tensors) for tensors in sets)
            graphs[pair]()
            if not (error := (target - expected).norm() / expected.norm()) < (0.02 if plan.encoded else 6e-3):
                raise RuntimeError(f"{pair} is wrong at {tokens} tokens: relative error {error:.3g}")
        return {pair: 1e6 * seconds / len(sets) for pair, seconds in time_in_turn(graphs, DEVICE, rounds=5).items()}

    times = timed([chosen(plan, tokens, hopper)])
    for first in (True, False):
        best = [c._replace(overlap=False) if isinstance(c, HopperConfig) else c for c in min(times, key=times.get)]
        times = timed((c, best[1]) if first else (best[0], c) for c in candidates(plan, tokens, hopper))
    if hopper and tokens >= 1024 and not plan.encoded and not plan.stages[0].copy_count:
        times = timed((HopperConfig(width, True), HopperConfig(4, True)) for width in JOB_WIDTHS[:-1])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,16,17,65,129,257,513,1024,2048,4096")
    parser.add_argument("--grids", default=",".join(GRIDS))
    parser.add_argument("--keep", type=float, default=0.5)
    parser.add_argument("--portable", action="store_true", help="tune the path of cards before Hopper")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    counts, hopper = [int(n) for n in args.tokens.split(",")], not args.portable

    layers = plans(args)
    needed = {c: n for (_, plan), n in product(layers, counts[::-1]) for c in candidates(plan, n, hopper)}
    with multiprocessing.get_context("spawn").Pool(min(len(needed), os.cpu_count() or 1)) as pool:
        pool.starmap(partial(build, args), needed.items(), chunksize=1)

    rows = []
    for (name, plan), tokens in product(layers, counts):
        times = search(plan, tokens, hopper)
        rule, best = next(iter(times)), min(times, key=times.get)
        print(f"{name}, {tokens} tokens: rule {times[rule]:.1f} us, best {times[best]:.1f} us with {best}")
        torch.cuda.empty_cache()  # each graph has had a pool of its own
        rows.append({"layer": name, "tokens": tokens, "microseconds": {repr(pair): t for pair, t in times.items()}})
    write_results(args.out, machine(), rows)


if __name__ == "__main__":
    main()
