"""`x @ W.T + bias` for a weight of any structure and codec."""

from typing import Any

import torch
from torch import Tensor

from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.quantized import STORAGES, Codes
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.weight import Weight, parse_key
from blrinfer.kernels.blast.linear import backend_for, blast_linear
from blrinfer.kernels.dispatch import plan_for
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.linear import tlr_linear
from blrinfer.kernels.quantized.dispatch import key_of, quantized_plan_for
from blrinfer.kernels.quantized.linear import quantized_linear

_keys: dict[str, str] = {}


def _plan(key: str) -> Any:
    layout, codec = parse_key(key)
    if not isinstance(layout, TLRLayout):
        return None
    if codec.name not in STORAGES:
        _keys[key] = layout.key
        return plan_for(layout.key)
    _keys[key] = key_of(layout, STORAGES[codec.name]) if codec.quantized else layout.key
    return (quantized_plan_for if codec.quantized else plan_for)(_keys[key])


def new_table(key: str) -> Tensor:
    return plan.new_table("cpu") if (plan := _plan(key)) else torch.empty(0, device="cpu")


def kernel_names(key: str, tokens: int, device: torch.device, dtype: torch.dtype, bias: bool) -> tuple[str, ...]:
    if isinstance(layout := parse_key(key)[0], BlastLayout):
        return (f"blast-{backend_for(layout, Variant(device, dtype, bias))}",) * 2
    return (plan := _plan(key)).route(min(tokens, plan.run_length(dtype.itemsize)), device, dtype, bias).names


def linear(x: Tensor, tensors: list[Tensor], bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    if len(tensors) == 3:
        return blast_linear(x, tensors[0], tensors[1], tensors[2], bias)
    if key not in _keys:
        _plan(key)
    if _keys[key][0] == "{" and len(tensors) > 2:
        tensors = Weight.from_tensors(*parse_key(key), tensors).factors()
    if len(tensors) == 2:
        return tlr_linear(x, tensors[0], tensors[1], bias, table, _keys[key])
    return quantized_linear(x, Codes(*tensors[:2]), Codes(*tensors[2:]), bias, table, _keys[key])
