"""The training loop, for block-wise reconstruction and for distillation alike."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.context import Run

SECONDS_BETWEEN_SAVES = 120.0
_STATE = "fit-state"


class Trainable(nn.Module, ABC):
    """Changes to some layers, which start at zero. Calling it gives the layers' weights [out, in], by name."""

    @abstractmethod
    def write_back(self) -> None:
        """Put the changes into the layers that they came from. That ends the training."""


class Schedule(NamedTuple):
    """The learning rate rises for `warm_up` steps, and falls in a straight line from `rate` to zero."""

    batches: Sequence[list[int]]  # each step's samples, over all processes
    rate: float
    warm_up: int
    validations: int = 1
    name: str | None = None  # a long run has one. It shows progress, and saves its state to resume from
    scale_gradients: bool = False  # as float16 needs


def epochs(samples: int, count: int, seed: int) -> list[Tensor]:
    """Return that many random orders of the samples."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randperm(samples, generator=generator) for _ in range(count)]


def train(
    run: Run, tiles: Trainable, loss: Callable[[list[int]], Tensor], validate: Callable[[], float], plan: Schedule
) -> bool:
    """Train the tiles with Adam, and write back those with the least validation loss. Return whether it ever fell.

    `loss` returns this process's part of a batch's loss. The processes add their gradients.
    """
    changes, steps = [change for change in tiles.parameters() if change.numel()], len(plan.batches)
    # Adam gets no floor under the gradients' size: in whitened coordinates they have no usual one.
    optimizer = torch.optim.Adam(changes, plan.rate, betas=(0.9, 0.98), eps=1e-30, fused=True)
    scaler = torch.amp.GradScaler(run.device.type, enabled=plan.scale_gradients)
    parts: list[Any] = [tiles, optimizer, scaler]
    start = least = validate()
    done, best, saved_at = 0, list[Tensor](), time.monotonic()
    if plan.name and run.scratch.done(_STATE):
        done, least, best, states = run.scratch.load(_STATE)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        run.say(f"Going on from step {done}, as saved in {run.scratch.folder}")

    for step in run.track(range(done, steps), plan.name) if plan.name else range(steps):
        optimizer.param_groups[0]["lr"] = plan.rate * min(1, (step + 1) / plan.warm_up) * (1 - step / steps)
        with torch.enable_grad():
            scaler.scale(loss(plan.batches[step])).backward()
        for change in changes:
            change.grad = run.processes.all_reduce(torch.zeros_like(change) if change.grad is None else change.grad)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if (step + 1) * plan.validations // steps > step * plan.validations // steps:
            if (found := validate()) < least:
                least, best = found, [change.detach().clone() for change in changes if step + 1 < steps]
            if plan.name:
                run.say(f"Step {step + 1}: held-out divergence {found:.4f}, from {start:.4f}")
        # The processes' clocks differ, and all must save together.
        due = step + 1 == steps or time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES
        if plan.name and any(run.processes.all_gather(due)):
            run.scratch.save(_STATE, (step + 1, least, best, [part.state_dict() for part in parts]))
            saved_at = time.monotonic()

    if improved := least < start:
        for change, kept in zip(changes, best, strict=False):
            change.detach().copy_(kept)
        tiles.write_back()
    return improved
