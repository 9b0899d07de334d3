"""A language model's forward and backward passes, replayed from a CUDA graph.

They launch tens of thousands of small kernels, and the host takes longer over that than the GPU takes to run them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from blrinfer.compat import using_attention
from blrinfer.models.generation.graphs import capture_stream

# SDPA with no mask. Under a capture transformers would build one, which rules out the fastest kernels.
_ATTENTION = "blrinfer_causal"


class ReplayedPass:
    """The gradients of a `loss` that runs these `models`, for batches of tokens of one shape."""

    def __init__(self, loss: Callable[[Tensor], Tensor], models: Sequence[Any], parameters: Sequence[Tensor]) -> None:
        self._loss, self._models, self._trained = loss, models, parameters
        self._device, self._warm = models[0].device, False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Sequence[Tensor]] | None = None
        AttentionInterface.register(_ATTENTION, AttentionInterface()["sdpa"])

    def _gradients(self, batch: Tensor) -> Sequence[Tensor]:
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(using_attention(model.config, _ATTENTION))
            return torch.autograd.grad(self._loss(batch), self._trained, materialize_grads=True)

    def _capture(self, batch: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Sequence[Tensor]]:
        graph, stream = torch.cuda.CUDAGraph(), capture_stream(self._device)
        # Kernels compile in a first pass. Its result is dropped, so that a resumed run does what an unbroken one does.
        if not self._warm:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                self._gradients(batch)
            self._warm = True
        with torch.cuda.graph(graph, stream=stream):
            return graph, batch, self._gradients(batch)

    def add_gradients(self, batch: Tensor) -> None:
        """Add to each parameter's `grad`, as a backward pass does."""
        with torch.cuda.device(self._device):
            self._captured = self._captured or self._capture(batch.to(self._device, copy=True))
            graph, tokens, gradients = self._captured
            tokens.copy_(batch)
            graph.replay()
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            # Fused Adam needs the parameter's strides, which the gradient may lack.
            parameter.grad = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).add_(gradient)

    def release(self) -> None:
        """Give up the graph's memory, which nothing else could use. The next batch captures it again."""
        self._captured = None
