"""Making one seed give one result on a GPU, where attention's backward pass and other sums add in no fixed order."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


@contextmanager
def deterministic_mode(mode: str) -> Iterator[None]:
    """One of torch's, without its costly filling of new tensors."""
    options: Any = torch.utils.deterministic
    earlier, fills = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode)
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(earlier)
        options.fill_uninitialized_memory = fills


def repeatably(device: torch.device, job: Callable[[], Result]) -> Result:
    """If torch has no fixed order for one of the job's operations, the job starts again without, after a warning."""
    if device.type != "cuda":
        return job()
    try:
        with deterministic_mode("error"):  # the mode that only warns leaves attention as it is
            return job()
    except RuntimeError as error:
        operation = re.match(r"(.+?) does not have a deterministic implementation", str(error))
        if operation is None:
            raise
    warnings.warn(f"{operation[1]} has no fixed order on a GPU, so another run may give other weights", stacklevel=2)
    return job()
