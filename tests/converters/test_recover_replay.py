"""Recovery whose passes are replayed from a CUDA graph. On a CPU, recorded operators stand in for the graph."""

from contextlib import nullcontext

import pytest
import torch
from torch.amp import GradScaler

import blrinfer
from blrinfer.converters.exporting import export
from blrinfer.converters.training import distillation, loop, recovery
from blrinfer.converters.training.planning import RecoveryPlan
from blrinfer.models.generation.graphs import REPLAYED_TYPES
from blrinfer.models.layers import find_blocks
from tests import tiny
from tests.models.released import FOLDER, KINDS
from tests.models.test_graphs import record_graphs

STEPS, PASSES = 4, 2


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def options(request, text_file, monkeypatch):
    tiny.compressed()  # which would sample from a graph
    if request.param == "cpu":
        record_graphs(monkeypatch)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "synchronize", tuple)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no" if request.param == "cpu" else "bf16")
    monkeypatch.setattr(distillation, "_VALIDATIONS", 2)
    text = {"calibration": text_file, "tokenizer": tiny.tokenizer(), "samples": 0, "seq_len": 15}
    return text | {"steps": STEPS, "batch_size": 16 * PASSES, "device": request.param, "progress": False}


@pytest.fixture
def replays(options, monkeypatch):
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: found.append(replay(graph)))
    return found


def perturbed(teacher):
    for parameter in find_blocks(teacher)[1].parameters():
        parameter.detach().mul_(1 + 0.1 * torch.randn(*parameter.shape[:-1], 1))
    return teacher


def planned(monkeypatch, method="frozen", checkpointing=True, windows=16, resident=True):
    plan = RecoveryPlan(method, 0, checkpointing, windows, resident)
    monkeypatch.setattr(recovery, "plan_recovery", lambda *_: plan)


def check_against_calls(model, teacher, options, replays, monkeypatch):
    replays.clear()
    replayed = blrinfer.recover(model, teacher, **options)
    monkeypatch.setattr(distillation, "known_to_replay", lambda *_: False)
    called = blrinfer.recover(model, teacher, **options)
    assert len(replays) == STEPS * PASSES and replayed.config._attn_implementation == "sdpa"
    start, replayed, called = (tiny.logits(own).float() for own in (model, replayed, called))
    assert (replayed - called).norm() < 1e-2 * (called - start).norm()


@pytest.mark.parametrize("name", REPLAYED_TYPES)
def test_every_known_type_gives_the_result_of_plain_calls(name, options, replays, monkeypatch):
    planned(monkeypatch)
    name = name.removeprefix("gpt_")
    check_against_calls(tiny.compressed(name), perturbed(tiny.model(name)), options, replays, monkeypatch)


@pytest.mark.parametrize(
    ("kind", "method"),
    [(kind, "frozen") for kind in KINDS if kind != "experts" and not kind.endswith("-embeddings")]
    + [(kind, "tiles") for kind in ("pivoted", "interleaved", "blast", "int8")],
)
def test_every_stored_kind_gives_the_result_of_plain_calls(kind, method, options, replays, tmp_path, monkeypatch):
    planned(monkeypatch, method, checkpointing=False)
    export(FOLDER / kind, tmp_path / "dense", False)
    teacher = perturbed(blrinfer.load(tmp_path / "dense"))
    check_against_calls(blrinfer.load(FOLDER / kind), teacher, options, replays, monkeypatch)


@pytest.mark.parametrize(
    ("name", "plan"),
    [("llama", {"windows": 24}), ("llama", {"resident": False}), ("mistral", {})],
    ids=["passes of two shapes", "a teacher on disk", "a sliding window"],
)
def test_what_one_graph_cannot_run_is_called(name, plan, options, replays, monkeypatch):
    planned(monkeypatch, **plan)
    model = tiny.compressed(name)
    replays.clear()
    result = blrinfer.recover(model, perturbed(tiny.model(name)), **options | {"seq_len": 32})
    assert not replays and not torch.equal(tiny.logits(result), tiny.logits(model))


@pytest.mark.parametrize("method", ["frozen", "tiles"])
def test_a_kill_between_two_replays_gives_the_result_of_no_kill(method, options, replays, tmp_path, monkeypatch):
    planned(monkeypatch, method)
    model, teacher, update = tiny.compressed(), perturbed(tiny.model()), GradScaler.update
    straight = blrinfer.recover(model, teacher, **options)

    def killed_in_the_second_step(scaler):
        if len(replays) == (STEPS + 2) * PASSES:
            raise KeyboardInterrupt
        update(scaler)

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(GradScaler, "update", killed_in_the_second_step)
    with pytest.raises(KeyboardInterrupt):
        blrinfer.recover(model, teacher, scratch_dir=tmp_path, **options)
    resumed = blrinfer.recover(model, teacher, scratch_dir=tmp_path, **options)
    assert len(replays) == (2 * STEPS + 1) * PASSES and not torch.equal(tiny.logits(resumed), tiny.logits(model))
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
