"""The trellis kernels' configurations, and the rules that choose one for each of a layer's two factors.

The rules come from timings on an H100. `kernels/tune.py` times their choices beside others.
"""

from typing import NamedTuple, cast

from blrinfer.formats.trellis import FLOAT_TOKENS, Trellis
from blrinfer.kernels.bands import CHUNK, Bands, Schedule
from blrinfer.kernels.tuning import Request

HOPPER_STRIP = 128
_MOST_DECODED = 1024  # tokens for which Hopper decodes inside the product. For more, one unpacking costs less
_MOST_ROUNDED = 2**15  # columns that share a step. One program holds them all, and their sums stay within int32


class StripConfig(NamedTuple):
    rows: int
    tokens: int
    warps: int
    split: int  # warps that share the depth between them
    parts: int = 1  # programs that do, which is a power of two
    registers: int = 255  # of a thread, at most, which sets how many programs a multiprocessor holds
    ahead: int = 2  # steps of codes that are prefetched


class UnpackedConfig(NamedTuple):
    rows: int
    tokens: int
    depth: int  # bytes
    warps: int
    stages: int
    parts: int = 1


class WarpgroupConfig(NamedTuple):
    tokens: int
    parts: int = 1  # programs that share the depth between them
    slots: int = 4


class LongConfig(NamedTuple):
    """Unpacking, and then the product on Hopper. No programs share a depth."""

    tokens: int = 256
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


def _parts(bands: Bands, rows: int, tokens: int, programs: int, request: Request, least: int = 512) -> int:
    """Return how many programs share the depth: each gets `least` columns, and a multiprocessor `programs`."""
    jobs = max(1, bands.strips(rows)) * -(-request.tokens // tokens)
    most = min(programs * request.processors // jobs, max(bands.depths, default=0) // least)
    return 1 << max(1, most).bit_length() - 1


def _factors(request: Request) -> tuple[Bands, Bands]:
    return cast(Schedule, request.plan.schedule)[:2]


def _warpgroups(bands: Bands, request: Request) -> WarpgroupConfig:
    """Return the widest block of tokens. A shallow outer factor fills the card with narrow ones, and needs no parts."""
    tokens, slots = (64, 8) if request.tokens <= 64 else (128, 4) if request.tokens <= 128 else (256, 4)
    shallow = bands is _factors(request)[1] and max(bands.depths, default=0) <= 1024
    if shallow and bands.strips(HOPPER_STRIP) * -(-request.tokens // 64) <= request.processors:
        return WarpgroupConfig(64, 1, 8)
    return WarpgroupConfig(tokens, _parts(bands, HOPPER_STRIP, tokens, 1, request), slots)


def on_hopper(request: Request) -> list[WarpgroupConfig] | list[LongConfig] | str:
    if obstacle := _obstacle(request) or (request.tokens <= 32 and "it needs over 32 tokens"):
        return obstacle
    if request.tokens > _MOST_DECODED:
        return [LongConfig()] * 2
    return [_warpgroups(bands, request) for bands in _factors(request)]


def _for_decoding(bands: Bands, request: Request) -> StripConfig:
    """Return strips that are all on the card at once, with as many warps as fit and have some steps to take.

    On Hopper the outer product's programs start wherever the inner one's leave room, so each choice weighs the other.
    """
    (inner, outer), depth = _factors(request), max(bands.depths, default=0)
    strips, outer_strips = (own.strips(16) / request.processors for own in (bands, outer))
    few, follows = strips <= 2 and depth >= 2048, request.hopper and bands is outer and bool(inner.rows)
    if request.tokens <= 8:
        ahead = 2 * request.hopper  # prefetching pays only if it starts while the input is being rotated
        if few and follows:
            return StripConfig(32, 8, 8, 8, 1, 128)
        if strips > 4 or depth < 2048:
            return StripConfig(16, 8, 4, 4, 1, 72, ahead)
        warps = 16 if few and (strips <= 1 or depth >= 8192 or outer_strips > 4) else 8
        return StripConfig(16, 8, warps, warps, 1, 64, ahead)
    if request.tokens <= 16:
        warps = 4 if strips > 4 else 8
        return StripConfig(16 if few and request.hopper and not follows else 32, 16, warps, warps, 1, 128)
    if strips > 4:
        return StripConfig(64, 32, 8, 4) if request.hopper else StripConfig(64, 32, 4, 2, 1, 168, 4)
    return StripConfig(32, 32, 8, 8, _parts(bands, 32, 32, 1, request, 2048) if strips <= 0.5 else 1)


def _portable(bands: Bands, request: Request) -> StripConfig | UnpackedConfig:
    if request.tokens <= 32:
        return _for_decoding(bands, request)
    if request.tokens > 128 and bands.strips(128) * -(-request.tokens // 128) < request.processors:
        return UnpackedConfig(64, 128, 128, 4, 4, _parts(bands, 64, 128, 2, request, 1024))
    if request.tokens > 128:
        return UnpackedConfig(128, 128, 128, 8, 3)
    rows, split = (64, 2) if rounds_activations(request) else (128, 1)
    return StripConfig(rows, 64, 4, split, _parts(bands, rows, 64, 2, request), ahead=8 // split)


def portable(request: Request) -> list[StripConfig | UnpackedConfig] | str:
    return _obstacle(request) or [_portable(bands, request) for bands in _factors(request)]


def sorts_pairs(tokens: int, top_k: int, experts: int) -> bool:
    """Return whether enough tokens share an expert to pay for the launch that finds them."""
    return tokens > 1 and 8 * tokens * top_k > experts


def for_experts(request: Request) -> list[StripConfig] | list[WarpgroupConfig]:
    """Return the configurations for experts that have `request.tokens` on average, which is a power of two.

    A block has room for twice as many, so that most experts are decoded once. The strips are those of a tall layer.
    """
    tokens = min(max(8, 2 * request.tokens), 256 if request.hopper else 64)
    if tokens == 8:
        return [StripConfig(16, 8, 4, 4, 1, 72, 2 * request.hopper)] * 2
    if tokens == 16:
        return [StripConfig(32, 16, 4, 4, 1, 128)] * 2
    if request.hopper:
        return [WarpgroupConfig(tokens, 1, 8 if tokens <= 64 else 4)] * 2
    rows, split = (64, 2) if tokens == 32 or rounds_activations(request) else (128, 1)
    return [StripConfig(rows, tokens, 4, split, ahead=8 // split)] * 2
