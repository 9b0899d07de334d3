"""Starting an OpenAI-compatible server, vLLM's or transformers', on a checkpoint."""

import json
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from transformers.utils import is_serve_available

from blrinfer.errors import BlrinferError
from blrinfer.integrations.peft.adapters import adapter_config
from blrinfer.models.checkpoint.load import require
from blrinfer.models.checkpoint.schema import METHOD, quantization_method
from blrinfer.models.checkpoint.summary import inspect_source

ADAPTER_VARIABLE = "BLRINFER_SERVED_ADAPTER"  # which reaches the processes that transformers' server starts
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # for which vLLM can reserve room


class Server(NamedTuple):
    engine: str
    command: list[str]
    variables: dict[str, str]


def _vllm(model: str, adapter: Path | None) -> Server:
    if find_spec("vllm") is None:
        raise BlrinferError("vLLM is not installed: pip install 'blrinfer[vllm]', or use --engine transformers")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    if adapter is not None:
        config = adapter_config(adapter)
        if config.rank_pattern or config.alpha_pattern or config.modules_to_save or config.r > _LORA_RANKS[-1]:
            raise BlrinferError(
                f"vLLM takes adapters with one rank of up to {_LORA_RANKS[-1]}, one alpha and no modules_to_save; "
                f"serve {adapter} with --engine transformers"
            )
        # A request for MODEL gets the adapter, as it does from the other engine.
        lora = json.dumps({"name": model, "path": str(adapter)})
        command += ["--served-model-name", f"{model}-base", "--enable-lora", "--lora-modules", lora]
        command += ["--max-lora-rank", str(next(rank for rank in _LORA_RANKS if rank >= config.r))]
    return Server("vLLM", command, {})


def _transformers(model: str, adapter: Path | None, flags: Sequence[str]) -> Server:
    if not is_serve_available():
        raise BlrinferError("transformers' server needs more packages: pip install 'blrinfer[serve]'")
    if os.environ.get("VLLM_API_KEY") or any(flag.partition("=")[0] in ("--api-key", "--api_key") for flag in flags):
        raise BlrinferError("transformers' server checks no API key; use --engine vllm, or give no key")
    if adapter is not None:
        adapter_config(adapter)
    command = [sys.executable, "-m", "blrinfer.integrations.transformers.server", "serve", model]
    # By default, transformers 5.27 would fetch kernels from the hub for a GPU, and run them.
    variables = {"USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "NO"), ADAPTER_VARIABLE: str(adapter or "")}
    return Server("transformers", command, variables)


def server_for(model: str, engine: str, adapter: Path | None, flags: Sequence[str]) -> Server:
    """Check the model and the settings, and return the command that serves it. `flags` are the engine's."""
    use_vllm = engine == "vllm" or (engine == "auto" and torch.cuda.is_available() and find_spec("vllm") is not None)
    server = _vllm(model, adapter) if use_vllm else _transformers(model, adapter, flags)
    if quantization_method(require(model, "language")) == METHOD:
        inspect_source(model)
    return server._replace(command=[*server.command, *flags])
