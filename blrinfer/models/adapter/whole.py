"""The adapter of last resort, which runs the whole model for every step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.models.adapter.blockwise import Ids, ModelAdapter, Stream
from blrinfer.models.streaming import StreamedModel


class WholeModelAdapter(ModelAdapter):
    """Presents a model that cannot run a block at a time as one block. Its hidden state is its outputs, as a column."""

    def _prepare(self) -> None:
        """There are no parts around the one block."""
        self.indices = range(self.indices.start, self.indices.start + 1)

    def path(self, index: int) -> str:
        return ""

    def block(self, index: int, model: StreamedModel | None = None) -> nn.Module:
        return (model or self.source).on(self.device, len(self.source.blocks), self._dtype).requires_grad_(False)

    def embed(self) -> Stream:
        return [torch.zeros(1, 1, device=self.home)] * len(self.samples)

    def run(self, index: int, block: Callable[..., Any], ids: Ids, hidden: Tensor) -> Tensor:
        if not (outputs := self.call(block, ids)):
            raise BlrinferError("the module returns no floating-point tensor, so its error cannot be measured")
        self._arguments[self._key(ids)] = [output.shape for output in outputs]
        return torch.cat([output.flatten().float() for output in outputs])[:, None]

    def outputs(self, ids: Ids, hidden: Tensor) -> list[Tensor]:
        shapes = self._arguments[self._key(ids)]
        return list(map(Tensor.view, hidden.split([shape.numel() for shape in shapes]), shapes))
