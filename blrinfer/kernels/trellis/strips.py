"""What both product kernels do around their loop: finding a strip in the table, and scaling and storing its sums."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from blrinfer.kernels.bands import Band, Segment

_BAND, _SEGMENT = gl.constexpr(len(Band._fields)), gl.constexpr(len(Segment._fields))


@gluon.jit
def _field(entry: gl.tensor, NUMBER: gl.constexpr) -> gl.tensor:
    return gl.load(entry + NUMBER).to(gl.int32)


@gluon.jit
def find_strip(table: gl.tensor, at: gl.tensor, strip: gl.tensor, ROWS: gl.constexpr) -> gl.tuple:
    """Return the strip's first row within its band, the band's first five fields, its segments and their count."""
    band = table + at
    rows = _field(band, 0)
    while strip * ROWS >= rows:
        strip -= gl.cdiv(rows, ROWS)
        band += _BAND
        rows = _field(band, 0)
    fields = rows, _field(band, 1), _field(band, 2), _field(band, 3), _field(band, 4)
    return strip * ROWS, fields, table + _field(band, 5), gl.where(strip * ROWS < fields[1], _field(band, 6), 0)


@gluon.jit
def read_segment(segments: gl.tensor, number: gl.tensor) -> gl.tuple:
    entry = segments + number * _SEGMENT
    return gl.load(entry), _field(entry, 1), _field(entry, 2), _field(entry, 3), _field(entry, 4), _field(entry, 5)


@gluon.jit
def part_of(depth: gl.tensor, part: gl.tensor, parts: gl.tensor, STEP: gl.constexpr) -> gl.tuple:
    """Return the first and the last column, plus one, of a program's part of a segment."""
    steps = gl.cdiv(depth, STEP)
    return steps * part // parts * STEP, gl.minimum(steps * (part + 1) // parts * STEP, depth)


@gluon.jit
def rescaled(sums: gl.tensor, steps: gl.tensor, own_steps: gl.tensor) -> gl.tensor:
    """Bring int32 sums from the unit that `steps` points to, for each token, to that of `own_steps`."""
    return (sums.to(gl.float32) * (gl.load(steps) / gl.load(own_steps))).to(gl.int32)


@gluon.jit
def outputs_of(sums: gl.tensor, ends: gl.tuple, band: gl.tuple, corner: gl.tuple, UNIT: gl.constexpr) -> gl.tensor:
    """Return the outputs of sums [tokens, rows] whose first token and row, and part, are `corner`."""
    scales, steps, steps_width, bias, target, _, _ = ends
    _, used_rows, first_column, first_scale, span = band
    row = corner[1] + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    scale = gl.load(scales + first_scale + row, mask=row < used_rows, other=0.0).to(gl.float32) * UNIT
    values = sums.to(gl.float32) * scale[None, :]
    if steps is not None:
        token = corner[0] + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))
        values *= gl.load(steps + span * steps_width + token)[:, None]
    if bias is not None:
        values += gl.load(bias + first_column + row, mask=row < used_rows, other=0.0).to(gl.float32)[None, :]
    return values.to(target.dtype.element_ty)


@gluon.jit
def store_outputs(values: gl.tensor, ends: gl.tuple, band: gl.tuple, corner: gl.tuple, GRANULE: gl.constexpr) -> None:
    target, tokens, width = ends[4], ends[5], ends[6]
    # Rounding to the granule changes no value, and shows the compiler that it may store whole vectors.
    rows, first, width = band[0] // GRANULE * GRANULE, band[2] // GRANULE * GRANULE, width // GRANULE * GRANULE
    token = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    row = corner[1] // 16 * 16 + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    start = target + (corner[2] * tokens + corner[0]).to(gl.int64) * width + first
    gl.store(start + (token * width + row), values, mask=(token < tokens - corner[0]) & (row < rows))
