"""A damaged or hostile checkpoint is refused by name, and never gives another kind of error."""

import copy
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import blrinfer
from blrinfer import CheckpointError
from blrinfer.models.checkpoint.load import build_meta_model, load_config
from blrinfer.models.checkpoint.schema import BlrinferConfig
from blrinfer.models.checkpoint.verify import check_tensors
from tests.models.released import FOLDER, KINDS


@pytest.mark.parametrize("damage", ["missing", "truncated", "index"])
def test_a_bad_shard_is_named(damage, run, checkpoint, tmp_path):
    blrinfer.load(checkpoint).save_pretrained(tmp_path, max_shard_size="60KB")
    assert run("inspect", tmp_path, "--verify")[0] == 0
    file = sorted(tmp_path.glob("model*.json" if damage == "index" else "*.safetensors"))[-1]
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:-100])
    assert ("index" if damage == "index" else file.name) in run("inspect", tmp_path)[2]
    with pytest.raises(blrinfer.BlrinferError, match="cannot load" if damage == "index" else file.name):
        blrinfer.load(tmp_path)


def test_verify_finds_a_flipped_byte_in_any_tensor(run, copied):
    file = copied / "model.safetensors"
    whole = file.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    for name, entry in json.loads(whole[8:start]).items():
        if name != "__metadata__" and (offsets := entry["data_offsets"])[0] < offsets[1]:
            damaged = bytearray(whole)
            damaged[start + offsets[1] - 1] ^= 1
            file.write_bytes(damaged)
            assert name in run("inspect", copied, "--verify")[2]


def test_checksums_follow_a_model_that_is_changed_and_saved_again(run, copied, tmp_path):
    model = blrinfer.load(copied, dtype=torch.bfloat16)
    model.model.norm.weight.detach().add_(1)
    model.save_pretrained(tmp_path / "tuned")
    assert "agree" in run("inspect", tmp_path / "tuned", "--verify")[1]
    save_file(load_file(copied / "model.safetensors"), tmp_path / "plain")
    (tmp_path / "plain").replace(copied / "model.safetensors")
    assert "has no checksums" in run("inspect", copied, "--verify")[2]


@pytest.mark.parametrize("value", [-1, 184, "repeated"])
def test_an_index_out_of_range(value, copied):
    name = "model.layers.0.mlp.down_proj.neuron_order"
    tensors = {key: tensor.clone() for key, tensor in load_file(copied / "model.safetensors").items()}
    tensors[name][0] = tensors[name][1] if value == "repeated" else value
    save_file(tensors, copied / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match=f"{name} has indices"):
        blrinfer.load(copied)


@pytest.mark.parametrize(("field", "value"), [("ranks", -8), ("ranks", 10**12), ("pivots", 10**6), ("pivots", -8)])
def test_ranks_and_pivots_out_of_range(field, value, copied):
    config = json.loads((copied / "config.json").read_text())
    config["quantization_config"]["layers"]["layers.1.mlp.up_proj"][field][0][0] = value
    (copied / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=rf"layers.1.mlp.up_proj is invalid: tile \(0, 0\) has.* {value}"):
        blrinfer.load(copied)


def places(node):
    """Every container and key in a JSON value."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


LEAVES = st.sampled_from(
    [None, True, -1, 0, 1, 8, 64, 2**31, 10**30, 1.5, float("nan"), "", "int4", "blast", "layers.0"]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ak.", max_size=2), inner)
)


@pytest.mark.parametrize("kind", KINDS)
def test_fuzzed_records_are_refused_or_fit_the_tensors(kind):
    config, file = load_config(FOLDER / kind), FOLDER / kind / "model.safetensors"
    stored = vars(config).pop("quantization_config") | {"report": {}}
    meta_model = build_meta_model(config)

    @settings(max_examples=60)
    @given(st.data())
    def check(data):
        fields, model = copy.deepcopy(stored), copy.deepcopy(meta_model)
        found = list(places(fields))
        node, key = found[data.draw(st.integers(0, len(found) - 1))]
        action = data.draw(st.sampled_from(["set", "set", "delete", "rename"]))
        if action == "set":
            node[key] = data.draw(VALUES)
        elif (old := node.pop(key)) and action == "rename" and isinstance(node, dict):
            node[data.draw(st.sampled_from(["", "norm", "layers.9", "layers.0.self_attn.k_proj", "..", "self"]))] = old
        with suppress(CheckpointError):
            BlrinferConfig(**fields).apply_to(model)
            check_tensors(model, [file])
            with safe_open(file, "pt") as shard:
                names = shard.keys()
                assert all(shard.get_tensor(n).shape == t.shape for n, t in model.state_dict().items() if n in names)

    check()
