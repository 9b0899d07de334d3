"""Whole models on a GPU, through every back end."""

import json
import re

import pytest
import torch
import transformers

import blrinfer
from blrinfer.eval.speed import decode
from blrinfer.kernels.backends import BACKENDS
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.generation import completion
from blrinfer.sizes import parse_size
from tests import tiny
from tests.kernels.cases import relative_error

pytestmark = pytest.mark.gpu

PROMPT = torch.tensor([[0, 8, 9, 10]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_match_the_cpu(backend, checkpoint, monkeypatch):
    expected = tiny.logits(blrinfer.load(checkpoint))
    monkeypatch.setenv("BLRINFER_BACKEND", backend)
    model = blrinfer.load(checkpoint, device_map="auto", dtype=torch.float16)
    assert relative_error(tiny.logits(model), expected) < 5e-3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_graph_replay_generates_as_plain_generate_does(name, backend, monkeypatch):
    model = blrinfer.compress(tiny.model(name), 0.5, **tiny.QUICK).to("cuda", torch.float16)
    monkeypatch.setenv("BLRINFER_BACKEND", backend)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    options = {"do_sample": False, "min_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    ours = completion.generate(model, PROMPT, 20, **options)
    with torch.no_grad():
        expected = model(ours.sequences[:, :-1]).logits[0, PROMPT.shape[1] - 1 :]
    assert len(replays) == 18 and "forward" not in vars(model)
    assert relative_error(torch.cat(ours.logits), expected.double()) < 5e-3


def test_experts_decode_from_a_graph_and_give_the_logits_of_their_loop(monkeypatch):
    model = blrinfer.compress(tiny.model("granite-moe"), bits=3, **tiny.QUICK).to("cuda", torch.float16)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    options = {"do_sample": False, "min_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    ours = completion.generate(model, PROMPT[:, :1], 20, **options)
    monkeypatch.setenv("BLRINFER_BACKEND", "torch")
    with torch.no_grad():
        expected = model(ours.sequences[:, :-1]).logits[0].double()
    errors = (torch.cat(ours.logits) - expected).norm(dim=1) / expected.norm(dim=1)
    assert len(replays) >= 18 and errors.median() < 5e-3  # a last bit can send a token to another expert


@pytest.mark.parametrize("structure", ["monarch", "blast"])
def test_other_structures_generate_under_compile_and_in_a_graph(structure):
    model = blrinfer.compress(tiny.model(), 0.6, structure=structure, **tiny.QUICK | {"device": "cuda"})
    expected = tiny.logits(model)
    model = model.to("cuda", torch.float16)
    assert relative_error(tiny.logits(model), expected) < 5e-3
    with torch.no_grad():
        compiled = decode(model, 1, graph=True, compiled=True)()
        assert relative_error(compiled, decode(model, 1, graph=False)().double()) < 1e-2


def test_cuda_graphs_decode_a_padded_batch_as_plain_generate_does(checkpoint):
    ours, plain = (blrinfer.load(checkpoint, device_map="cuda", cuda_graphs=graphs) for graphs in (True, False))
    tokens = torch.tensor([[1, 1, 0, 8, 9], [0, 5, 6, 7, 8]], device="cuda")
    options = {"attention_mask": (tokens != 1).long(), "pad_token_id": 1, "max_new_tokens": 12, "do_sample": False}
    assert all(torch.equal(ours.generate(tokens, **options), plain.generate(tokens, **options)) for _ in range(2))


def test_transformers_static_cache_under_its_own_compile(checkpoint):
    model = blrinfer.load(checkpoint, device_map="cuda", dtype=torch.float16)
    options = {"max_new_tokens": 8, "do_sample": False}
    expected = model.generate(PROMPT.cuda(), **options)
    assert torch.equal(model.generate(PROMPT.cuda(), cache_implementation="static", **options), expected)
    assert hasattr(model, "_compiled_call")


@torch.no_grad()
def test_timed_decode_is_a_real_one(checkpoint):
    model = blrinfer.load(checkpoint, device_map="cuda")
    assert relative_error(decode(model, 1, graph=True)(), decode(model, 1, graph=False)().double()) < 1e-4


def test_no_host_synchronisation(checkpoint):
    layer = blrinfer.load(checkpoint, device_map="cuda", dtype=torch.bfloat16).model.layers[0].mlp
    x = torch.randn(5, 64, dtype=torch.bfloat16, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = layer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isfinite().all()


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_compress_is_as_good_as_on_the_cpu(name):
    dense = tiny.model(name, torch.bfloat16)
    results = [blrinfer.compress(dense, 0.5, **tiny.QUICK | {"device": device}) for device in ("cuda", "cpu")]
    gpu, cpu = (relative_error(tiny.logits(result), tiny.logits(dense)) for result in results)
    assert gpu < 1.3 * cpu


def test_bench_names_the_kernels_and_the_memory(run, checkpoint):
    code, out, _ = run("bench", checkpoint, "--tokens", "100", "--json")
    result = json.loads(out)
    assert code == 0 and result["decode"]["cuda_graph"]
    assert result["prefill"][0]["model"]["peak_bytes"] > result["weight_bytes"]["model"]


@pytest.mark.parametrize("storage", ["int8", "fp8", "int4"])
def test_quantized_model_gives_the_cpus_logits_and_replays_in_a_graph(storage):
    options = {**tiny.QUICK, "device": "cuda", "factor_dtype": storage, "embedding_dtype": "int8"}
    model = blrinfer.compress(tiny.model(), 0.5, **options)
    expected = tiny.logits(model)
    assert (tiny.logits(model.to("cuda", torch.float16)) - expected).norm() < 0.02 * expected.norm()
    prompt = torch.tensor([[0, 8, 9]], device="cuda")
    plain = model.float().generate(prompt, max_new_tokens=12, do_sample=False)
    assert torch.equal(completion.generate(model, prompt, 12, do_sample=False), plain)


def test_the_cap_that_compress_asks_for_is_enough_and_is_kept(run, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 2, "vocab_size": 96}
    dense = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=torch.bfloat16)
    dense.save_pretrained(tmp_path / "dense")
    tiny.tokenizer().save_pretrained(tmp_path / "dense")
    command = ("compress", tmp_path / "dense", "-o", tmp_path / "out", "--samples", 256, "--seq-len", 64)
    cap = re.search("needs (.*?B)", run(*command, "--max-gpu-memory", "1MB")[2])[1]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert run(*command, "--max-gpu-memory", cap)[0] == 0
    assert torch.cuda.max_memory_allocated() - before <= parse_size(cap, "")
    # Without the cap the streams stay on the device.
    capped = inspect(tmp_path / "out")["report"]["held_out"]["kl_divergence"]
    assert run(*command, "--overwrite")[0] == 0
    assert inspect(tmp_path / "out")["report"]["held_out"]["kl_divergence"] == pytest.approx(capped, rel=0.05)
