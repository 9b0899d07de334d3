"""The list of kernels, and the choice among them: once for each layer, device, type and range of token counts.

The first kernel that takes the whole layer runs it. Otherwise each stage gets the first that takes it. If the list has
none that reads the weight's codec, the factors are decoded for each call and the choice is made again for floats.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.codecs import FLOAT, Codec, Fp8, Int4, Int8
from blrinfer.formats.layout import round_up
from blrinfer.formats.rotated import rotate
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import reference, tuning
from blrinfer.kernels.backends import BACKENDS, card_of, obstacle_to, requested_backend
from blrinfer.kernels.blast.layer import BlastLayer
from blrinfer.kernels.cublas.grouped import GroupedStage
from blrinfer.kernels.launch import LayerKernel, StageKernel, Variant, vector_ready
from blrinfer.kernels.plan import Plan
from blrinfer.kernels.replay import Replayer
from blrinfer.kernels.trellis import tuning as trellis
from blrinfer.kernels.trellis.rounding import run_rounded
from blrinfer.kernels.tuning import MonarchConfig, PortableConfig, Request

# By exact class: a subclass may pack its levels in another way.
_CODES = (Int8, Fp8, Int4)


class Kernel(NamedTuple):
    name: str  # for reports alone
    family: str  # as in BACKENDS
    rule: Callable[[Request], Any]  # returns a configuration, or a string that says why the kernel declines
    bind: Callable[[Request, Any], Any]  # returns the LayerKernel or StageKernel in that configuration
    codecs: tuple[type[Codec], ...] = (Codec,)
    whole_layer: bool = False
    rounds_source: bool = False  # to fp8, which costs accuracy
    rotates: bool = False  # it takes a rotated layer's own input, and makes its own intermediates

    def configure(self, request: Request) -> Any:
        """Return the configuration in which this kernel takes the request, or a string that says why it does not."""
        if self.family not in BACKENDS[request.backend]:
            return f"BLRINFER_BACKEND={request.backend} does not allow it"
        if type(request.codec) not in self.codecs:
            return f"it does not read {request.codec.name}"
        return obstacle_to(self.family, *request.variant[:2]) or self.rule(request)


class Route(NamedTuple):
    """The kernels that run a layer, each stage's name for reports, and the call of them all."""

    kernels: tuple[Kernel, ...]
    names: tuple[str, ...]
    run: LayerKernel
    intermediates: Sequence[int]  # the widths of those that the caller gives
    replayer: Replayer

    @property
    def rounds_source(self) -> bool:
        return any(kernel.rounds_source for kernel in self.kernels)


# Triton is slow to import and exists on Linux alone, so its kernels are imported as they are bound.
def _blast(request: Request, _: None) -> LayerKernel:
    from blrinfer.kernels.blast.kernel import BlastKernels

    return BlastLayer(request, BlastKernels(request))


def _fused_monarch(request: Request, config: MonarchConfig) -> LayerKernel:
    from blrinfer.kernels.hopper.monarch import MonarchLayer

    return MonarchLayer(request, config)


def _hopper_layer(request: Request, configs: Any) -> LayerKernel:
    from blrinfer.kernels.hopper.stage import hopper_layer

    return hopper_layer(request, configs)


def _hopper(request: Request, config: Any) -> StageKernel:
    from blrinfer.kernels.hopper.stage import bind_stage

    return bind_stage(request, config)


def _unpacked(request: Request, config: Any) -> StageKernel:
    kernel, decode = _hopper(request._replace(codec=FLOAT), config), _decoder(request, request.placed.stage.factor)
    return lambda source, factor, bias, target, table: kernel(source, decode(factor, table), bias, target, table)


def _step(request: Request, config: Any) -> StageKernel:
    from blrinfer.kernels.portable.step import StepStage

    return StepStage(request, config)


def _portable(request: Request, config: PortableConfig) -> StageKernel:
    from blrinfer.kernels.portable.kernel import PortableStage

    return PortableStage(request, config)


def _trellis(request: Request, configs: Any) -> LayerKernel:
    from blrinfer.kernels.trellis.layer import TrellisLayer

    return TrellisLayer(request, configs)


def _rounded(request: Request, _: None) -> LayerKernel:
    return partial(run_rounded, request.plan)


def _cublas(request: Request, _: None) -> StageKernel:
    return partial(reference.on_matrices, GroupedStage(request.placed), request.placed.stage)


def _torch(request: Request, _: None) -> StageKernel:
    return partial(reference.on_matrices, reference.run, request.placed.stage)


_IN_FP8 = "triton-hopper on fp8 tensor cores"
_on_trellis = partial(Kernel, codecs=(Trellis,), whole_layer=True, rotates=True)
KERNELS = {
    "trellis-hopper": _on_trellis("triton-hopper on {codec}", "hopper", trellis.on_hopper, _trellis),
    "trellis": _on_trellis("{triton} on {codec}", "triton", trellis.portable, _trellis),
    "rounded-cublas": _on_trellis("torch on {codec}", "cublas", trellis.rounded, _rounded),
    "rounded-torch": _on_trellis("torch on {codec}", "torch", trellis.rounded, _rounded),
    "blast": Kernel("blast-{triton}", "triton", partial(tuning.blast, most_blocks=32), _blast, whole_layer=True),
    "blast-cublas": Kernel("blast-torch", "cublas", tuning.blast, BlastLayer, whole_layer=True),
    "blast-torch": Kernel("blast-torch", "torch", tuning.blast, BlastLayer, whole_layer=True),
    "fused-monarch": Kernel("triton-fused", "hopper", tuning.fused_monarch, _fused_monarch, whole_layer=True),
    "overlapped": Kernel("triton-hopper", "hopper", tuning.overlapped, _hopper_layer, whole_layer=True),
    "fp8-once": Kernel(_IN_FP8, "hopper", tuning.fp8_once, _hopper_layer, (Fp8,), whole_layer=True, rounds_source=True),
    "fp8": Kernel(_IN_FP8, "hopper", tuning.fp8_tensor_cores, _hopper, (Fp8,), rounds_source=True),
    "fp8-unpacked": Kernel("triton-hopper after unpacking fp8", "hopper", tuning.fp8_unpacked, _unpacked, (Fp8,)),
    "step-on-codes": Kernel("{triton} on {codec}", "triton", tuning.step_on_codes, _step, _CODES),
    "portable-on-codes": Kernel("{triton} on {codec}", "triton", tuning.portable_on_codes, _portable, _CODES),
    "step": Kernel("triton", "hopper", tuning.step, _step),
    "hopper": Kernel("triton-hopper", "hopper", tuning.hopper, _hopper),
    "portable": Kernel("{triton}", "triton", tuning.portable, _portable),
    "cublas": Kernel("cublas", "cublas", tuning.cublas, _cublas),
    "torch": Kernel("torch", "torch", lambda _: None, _torch),
}

Choice = tuple[Kernel, Any]  # with its configuration


def _first(request: Request, whole_layer: bool) -> Choice | None:
    answers = ((kernel, kernel.configure(request)) for kernel in KERNELS.values() if kernel.whole_layer == whole_layer)
    return next((answer for answer in answers if not isinstance(answer[1], str)), None)


def choose(request: Request) -> list[Choice]:
    """Return one kernel for the whole layer, or one for each stage, or none if some stage has no taker."""
    if whole := _first(request, True):
        return [whole]
    found = [_first(request._replace(number=number), False) for number in range(len(request.plan.stages))]
    return list(filter(None, found)) if all(found) else []


def in_turn(plan: Plan, kernels: Sequence[StageKernel]) -> LayerKernel:
    """Return the call of one kernel for each stage. The last adds the bias."""
    *leading, (last, final, own) = ((n, kernel, plan.stages[n].stage.factor) for n, kernel in enumerate(kernels))

    def run(buffers: Sequence[Tensor], factors: Sequence[Any], bias: Tensor | None, table: Tensor) -> None:
        for number, kernel, factor in leading:
            kernel(buffers[number], factors[factor], None, buffers[number + 1], table)
        final(buffers[last], factors[own], bias, buffers[-1], table)

    return run


def _then_interleaved(request: Request, route: Route) -> Route:
    """Follow a route, which adds no bias, by a pass that puts the outputs in their order and adds it."""
    layout = cast(TLRLayout, request.plan.layout)
    interleave: Callable[[Tensor, Tensor | None, Tensor], None] = partial(reference.interleave, layout)
    if any(kernel.family in BACKENDS["triton"] for kernel in route.kernels):
        from blrinfer.kernels.portable.interleave import Interleaver

        interleave = Interleaver(len(layout.heights), layout.heights[0], request.hopper, request.variant)

    def run(buffers: Sequence[Tensor], factors: Sequence[Any], bias: Tensor | None, table: Tensor) -> None:
        route.run((*buffers[:-1], by_rows := torch.empty_like(buffers[-1])), factors, None, table)
        interleave(by_rows, bias, buffers[-1])

    return route._replace(run=run)


def name_of(kernel: Kernel, request: Request) -> str:
    codec = request.codec.name + " with int8 activations" * trellis.rounds_activations(request)
    return kernel.name.format(triton="triton" if request.hopper else "triton-portable", codec=codec)


def bind(request: Request, choices: Sequence[Choice]) -> Route:
    """Return the route that runs the layer on these kernels."""
    plan, (kernels, configs) = request.plan, zip(*choices, strict=True)
    # Storing outputs one by one costs a decode step less than another launch.
    in_place = kernels[-1] is KERNELS["portable"] and configs[-1].block_m <= tuning.DECODE_TOKENS
    plain = request._replace(variant=request.variant._replace(bias=False))
    last = plain if plan.interleaved and not in_place else request._replace(interleave=plan.interleaved)
    names = tuple(name_of(kernel, request) for kernel in kernels)
    if kernels[0].whole_layer:
        widths = () if kernels[0].rotates else plan.intermediates
        route = Route(kernels, names * len(plan.factor_shapes), kernels[0].bind(last, configs[0]), widths, Replayer())
    else:
        requests = [own._replace(number=n) for n, own in enumerate([plain] * (len(choices) - 1) + [last])]
        bound = [kernel.bind(own, config) for own, (kernel, config) in zip(requests, choices, strict=True)]
        route = Route(kernels, names, in_turn(plan, bound), plan.intermediates, Replayer())
    return _then_interleaved(request, route) if plan.interleaved and not in_place else route


def _decoder(request: Request, factor: int) -> Callable[[Any, Tensor], Tensor]:
    """Return a function from the stored tensors of the numbered factor, and the layer's table, to its values."""
    codec: Any = request.plan.codecs[factor]
    count = math.prod(shape := request.plan.factor_shapes[factor])
    if "triton" in BACKENDS[request.backend] and not obstacle_to("triton", *request.variant[:2]):
        from blrinfer.kernels.quantized.kernel import RUN, Unpacker
        from blrinfer.kernels.trellis.unpack import TrellisUnpacker

        if unpacking := request.plan.unpacking.get(factor):
            return TrellisUnpacker(codec.state_bits, unpacking, count, request.variant)
        if type(codec) in _CODES and count and codec.group_size(count) % RUN == 0:
            unpack = Unpacker(codec, shape, request.variant)
            return lambda stored, _: unpack(stored)
    return lambda stored, _: vector_ready(codec.decode(stored, shape))


def _after_decoding(request: Request, route: Route) -> Route:
    decoders = [(n, _decoder(request, n)) for n in reversed(range(len(request.plan.factor_shapes)))]  # inner first

    def run(buffers: Sequence[Tensor], factors: Sequence[Any], bias: Tensor | None, table: Tensor) -> None:
        route.run(buffers, [decode(factors[n], table) for n, decode in decoders][::-1], bias, table)

    names = tuple(f"{name} after unpacking {request.plan.codec.name}" for name in route.names)
    return route._replace(names=names, run=run)


def _after_rotating(plan: Plan, route: Route) -> Route:
    """Precede a route by the scaling and rotation of its input. The last factor has the scales."""
    if not plan.rotation or route.kernels[0].rotates:
        return route

    def run(buffers: Sequence[Tensor], factors: Sequence[Any], bias: Tensor | None, table: Tensor) -> None:
        scaled = buffers[0] * (factors[-1][0] if plan.encoded else factors[-1])
        route.run((rotate(scaled, plan.rotation), *buffers[1:]), factors[:-1], bias, table)

    return route._replace(run=run)


def request_for(plan: Plan, tokens: int, backend: str, variant: Variant) -> Request:
    hopper = "hopper" in BACKENDS[backend] and not obstacle_to("hopper", *variant[:2])
    return Request(plan, plan.codec, tokens, backend, variant, card_of(variant.device).processors, hopper)


@lru_cache(maxsize=2**16)
def _route(plan: Plan, tokens: int, backend: str, device: torch.device, dtype: torch.dtype, bias: bool) -> Route:
    families = BACKENDS[backend]
    if obstacle := obstacle_to(families[-1], device, dtype):
        raise BlrinferError(f"BLRINFER_BACKEND={backend} cannot run: {obstacle}")
    empty = "triton" in families and not plan.layout.values  # a Triton kernel would have no program to launch
    request = request_for(plan, tokens, "torch" if empty else backend, Variant(device, dtype, bias))
    if plan.encoded and (choices := choose(request)):
        return _after_rotating(plan, bind(request, choices))
    request = request._replace(codec=FLOAT)
    if not (choices := choose(request)):
        raise BlrinferError(f"BLRINFER_BACKEND={backend} cannot run: {_reasons(request)}")
    if request.hopper and plan.stages and choices[0][0] is not KERNELS["fused-monarch"]:
        from blrinfer.kernels.hopper.stage import build_all

        build_all(plan, request.variant)
    route = bind(request, choices)
    return _after_rotating(plan, _after_decoding(request, route) if plan.encoded else route)


@lru_cache(maxsize=2**12)
def _decoders(plan: Plan, backend: str, device: torch.device, dtype: torch.dtype) -> list[Callable[..., Tensor]]:
    request = request_for(plan, 1, backend if plan.layout.values else "torch", Variant(device, dtype, False))
    return [_decoder(request, number) for number in range(len(plan.factor_shapes))]


def decoded_factors(plan: Plan, tensors: Sequence[Tensor], table: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Decode a layer's factors as a call does, with no gradient. A flat one may end in padding."""
    decoders, stored = _decoders(plan, requested_backend(), table.device, dtype), list(map(vector_ready, tensors))
    return [decode(own, table) for decode, own in zip(decoders, plan.by_factor(stored), strict=True)]


def _reasons(request: Request) -> str:
    """Return why each kernel that the back end allows declines the layer or one of its stages."""
    stages = [request._replace(number=number) for number in range(len(request.plan.stages))]
    allowed = {name: kernel for name, kernel in KERNELS.items() if kernel.family in BACKENDS[request.backend]}
    answers = ((n, k.configure(own)) for n, k in allowed.items() for own in ([request] if k.whole_layer else stages))
    return "; ".join(dict.fromkeys(f"{answer} ({name})" for name, answer in answers if isinstance(answer, str)))


def route_for(plan: Plan, tokens: int, device: torch.device, dtype: torch.dtype, bias: bool) -> Route:
    """Return the kernels for up to `plan.run_length` tokens. Nearby token counts share a route."""
    tokens = tokens if tokens <= 8 else round_up(tokens, 16 if tokens <= 128 else 128)
    return _route(plan, tokens, requested_backend(), device, dtype, bias)
