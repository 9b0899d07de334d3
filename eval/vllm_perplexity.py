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

    # A process of its own gives the GPU's memory back before vLLM measures what is free.
    command = [sys.executable, "-m", "blrinfer", "eval", args.model, "--text", args.text, "--json"]
    command += [f"--seq-len={args.seq_len}", *[f"--max-windows={args.max_windows}"] * bool(args.max_windows)]
    expected = json.loads(subprocess.check_output(command))["perplexity"]

    from vllm import LLM, SamplingParams

    text = read_windows(args.text, "test", "--text", load_tokenizer(args.model), args.seq_len, args.max_windows)
    prompts = [{"prompt_token_ids": window} for window in text.windows[: args.max_windows].tolist()]
    llm = LLM(args.model, max_model_len=args.seq_len + 1, **args.engine)
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False))
    pairs = (pair for own in results for pair in zip(own.prompt_token_ids[1:], own.prompt_logprobs[1:], strict=True))
    found = math.exp(-statistics.fmean(logprobs[token].logprob for token, logprobs in pairs))
    print(json.dumps({"transformers": expected, "vllm": found, "ratio": found / expected}))


if __name__ == "__main__":
    main()
