"""The fit of each structure, and starting one from a layer's statistics."""

import torch
from torch import Tensor

from blrinfer.converters.config import Config, Method
from blrinfer.converters.methods.blast import BlastFit
from blrinfer.converters.methods.tlr import MonarchFit, TLRFit
from blrinfer.converters.methods.whitening import damped

FITS: dict[str, type[TLRFit]] = {"monarch": MonarchFit, "blast": BlastFit}  # the others are TLR on some grid


def damped_fisher(method: Method, fisher: Tensor, device: torch.device) -> Tensor:
    return damped(fisher if method.use_fisher else torch.eye(len(fisher), device=device), method.fisher_damping, device)


def start_fit(
    config: Config, hidden_size: int, target: Tensor, fisher: Tensor | None, hessian: Tensor | None
) -> TLRFit:
    """Return a layer's fit, from undamped statistics on any device. A side without one weighs its channels alike."""
    method, (height, width) = config.method, target.shape
    fisher = torch.eye(height, device=target.device) if fisher is None else fisher
    hessian = torch.eye(width, device=target.device) if hessian is None else hessian
    tiling, most = config.tiling(height, width, hidden_size), method.most_kept if config.chooses_grid else 1.0
    pivoted = config.structure == "auto" and 1 in (len(tiling.heights), len(tiling.widths))
    statistics = damped_fisher(method, fisher, target.device), damped(hessian, method.hessian_damping, target.device)
    return FITS.get(config.structure, TLRFit)(target, *statistics, tiling, pivoted, most)
