"""The samples that a run works on: text or latents that the model generates, a user's text, or a user's images."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.converters.calibration.sampling import bare_prompts, sample
from blrinfer.converters.config import Config, RecoveryConfig
from blrinfer.converters.context import Run
from blrinfer.data.images import ImageBatches, list_images
from blrinfer.data.text import leading_bos, read_windows
from blrinfer.errors import BlrinferError, option
from blrinfer.models.examples import Example, outputs_of

_POOL = 4  # windows of a text to choose from, for each that is needed
_DENOISING_STEPS = 8
_LATENTS_A_BATCH = 8
_RECOVERY_HELD_OUT = 16
# Continuations of a text come in pieces, several to a window. A cache has room for more short ones at once, they
# stay nearer to the text, and the text itself supplies long contexts.
_PIECE_TOKENS = 256
_SEED_OFFSET = 2**32  # keeps a recovery's text apart from what `compress` sampled under the same seed


class Split(NamedTuple):
    """Each part is windows of tokens [windows, length], or a list of batches. Held-out ones only measure the result."""

    calibration: Any
    held_out: Any


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _text_windows(source: str, tokenizer: Any, enough: int, length: int, seed: int, keyword: str) -> Tensor:
    """Return a text's windows in random order. Of a long text, only as much is read as gives `enough`."""
    if tokenizer is None:
        raise BlrinferError("reading text needs the model's tokenizer; pass it as tokenizer=")
    windows = read_windows(source, "train", option(keyword), tokenizer, length, enough).windows
    return windows[shuffled(len(windows), seed)]


def split_text(config: Config, tokenizer: Any, count: int, held_out: int, length: int) -> Split:
    windows = _text_windows(config.calibration, tokenizer, _POOL * count, length, config.seed, "calibration")
    if len(windows := windows[: count + held_out]) < (needed := count + 1 if config.samples else 2):
        raise BlrinferError(
            f"{config.calibration} fills {len(windows)} windows of {length} tokens, and {needed} are needed, one of "
            f"them to hold out; give more text, or a smaller {option('samples')} or {option('seq_len')}"
        )
    count = min(count, len(windows) - 1 if config.samples else len(windows) * 16 // 17)
    return Split(windows[:count], windows[count:])


def split_images(config: Config, processor: Any, count: int) -> Split:
    """Return batches of a folder's images. If more samples are asked for than it has, random crops make up the rest."""
    if len(paths := list_images(config.calibration, option("calibration"))) < 2:
        raise BlrinferError(f"{config.calibration} has {len(paths)} images, and 2 are needed, one to hold out")
    paths = [paths[n] for n in shuffled(len(paths), config.seed)]
    used = config.samples if config.samples and config.samples < len(paths) else min(count, len(paths) * 7 // 8)
    calibration = ImageBatches(paths[:used], processor, config.samples or 0, config.seed)
    return Split(list(calibration), list(ImageBatches(paths[used:][:64], processor)))


def denoising_inputs(run: Run, model: Any, count: int, seed: int) -> Split:
    """Return the inputs of a diffusion transformer as it draws images of random classes, by DDIM on DiT's schedule."""
    from diffusers import DDIMScheduler

    config, generator = model.config, torch.Generator().manual_seed(seed)
    scheduler = DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(_DENOISING_STEPS)

    def trajectory(size: int) -> list[Example]:
        latents = torch.randn(size, config.in_channels, config.sample_size, config.sample_size, generator=generator)
        # The class after the last is the one that guidance runs without a label.
        labels = torch.randint(config.num_embeds_ada_norm + 1, (size,), generator=generator)
        steps: list[Example] = []
        for step in scheduler.timesteps:
            steps.append({"hidden_states": latents, "timestep": step.repeat(size), "class_labels": labels})
            noise = outputs_of(model, steps[-1])[0][:, : config.in_channels].float().cpu()
            latents = scheduler.step(noise, step, latents).prev_sample
        return steps

    images = torch.arange(-(-count // _DENOISING_STEPS)).split(_LATENTS_A_BATCH)
    return Split([step for part in run.track(images, "Sampling") for step in trajectory(len(part))], trajectory(1))


def recovery_windows(run: Run, teacher: Any, tokenizer: Any, config: RecoveryConfig, length: int, wanted: int) -> Split:
    """Return a recovery's windows. By default the teacher samples what the user's text lacks of `wanted`.

    It continues short excerpts of that text, so that what it writes is of the same kind.
    """
    if config.text == "self":
        held_out = max(1, min(_RECOVERY_HELD_OUT, (count := config.samples or wanted) // 8))
        own, pieces = torch.empty(0, length, dtype=torch.long), 1
        prompts = bare_prompts(teacher, tokenizer, held_out + count)
    else:
        # `compress` calibrates on the start of this order, and the model is too good there. So hold out its end.
        most = 2 * wanted + _RECOVERY_HELD_OUT
        own = _text_windows(config.text, tokenizer, most, length, config.seed, "text").flip(0)
        if len(own) < 2:
            raise BlrinferError(
                f"{config.text} fills one window of {length} tokens, and another is needed to hold out; "
                f"give more text or a smaller {option('seq_len')}"
            )
        held_out, pieces = max(1, min(_RECOVERY_HELD_OUT, len(own) // 16)), -(-length // _PIECE_TOKENS)
        count = max(0, wanted - len(own) + held_out) if config.samples is None else config.samples
        bos = leading_bos(tokenizer)
        excerpts = own[held_out:, len(bos) :].flatten().unfold(0, max(1, length // pieces // 4), 1)
        generator = torch.Generator().manual_seed(config.seed)
        prompts = excerpts[torch.randint(len(excerpts), (count * pieces,), generator=generator)]
        prompts[:, : len(bos)] = torch.tensor(bos, dtype=torch.long)
    if len(prompts):
        sampled = sample(run, teacher, prompts, -(-length // pieces), config.seed + _SEED_OFFSET)
        own = torch.cat([own, sampled.view(len(prompts) // pieces, -1)[:, :length]])
    return Split(own[held_out:], own[:held_out])
