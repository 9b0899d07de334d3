"""A codec that the package has never heard of. docs/extending.md shows the same one."""

import json

import pytest
import torch

import blrinfer
from blrinfer.formats.codecs import CODECS, ScalarCodec
from blrinfer.models.layers import compressed_layers
from tests import tiny


class Int6(ScalarCodec):
    """Four levels of six bits in three bytes."""

    name, bits, lowest, highest = "int6", 6, -32, 31
    expected_error = 6e-4

    def pack(self, levels):
        words = ((levels.int() + 32).view(-1, 4) << torch.arange(0, 24, 6, device=levels.device)).sum(1, keepdim=True)
        return (words >> torch.arange(0, 24, 8, device=levels.device)).to(torch.uint8).flatten()

    def unpack(self, codes):
        words = (codes.int().view(-1, 3) << torch.arange(0, 24, 8, device=codes.device)).sum(1, keepdim=True)
        return (words >> torch.arange(0, 24, 6, device=codes.device) & 63).flatten() - 32


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(CODECS, "int6", Int6(group=32))


def divergence(model):
    return model.config.quantization_config.report["held_out"]["kl_divergence"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_compresses_saves_loads_and_runs(device, run, dense_folder, tmp_path):
    flags = ("--keep", 0.6, "--factor-dtype", "int6", "--samples", 16, "--seq-len", 32, "--device", device)
    assert run("compress", dense_folder, "-o", tmp_path / "out", *flags)[0] == 0
    found = json.loads(run("inspect", tmp_path / "out", "--json", "--verify")[1])
    assert {layer["storage"] for layer in found["layers"]} == {"int6"}
    model = blrinfer.load(tmp_path / "out", device_map=device)
    stored = sum(own.nbytes for layer in compressed_layers(model).values() for own in layer.parameters())
    assert 8 * stored == pytest.approx(7 * found["values"], rel=0.02)

    assert run("export", tmp_path / "out", "-o", tmp_path / "dense")[0] == 0
    expected = tiny.logits(blrinfer.load(tmp_path / "dense"))
    torch.testing.assert_close(tiny.logits(model), expected, rtol=0, atol=1e-4)
    assert (tiny.logits(model.half()) - expected).norm() < 0.02 * expected.norm()
    assert run("generate", tmp_path / "out", "--prompt", "w1", "--max-new-tokens", 9, "--device", device)[1].strip()

    del CODECS["int6"]
    with pytest.raises(blrinfer.CheckpointError, match=r"storage 'int6'.*upgrade"):
        blrinfer.load(tmp_path / "out")


def test_its_error_lies_between_its_neighbours():
    models = [blrinfer.compress(tiny.model(), 1, factor_dtype=name, **tiny.QUICK) for name in ("int8", "int6", "int4")]
    fine, own, coarse = map(divergence, models)
    assert 4 * fine < own < coarse / 4


def test_the_allocator_chooses_it_and_it_slices():
    # Monarch has no trellis code, which would beat it.
    layers = compressed_layers(blrinfer.compress(tiny.model(), bits=7, structure="monarch", **tiny.QUICK)).values()
    weight = next(layer.compressed_weight for layer in layers if layer.codec.name == "int6")
    torch.testing.assert_close(weight.slice(1, 3, 50).to_dense(), weight.to_dense()[:, 3:50])
