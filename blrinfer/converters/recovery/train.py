"""The distillation loop."""

import math
import sys
import time
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from blrinfer.converters.calibration import Windows
from blrinfer.converters.recovery.settings import Recovery
from blrinfer.converters.recovery.state import State
from blrinfer.converters.recovery.student import Student
from blrinfer.converters.trainable import optimizer_for, schedule
from blrinfer.eval.scores import logits_of
from blrinfer.progress import say, track

_CHECKS = 8  # of the held-out divergence, in a run
SECONDS_BETWEEN_SAVES = 120.0


def _divergences(logits: Tensor, teacher: Tensor) -> Tensor:
    """Each window's KL(teacher || student), as a mean over its tokens."""
    pairs = ((side.float().log_softmax(-1) for side in pair) for pair in zip(logits, teacher, strict=True))
    return torch.stack([nn.functional.kl_div(a, b, reduction="batchmean", log_target=True) for a, b in pairs])


def _loss(logits: Tensor, teacher: Tensor) -> Tensor:
    """A scalar with the gradient of the mean divergence. Autograd would keep four float32 copies of the logits."""
    gradient = torch.empty_like(logits)
    for ours, theirs, out in zip(logits.detach(), teacher, gradient, strict=True):
        torch.sub(ours.softmax(-1, dtype=torch.float32), theirs.softmax(-1, dtype=torch.float32), out=out)
    return (logits * gradient).sum(dtype=torch.float32) / logits.shape[:2].numel()


class _Best:
    """The changes that have had the least held-out divergence so far. It is part of the training state."""

    def __init__(self, student: Student) -> None:
        self._student, self.divergence = student, math.inf
        self._changes: list[Tensor] = []

    def offer(self, divergence: float) -> None:
        if divergence < self.divergence:
            self.divergence, self._changes = (divergence, [p.detach().clone() for p in self._student.parameters()])

    def apply(self) -> None:
        for parameter, change in zip(self._student.parameters(), self._changes, strict=False):
            parameter.detach().copy_(change)

    def state_dict(self) -> dict[str, Any]:
        return {"divergence": self.divergence, "changes": self._changes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.divergence, self._changes = state["divergence"], state["changes"]


def _order(windows: int, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.cat([torch.randperm(windows, generator=generator) for _ in range(-(-count // windows))])[:count]


def distil(
    student: Student,
    teacher: Any,
    windows: Windows,
    settings: Recovery,
    start: float,
    state: State,
    accelerator: Accelerator,
) -> None:
    """Train the student, whose held-out divergence is `start`, and leave it as it was at its best."""
    steps, size, device, speaks = (settings.steps, settings.batch_size, accelerator.device, accelerator.is_main_process)
    assert steps is not None and size is not None
    # In whitened coordinates the divergence is about half the squared error.
    values = sum(layer.weight.numel() for layer in student.tiles.layers.values())
    rate = settings.rate * math.sqrt(2 * max(start, 0) / values)
    best = _Best(student)
    best.offer(sys.float_info.max)  # so that the start comes back if no check is finite
    accelerator.register_for_checkpointing(best)
    model, optimizer = accelerator.prepare(student, optimizer_for(student.tiles, rate))
    if done := state.restore():
        say(f"Going on from step {done}, as saved in {state.folder}", speaks)

    order = _order(len(windows.calibration), steps * accelerator.num_processes * size, settings.seed)
    batches = order.view(steps, accelerator.num_processes, size)[:, accelerator.process_index].to(device)
    training, saved_at = windows.calibration.to(device), time.monotonic()
    for step in track(range(done, steps), "Distilling", speaks):
        tokens = training[batches[step]]
        wanted = logits_of(teacher, tokens)
        optimizer.param_groups[0]["lr"] = rate * schedule(step, steps, warm_up=max(1, min(20, steps // 10)))
        with torch.enable_grad():
            accelerator.backward(model(tokens, partial(_loss, teacher=wanted)))
        optimizer.step()
        optimizer.zero_grad()

        if (step + 1) * _CHECKS // steps > step * _CHECKS // steps:
            parts = windows.held_out.to(device).split(size)
            found = [model(part, partial(_divergences, teacher=logits_of(teacher, part))) for part in parts]
            divergence = accelerator.reduce(torch.cat(found).mean(), "mean").item()
            best.offer(divergence)
            say(f"Step {step + 1}: held-out divergence {divergence:.4f}, from {start:.4f}", speaks)
        due = time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES
        if accelerator.num_processes > 1:  # their clocks differ, and all must save together
            due = bool(accelerator.reduce(torch.tensor(float(due), device=device)))
        if due and step + 1 < steps:
            state.save(step + 1)
            saved_at = time.monotonic()
    best.apply()
