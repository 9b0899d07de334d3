"""Correcting for drift: a layer gets inputs that compression has already changed, and can undo part of that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner, watching
from blrinfer.converters.statistics import accumulate, moment
from blrinfer.converters.whitening import cholesky, damped
from blrinfer.models.adapter import Stop


class Streams(NamedTuple):
    """Hidden states at one block, each [windows, length, hidden]."""

    dense_input: Tensor
    dense_output: Tensor
    input: Tensor  # what the compressed blocks before this one give


def _observe(
    runner: Runner, index: int, block: nn.Module, hidden: Tensor, names: Sequence[str], to_the_end: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The input that the named layers share, and their outputs; or, with `to_the_end`, the block's for them."""
    inputs, outputs = [], {}

    def note(name: str, x: Tensor, y: Tensor) -> None:
        inputs.append(x.reshape(*hidden.shape[:2], -1))
        outputs[name] = y.reshape(*hidden.shape[:2], -1)
        if len(outputs) == len(names) and not to_the_end:
            raise Stop

    with watching({name: block.get_submodule(name) for name in names}, note):
        outputs[names[0]] = runner.run(index, block, hidden)
    return inputs[0], outputs


def drift_moments(
    runner: Runner,
    index: int,
    blocks: tuple[nn.Module, nn.Module],
    streams: Streams,
    names: Sequence[str],
    residual: bool,
) -> tuple[Tensor, dict[str, Tensor]]:
    """H of the inputs that the layers really get, and each layer's mean of (output error) x (input), [out, in].

    `blocks` are the dense block and the one being compressed. A `residual` layer writes straight into the
    block's output, so it takes on the error of that whole output, the part that bypasses it included.
    """
    dense, block = blocks
    sums: dict[str, Tensor] = {}
    for dense_input, dense_output, hidden in runner.batches(*streams):
        x, outputs = _observe(runner, index, block, hidden, names, residual)
        wanted = {names[0]: dense_output} if residual else _observe(runner, index, dense, dense_input, names, False)[1]
        x = x.to(runner.scratch_dtype)
        accumulate(sums, "", moment(x, x, runner.scratch_dtype))
        for name in names:
            accumulate(sums, name, moment(wanted[name] - outputs[name], x, runner.scratch_dtype))
    runner.average(sums.values(), streams.input)
    return sums.pop(""), sums


def corrected(weight: Tensor, inputs: Tensor, error: Tensor, damping: float) -> Tensor:
    """The weight that best gives the wanted outputs from the real inputs: a ridge step from the dense one."""
    return weight + torch.cholesky_solve(error.double().T, cholesky(damped(inputs, damping))).T.float()
