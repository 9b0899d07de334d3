"""Time the general product against dense cuBLAS and the KBLAS loop, each in a CUDA graph.

python kernels/gemm_bench.py --out kernels/results/gemm.json

The largest cases need 65 GB of GPU memory.
"""

import argparse
import math
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from gemm_baseline import AccumulateLoop
from layers import COLD_BYTES
from torch import Tensor

import blrinfer
from blrinfer import TLRMatrix
from blrinfer.eval.timing import time_in_turn
from workbench.graphs import captured
from workbench.results import machine, write_results

DEVICE = torch.device("cuda", 0)
TOLERANCE = {torch.float32: 5e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
TIGHT = 0.107  # operands and workspace, over the dense inputs' bytes

Matrix = TLRMatrix | Tensor


class Case(NamedTuple):
    dtype: torch.dtype
    size: int
    grid: int
    skewed: bool  # ranks are (b/32)(1 + u²) for uniform u, or else b/16
    kinds: str = "tlr-tlr"

    @property
    def name(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.size} {self.kinds}"


CASES = [
    *(Case(torch.bfloat16, 4096, 8, True, kinds) for kinds in ("tlr-tlr", "tlr-dense", "dense-tlr")),
    Case(torch.float16, 65536, 8, True),
    *(Case(torch.float32, 2**power, 16, False) for power in range(12, 17)),
]


def normal(case: Case, height: int, width: int) -> Tensor:
    return torch.empty(height, width, dtype=case.dtype, device=DEVICE).normal_(std=height**-0.5)


def operands(case: Case) -> list[Matrix]:
    """The ranks are the same at each call."""
    side, found = case.size // case.grid, []
    for seed, kind in enumerate(case.kinds.split("-")):
        draws = torch.rand(case.grid, case.grid, generator=torch.Generator().manual_seed(seed))
        draws = draws if case.skewed else torch.ones_like(draws)
        ranks = (side / 32 * (1 + draws**2)).round().long().tolist()
        if kind == "dense":
            found.append(normal(case, case.size, case.size))
        else:
            tiles = [[(normal(case, side, r), normal(case, side, r) * r**0.5) for r in row] for row in ranks]
            found.append(TLRMatrix.from_factors(tiles))
    return found


def exact_product(x: Tensor, matrix: Matrix) -> Tensor:
    """`x @ matrix` in float64, a tile at a time."""
    if isinstance(matrix, Tensor):
        return x @ matrix.double()
    parts = x.split(matrix.heights, 1)
    columns = ([matrix.factors(i, j) for i in range(len(parts))] for j in range(len(matrix.widths)))
    terms = (zip(parts, column, strict=True) for column in columns)
    return torch.cat([sum(part @ u.double() @ v.double().T for part, (u, v) in own) for own in terms], 1)


def multiply_adds(a: Matrix, b: Matrix) -> float:
    """Without padding, in the cheaper order."""
    ranks = [m.ranks.double() for m in (a, b) if isinstance(m, TLRMatrix)]
    size, side = a.shape[0], a.shape[0] / len(ranks[0])
    last = min(own.sum() for own in ranks) * side * size
    return float(2 * last if len(ranks) == 1 else last + 2 * side * ranks[0].sum(0) @ ranks[1].sum(1))


def budgets(case: Case, a: Matrix, b: Matrix) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {"default": {}}
    if (most := blrinfer.gemm_workspace(a, b).most) > 2**30:
        found["one run"] = {"workspace_bytes": most}
    if case.dtype == torch.float16:
        tight = {"workspace_bytes": int(TIGHT * 2 * case.size**2 * case.dtype.itemsize) - a.nbytes - b.nbytes}
        found |= {
            "default, overlapped": {"overlap": True},
            "tight": tight,
            "tight, overlapped": tight | {"overlap": True},
        }
    return found


def measure(case: Case) -> dict[str, Any]:
    """Small cases run through several sets of operands, to keep the L2 cache cold."""
    copies = math.ceil(COLD_BYTES / (case.size**2 * case.dtype.itemsize))
    sets = [(*operands(case), normal(case, case.size, case.size)) for _ in range(copies)]
    (a, b, out), details, graphs = sets[0], {}, {}
    rows = torch.linspace(0, case.size - 1, 64, device=DEVICE).long()
    chosen = torch.nn.functional.one_hot(rows, case.size).double()
    expected = exact_product(exact_product(chosen, a), b)

    def add(name: str, calls: list[Any]) -> None:
        out.fill_(torch.nan)
        if not (error := (calls[0]()[rows] - expected).norm() / expected.norm()) < TOLERANCE[case.dtype]:
            raise RuntimeError(f"{name} is wrong in {case.name}: relative error {error:.3g}")
        graphs[name] = captured(calls)

    for name, options in budgets(case, a, b).items():
        blrinfer.analyze_gemm(a, b, **options)(a, b, out)  # compiles, and lets cuBLAS take its own workspace
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        analysis = blrinfer.analyze_gemm(a, b, **options)
        details[name] = {"analysis_milliseconds": round(1e3 * (time.perf_counter() - start), 1), "runs": analysis.runs}
        analysis(a, b, out)
        peak = torch.cuda.max_memory_allocated() - before
        details[name] |= {"budget": options.get("workspace_bytes", 2**30), "peak_bytes": peak}
        torch.cuda.empty_cache()
        add(name, [partial(analysis, *tensors) for tensors in sets])
        torch.cuda.empty_cache()
    if case.kinds == "tlr-tlr":
        add("KBLAS loop", [partial(AccumulateLoop(a, b), out) for a, b, out in sets])
    inputs = [normal(case, case.size, case.size) for _ in sets]
    dense = [partial(torch.mm, x, x, out=out) for x, (_, _, out) in zip(inputs, sets, strict=True)]
    # A capture runs its first call once more, and a graph changes nothing for a GEMM of many seconds.
    slowest = case.dtype == torch.float32 and case.size > 16384
    graphs["dense"] = dense[0] if slowest else captured(dense)
    seconds = time_in_turn(graphs, DEVICE, rounds=1 if slowest else 3 if case.size > 8192 else 15)
    return {
        "case": case.name,
        "operand_bytes": a.nbytes + b.nbytes,
        "share_of_dense_operations": round(multiply_adds(a, b) / case.size**3, 5),
        "milliseconds": {name: float(f"{1e3 * value / copies:.4g}") for name, value in seconds.items()},
        "details": details,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases, such as 'bfloat16 4096'")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    rows = []
    for case in (case for case in CASES if re.search(args.only, case.name)):
        rows.append(row := measure(case))
        torch.cuda.empty_cache()
        for name, milliseconds in row["milliseconds"].items():
            gain = row["milliseconds"]["dense"] / milliseconds
            parity = f"{gain * row['share_of_dense_operations']:.1%} of parity" if name != "dense" else ""
            print(f"{case.name:26}{name:22}{milliseconds:10.4g} ms {gain:7.2f}x  {parity}", flush=True)
        if args.out:
            write_results(args.out, machine(), rows)


if __name__ == "__main__":
    main()
