"""A compressed model behaves as an ordinary transformers model, and a damaged one is refused."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import blrinfer
from blrinfer.models.checkpoint.save import save
from blrinfer.models.layers import compressed_layers
from tests import tiny
from tests.processes import python


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_saved_and_loaded_model_gives_the_same_logits(name, dtype, tmp_path):
    model = tiny.compressed(name, dtype)
    model.save_pretrained(tmp_path / "first", max_shard_size="40KB")
    assert len(list((tmp_path / "first").glob("*.safetensors"))) > 1
    blrinfer.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    assert loaded.dtype == dtype and compressed_layers(loaded).keys() == compressed_layers(model).keys()
    assert all(torch.equal(tensor, loaded.state_dict()[key]) for key, tensor in model.state_dict().items())
    # Casting a model rounds its rotary frequencies, and loading one does not.
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), rtol=0, atol=16 * torch.finfo(dtype).eps)


def test_tied_embeddings_are_stored_once_and_no_dense_weight_is(checkpoint):
    tensors, model = load_file(checkpoint / "model.safetensors"), blrinfer.load(checkpoint)
    assert "lm_head.weight" not in tensors and model.lm_head.weight is model.model.embed_tokens.weight
    assert all(tensors[f"{name}.weight"].numel() == 0 for name in compressed_layers(model))


def test_pipeline_and_cached_generation(checkpoint):
    model, prompt = blrinfer.load(checkpoint), torch.tensor([[0, 8, 9]])
    options = {"max_new_tokens": 12, "do_sample": False}
    tokens = model.generate(prompt, **options)
    assert torch.equal(tokens, model.generate(prompt, use_cache=False, **options))
    assert torch.equal(tokens, model.generate(prompt, cache_implementation="static", **options))
    (answer,) = transformers.pipeline("text-generation", str(checkpoint), device="cpu")("w5 w6", **options)
    assert answer["generated_text"].endswith(tiny.tokenizer().decode(tokens[0, 3:], skip_special_tokens=True))


def test_every_tensor_takes_the_type_asked_for(tmp_path):
    tiny.compressed("neox", torch.float16).save_pretrained(tmp_path)
    assert {p.dtype for p in blrinfer.load(tmp_path, dtype=torch.float32).parameters()} == {torch.float32}


def test_a_load_asks_for_no_kernels_from_the_hub_unless_the_caller_does(checkpoint, dense_folder, monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use))
    for folder, options in ((checkpoint, {}), (dense_folder, {}), (checkpoint, {"use_kernels": True})):
        blrinfer.load(folder, **options)
    assert asked == [False, False, True]


def test_model_without_its_head(checkpoint):
    tokens = torch.tensor([[0, 8, 9]])
    base, whole = transformers.AutoModel.from_pretrained(checkpoint), blrinfer.load(checkpoint)
    assert torch.equal(base(tokens).last_hidden_state, whole.model(tokens).last_hidden_state)


def test_device_map_with_a_block_on_disk(checkpoint, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = blrinfer.load(checkpoint, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path)
    assert model.model.layers[1].mlp.up_proj.outer.is_meta
    assert torch.equal(tiny.logits(model), tiny.logits(blrinfer.load(checkpoint)))


def test_whole_model_compiles_as_one_graph(checkpoint):
    model = blrinfer.load(checkpoint)
    expected = tiny.logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(tiny.logits(model), expected)


def test_ordinary_fine_tuning_lowers_the_loss(checkpoint):
    model, tokens, losses = blrinfer.load(checkpoint).train(), torch.randint(96, (4, 16)), []
    factors = [p for layer in compressed_layers(model).values() for p in (layer.outer, layer.inner)]
    optimizer = torch.optim.Adam(factors, 1e-2)
    for _ in range(20):
        losses.append(model(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_from_pretrained_works_in_either_order_of_import(checkpoint):
    load = f"print(transformers.AutoModelForCausalLM.from_pretrained({str(checkpoint)!r}))"
    command = [sys.executable, "-c", f"import blrinfer, transformers; {load}"]
    blrinfer_first = subprocess.run(command, capture_output=True, text=True)
    for result in (blrinfer_first, python(f"import transformers.quantizers.auto, blrinfer; {load}")):
        assert "CompressedLinear" in result.stdout, result.stderr


def test_loading_without_blrinfer_fails(checkpoint):
    result = python(f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(checkpoint)!r})")
    assert result.returncode != 0 and "mismatch" in result.stderr.lower()


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_quantized_embeddings_alone_do_not_load_without_blrinfer(name, tmp_path):
    dense = tiny.model(name)
    blrinfer.compress(dense, 1.0, embedding_dtype="int8", **tiny.QUICK).save_pretrained(tmp_path)
    result = python(f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})")
    assert result.returncode != 0 and "mismatch" in result.stderr.lower()
    loaded = blrinfer.load(tmp_path)
    dense.set_input_embeddings(loaded.get_input_embeddings())
    dense.set_output_embeddings(loaded.get_output_embeddings())
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(dense), rtol=0, atol=1e-5)


@pytest.mark.parametrize("suffix", ["up_proj.outer", "up_proj.inner", "neuron_order", "norm.weight"])
def test_missing_tensor(suffix, copied):
    tensors = load_file(copied / "model.safetensors")
    name = next(name for name in tensors if name.endswith(suffix))
    save_file({key: tensor.clone() for key, tensor in tensors.items() if key != name}, copied / "model.safetensors")
    with pytest.raises(blrinfer.CheckpointError, match=f"{name} is missing"):
        blrinfer.load(copied)


def test_truncated_file(copied):
    file = copied / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(blrinfer.BlrinferError, match=r"model\.safetensors is missing, truncated or damaged"):
        blrinfer.load(copied)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("kind", "butterfly", "kind 'butterfly'.*upgrade"),
        ("storage", "int3", "storage 'int3'.*upgrade"),
        ("alignment", 64, "layers.0.mlp.up_proj"),
        ("widths", [72], "layers.0.mlp.up_proj is invalid"),
    ],
)
def test_record_that_is_unknown_or_disagrees_with_the_tensors(field, value, message, copied):
    edit_config(copied, lambda config: config["layers"]["layers.0.mlp.up_proj"].update({field: value}))
    with pytest.raises(blrinfer.CheckpointError, match=message):
        blrinfer.load(copied)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"neurons": 185}, "185 neurons, outside 1 to 184"),
        ({"neurons": -8}, "-8 neurons"),
        ({"neurons": 1}, "layers.0.mlp"),
        ({"producers": None}, "no list of the layers that feed"),
        ({"producers": ["layers.0.self_attn.q_proj"]}, "cannot be the 184 neurons"),
    ],
)
def test_width_of_an_mlp_that_cannot_be_right(change, message, copied):
    edit_config(copied, lambda config: config["reordered"]["layers.0.mlp.down_proj"].update(change))
    with pytest.raises(blrinfer.CheckpointError, match=message):
        blrinfer.load(copied)


def test_newer_format_version(copied):
    edit_config(copied, lambda config: config.update(format_version=2))
    with pytest.raises(blrinfer.CheckpointError, match=r"format version 2.*upgrade"):
        blrinfer.load(copied)


def test_failed_save_leaves_the_old_checkpoint_and_nothing_else(copied):
    class Failing:
        def save_pretrained(self, folder):
            folder.mkdir()
            (folder / "config.json").write_text("{")
            raise OSError("No space left on device")

    before = {file: file.read_bytes() for file in copied.iterdir()}
    with pytest.raises(blrinfer.BlrinferError, match="No space left"):
        save(Failing(), copied, overwrite=True)
    assert {file: file.read_bytes() for file in copied.iterdir()} == before
    assert list(copied.parent.iterdir()) == [copied]


def test_one_model_always_gives_the_same_bytes(checkpoint, tmp_path):
    model, found = blrinfer.load(checkpoint), set()
    for _ in range(12):
        model.save_pretrained(tmp_path)
        found.add((tmp_path / "model.safetensors").read_bytes())
    assert len(found) == 1
