"""The integer table that tells the GPU kernels what a layer's products are. Pure functions of the stages.

A layer has one table, the same for every token count, so nothing is uploaded once the layer is on its
device and any call can be captured in a CUDA graph.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from blrinfer.formats.layout import cut
from blrinfer.kernels.plan import Stage

CHUNK = 64  # columns in one TMA block: 128 bytes, the widest swizzle
JOB_WIDTHS = (4, 3.5, 3, 2.5, 2, 1)  # a list of jobs for each: the most chunks that a product's jobs have on average
MAX_MATRICES = 4  # the Hopper kernel's descriptors for one factor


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
    """The factor's matrices, and for each fused product its matrix and its first row there."""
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
    """A last half step reads zeros past its matrix's columns."""
    return job._replace(steps=-(-job.steps // 2), source=job.source // 2)


def place(stage: Stage, table: list[int], paired: bool = False) -> Placed:
    """Append the stage's parts to `table`."""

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
