"""The inputs that calibrate a model other than a language model, and those that are held out to measure it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from blrinfer.converters.settings import Settings
from blrinfer.data.images import ImageBatches, list_images
from blrinfer.errors import BlrinferError
from blrinfer.models.examples import Example, outputs_of
from blrinfer.progress import track

_DENOISING_STEPS = 8
_LATENTS_A_BATCH = 8


class Examples(NamedTuple):
    """Each is a list of batches."""

    calibration: list[Example]
    held_out: list[Example]


def _count(settings: Settings, device: torch.device) -> int:
    return settings.samples or (32 if device.type == "cpu" else 256)


def given(inputs: Example | Sequence[Example]) -> Examples:
    """Of eight batches or more, the last eighth is held out."""
    if isinstance(inputs, DataLoader | Iterator):
        raise BlrinferError(f"example_inputs takes a batch or a list of them, and was given a {type(inputs).__name__}")
    batches: list[Any] = inputs if isinstance(inputs, list) else [inputs]
    if not batches:
        raise BlrinferError("example_inputs is an empty list")
    used = len(batches) - len(batches) // 8
    return Examples(batches[:used], batches[used:])


def from_images(processor: Any, settings: Settings, device: torch.device) -> Examples:
    paths, count = list_images(settings.calibration, "--calibration"), _count(settings, device)
    if len(paths) < (needed := (settings.samples or 1) + 1):
        raise BlrinferError(f"{settings.calibration} has {len(paths)} images, and {needed} are needed, one to hold out")
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(settings.seed)).tolist()
    paths = [paths[number] for number in order]
    count = settings.samples or min(count, len(paths) * 7 // 8)
    return Examples(*(list(ImageBatches(part, processor)) for part in (paths[:count], paths[count:][:64])))


@torch.no_grad()
def denoising(model: Any, settings: Settings, device: torch.device, progress: bool) -> Examples:
    """The inputs of a diffusion transformer as it draws images of random classes, by DDIM on DiT's schedule."""
    from diffusers import DDIMScheduler

    config, generator = model.config, torch.Generator().manual_seed(settings.seed)
    scheduler = DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(_DENOISING_STEPS)

    def trajectory(size: int) -> list[Example]:
        latents = torch.randn(size, config.in_channels, config.sample_size, config.sample_size, generator=generator)
        # The class after the last is the one that guidance runs without a label.
        labels = torch.randint(config.num_embeds_ada_norm + 1, (size,), generator=generator)
        steps: list[Example] = []
        for step in scheduler.timesteps:
            steps.append({"hidden_states": latents, "timestep": step.repeat(size), "class_labels": labels})
            noise: Tensor = outputs_of(model, steps[-1])[0][:, : config.in_channels].float().cpu()
            latents = scheduler.step(noise, step, latents).prev_sample
        return steps

    images = torch.arange(-(-_count(settings, device) // _DENOISING_STEPS)).split(_LATENTS_A_BATCH)
    batches = [step for part in track(images, "Sampling", progress) for step in trajectory(len(part))]
    return Examples(batches, trajectory(1))
