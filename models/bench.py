"""Time whole models of Llama-3-8B's shape, with random weights, against the dense one.

python models/bench.py --out models/results/llama-3-8b.json

Each model has a process of its own, so that they compile side by side. They are then timed in turn.
"""

import argparse
import multiprocessing
import statistics
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from shapes import LLAMA_3_8B, build
from torch import Tensor

from blrinfer.eval.speed import DECODE_PROMPT, DECODE_STEPS, decode, peak_bytes, prefill, random_tokens
from blrinfer.eval.timing import time_in_turn
from blrinfer.models.checkpoint.summary import summarize
from blrinfer.models.layers import compressed_layers
from workbench.results import machine, write_results

DEVICE = torch.device("cuda", 0)
ROUNDS = 5
GENERATED = 12  # tokens in a timed call of `generate`


def require_close(actual: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)
    if not error < tolerance:
        raise RuntimeError(f"{what} is wrong: relative error {error:.3g}")


def check_layers(model: Any, tokens: int) -> None:
    """Check every compressed layer against a float32 reference, on the inputs that it really gets."""

    def check(name: str, layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        require_close(output[0, ::97], inputs[0][0, ::97].float() @ layer.compressed_weight.to_dense().T, 5e-3, name)

    handles = [layer.register_forward_hook(partial(check, name)) for name, layer in compressed_layers(model).items()]
    prefill(model, tokens)()
    prefill(model, 1)()
    for handle in handles:
        handle.remove()


def calls_of(model: Any, args: argparse.Namespace) -> dict[str, tuple[Callable[[], object], int]]:
    """Return the calls to time, warm, compiled and captured, each with its number of forward passes."""
    prompt, most = random_tokens(model, DECODE_PROMPT), 2 * ROUNDS + 1
    options = {"max_new_tokens": GENERATED, "min_new_tokens": GENERATED, "do_sample": False, "pad_token_id": 0}
    calls = {
        "prefill, eager": (prefill(model, args.tokens), 1),
        "decode, eager generate": (partial(model.generate, prompt, **options), GENERATED),
        "decode, graph": (decode(model, most, graph=True), DECODE_STEPS),
    }
    if not args.eager_only:
        calls["prefill, compiled"] = (prefill(model, args.tokens, compiled=True), 1)
        calls["decode, compiled graph"] = (decode(model, most, graph=True, compiled=True), DECODE_STEPS)
    first = {name: call() for name, (call, _) in calls.items()}
    if not args.eager_only:
        # Compiled code rounds at other places, and 32 random blocks amplify that.
        require_close(first["prefill, compiled"], first["prefill, eager"], 0.2, "the compiled prefill")
    return calls


@torch.no_grad()
def serve(variant: str, args: argparse.Namespace, pipe: Connection) -> None:
    model = build(args.shape, variant, DEVICE)
    check_layers(model, args.tokens)
    calls = calls_of(model, args)
    peak = peak_bytes(model, calls["prefill, eager"][0])
    torch.cuda.empty_cache()
    pipe.send(({"variant": variant, "keep": round(summarize(model)["keep"], 4), "peak_bytes": peak}, list(calls)))
    while name := pipe.recv():
        call, passes = calls[name]
        pipe.send(time_in_turn({name: call}, DEVICE, rounds=1)[name] / passes)


def measure(pipes: list[Connection], name: str) -> list[float]:
    """Return each model's median milliseconds for one forward pass."""

    def ask(pipe: Connection) -> float:
        pipe.send(name)
        return pipe.recv()

    rounds = [[ask(pipe) for pipe in pipes] for _ in range(ROUNDS)]
    return [round(1e3 * statistics.median(seconds), 3) for seconds in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", default="default-0.5,default-0.8", help="grids at keep 0.5, or files in maps/")
    parser.add_argument("--shape", type=Path, default=LLAMA_3_8B)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--eager-only", action="store_true")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), []
    for variant in ("dense", *args.variants.split(",")):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(variant, args, theirs)).start()
        theirs.close()
        pipes.append(ours)
    try:
        rows, names = zip(*(pipe.recv() for pipe in pipes), strict=True)
        print(f"{'over dense':24}" + "".join(f"{row['variant']:>13}" for row in rows[1:]))
        for name in names[0]:
            times = measure(pipes, name)
            for row, milliseconds in zip(rows, times, strict=True):
                row.setdefault("milliseconds", {})[name] = milliseconds
            print(f"{name:24}" + "".join(f"{times[0] / time:12.2f}x" for time in times[1:]), flush=True)
        print(f"{'peak memory':24}" + "".join(f"{r['peak_bytes'] / rows[0]['peak_bytes']:13.1%}" for r in rows[1:]))
    finally:
        for process in context.active_children():
            process.terminate()
    if args.out:
        write_results(args.out, machine() | {"shape": args.shape.stem, "tokens": args.tokens}, rows)


if __name__ == "__main__":
    main()
