"""Running a layer in configurations that are given, in place of those that the rules would choose."""

from collections.abc import Sequence
from typing import Any

from blrinfer.kernels import tuning
from blrinfer.kernels.dispatch import KERNELS, Route, bind
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.plan import Plan
from blrinfer.kernels.trellis.tuning import LongConfig, StripConfig, UnpackedConfig, WarpgroupConfig
from blrinfer.kernels.tuning import HopperConfig, MonarchConfig, PortableConfig, Request, StepConfig

_ON_FLOATS = {StepConfig: "step", PortableConfig: "portable", HopperConfig: "hopper", MonarchConfig: "fused-monarch"}
_ON_CODES = {StepConfig: "step-on-codes", PortableConfig: "portable-on-codes", HopperConfig: "fp8"}
_ON_TRELLISES: dict[type, str] = {StripConfig: "trellis", UnpackedConfig: "trellis"}
_ON_TRELLISES |= {WarpgroupConfig: "trellis-hopper", LongConfig: "trellis-hopper"}


def route_with(
    plan: Plan, configs: Sequence[Any], hopper: bool, variant: Variant, processors: int = 132, tokens: int = 2**10
) -> Route:
    """Return the route with one configuration for each stage, or one for the whole layer. None is plain torch."""
    request = Request(plan, plan.codec, tokens, "auto", variant, processors, hopper)
    if name := _ON_TRELLISES.get(type(configs[0])):
        return bind(request, [(KERNELS[name], configs)])
    if isinstance(configs[0], HopperConfig):
        if plan.encoded and not isinstance(tuning.fp8_once(request), str):
            return bind(request, [(KERNELS["fp8-once"], configs)])
        if configs[0].overlap:
            return bind(request, [(KERNELS["overlapped"], configs)])
    names = _ON_CODES if plan.encoded else _ON_FLOATS
    return bind(request, [(KERNELS["torch" if own is None else names[type(own)]], own) for own in configs])
