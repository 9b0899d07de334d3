"""Launching a trellis-coded layer: the pass over its input, and the product with each factor."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from blrinfer.formats.layout import round_up
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels.bands import CHUNK, PADDING, Bands, Schedule, Spans
from blrinfer.kernels.hopper.primitives import descriptor
from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.trellis.decoding import level_unit
from blrinfer.kernels.trellis.hopper import trellis_product_on_hopper
from blrinfer.kernels.trellis.hopper_unpacked import unpacked_product_on_hopper
from blrinfer.kernels.trellis.levels import write_levels
from blrinfer.kernels.trellis.parts import add_parts
from blrinfer.kernels.trellis.portable import trellis_product
from blrinfer.kernels.trellis.source import write_source
from blrinfer.kernels.trellis.tuning import (
    HOPPER_STRIP,
    LongConfig,
    StripConfig,
    UnpackedConfig,
    WarpgroupConfig,
    rounds_activations,
)
from blrinfer.kernels.trellis.unpacked import unpacked_product
from blrinfer.kernels.tuning import Request

_MOST_TOKENS = 256  # of any program. Steps are padded to that, so that they are read without a mask
# The W of the source's order in `decoding.py`, for floats and for int8. With 0 the order is the weight's.
_ORDERS = {StripConfig: (0, 0), UnpackedConfig: (8, 0), WarpgroupConfig: (2, 4), LongConfig: (8, 0)}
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


def _for_tma(matrix: Tensor, rows: int) -> Any:
    """Describe a matrix in blocks of that many rows, and of one step's 128 bytes."""
    return descriptor(matrix, matrix.shape[0], matrix.shape[1], rows, 128 // matrix.itemsize, 128)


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
        warps = min(16, max(1 if routed and routed.sorted else 4, lines * side // 1024))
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
            sharers = min(routes.size, -(-self._most // routes.most))
            programs = routes.most * sharers
            routing = *routes.arguments(buffers[2]), routes.order, routes.top_k, sharers
        arguments = values, scales, *buffers, *self._places, tokens, *self._widths, padded, *routing
        self._launcher((programs, self._across), values.get_device(), *arguments)


class _Unpacking:
    def __init__(self, request: Request, bands: Bands) -> None:
        constants = {"STATE_BITS": cast(Trellis, request.codec).state_bits, "OVERLAP": request.hopper}
        variant = request.variant._replace(bias=False), rounds_activations(request)
        options = {"num_warps": PADDING // 16, "launch_pdl": request.hopper}
        self._launcher = Launcher(write_levels, constants, options, variant)
        self._bands, self._strips = bands, bands.strips(PADDING)
        self._halvings = (max(bands.depths) // 512).bit_length()

    def __call__(self, codes: Tensor, source: Tensor, table: Tensor) -> Tensor:
        levels, grid = source.new_empty(self._bands.lines, PADDING), (1 << self._halvings, self._strips)
        self._launcher(grid, levels.get_device(), codes, levels, table, self._bands.at, self._halvings)
        return levels


class _Product:
    """A product that decodes its factor as it multiplies."""

    def __init__(
        self, request: Request, bands: Bands, config: Any, target_width: int, bias: bool, routed: Routed | None
    ) -> None:
        constants = {"STATE_BITS": cast(Trellis, request.codec).state_bits, "GRANULE": bands.granule}
        variant = request.variant._replace(bias=bias), rounds_activations(request), routed and routed.dtype
        self._at, self._config, self._target_width = bands.at, config, target_width
        self._source_width, self._processors = cast(Schedule, request.plan.schedule).width, request.processors
        self._on_hopper = isinstance(config, WarpgroupConfig)
        if self._on_hopper:
            options = {"num_warps": 4, "launch_pdl": True}
            constants["SLOTS"] = config.slots
            self._launcher = Launcher(trellis_product_on_hopper, constants, options, (variant, config.tokens))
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
            source = _for_tma(source, self._config.tokens)
            grid, size = (min(self._processors, grid[0] * grid[1]), 1), self._strips
        sizes = self._at, self._config.parts.bit_length() - 1, tokens, size, padded, self._target_width
        self._launcher(grid, target.get_device(), *stored, source, steps, bias, target, table, *sizes, *routing)


class _UnpackedProduct:
    """A product that first unpacks its factor, for that call. It takes no routes."""

    def __init__(self, request: Request, bands: Bands, config: Any, target_width: int, bias: bool, _: object) -> None:
        self._unpack, rounded = _Unpacking(request, bands), rounds_activations(request)
        variant = request.variant._replace(bias=bias), rounded
        self._at, self._config, self._target_width = bands.at, config, target_width
        self._processors, self._on_hopper = request.processors, isinstance(config, LongConfig)
        if self._on_hopper:
            constants, options = {"GRANULE": bands.granule, "SLOTS": config.slots}, {"num_warps": 4, "launch_pdl": True}
            self._launcher = Launcher(unpacked_product_on_hopper, constants, options, (variant, config.tokens))
        else:
            unit = 1.0 if rounded else level_unit(getattr(gl, str(request.variant.dtype).removeprefix("torch.")))
            sizes = {"ROWS": config.rows, "TOKENS": config.tokens, "DEPTH": config.depth // (1 if rounded else 2)}
            options = {"num_warps": config.warps, "num_stages": config.stages}
            self._launcher = Launcher(
                unpacked_product, {"UNIT": unit, "GRANULE": bands.granule} | sizes, options, variant
            )
        self._strips = bands.strips(PADDING if self._on_hopper else config.rows)

    def __call__(
        self, stored: Any, buffers: tuple[Any, ...], bias: Any, target: Tensor, tokens: int, padded: int, _: object
    ) -> None:
        (source, steps, table), config = buffers, self._config
        levels, blocks = self._unpack(stored[0], source, table), -(-tokens // config.tokens)
        sizes: tuple[int, ...]
        if self._on_hopper:
            levels, source = _for_tma(levels, PADDING), _for_tma(source, config.tokens // 2)
            grid, sizes = (min(self._processors, blocks * self._strips), 1), (tokens, self._strips)
        else:
            grid = blocks * config.parts, self._strips
            sizes = config.parts.bit_length() - 1, tokens, source.shape[1]
        operands = levels, stored[1], source, steps, bias, target, table
        self._launcher(grid, target.get_device(), *operands, self._at, *sizes, padded, self._target_width)


class TrellisLayer:
    """The kernels, bound to one layer and to a configuration for its inner and its outer factor, both of one kind."""

    def __init__(self, request: Request, configs: Sequence[Any], routed: Routed | None = None) -> None:
        plan, rounded = request.plan, rounds_activations(request)
        order = _ORDERS[type(configs[1])][rounded]
        schedule = self._schedule = cast(Schedule, plan.schedule)
        self._out_features, self._rounded = plan.shape[0], rounded
        self._rotate = _SourcePass(request, schedule.inputs, plan.rotation, order, 1, routed)
        product = _UnpackedProduct if isinstance(configs[1], UnpackedConfig | LongConfig) else _Product
        first, last = self._parts = [getattr(own, "parts", 1) for own in configs]
        bias, routed = (
            request.variant.bias and last == 1,
            routed and routed._replace(first_stage=False, leads=False, gated=False),
        )
        self._outer = product(request, schedule.outer, configs[1], plan.shape[0], bias, routed)
        self._inner = self._transfer = self._add = None
        if last > 1:
            constants = {"GRANULE": schedule.outer.granule, "BLOCK": _ADDED, "OVERLAP": request.hopper}
            self._add = Launcher(add_parts, constants, {"launch_pdl": request.hopper}, request.variant)
        if schedule.intermediate_width:
            # An intermediate that needs no rounding, ordering or adding is written straight into the source.
            if rounded or order or first > 1:
                self._transfer = _SourcePass(request, schedule.intermediates, 1, order, first, routed)
            width = schedule.intermediate_width if self._transfer else schedule.width
            self._inner = product(request, schedule.inner, configs[0], width, False, routed)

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
