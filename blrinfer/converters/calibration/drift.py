"""Drift correction: a layer gets inputs that compression has already changed, and aims at the dense model's outputs.

This is the asymmetric calibration of GPTAQ (Li et al., 2025, arXiv:2504.02692), solved in one ridge step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.calibration.statistics import add_moment, add_prior, row_scales, scaled
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.whitening import damped, solve
from blrinfer.models.adapter import Stream
from blrinfer.models.layers import shape_of
from blrinfer.models.tracing import Stop, watching

_USUAL_SHARE = 0.9  # of a window's tokens, at the least, are no outliers


class Streams(NamedTuple):
    """The hidden states at one block."""

    dense_input: Stream
    dense_output: Stream
    input: Stream  # what the compressed blocks before this one give
    gradient: Stream  # of the loss, at the dense output


def token_weights(run: Conversion, errors: Tensor) -> Tensor:
    """Return weights [samples, tokens, 1] for errors [samples, tokens, channels], as in robust regression.

    A few tokens carry massive activations, whose errors are hundreds of times the usual and cost the model almost
    nothing. Least squares would chase them, and add errors to all other tokens in the same, sensitive, direction. So
    no token's weighted squared error exceeds a bound, which its own window sets.

    Text is weighted only under a size in bytes: with rank alone, the weights have measured no better. An image
    classifier's patches always are, and other models' tokens never.
    """
    if not (run.config.method.gradient_share or (run.adapter.is_text and run.config.counts_bytes)):
        return errors.new_ones(())
    squares = errors.detach().norm(dim=-1, dtype=torch.float32).square().reshape(len(errors), -1)
    bound = run.config.method.outlier_ratio**2 * squares.sort().values[:, int(_USUAL_SHARE * squares.shape[1]), None]
    return torch.where(squares > bound, bound / squares, 1).view(*errors.shape[:-1], 1)


def drift_moments(
    run: Conversion, index: int, blocks: Sequence[nn.Module], streams: Streams, names: Sequence[str], residual: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the Hessian of the inputs that some layers really get, and each one's mean of error times input.

    `blocks` are the dense block and the one being compressed. A `residual` layer writes straight into the block's
    output, so it takes on the error of that whole output, the part that bypasses it included.
    """

    def observe(block: nn.Module, ids: range, hidden: Tensor) -> dict[str, Tensor]:
        """Return the layers' outputs by name, and their input under an empty name."""
        seen: dict[str, Tensor] = {}

        def note(name: str, x: Tensor, y: Tensor) -> None:
            seen[""], seen[name] = x.to(run.compute_dtype, copy=True), y.clone()  # the model may change either
            if len(seen) > len(names) and not residual:
                raise Stop

        with watching({name: block.get_submodule(name) for name in names}, note):
            output = run.adapter.run(index, block, ids, hidden)
            seen |= {name: output.reshape(seen[name].shape) for name in names if residual and name in seen}
        return seen

    shapes, rows = {name: shape_of(blocks[1].get_submodule(name)) for name in names}, 0
    sums = {name: torch.zeros(shape, device=run.device) for name, shape in shapes.items()}
    hessian = torch.zeros(2 * [shapes[names[0]][1]], device=run.device)
    for ids, dense_input, dense_output, hidden in run.adapter.batches(*streams[:3]):
        ours, scales = observe(blocks[1], ids, hidden), row_scales(run, streams.gradient, ids)
        wanted = {names[0]: dense_output} if residual else observe(blocks[0], ids, dense_input)
        # Rows that a model routes by their values may differ between the two, and then cannot be paired.
        if all(name in ours and name in wanted and ours[name].numel() == wanted[name].numel() for name in names):
            add_moment(hessian, x := scaled(ours[""], scales), x, run.compute_dtype)
            x = scaled(x, scales)
            rows += x.shape[:-1].numel()
            for name in names:
                errors = (wanted[name].reshape(ours[name].shape) - ours[name]).reshape(len(ids), -1, len(sums[name]))
                add_moment(sums[name], errors.mul_(token_weights(run, errors)), x, run.compute_dtype)
    rows = max(1, sum(run.processes.all_gather(rows)))
    for total in (hessian, *sums.values()):
        run.processes.all_reduce(total).div_(rows)
    return add_prior(hessian, run.config_for(rows).method.hessian_prior), sums


def corrected(weight: Tensor, hessian: Tensor, error: Tensor, damping: float) -> Tensor:
    """Return the weight [out, in] that best gives the wanted outputs from the real inputs."""
    return weight + solve(damped(hessian, damping), error.T).T
