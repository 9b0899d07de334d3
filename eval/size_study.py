"""Perplexity against bits: SmolLM2-135M beside plain rounding and NF4, or with --peers the 1.7B beside real quantizers.

python eval/size_study.py --valid wikitext2-valid.txt --test wikitext2-test.txt [--peers]

Embeddings stay in 16 bits in every run. Runs that --out holds are skipped, and several processes may add to one file.
NF4 needs bitsandbytes. The peers need llmcompressor, auto-round, exllamav3, gguf and llama.cpp.
"""

import argparse
import gc
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from exl3 import exl3
from llama_quantize import llama_cpp
from peers import Quantized, auto_round, gptq
from size_results import OURS, SELF_SAMPLED, Results, Run
from torch import Tensor

from blrinfer.converters.api import compress_to
from blrinfer.converters.calibration.data import split_text
from blrinfer.converters.config import Config, Method
from blrinfer.eval.perplexity import measure
from blrinfer.models.checkpoint.load import load, load_tokenizer
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.devices import pick_device
from blrinfer.models.layers import target_layers, tensor_bytes
from blrinfer.sizes import parse_size
from workbench.results import machine

Quantizer = Callable[[str, Tensor, Path], Quantized]

GROUP = 64  # weights, which share 32 bits of scale and offset in plain rounding and in NF4


def plainly_rounded(weight: Tensor, bits: int) -> Tensor:
    groups = weight.float().view(-1, GROUP)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = ((high - low) / (2**bits - 1)).clamp_min(1e-12)
    return (((groups - low) / step).round() * step + low).view_as(weight)


def in_nf4(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight.to(pick_device(None)), blocksize=GROUP, quant_type="nf4")).cpu()


def uncalibrated(rounded: Callable[[Tensor], Tensor], bits: float) -> Quantizer:
    def quantize(source: str, _windows: Tensor, _folder: Path) -> Quantized:
        weights = {name: rounded(layer.weight.detach()) for name, layer in target_layers(load(source)).items()}
        return Quantized(weights, int(sum(weight.numel() for weight in weights.values()) * bits / 8))

    return quantize


LLAMA_CPP_KINDS = ("IQ4_XS", "IQ3_XXS", "Q2_K", "IQ2_XXS", "IQ1_M")
DENSE: dict[Run, Quantizer | Config] = {("dense", 16): uncalibrated(torch.clone, 16)}
SIZES = DENSE | {
    ("NF4", 4.5): uncalibrated(in_nf4, 4.5),
    **{("plain rounding", n + 0.5): uncalibrated(partial(plainly_rounded, bits=n), n + 0.5) for n in (3, 4, 8)},
    **{(OURS, bits): Config(1.0, bits=bits) for bits in (1.1, 1.5, 2, 3, 4)},
    **{
        ("dense tiles only", bits): Config(1.0, bits=bits, method=Method(most_kept=0, prune=False)) for bits in (1.1, 2)
    },
    **{(f"--bits at keep {keep}", 3): Config(keep, bits=3) for keep in (0.8, 0.6)},
    **{(f"{kind} factors", 0.8): Config(0.8, factor_dtype=kind) for kind in ("int8", "fp8")},
    ("bfloat16 factors", 0.8): Config(0.8),
}
PEERS = DENSE | {
    **{(OURS, bits): Config(1.0, bits=bits) for bits in (4, 3, 2, 1.5)},
    (SELF_SAMPLED, 3): Config(1.0, bits=3),
    **{("llama.cpp", kind): partial(llama_cpp, kind=kind) for kind in LLAMA_CPP_KINDS},
    **{("GPTQ", bits): partial(gptq, bits=bits) for bits in (4, 3)},
    **{("AutoRound", bits): partial(auto_round, bits=bits) for bits in (4, 3, 2)},
    ("AutoRound, 1000 steps", 2): partial(auto_round, bits=2, steps=1000),
    **{("EXL3", bits): partial(exl3, bits=bits) for bits in (4, 3, 2, 1.5)},
}


def save_ours(config: Config, source: str, out: Path, cap: int | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        compress_to(out, source, config, cap=cap, scratch_dir=Path(scratch), overwrite=True, progress=False)
    summary, kinds = inspect(out), defaultdict(list)
    for layer in summary["layers"]:
        kinds[layer["name"].rpartition(".")[2]].append(layer["keep"])
    keeps = {kind: round(fmean(own), 3) for kind, own in kinds.items()}
    return {**{name: round(summary[name], 3) for name in ("bytes", "bits", "keep")}, "keeps": keeps}


@torch.no_grad()
def save_decoded(quantizer: Quantizer, config: Config, source: str, out: Path) -> dict[str, float]:
    """Save a dense model with another quantizer's decoded weights. It calibrates as `compress` would under `config`."""
    tokenizer = load_tokenizer(source)
    windows = split_text(config, tokenizer, config.samples, 1, config.seq_len).calibration
    with tempfile.TemporaryDirectory() as folder:
        quantized = quantizer(source, windows, Path(folder))
    layers = target_layers(model := load(source))
    outside = tensor_bytes(model) - sum(layer.weight.nbytes for layer in layers.values())
    for name, layer in layers.items():
        layer.weight.data = quantized.weights[name].to(layer.weight.dtype)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    weights = sum(layer.weight.numel() for layer in layers.values())
    return {"bytes": outside + quantized.bytes, "bits": round(8 * quantized.bytes / weights, 3)}


def work(run: Run, how: Quantizer | Config, args: argparse.Namespace) -> dict[str, Any]:
    """Return one run's row. Its `bits` are all that is stored for the blocks' linear layers, per dense weight."""
    (method, setting), start = run, time.perf_counter()
    text = "self" if method == SELF_SAMPLED else args.valid
    calibration = {"calibration": text, "samples": args.samples, "seq_len": args.seq_len}
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(how, Config):
            out = Path(args.checkpoints or folder, re.sub(r"[^\w.]+", "-", name_of(run)).strip("-"))
            figures = save_ours(replace(how, **calibration), args.model, out, args.max_gpu_memory)
        else:
            figures = save_decoded(how, Config(**calibration), args.model, out := Path(folder))
        figures["seconds"] = round(time.perf_counter() - start)
        print(f"{name_of(run)} is converted: {figures}", flush=True)
        free_device()
        result = measure(str(out), args.test, seq_len=args.seq_len, cap=args.max_gpu_memory)
    figures |= {name: round(result[name], 3) for name in ("perplexity", "perplexity_standard_error")}
    return {"method": method, "setting": setting, "device": pick_device(None).type} | figures


def name_of(run: Run) -> str:
    return "{} {}".format(*run)


def free_device() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def succeeds(run: Run, how: Quantizer | Config, args: argparse.Namespace, results: Results) -> bool:
    """Do a run and record it, in a process of its own if several run at once."""
    if args.jobs > 1:
        alone = ["--jobs=1", f"--only=^{re.escape(name_of(run))}$"]
        return subprocess.run([sys.executable, *sys.argv, *alone]).returncode == 0
    try:
        print(row := work(run, how, args), flush=True)
        results.add([row], machine())
    except Exception:  # a peer may raise anything, and the runs after it do not depend on it
        traceback.print_exc()
        return False
    finally:
        free_device()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--valid", required=True, help="the calibration text")
    parser.add_argument("--test", required=True, help="the text to measure on")
    parser.add_argument("--peers", action="store_true", help="compare with GPTQ, AutoRound, EXL3 and llama.cpp")
    parser.add_argument("--model", help="another model, or a folder; the peers need widths that are multiples of 256")
    parser.add_argument("--samples", type=int, default=128, help="windows to calibrate on")
    parser.add_argument("--seq-len", type=int, default=1024, help="tokens in a window, of both texts")
    parser.add_argument("--only", default="", help="a pattern for a method and its setting, such as 'rounding 4.5'")
    parser.add_argument("--again", action="store_true", help="repeat the runs that --out holds, and replace their rows")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the device")
    parser.add_argument("--checkpoints", type=Path, help="a folder to keep blrinfer's checkpoints in")
    cap = partial(parse_size, name="max_gpu_memory")
    parser.add_argument("--max-gpu-memory", type=cap, help="a cap for blrinfer's conversions, and for evaluation")
    parser.add_argument("--out", type=Path, help="by default sizes.json in eval/results, or with --peers peers.json")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not (args.out is None or args.out.parent.is_dir()):
        parser.error(f"{args.out.parent} is not a folder")
    runs, size, name = (PEERS, "1.7B", "peers.json") if args.peers else (SIZES, "135M", "sizes.json")
    args.model = args.model or f"HuggingFaceTB/SmolLM2-{size}"
    out = args.out or Path(__file__).parent / "results" / name
    protocol = {"model": Path(args.model).name, "samples": args.samples, "seq_len": args.seq_len}
    if not (chosen := [run for run in runs if re.search(args.only, name_of(run))]):
        parser.error(f"--only matches none of {', '.join(map(name_of, runs))}")
    done = (results := Results(out, protocol)).rows()
    chosen = [run for run in chosen if args.again or run not in done]
    with ThreadPoolExecutor(args.jobs) as pool:
        each = pool.map if args.jobs > 1 else map
        outcomes = list(each(lambda run: succeeds(run, runs[run], args, results), chosen))
    results.plot()
    if failed := [name_of(run) for run, good in zip(chosen, outcomes, strict=True) if not good]:
        sys.exit(f"These runs failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
