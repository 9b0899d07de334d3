"""Time a model of Llama-3-8B's shape in vLLM, with random weights: trellis codes beside bf16, FP8 and 4-bit GPTQ.

python models/vllm_bench.py --bits 3

Each variant has an engine of its own, with the same settings. All are on the GPU at once, and are timed in turn.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

from workbench.workers import Workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--peers", default="bf16,fp8,gptq", help="the first is the baseline")
    parser.add_argument("--shape", type=Path, default=Path(__file__).with_name("llama-3-8b.json"))
    parser.add_argument("--tokens", type=int, default=4096, help="in the long prompt")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine", type=json.loads, default={}, help="more keywords of vllm.LLM, as a JSON object")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # each engine already has a process
    with tempfile.TemporaryDirectory() as scratch:
        variants = (*args.peers.split(","), f"bits-{args.bits}")
        workers = Workers("timed_engine", {variant: (variant, Path(scratch, variant), args) for variant in variants})
        from workbench.results import write_results  # torch is imported while the workers start

        with workers:
            for name in workers.names:
                workers.measure(name, args.rounds)
                if args.out:
                    write_results(args.out, {"shape": args.shape.stem, "tokens": args.tokens}, workers.rows.values())
    sys.exit(bool(workers.failed))


if __name__ == "__main__":
    main()
