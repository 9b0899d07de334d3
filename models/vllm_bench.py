"""Time a model of Llama-3-8B's shape in vLLM, with random weights: trellis codes beside bf16, FP8 and 4-bit GPTQ.

python models/vllm_bench.py --bits 3

Each variant has an engine of its own, one after another, with the same settings.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from shapes import LLAMA_3_8B, build_meta_model, build_trellis

from blrinfer.integrations.transformers.plugin import publishable
from workbench.results import machine, write_results

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
PEERS = {"bf16": {}, "fp8": {"quantization": "fp8"}, "gptq": {"hf_overrides": {"quantization_config": GPTQ}}}
SHORT_PROMPT, STREAMS = 32, 64


def time_engine(options: dict[str, Any], args: argparse.Namespace) -> dict[str, float]:
    from vllm import LLM, SamplingParams

    llm = LLM(**options, skip_tokenizer_init=True, enable_prefix_caching=False, max_model_len=args.tokens + 1)
    vocabulary = llm.llm_engine.model_config.get_vocab_size()

    def seconds(streams: int, length: int, new_tokens: int) -> float:
        sampling, times = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), []
        for _ in range(1 + args.rounds):
            prompts = [{"prompt_token_ids": row} for row in torch.randint(vocabulary, (streams, length)).tolist()]
            start = time.perf_counter()
            llm.generate(prompts, sampling, use_tqdm=False)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    steps = args.new_tokens - 1
    return {
        "decode step": (seconds(1, SHORT_PROMPT, 1 + steps) - seconds(1, SHORT_PROMPT, 1)) / steps,
        "first token": seconds(1, args.tokens, 1),
        f"{STREAMS} streams": seconds(STREAMS, SHORT_PROMPT, args.new_tokens),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--peers", default=",".join(PEERS), help="the first is the baseline")
    parser.add_argument("--shape", type=Path, default=LLAMA_3_8B)
    parser.add_argument("--tokens", type=int, default=4096, help="in the long prompt")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--engine", type=json.loads, default={}, help="more keywords of vllm.LLM, as a JSON object")
    parser.add_argument("--out", type=Path)
    args, rows = parser.parse_args(), []

    with tempfile.TemporaryDirectory() as scratch:
        dense, coded = f"{scratch}/dense", f"{scratch}/coded"
        meta = build_meta_model(args.shape)
        meta.config.architectures = [type(meta).__name__]
        meta.config.save_pretrained(dense)
        publishable(build_trellis(args.shape, args.bits)).save_pretrained(coded)
        variants = {name: {"model": dense, "load_format": "dummy", **PEERS[name]} for name in args.peers.split(",")}
        for name, options in (variants | {f"{args.bits} bits": {"model": coded}}).items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times = process.submit(time_engine, options | args.engine, args).result()
            rows.append({"variant": name, "milliseconds": {key: round(1e3 * own, 3) for key, own in times.items()}})
            ratios = (f"{key} {rows[0]['milliseconds'][key] / (1e3 * own):.2f}x" for key, own in times.items())
            print(f"{name} over {rows[0]['variant']}: {', '.join(ratios)}", flush=True)
    if args.out:
        write_results(args.out, machine() | {"shape": args.shape.stem, "tokens": args.tokens}, rows)


if __name__ == "__main__":
    main()
