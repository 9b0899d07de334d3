"""Choosing a device, and a floating-point type that is fast on it."""

import torch

from blrinfer.compat import cpu_has_bfloat16
from blrinfer.errors import BlrinferError, option


def pick_device(name: str | torch.device | None) -> torch.device:
    """Return the named device with its index. The default is a GPU if there is one, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason, instead = str(error).splitlines()[0], option("device", "cpu")
        raise BlrinferError(f"the device {str(name)!r} cannot be used ({reason}); try {instead}") from None


def require_float64(device: torch.device) -> None:
    """Refuse a device that cannot compute the converter's decompositions, such as Apple's GPUs."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).item()
    except (RuntimeError, TypeError):
        instead = option("device", "cpu")
        raise BlrinferError(f"this work needs float64, which the device {device.type} lacks; try {instead}") from None


@torch.enable_grad()
def start_backward_thread(device: torch.device) -> None:
    """Give autograd's thread its CUDA context. torch warns if cuBLAS is the first thing that the thread calls."""
    torch.ones(1, device=device, requires_grad=True).square().backward()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware multiplies bfloat16 natively. Emulation is many times slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current GPU
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and cpu_has_bfloat16()


def bfloat16_pays(device: torch.device, hidden_size: int) -> bool:
    """Return whether to fit and train in mixed precision. On a CPU, a narrow model gains nothing from it."""
    return has_bfloat16(device) and (device.type == "cuda" or hidden_size >= 256)


def running_dtype(stored: torch.dtype | None, device: torch.device) -> torch.dtype | None:
    """Return the dtype for inference: the stored one, or float32 on a CPU that would have to emulate that."""
    native = device.type != "cpu" or (stored == torch.bfloat16 and has_bfloat16(device))
    return stored if native else torch.float32
