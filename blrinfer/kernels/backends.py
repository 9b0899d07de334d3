"""The back ends that BLRINFER_BACKEND can name, and the hardware that each needs."""

import os
import subprocess
import warnings
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from blrinfer.compat import build_with_triton, variable_reader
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
_EMPTY_MODULE = """
#include <Python.h>
static struct PyModuleDef empty = {PyModuleDef_HEAD_INIT, "empty", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_empty(void) { return PyModule_Create(&empty); }
"""


class Card(NamedTuple):
    major: int  # of its compute capability; 0 for any device but an NVIDIA GPU
    processors: int


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or torch.version.hip:
        return Card(0, 0)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major, properties.multi_processor_count)


backend_setting = variable_reader("BLRINFER_BACKEND")  # only to tell whether it has changed


def requested_backend() -> str:
    name = os.environ.get("BLRINFER_BACKEND") or "auto"
    if name not in BACKENDS:
        raise BlrinferError(f"BLRINFER_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}")
    return name


@cache
def _obstacle_to_building() -> str | None:
    """Return why Triton cannot build the C module that launches its kernels, and warn of it once."""
    try:
        build_with_triton("empty", _EMPTY_MODULE)
    except (RuntimeError, OSError, subprocess.CalledProcessError):
        obstacle = (
            "Triton cannot build its launcher, which takes a C compiler (gcc, clang or $CC) and Python.h "
            "(as in the package python3-dev)"
        )
        warnings.warn(f"{obstacle}, so slower code runs in place of its kernels where it can", stacklevel=2)
        return obstacle
    return None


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
    return _obstacle_to_building()
