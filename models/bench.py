"""Time whole models of Llama-3-8B's shape, with random weights, against the dense one.

python models/bench.py --out models/results/llama-3-8b.json

A variant is bits-B or bits-B-keep-K for trellis codes, a file's name in maps/, or a grid at keep 0.5.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

from workbench.workers import Workers


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", default="bits-3,bits-2-keep-0.5,default-0.5")
    parser.add_argument("--shape", type=Path, default=Path(__file__).with_name("llama-3-8b.json"))
    parser.add_argument("--tokens", type=int, default=4096, help="in the long prefill")
    parser.add_argument("--short", type=counts, default="32,64,128,256,512,1024", help="tokens in the short prefills")
    parser.add_argument("--compiled", action="store_true", help="time torch.compile too, which takes minutes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    workers = Workers("timed_model", {variant: (variant, args) for variant in ("dense", *args.variants.split(","))})
    from workbench.results import write_results  # torch is imported while the workers start

    with workers:
        for name in workers.names:
            workers.measure(name, args.rounds)
            if args.out:
                write_results(args.out, {"shape": args.shape.stem, "tokens": args.tokens}, workers.rows.values())
        worst = (min(workers.speed_up(own, f"prefill of {n}, eager") for n in args.short) for own in workers.rows)
        print(f"{'the worst short prefill':32}" + "".join(f"{ratio:19.2f}x" for ratio in worst))
    sys.exit(bool(workers.failed))


if __name__ == "__main__":
    main()
