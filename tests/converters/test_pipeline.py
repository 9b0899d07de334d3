"""A Llama, a ViT and a user's own modules go through one pipeline, and all get what it has."""

import json

import pytest
import torch
import transformers
from torch import nn

import blrinfer
from blrinfer.converters import resume
from blrinfer.converters.training import reconstruction
from blrinfer.models.adapter import obstacle_to_blockwise
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.layers import compressed_layers, find_towers
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel
from tests import tiny
from tests.converters.test_other_models import QUIET, trained, vit  # noqa: F401
from tests.converters.test_streaming import files, interrupted_at

SIZES = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 96), nn.Linear(96, 32)

    def forward(self, x, gain=1.0):
        return x.add_(self.down(self.up(x.clone()).relu_()) * gain)


class Tower(nn.Module):
    """With `skip`, the first block's output also bypasses the second."""

    def __init__(self, skip=False):
        super().__init__()
        self.blocks, self.skip = nn.ModuleList([Block(), Block()]), skip

    def forward(self, x, gain):
        first = self.blocks[0](x, gain=gain)
        return (first.clone() * self.skip + self.blocks[1](first, gain)).tanh()


def case(name):
    """A dense model, the keywords that calibrate it, and the figure that measures it."""
    torch.manual_seed(0)
    if name == "llama":
        return tiny.model(), {"samples": 64, "seq_len": 32}, "kl_divergence"
    if name == "vit":
        config = transformers.ViTConfig(**SIZES, image_size=32, patch_size=8, num_labels=10)
        images = list(torch.randn(16, 8, 3, 32, 32))
        return trained(transformers.ViTForImageClassification(config)), {"example_inputs": images}, "kl_divergence"
    batches = [(torch.randn(100 + 9 * number, 32), 2.0) for number in range(16)]
    return trained(Tower(skip=name == "whole module")), {"example_inputs": batches}, "output_error"


def report_of(model):
    return getattr(model, "config", model).quantization_config.report


NAMES = ["llama", "vit", "module with blocks", "whole module"]


@pytest.mark.parametrize("name", NAMES)
def test_reconstruction_lowers_the_held_out_error(name, monkeypatch):
    dense, options, figure = case(name)
    with_it = report_of(blrinfer.compress(dense, 0.4, **options, **QUIET))["held_out"][figure]
    monkeypatch.setattr(reconstruction, "epochs_for", lambda *_: 0)
    assert with_it < 0.97 * report_of(blrinfer.compress(dense, 0.4, **options, **QUIET))["held_out"][figure]


@pytest.mark.parametrize("name", NAMES)
def test_a_call_with_a_scratch_folder_resumes_to_the_same_model(name, tmp_path):
    dense, options, _ = case(name)
    options |= {"keep": 0.5, "scratch_dir": tmp_path, **QUIET}
    last = "fit-0" if name == "whole module" else "fit-1"
    with interrupted_at(None) as steps:
        expected = blrinfer.compress(dense, **options)
    with interrupted_at(last), pytest.raises(KeyboardInterrupt):
        blrinfer.compress(dense, **options)
    with interrupted_at(None) as repeated:
        resumed = blrinfer.compress(dense, **options)
    assert repeated == [last] == steps[-1:] and not files(tmp_path)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("changed", ["weights", "examples"])
def test_other_weights_or_examples_never_resume(changed, tmp_path):
    dense, options, _ = case("module with blocks")
    options |= {"scratch_dir": tmp_path, **QUIET}
    with interrupted_at("fit-1"), pytest.raises(KeyboardInterrupt):
        blrinfer.compress(dense, **options)
    (dense.blocks[1].up.bias if changed == "weights" else options["example_inputs"][3][0]).detach()[0] += 1
    with interrupted_at(None) as steps:
        blrinfer.compress(dense, **options)
    assert "forward" in steps


def test_two_equal_calls_at_once_do_not_share_a_folder(tmp_path, monkeypatch):
    (dense, options, _), save, inner = case("whole module"), resume.Scratch.save, []

    def save_and_call_again(scratch, step, *value):
        save(scratch, step, *value)
        if scratch.folder.parent == tmp_path and step == "forward":
            inner.append(blrinfer.compress(dense, scratch_dir=tmp_path, **options, **QUIET))

    monkeypatch.setattr(resume.Scratch, "save", save_and_call_again)
    outer = blrinfer.compress(dense, scratch_dir=tmp_path, **options, **QUIET)
    torch.testing.assert_close(inner[0].state_dict(), outer.state_dict(), rtol=0, atol=0)
    assert not files(tmp_path)


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_files_fit_a_size_and_more_bytes_give_a_better_model(name, tmp_path):
    (dense, options, figure), errors = case(name), []
    for size in (76_000, 90_000) if name == "vit" else (32_000, 40_000):
        model = blrinfer.compress(dense, max_size=size, **options, **QUIET)
        model.save_pretrained(folder := tmp_path / str(size))
        assert sum(map(len, files(folder).values())) <= size
        assert {layer.get("storage") for layer in inspect(folder)["layers"]} & {"int4", "int8", "trellis"}
        loaded = blrinfer.load(folder, **({} if name == "vit" else {"like": dense}))
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        errors.append(report_of(model)["held_out"][figure])
    assert errors[1] < errors[0] / 2


def test_a_vit_resumes_and_fits_a_size_from_the_command_line(vit, run, tmp_path):  # noqa: F811
    command = ("compress", vit[0], "--calibration", vit[1], "--max-size", "120kB", "--device", "cpu", "-o")
    assert run(*command, tmp_path / "straight")[0] == 0
    with interrupted_at("fit-1"):
        assert run(*command, tmp_path / "resumed")[0] != 0
    code, _, err = run(*command, tmp_path / "resumed")
    assert code == 0 and "Going on" in err and "Survey" not in err
    assert files(tmp_path / "resumed") == files(tmp_path / "straight")
    assert sum(map(len, files(tmp_path / "resumed").values())) <= 120_000
    result = json.loads(run("eval", tmp_path / "resumed", "--images", vit[1], "--baseline", vit[0], "--json")[1])
    assert result["agreement"] >= 0.9


@torch.no_grad()
def test_a_model_runs_a_block_at_a_time_only_where_that_gives_its_outputs():
    def obstacle(model, example):
        return obstacle_to_blockwise(StreamedModel.of(model.eval()), HOST, [example] * 2)

    tokens, rows = torch.randint(96, (2, 8)), (torch.randn(5, 32), 2.0)
    bert = transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=96))
    assert obstacle(bert, {"input_ids": tokens, "attention_mask": tokens % 3 > 0}) is None
    assert obstacle(tiny.model(), tokens) is None and obstacle(Tower(), rows) is None
    assert "more than the hidden state" in obstacle(Tower(skip=True), rows)
    assert "not all in one list" in obstacle(nn.Sequential(nn.Linear(32, 32)), rows[0])


def test_an_encoder_and_a_decoder_are_two_towers(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=96, d_kv=16, num_layers=2, num_heads=2)
    dense, tokens = trained(transformers.T5ForConditionalGeneration(config)), torch.randint(96, (8, 16))
    assert list(find_towers(dense)) == ["encoder.block", "decoder.block"]
    model = blrinfer.compress(dense, 0.6, example_inputs={"input_ids": tokens, "decoder_input_ids": tokens}, **QUIET)
    assert compressed_layers(model.encoder) and compressed_layers(model.decoder)
    assert 0.55 < report_of(model)["keep"] <= 0.6 and report_of(model)["on_calibration"]["output_error"] < 0.15
