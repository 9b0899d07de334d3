"""Time a layer with other configurations, beside those that the shipped rules choose.

python kernels/tune.py --out tuning.json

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
from layers import GRIDS, LLAMA_3_8B, copies_for, layout_of

from blrinfer.eval.timing import time_in_turn
from blrinfer.kernels.backends import card_of
from blrinfer.kernels.dispatch import Route, choose, request_for
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.plan import JOB_WIDTHS, Plan
from blrinfer.kernels.tuning import HopperConfig, PortableConfig, StepConfig
from workbench.graphs import captured
from workbench.results import machine, write_results
from workbench.routes import route_with
from workbench.synthetic import random_matrix

Config = StepConfig | PortableConfig | HopperConfig | None  # None is plain torch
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


def operands(plan: Plan, tokens: int, copies: int) -> list[tuple[Any, ...]]:
    """Return arguments for a route. The copies share their intermediate, output and table."""
    (height, width), random = plan.shape, partial(torch.randn, dtype=DTYPE, device=DEVICE)
    _, outer, inner = random_matrix(plan.layout, DTYPE, DEVICE)
    shared, table = [random(tokens, size) for size in (*plan.intermediates, height)], plan.new_table(DEVICE)
    return [((random(tokens, width), *shared), (outer.clone(), inner.clone()), None, table) for _ in range(copies)]


def route_of(plan: Plan, pair: Pair, hopper: bool) -> Route:
    return route_with(plan, pair, hopper, VARIANT, card_of(DEVICE).processors)


def plans(args: argparse.Namespace) -> list[tuple[str, Plan]]:
    both = product(args.grids.split(","), SHAPES)
    return [(f"{shape[1]}->{shape[0]} {grid}", Plan(layout_of(shape, grid, args.keep))) for grid, shape in both]


def candidates(tokens: int, hopper: bool) -> list[Config]:
    """The portable path is tuned on its own kernel alone."""
    fitting = (config for config, least, most in CANDIDATES if least <= tokens <= most)
    return [config for config in fitting if hopper or isinstance(config, PortableConfig)]


def build(args: argparse.Namespace, config: Config) -> None:
    """Run a candidate once on every stage, which leaves its variants in Triton's disk cache."""
    for _, plan in plans(args):
        route_of(plan, (config, config), not args.portable).run(*operands(plan, 16, 1)[0])
    torch.cuda.synchronize()


def search(plan: Plan, tokens: int, hopper: bool) -> dict[Pair, float]:
    """Microseconds for each pair that was tried. The first is the rules' choice."""
    sets = operands(plan, tokens, copies_for(2 * (plan.layout.values + tokens * sum(plan.layout.shape))))
    route_of(plan, (None, None), False).run(*sets[-1])
    target = sets[-1][0][-1]
    expected, graphs = target.float(), {}

    def timed(pairs: Iterable[Pair]) -> dict[Pair, float]:
        for pair in pairs:
            target.fill_(torch.nan)
            graphs[pair] = captured(partial(route_of(plan, pair, hopper).run, *tensors) for tensors in sets)
            graphs[pair]()
            if not (error := (target - expected).norm() / expected.norm()) < 6e-3:
                raise RuntimeError(f"{pair} is wrong at {tokens} tokens: relative error {error:.3g}")
        return {pair: 1e6 * seconds / len(sets) for pair, seconds in time_in_turn(graphs, DEVICE, rounds=5).items()}

    kernels, configs = zip(
        *choose(request_for(plan, tokens, "auto" if hopper else "triton-portable", VARIANT)), strict=True
    )
    times = timed([tuple(configs[0]) if kernels[0].whole_layer else configs])
    for first in (True, False):
        best = [c._replace(overlap=False) if isinstance(c, HopperConfig) else c for c in min(times, key=times.get)]
        times = timed((c, best[1]) if first else (best[0], c) for c in candidates(tokens, hopper))
    if hopper and tokens >= 1024 and not plan.stages[0].copy_count:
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

    needed = list(dict.fromkeys(config for tokens in counts for config in candidates(tokens, hopper)))
    with multiprocessing.get_context("spawn").Pool(min(len(needed), os.cpu_count() or 1)) as pool:
        pool.map(partial(build, args), needed, chunksize=1)

    rows = []
    for (name, plan), tokens in product(plans(args), counts):
        times = search(plan, tokens, hopper)
        rule, best = next(iter(times)), min(times, key=times.get)
        print(f"{name}, {tokens} tokens: rule {times[rule]:.1f} us, best {times[best]:.1f} us with {best}")
        rows.append({"layer": name, "tokens": tokens, "microseconds": {repr(pair): t for pair, t in times.items()}})
    write_results(args.out, machine(), rows)


if __name__ == "__main__":
    main()
