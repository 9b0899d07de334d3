"""The adapter for blocks that take more than the hidden state: the tokens, or what an earlier block worked out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.models.adapter.blockwise import NOT_CHAINED, Ids, ModelAdapter, Samples, Stream, split_call
from blrinfer.models.examples import map_tensors
from blrinfer.models.memory import HOST
from blrinfer.models.tracing import Stop


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class RecordingAdapter(ModelAdapter):
    """Runs the source once on each sample, and records on the host what each block is given beside the hidden state.

    That covers Gemma's per-layer embeddings and shared keys, and T5's position bias. They keep the source's values
    while blocks are compressed, so no drift and no gradient passes through them. Samples run one at a time.
    """

    def _prepare(self) -> None:
        self.batch_size, self._joins_samples = 1, False
        self._added: dict[tuple[int, int], Tensor] = {}  # by sample and block, what the model adds to its output
        self._first: list[Tensor] = []
        super()._prepare()

    def _key(self, ids: Ids) -> int:
        return ids[0]

    def _keeper(self) -> Callable[[Tensor], Tensor]:
        """Return a function that takes one pass's tensors to the host. Those that equal the first pass's are shared."""
        kept, is_first = dict[int, tuple[Tensor, Tensor]](), not self._first

        def keep(tensor: Tensor) -> Tensor:
            if id(tensor) not in kept:
                own, earlier = tensor.to(HOST), self._first[len(kept) : len(kept) + 1]
                same = earlier and earlier[0].dtype == own.dtype and earlier[0].equal(own)
                kept[id(tensor)] = tensor, earlier[0] if same else own  # while the original lives, its id is its own
                self._first += [own] * is_first
            return kept[id(tensor)][1]

        return keep

    @torch.no_grad()
    def _record(self, ids: Ids) -> Tensor:
        """Record one sample's arguments unless they are known, and return the first block's input."""
        calls, states, keep, blocks = list[Any](), list[Tensor](), self._keeper(), self._blocks()

        def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            hidden, args, kwargs = split_call(args, kwargs)
            if len(calls) == len(blocks) or block is not blocks[len(calls)]:
                raise BlrinferError(NOT_CHAINED)
            if not calls:
                states.append(hidden.clone())
            elif not hidden.equal(output := states.pop()):
                # Some models add an image's features to its tokens between blocks, and leave the other tokens alone.
                if hidden.shape != output.shape or (hidden != output).any(-1).all():
                    raise BlrinferError(NOT_CHAINED)
                self._added[ids[0], self.indices[len(calls) - 1]] = (hidden - output).to(HOST)
            if ids[0] in self._arguments:
                raise Stop
            calls.append(map_tensors((args, kwargs), keep))

        with ExitStack() as hooks, suppress(Stop):
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(lambda *call: states.append(_hidden(call[2]).clone())))
            self.call(self.model, ids)
        if len(self._arguments.setdefault(ids[0], calls)) != len(blocks):
            raise BlrinferError(NOT_CHAINED)
        return states[0].to(self._dtype)

    def _around_blocks(self, ids: Ids, last: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The blocks run too, since the model may use more of them than the last one's hidden state."""
        if last is None:
            return self._record(ids), []

        def replace(_: nn.Module, __: Any, output: Any) -> Any:
            hidden = last.to(_hidden(output).device, _hidden(output).dtype, copy=True)
            return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

        with self._blocks()[-1].register_forward_hook(replace):
            return last, self.call(self.model, ids)

    def _arguments_of(self, index: int, ids: Ids) -> Any:
        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self._dtype if tensor.is_floating_point() else None)

        return map_tensors(super()._arguments_of(index, ids), placed)

    def run(self, index: int, block: Callable[..., Any], ids: Ids, hidden: Tensor) -> Tensor:
        output = super().run(index, block, ids, hidden)
        return output if (added := self._added.get((ids[0], index))) is None else output + added.to(output)

    def _record_all(self) -> None:
        for number in set(range(len(self.samples))) - self._arguments.keys():
            self._record([number])

    @contextmanager
    def without_embeddings(self) -> Iterator[None]:
        self._record_all()  # which a run that resumes has not done
        with super().without_embeddings():
            yield

    def through_blocks(self, samples: Samples) -> Stream:
        self._arguments.clear()
        self._added.clear()
        return super().through_blocks(samples)
