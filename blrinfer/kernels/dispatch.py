"""Choosing a back end for each stage of a layer, once for each device, type and range of token counts."""

import json
import os
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import TLRLayout, round_up
from blrinfer.kernels import reference, tuning
from blrinfer.kernels.grouped import GroupedStage
from blrinfer.kernels.plan import stages
from blrinfer.kernels.tables import Placed, place

BACKENDS = ("auto", "triton", "triton-portable", "cublas", "torch")
WORKSPACE_BYTES = 256 * 2**20

StageKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor], None]


class Card(NamedTuple):
    """What the choice of kernel depends on."""

    major: int
    processors: int


class Step(NamedTuple):
    """A stage's kernel, called with (source, factor, bias, target, table), and its name for reports."""

    name: str
    run: StageKernel


@cache
def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major, properties.multi_processor_count)


def requested_backend() -> str:
    name = os.environ.get("BLRINFER_BACKEND") or "auto"
    if name not in BACKENDS:
        raise BlrinferError(f"BLRINFER_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}")
    return name


def _obstacle(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end cannot run, or None if it can."""
    card = card_of(device)
    if backend == "torch":
        return None
    if card is None:
        return f"it needs an NVIDIA GPU, and the layer is on {device}"
    if backend == "cublas":
        return None
    if find_spec("triton") is None:
        return "Triton is not installed"
    if card.major < 8:
        return "it needs a GPU of compute capability 8.0 or later"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it needs bfloat16 or float16, and the layer is {dtype}"
    return None


def _triton_step(placed: Placed, tokens: int, card: Card, portable: bool, variant: object) -> Step:
    # Imported here, because Triton is slow to import and exists on Linux alone.
    from blrinfer.kernels.portable import PortableStage

    if portable or card.major != 9:
        config = tuning.portable_config(placed.stage, tokens, card.processors)
        return Step("triton-portable", PortableStage(placed, config, False, variant))
    choice = tuning.hopper_config(placed, tokens, card.processors)
    if isinstance(choice, tuning.PortableConfig):
        return Step("triton", PortableStage(placed, choice, True, variant))

    from blrinfer.kernels.hopper import HopperStage

    return Step("triton-hopper", HopperStage(placed, choice, card.processors, variant))


def _step(placed: Placed, tokens: int, backend: str, device: torch.device, dtype: torch.dtype, bias: bool) -> Step:
    stage, card = placed.stage, card_of(device)
    obstacle = _obstacle(backend.replace("auto", "triton"), device, dtype)
    if obstacle and backend != "auto":
        raise BlrinferError(f"BLRINFER_BACKEND={backend} cannot run: {obstacle}")
    if backend == "cublas":
        return Step("cublas", GroupedStage(placed, dtype))
    plain = backend == "auto" and tuning.prefers_cublas(stage, tokens)
    if backend == "torch" or obstacle or plain or card is None or not stage.products:
        return Step("torch", lambda source, factor, bias, out, _: reference.run(stage, source, factor, bias, out))
    return _triton_step(placed, tokens, card, backend == "triton-portable", (device, dtype, bias))


class Plan:
    """A layout's stages, its table, and the kernels chosen for it so far."""

    def __init__(self, layout: TLRLayout) -> None:
        self.layout = layout
        self.table: list[int] = []
        self.first, self.second = (place(stage, self.table) for stage in stages(layout))
        self.rank = self.first.stage.target_width
        self._steps: dict[tuple[object, ...], tuple[Step, Step]] = {}

    def new_table(self, device: torch.device | str) -> Tensor:
        return torch.tensor(self.table, dtype=torch.int64, device=device)

    def run_length(self, itemsize: int) -> int:
        """The most tokens that go through both stages together, which bounds the intermediate."""
        return max(1, WORKSPACE_BYTES // (max(1, self.rank) * itemsize * 1024)) * 1024

    def steps(self, tokens: int, device: torch.device, dtype: torch.dtype, bias: bool) -> tuple[Step, Step]:
        tokens = round_up(tokens, 16 if tokens <= 128 else 128)
        key = (tokens, requested_backend(), device, dtype)
        found = self._steps.get((key, bias))
        if found is None:
            found = self._steps[key, bias] = _step(self.first, *key, False), _step(self.second, *key, bias)
        return found


@lru_cache(maxsize=8192)
def plan_for(key: str) -> Plan:
    """The plan of the layout whose `TLRLayout.key` is given."""
    return Plan(TLRLayout.from_record(json.loads(key)))
