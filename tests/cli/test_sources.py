"""Model folders that are broken or odd. They work, or the cause is named before the work, and nothing is dropped."""

import json
import shutil

import pytest
import torch

import blrinfer
from tests import tiny

FLAGS = ("--samples", 4, "--seq-len", 16, "--device", "cpu")
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.fixture
def source(dense_folder, tmp_path):
    return shutil.copytree(dense_folder, tmp_path / "source")


def change(folder, files):
    """A file's new text, fields to set in its JSON, or None to delete it."""
    for name, new in files.items():
        if new is None:
            (folder / name).unlink()
        else:
            text = new if isinstance(new, str) else json.dumps(json.loads((folder / name).read_text()) | new)
            (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"hidden_size": "64"}}, "'hidden_size' expected int"),
        ({"config.json": {"num_attention_heads": 5}}, "attention heads (5)"),
        ({"config.json": {"hidden_act": "newlu"}}, "newlu"),
        ({"config.json": {"dtype": "float7"}}, "float7"),
        ({"config.json": {"output_attentions": True}}, "output_attentions"),
        ({"config.json": None, "adapter_config.json": "{}"}, "has no adapter_model.safetensors"),
        ({"adapter_config.json": "{}"}, "merge_and_unload"),
        ({"generation_config.json": '{"eos_token_id": [1, 5],}'}, "generation_config.json is not JSON"),
        ({"tokenizer.json": "{}"}, "cannot load the tokenizer"),
        ({"tokenizer.json": {"model": {"type": "Future"}}}, "cannot load the tokenizer"),
        ({"tokenizer.json": POINTER}, "tokenizer.json is only a Git LFS pointer"),
        ({"model.safetensors": POINTER}, "model.safetensors is only a Git LFS pointer"),
        ({"model.safetensors": None, "pytorch_model.bin": POINTER}, "pytorch_model.bin is only a Git LFS pointer"),
        ({"model.safetensors": None, "pytorch_model.bin": "PK\3\4 and no more"}, "cannot load the weights"),
        ({"model.safetensors": "cut", "pytorch_model.bin": POINTER}, "model.safetensors is missing, truncated"),
    ],
)
def test_a_broken_source_is_refused_before_the_work(files, message, run, source, tmp_path):
    change(source, files)
    code, _, err = run("compress", source, "-o", tmp_path / "out", *FLAGS)
    assert code == 1 and message in err.splitlines()[-1] and "Fit" not in err
    assert list(tmp_path.iterdir()) == [source]


def test_a_model_object_with_an_adapter_is_refused():
    model = tiny.model()
    model.model.layers[0].mlp.adapter = type("LoraLayer", (torch.nn.Identity,), {"__module__": "peft.tuners.lora"})()
    with pytest.raises(blrinfer.BlrinferError, match="merge_and_unload"):
        blrinfer.compress(model, **tiny.QUICK)


def test_a_checkpoint_in_a_subfolder(copied, checkpoint):
    model = blrinfer.load(copied.parent, subfolder=copied.name)
    assert torch.equal(tiny.logits(model), tiny.logits(blrinfer.load(checkpoint)))


def test_a_checkpoints_damaged_config_is_named(run, copied, tmp_path):
    records = json.loads((copied / "config.json").read_text())["quantization_config"]
    change(copied, {"config.json": {"quantization_config": records | {"report": {"held_out": 3}}}})
    assert "report" in run("export", copied, "-o", tmp_path / "out")[2] and not (tmp_path / "out").exists()
    change(copied, {"config.json": {"hidden_act": "newlu"}})
    assert "newlu" in run("inspect", copied)[2] and "newlu" in run("generate", copied, "--prompt", "w1")[2]


@pytest.mark.filterwarnings("default")
def test_tensors_that_are_left_out_are_named(run, source, tmp_path):
    enough = ("--samples", 64, "--seq-len", 128, "--keep", 1)  # to hold out a text that tells the loss
    assert "warning" not in run("compress", source, "-o", tmp_path / "whole", *FLAGS, *enough)[2]
    change(source, {"config.json": {"num_hidden_layers": 1}})
    code, _, err = run("compress", source, "-o", tmp_path / "part", *FLAGS)
    assert code == 0 and "leaves out 9 of its tensors, such as model.layers.1." in err


def test_a_generation_config_that_transformers_would_not_save_is_kept(run, source, tmp_path):
    fields = {"do_sample": False, "temperature": 0.9, "pad_token_id": -1, "eos_token_id": [1, 5]}
    change(source, {"generation_config.json": json.dumps(fields)})
    small = tmp_path / "small"
    assert run("compress", source, "-o", small, *FLAGS)[0] == 0
    assert run("export", small, "-o", tmp_path / "exported")[0] == 0
    model = blrinfer.load(small)
    model.generation_config.top_p = 0.6  # some releases refuse only a config that has been changed
    model.save_pretrained(tmp_path / "saved")
    for name, more in (("small", {}), ("exported", {}), ("saved", {"top_p": 0.6})):
        stored = blrinfer.load(tmp_path / name).generation_config
        assert all(getattr(stored, field) == value for field, value in (fields | more).items())


def test_a_tokenizer_that_cannot_be_passed_on_is_warned_of(run, copied, tmp_path):
    change(copied, {"tokenizer.json": "{cut"})
    code, _, err = run("export", copied, "-o", tmp_path / "dense")
    assert code == 0 and "warning: the model is saved without a tokenizer" in err
    with pytest.warns(UserWarning, match="without a tokenizer.*cannot load the tokenizer"):
        (model := blrinfer.load(copied)).save_pretrained(tmp_path / "saved")
    assert torch.equal(tiny.logits(blrinfer.load(tmp_path / "saved")), tiny.logits(model))
