"""Launching a trellis-coded layer: the pass over its input, and the product with each factor."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from blrinfer.formats.layout import round_up
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels.bands import CHUNK, Bands, Schedule, Spans
from blrinfer.kernels.hopper.primitives import descriptor
from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.trellis.decoding import level_unit
from blrinfer.kernels.trellis.hopper import trellis_product_on_hopper
from blrinfer.kernels.trellis.levels import write_levels
from blrinfer.kernels.trellis.parts import add_parts
from blrinfer.kernels.trellis.portable import trellis_product
from blrinfer.kernels.trellis.source import write_source
from blrinfer.kernels.trellis.tuning import (
    HOPPER_STRIP,
    StripConfig,
    UnpackedConfig,
    WarpgroupConfig,
    rounds_activations,
)
from blrinfer.kernels.trellis.unpacked import unpacked_product
from blrinfer.kernels.tuning import Request

_MOST_TOKENS = 256  # of any program. Steps are padded to that, so that they are read without a mask
_UNPACKED_ROWS = 64
# The W of the source's order in `decoding.py`, for floats and for int8. With 0 the order is the weight's.
_ORDERS = {StripConfig: (0, 0), UnpackedConfig: (8, 0), WarpgroupConfig: (2, 4)}
_ADDED = 1024  # outputs in one program of `add_parts`


class Routed(NamedTuple):
    """How the kernels are compiled for a directory of experts, which then stands in for a layer's plan and table."""

    sorted: bool
    dtype: torch.dtype  # of the routes
    first_stage: bool  # the input has a row for each token, and not for each pair
    leads: bool  # it follows the routing, so its first kernel must not start before that has ended
    gated: bool  # the input is twice as wide, and goes through SwiGLU


class Routes(NamedTuple):
    """Which expert takes which rows in one call. `strips.find_block` reads it."""

    blocks: Tensor
    most: int  # blocks that there can be
    size: int  # the most rows of one
    order: Tensor | None  # each row's token, if the input has a row for each token and the pairs are sorted
    top_k: int  # pairs that read each row of the input

    def arguments(self, directory: Tensor) -> tuple[Any, ...]:
        return self.blocks, len(directory) - 1, directory.shape[1]


_UNROUTED: tuple[Any, ...] = None, 0, 0


class _SourcePass:
    def __init__(
        self, request: Request, spans: Spans, rotation: int, order: int, parts: int, routed: Routed | None
    ) -> None:
        schedule, rounded = cast(Schedule, request.plan.schedule), rounds_activations(request)
        side = max(CHUNK, rotation)
        needed = spans.chunks * CHUNK // side
        lines = max(16, 1 << (needed - 1).bit_length()) if rounded else 16 if request.tokens <= 16 else 64
        lines = min(lines, max(16, 1 << (needed - 1).bit_length())) if routed else lines
        constants = {
            "SORTED": bool(routed and routed.sorted),
            "GATED": bool(routed and routed.gated),
            "ROTATION": rotation,
            "GRANULE": spans.granule,
            "SIDE": side,
            "LINES": lines,
            "W": order,
            "OVERLAP": request.hopper,
        }
        warps = min(16, max(4, lines * side // 1024))
        options = {"num_warps": warps, "num_stages": 1, "launch_pdl": request.hopper and not (routed and routed.leads)}
        variant = request.variant._replace(bias=False), rounded, spans.first, routed
        self._launcher, runs = Launcher(write_source, constants, options, variant), -(-needed // lines)
        self._across, self._places = spans.size * runs, (spans.at, spans.first, schedule.chunks_at, runs, parts)
        self._most = max(1, request.processors * 32 // (warps * self._across))  # a program makes its signs once
        self._widths = schedule.intermediate_width if spans.first else request.plan.shape[1], schedule.width

    def __call__(
        self, values: Tensor, scales: Any, buffers: tuple[Any, ...], tokens: int, padded: int, routes: Routes | None
    ) -> None:
        programs, routing = min(tokens, self._most), (*_UNROUTED, None, 0, 0)
        if routes:
            sharers = min(routes.size, -(-4 * self._most // routes.most))
            programs = routes.most * sharers
            routing = *routes.arguments(buffers[2]), routes.order, routes.top_k, sharers
        arguments = values, scales, *buffers, *self._places, tokens, *self._widths, padded, *routing
        self._launcher((programs, self._across), values.get_device(), *arguments)


class _Unpacking:
    def __init__(self, request: Request, bands: Bands) -> None:
        constants = {"STATE_BITS": cast(Trellis, request.codec).state_bits, "ROWS": _UNPACKED_ROWS}
        variant = request.variant._replace(bias=False), rounds_activations(request)
        self._launcher = Launcher(write_levels, constants, {"num_warps": _UNPACKED_ROWS // 16}, variant)
        self._bands, self._strips = bands, bands.strips(_UNPACKED_ROWS)
        self._halvings = (max(bands.depths) // 1024).bit_length()

    def __call__(self, codes: Tensor, source: Tensor, table: Tensor) -> Tensor:
        levels, grid = source.new_empty(self._bands.levels), (1 << self._halvings, self._strips)
        self._launcher(grid, levels.get_device(), codes, levels, table, self._bands.at, self._halvings)
        return levels


class _Product:
    def __init__(
        self, request: Request, bands: Bands, config: Any, target_width: int, bias: bool, routed: Routed | None
    ) -> None:
        constants = {"STATE_BITS": cast(Trellis, request.codec).state_bits, "GRANULE": bands.granule}
        variant = request.variant._replace(bias=bias), rounds_activations(request), routed and routed.dtype
        self._at, self._config, self._target_width = bands.at, config, target_width
        self._source_width, self._processors = cast(Schedule, request.plan.schedule).width, request.processors
        self._on_hopper, self._unpack = isinstance(config, WarpgroupConfig), None
        if self._on_hopper:
            options = {"num_warps": 4, "launch_pdl": True}
            constants["SLOTS"] = config.slots
            self._launcher = Launcher(trellis_product_on_hopper, constants, options, (variant, config.tokens))
        elif isinstance(config, UnpackedConfig):
            self._unpack, rounded = _Unpacking(request, bands), rounds_activations(request)
            unit = 1.0 if rounded else level_unit(getattr(gl, str(request.variant.dtype).removeprefix("torch.")))
            sizes = {"ROWS": config.rows, "TOKENS": config.tokens, "DEPTH": config.depth // (1 if rounded else 2)}
            options = {"num_warps": config.warps, "num_stages": config.stages}
            self._launcher = Launcher(
                unpacked_product, {"UNIT": unit, "GRANULE": bands.granule} | sizes, options, variant
            )
        else:
            options = {"num_warps": config.warps, "maxnreg": config.registers, "launch_pdl": request.hopper}
            constants |= {
                "SORTED": bool(routed and routed.sorted),
                "ROWS": config.rows,
                "TOKENS": config.tokens,
                "SPLIT": config.split,
                "OVERLAP": request.hopper,
                "AHEAD": config.ahead,
            }
            self._launcher = Launcher(trellis_product, constants, options, variant)
        self._strips = bands.strips(HOPPER_STRIP if self._on_hopper else config.rows)

    def __call__(
        self, stored: Any, buffers: tuple[Any, ...], bias: Any, target: Tensor, tokens: int, padded: int, routes: Any
    ) -> None:
        (source, steps, table), blocks, size = buffers, -(-tokens // self._config.tokens), self._source_width
        grid = (self._strips, routes.most) if routes else (blocks * self._config.parts, self._strips)
        routing = routes.arguments(table) if routes else _UNROUTED
        if self._on_hopper:
            source = descriptor(source, tokens, size, self._config.tokens, 128 // source.itemsize, 128)
            grid, size = (min(self._processors, grid[0] * grid[1]), 1), self._strips
        elif self._unpack:
            stored, routing = (self._unpack(stored[0], source, table), stored[1]), ()
        sizes = self._at, self._config.parts.bit_length() - 1, tokens, size, padded, self._target_width
        self._launcher(grid, target.get_device(), *stored, source, steps, bias, target, table, *sizes, *routing)


class TrellisLayer:
    """The kernels, bound to one layer and to a configuration for its inner and its outer factor, both of one kind."""

    def __init__(self, request: Request, configs: Sequence[Any], routed: Routed | None = None) -> None:
        plan, rounded = request.plan, rounds_activations(request)
        order = _ORDERS[type(configs[1])][rounded]
        schedule = self._schedule = cast(Schedule, plan.schedule)
        self._out_features, self._rounded = plan.shape[0], rounded
        self._rotate = _SourcePass(request, schedule.inputs, plan.rotation, order, 1, routed)
        first, last = self._parts = configs[0].parts, configs[1].parts
        bias, routed = (
            request.variant.bias and last == 1,
            routed and routed._replace(first_stage=False, leads=False, gated=False),
        )
        self._outer = _Product(request, schedule.outer, configs[1], plan.shape[0], bias, routed)
        self._inner = self._transfer = self._add = None
        if last > 1:
            constants = {"GRANULE": schedule.outer.granule, "BLOCK": _ADDED, "OVERLAP": request.hopper}
            self._add = Launcher(add_parts, constants, {"launch_pdl": request.hopper}, request.variant)
        if schedule.intermediate_width:
            # An intermediate that needs no rounding, ordering or adding is written straight into the source.
            if rounded or order or first > 1:
                self._transfer = _SourcePass(request, schedule.intermediates, 1, order, first, routed)
            width = schedule.intermediate_width if self._transfer else schedule.width
            self._inner = _Product(request, schedule.inner, configs[0], width, False, routed)

    def __call__(
        self, buffers: Sequence[Tensor], factors: Sequence[Any], bias: Tensor | None, table: Tensor, routes: Any = None
    ) -> None:
        (x, y), (outer, inner, (scales,)), schedule = buffers, factors, self._schedule
        tokens, padded, steps = y.numel() // self._out_features, 0, None
        if self._rounded:
            source, padded = x.new_empty((tokens, schedule.width), dtype=torch.int8), round_up(tokens, _MOST_TOKENS)
            padded += _MOST_TOKENS * bool(routes)  # an expert's block may start at any row
            steps = x.new_empty((1 + schedule.intermediates.size, padded), dtype=torch.float32)
        else:
            source = x.new_empty((tokens, schedule.width))
        shared = source, steps, table
        self._rotate(x, scales, shared, tokens, padded, routes)
        if self._inner:
            middle = x.new_empty((self._parts[0] * tokens, schedule.intermediate_width)) if self._transfer else source
            self._inner(inner, shared, None, middle, tokens, padded, routes)
            if self._transfer:
                self._transfer(middle, None, shared, tokens, padded, routes and routes._replace(order=None, top_k=1))
        if self._add:
            parts, size = self._parts[1], y.numel()
            self._outer(outer, shared, None, results := x.new_empty(parts * size), tokens, padded, None)
            self._add(-(-size // _ADDED), y.get_device(), results, bias, y, parts, size, size // tokens)
        else:
            self._outer(outer, shared, bias, y, tokens, padded, routes)
