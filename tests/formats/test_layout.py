import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blrinfer.errors import BlrinferError
from blrinfer.formats.grid import Grid
from blrinfer.formats.layout import cut
from blrinfer.formats.tlr import Factors, TLRLayout, pack
from tests.kernels.cases import SMALL, layout, layouts
from workbench.synthetic import random_matrix


def test_outer_factors_go_by_tile_row_and_inner_factors_by_tile_column():
    shape = layout([2, 1], [1, 2], [[1, 2], [1, 0]], alignment=1)
    factors = [
        Factors(torch.full((tile.rank, tile.height), n + 1.0), torch.full((tile.rank, tile.width), -n - 1.0))
        for n, tile in enumerate(shape.tiles)
    ]
    matrix = pack(shape, factors)
    assert matrix.outer.tolist() == [1, 1, 2, 2, 2, 2, 3]
    assert matrix.inner.tolist() == [-1, -3, -2, -2, -2, -2]
    assert matrix.to_dense().tolist() == [[-1, -8, -8], [-1, -8, -8], [-9, 0, 0]]


def test_ranks_are_padded_to_the_alignment_and_not_to_the_largest():
    assert layout([64], [64, 64], [[3, 40]]).values == (8 + 40) * 128


def test_a_pivoted_tile_does_not_store_its_identity():
    assert layout([64], [48], [[16]], [[16]]).values == 16 * (64 + 48 - 16)
    assert layout([64], [48], [[48]], [[48]]).values == 64 * 48


@given(layouts())
def test_factors_and_record_survive_a_round_trip(shape):
    matrix = random_matrix(shape, torch.float64, "cpu")
    again = pack(shape, [matrix.factors(tile) for tile in shape.tiles])
    assert torch.equal(again.outer, matrix.outer) and torch.equal(again.inner, matrix.inner)
    assert TLRLayout.from_record(json.loads(shape.key)) == shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": [[-1]]}, "rank -1"),
        ({"ranks": [[10**12]]}, "outside 0 to 72"),
        ({"ranks": [[1.5]]}, "rank 1.5"),
        ({"ranks": [[1, 2]]}, "1x1 table"),
        ({"ranks": 3}, "lists of lists"),
        ({"pivots": [[24]]}, "from 24 up"),
        ({"pivots": [[3]]}, "multiple of the alignment"),
        ({"heights": [0]}, "positive integers"),
        ({"widths": [2**40]}, "limit"),
        ({"alignment": 3}, "alignment 3"),
        ({"pivot_side": "up"}, "pivot side"),
    ],
)
def test_invalid_record(change, message):
    with pytest.raises(BlrinferError, match=message):
        TLRLayout.from_record(SMALL["whole"].to_record() | change).check_stored()


@given(st.integers(1, 5000), st.integers(1, 40), st.sampled_from([1, 8, 64]))
def test_cut_covers_the_length_in_aligned_pieces(length, parts, alignment):
    pieces = cut(length, parts, alignment)
    assert sum(pieces) == length and min(pieces) > 0 and len(pieces) <= parts
    assert all(piece % alignment == 0 for piece in pieces[:-1])


def test_rows_cut_outputs_and_strips_cut_the_longer_side():
    assert Grid.parse("2x1").over(64, 128)[:2] == ((32, 32), (128,))
    assert Grid.parse("strips:2").over(64, 128)[:2] == ((64,), (64, 64))
    assert Grid.parse("strips:2").over(64, 64)[:2] == ((32, 32), (64,))


@pytest.mark.parametrize("text", ["", "4", "0x4", "strips:0", "4x4x4", "strips"])
def test_invalid_grid(text):
    with pytest.raises(BlrinferError, match="neither strips:N nor ROWSxCOLS"):
        Grid.parse(text)
