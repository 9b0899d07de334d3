import pytest
import torch

import blrinfer
from blrinfer.converters.resume import Scratch
from blrinfer.converters.training import loop, students
from blrinfer.models.checkpoint.summary import inspect
from tests import processes, tiny
from tests.kernels.cases import relative_error

QUICK = ("--steps", 40, "--seq-len", 32, "--batch-size", 8, "--rate", 0.1, "--device", "cpu")
SCANT = tiny.QUICK | {"samples": 2, "seq_len": 16}


@pytest.fixture(scope="module")
def checkpoint(dense_folder, tmp_path_factory):
    """Calibrated on too little text, so there is much to recover."""
    folder = tmp_path_factory.mktemp("poor")
    blrinfer.compress(dense_folder, 0.4, **SCANT).save_pretrained(folder)
    return folder


def gain(folder):
    record = inspect(folder)["report"]["recoveries"][-1]
    return record["after"]["kl_divergence"] / record["before"]["kl_divergence"]


def logits(folder):
    return tiny.logits(blrinfer.load(folder))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_comes_closer_to_the_teacher_at_the_same_size(device, run, checkpoint, dense_folder, tmp_path):
    assert run("recover", checkpoint, "-o", tmp_path / "out", *QUICK, "--device", device)[0] == 0
    assert inspect(tmp_path / "out")["layers"] == inspect(checkpoint)["layers"]
    assert gain(tmp_path / "out") < 0.8
    before, after = (relative_error(logits(f), logits(dense_folder)) for f in (checkpoint, tmp_path / "out"))
    assert after < before and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_own_text_with_continuations_and_gradient_checkpointing(run, checkpoint, text_file, tmp_path):
    for name, flags in (("plain", ()), ("checkpointed", ("--gradient-checkpointing",))):
        run("recover", checkpoint, "-o", tmp_path / name, "--text", text_file, "--samples", 100, *QUICK, *flags)
    assert inspect(tmp_path / "plain")["report"]["recoveries"][0]["windows"] == [2000 // 31 - 4 + 100, 32]
    assert gain(tmp_path / "plain") < 1
    torch.testing.assert_close(logits(tmp_path / "checkpointed"), logits(tmp_path / "plain"))


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_mixed_precision_keeps_the_statistics_in_float32(precision, run, checkpoint, tmp_path, monkeypatch):
    types, damped = set(), students.damped
    monkeypatch.setattr(students, "damped", lambda moment, share: types.add(moment.dtype) or damped(moment, share))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    run("recover", checkpoint, "-o", tmp_path / "out", *QUICK, "--device", "cpu" if precision == "bf16" else "cuda")
    assert types == {torch.float32} and gain(tmp_path / "out") < 0.8


def test_never_returns_a_worse_model(run, checkpoint, tmp_path):
    code, _, err = run("recover", checkpoint, "-o", tmp_path / "out", *QUICK, "--rate", 1000)
    assert code == 0 and "weights are unchanged" in err
    assert torch.equal(logits(tmp_path / "out"), logits(checkpoint))


def test_interrupted_run_goes_on_to_the_same_result(run, checkpoint, tmp_path, monkeypatch):
    run("recover", checkpoint, "-o", tmp_path / "straight", *QUICK)
    save = Scratch.save

    def save_and_stop(scratch, step, value=None):
        save(scratch, step, value)
        if step == "fit-state" and value[0] == 17:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(Scratch, "save", save_and_stop)
        assert run("recover", checkpoint, "-o", tmp_path / "out", *QUICK)[0] != 0
    assert not (tmp_path / "out").exists()
    code, _, err = run("recover", checkpoint, "-o", tmp_path / "out", *QUICK, "--seed", 1)
    assert code == 1 and "unfinished run with another seed" in err
    code, _, err = run("recover", checkpoint, "-o", tmp_path / "out", *QUICK)
    assert code == 0 and "Going on from step 17" in err
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "straight"))


@pytest.mark.parametrize("more", [(), ("--method", "frozen", "--steps", 6, "--rate", 0.005)], ids=["tiles", "frozen"])
def test_two_processes_match_one_with_both_batches(more, run, checkpoint, text_file, tmp_path):
    flags = [*QUICK, "--text", text_file, "--samples", 0, *more]
    run("recover", checkpoint, "-o", tmp_path / "one", *flags)
    processes.in_two_processes("recover", checkpoint, "-o", tmp_path / "two", *flags, "--batch-size", 4)
    one, two, start = (logits(folder) for folder in (tmp_path / "one", tmp_path / "two", checkpoint))
    assert (two - one).norm() < 0.05 * (one - start).norm()


def test_gpt2(run, tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path / "dense")
    model = blrinfer.compress(tiny.model("gpt2"), 0.4, tokenizer=tiny.tokenizer(), **SCANT)
    model.save_pretrained(tmp_path / "small")
    code, _, err = run("recover", tmp_path / "small", "-o", tmp_path / "out", *QUICK)
    assert code == 1 and "--teacher" in err
    run("recover", tmp_path / "small", "-o", tmp_path / "out", "--teacher", tmp_path / "dense", *QUICK)
    assert gain(tmp_path / "out") < 0.8


def test_a_rate_that_overflows_gives_back_the_start(run, checkpoint, tmp_path):
    code, _, err = run("recover", checkpoint, "-o", tmp_path / "out", *QUICK, "--steps", 3, "--rate", 1e30)
    assert code == 0 and "divergence nan" in err
    assert relative_error(logits(tmp_path / "out"), logits(checkpoint)) < 1e-3
