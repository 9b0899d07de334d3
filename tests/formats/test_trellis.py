"""The rotation and the trellis code, against their definitions in docs/checkpoint.md."""

import copy
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode

import blrinfer
from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.formats import rotated as rotations
from blrinfer.formats.layout import round_up
from blrinfer.formats.rotated import ROTATIONS, rotate
from blrinfer.formats.trellis import BITS, INCREMENT, MULTIPLIER, STATE_BITS, Trellis, levels, panel_bytes
from blrinfer.formats.weight import JoinedWeight, Weight, join, trellis_weight
from blrinfer.models.checkpoint.schema import apply_records, layer_records
from blrinfer.models.layers import compressed_layers, replace_layer
from blrinfer.models.linear import CompressedLinear
from tests import tiny
from tests.kernels.cases import ROTATED, SMALL, rotated, rotated_layouts
from tests.models.test_damage import VALUES, places
from workbench.synthetic import random_weight


def example(name="padded"):
    return random_weight(ROTATED[name], torch.float64, "cpu", Trellis())


def sylvester(size):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)]) / 2**0.5
    return matrix


def level(state):
    return (sum(((state * MULTIPLIER + INCREMENT) % 2**32).to_bytes(4, "little")) + 3) // 4 - 128


def read_panel(stream, symbols, bits, state_bits):
    """Take one panel from an iterator over bytes, check that it holds these symbols, and return its levels."""
    found = torch.empty(symbols.shape, dtype=torch.float64)
    for top in range(0, len(symbols), 16):
        for left in range(0, symbols.shape[1], 16):
            ring = "".join(f"{next(stream):08b}"[::-1] for _ in range(32 * bits)) * 2
            states = [int(ring[t * bits :][:state_bits][::-1], 2) for t in range(256)]
            assert [state % 2**bits for state in states] == symbols[top:, left:][:16, :16].flatten().tolist()
            found[top : top + 16, left : left + 16] = torch.tensor(list(map(level, states))).view(16, 16)
    return found


def test_levels_are_the_hash_of_the_state():
    assert levels(16).dtype == torch.int8 and levels(16).tolist() == list(map(level, range(2**16)))


@settings(max_examples=25)
@given(rotated_layouts(), st.sampled_from(STATE_BITS), st.data())
def test_a_decoder_that_goes_bit_by_bit_agrees(layout, state_bits, data):
    bits = [[rank and data.draw(st.sampled_from(BITS)) for rank in row] for row in layout.ranks]
    symbols, size = {}, 0
    for tile in (tile for tile in layout.tiles if tile.rank):
        k, shapes = bits[tile.row][tile.column], [(tile.height, tile.stored_rank), tile.inner_shape]
        outer, inner = (torch.randint(2**k, [round_up(n, 16) for n in own], dtype=torch.uint8) for own in shapes)
        symbols[tile] = outer, None if tile.kind == "dense" else inner
        size += sum(panel_bytes(*own, k) for own in shapes)
    low_rank = sorted((tile for tile in symbols if tile.kind == "low-rank"), key=lambda tile: (tile.column, tile.row))
    ranks = [tile.stored_rank for tile in low_rank]
    scales = [torch.randn(n, dtype=torch.float64) for n in (layout.shape[0], sum(ranks), layout.shape[1])]
    weight = trellis_weight(layout, state_bits, bits, list(map(symbols.get, layout.tiles)), *scales)

    outer, inner = (iter(weight.tensors[name].tolist()) for name in ("outer", "inner"))
    assert weight.tensors["outer"].nbytes + weight.tensors["inner"].nbytes == size
    right, dense = {}, torch.zeros(layout.shape, dtype=torch.float64)
    for tile, own in zip(low_rank, scales[1].split(ranks) if ranks else (), strict=True):
        found = read_panel(inner, symbols[tile][1], bits[tile.row][tile.column], state_bits)
        right[tile] = found[: tile.rank, : tile.width] * own[: tile.rank, None]
    for tile in symbols:
        left = read_panel(outer, symbols[tile][0], bits[tile.row][tile.column], state_bits)[: tile.height, : tile.rank]
        dense[tile.top :, tile.left :][: tile.height, : tile.width] = left @ right[tile] if tile in right else left
    rotation = torch.block_diag(*[sylvester(layout.rotation)] * (layout.shape[1] // layout.rotation))
    torch.testing.assert_close(weight.to_dense(), scales[0][:, None] * dense @ rotation * scales[2])


def test_a_panel_decodes_alike_in_many_chunks(monkeypatch):
    expected = (weight := example()).to_dense()
    monkeypatch.setattr("blrinfer.formats.trellis._CPU_CHUNK", 1)
    assert torch.equal(weight.to_dense(), expected)


@pytest.mark.parametrize("size", ROTATIONS)
def test_the_rotation_has_a_gradient_after_inference_and_tracing(size, monkeypatch):
    monkeypatch.setattr(rotations, "_matrices", {})
    x = torch.randn(3, size, dtype=torch.float64)
    with FakeTensorMode(allow_non_fake_inputs=True):
        rotate(x, size)
    with torch.inference_mode():
        torch.testing.assert_close(rotate(x, size), x @ sylvester(size))
    torch.testing.assert_close(torch.autograd.grad(rotate(x.requires_grad_(), size), x, x)[0], rotate(x, size))


def test_the_rotation_compiles_whole():
    x = torch.randn(3, 32)
    torch.testing.assert_close(torch.compile(rotate, fullgraph=True, backend="aot_eager")(x, 16), rotate(x, 16))


def test_neighbours_merge_only_if_they_read_the_same_rotated_input():
    weight = example("aligned")
    merged = join([weight.slice(0, 0, 128), weight.slice(0, 128, 320)])
    assert merged[:2] == weight[:2]
    torch.testing.assert_close(merged.tensors, weight.tensors, rtol=0, atol=0)
    assert isinstance(join([weight, example("aligned")]), JoinedWeight)
    plain = Weight.encode(weight.layout, weight.factors())
    unrotated = random_weight(type(SMALL["grid"]).from_record(weight.to_record()), torch.float64, "cpu")
    assert len(join([weight, plain, unrotated, plain, weight]).members) == 5


def test_mistakes_are_named():
    weight = example("aligned")
    with pytest.raises(BlrinferError, match=r"outputs .* multiples of 16"):
        weight.slice(0, 0, 136)
    with pytest.raises(BlrinferError, match=r"inputs .* multiples of 64"):
        weight.slice(1, 16, 128)
    with pytest.raises(BlrinferError, match="multiples of 64"):
        Weight.encode(weight.layout, weight.factors()).slice(1, 16, 128)
    with pytest.raises(BlrinferError, match="Viterbi"):
        Weight.encode(weight.layout, weight.factors(), Trellis())
    layout, ones, panel = rotated([16], [16], [[None]], 16), torch.ones(16), torch.full((16, 16), 4, dtype=torch.uint8)
    with pytest.raises(BlrinferError, match="2-bit symbols"):
        trellis_weight(layout, 12, [[2]], [(panel, None)], ones, ones[:0], ones)
    with pytest.raises(BlrinferError, match="inner_scales has"):
        trellis_weight(layout, 12, [[3]], [(panel, None)], ones, ones, ones)


def build(record, shape):
    model = nn.Sequential(nn.Linear(*shape[::-1], bias=False, device="meta"))
    apply_records(model, {"0": record}, {})
    return model[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_bits": 17}, "state_bits is 17"),
        ({"activations": "int4"}, "activations is 'int4'"),
        ({"bits": 3}, "list of lists"),
        ({"bits": [[3, 3]]}, "3x2 table"),
        ({"bits": [[3, 7], [0, 0], [3, 3]]}, r"\(0, 1\) has 7 bits"),
        ({"bits": [[3, 3], [0, 2], [3, 3]]}, "since it is empty"),
        ({"rotation": 16}, "does not divide"),
        ({"rotation": 256}, "rotation 256"),
        ({"pivots": [[40, 16], [0, 0], [0, 312]]}, "16 pivots"),
        ({"kind": "tlr"}, "needs the kind 'rotated'"),
    ],
)
def test_a_bad_record_is_refused_by_name(change, message):
    with pytest.raises(CheckpointError, match=f"layer 0 is invalid: .*{message}"):
        build(example().to_record() | change, ROTATED["padded"].shape)


@settings(max_examples=300)
@given(st.data())
def test_fuzzed_records_are_refused_or_run(data):
    record = copy.deepcopy((weight := example("odd")).to_record())
    node, key = data.draw(st.sampled_from(list(places(record))))
    if data.draw(st.integers(0, 3)):
        node[key] = data.draw(VALUES | st.integers(0, 20))
    else:
        del node[key]
    layer = None
    with suppress(CheckpointError):
        layer = build(record, weight.shape)
    if layer is not None:
        assert layer.to_empty(device="cpu")(torch.ones(1, weight.shape[1])).shape == (1, weight.shape[0])


def test_a_model_saves_loads_and_exports(run, checkpoint, tmp_path):
    model = blrinfer.load(checkpoint, dtype=torch.float32)
    attention = {name: layer for name, layer in compressed_layers(model).items() if "attn" in name}
    for number, (name, layer) in enumerate(attention.items()):
        layout = rotated([8, layer.out_features - 8], [layer.in_features], [[None], [5 if number % 2 else None]], 4)
        replace_layer(model, name, CompressedLinear(random_weight(layout, torch.float32, "cpu", Trellis()), None))
    model.config.quantization_config.layers = layer_records(model)
    model.save_pretrained(tmp_path / "out")
    tiny.tokenizer().save_pretrained(tmp_path / "out")
    assert torch.equal(tiny.logits(blrinfer.load(tmp_path / "out")), tiny.logits(model))
    assert "trellis" in {
        own.get("storage") for own in json.loads(run("inspect", tmp_path / "out", "--json")[1])["layers"]
    }
    assert run("export", tmp_path / "out", "-o", tmp_path / "dense")[0] == 0
    torch.testing.assert_close(tiny.logits(blrinfer.load(tmp_path / "dense")), tiny.logits(model), rtol=0, atol=1e-4)
