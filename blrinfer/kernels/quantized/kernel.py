"""Two passes that a long input pays for: unpacking a whole factor, and rounding a stage's source to fp8."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.formats.codecs import Codec, Tensors
from blrinfer.kernels.launch import Launcher, Variant
from blrinfer.kernels.quantized.codes import code_constants, levels

RUN = 64  # values that share a scale, at the least
_RUNS = 64  # of one program


@triton.jit(do_not_specialize=["runs"])
def unpack_factor(
    codes: tl.tensor,
    scales: tl.tensor,
    target: tl.tensor,
    runs: tl.int32,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    run = (tl.program_id(0) * RUNS + tl.arange(0, RUNS)).to(tl.int64)[:, None]
    dtype: tl.constexpr = target.dtype.element_ty
    BYTES: tl.constexpr = RUN * BITS // 8
    stored = tl.load(codes + run * BYTES + tl.arange(0, BYTES)[None, :], mask=run < runs)
    values = levels(stored, dtype, BITS, FLOATING, False)
    if BITS == 4:
        values = tl.interleave(values, levels(stored, dtype, BITS, FLOATING, True))
    if GROUP is None:
        values *= tl.load(scales)
    else:
        values *= tl.load(scales + run * RUN // GROUP, mask=run < runs)
    tl.store(target + run * RUN + tl.arange(0, RUN)[None, :], values, mask=run < runs)


class Unpacker:
    def __init__(self, codec: Codec, shape: tuple[int, ...], variant: Variant) -> None:
        self._launcher = Launcher(unpack_factor, code_constants(codec) | {"RUNS": _RUNS, "RUN": RUN}, {}, variant)
        self._shape, self._runs = shape, -(-math.prod(shape) // RUN)

    def __call__(self, stored: Tensors) -> Tensor:
        """Return the factor's values. A flat one keeps the padding of its last run, which saves making a view."""
        target, shape = stored[1].new_empty(self._runs * RUN), self._shape
        self._launcher(-(-self._runs // _RUNS), target.get_device(), *stored, target, self._runs)
        return target if len(shape) == 1 else target[: math.prod(shape)].view(shape)


@triton.jit(do_not_specialize=["chunks"])
def round_to_fp8(
    source: tl.tensor,
    factor_scale: tl.tensor,
    next_factor_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    next_scales: tl.tensor,
    chunks: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Round one token of 64 * `chunks` values. A stage multiplies its sums by `scales`, the next by `next_scales`."""
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    places, inside = token.to(tl.int64) * chunks * 64 + columns, columns < chunks * 64
    gdc_wait()
    gdc_launch_dependents()
    values = tl.load(source + places, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 448
    values *= 1 / scale
    tl.store(codes + places, values.to(tl.float8e4nv), mask=inside)
    scale *= tl.load(factor_scale).to(tl.float32)
    if next_scales is None:
        tl.store(scales + token, scale)
    else:
        # Over this total a sum is a weighted mean of the factor's levels, so it fits in fp8 as they do.
        total = tl.maximum(tl.sum(tl.abs(values)), 1.0)
        tl.store(scales + token, 1 / total)
        tl.store(next_scales + token, scale * total * tl.load(next_factor_scale).to(tl.float32))


class Rounder:
    """The pass that rounds each token to fp8. It needs Hopper."""

    def __init__(self, width: int, variant: Variant, stages: int = 1) -> None:
        block = triton.next_power_of_2(width)
        options = {"num_warps": min(16, max(4, block // 2048)), "launch_pdl": True}
        self._launcher, self._width = Launcher(round_to_fp8, {"BLOCK": block}, options, (variant, stages)), width

    def __call__(self, source: Tensor, *factor_scales: Tensor) -> tuple[Tensor, ...]:
        """Return the codes, viewed as the source's type, and the tokens' scales for each stage, from its factor's."""
        tokens, unused = source.numel() // self._width, [None] * (2 - len(factor_scales))
        codes = source.new_empty(source.numel(), dtype=torch.float8_e4m3fn)
        scales = [source.new_empty(tokens, dtype=torch.float32) for _ in factor_scales]
        arguments = (source, *factor_scales, *unused, codes, *scales, *unused, self._width // 64)
        self._launcher(tokens, source.get_device(), *arguments)
        return codes.view(source.dtype), *scales
