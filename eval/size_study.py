"""Perplexity against bytes for SmolLM2-135M, beside plain rounding and NF4. Runs in --out are repeated with --again.

python eval/size_study.py --valid wikitext2-valid.txt --test wikitext2-test.txt

Embeddings stay in bfloat16 in every run. NF4 needs bitsandbytes, and the two baselines need no calibration.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from plot import plot_sizes
from torch import Tensor

from blrinfer.converters.api import compress_to
from blrinfer.converters.config import Config, Method
from blrinfer.eval.perplexity import measure
from blrinfer.models.checkpoint.load import load
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.devices import pick_device
from blrinfer.models.layers import target_layers
from workbench.results import machine, write_results

MODEL = "HuggingFaceTB/SmolLM2-135M"
GROUP = 64  # weights, which share 32 bits of scale and offset in both baselines


def plainly_rounded(weight: Tensor, bits: int) -> Tensor:
    groups = weight.float().view(-1, GROUP)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = ((high - low) / (2**bits - 1)).clamp_min(1e-12)
    return (((groups - low) / step).round() * step + low).view_as(weight)


def in_nf4(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight.to(pick_device(None)), blocksize=GROUP, quant_type="nf4"))


# By method and setting. A baseline's setting is its bits a weight, and so is that of `--bits`.
BASELINES: dict[tuple[str, float], Callable[[Tensor], Tensor]] = {
    ("dense", 16): torch.clone,
    ("NF4", 4.5): in_nf4,
    **{("plain rounding", bits + 0.5): partial(plainly_rounded, bits=bits) for bits in (3, 4, 8)},
}
OURS = {
    **{("--bits", bits): Config(1.0, bits=bits) for bits in (1.1, 1.5, 2, 3, 4)},
    **{
        ("dense tiles only", bits): Config(1.0, bits=bits, method=Method(most_kept=0, prune=False)) for bits in (1.1, 2)
    },
    **{(f"--bits at keep {keep}", 3): Config(keep, bits=3) for keep in (0.8, 0.6)},
    **{(f"{kind} factors", 0.8): Config(0.8, factor_dtype=kind) for kind in ("int8", "fp8")},
    ("bfloat16 factors", 0.8): Config(0.8),
}


@torch.no_grad()
def work(run: tuple[str, float], args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Return one run's row. Its `bits` are all that is stored for the blocks' linear layers, per dense weight."""
    model, (method, setting) = load(MODEL), run
    layers = target_layers(model).values()
    weights = sum(layer.weight.numel() for layer in layers)
    outside = sum(parameter.nbytes for parameter in model.parameters()) - 2 * weights
    stored = int(outside + weights * setting / 8)
    if run in BASELINES:
        for layer in layers:
            layer.weight.copy_(BASELINES[run](layer.weight))
        model.save_pretrained(out := folder / "baseline")
    else:
        config = replace(OURS[run], calibration=args.valid)
        compress_to(out := folder / "ours", MODEL, config, progress=False)
        stored = inspect(out)["bytes"]
    result = measure(str(out), args.test, seq_len=1024)
    figures = {name: round(result[name], 3) for name in ("perplexity", "perplexity_standard_error")}
    bits = round(8 * (stored - outside) / weights, 3)
    return {
        "method": method,
        "setting": setting,
        "device": pick_device(None).type,
        "bytes": stored,
        "bits": bits,
    } | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--valid", required=True, help="the calibration text")
    parser.add_argument("--test", required=True, help="the text to measure on")
    parser.add_argument("--only", default="", help="a pattern for a method and its setting, such as 'rounding 4.5'")
    parser.add_argument("--again", action="store_true", help="repeat the runs that --out holds, and replace their rows")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "sizes.json")
    args = parser.parse_args()
    stored = json.loads(args.out.read_text())["rows"] if args.out.exists() else []
    rows = {(row["method"], row["setting"]): row for row in stored}
    for run in (*BASELINES, *OURS):
        if (args.again or run not in rows) and re.search(args.only, "{} {}".format(*run)):
            with tempfile.TemporaryDirectory() as folder:
                rows[run] = work(run, args, Path(folder))
            print(rows[run], flush=True)
            write_results(args.out, machine(), rows.values())
    plot_sizes(list(rows.values()), args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
