"""What the trellis kernels read in a layer's table. All functions are pure.

Both products read one matrix, the *source*. It has a row for each token: the intermediates of the low-rank tiles, and
then the rotated input. Each tile's or tile column's part is padded with zeros, so that no kernel masks its depth.

A *band* is the rows of the weight that share their scales and their part of the source: a low-rank tile of the inner
factor, or a tile row of the outer one. It has a *segment* for each of its panels. A program multiplies a *strip* of one
band's rows.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from blrinfer.formats.layout import round_up
from blrinfer.formats.tlr import Tile, TLRLayout
from blrinfer.formats.trellis import BLOCK, Panel, TrellisFactor

PADDING = 128  # the deepest step of any product
CHUNK = 64  # columns of the source that a warp multiplies at a time
VECTOR_BYTES = 16
BEYOND = 2**30  # the rows of the band that ends a list, where a search for a strip that the layer lacks stops


class Member(NamedTuple):
    """A layer's tiles and their panels. An empty layer has no panels, and none of its tensors is read."""

    layout: TLRLayout
    outer: Mapping[Tile, Panel]
    inner: Mapping[Tile, Panel]
    offsets: Sequence[int]  # of the outer codes and scales and of the inner ones, from the pointers that a kernel gets

    @classmethod
    def of(cls, layout: TLRLayout, factors: Sequence[TrellisFactor], offsets: Sequence[int] = (0,) * 4) -> "Member":
        outer, inner = (dict(zip(own.tiles, own.panels, strict=True)) for own in factors)
        return cls(layout, outer, inner, offsets)


class Band(NamedTuple):
    rows: int  # that are written
    used_rows: int  # the others are written as zeros
    target: int  # the first column that is written
    scales: int
    span: int  # whose step, if the source is rounded, is the unit of the band's sums
    segments_at: int
    segments: int


class Segment(NamedTuple):
    codes: int
    blocks: int  # in one row of the panel
    depth: int
    bits: int
    source: int  # the first column that is read
    rescales: int  # 1 if the sums so far are in the input's step, and must be brought to the band's
    levels: int = 0  # its first line, if the factor is unpacked as `levels.py` does it


class Span(NamedTuple):
    """Chunks of the source that are rounded with one step for each token. The input is span 0."""

    first: int
    chunks: int
    floored: int  # 1 if the step must be at least the input's, so that rescaling cannot overflow a sum


class Bands(NamedTuple):
    """One factor's bands, deepest first."""

    at: int
    rows: tuple[int, ...]
    depths: tuple[int, ...]
    granule: int  # the largest power of two, up to 8, that divides each band's rows and target
    lines: int  # of PADDING levels, in all segments

    def strips(self, height: int) -> int:
        return sum(-(-rows // height) for rows in self.rows)


class Spans(NamedTuple):
    """The spans that one pass writes."""

    at: int
    first: int  # the number of the first
    size: int  # how many
    chunks: int  # of the longest
    granule: int  # the largest power of two, up to 8, that divides the width of each part that is read


class Schedule(NamedTuple):
    inner: Bands
    outer: Bands
    inputs: Spans
    intermediates: Spans
    chunks_at: int  # for each chunk: the column that it is read from, and how many more belong to its part
    intermediate_width: int
    width: int  # of the whole source


class Entry(NamedTuple):
    """The start of an expert's row in a directory: the places of its schedule, and the counts of its spans."""

    inner: int
    outer: int
    inputs: int
    input_spans: int
    intermediates: int
    intermediate_spans: int
    chunks: int
    input_scales: int  # their offset, in vectors


FIELDS = Entry(*range(len(Entry._fields)))


def _append(table: list[int], entries: Iterable[Sequence[int]]) -> int:
    at = len(table)
    table.extend(field for entry in entries for field in entry)
    return at


def _segment(panel: Panel, offset: int, source: int, rescales: bool = False) -> Segment:
    blocks = -(-panel.columns // BLOCK)
    return Segment(offset + panel.codes, blocks, panel.used_columns, panel.bits, source, int(rescales))


def _place_bands(bands: list[tuple[Band, list[Segment]]], table: list[int]) -> Bands:
    by_depth = sorted(((sum(s.depth for s in own), band, own) for band, own in bands), key=lambda entry: -entry[0])
    placed, lines = [], 0
    for _, band, own in by_depth:
        strips = -(-band.used_rows // PADDING)
        *starts, lines = accumulate((strips * round_up(s.depth, PADDING) for s in own), initial=lines)
        at = _append(table, (segment._replace(levels=start) for segment, start in zip(own, starts, strict=True)))
        placed.append(band._replace(segments_at=at, segments=len(own)))
    granule = math.gcd(8, *(size for band in placed for size in (band.rows, band.target)))
    rows, depths = tuple(band.rows for band in placed), tuple(entry[0] for entry in by_depth)
    return Bands(_append(table, [*placed, Band(BEYOND, 0, 0, 0, 0, 0, 0)]), rows, depths, granule, lines)


def intermediate_width(members: Sequence[Member]) -> int:
    return sum(round_up(tile.rank, PADDING) for own in members for tile in own.layout.tiles if tile.kind == "low-rank")


def place_schedule(members: Sequence[Member], widths: Sequence[int], middle: int, table: list[int]) -> Schedule:
    """Append the bands, segments, spans and chunks of layers that read one input to `table`, and return their places.

    The layers' outputs follow one another. Their tiles have these `widths`, and the input starts at column `middle`.
    """
    *lefts, width = accumulate((round_up(size, PADDING) for size in widths), initial=middle)
    first, second, spans = [], [], [Span(middle // CHUNK, (width - middle) // CHUNK, 0)]
    end = target = 0
    for layout, outer, inner, (outer_codes, outer_scales, inner_codes, inner_scales) in members:
        low_rank = [tile for tile in layout.tiles if tile.kind == "low-rank"]
        *starts, end = accumulate((round_up(tile.rank, PADDING) for tile in low_rank), initial=end)
        start_of = dict(zip(low_rank, starts, strict=True))
        for t, panel in inner.items():
            band = Band(round_up(t.rank, PADDING), t.rank, start_of[t], inner_scales + panel.scales, 0, 0, 0)
            first.append((band, [_segment(panel, inner_codes, lefts[t.column])]))
        for row, (top, height) in enumerate(zip(accumulate(layout.heights, initial=0), layout.heights, strict=False)):
            dense = [t for t in outer if t.row == row and t.kind == "dense"]
            own = [tile for tile in low_rank if tile.row == row]
            segments = [_segment(outer[t], outer_codes, lefts[t.column]) for t in dense]
            segments += [_segment(outer[t], outer_codes, start_of[t], bool(dense) and t is own[0]) for t in own]
            if own:
                chunks = sum(round_up(tile.rank, PADDING) for tile in own) // CHUNK
                spans.append(Span(start_of[own[0]] // CHUNK, chunks, int(bool(dense))))
            used, span = height * bool(outer), len(spans) - 1 if own else 0
            second.append((Band(height, used, target + top, outer_scales + top, span, 0, 0), segments))
        target += layout.shape[0]

    parts = [(0, middle), *zip(accumulate(widths, initial=0), widths, strict=False)]
    reads = ((left + n, size - n) for left, size in parts for n in range(0, round_up(size, PADDING), CHUNK))
    inputs = Spans(_append(table, spans[:1]), 0, 1, spans[0].chunks, math.gcd(8, *widths))
    rest = Spans(_append(table, spans[1:]), 1, len(spans) - 1, max((span.chunks for span in spans[1:]), default=0), 8)
    bands = _place_bands(first, table), _place_bands(second, table)
    return Schedule(*bands, inputs, rest, _append(table, reads), middle, width)
