"""Choosing a device, and the floating-point type that is quick on it."""

import torch

from blrinfer.compat import cpu_has_bfloat16
from blrinfer.errors import BlrinferError


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise BlrinferError(f"the device {str(name)!r} cannot be used ({reason}); try cpu") from None


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and cpu_has_bfloat16()


def bfloat16_pays(device: torch.device, hidden_size: int) -> bool:
    """Whether to fit or train in mixed precision. On a CPU, a narrow model gains nothing from it."""
    return has_bfloat16(device) and (device.type == "cuda" or hidden_size >= 256)


def running_dtype(stored: torch.dtype | None, device: torch.device) -> torch.dtype | None:
    """The stored type, but float32 on a CPU that would have to emulate it."""
    native = stored == torch.bfloat16 and has_bfloat16(device)
    return torch.float32 if device.type == "cpu" and not native else stored
