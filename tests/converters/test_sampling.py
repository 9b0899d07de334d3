import pytest
import torch

from blrinfer.converters.calibration import sampling
from blrinfer.converters.config import Config
from blrinfer.converters.context import repeatably
from blrinfer.models.generation.graphs import REPLAYED_TYPES
from blrinfer.models.streaming import StreamedModel
from tests import tiny
from tests.models.test_graphs import Recording, record_graphs


def check_drawn(model, prompts, tokens):
    given = prompts.shape[1]
    draws = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(7))
    totals = model(tokens.to(model.device)).logits.softmax(-1).cumsum(-1)[:, given - 1 : -1].cpu()
    assert torch.equal(tokens[:, :given], prompts)
    assert torch.equal(tokens[:, given:], (totals < draws[:, given:, None]).sum(-1))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_tokens_are_drawn_from_the_model_whatever_the_batch(name, monkeypatch):
    model, prompts = tiny.model(name), torch.randint(96, (5, 3))
    monkeypatch.setattr(sampling, "_batch_size", lambda *_: 2)
    check_drawn(model, prompts, sampling.sample(tiny.RUN, model, prompts, 20, seed=7))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", REPLAYED_TYPES)
@pytest.mark.parametrize(("given", "replayed"), [(1, 3 * 15 - 1), (4, 3 * 11 - 1)])
def test_one_graph_serves_every_batch(name, device, given, replayed, monkeypatch):
    if device == "cpu":
        record_graphs(monkeypatch)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model, prompts = tiny.model(name.removeprefix("gpt_")).to(device), torch.randint(96, (5, given))
    tokens = repeatably(model.device, lambda: sampling.sample(tiny.RUN, model, prompts, 16, seed=7, size=2))
    assert len(replays) == replayed and model.config._attn_implementation == "sdpa"
    check_drawn(model, prompts, tokens)


def test_blocks_that_are_read_at_each_step_are_not_captured(monkeypatch):
    record_graphs(monkeypatch)
    model, prompts = tiny.model(), torch.randint(96, (5, 1))
    streamed = StreamedModel.of(model).on(model.device, resident=1)
    check_drawn(model, prompts, sampling.sample(tiny.RUN, streamed, prompts, 16, seed=7))
    assert Recording.replays == 0


@pytest.mark.parametrize(
    ("options", "damping"), [({"bits": 3}, 1.0), ({"bits": 3, "calibration": "mine.txt"}, 0.1), ({}, 0.1)]
)
def test_sampled_text_damps_the_fisher_matrix_more_for_a_budget_in_bytes(options, damping):
    assert Config(**options).damped_for(2**17, 576, fisher_too=False).method.fisher_damping == damping
