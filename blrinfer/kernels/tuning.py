"""The kernels' configurations, and the rules that choose one. Nothing is tuned at run time.

A rule takes a `Request`, and returns its kernel's configuration or, as a string, the reason why the kernel declines.
`kernels/tune.py` times every candidate and shows how far each rule's choice is from the best.
"""

from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.codecs import Codec, ScalarCodec
from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.plan import Placed, Plan, Stage

HOPPER_BLOCK_M = 128
DECODE_TOKENS = 16
_HOST_BOUND_TOKENS = 1024  # up to these, an eager model waits for the host, and not for an H100


class Request(NamedTuple):
    """What a kernel is asked to run: one stage of a layer, or all of it."""

    plan: Plan
    codec: Codec  # in which the kernel gets the factors: the plan's, or FLOAT once they are decoded
    tokens: int
    backend: str
    variant: Variant
    processors: int
    hopper: bool  # whether kernels may use what only that card can do
    number: int = 0  # of the stage
    interleave: bool = False  # whether the stage stores interleaved outputs in their places

    @property
    def placed(self) -> Placed:
        return self.plan.stages[self.number]


class PortableConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split: int = 1  # warps that share the depth between them
    prefetch: int = 0  # depth to fetch into L2 while the kernel before this one ends


class HopperConfig(NamedTuple):
    width: float  # which list of jobs
    overlap: bool = False  # stage 2 may start before stage 1 has ended; the same for both

    @property
    def chunks(self) -> int:
        """The chunks that a slot of the ring holds. Each value is a kernel of its own."""
        return 4 if self.width > 2 else int(self.width)

    @property
    def slots(self) -> int:
        return {4: 4, 2: 6, 1: 8}[self.chunks]

    @property
    def block_rows(self) -> int:
        """Tokens in a TMA block. The narrowest jobs also serve inputs of fewer than 128."""
        return HOPPER_BLOCK_M // 2 if self.chunks == 1 else HOPPER_BLOCK_M


class StepConfig(NamedTuple):
    block_n: int
    threads: int  # that share a column's depth
    warps: int = 4


class MonarchConfig(NamedTuple):
    rank: int
    block_n: int
    slots: int
    outer_slots: int

    @property
    def parts(self) -> tuple[int, int]:
        """Components in the first product's two blocks, whose sides are powers of two."""
        if self.rank in (48, 96):
            return self.rank // 3 * 2, self.rank // 3
        return 1 << (self.rank - 1).bit_length(), 0

    @property
    def piece(self) -> int:
        """Components in one product with an outer factor."""
        return 16 if self.rank % 32 else 32


_CUBLAS_IS_FASTER = "one call of cuBLAS is faster"
_SQUARE = PortableConfig(64, 64, 64, 4, 5, 1, 512)
_NARROW = PortableConfig(64, 32, 128, 4, 4, 1, 1024)


def _blocks(stage: Stage, tokens: int, config: PortableConfig) -> int:
    return -(-tokens // config.block_m) * sum(-(-product.width // config.block_n) for product in stage.fused)


def portable_config(stage: Stage, tokens: int, processors: int) -> PortableConfig:
    """Return the widest block that still gives most multiprocessors one. All fit in 99 KB of shared memory."""
    if tokens <= DECODE_TOKENS and stage.by_width:
        ladder = [
            # Monarch's first stage has many columns, and too little depth to share among warps.
            (PortableConfig(16, 64, 64, 4, 4), 1.8 if stage.values < 768 * stage.target_width else np.inf),
            (PortableConfig(16, 32, 256, 4, 4, 4), 1.05),
            (PortableConfig(16, 16, 256, 4, 5, 4, 4096 if _is_narrow_and_deep(stage) else 0), 0),
        ]
    elif tokens <= DECODE_TOKENS:
        multiplied = sum(product.width for product in stage.fused if product.depth)  # pivot columns are only copied
        # An outer panel's rows run along the block's width, so a wide block reads whole cache lines.
        ladder = [
            (PortableConfig(16, 128, 64, 4, 5, 1, 256), 0.7),
            (PortableConfig(16, 64, 128, 4, 5), 0.4 if multiplied >= 0.4 * 64 * processors else np.inf),
            (PortableConfig(16, 32, 256, 4, 4, 4), 0.9),
            (PortableConfig(16, 16, 256, 4, 5, 4), 0),
        ]
    else:
        ladder = [
            # Half the depth a step makes this one fit. Panels by width would then be read in runs of only 64 bytes.
            (PortableConfig(128, 256, 32, 8, 4), np.inf if stage.by_width or tokens <= 64 else 1.8),
            (PortableConfig(128, 128, 64, 8, 3), 0.7 if tokens > 64 else np.inf),
            (_SQUARE, 0.7),
            (_NARROW, 0),
        ]
    return next(config for config, share in ladder if _blocks(stage, tokens, config) >= share * processors)


def row_group(row_blocks: int, overlap: bool) -> int:
    """Return how many token blocks take each job together. Their inputs should stay in L2 for the next job."""
    groups = max(2, -(-row_blocks // 16)) if overlap else -(-row_blocks // 32)
    return -(-row_blocks // groups)


# Microseconds on a busy H100, by chunks: for one step of a job, and for the job's result.
_STEP = np.array([0, 0.27, 0.35, 0.49, 0.61])
_RESULT = np.array([0, 0.4, 0.6, 0.8, 1.0])


@lru_cache(maxsize=2**14)
def _job_times(placed: Placed, config: HopperConfig) -> np.ndarray:
    steps, chunks = np.array([(job.steps, job.chunks) for job in placed.jobs[config.width].jobs]).T
    chunks = np.maximum(chunks, config.chunks // 2)
    return steps * _STEP[chunks] + _RESULT[chunks]


def predicted_time(placed: Placed, config: HopperConfig, tokens: int, processors: int) -> float:
    """Return the time of the multiprocessor that ends last, when items are dealt out as the kernel deals them."""
    times, row_blocks = _job_times(placed, config), -(-tokens // HOPPER_BLOCK_M)
    group = row_group(row_blocks, config.overlap)
    parts = [times.repeat(min(group, row_blocks - first)) for first in range(0, row_blocks, group)]
    idle = np.zeros(-len(times) * row_blocks % (2 * processors))
    there, back = np.concatenate([*parts, idle]).reshape(-1, 2, processors).sum(0)
    return float((there + back[::-1]).max())


def _items(placed: Placed, width: float, tokens: int) -> int:
    return -(-tokens // HOPPER_BLOCK_M) * len(placed.jobs[width].jobs) if placed.jobs else 0


def best_jobs(placed: Placed, tokens: int, processors: int) -> HopperConfig:
    return min(map(HopperConfig, placed.jobs), key=lambda c: predicted_time(placed, c, tokens, processors))


def _is_narrow_and_deep(stage: Stage) -> bool:
    """Return whether blocks of 16 columns, the least for tensor cores, would leave much of the card idle."""
    return stage.inner and stage.granule == 64 and 1024 * stage.target_width <= stage.values <= 3.5e6


def _is_one_gemm(stage: Stage) -> bool:
    return len(stage.joined) == 1 and stage.joined[0].depth > 0


def _spares_the_host(request: Request) -> bool:
    """Return whether to keep a stage from cuBLAS, whose call takes the host several times as long as a launch.

    cuBLAS gains most where it can split a long depth among multiprocessors that would be idle, so it keeps those.
    """
    plan, stage, tokens = request.plan, request.placed.stage, request.tokens
    if not request.hopper or tokens > _HOST_BOUND_TOKENS or plan.encoded or len(plan.stages) == 1:
        return False
    busy = 2 * _blocks(stage, tokens, _NARROW) >= request.processors
    return bool(request.placed.jobs) and (busy or stage.values <= 4096 * stage.target_width)


def _prefers_cublas(request: Request) -> bool:
    """Return whether to leave one GEMM, plain or batched, to cuBLAS, which splits long depths and has more blocks."""
    placed, tokens, processors = request.placed, request.tokens, request.processors
    if request.backend != "auto" or _spares_the_host(request):
        return False
    if placed.stage.uniform and not (request.hopper and placed.jobs):
        return tokens > HOPPER_BLOCK_M
    # For a narrow result of three or four token blocks, cuBLAS's choice is a poor one.
    narrow = request.hopper and 256 < tokens <= 512 and processors // 2 < _items(placed, 1, tokens) <= processors
    return _is_one_gemm(placed.stage) and tokens > DECODE_TOKENS and not narrow


def _overlap(pair: list[Placed], tokens: int, processors: int, cublas: bool) -> list[HopperConfig] | str:
    """Configure two stages to overlap, if stage 1 ends raggedly and stage 2 has items to fill the gaps."""
    (first, second), waves = pair, [_items(placed, 4, tokens) / processors for placed in pair]
    if cublas and (_is_one_gemm(first.stage) or _is_one_gemm(second.stage)) and (tokens <= 3072 or waves[0] < 1.5):
        return _CUBLAS_IS_FASTER
    if waves[0] <= 1 or waves[1] < 2 or first.copy_count or tokens <= HOPPER_BLOCK_M:
        return "it needs over one wave of jobs in stage 1 and two in stage 2, and no copies, which keep no order"
    row_blocks, wide = -(-tokens // HOPPER_BLOCK_M), HopperConfig(4, True)
    later = _job_times(second, wide).sum() / processors

    def predicted(config: HopperConfig) -> float:
        # Either every multiprocessor stays busy, or the last group waits for the end of stage 1.
        busy = row_blocks * (_job_times(first, config).sum() / processors + later)
        return max(busy, predicted_time(first, config, tokens, processors) + row_group(row_blocks, True) * later)

    return [min((HopperConfig(width, True) for width in first.jobs), key=predicted), wide]


def blast(request: Request, most_blocks: float = np.inf) -> str | None:
    if not isinstance(layout := request.plan.layout, BlastLayout):
        return "it takes only BLAST layers"
    return f"it takes at most {most_blocks} blocks a side" if max(layout.grid) > most_blocks else None


def fused_monarch(request: Request) -> MonarchConfig | str:
    if not isinstance(layout := request.plan.layout, TLRLayout) or request.plan.codec.quantized:
        return "it takes only TLR layers whose outer panels are not transposed"
    tile, (rows, columns) = layout.tiles[0], layout.grid
    rank, alike = tile.stored_rank, {(t.height, t.width, t.stored_rank, t.kind) for t in layout.tiles}
    if len(alike) > 1 or tile.kind != "low-rank" or min(rows, columns) == 1:
        return "it needs a grid of equal tiles without pivots"
    if rank > 128 or rank % 16 or tile.height % 8 or tile.width % 8:
        return "it needs a rank up to 128 that is a multiple of 16, and sides that are multiples of 8"
    block_n = 256 if tile.height > 128 else 128
    if tile.height > 2 * block_n:
        return "each block of outputs repeats the first product, and these tiles have more than two"
    if rows * -(-tile.height // block_n) * -(-request.tokens // HOPPER_BLOCK_M) < 0.6 * request.processors:
        return "too few programs would leave the card idle"
    return MonarchConfig(rank, block_n, 4, 2 if rank <= 96 else 1)


def overlapped(request: Request) -> list[HopperConfig] | str:
    if len(request.plan.stages) != 2:
        return "it takes only layers of two stages"
    return _overlap(request.plan.stages, request.tokens, request.processors, request.backend == "auto")


def fp8_unpacked(request: Request) -> HopperConfig | str:
    if request.tokens < 256 or not request.plan.paired:
        return "it needs 256 tokens, one scale for each factor, and sizes that are multiples of 64"
    placed = (request.plan.paired + request.plan.stages[len(request.plan.paired) :])[request.number]
    return best_jobs(placed, request.tokens, request.processors)


def fp8_tensor_cores(request: Request) -> HopperConfig | str:
    pivoted = 0 < len(request.plan.paired) <= request.number
    return "a pivoted basis would amplify the rounding of its source" if pivoted else fp8_unpacked(request)


def fp8_once(request: Request) -> list[HopperConfig] | str:
    pair, tokens, processors = request.plan.paired, request.tokens, request.processors
    if tokens < 256 or len(pair) != 2 or any(product.carry for own in pair for product in own.stage.products):
        return "it needs two stages on fp8 tensor cores, and no identity block, which passes values on in 16 bits"
    configs = _overlap(pair, tokens, processors, cublas=False)
    return [best_jobs(placed, tokens, processors) for placed in pair] if isinstance(configs, str) else configs


def step_on_codes(request: Request) -> StepConfig | str:
    stage, codec = request.placed.stage, cast(ScalarCodec, request.codec)
    if request.tokens > 2 or stage.granule < 64 or (codec.group or 0) % 64:
        return "it takes one or two tokens, where sizes and groups of codes are multiples of 64"
    # The threads that share a column should each have one or two runs of 16 bytes.
    runs = stage.values * codec.bits // (128 * max(1, sum(p.width for p in stage.fused if p.depth)))
    if runs >= 100:
        return StepConfig(4, 128)
    wide = stage.target_width > 64 * request.processors
    return StepConfig(16, 32 if runs > 48 else 16) if wide else StepConfig(4, 64) if runs > 24 else StepConfig(8, 32)


def portable_on_codes(request: Request) -> PortableConfig | str:
    if request.tokens > 64:
        return "each block of 64 tokens would unpack the codes again"
    if request.placed.stage.granule < 8 or (cast(ScalarCodec, request.codec).group or 0) % 64:
        return "it needs sizes that are multiples of 8, and groups of codes that are multiples of 64"
    return portable_config(request.placed.stage, request.tokens, request.processors)._replace(prefetch=0)


def step(request: Request) -> StepConfig | str:
    # Before a narrow second stage, as in a layer of keys, this kernel is the slower one.
    if request.tokens == 1 and _is_narrow_and_deep(request.placed.stage) and request.plan.shape[0] >= 4096:
        return StepConfig(2, 256, 8)
    return "it takes one token, in a narrow first stage before a wide second one"


def hopper(request: Request) -> HopperConfig | str:
    # Its narrowest jobs are 128 tokens by one chunk, and too few of those leave the card idle.
    if request.tokens <= 64 or _items(request.placed, 1, request.tokens) <= request.processors // 5:
        return "it needs over 64 tokens, sizes that are multiples of 64, and jobs for a fifth of the card"
    return (
        _CUBLAS_IS_FASTER if _prefers_cublas(request) else best_jobs(request.placed, request.tokens, request.processors)
    )


def portable(request: Request) -> PortableConfig | str:
    if _prefers_cublas(request):
        return _CUBLAS_IS_FASTER
    stage, tokens, processors = request.placed.stage, request.tokens, request.processors
    config = portable_config(stage, tokens, processors)
    # On Hopper, few blocks need the larger shared memory to keep enough loads in flight. It leaves no room for the next
    # kernel to start beside them, which counts for more in a small stage.
    if request.hopper and config.block_m == 64 and _blocks(stage, tokens, config) <= processors and stage.values > 5e6:
        return config._replace(block_k=2 * config.block_k)
    # After cuBLAS the narrow block is erratic: up to 15% slower at some token counts, and never much faster.
    after_cublas = request.number and _prefers_cublas(request._replace(number=request.number - 1))
    return _SQUARE if request.hopper and after_cublas and config == _NARROW else config


def cublas(request: Request) -> str | None:
    starts = (n for p in request.placed.stage.joined if p.depth for n in (p.offset, p.source, p.target))
    aligned = not any(start * request.variant.dtype.itemsize % 16 for start in starts)
    return None if aligned else "it needs tiles and ranks that are aligned to 16 bytes"
