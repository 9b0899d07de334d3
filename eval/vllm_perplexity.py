"""Compare a checkpoint's perplexity in vLLM with that in transformers, on the same windows.

python eval/vllm_perplexity.py MODEL --text wikitext2-test.txt
"""

import argparse
import json
import math
import statistics
import subprocess
import sys

from blrinfer.data.text import read_windows
from blrinfer.models.checkpoint.load import load_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", required=True)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--max-windows", type=int)
    parser.add_argument("--engine", type=json.loads, default={}, help="more keywords of vllm.LLM, as a JSON object")
    args = parser.parse_args()

    # transformers runs meanwhile. vLLM's cache has a fixed size, so it does not matter how much memory is free.
    command = [sys.executable, "-m", "blrinfer", "eval", args.model, "--text", args.text, "--json"]
    command += [f"--seq-len={args.seq_len}", *[f"--max-windows={args.max_windows}"] * bool(args.max_windows)]
    reference = subprocess.Popen(command, stdout=subprocess.PIPE)

    from vllm import LLM, SamplingParams

    text = read_windows(args.text, "test", "--text", load_tokenizer(args.model), args.seq_len, args.max_windows)
    prompts = [{"prompt_token_ids": window} for window in text.windows[: args.max_windows].tolist()]
    settings = {"max_model_len": args.seq_len + 1, "max_num_seqs": 4, "max_num_batched_tokens": 4 * args.seq_len}
    settings |= {"kv_cache_memory_bytes": 2**31, "gpu_memory_utilization": 0.05, "enable_prefix_caching": False}
    llm = LLM(args.model, **settings | args.engine)
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False))
    pairs = (pair for own in results for pair in zip(own.prompt_token_ids[1:], own.prompt_logprobs[1:], strict=True))
    found = math.exp(-statistics.fmean(logprobs[token].logprob for token, logprobs in pairs))
    output, _ = reference.communicate()
    if reference.returncode:
        sys.exit(f"vLLM's perplexity is {found}, and transformers failed")
    expected = json.loads(output)["perplexity"]
    print(json.dumps({"transformers": expected, "vllm": found, "ratio": found / expected}))


if __name__ == "__main__":
    main()
