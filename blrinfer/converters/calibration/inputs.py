"""Samples for models that read more than windows of text: passages, recordings, and images with their captions."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blrinfer.converters.calibration.data import Split, shuffled, split_text
from blrinfer.converters.config import Config
from blrinfer.data.audio import list_recordings, read_clips
from blrinfer.data.images import list_images, read_image
from blrinfer.data.text import window_length
from blrinfer.errors import BlrinferError, option
from blrinfer.models.examples import call
from blrinfer.models.generation.prompts import image_prompt
from blrinfer.models.layers import context_length

_PASSAGE_TOKENS = 512
_SHORTEST_PASSAGE = 16
_PROMPTS = ("Describe this image.", "What is in this picture? Answer in detail.", "Write a short caption for it.")

Batch = dict[str, Any]


def _passages(window: Tensor, parts: int, tokenizer: Any) -> Batch:
    """Cut a window into a batch of equally long texts, each with the special tokens that the tokenizer gives one."""
    texts = tokenizer.batch_decode(window[: len(window) // parts * parts].view(parts, -1), skip_special_tokens=True)
    length = min(len(window) // parts, *map(len, tokenizer(texts, verbose=False)["input_ids"]))
    return {"input_ids": tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")["input_ids"]}


def split_passages(config: Config, tokenizer: Any, model: Any, count: int) -> Split:
    """Return batches of a text. An encoder meets sentences as well as pages, so windows are cut in 1, 2, 4 and 8."""
    # RoBERTa and its kin have two positions that no token can take.
    default = min(_PASSAGE_TOKENS, tokenizer.model_max_length, (context_length(model.config) or 2**20) - 2)
    length = window_length(model.config, config.seq_len, default)
    # A decoder's classifier finds each text's last token by the padding token, and without one takes single texts.
    alone = getattr(model.config.get_text_config(), "pad_token_id", None) is None
    most = 1 if alone else max(1, length // _SHORTEST_PASSAGE)
    split = split_text(config, tokenizer, count, max(1, min(8, count // 8)), length)
    return Split(
        *([_passages(own, min(2 ** (n % 4), most), tokenizer) for n, own in enumerate(part)] for part in split)
    )


def _with_held_out(items: list[Any], count: int, source: str, unit: str) -> Split:
    """Take up to `count` to calibrate on, and hold out an eighth as many."""
    if len(items) < 2:
        raise BlrinferError(f"{source} has {len(items)} {unit}, and 2 are needed, one to hold out")
    count = min(count, len(items) * 8 // 9)
    return Split(items[:count], items[count:][: -(-count // 8)])


def split_audio(config: Config, extractor: Any, count: int) -> Split:
    """Return one batch for each clip of a folder's recordings."""
    paths, clips, rate = list_recordings(config.calibration, option("calibration")), [], extractor.sampling_rate
    for number in shuffled(len(paths), config.seed):
        clips += read_clips(paths[number], rate)
        if len(clips) > count * 9 // 8:
            break
    split = _with_held_out(clips, count, config.calibration, "clips")
    return Split(*([dict(extractor(clip, sampling_rate=rate, return_tensors="pt")) for clip in part] for part in split))


def split_pictures(config: Config, count: int) -> Split:
    """Return the paths of the images that a vision-language model is to describe."""
    paths = list_images(folder := str(config.images), option("images"))
    return _with_held_out([paths[number] for number in shuffled(len(paths), config.seed)], count, folder, "images")


def generated(model: Any, batch: Batch, seed: int, most: int, least: int | None = None) -> Tensor:
    """Return the tokens [batch, length] that the model samples, after any that it begins with."""
    sampling = {"do_sample": True, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": True}
    generate = partial(model.generate, **sampling, max_new_tokens=most, min_new_tokens=least, max_length=None)
    with torch.random.fork_rng(devices=[model.device] * (model.device.type == "cuda")):
        torch.manual_seed(seed)
        return call(generate, batch, model.device, model.dtype)["sequences"].cpu()


def captioned(model: Any, processor: Any, path: Path, seed: int, length: int) -> Batch:
    """Return a chat in which the model describes an image. Only the description's logits are asked for."""
    batch: Batch = image_prompt(processor, _PROMPTS[seed % len(_PROMPTS)], [read_image(path)])
    tokens, prompt = generated(model, batch, seed, length)[:, :-1], batch.pop("input_ids")
    added = tokens.shape[1] - prompt.shape[1]
    for name, value in batch.items():
        if getattr(value, "shape", None) == prompt.shape:  # such as a mask, which goes on as for the prompt's text
            batch[name] = torch.cat([value, value[:, -1:].expand(-1, added)], 1)
    return batch | {"input_ids": tokens, "logits_to_keep": added + 1}
