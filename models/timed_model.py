"""One variant of `bench.py`, in its own process: built, checked against float32, and warmed up."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from shapes import build
from torch import Tensor

from blrinfer.eval.speed import DECODE_PROMPT, DECODE_STEPS, decode, peak_bytes, prefill, random_tokens
from blrinfer.kernels.replay import REPEATS
from blrinfer.models.checkpoint.summary import summarize
from blrinfer.models.devices import pick_device
from blrinfer.models.layers import compressed_layers, find_blocks
from workbench.results import machine

GENERATED = 12  # tokens in a timed call of `generate`
NEW_LENGTHS = 256


def relative_error(actual: Tensor, expected: Tensor, tolerance: float, what: str) -> float:
    error = ((actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)).item()
    if not error < tolerance:
        raise RuntimeError(f"{what} is wrong: relative error {error:.3g}")
    return error


def check_layers(model: Any, counts: list[int]) -> float:
    """Check the first and last blocks' layers against float32 on their real inputs, and return the largest error."""
    blocks, errors, handles = find_blocks(model)[1], [0.0], []

    def check(name: str, dense: Tensor, layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        tolerance = 4e-2 if getattr(layer.codec, "activations", "") == "int8" else 5e-3
        expected = inputs[0][0, ::31].float() @ dense.T
        errors.append(relative_error(output[0, ::31], expected, tolerance, f"{name} at {output.shape[1]} tokens"))

    for block in {blocks[0], blocks[-1]}:
        for name, layer in compressed_layers(block).items():
            handles.append(layer.register_forward_hook(partial(check, name, layer.compressed_weight.to_dense())))
    for count in counts:
        for _ in range(REPEATS + 1):  # the last is a replay
            prefill(model, count)()
    for handle in handles:
        handle.remove()
    return max(errors)


def calls_of(model: Any, args: argparse.Namespace) -> dict[str, tuple[Callable[[], object], int]]:
    """Return the calls to time, warm, compiled and captured, each with its number of forward passes."""
    prompt, most = random_tokens(model, DECODE_PROMPT), args.rounds + 1
    options = {"max_new_tokens": GENERATED, "min_new_tokens": GENERATED, "do_sample": False, "pad_token_id": 0}
    calls = {f"prefill of {count}, eager": (prefill(model, count), 1) for count in (args.tokens, *args.short)}
    # A repeated length finds what cuBLAS, the attention and the layers have kept of it. A user's next prompt does not.
    lengths = iter([prefill(model, NEW_LENGTHS - 1 - number) for number in range(most)])
    calls[f"prefill under {NEW_LENGTHS}, new lengths"] = (lambda: next(lengths)(), 1)
    calls["decode, eager generate"] = (partial(model.generate, prompt, **options), GENERATED)
    if on_gpu := model.device.type == "cuda":
        calls["decode, graph"] = (decode(model, most, graph=True), DECODE_STEPS)
    if args.compiled:
        calls["prefill, compiled"] = (prefill(model, args.tokens, compiled=True), 1)
    if args.compiled and on_gpu:
        calls["decode, compiled graph"] = (decode(model, most, graph=True, compiled=True), DECODE_STEPS)
    first = {name: call() for name, (call, _) in calls.items()}
    if args.compiled:
        # Compiled code rounds at other places, and 32 random blocks amplify that.
        relative_error(first["prefill, compiled"], first[f"prefill of {args.tokens}, eager"], 0.2, "compiled code")
    return calls


def seconds(call: Callable[[], object], passes: int, device: torch.device) -> float:
    """Return the time of one forward pass in a call, from an idle device until it is idle again."""
    start, stop = (torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None for _ in range(2))
    if start is None or stop is None:
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) / passes
    start.record()
    call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / passes


def prepare(variant: str, args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Callable[[], float]]]:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    began, model = time.perf_counter(), build(args.shape, variant, device := pick_device(args.device))
    built, error = time.perf_counter(), check_layers(model, [1, *args.short, args.tokens])
    calls, summary = calls_of(model, args), summarize(model)
    facts = {"keep": round(summary["keep"], 4), "bits": round(summary["bits"], 3), "largest_error": round(error, 5)}
    facts["peak_bytes"] = peak_bytes(model, prefill(model, args.tokens))
    facts["seconds"] = {"building": round(built - began, 1), "warming": round(time.perf_counter() - built, 1)}
    torch.get_device_module(device).synchronize()
    return facts | machine(), {name: partial(seconds, *call, device) for name, call in calls.items()}
