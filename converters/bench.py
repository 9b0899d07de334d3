"""The converter's time and peak memory, with the default settings.

python converters/bench.py HuggingFaceTB/SmolLM2-135M -o smollm2-blr
"""

import argparse
import json
import resource
import time
from pathlib import Path

import torch

from blrinfer.converters.api import compress_to
from blrinfer.converters.config import Config
from blrinfer.models.devices import pick_device
from blrinfer.sizes import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device")
    parser.add_argument("--max-gpu-memory")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    device, cap, start = pick_device(args.device), parse_size(args.max_gpu_memory, "the cap"), time.monotonic()
    compress_to(args.output, args.model, Config(), args.device, cap)
    figures = {
        "model": args.model,
        "device": str(device),
        "seconds": round(time.monotonic() - start),
        "peak_host_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
