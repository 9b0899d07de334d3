"""vLLM 0.26's quantized products, on random codes. Each function takes a layer's height and width, and gives its call.

A call includes any rounding of the activations. Four-bit weights have a scale for each 128.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm import _custom_ops as operators
from vllm.scalar_type import scalar_types

Call = Callable[[Tensor], Tensor]
GROUP, INT4 = 128, scalar_types.uint4b8


def _bytes(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.int8, device="cuda").random_(-128, 128)


def _scales(*shape: int) -> Tensor:
    return torch.empty(shape, device="cuda").uniform_(0.5, 1.5)


def _nibbles(height: int, width: int) -> Tensor:
    return _bytes(height, width // 2).view(torch.int32).T


def marlin(height: int, width: int) -> Call:
    arguments = dict.fromkeys(("c", "b_bias", "a_scales", "global_scale", "b_zeros", "g_idx", "perm")) | {
        "b_q_weight": _bytes(width // 16, 8 * height).view(torch.int32),
        "b_scales": _scales(width // GROUP, height).bfloat16(),
        "workspace": torch.zeros(1024, dtype=torch.int32, device="cuda"),
        "b_q_type": INT4,
        "use_fp32_reduce": True,
    }
    return lambda x: operators.marlin_gemm(x, size_m=len(x), size_n=height, size_k=width, **arguments)


def machete(height: int, width: int) -> Call:
    codes = operators.machete_prepack_B(_nibbles(height, width), torch.bfloat16, INT4, torch.bfloat16)
    scales = _scales(width // GROUP, height).bfloat16()
    return lambda x: operators.machete_mm(x, codes, INT4, b_group_scales=scales, b_group_size=GROUP)


def cutlass_w4a8(height: int, width: int) -> Call:
    codes, row_scales = operators.cutlass_encode_and_reorder_int4b(_nibbles(height, width)), _scales(height)
    group_scales = operators.cutlass_pack_scale_fp8(_scales(width // GROUP, height).to(torch.float8_e4m3fn))

    def call(x: Tensor) -> Tensor:
        rounded, steps = operators.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return operators.cutlass_w4a8_mm(rounded, codes, group_scales, GROUP, row_scales, steps)

    return call


def cutlass_w8a8(height: int, width: int) -> Call:
    levels = torch.randn(height, width, device="cuda").mul_(37).clamp_(-127, 127).to(torch.int8).T
    scales = _scales(height, 1)

    def call(x: Tensor) -> Tensor:
        rounded, steps, _ = operators.scaled_int8_quant(x)
        return operators.cutlass_scaled_mm(rounded, levels, steps, scales, torch.bfloat16)

    return call


# Each with its bytes a weight.
PEERS = {"marlin": (marlin, 0.5), "machete": (machete, 0.5), "w4a8": (cutlass_w4a8, 0.5), "w8a8": (cutlass_w8a8, 1.0)}
