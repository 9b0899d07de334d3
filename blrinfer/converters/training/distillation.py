"""End-to-end distillation: all of a student's changes are trained at once, to bring its outputs to the teacher's."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from blrinfer.converters.config import RecoveryConfig
from blrinfer.converters.training.loop import Schedule, epochs, train
from blrinfer.converters.training.objective import Objective
from blrinfer.converters.training.replay import ReplayedPass
from blrinfer.converters.training.students import Student
from blrinfer.models.adapter import ModelAdapter, require_blockwise
from blrinfer.models.devices import running_dtype
from blrinfer.models.generation.graphs import known_to_replay
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel

_VALIDATIONS = 8
_AHEAD_BYTES = 2**28  # of hidden states on the host


class Teacher:
    """The dense model. Unless it is `resident`, its blocks are read in turn, for many steps' windows at once."""

    def __init__(self, source: StreamedModel, objective: Objective, resident: bool, at_once: int) -> None:
        """Its blocks take `at_once` windows. That must divide each batch's size, or resuming would regroup them."""
        self._objective, self._dtype = objective, running_dtype(source.dtype, objective.device) or source.dtype
        ahead = not resident and objective.is_text and require_blockwise(source, objective.device) is ModelAdapter
        self._model = None if ahead else source.on(objective.device, resident * len(source.blocks))
        self.resident_model = self._model if resident else None
        if ahead:
            self._adapter = ModelAdapter(source, objective.device, objective.training[:1], at_once, HOST)

    @torch.no_grad()
    def outputs(self, batches: Iterable[Any]) -> Iterator[list[Tensor]]:
        """Yield the outputs for each batch."""
        if self._model is not None:
            yield from (self._objective.outputs(self._model, batch, self._dtype) for batch in batches)
            return
        adapter, batches = self._adapter, iter(batches)
        for first in batches:
            count = _AHEAD_BYTES // (first.numel() * adapter.hidden_size * self._dtype.itemsize)
            windows = torch.cat(ahead := [first, *islice(batches, count)])
            stream = adapter.through_blocks(windows)
            for ids in torch.arange(len(windows)).split(list(map(len, ahead))):
                adapter.samples = windows  # a validation may have run in between
                yield adapter.outputs(ids.tolist(), adapter.load(stream, ids.tolist()))


def _can_replay(student: Student, teacher: Teacher, batches: list[Any]) -> bool:
    """Return whether one CUDA graph can run both models on each of a step's batches."""
    if not student.objective.is_text or teacher.resident_model is None or len(set(map(len, batches))) > 1:
        return False
    known = all(known_to_replay(own, batches[0].shape[1]) for own in (student.model, teacher.resident_model))
    return known and student.dtype != torch.float16  # whose loss has a scale that changes


def distil(student: Student, teacher: Teacher, config: RecoveryConfig) -> bool:
    """Train the student, and return whether its held-out divergence fell."""
    assert config.steps and config.batch_size
    run, objective, size = student.run, student.objective, config.batch_size * student.run.processes.size
    count = len(objective.training)
    order = torch.cat(epochs(count, -(-config.steps * size // count), config.seed))[: config.steps * size]
    steps = [objective.batches(objective.training, run.processes.shard(ids)) for ids in order.view(-1, size).tolist()]
    targets: list[Iterator[list[Tensor]]] = []

    def loss(wanted: list[Tensor], batch: Any) -> Tensor:
        return objective.loss(student.outputs(batch), wanted) / size

    replayed = None
    if _can_replay(student, teacher, steps[0]):
        models, changes = [student.model, teacher.resident_model], list(student.changes.parameters())
        replayed = ReplayedPass(lambda batch: loss(next(teacher.outputs([batch])), batch), models, changes)

    def losses(step: int) -> Iterator[Tensor]:
        if not targets:  # this is the step that the run starts or resumes at
            targets.append(teacher.outputs(batch for batches in steps[step:] for batch in batches))
        for batch in steps[step]:
            if replayed:
                replayed.add_gradients(batch)
            else:
                yield loss(next(targets[0]), batch)

    def validate() -> float:
        if replayed:
            replayed.release()
        batches = objective.batches(objective.held_out, run.processes.shard(range(len(objective.held_out))))
        wanted, total = teacher.outputs(batches), torch.zeros((), device=run.device)
        for batch in batches:
            total += objective.divergence(student.outputs(batch), next(wanted))
        return run.processes.all_reduce(total).item() / len(objective.held_out)

    start, scaled = validate(), student.dtype == torch.float16
    rate, warm_up = config.rate * student.step_size(start), max(1, min(20, config.steps // 10))
    plan = Schedule(range(config.steps), rate, warm_up, _VALIDATIONS, "Distilling", scaled, start, normalize=True)
    return train(run, student.changes, losses, validate, plan)
