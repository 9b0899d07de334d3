"""The trellis kernels' configurations, and the rules that choose one for each of a layer's two factors."""

from typing import NamedTuple, cast

from blrinfer.formats.trellis import FLOAT_TOKENS, Trellis
from blrinfer.kernels.bands import CHUNK, Bands, Schedule
from blrinfer.kernels.tuning import Request

HOPPER_STRIP = 128
_MOST_ROUNDED = 2**15  # columns that share a step. One program holds them all, and their sums stay within int32


class StripConfig(NamedTuple):
    rows: int
    tokens: int
    warps: int
    split: int  # warps that share the depth between them
    parts: int = 1  # programs that do


class WarpgroupConfig(NamedTuple):
    tokens: int
    parts: int = 1  # programs that share the depth between them
    slots: int = 4


def rounds_activations(request: Request) -> bool:
    return isinstance(request.codec, Trellis) and request.codec.activations == "int8" and request.tokens > FLOAT_TOKENS


def rounded(request: Request) -> str | None:
    return None if rounds_activations(request) else "the activations are not rounded"


def _obstacle(request: Request) -> str | None:
    if not (schedule := request.plan.schedule):
        return "the layer is empty"
    if (
        rounds_activations(request)
        and CHUNK * max(schedule.inputs.chunks, schedule.intermediates.chunks) > _MOST_ROUNDED
    ):
        return f"it rounds at most {_MOST_ROUNDED} columns with one step"
    return None


def _parts(bands: Bands, rows: int, tokens: int, request: Request) -> int:
    jobs = max(1, bands.strips(rows)) * -(-request.tokens // tokens)
    return max(1, min(request.processors // jobs, max(bands.depths, default=0) // 512))


def on_hopper(request: Request) -> list[WarpgroupConfig] | str:
    if obstacle := _obstacle(request) or (request.tokens <= 64 and "it needs over 64 tokens"):
        return obstacle
    tokens = 128 if request.tokens <= 128 else 256
    return [
        WarpgroupConfig(tokens, _parts(bands, HOPPER_STRIP, tokens, request))
        for bands in cast(Schedule, request.plan.schedule)[:2]
    ]


def portable(request: Request) -> list[StripConfig] | str:
    if obstacle := _obstacle(request):
        return obstacle
    if request.tokens <= 16:
        return [StripConfig(16, 8, 8, 8) if request.tokens <= 8 else StripConfig(32, 16, 8, 8)] * 2
    return [
        StripConfig(128, 64, 4, 1, _parts(bands, 64, 64, request))
        for bands in cast(Schedule, request.plan.schedule)[:2]
    ]
