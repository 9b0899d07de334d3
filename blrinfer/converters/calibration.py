"""The windows of tokens that the converter works on: sampled from the model itself, or cut from a text."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.converters.settings import Settings
from blrinfer.errors import BlrinferError
from blrinfer.eval.text import read_text, window_length, windows_of
from blrinfer.progress import track

_HOST_CACHE_BYTES = 4 * 2**30


class Windows(NamedTuple):
    """Both are [windows, length]. The held-out ones serve only to measure the result."""

    calibration: Tensor
    held_out: Tensor


def _first_token(model: Any, tokenizer: Any) -> int:
    for owner in (tokenizer, model.config.get_text_config()):
        for name in ("bos_token_id", "eos_token_id"):
            token = getattr(owner, name, None)
            token = token[0] if isinstance(token, list) else token
            if token is not None and token < model.get_input_embeddings().num_embeddings:
                return token
    if tokenizer is not None and (newline := tokenizer("\n", add_special_tokens=False)["input_ids"]):
        return newline[0]
    raise BlrinferError("the model has no BOS or EOS token to start sampling from; give a calibration text")


def _batch_size(model: Any, length: int) -> int:
    """As many sequences as the key-value cache has room for: a step reads all weights, whatever its batch."""
    config, device = model.config.get_text_config(), model.device
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = 2 * head_size * (getattr(config, "num_key_value_heads", None) or heads)
    room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _HOST_CACHE_BYTES
    return max(1, room // (length * width * config.num_hidden_layers * model.dtype.itemsize))


def bare_prompts(model: Any, tokenizer: Any, count: int) -> Tensor:
    """Prompts [count, 1] that say only that a text begins."""
    return torch.full((count, 1), _first_token(model, tokenizer))


@torch.no_grad()
def sample(model: Any, prompts: Tensor, length: int, seed: int, progress: bool) -> Tensor:
    """Continue prompts: [count, given] to [count, length] at temperature 1, running on through ends of text."""
    count, given = prompts.shape
    tokens = torch.nn.functional.pad(prompts, (0, length - given)).to(model.device)
    # All the randomness is drawn first, so the text does not depend on how much memory is free.
    draws = torch.rand(count, length, generator=torch.Generator().manual_seed(seed)).to(model.device)
    size, cache = _batch_size(model, length), None
    steps = [(start, position) for start in range(0, count, size) for position in range(given, length)]
    for start, position in track(steps, "Sampling text", progress):
        rows = slice(start, start + size)
        cache, seen = (None, 0) if position == given else (cache, position - 1)
        output = model(input_ids=tokens[rows, seen:position], past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, totals = output.past_key_values, output.logits[:, -1].float().softmax(-1).cumsum(-1)
        chosen = torch.searchsorted(totals, draws[rows, position, None] * totals[:, -1:])
        tokens[rows, position] = chosen[:, 0].clamp(max=totals.shape[1] - 1)
    return tokens.cpu()


def from_text(source: str, tokenizer: Any, count: int, length: int, seed: int, flag: str) -> Tensor:
    """Up to `count` of a text's windows, in random order."""
    if tokenizer is None:
        raise BlrinferError("reading text needs the model's tokenizer; pass it as tokenizer=")
    windows = windows_of(read_text(source, "train", flag), tokenizer, length)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))[:count]]


def gather(model: Any, tokenizer: Any, settings: Settings, progress: bool) -> Windows:
    on_cpu = model.device.type == "cpu"
    length = window_length(model.config, settings.seq_len, 512 if on_cpu else 1024)
    count = settings.samples or (32 if on_cpu else 128)
    held_out = max(1, min(8, count // 8))
    if settings.calibration in ("self", "none"):
        count = count if settings.calibration == "self" else 0
        windows = sample(model, bare_prompts(model, tokenizer, count + held_out), length, settings.seed, progress)
    else:
        windows = from_text(settings.calibration, tokenizer, count + held_out, length, settings.seed, "--calibration")
        needed = count + 1 if settings.samples else 2
        if len(windows) < needed:
            raise BlrinferError(
                f"{settings.calibration} fills {len(windows)} windows of {length} tokens, and {needed} are needed, "
                "one of them to hold out; give more text, or a smaller --samples or --seq-len"
            )
        count = min(count, len(windows) - 1) if settings.samples else min(count, len(windows) * 16 // 17)
    return Windows(windows[:count], windows[count:])
