"""The converter's time and peak memory, with the default settings.

python converters/bench.py HuggingFaceTB/SmolLM2-135M -o smollm2-blr
"""

import argparse
import json
import resource
import time
from pathlib import Path

import torch

import blrinfer
from blrinfer.models.checkpoint import check_destination, save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device")
    parser.add_argument("-o", "--output", type=Path, help="where to keep the checkpoint")
    args = parser.parse_args()
    if args.output:
        check_destination(args.output, overwrite=False)

    compress, start = blrinfer.compress, time.monotonic()
    model = compress(args.model, device=args.device)
    figures = {
        "model": args.model,
        "device": str(model.device),
        "seconds": round(time.monotonic() - start),
        "peak_host_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated(model.device) if model.device.type == "cuda" else None,
    }
    if args.output:
        save(model, args.output, overwrite=False)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
