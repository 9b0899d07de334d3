"""Whole models on a GPU, through every back end."""

import json

import pytest
import torch

import blrinfer
from blrinfer.eval.speed import decode
from blrinfer.kernels.dispatch import BACKENDS
from blrinfer.models import generation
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
    ours = generation.generate(model, PROMPT, 20, **options)
    with torch.no_grad():
        expected = model(ours.sequences[:, :-1]).logits[0, PROMPT.shape[1] - 1 :]
    assert len(replays) == 18
    assert relative_error(torch.cat(ours.logits), expected.double()) < 5e-3


@pytest.mark.parametrize("structure", ["monarch", "blast"])
def test_other_structures_generate_under_compile_and_in_a_graph(structure):
    model = blrinfer.compress(tiny.model(), 0.6, structure=structure, **tiny.QUICK | {"device": "cuda"})
    expected = tiny.logits(model)
    model = model.to("cuda", torch.float16)
    assert relative_error(tiny.logits(model), expected) < 5e-3
    with torch.no_grad():
        compiled = decode(model, 1, graph=True, compiled=True)()
        assert relative_error(compiled, decode(model, 1, graph=False)().double()) < 1e-2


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
