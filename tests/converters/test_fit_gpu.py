"""`--fit-gpu` leaves the weights what a card has after the KV cache, the workspace and the CUDA context."""

import json
import shutil

import pytest
import torch
import transformers

import blrinfer
from blrinfer.models.footprint import running_memory
from blrinfer.models.layers import tensor_bytes
from tests import tiny

FLAGS = ("--samples", 2, "--seq-len", 16, "--device", "cpu")


def llama_3_8b():
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def qwen3_14b():
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 40, "num_key_value_heads": 8}
    return transformers.Qwen3Config(**sizes, num_hidden_layers=40, vocab_size=151936, dtype=torch.bfloat16)


def test_the_result_fills_the_card_and_every_report_has_the_same_sum(run, dense_folder, tmp_path):
    source = shutil.copytree(dense_folder, tmp_path / "source")
    (source / "paper.pdf").write_bytes(bytes(10**6))  # which takes nothing from the card
    card = running_memory(tiny.model(), 150_000, 100)["total"]
    command = ("compress", source, "-o", tmp_path / "out", "--fit-gpu", card, "--context", 100, *FLAGS)
    planned, report = (json.loads(run(*command, "--json", *more)[1]) for more in (["--dry-run"], []))
    assert report["running"] == json.loads(run("inspect", tmp_path / "out", "--json")[1])["running"]
    assert report["running"]["weights"] == tensor_bytes(blrinfer.load(tmp_path / "out"))
    assert card - 60_000 < report["running"]["total"] <= planned["running"]["total"] <= card
    assert 0.9 * planned["bits"] < report["bits"] <= planned["bits"]
    shown = run("inspect", tmp_path / "out", "--context", 50)[1]
    assert "for 50 tokens" in shown and "KV cache 25.6 kB" in shown


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gemma2"])
def test_the_cache_is_what_transformers_allocates(name):
    cache = (model := tiny.model(name))(torch.randint(96, (1, 40))).past_key_values
    held = sum(own.untyped_storage().nbytes() for layer in cache.layers for own in (layer.keys, layer.values))
    assert running_memory(model, 0, 40)["kv_cache"] == held


def test_the_sum_covers_the_peaks_that_were_measured_for_llama_3_8b():
    model = llama_3_8b()
    for files, peak in ((4.60e9, 5.92e9), (5.97e9, 7.41e9)):  # of torch's allocator on an H100, in docs/memory.md
        memory = running_memory(model, int(files), 4096 + 32)
        assert peak < memory["total"] - memory["cuda_context"] < 1.1 * peak


def test_the_sum_parts_the_sizes_of_qwen3_14b_that_ran_in_12_gb_and_that_did_not():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(qwen3_14b())
    ran, overflowed = (running_memory(model, weights, 8192)["total"] for weights in (7_595_000_000, 8_278_000_000))
    assert ran <= 12e9 < overflowed


def test_a_card_that_leaves_under_a_bit_a_weight_is_refused_from_the_config(run, tmp_path):
    qwen3_14b().save_pretrained(tmp_path / "14b")
    code, _, err = run("compress", tmp_path / "14b", "--fit-gpu", "4GB", "--dry-run")
    assert code == 1 and "under 1 bit" in err and "8192 tokens take" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit_gpu": "12GB", "bits": 4}, "bits and fit_gpu both set the size"),
        ({"fit_gpu": "12GB", "max_size": "5GB"}, "fit_gpu and max_size both set the size"),
        ({"fit_gpu": "12GB", "context": 129}, "at most 128 tokens"),
        ({"fit_gpu": "12GB", "context": 0}, "context must be at least 1"),
        ({"fit_gpu": "12GB", "tensor_parallel": 2}, "for one card"),
        ({"fit_gpu": "0.5GB"}, "128 tokens take 1.0"),
        ({"context": 64}, "needs fit_gpu"),
    ],
)
def test_what_cannot_fit_is_refused(options, message):
    with pytest.raises(blrinfer.BlrinferError, match=message):
        blrinfer.compress(tiny.model(), **options, **tiny.QUICK)
