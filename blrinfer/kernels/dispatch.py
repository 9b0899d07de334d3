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
from blrinfer.formats.layout import round_up
from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels import reference, tuning
from blrinfer.kernels.grouped import GroupedStage
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.plan import Stage, stages
from blrinfer.kernels.tables import Placed, place
from blrinfer.kernels.tuning import Config, HopperConfig, MonarchConfig, PortableConfig, StepConfig

BACKENDS = ("auto", "triton", "triton-portable", "cublas", "torch")
HALF_TYPES = (torch.bfloat16, torch.float16)
WORKSPACE_BYTES = 256 * 2**20

# Activations are contiguous, and may have any leading dimensions.
StageKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor], None]  # source, factor, bias, target, table
LayerKernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor], None]


class Card(NamedTuple):
    """What the choice of kernel depends on."""

    major: int
    processors: int


class Route(NamedTuple):
    """Each stage's back end by name, and the call of both: (source, inner, outer, bias, middle, target, table)."""

    names: tuple[str, str]
    run: LayerKernel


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


def obstacle_to(
    backend: str, device: torch.device, dtype: torch.dtype, triton_types: tuple[torch.dtype, ...] = HALF_TYPES
) -> str | None:
    """Why a back end cannot run, or None if it can."""
    card = card_of(device)
    if backend == "torch":
        return None
    if card is None:
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    if backend == "cublas":
        return None
    if find_spec("triton") is None:
        return "Triton is not installed"
    if card.major < 8:
        return "it needs a GPU of compute capability 8.0 or later"
    if dtype not in triton_types:
        names = " or ".join(str(kind).removeprefix("torch.") for kind in triton_types)
        return f"it needs {names}, and the tensors are {dtype}"
    return None


def in_turn(first: StageKernel, second: StageKernel) -> LayerKernel:
    def run(x: Tensor, inner: Tensor, outer: Tensor, bias: Tensor | None, z: Tensor, y: Tensor, table: Tensor) -> None:
        first(x, inner, None, z, table)
        second(z, outer, bias, y, table)

    return run


def _on_matrices(stage: Stage, kernel: StageKernel) -> StageKernel:
    def run(source: Tensor, factor: Tensor, bias: Tensor | None, target: Tensor, table: Tensor) -> None:
        tokens = source.shape[:-1].numel()
        kernel(source.view(tokens, stage.source_width), factor, bias, target.view(tokens, stage.target_width), table)

    return run


def stage_kernel(
    placed: Placed, config: Config, overlap: bool, variant: Variant, interleave: bool = False
) -> tuple[str, StageKernel]:
    stage = placed.stage
    if config is None:
        return "torch", _on_matrices(stage, lambda *tensors: reference.run(stage, *tensors[:4]))
    # Imported here, because Triton is slow to import and exists on Linux alone.
    if isinstance(config, PortableConfig):
        from blrinfer.kernels.portable import PortableStage

        return "triton" if overlap else "triton-portable", PortableStage(placed, config, overlap, variant, interleave)

    if isinstance(config, StepConfig):
        from blrinfer.kernels.step import StepStage

        return "triton", StepStage(placed, config, overlap, variant)

    from blrinfer.kernels.hopper.stage import HopperStage

    card = card_of(variant.device)
    assert card is not None
    return "triton-hopper", HopperStage(placed, config, card.processors, variant)


def then_interleaved(layout: TLRLayout, route: Route, hopper: bool, variant: Variant) -> Route:
    """The route, which adds no bias, and after it a pass that puts the outputs in their order and adds it."""

    def in_torch(source: Tensor, bias: Tensor | None, target: Tensor) -> None:
        target.copy_(layout.in_output_order(source) if bias is None else layout.in_output_order(source) + bias)

    interleave: Callable[[Tensor, Tensor | None, Tensor], None] = in_torch
    if any(name.startswith("triton") for name in route.names):
        from blrinfer.kernels.interleave import Interleaver

        interleave = Interleaver(len(layout.heights), layout.heights[0], hopper, variant)

    def run(x: Tensor, inner: Tensor, outer: Tensor, bias: Tensor | None, z: Tensor, y: Tensor, table: Tensor) -> None:
        route.run(x, inner, outer, None, z, by_rows := torch.empty_like(y), table)
        interleave(by_rows, bias, y)

    return Route(route.names, run)


def fused_route(layout: TLRLayout, config: MonarchConfig, variant: Variant) -> Route:
    from blrinfer.kernels.hopper.monarch import MonarchLayer

    kernel = MonarchLayer(layout, config, variant._replace(bias=False) if layout.interleaved else variant)
    route = Route(("triton-fused", "triton-fused"), kernel)
    return then_interleaved(layout, route, True, variant) if layout.interleaved else route


def route_for(plan: "Plan", configs: tuple[Config, Config], hopper: bool, variant: Variant) -> Route:
    """`hopper` allows what only that card can do. A stage without a configuration runs in plain torch."""
    interleaved, last = plan.layout.interleaved, configs[1]
    # Storing outputs one by one costs a decode step less than another launch.
    if interleaved and not (isinstance(last, PortableConfig) and last.block_m <= tuning.DECODE_TOKENS):
        route = _both_stages(plan, configs, hopper, variant._replace(bias=False), False)
        return then_interleaved(plan.layout, route, hopper, variant)
    return _both_stages(plan, configs, hopper, variant, interleaved)


def _both_stages(
    plan: "Plan", configs: tuple[Config, Config], hopper: bool, variant: Variant, interleave: bool
) -> Route:
    first_name, first = stage_kernel(plan.first, configs[0], hopper, variant._replace(bias=False))
    second_name, second = stage_kernel(plan.second, configs[1], hopper, variant, interleave)
    if isinstance(configs[0], HopperConfig) and configs[0].overlap:
        from blrinfer.kernels.hopper.stage import HopperStage, overlapped

        assert isinstance(first, HopperStage) and isinstance(second, HopperStage)
        return Route((first_name, second_name), overlapped(first, second))
    return Route((first_name, second_name), in_turn(first, second))


class Plan:
    """A layout's stages, its table, and the kernels chosen for it so far."""

    def __init__(self, layout: TLRLayout, turned: bool = False) -> None:
        self.layout = layout
        self.table: list[int] = []
        self.first, self.second = (place(stage, self.table) for stage in stages(layout, turned))
        self.rank = self.first.stage.target_width
        self.built: set[Variant] = set()
        self._routes: dict[tuple[object, ...], Route] = {}

    def new_table(self, device: torch.device | str) -> Tensor:
        return torch.tensor(self.table, dtype=torch.int64, device=device)

    def run_length(self, itemsize: int) -> int:
        """The most tokens that go through both stages together, which bounds the intermediate."""
        return max(1, WORKSPACE_BYTES // (max(1, self.rank) * itemsize * 1024)) * 1024

    def choose(self, tokens: int, backend: str, variant: Variant) -> Route:
        card, both = card_of(variant.device), (self.first, self.second)
        obstacle = obstacle_to(backend.replace("auto", "triton"), variant.device, variant.dtype)
        if obstacle and backend != "auto":
            raise BlrinferError(f"BLRINFER_BACKEND={backend} cannot run: {obstacle}")
        if backend == "cublas":
            kernels = (_on_matrices(placed.stage, GroupedStage(placed, variant.dtype)) for placed in both)
            route = Route(("cublas", "cublas"), in_turn(*kernels))
            return then_interleaved(self.layout, route, False, variant) if self.layout.interleaved else route
        if backend == "torch" or obstacle or card is None or not self.rank:
            return route_for(self, (None, None), False, variant)
        hopper = card.major == 9 and backend != "triton-portable"
        plain_panels = not self.second.stage.by_width
        if hopper and plain_panels and (fused := tuning.monarch_config(self.layout, tokens, card.processors)):
            return fused_route(self.layout, fused, variant)
        if hopper and variant not in self.built:
            from blrinfer.kernels.hopper.stage import build_all

            plain = variant._replace(bias=False)
            build_all([(self.first, plain), (self.second, plain if self.layout.interleaved else variant)])
            self.built.add(variant)
        return route_for(
            self, tuning.configs(*both, tokens, card.processors, hopper, backend == "auto"), hopper, variant
        )

    def route(self, tokens: int, device: torch.device, dtype: torch.dtype, bias: bool) -> Route:
        key = (
            round_up(tokens, 1 if tokens <= 8 else 16 if tokens <= 128 else 128),
            requested_backend(),
            device,
            dtype,
            bias,
        )
        found = self._routes.get(key)
        if found is None:
            found = self._routes[key] = self.choose(key[0], key[1], Variant(device, dtype, bias))
        return found


@lru_cache(maxsize=8192)
def plan_for(key: str) -> Plan:
    """The plan of the layout whose `TLRLayout.key` is given."""
    return Plan(TLRLayout.from_record(json.loads(key)))
