"""One variant of `vllm_bench.py`, in its own process: a vLLM engine, checked and warmed up."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from shapes import build, build_meta_model, save_built
from vllm import LLM, ModelRegistry, SamplingParams

from blrinfer.models.devices import pick_device
from blrinfer.models.layers import tensor_bytes
from workbench.results import machine

SHORT_PROMPT, STREAMS = 32, 64
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
# vLLM would look for the quantized layers in the files, find none, and run them all in 16 bits.
GPTQ["modules_in_block_to_quantize"] = ["self_attn", "mlp"]
PEERS = {"bf16": {}, "fp8": {"quantization": "fp8"}, "gptq": {}}


def start_engine(folder: Path, args: argparse.Namespace, **options: Any) -> LLM:
    """Return an engine that takes a fixed amount of memory, and captures only the graphs that are timed."""
    # vLLM would import itself again in another process, to look at the class.
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    settings = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(args.tokens + 1, SHORT_PROMPT + args.new_tokens),
        "max_num_seqs": STREAMS,
        "max_num_batched_tokens": max(args.tokens + 1, STREAMS * SHORT_PROMPT),
        "kv_cache_memory_bytes": 2**31,
        "gpu_memory_utilization": 0.05,  # which is then only what must be free at the start
        "compilation_config": {"cudagraph_capture_sizes": [1, STREAMS]},
    }
    return LLM(str(folder), **settings | options | args.engine)


def seconds(llm: LLM, streams: int, length: int, new_tokens: int) -> float:
    rows = torch.randint(llm.llm_engine.model_config.get_vocab_size(), (streams, length)).tolist()
    sampling, start = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), time.perf_counter()
    llm.generate([{"prompt_token_ids": row} for row in rows], sampling, use_tqdm=False)
    return time.perf_counter() - start


def decode_step(llm: LLM, new_tokens: int) -> float:
    return (seconds(llm, 1, SHORT_PROMPT, new_tokens) - seconds(llm, 1, SHORT_PROMPT, 1)) / (new_tokens - 1)


@torch.no_grad()
def check(llm: LLM, model: Any) -> float:
    """Return how far the log-probabilities of a greedy answer are, on average, from those that transformers gives."""
    prompt = list(range(SHORT_PROMPT))
    sampling = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    answer = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0].outputs[0]
    logits = model(torch.tensor([[*prompt, *answer.token_ids[:-1]]], device=model.device)).logits[0, len(prompt) - 1 :]
    steps = zip(answer.token_ids, answer.logprobs, logits.float().log_softmax(-1), strict=True)
    error = sum(abs(found[token].logprob - expected[token].item()) for token, found, expected in steps) / len(logits)
    # Random blocks amplify rounding. A wrong layer would leave the chosen token an average one, several units lower.
    if not error < 0.5:
        raise RuntimeError(f"vLLM's log-probabilities differ from transformers' by {error:.3g}")
    return error


def prepare(
    variant: str, folder: Path, args: argparse.Namespace
) -> tuple[dict[str, Any], dict[str, Callable[[], float]]]:
    torch.manual_seed(0)
    began, facts = time.perf_counter(), {}
    if variant in PEERS:
        config = (model := build_meta_model(args.shape)).config
        config.architectures = [type(model).__name__]
        if variant == "gptq":
            config.quantization_config = GPTQ
        config.save_pretrained(folder)
        llm = start_engine(folder, args, load_format="dummy", **PEERS[variant])
    else:
        save_built(model := build(args.shape, variant, pick_device(None)), folder)
        facts["logprob_error"] = round(check(llm := start_engine(folder, args), model), 4)
    timers = {
        "decode step": partial(decode_step, llm, args.new_tokens),
        f"first token of {args.tokens}": partial(seconds, llm, 1, args.tokens, 1),
        f"{STREAMS} streams": partial(seconds, llm, STREAMS, SHORT_PROMPT, args.new_tokens),
    }
    for timer in timers.values():
        timer()
    facts["weight_bytes"] = llm.apply_model(tensor_bytes)[0]
    return facts | {"seconds_to_start": round(time.perf_counter() - began, 1)} | machine(), timers
