"""Run one checkpoint through every back end on a GPU: its perplexity, its text and its memory once loaded.

python models/backends.py CHECKPOINT --text wikitext2-test.txt
"""

import argparse
import json
import os

import torch

import blrinfer
from blrinfer.data.text import read_windows
from blrinfer.eval.scores import evaluate
from blrinfer.kernels.backends import BACKENDS
from blrinfer.models.checkpoint.load import load_tokenizer
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.generation import completion, prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--text", required=True)
    parser.add_argument("--backends", default=",".join(BACKENDS))
    args = parser.parse_args()

    model, tokenizer = blrinfer.load(args.checkpoint, device_map="cuda"), load_tokenizer(args.checkpoint)
    print(json.dumps({"gpu_bytes": torch.cuda.memory_allocated(), "file_bytes": inspect(args.checkpoint)["bytes"]}))
    windows = read_windows(args.text, "test", "--text", tokenizer, 1024).windows
    prompt = prompts.prompt_tokens(tokenizer, "The capital of France is", chat=False)
    for backend in args.backends.split(","):
        os.environ["BLRINFER_BACKEND"] = backend
        text = tokenizer.decode(completion.generate(model, prompt, 16, do_sample=False)[0])
        print(json.dumps({"backend": backend, "perplexity": evaluate(model, windows)["perplexity"], "text": text}))


if __name__ == "__main__":
    main()
