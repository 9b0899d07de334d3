"""Every structure times every codec: records, slices and joins."""

import json
from itertools import accumulate, pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.codecs import CODECS
from blrinfer.formats.layout import DenseLayout
from blrinfer.formats.tlr import MonarchLayout
from blrinfer.formats.weight import STRUCTURES, JoinedWeight, Weight, join, parse_key
from tests.kernels.cases import ALIGNED, SMALL, layout, layouts, rotated_layouts
from workbench import synthetic
from workbench.synthetic import random_matrix

sides = st.integers(1, 24)


def monarch(rows, columns, height, width, rank, interleaved):
    ranks, pivots = (((value,) * columns,) * rows for value in (min(rank, height, width), 0))
    return MonarchLayout((height,) * rows, (width,) * columns, ranks, pivots, interleaved=interleaved)


LAYOUTS = {
    "dense": st.builds(DenseLayout, sides, sides),
    "tlr": layouts(),
    "monarch": st.builds(monarch, st.integers(1, 4), st.integers(1, 4), sides, sides, sides, st.booleans()),
    "blast": st.builds(BlastLayout, st.integers(1, 4), st.integers(1, 4), sides, sides, st.integers(0, 9)),
    "rotated": rotated_layouts(),
}
ROUNDED = [name for name, codec in CODECS.items() if not codec.searched]  # these store any structure
PAIRS = [*product(STRUCTURES, ROUNDED), ("rotated", "trellis")]


def edges_of(weight, dim):
    """Every place at which the weight can be sliced."""
    shape = weight.layout
    if weight.codec.name == "trellis":
        tiles = pairwise(accumulate((shape.heights, shape.widths)[dim], initial=0))
        step = max(16, shape.rotation) if dim else 16
        return [*(edge for start, stop in tiles for edge in range(start, stop, step)), weight.shape[dim]]
    steps = len(shape.heights) if getattr(shape, "interleaved", False) else 1, getattr(shape, "rotation", 1)
    return range(0, weight.shape[dim] + 1, steps[dim])


def random_weight(shape, codec):
    """Padding is zero, as a layout requires. Float64 makes the products of a slice those of the whole."""
    if shape.kind == "rotated":
        return synthetic.random_weight(shape, torch.float64, "cpu", CODECS[codec])
    if hasattr(shape, "tiles"):
        factors = random_matrix(shape, torch.float64, "cpu")[1:]
    else:
        factors = [torch.randn(size, dtype=torch.float64) for size in shape.factor_shapes.values()]
    return Weight.encode(shape, factors, CODECS[codec])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("structure", "codec"), [*((name, "float") for name in STRUCTURES), ("rotated", "trellis")])
@settings(max_examples=10)
@given(data=st.data())
def test_a_span_is_enclosed_by_the_nearest_edges(structure, codec, data):
    weight, dim = random_weight(data.draw(LAYOUTS[structure]), codec), data.draw(st.integers(0, 1))
    start, edges = data.draw(st.integers(0, weight.shape[dim] - 1)), edges_of(weight, dim)
    stop = data.draw(st.integers(start + 1, weight.shape[dim]))
    nearest = max(edge for edge in edges if edge <= start), min(edge for edge in edges if edge >= stop)
    assert weight.enclosing(dim, start, stop) == nearest


def test_every_structure_is_drawn():
    assert LAYOUTS.keys() == STRUCTURES.keys()
    assert {codec for _, codec in PAIRS} == CODECS.keys()


@pytest.mark.parametrize(("structure", "codec"), PAIRS)
@settings(max_examples=25)
@given(data=st.data())
def test_slicing_then_joining_gives_back_the_weight(structure, codec, data):
    weight = random_weight(data.draw(LAYOUTS[structure]), codec)
    dense, spans = weight.to_dense(), []
    for dim, length in enumerate(weight.shape):
        edges = data.draw(st.sets(st.sampled_from(edges_of(weight, dim)), max_size=3))
        spans.append(list(pairwise(sorted({0, length, *edges}))))
    parts = [weight.slice(0, *span) for span in spans[0]]
    assert all(type(part.codec) is type(weight.codec) and parse_key(part.key) == part[:2] for part in parts)
    joined = join(parts)
    assert joined.shape == weight.shape
    assert_same(joined.to_dense(), dense)
    for whole in (weight, joined):
        assert_same(torch.cat([whole.slice(1, *span).to_dense() for span in spans[1]], 1), dense)
    assert_same(torch.cat([joined.slice(0, *span).to_dense() for span in spans[0]]), dense)


@pytest.mark.parametrize("codec", ROUNDED)
@pytest.mark.parametrize("name", ALIGNED)
def test_slices_at_the_edges_of_tiles_store_nothing_twice_and_merge_again(name, codec):
    weight = random_weight(ALIGNED[name], codec)
    for dim, sizes in enumerate((weight.layout.heights, weight.layout.widths)):
        parts = [weight.slice(dim, sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
        assert sum(part.layout.values for part in parts) == weight.layout.values
        if dim == 0:
            merged = join(parts)
            assert merged[:2] == weight[:2]
            torch.testing.assert_close(merged.tensors, weight.tensors, rtol=0, atol=0)


def test_members_of_any_mix_join():
    members = [
        random_weight(DenseLayout(8, 136), "float"),
        random_weight(DenseLayout(5, 136), "float"),
        random_weight(SMALL["outer-pivots"], "float"),
        random_weight(layout([40], [136], [[16]]), "float"),
        random_weight(layout([40], [136], [[16]], [[8]]), "float"),
        *(random_weight(layout([40], [136], [[16]]), "fp8") for _ in range(2)),
        random_weight(BlastLayout(2, 2, 3, 68, 4), "int4"),
    ]
    joined = join(members)
    assert isinstance(joined, JoinedWeight)
    assert [member.shape[0] for member in joined.members] == [13, 320, 40, 40, 6]
    assert_same(joined.to_dense(), torch.cat([member.to_dense() for member in members]))


@pytest.mark.parametrize(("structure", "codec"), [pair for pair in PAIRS if pair[0] != "dense"])
@settings(max_examples=10)
@given(data=st.data())
def test_a_record_gives_the_shapes_of_the_tensors(structure, codec, data):
    weight = random_weight(data.draw(LAYOUTS[structure]), codec)
    empty = Weight.from_record(json.loads(json.dumps(weight.to_record())), torch.empty(0, dtype=torch.float64))
    assert empty[:2] == weight[:2]
    assert {n: (t.shape, t.dtype) for n, t in empty.tensors.items()} == {
        n: (t.shape, t.dtype) for n, t in weight.tensors.items()
    }


@pytest.mark.parametrize("count", [0, 1, 130, 2560])
@pytest.mark.parametrize("codec", [CODECS[name] for name in ROUNDED], ids=ROUNDED)
def test_a_codec_has_its_size_and_about_its_error(codec, count):
    values = torch.randn(count)
    stored = codec.encode(values, torch.float32)
    assert (codec.decode(stored, (count,)) - values).square().sum() <= 2 * codec.expected_error * values.square().sum()
    if count == 2560:
        assert sum(part.nbytes for part in stored) == pytest.approx(count * codec.bytes_per_value(4), abs=4)


def test_mistakes_are_named():
    weight = random_weight(SMALL["interleaved"], "float")
    with pytest.raises(BlrinferError, match="multiples of 3"):
        weight.slice(0, 0, 4)
    with pytest.raises(BlrinferError, match="not within the 120 inputs"):
        weight.slice(1, 100, 121)
    with pytest.raises(BlrinferError, match=r"one number of inputs.*\[60, 120\]"):
        join([weight, weight.slice(1, 0, 60)])
