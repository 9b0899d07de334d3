"""What a recovery lowers: the divergence of a model's outputs from its teacher's, on the samples of any task."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.calibration.data import Split
from blrinfer.converters.tasks import Task
from blrinfer.errors import BlrinferError
from blrinfer.eval.scores import ROWS_AT_ONCE
from blrinfer.models.examples import call, float_outputs


def _rows(*sides: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield a few rows of logits at a time, since float32 copies of them all would be large."""
    return zip(*(side.flatten(0, -2).split(ROWS_AT_ONCE) for side in sides), strict=True)


class _WithGradient(torch.autograd.Function):
    """A scalar whose gradient with respect to `values` is the given one. Its own value means nothing."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return values.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * scale, None


class Objective:
    """KL(teacher || student) for a model that predicts tokens, and half the squared error for any other.

    A *sample* is a window of tokens, or one batch of any other inputs. A *batch* is what a model is called on.
    """

    def __init__(self, task: Task, samples: Split, device: torch.device, windows_at_once: int) -> None:
        self.task, self.device, self._windows_at_once = task, device, windows_at_once
        self.training, self.held_out = samples
        self.is_text = isinstance(self.training, Tensor)
        self._has_logits = task.PREDICTS_TOKENS
        self.sample_size = self.training.shape[1] if self.is_text else 1  # a text's divergence counts for each token

    def batches(self, samples: Any, ids: Sequence[int]) -> list[Any]:
        if not self.is_text:
            return [samples[number] for number in ids]
        return list(filter(len, samples[list(ids)].split(self._windows_at_once)))

    def outputs(self, model: Any, batch: Any, dtype: torch.dtype) -> list[Tensor]:
        """Return the floating-point outputs of a model whose inputs have that type."""
        if self.is_text:
            return [model(input_ids=batch.to(self.device), use_cache=False).logits]
        # A block that runs twice would otherwise find its own keys from the first time.
        caches = getattr(getattr(model, "config", None), "use_cache", False)
        return float_outputs(call(partial(model, use_cache=False) if caches else model, batch, self.device, dtype))

    def _pairs(self, outputs: list[Tensor], wanted: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        if (ours := [list(own.shape) for own in outputs]) != (theirs := [list(own.shape) for own in wanted]):
            raise BlrinferError(f"the teacher's outputs have the shapes {theirs}, and the model's {ours}")
        pairs = list(zip(outputs, wanted, strict=True))
        return [next(pair for pair in pairs if pair[0].dim() > 1)] if self._has_logits else pairs  # after any loss

    def divergence(self, outputs: list[Tensor], wanted: list[Tensor]) -> Tensor:
        """Return the sum of the divergences of a batch's samples."""
        pairs, total = self._pairs(outputs, wanted), torch.zeros((), device=self.device)
        if not self._has_logits:
            return sum(((ours.float() - theirs.float()).square().sum() / 2 for ours, theirs in pairs), total)
        for rows in _rows(*pairs[0]):
            ours, theirs = (side.float().log_softmax(-1) for side in rows)
            total += nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)
        return total / self.sample_size

    def loss(self, outputs: list[Tensor], wanted: list[Tensor]) -> Tensor:
        """Return a scalar with the gradient of `divergence`. Autograd would keep four float32 copies of the logits.

        This keeps one in their own type, for which it may overwrite the `wanted` ones.
        """
        if not self._has_logits:
            return self.divergence(outputs, wanted)
        ((logits, target),) = self._pairs(outputs, wanted)
        gradient = target.to(logits.dtype).contiguous()
        for ours, theirs, out in _rows(logits.detach(), target, gradient):
            torch.sub(ours.softmax(-1, dtype=torch.float32), theirs.softmax(-1, dtype=torch.float32), out=out)
        return _WithGradient.apply(logits, gradient) / self.sample_size

    def probe(self, outputs: list[Tensor], number: int) -> None:
        """Run the backward pass of one training sample, with gradients whose second moment is the loss's curvature."""
        gradients = self.task.loss_gradient([own.detach() for own in outputs], self.training, number)
        # A task gives none for the outputs after its logits.
        pairs = [pair for pair in zip(outputs, gradients, strict=False) if pair[0].requires_grad]
        torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
