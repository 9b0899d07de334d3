"""`--tensor-parallel`: tiles end where shards do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blrinfer
from blrinfer.converters.config import Method
from blrinfer.converters.methods.pruning import NeuronOrder, PrunedConsumer
from blrinfer.converters.methods.whitening import submatrix
from blrinfer.formats.grid import Grid, Shards, rotation_for
from blrinfer.models.layers import compressed_layers
from tests import tiny


def edges(sizes):
    return set(torch.tensor(sizes).cumsum(0).tolist())


@given(st.integers(1, 8), st.integers(1, 90), st.integers(1, 5), st.booleans(), st.booleans())
def test_no_tile_crosses_the_edge_of_a_shard(count, blocks, strips, rotated, inputs):
    side, shards = count * blocks * 16, Shards(count, int(inputs))
    tiling = Grid(strips, strips=True).over(*((96, side) if inputs else (side, 96)), rotated, shards)
    assert sum(tiling[inputs]) == side and edges(tiling[inputs]) >= edges([side // count] * count)
    assert not rotated or rotation_for(*tiling.widths) >= 16


def test_large_shards_keep_the_alignment_of_the_hopper_kernel():
    assert Grid(3, strips=True).over(14336, 4096, True, Shards(4, 0)) == ((3584,) * 4, (4096,), 64)
    assert Grid(2, strips=True).over(4096, 11008, True, Shards(8, 1)) == ((4096,), (1376,) * 8, 16)


@pytest.mark.parametrize(
    ("name", "layer", "heights"), [("phi3", "qkv_proj", (32, 32, 16, 16, 16, 16)), ("gpt2", "c_attn", (32,) * 6)]
)
def test_each_projection_of_a_fused_layer_has_its_own_shards(name, layer, heights):
    model = blrinfer.compress(tiny.model(name), 0.2, structure="tlr", tensor_parallel=2, **tiny.QUICK)
    grids = {key: (own.layout.heights, own.layout.widths) for key, own in compressed_layers(model).items()}
    assert {grid for key, grid in grids.items() if key.endswith(layer)} == {(heights, (64,))}
    assert {grid for key, grid in grids.items() if key.endswith(("o_proj", "attn.c_proj"))} == {((64,), (32, 32))}


def test_pruning_dealt_neurons_is_pruning_sorted_ones():
    weight, inputs = torch.randn(5, 12), torch.randn(40, 12)
    plain = PrunedConsumer(weight, torch.eye(5), hessian := inputs.T @ inputs, Method())
    order = torch.tensor([0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11])
    dealt = PrunedConsumer(weight[:, order], torch.eye(5), submatrix(hessian, order), Method(), shards=3)
    kept = order[NeuronOrder([], "", order, 12, 3).first(6).order]
    assert kept.tolist() == [0, 3, 1, 4, 2, 5] and dealt.loss(6) == pytest.approx(plain.loss(6))
    torch.testing.assert_close(dealt.weight(6), plain.weight(6)[:, kept])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--tensor-parallel", 3), "--tensor-parallel 3 does not divide the model's 4 attention heads"),
        (("--tensor-parallel", 0), "--tensor-parallel must be at least 1"),
        (("--tensor-parallel", 2, "--structure", "blast"), "every shard of a blast layer needs the whole"),
    ],
)
def test_shards_that_cannot_work_are_refused(run, dense_folder, tmp_path, flags, cause):
    code, _, error = run("compress", dense_folder, "-o", tmp_path / "out", *flags)
    assert code == 1 and cause in error and not list(tmp_path.iterdir())
