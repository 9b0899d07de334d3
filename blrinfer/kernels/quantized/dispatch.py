"""Choosing how each stage reads its codes. A route's factors are `Codes`."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from blrinfer.formats.quantized import Codes, Storage
from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels import tuning
from blrinfer.kernels.dispatch import Plan, Route, card_of, in_turn, obstacle_to, stage_kernel, then_interleaved
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.tables import Placed, place
from blrinfer.kernels.tuning import HopperConfig, PortableConfig, StepConfig

CodeConfig = StepConfig | PortableConfig | HopperConfig
CodeKernel = Callable[[Tensor, Any, Tensor | None, Tensor, Tensor], None]

_MOST_IN_KERNEL = 64  # tokens. Each block of them unpacks the factors again, so more share one unpacked copy
_LEAST_FP8 = 256  # tokens
_FP8 = torch.float8_e4m3fn
_ON_TENSOR_CORES = "triton-hopper on fp8 tensor cores"


class QuantizedPlan(Plan):
    def __init__(self, layout: TLRLayout, storage: Storage) -> None:
        super().__init__(layout, turned=True)
        self.storage, self.paired = storage, {}
        self.sizes = storage.sizes(layout.outer_size), storage.sizes(layout.inner_size)
        # A pivoted basis amplifies the rounding of the intermediate, as it does that of the factors.
        pivoted = any(tile.kind == "pivoted" for tile in layout.tiles)
        for placed in (self.first,) if pivoted else (self.first, self.second):
            if storage.name == "fp8" and placed.jobs:
                self.paired[placed] = place(placed.stage, self.table, paired=True)
        # An identity block passes values on in 16 bits.
        identities = any(tile.inner_pivots or tile.outer_pivots for tile in layout.tiles)
        self.rounds_once = len(self.paired) == 2 and not identities

    def _unpacker(self, placed: Placed, triton: bool, variant: Variant) -> Callable[[Codes], Tensor]:
        values = placed.stage.values
        if triton and values:
            from blrinfer.kernels.quantized.kernel import Unpacker

            if Unpacker.takes(self.storage, values):
                return Unpacker(self.storage, values, variant)
        return lambda factor: self.storage.decode(*factor, values)

    def _after_unpacking(self, route: Route, triton: bool, variant: Variant) -> Route:
        first, second = (self._unpacker(placed, triton, variant) for placed in (self.first, self.second))

        def run(x: Tensor, inner: Any, outer: Any, *rest: Any) -> None:
            route.run(x, first(inner), second(outer), *rest)

        names = [f"{name} after unpacking {self.storage.name}" for name in route.names]
        return Route((names[0], names[1]), run)

    def _kernel(self, placed: Placed, config: CodeConfig, hopper: bool, variant: Variant) -> tuple[str, CodeKernel]:
        # Imported here, because Triton is slow to import and exists on Linux alone.
        from blrinfer.kernels.portable import PortableStage
        from blrinfer.kernels.quantized.kernel import Rounder
        from blrinfer.kernels.step import StepStage

        name = f"{'triton' if hopper else 'triton-portable'} on {self.storage.name}"
        if isinstance(config, StepConfig):
            return name, StepStage(placed, config, hopper, variant, self.storage)
        if isinstance(config, PortableConfig):
            return name, PortableStage(placed, config, hopper, variant, storage=self.storage)
        kernel: Any = stage_kernel(self.paired.get(placed, placed), config, hopper, variant)[1]
        if placed not in self.paired:
            unpack = self._unpacker(placed, True, variant)
            return "triton-hopper after unpacking fp8", lambda x, factor, *rest: kernel(x, unpack(factor), *rest)
        rounder = Rounder(placed.stage.source_width, variant)

        def in_fp8(source: Tensor, factor: Codes, *rest: Any) -> None:
            kernel(source, factor.codes.view(source.dtype), *rest, rounded=Codes(*rounder(source, factor.scales)))

        return _ON_TENSOR_CORES, in_fp8

    def _rounded_once(self, configs: list[Any], variant: Variant) -> Route:
        """The first stage writes the intermediate in fp8, under scales that are known before it runs."""
        from blrinfer.kernels.hopper.stage import HopperStage
        from blrinfer.kernels.quantized.kernel import Rounder

        plain, card = variant._replace(bias=False), card_of(variant.device)
        assert card is not None
        first = HopperStage(self.paired[self.first], configs[0], card.processors, (plain, _FP8))
        second = HopperStage(self.paired[self.second], configs[1], card.processors, variant)
        rounder, overlap = Rounder(self.layout.shape[1], plain, stages=2), configs[0].overlap

        def run(x: Tensor, inner: Any, outer: Any, bias: Tensor | None, z: Tensor, y: Tensor, table: Tensor) -> None:
            codes, before, after = rounder(x, inner.scales, outer.scales)
            counter = table.new_empty(1) if overlap else None
            first(x, inner.codes.view(x.dtype), None, z.view(_FP8), table, counter, Codes(codes, before))
            second(z, outer.codes.view(x.dtype), bias, y, table, counter, Codes(z, after))

        return Route((_ON_TENSOR_CORES, _ON_TENSOR_CORES), run)

    def route_for(self, configs: list[CodeConfig], hopper: bool, variant: Variant) -> Route:
        plain, interleaved = variant._replace(bias=False), self.layout.interleaved
        last = plain if interleaved else variant
        if self.rounds_once and isinstance(configs[0], HopperConfig):
            route = self._rounded_once(configs, last)
        else:
            first_name, first = self._kernel(self.first, configs[0], hopper, plain)
            second_name, second = self._kernel(self.second, configs[1], hopper, last)
            route = Route((first_name, second_name), in_turn(first, second))
        return then_interleaved(self.layout, route, hopper, variant) if interleaved else route

    def _configs(self, tokens: int, processors: int, hopper: bool) -> list[CodeConfig] | None:
        """None where the factors are better unpacked first."""
        both = (self.first, self.second)
        if tokens <= _MOST_IN_KERNEL and min(placed.stage.granule for placed in both) >= 8:
            return [tuning.code_config(placed.stage, self.storage, tokens, processors) for placed in both]
        if hopper and tokens >= _LEAST_FP8 and self.paired and all(placed.jobs for placed in both):
            first, second = (self.paired.get(placed, placed) for placed in both)
            if self.rounds_once and tuning.overlap_pays(first, second, tokens, processors, cublas=False):
                return list(tuning.overlapped_configs(first, second, tokens, processors))
            return [tuning.best_jobs(placed, tokens, processors) for placed in (first, second)]
        return None

    def choose(self, tokens: int, backend: str, variant: Variant) -> Route:
        card, triton = card_of(variant.device), backend == "auto" or backend.startswith("triton")
        triton = triton and self.rank > 0 and not obstacle_to("triton", variant.device, variant.dtype)
        if triton and card is not None:
            hopper = card.major == 9 and backend != "triton-portable"
            if configs := self._configs(tokens, card.processors, hopper):
                return self.route_for(configs, hopper, variant)
        return self._after_unpacking(super().choose(tokens, backend, variant), triton, variant)


def key_of(layout: TLRLayout, storage: Storage) -> str:
    """Both as a string, which a torch operator can take as an argument."""
    return json.dumps([layout.to_record(), storage], separators=(",", ":"))


@lru_cache(maxsize=8192)
def quantized_plan_for(key: str) -> QuantizedPlan:
    record, storage = json.loads(key)
    return QuantizedPlan(TLRLayout.from_record(record), Storage(*storage))
