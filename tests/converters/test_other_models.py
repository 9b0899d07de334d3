"""Image classifiers, diffusion transformers and plain modules."""

import json
from unittest.mock import Mock

import pytest
import torch
import transformers
from torch import nn

import blrinfer
from blrinfer.converters.blocks import working
from blrinfer.converters.calibration.data import split_images
from blrinfer.converters.config import Config
from blrinfer.converters.tasks import encoders
from blrinfer.converters.training import reconstruction
from blrinfer.data.images import read_image
from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.models.checkpoint.load import load_image_processor
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.layers import compressed_layers
from tests.kernels.cases import relative_error

QUIET = {"device": "cpu", "progress": False}


@torch.no_grad()
def trained(model):
    """With the falling spectra of trained weights."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            left, values, right = torch.linalg.svd(torch.randn_like(layer.weight), full_matrices=False)
            layer.weight.copy_(left * 0.9 ** torch.arange(len(values)) @ right)
    return model.eval()


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """The model's folder, and a folder of images, sorted into the classes that it gives them."""
    image = pytest.importorskip("PIL.Image")
    torch.manual_seed(0)
    folder, images = tmp_path_factory.mktemp("vit"), tmp_path_factory.mktemp("images")
    sizes = {"hidden_size": 48, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    labels = {0: "cat, house cat", 1: "dog", 2: "fish"}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, id2label=labels)
    model = trained(transformers.ViTForImageClassification(config))
    model.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    for number in range(40):
        pixels = (torch.rand(3) * torch.rand(32, 32, 3) * 255).byte()
        label = model(pixels.permute(2, 0, 1)[None] / 127.5 - 1).logits.argmax().item()
        (place := images / ["Cat", "dog", "2"][label]).mkdir(exist_ok=True)
        image.fromarray(pixels.numpy()).save(place / f"{number}.png")
    return folder, images


@pytest.mark.parametrize("structure", ["auto", "monarch", "blast"])
def test_vit_from_the_command_line(structure, vit, run, tmp_path):
    (folder, images), out = vit, tmp_path / "out"
    flags = ("--calibration", images, "--keep", 0.7, "--structure", structure, "--device", "cpu")
    code, printed, _ = run("compress", folder, "-o", out, *flags)
    assert code == 0 and "Top-class agreement" in printed
    assert 0.66 < inspect(out)["keep"] <= 0.7
    result = json.loads(run("eval", out, "--images", images, "--baseline", folder, "--json", "--device", "cpu")[1])
    assert result["images"] == 40 and result["baseline_accuracy"] == 1
    assert result["accuracy"] == result["agreement"] >= 0.9 and 0 < result["kl_divergence"] < 0.01
    assert compressed_layers(transformers.AutoModelForImageClassification.from_pretrained(out))


def test_crops_make_up_for_too_few_images_and_come_from_none_that_is_held_out(vit, monkeypatch):
    def pixels(samples):
        split = split_images(Config(calibration=str(vit[1]), samples=samples), load_image_processor(vit[0]), 256)
        return [torch.cat([batch["pixel_values"] for batch in part]) for part in split]

    (plain, held_out), read = pixels(None), Mock(wraps=read_image)
    monkeypatch.setattr("blrinfer.data.images.read_image", read)
    more, same = pixels(100)
    assert torch.equal(same, held_out) and torch.equal(more[:35], plain) and len(more.unique(dim=0)) == 100
    paths = [call.args[0] for call in read.call_args_list]
    assert not set(paths[:-5]) & set(paths[-5:]) and torch.equal(pixels(100)[0], more)


def test_a_classifier_that_is_sure_of_every_image_loses_no_more_and_its_class_token_counts(vit, monkeypatch):
    def error(sureness):
        (dense := blrinfer.load(vit[0])).classifier.weight.detach().mul_(sureness)
        model = blrinfer.compress(dense, 0.25, example_inputs=list(batches[1:]), **QUIET)
        return relative_error(model(batches[0]).logits, dense(batches[0]).logits)

    batches = torch.randn(8, 16, 3, 32, 32)
    usual = error(1)
    assert error(2**14) == pytest.approx(usual, rel=0.02)
    monkeypatch.setitem(encoders._CLASSIFIER_METHOD, "gradient_share", 0)
    assert usual < 0.95 * error(1)


def test_a_classifier_keeps_the_neurons_that_its_few_images_never_fire(monkeypatch):
    def error():
        model = blrinfer.compress(dense, 0.6, example_inputs=[few], **QUIET)
        return relative_error(model(unseen).logits, dense(unseen).logits)

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, num_labels=50)
    dense = transformers.ViTForImageClassification(config).eval().requires_grad_(False)
    for block in dense.vit.layers:
        block.attention.o_proj.weight.mul_(8)
    (rare := dense.vit.layers[-1].mlp.fc1).weight.mul_(40)
    rare.bias.fill_(-16)  # so each fires for about one image in a hundred
    few, unseen = torch.randn(16, 3, 16, 16), torch.randn(512, 3, 16, 16)
    with_priors = error()
    for name in ("hessian_prior", "fisher_prior"):
        monkeypatch.setitem(encoders._CLASSIFIER_METHOD, name, 0)
    assert with_priors < 0.5 * error()


def test_mistakes_with_images_are_named(vit, run, dense_folder, tmp_path):
    folder, images = vit
    (tmp_path / "a.png").write_text("not an image")
    for arguments, message in [
        (("compress", folder, "-o", tmp_path / "out"), "needs a folder of images as --calibration"),
        (("compress", folder, "-o", tmp_path / "out", "--calibration", tmp_path), "2 are needed"),
        (("eval", folder, "--images", tmp_path), "pass --baseline"),
        (("eval", folder, "--images", tmp_path, "--baseline", folder), "cannot read the image"),
        (("eval", dense_folder, "--images", images), "needs an image classifier"),
        (("generate", folder, "--prompt", "a"), "needs a causal language model"),
        (("bench", folder), "needs a causal language model"),
    ]:
        code, _, error = run(*arguments)
        assert code == 1 and message in error


def test_dit_from_the_command_line(run, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "num_layers": 2, "sample_size": 8}
    dense = trained(diffusers.DiTTransformer2DModel(**sizes, out_channels=8, num_embeds_ada_norm=10))
    dense.save_pretrained(tmp_path / "dense")
    recipe = 'structure = "blast"\ngrid = "3x3"\n[ranks]\n"attn1.to_?" = 16\n"ff.net.0.proj" = 24\n"norm1.linear" = 24'
    (tmp_path / "recipe.toml").write_text(recipe)
    flags = ("--recipe", tmp_path / "recipe.toml", "--samples", 128, "--device", "cpu")
    code, printed, _ = run("compress", tmp_path / "dense", "-o", tmp_path / "out", *flags)
    assert code == 0 and "Relative error" in printed
    loaded = blrinfer.load(tmp_path / "out")
    assert type(loaded) is type(dense) and len(compressed_layers(loaded)) == 10
    assert sum(layer["kind"] == "blast" for layer in inspect(tmp_path / "out")["layers"]) == 10
    inputs = (torch.randn(3, 4, 8, 8), torch.tensor([5, 500, 900]), torch.tensor([1, 2, 3]))
    assert 0 < relative_error(loaded(*inputs).sample, dense(*inputs).sample.double()) < 0.1


class Net(nn.Module):
    """It has a tied head, a layer that runs twice, an activation in place and torch's own encoder."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 48), nn.Linear(48, 50)
        self.mlp = nn.Sequential(nn.Linear(48, 160), nn.ReLU(inplace=True), nn.Linear(160, 48))
        self.twice, self.unused = nn.Linear(48, 48), nn.Linear(48, 48)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(48, 4, 160, batch_first=True), 1)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, scale=1.0):
        hidden = self.encoder(self.twice(self.twice(self.mlp(scale * self.embedding(tokens)))))
        return {"scores": self.head(hidden), "best": hidden.argmax()}


@pytest.mark.parametrize("structure", ["auto", "tlr", "monarch", "blast"])
@torch.no_grad()
def test_any_module_compresses_saves_and_loads(structure, tmp_path):
    dense, batches = trained(Net()), [{"tokens": torch.randint(50, (8, 16)), "scale": 200.0} for _ in range(8)]
    expected = dense(**batches[-1])["scores"]
    model = blrinfer.compress(dense, 0.75, structure=structure, example_inputs=batches, **QUIET)
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        like = Net()
    loaded, report = blrinfer.load(tmp_path, like=like), model.quantization_config.report
    assert torch.equal(dense(**batches[-1])["scores"], expected) and not compressed_layers(like)
    assert set(compressed_layers(loaded)) <= {"mlp.0", "mlp.2", "encoder.layers.0.linear1", "encoder.layers.0.linear2"}
    assert loaded.head.weight is loaded.embedding.weight
    error = relative_error(loaded(**batches[-1])["scores"], expected.double())
    assert 0 < error == pytest.approx(report["held_out"]["output_error"], rel=1e-3) and error < 0.1
    assert 0.7 < inspect(tmp_path)["keep"] == report["keep"] <= 0.75


@torch.no_grad()
def test_a_transformers_encoder_loads_as_it_was_saved(tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    dense, tokens = (
        trained(transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes))),
        torch.randint(50, (8, 16)),
    )
    model = blrinfer.compress(dense, 0.6, example_inputs=tokens, **QUIET)
    model.save_pretrained(tmp_path)
    loaded = blrinfer.load(tmp_path)
    assert type(loaded) is type(dense) and 0.57 < inspect(tmp_path)["keep"] <= 0.6
    assert torch.equal(loaded(tokens).pooler_output, model(tokens).pooler_output)


def test_examples_drift_correction_and_reconstruction_each_lower_the_error(monkeypatch):
    dense = trained(nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(64, 64), nn.Tanh()))))
    inputs = torch.randn(4096, 64) * torch.logspace(1, -1, 64)

    def error(**options):
        model = blrinfer.compress(dense, 0.3, structure="lowrank", example_inputs=inputs, **options, **QUIET)
        return model.quantization_config.report["on_calibration"]["output_error"]

    with pytest.warns(UserWarning, match="without calibration"):
        blind = error(calibration="none")
    whole = error()
    monkeypatch.setattr(reconstruction, "epochs_for", lambda *_: 0)
    corrected = error()
    monkeypatch.setattr(working, "corrected", lambda weight, *_: weight)
    assert whole < corrected < 0.97 * error() < 0.97 * blind


def test_mistakes_with_modules_are_named(tmp_path):
    dense, inputs = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(64, 32)
    with pytest.raises(BlrinferError, match="calibrates on example_inputs"):
        blrinfer.compress(dense, **QUIET)
    with pytest.raises(BlrinferError, match="no linear layers"):
        blrinfer.compress(nn.Conv1d(2, 2, 1), example_inputs=inputs, **QUIET)
    with pytest.raises(BlrinferError, match="not finite at 0"):
        blrinfer.compress(dense, example_inputs=inputs / 0, **QUIET)
    model = blrinfer.compress(dense, 0.5, example_inputs=(inputs,), **QUIET)
    model.save_pretrained(tmp_path)
    with pytest.raises(BlrinferError, match="already compressed"):
        blrinfer.compress(model, example_inputs=inputs, **QUIET)
    with pytest.raises(BlrinferError, match="like="):
        blrinfer.load(tmp_path)
    with pytest.raises(CheckpointError, match=r"2\.weight is missing"):
        blrinfer.load(tmp_path, like=nn.Sequential(*dense, nn.Linear(32, 32)))


def test_a_data_loader_is_no_list_of_batches():
    loader = torch.utils.data.DataLoader(torch.randn(16, 8), 4)
    with pytest.raises(blrinfer.BlrinferError, match=r"list of them.*DataLoader"):
        blrinfer.compress(torch.nn.Sequential(torch.nn.Linear(8, 8)), example_inputs=loader)
