"""Embeddings and heads in 4, 5 and 6 bits."""

import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import blrinfer
from blrinfer.converters.config import Config
from blrinfer.converters.methods.embeddings import embedding_savings, embedding_storage, head_hessian, round_embeddings
from blrinfer.models.embeddings import pack, unpack
from blrinfer.models.layers import tensor_bytes
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel
from tests import tiny

FLAGS = ("--samples", 8, "--seq-len", 32, "--device", "cpu")


class Ends(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(rows, width), nn.Linear(width, rows)
        self.head.weight = self.embedding.weight

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head


@torch.no_grad()
def rounded(weight, storage, hessian=None):
    (model := Ends(*weight.shape).to(weight.dtype)).embedding.weight.copy_(weight)
    round_embeddings(model, storage, hessian, HOST)
    return model


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([4, 5, 6]), st.integers(0, 5), st.integers(1, 9), st.integers(0, 2**32))
def test_packing_is_exact_and_wastes_no_bit(bits, rows, eights, seed):
    codes = torch.randint(2**bits, (rows, 8 * eights), generator=torch.Generator().manual_seed(seed))
    packed = pack(levels := (2 * codes - 2**bits + 1).to(torch.int8), bits)
    assert packed.shape == (rows, bits * eights) and torch.equal(unpack(packed, bits), levels)


def test_the_bytes_are_those_of_the_format():
    levels = 2 * torch.tensor([1, 2, 19, 4, 5, 6, 7, 31]) - 31
    assert pack(levels, 5).tolist() == [0x21, 0x43, 0x65, 0xF7, 0b10000100]
    assert pack(2 * torch.tensor([1, 18, 35, 63]) - 63, 6).tolist() == [0x21, 0xF3, 0b11100100]


@pytest.mark.parametrize("width", [37, 96, 256])
@pytest.mark.parametrize(("storage", "gaussian_error"), [("int4", 0.01154), ("int5", 0.003495), ("int6", 0.00104)])
def test_any_width_has_the_error_of_the_best_uniform_quantizer(storage, gaussian_error, width, monkeypatch):
    monkeypatch.setattr("blrinfer.models.embeddings._VALUES_AT_ONCE", 70 * width)
    weight = torch.randn(200, width) * torch.rand(200, 1).add(0.5)
    weight[3] = 0
    model, x = rounded(weight, storage), torch.randn(2, 3, width)
    dense = model.head.to_dense()
    assert (dense - weight).square().sum() < 1.05 * gaussian_error * weight.square().sum() and not dense[3].any()
    torch.testing.assert_close(model.embedding(torch.tensor([[5, 199]]))[0], dense[[5, 199]])
    torch.testing.assert_close(model.head(x), x @ dense.T + model.head.bias, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_feedback_moves_the_error_away_from_the_heads_inputs(dtype):
    weight, x = (0.02 * torch.randn(300, 72)).to(dtype), torch.randn(500, 4) @ torch.randn(4, 72)
    heads = [rounded(weight, "int4", hessian).head for hessian in (None, x.T @ x)]
    plain, fed = ((x @ (head.to_dense() - weight).float().T).norm() for head in heads)
    assert fed < 0.3 * plain and heads[1](x.to(dtype)).dtype == dtype


@torch.no_grad()
def test_the_hessian_is_that_of_the_heads_inputs():
    dense, tokens = tiny.model(), torch.randint(96, (3, 16))
    rows = dense.model(tokens).last_hidden_state.flatten(0, 1)
    for samples in (tokens, list(tokens.split(1))):
        found = head_hessian(StreamedModel.of(dense), samples, HOST)
        torch.testing.assert_close(found, rows.T @ rows, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("name", "bits"), [("llama", 4), ("neox", 5), ("gemma", 6), ("opt", 5)])
def test_a_checkpoint_loads_saves_and_exports(name, bits, run, tmp_path):
    dense, out, storage = tiny.model(name), tmp_path / "out", f"int{bits}"
    dense.save_pretrained(tmp_path / "dense")
    tiny.tokenizer().save_pretrained(tmp_path / "dense")
    flags = ("--keep", 1, "--embedding-dtype", storage, "--json", *FLAGS)
    report = json.loads(run("compress", tmp_path / "dense", "-o", out, *flags)[1])
    codes = [own.shape for own in load_file(out / "model.safetensors").values() if own.dtype == torch.uint8]
    assert codes == [(96, 8 * bits)] * (1 if dense.config.tie_word_embeddings else 2)
    assert report["bytes"] == tensor_bytes(dense) - embedding_savings(dense, Config(embedding_dtype=storage))
    assert (
        json.loads(run("inspect", out, "--json", "--verify")[1])["embeddings"] == report["embedding_dtype"] == storage
    )
    logits, expected = tiny.logits(model := blrinfer.load(out)), tiny.logits(dense)
    assert 0 < (logits - expected).norm() < 5 * 2**-bits * expected.norm()
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(tiny.logits(blrinfer.load(tmp_path / "again")), logits)
    assert run("export", out, "-o", tmp_path / "exported")[0] == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(tiny.logits(exported), logits, rtol=0, atol=1e-4)


def test_it_compiles_offloads_trains_and_refuses_a_damaged_record(tmp_path):
    model = blrinfer.compress(tiny.model(), 1, embedding_dtype="int5", **tiny.QUICK)
    model.save_pretrained(out := tmp_path / "out")
    expected, tokens = tiny.logits(model), torch.randint(96, (2, 12))
    device_map = {"model": "disk", "lm_head": "disk"}
    offloaded = blrinfer.load(out, device_map=device_map, offload_folder=tmp_path / "disk")
    torch.testing.assert_close(offloaded(tokens).logits, model(tokens).logits)
    model(tokens, labels=tokens).loss.backward()
    assert model.lm_head.scales.grad.any() and model.model.embed_tokens.channel_scales.grad.any()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(tiny.logits(model), expected)
    config = json.loads((out / "config.json").read_text())
    for storage, message in (("int3", "storage 'int3'"), (["int5"], "storage"), ("int6", r"has shape \[96, 40\]")):
        config["quantization_config"]["embeddings"] = storage
        (out / "config.json").write_text(json.dumps(config))
        with pytest.raises(blrinfer.CheckpointError, match=message):
            blrinfer.load(out)


def test_auto_gives_fewer_bits_to_the_embeddings_as_the_blocks_get_fewer():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=30, vocab_size=49152, tie_word_embeddings=True)
    with torch.device("meta"):  # the shape of SmolLM2-135M
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    chosen = [embedding_storage(model, Config(max_size=size * 10**6)) for size in (260, 120, 85, 68, 45, 1)]
    assert chosen == ["float", "int8", "int6", "int5", "int4", "int4"] and embedding_storage(model, Config()) == "float"
    assert embedding_storage(model, Config(max_size=68 * 10**6), tokenizer_bytes=15 * 10**6) == "int4"


def test_files_fit_a_size_that_int8_embeddings_alone_would_fill(tmp_path):
    config = tiny.CONFIGS["llama"]()
    config.vocab_size = 6000
    dense = transformers.AutoModelForCausalLM.from_config(config).eval()
    blrinfer.compress(dense, max_size=6000 * 64, **tiny.QUICK).save_pretrained(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 6000 * 64
    assert blrinfer.load(tmp_path).config.quantization_config.embeddings == "int5"
