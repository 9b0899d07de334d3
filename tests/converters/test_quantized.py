import itertools
import json

import pytest
import torch
import transformers

import blrinfer
from blrinfer.converters.methods.quantization import round_with_feedback
from blrinfer.formats.codecs import CODECS
from blrinfer.models.checkpoint.summary import summarize
from blrinfer.models.layers import compressed_layers
from tests import tiny

FLAGS = ("--samples", 16, "--seq-len", 32, "--device", "cpu")


def divergence(model):
    return model.config.quantization_config.report["held_out"]["kl_divergence"]


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("shape", [(40, 70), (70, 40), (1, 30), (30, 1)])
def test_feedback_from_each_side_lowers_the_loss(shape):
    values, scales, nearest = torch.randn(shape), torch.full(shape, 0.1), CODECS["int8"].nearest
    roots = [torch.randn(side, side) * 0.8 ** torch.arange(side) for side in shape]
    moments = [root @ root.T + 1e-3 * torch.eye(len(root)) for root in roots]
    losses = {}
    for sides in itertools.product((False, True), repeat=2):
        known = (moment if used else torch.eye(len(moment)) for moment, used in zip(moments, sides, strict=True))
        error = round_with_feedback(values, scales, *known, nearest) * scales - values
        losses[sides] = (moments[0] @ error @ moments[1] * error).sum()
        assert any(sides) or torch.equal(error, (values / scales).round() * scales - values)
    assert losses[True, True] < 0.2 * losses[False, False]
    assert 1 in shape or losses[True, True] < 0.5 * min(losses[True, False], losses[False, True])


@pytest.mark.parametrize(("storage", "bits", "worse"), [("int8", 8.25, 1.1), ("fp8", 8, 1.5), ("int4", 4.5, 6)])
@pytest.mark.parametrize(("name", "structure"), [("llama", "auto"), ("gpt2", "auto"), ("qwen2", "monarch")])
def test_every_layer_takes_the_storage_and_loads_again(name, structure, storage, bits, worse, tmp_path):
    model = blrinfer.compress(tiny.model(name), 0.5, structure=structure, factor_dtype=storage, **tiny.QUICK)
    assert divergence(model) < worse * divergence(tiny.compressed(name, structure=structure))
    model.save_pretrained(tmp_path)
    loaded, found = blrinfer.load(tmp_path), summarize(model)
    assert torch.equal(tiny.logits(loaded), tiny.logits(model)) and found["keep"] <= 0.5
    assert {layer["storage"] for layer in found["layers"]} == {storage}
    tensors = (p for layer in compressed_layers(loaded).values() for n, p in layer.named_parameters() if n != "bias")
    assert 8 * sum(tensor.nbytes for tensor in tensors) == pytest.approx(bits * found["values"], rel=0.04)
    half = blrinfer.load(tmp_path, dtype=torch.float16)
    assert (tiny.logits(half) - tiny.logits(model)).norm() < 0.02 * tiny.logits(model).norm()


def test_keep_one_only_rounds():
    model = blrinfer.compress(tiny.model(), 1, factor_dtype="int8", **tiny.QUICK)
    assert {kind for layer in summarize(model)["layers"] for kind in layer["tiles"]} == {"dense"}
    assert 0 < divergence(model) < 1e-4


def test_compiles_as_one_graph_and_its_scales_train():
    model = blrinfer.compress(tiny.model(), 0.5, factor_dtype="int4", embedding_dtype="int8", **tiny.QUICK)
    tokens = torch.randint(96, (2, 12))
    model(tokens, labels=tokens).loss.backward()
    assert model.model.layers[0].mlp.up_proj.outer_scales.grad.any() and model.lm_head.scales.grad.any()
    expected = tiny.logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(tiny.logits(model), expected)


@pytest.mark.parametrize("name", ["llama", "neox", "gemma"])
def test_embeddings_in_8_bits(name, run, text_file, tmp_path):
    dense, out = tiny.model(name), tmp_path / "out"
    dense.save_pretrained(tmp_path / "dense")
    tiny.tokenizer().save_pretrained(tmp_path / "dense")
    assert run("compress", tmp_path / "dense", "-o", out, "--keep", 1, "--embedding-dtype", "int8", *FLAGS)[0] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert embedding.dtype == head.dtype == torch.int8 and (embedding is head) == dense.config.tie_word_embeddings
    assert 0 < (tiny.logits(model) - tiny.logits(dense)).norm() < 0.02 * tiny.logits(dense).norm()
    assert run("generate", out, "--prompt", "w1", "--max-new-tokens", 4)[0] == 0
    scores = json.loads(run("eval", out, "--baseline", tmp_path / "dense", "--text", text_file, "--json")[1])
    assert 0 < scores["kl_divergence"] < 1e-3


def test_files_fit_the_size_and_more_bytes_give_a_better_model(run, dense_folder, tmp_path):
    found = []
    for kilobytes in (90, 120, 200, 330):
        out = tmp_path / str(kilobytes)
        assert run("compress", dense_folder, "-o", out, "--max-size", f"{kilobytes}kB", *FLAGS)[0] == 0
        # In a model this small, the bound on the records and one layer's step of storage are both large.
        assert 0.9 * kilobytes - 35 < folder_bytes(out) / 1000 <= kilobytes
        found.append(blrinfer.load(out))
    assert sorted(map(divergence, found), reverse=True) == list(map(divergence, found))
    storages = [{layer.get("storage", "float") for layer in summarize(model)["layers"]} for model in found]
    assert "int4" in storages[0] and "float" in storages[-1] and "int4" not in storages[-1]
    as_large = blrinfer.compress(dense_folder, 0.3, **tiny.QUICK)
    assert as_large.config.quantization_config.report["bytes"] > 120_000 and divergence(found[1]) < divergence(as_large)


def test_keep_beside_a_size_caps_the_arithmetic(dense_folder, tmp_path):
    model = blrinfer.compress(dense_folder, 0.4, max_size="100kB", **tiny.QUICK)
    model.save_pretrained(tmp_path)
    assert 0.35 < summarize(model)["keep"] <= 0.4 and folder_bytes(tmp_path) <= 100_000


def test_recover_keeps_the_storage(run, dense_folder, tmp_path):
    run("compress", dense_folder, "-o", tmp_path / "a", "--keep", 0.3, "--factor-dtype", "int8", *FLAGS)
    assert run("recover", tmp_path / "a", "-o", tmp_path / "b", "--steps", 40, "--rate", 0.05, *FLAGS[2:])[0] == 0
    before, after = (json.loads(run("inspect", tmp_path / name, "--json")[1]) for name in "ab")
    (record,) = after["report"]["recoveries"]
    assert before["layers"] == after["layers"] and record["after"]["kl_divergence"] < record["before"]["kl_divergence"]


def test_any_module_takes_a_factor_dtype(tmp_path):
    net, x = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.ReLU(), torch.nn.Linear(64, 24)), torch.randn(99, 40)
    blrinfer.compress(net, 1, factor_dtype="int8", example_inputs=x, progress=False).save_pretrained(tmp_path)
    loaded = blrinfer.load(tmp_path, like=net)
    assert loaded[0].outer.dtype == torch.uint8 and (loaded(x) - net(x)).norm() < 0.02 * net(x).norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factor_dtype": "nf4"}, "auto, int8, fp8, int4"),
        ({"factor_dtype": "int8", "structure": "blast"}, "BLAST"),
        ({"max_size": "10kB"}, "what is not compressed takes"),
        ({"max_size": 5.5}, "such as 8GB"),
        ({"max_size": "1GB", "calibration": "none"}, "needs calibration"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(blrinfer.BlrinferError, match=message):
        blrinfer.compress(tiny.model(), **options, **tiny.QUICK)
