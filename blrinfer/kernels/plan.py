"""A layer as stages of plain matrix products, and the table that describes them to a kernel. All functions are pure.

A dense layer is one stage, and a TLR layer two. Its stage 1 multiplies the input by the inner factors into an
intermediate, [tokens, total rank]. The columns are ordered by tile row, so stage 2 needs one product for each tile row,
and the sum over input tiles is that product's reduction.

A layer has one table, the same for every token count, so nothing is uploaded once the layer is on its device and any
call can be captured in a CUDA graph.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor

from blrinfer.formats.codecs import FLOAT, Codec, Fp8, Tensors
from blrinfer.formats.layout import DenseLayout, Layout, cut
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import BLOCK, Panel, TrellisFactor
from blrinfer.formats.weight import parse_key
from blrinfer.kernels.bands import Member, intermediate_width, place_schedule

WORKSPACE_BYTES = 256 * 2**20  # for the intermediates of one call
RUN_TOKENS = 1024  # a long input goes through the stages in runs of a multiple of this
TRELLIS_RUN_TOKENS = 4096  # every strip reads them all, so they should stay in the L2 cache
CHUNK = 64  # columns in one TMA block: 128 bytes, the widest swizzle
JOB_WIDTHS = (4, 3.5, 3, 2.5, 2, 1)  # a list of jobs for each: the most chunks that a product's jobs have on average
MAX_MATRICES = 4  # the Hopper kernel's descriptors for one factor
UNPACK_COLUMNS = 256  # of one row of trellis blocks, which one program unpacks


class Product(NamedTuple):
    """`target[:, target:][:, :width] = source[:, source:][:, :depth] @ panel`, plus a carry.

    The panel starts at `offset` in the packed factor. The carry is what an identity block contributes:
    `carry` columns of the source, from `carry_from` on, are added to the first columns of the result.
    """

    width: int
    depth: int
    source: int
    target: int
    offset: int
    carry: int = 0
    carry_from: int = 0


@dataclass(frozen=True, eq=False)
class Stage:
    """Products that together write every column of the target once."""

    products: tuple[Product, ...]  # in the order of their panels in the packed factor
    factor: int  # which of the layout's factors holds the panels
    inner: bool  # it writes an intermediate
    source_width: int
    target_width: int
    by_width: bool  # panels are stored [width, depth], as inner ones always are, and not [depth, width]

    @cached_property
    def joined(self) -> tuple[Product, ...]:
        """The products, with neighbours joined wherever the result is still one plain product."""
        return _join(self.products) if self.inner else self.products

    @cached_property
    def scatter(self) -> tuple[int, ...] | None:
        """Where each column of the `fused` products belongs in the target, or None if it stays in place."""
        columns = tuple(column for p in self.products for column in range(p.target, p.target + p.width))
        return None if columns == tuple(range(self.target_width)) else columns

    @cached_property
    def fused(self) -> tuple[Product, ...]:
        """The products of a kernel that can scatter its columns: one for each tile column's whole panel."""
        starts = accumulate((p.width for p in self.products), initial=0)
        in_order = [p._replace(target=start) for p, start in zip(self.products, starts, strict=False)]
        return _join(in_order) if self.inner else self.products

    @cached_property
    def uniform(self) -> bool:
        """Whether it is one batched GEMM, as Monarch's second stage is."""
        (width, depth, *_), count = self.products[0] if self.products else (0, 0), len(self.products)
        alike = (Product(width, depth, n * depth, n * width, n * width * depth) for n in range(count))
        return count > 1 and self.source_width == count * depth > 0 and self.products == tuple(alike)

    @cached_property
    def granule(self) -> int:
        """The largest power of two, up to 64, that divides every size, stride and offset."""
        return math.gcd(64, self.source_width, self.target_width, *(n for p in self.products for n in p))

    @cached_property
    def values(self) -> int:
        """Factor values that the stage reads, which is also its multiply-adds for each token."""
        return sum(p.width * p.depth for p in self.products)


def _join(products: Iterable[Product]) -> tuple[Product, ...]:
    joined: list[Product] = []
    for product in products:
        last = joined[-1] if joined else None
        if (
            last is not None
            and (product.source, product.depth) == (last.source, last.depth)
            and product.target == last.target + last.width
            and not product.carry
        ):
            joined[-1] = last._replace(width=last.width + product.width)
        else:
            joined.append(product)
    return tuple(joined)


def stages(layout: Layout, transposed: bool = False) -> tuple[Stage, ...]:
    """Return the stages in the order in which they run. `transposed` is for factors ordered by `Layout.by_depth`.

    A structure whose stages are not products with panels, as BLAST's are not, has none here and runs as a whole layer.
    """
    out_features, in_features = layout.shape
    if isinstance(layout, DenseLayout):
        return (Stage((Product(out_features, in_features, 0, 0, 0),), 0, False, in_features, out_features, True),)
    if not isinstance(layout, TLRLayout):
        return ()
    starts = list(accumulate((tile.stored_rank for tile in layout.tiles), initial=0))
    placed = list(zip(layout.tiles, starts, strict=False))

    first = []
    for tile, start in sorted(placed, key=lambda pair: pair[0].column):
        pivots, (rank, depth) = tile.inner_pivots, tile.inner_shape
        if rank:
            first.append(Product(rank, depth, tile.left + pivots, start, tile.inner_offset, pivots, tile.left))

    second = []
    for _, group in groupby(placed, key=lambda pair: pair[0].row):
        row = list(group)
        tile, start = row[0]
        pivots, depth = tile.outer_pivots, sum(member.stored_rank for member, _ in row)
        if pivots:
            second.append(Product(pivots, 0, start, tile.top, tile.outer_offset, pivots, start))
        if pivots < tile.height:
            second.append(Product(tile.height - pivots, depth, start, tile.top + pivots, tile.outer_offset))

    rank = starts[-1]
    inner = Stage(tuple(first), 1, True, in_features, rank, True)
    return inner, Stage(tuple(second), 0, False, rank, out_features, transposed)


def gradient_stages(layout: Layout, transposed: bool) -> tuple[Stage, ...]:
    """Return the stages that gradients go through. Transposed panels of dense tiles are one matrix, and one stage."""
    tiles = layout.tiles if transposed and isinstance(layout, TLRLayout) else ()
    if tiles and all(tile.inner_pivots == tile.stored_rank == tile.width for tile in tiles):
        return stages(DenseLayout(*layout.shape))
    return stages(layout, transposed)


class Matrix(NamedTuple):
    """A run of the packed factor with one row length, so that one TMA descriptor covers it."""

    offset: int
    rows: int
    columns: int


class Job(NamedTuple):
    """Up to four chunks of one product's columns: the Hopper kernel's unit of work for 128 tokens."""

    steps: int  # the depth, in chunks
    chunks: int
    carry: int  # in chunks
    source: int
    carry_from: int
    matrix: int
    row: int
    column: int
    targets: tuple[int, ...]  # the first target column of each chunk, padded to four


class Jobs(NamedTuple):
    """One list of jobs and its place in the table."""

    at: int
    jobs: tuple[Job, ...]


@dataclass(frozen=True, eq=False)
class Placed:
    """A stage, with the places of its parts in the layer's table."""

    stage: Stage
    fused_at: int  # the fields of each fused product
    scatter_at: int
    pointers_at: int  # the source, panel and target offsets of the joined products, as three rows
    matrices: tuple[Matrix, ...]
    jobs: dict[float, Jobs]  # by width; empty where the Hopper kernel cannot run the stage
    copies_at: int  # the source column, or -1, and the target column of each chunk that has no depth
    copy_count: int
    paired: bool  # the matrices, and the jobs' steps and sources, count pairs of 8-bit values


def _matrices(stage: Stage) -> tuple[tuple[Matrix, ...], list[tuple[int, int]]]:
    """Return the factor's matrices, and for each fused product its matrix and its first row there."""
    matrices: list[Matrix] = []
    origins = []
    for product in stage.fused:
        rows, columns = (product.width, product.depth) if stage.by_width else (product.depth, product.width)
        if product.depth == 0:
            origins.append((0, 0))
            continue
        if not matrices or matrices[-1].columns != columns:
            matrices.append(Matrix(product.offset, 0, columns))
        origins.append((len(matrices) - 1, matrices[-1].rows))
        matrices[-1] = matrices[-1]._replace(rows=matrices[-1].rows + rows)
    return tuple(matrices), origins


def _jobs(stage: Stage, origins: list[tuple[int, int]], width: float) -> tuple[Job, ...]:
    place = stage.scatter or range(stage.target_width)
    jobs = []
    for product, (matrix, first_row) in zip(stage.fused, origins, strict=True):
        start = 0
        for size in cut(product.width, math.ceil(product.width / CHUNK / width), CHUNK) if product.depth else ():
            chunks = size // CHUNK
            carry = max(0, min(chunks, (product.carry - start) // CHUNK))
            row, column = (first_row + start, 0) if stage.by_width else (first_row, start)
            targets = tuple(place[product.target + start + min(c, chunks - 1) * CHUNK] for c in range(4))
            steps, carry_from = product.depth // CHUNK, product.carry_from + start
            jobs.append(Job(steps, chunks, carry, product.source, carry_from, matrix, row, column, targets))
            start += size
    # Longest first: dealt out to and fro, they leave every multiprocessor about the same work.
    return tuple(sorted(jobs, key=lambda job: -job.steps * job.chunks))


def _copies(stage: Stage) -> list[tuple[int, int]]:
    place = stage.scatter or range(stage.target_width)
    return [
        (product.carry_from + start if start < product.carry else -1, place[product.target + start])
        for product in stage.fused
        if not product.depth
        for start in range(0, product.width, CHUNK)
    ]


def _in_pairs(job: Job) -> Job:
    """Count the job's depth in pairs of 8-bit values. A last half step reads zeros past its matrix's columns."""
    return job._replace(steps=-(-job.steps // 2), source=job.source // 2)


def place(stage: Stage, table: list[int], paired: bool = False) -> Placed:
    """Append the stage's parts to `table`, and return their places."""

    def append(values: Iterable[int]) -> int:
        at = len(table)
        table.extend(values)
        return at

    fused_at = append(field for product in stage.fused for field in product)
    scatter_at = append(stage.scatter or ())
    gemms = [product for product in stage.joined if product.depth]
    pointers_at = append([p.source for p in gemms] + [p.offset for p in gemms] + [p.target for p in gemms])
    matrices, origins = _matrices(stage)
    jobs, copies = {}, []
    if stage.granule == CHUNK and 0 < len(matrices) <= MAX_MATRICES:
        copies = _copies(stage)
        for width in JOB_WIDTHS:
            listed = tuple(_in_pairs(job) if paired else job for job in _jobs(stage, origins, width))
            jobs[width] = Jobs(append(field for job in listed for field in (*job[:-1], *job.targets)), listed)
    copies_at = append(column for copy in copies for column in copy)
    if paired:
        matrices = tuple(Matrix(offset // 2, rows, columns // 2) for offset, rows, columns in matrices)
    return Placed(stage, fused_at, scatter_at, pointers_at, matrices, jobs, copies_at, len(copies), paired)


class Unpacking(NamedTuple):
    """A trellis factor's place in the table, which has each panel's first program and then its fields."""

    at: int
    panels: int
    programs: int
    granule: int  # the largest power of two, up to 8, that divides every panel's columns, stride and target


def place_panels(panels: Sequence[Panel], table: list[int]) -> Unpacking:
    """Append a trellis factor's panels to `table`, and return their place."""
    counts = (-(-panel.rows // BLOCK) * -(-panel.columns // UNPACK_COLUMNS) for panel in panels)
    at, (*starts, programs) = len(table), accumulate(counts, initial=0)
    table.extend(field for start, panel in zip(starts, panels, strict=True) for field in (start, *panel))
    return Unpacking(
        at, len(panels), programs, math.gcd(8, *(n for p in panels for n in (p.columns, p.stride, p.target)))
    )


class Plan:
    """What the kernels need to know of a layout and a codec, on any device and at any token count."""

    def __init__(self, layout: Layout, codec: Codec = FLOAT) -> None:
        self.layout, self.codec, self.encoded, self.shape = layout, codec, codec != FLOAT, layout.shape
        self.factor_shapes, self.codecs = layout.coded_shapes, codec.for_factors(layout)
        # If it is not 0, the last stored tensor has the input's scales, and the stages read the rotated input.
        self.rotation = layout.rotation if isinstance(layout, RotatedLayout) else 0
        like = torch.empty(0, device="meta")
        factors = zip(self.codecs, layout.factor_shapes.values(), strict=True)
        stored = [tensor for own, shape in factors for tensor in own.empty(shape, like)]
        # For each stored tensor and the bias: whether it is floating-point, and its count of values, or else of bytes.
        self.sizes = [(True, t.numel()) if t.is_floating_point() else (False, t.nbytes) for t in stored]
        self.sizes.append((True, self.shape[0]))
        self.interleaved = isinstance(layout, TLRLayout) and layout.interleaved
        self.table: list[int] = []
        self.stages = [place(stage, self.table) for stage in stages(layout, codec.quantized)]
        self.gradient_stages = gradient_stages(layout, codec.quantized)
        self.intermediates = [placed.stage.target_width for placed in self.stages[:-1]]
        self.paired: list[Placed] = []  # the leading stages again, for fp8 tensor cores
        if codec == Fp8(None) and all(placed.jobs for placed in self.stages):
            # A pivoted basis amplifies the rounding of the intermediate, as it does that of the factors.
            pivoted = isinstance(layout, TLRLayout) and any(tile.kind == "pivoted" for tile in layout.tiles)
            self.paired = [place(own.stage, self.table, paired=True) for own in self.stages[: 1 if pivoted else None]]
        trellises = {n: own for n, own in enumerate(self.codecs) if isinstance(own, TrellisFactor) and own.panels}
        self.unpacking = {number: place_panels(own.panels, self.table) for number, own in trellises.items()}
        self.schedule = None
        if isinstance(layout, RotatedLayout) and trellises:
            members = [Member.of(layout, cast(list[TrellisFactor], self.codecs[:2]))]
            self.schedule = place_schedule(members, layout.widths, intermediate_width(members), self.table)

    def new_table(self, device: torch.device | str) -> Tensor:
        return torch.tensor(self.table, dtype=torch.int64, device=device)

    def by_factor(self, tensors: Sequence[Tensor]) -> list[Tensors]:
        """Group the stored tensors into a tuple for each factor."""
        size = len(self.codec.suffixes)
        return [tuple(tensors[start : start + size]) for start in range(0, len(tensors), size)]

    def run_length(self, itemsize: int) -> int:
        """Return the most tokens that go through all stages together, which bounds the intermediates."""
        if self.schedule:
            return TRELLIS_RUN_TOKENS
        width = sum(self.intermediates)
        return max(1, WORKSPACE_BYTES // (width * itemsize * RUN_TOKENS)) * RUN_TOKENS if width else 2**62


@lru_cache(maxsize=8192)
def plan_for(key: str) -> Plan:
    """Return the plan of the weight that has this `Weight.key`."""
    return Plan(*parse_key(key))
