"""Block low-rank compression and inference for Hugging Face transformers.

The names in `__all__` are the public interface. The subpackages are private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.integrations.registration import register_plugins as _register

if TYPE_CHECKING:
    from blrinfer.converters.api import compress
    from blrinfer.converters.recover import recover
    from blrinfer.linalg.matrix import TLRMatrix, gemm_compressed
    from blrinfer.linalg.product import GemmAnalysis, GemmWorkspace, analyze_gemm, gemm, gemm_workspace
    from blrinfer.models.checkpoint.load import load

__all__ = [
    "BlrinferError",
    "CheckpointError",
    "GemmAnalysis",
    "GemmWorkspace",
    "TLRMatrix",
    "analyze_gemm",
    "compress",
    "gemm",
    "gemm_compressed",
    "gemm_workspace",
    "load",
    "recover",
]

# torch and transformers take seconds to import, which `blrinfer --help` should not wait for.
_HOMES = {
    "compress": "converters.api",
    "recover": "converters.recover",
    "load": "models.checkpoint.load",
    "TLRMatrix": "linalg.matrix",
    "gemm": "linalg.product",
    "analyze_gemm": "linalg.product",
    "gemm_workspace": "linalg.product",
    "gemm_compressed": "linalg.matrix",
    "GemmAnalysis": "linalg.product",
    "GemmWorkspace": "linalg.product",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'blrinfer' has no attribute {name!r}")
    return getattr(import_module(f"blrinfer.{_HOMES[name]}"), name)


_register()
