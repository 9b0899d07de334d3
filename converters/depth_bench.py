"""Peak memory and time against depth, for a model with random weights. Each run is a process of its own.

python converters/depth_bench.py --blocks 2,20 --hidden 2048 --mlp 8192 -- --max-gpu-memory 4GiB
python converters/depth_bench.py --blocks 1 --shape models/qwen3-14b.json -- --bits 3 --max-gpu-memory 11GiB

Flags after `--` go to `blrinfer compress`.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from sys import stderr
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
import transformers

from blrinfer.cli import main as command
from workbench.synthetic import one_word_tokenizer


def write_model(args: argparse.Namespace, blocks: int, folder: Path) -> None:
    sizes = {"hidden_size": args.hidden, "intermediate_size": args.mlp, "vocab_size": args.vocabulary}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=blocks, num_key_value_heads=8)
    config.tie_word_embeddings = args.tied
    if args.shape:
        config = transformers.AutoConfig.for_model(**json.loads(args.shape.read_text()) | {"num_hidden_layers": blocks})
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer) if args.tokenizer else one_word_tokenizer()
    tokenizer.save_pretrained(folder)


def measure(folder: Path, flags: list[str]) -> dict[str, Any]:
    start = time.monotonic()
    with suppress(SystemExit), redirect_stdout(stderr):
        command(["compress", str(folder / "dense"), "-o", str(folder / "out"), *flags])
    if not (folder / "out").exists():
        raise RuntimeError("the run failed")
    # Not getrusage, whose peak starts from that of the parent process.
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {
        "seconds": round(time.monotonic() - start),
        "peak_host_bytes": 1024 * int(kilobytes),
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", default="2,20")
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--mlp", type=int, default=1792)
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--tied", action="store_true", help="one matrix for the embeddings and the head")
    parser.add_argument("--shape", type=Path, help="a config in place of those sizes")
    parser.add_argument("--tokenizer", help="of any model with no more tokens, to read a --calibration text with")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    for blocks in map(int, args.blocks.split(",")):
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            pool.apply(write_model, (args, blocks, Path(folder) / "dense"))
            print(json.dumps({"blocks": blocks, **pool.apply(measure, (Path(folder), args.flags))}), flush=True)


if __name__ == "__main__":
    main()
