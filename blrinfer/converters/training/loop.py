"""The training loop, for block-wise reconstruction and for distillation alike."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.context import Run

SECONDS_BETWEEN_SAVES = 120.0
STATE = "fit-state"  # the step of the scratch folder that a long run resumes from


class Trainable(nn.Module, ABC):
    """Changes to a model, which start at zero. Those of whole layers give their weights [out, in] when called."""

    @abstractmethod
    def write_back(self) -> None:
        """Put the changes into the layers that they came from. That ends the training."""


class Schedule(NamedTuple):
    """The learning rate rises for `warm_up` steps, and falls in a straight line from `rate` to zero."""

    batches: Sequence[Any]  # what each step's loss is called on, such as its samples over all processes
    rate: float
    warm_up: int
    validations: int = 1
    name: str | None = None  # a long run has one. It shows progress, and saves its state to resume from
    scale_gradients: bool = False  # as float16 needs
    start: float | None = None  # the validation loss before training, if it is known
    normalize: bool = False  # each step's gradient, so that a rare huge one does not stall Adam for many steps


def epochs(samples: int, count: int, seed: int) -> list[Tensor]:
    """Return that many random orders of the samples."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randperm(samples, generator=generator) for _ in range(count)]


def _normalize(gradients: list[Any]) -> None:
    """Give the gradients a norm of 1 in all. Any that are not finite stay so."""
    factor = nn.utils.get_total_norm(gradients).reciprocal().nan_to_num(1, 1)
    for gradient in gradients:
        gradient.mul_(factor)


def train(
    run: Run,
    tiles: Trainable,
    loss: Callable[[Any], Tensor | Iterable[Tensor]],
    validate: Callable[[], float],
    plan: Schedule,
) -> bool:
    """Train the tiles with Adam, and write back those with the least validation loss. Return whether it ever fell.

    `loss` returns this process's part of a batch's loss, whole or as terms that are computed one after another. It
    may instead add to the gradients itself, and give no terms. The processes add their gradients.
    """
    changes, steps = [change for change in tiles.parameters() if change.numel()], len(plan.batches)
    # Adam gets no floor under the gradients' size: in whitened coordinates they have no usual one.
    optimizer = torch.optim.Adam(changes, plan.rate, betas=(0.9, 0.98), eps=1e-30, fused=True)
    scaler = torch.amp.GradScaler(run.device.type, enabled=plan.scale_gradients)
    parts: list[Any] = [tiles, optimizer, scaler]
    start = least = validate() if plan.start is None else plan.start
    done, best, saved_at = 0, list[Tensor](), time.monotonic()
    if plan.name and run.scratch.done(STATE):
        done, least, best, states = run.scratch.load(STATE)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        run.say(f"Going on from step {done}, as saved in {run.scratch.folder}")

    for step in run.track(range(done, steps), plan.name) if plan.name else range(steps):
        optimizer.param_groups[0]["lr"] = plan.rate * min(1, (step + 1) / plan.warm_up) * (1 - step / steps)
        with torch.enable_grad():
            terms = loss(plan.batches[step])
            for term in [terms] if isinstance(terms, Tensor) else terms:
                scaler.scale(term).backward()
        for change in changes:
            change.grad = run.processes.all_reduce(torch.zeros_like(change) if change.grad is None else change.grad)
        if plan.normalize:
            scaler.unscale_(optimizer)
            _normalize([change.grad for change in changes])
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if (step + 1) * plan.validations // steps > step * plan.validations // steps:
            if (found := validate()) < least:
                least, best = found, [change.detach().clone() for change in changes if step + 1 < steps]
            if plan.name:
                run.say(f"Step {step + 1}: held-out divergence {found:.4g}, from {start:.4g}")
        # The processes' clocks differ, and all must save together.
        due = step + 1 == steps or time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES
        if plan.name and any(run.processes.all_gather(due)):
            run.scratch.save(STATE, (step + 1, least, best, [part.state_dict() for part in parts]))
            saved_at = time.monotonic()

    if improved := least < start:
        for change, kept in zip(changes, best, strict=False):
            change.detach().copy_(kept)
        tiles.write_back()
    return improved
