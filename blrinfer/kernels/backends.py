"""The back ends that BLRINFER_BACKEND can name, and the hardware that each needs."""

import os
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from blrinfer.errors import BlrinferError

# The families of kernels that each back end allows. "hopper" is Triton on that card alone.
BACKENDS = {
    "auto": ("hopper", "triton", "torch"),
    "triton": ("hopper", "triton"),
    "triton-portable": ("triton",),
    "cublas": ("cublas",),
    "torch": ("torch",),
}
HALF_TYPES = (torch.bfloat16, torch.float16)


class Card(NamedTuple):
    major: int  # of its compute capability; 0 for any device but an NVIDIA GPU
    processors: int


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or torch.version.hip:
        return Card(0, 0)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major, properties.multi_processor_count)


def requested_backend() -> str:
    name = os.environ.get("BLRINFER_BACKEND") or "auto"
    if name not in BACKENDS:
        raise BlrinferError(f"BLRINFER_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}")
    return name


def obstacle_to(
    family: str, device: torch.device, dtype: torch.dtype, triton_types: tuple[torch.dtype, ...] = HALF_TYPES
) -> str | None:
    """Return why a family of kernels cannot run on this device and type, or None if it can."""
    major = card_of(device).major
    if not major and family != "torch":
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    if family in ("torch", "cublas"):
        return None
    if find_spec("triton") is None:
        return "Triton is not installed"
    if major < 8 or (family == "hopper" and major != 9):
        return f"it needs compute capability {'9' if family == 'hopper' else '8 or later'}, and the GPU has {major}"
    if dtype not in triton_types:
        names = " or ".join(str(kind).removeprefix("torch.") for kind in triton_types)
        return f"it needs {names}, and the tensors are {dtype}"
    return None
