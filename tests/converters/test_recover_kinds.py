"""Recovery of the models that are not language models on text alone."""

import json

import pytest
import torch
import transformers
from torch import nn

import blrinfer
from blrinfer.converters.tasks import encoders, language
from blrinfer.converters.training import reconstruction
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.layers import compressed_layers
from tests import tiny
from tests.converters.test_other_models import QUIET, Net, trained
from tests.kernels.cases import relative_error

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
FLAGS = ("--steps", 6, "--rate", 0.02, "--device", "cpu")


@pytest.fixture(autouse=True)
def roughly_compressed(monkeypatch):
    """That is quick, and leaves much to recover."""
    monkeypatch.setattr(reconstruction, "epochs_for", lambda *_: 0)


@pytest.fixture
def images(tmp_path):
    image, folder = pytest.importorskip("PIL.Image"), tmp_path / "images"
    folder.mkdir()
    for number in range(16):
        image.fromarray((torch.rand(3) * torch.rand(16, 16, 3) * 255).byte().numpy()).save(folder / f"{number}.png")
    return folder


def recovered(run, folder, compress, recover):
    """Compress the model in `dense` and recover it, with those flags. Return the record, and what was printed."""
    small, out = folder / "small", folder / "out"
    code, _, err = run("compress", folder / "dense", "-o", small, "--keep", 0.3, "--device", "cpu", *compress)
    assert code == 0, err
    code, printed, err = run("recover", small, "-o", out, *FLAGS, *recover)
    assert code == 0 and "unchanged" not in err, err
    assert inspect(out)["layers"] == inspect(small)["layers"]
    assert {file.name for file in out.iterdir()} == {file.name for file in small.iterdir()}
    return inspect(out)["report"]["recoveries"][-1], printed


def test_an_image_classifier(images, run, tmp_path):
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8, num_labels=5)
    trained(transformers.ViTForImageClassification(config)).save_pretrained(tmp_path / "dense")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (tmp_path / "dense/preprocessor_config.json").write_text(json.dumps(processor))
    flags = "--calibration", images
    rough = "--structure", "blast", "--samples", 1
    record, printed = recovered(run, tmp_path, (*flags, *rough), (*flags, "--steps", 30))
    assert record["after"]["kl_divergence"] < 0.9 * record["before"]["kl_divergence"] and "held-out images" in printed
    code, _, err = run("recover", tmp_path / "small", "-o", tmp_path / "other", *FLAGS)
    assert code == 1 and "needs a folder of images" in err and not list(tmp_path.glob("other*"))


def test_an_encoder_decoder_trains_both_towers(run, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_MOST_TARGET_TOKENS", 4)
    sizes = {"vocab_size": 96, "d_model": 32, "d_ff": 64, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    (model := transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path / "dense")
    model.encoder.final_layer_norm.weight.detach().mul_(2)  # which a few steps can learn
    model.save_pretrained(tmp_path / "teacher")
    tiny.tokenizer().save_pretrained(tmp_path / "dense")
    flags = "--calibration", text_file, "--seq-len", 64
    more = "--samples", 8, "--method", "frozen", "--gradient-checkpointing", "--teacher", tmp_path / "teacher"
    recovered(run, tmp_path, (*flags, "--samples", 1, "--structure", "blast", "--keep", 0.9), (*flags, *more))
    old, new = (compressed_layers(blrinfer.load(tmp_path / name)) for name in ("small", "out"))
    moved = {name.split(".")[0] for name in old if not torch.equal(old[name].outer, new[name].outer)}
    assert moved == {"encoder", "decoder"}


def test_a_vision_language_model_trains_on_captions_too(images, run, tmp_path, monkeypatch):
    monkeypatch.setattr(language, "_CAPTION_TOKENS", 4)
    (tokenizer := tiny.tokenizer()).add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8)
    text = transformers.LlamaConfig(**SIZES, vocab_size=97, initializer_range=0.2)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=96, vision_feature_layer=-1
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.model.language_model.norm.weight.detach().mul_(3)
    model.generation_config.suppress_tokens = [96]
    model.save_pretrained(tmp_path / "dense")
    reader = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(reader, tokenizer, 8, chat_template="<s> <image> w1", **options)
    processor.save_pretrained(tmp_path / "dense")
    flags, more = ("--images", images, "--seq-len", 8), ("--method", "frozen", "--batch-size", 4, "--rate", 0.005)
    record, printed = recovered(run, tmp_path, (*flags, "--towers", "--samples", 1), (*flags, *more))
    assert record["images"] == 12 and "KL divergence on captions" in printed
    old, new = (compressed_layers(blrinfer.load(tmp_path / name)) for name in ("small", "out"))
    assert any("vision" in name and not torch.equal(old[name].outer, new[name].outer) for name in old)


def test_a_diffusion_transformer(run, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
    trained(diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10)).save_pretrained(tmp_path / "dense")
    flags = "--method", "frozen", "--teacher", tmp_path / "dense", "--batch-size", 4
    _, printed = recovered(run, tmp_path, ("--samples", 8, "--keep", 0.7), flags)
    assert "Relative error" in printed


@pytest.mark.parametrize("method", ["tiles", "frozen"])
@torch.no_grad()
def test_any_module(method, tmp_path):
    dense, batches = trained(Net()), [{"tokens": torch.randint(50, (8, 16)), "scale": 200.0} for _ in range(9)]
    model = blrinfer.compress(dense, 0.6, example_inputs=batches[0], **QUIET)
    options = {"example_inputs": batches[1:], "method": method, "steps": 6, "rate": 0.02}
    blrinfer.recover(model, dense, **options, **QUIET).save_pretrained(tmp_path)
    loaded, wanted = blrinfer.load(tmp_path, like=dense), dense(**batches[-1])["scores"].double()
    before, after = (relative_error(own(**batches[-1])["scores"], wanted) for own in (model, loaded))
    assert after < before and loaded.head.weight is loaded.embedding.weight
    assert after == pytest.approx(inspect(tmp_path)["report"]["recoveries"][0]["after"]["output_error"], rel=1e-3)
    with pytest.raises(blrinfer.BlrinferError, match="cannot be compared with its teacher"):
        blrinfer.recover(model, nn.Linear(2, 2), **options, **QUIET)
