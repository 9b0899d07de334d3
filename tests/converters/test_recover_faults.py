"""No training is lost to a kill, a full disk or a second run, and no damage is passed on."""

import os
import shutil
from contextlib import ExitStack, contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

import blrinfer
from blrinfer.converters import recover
from blrinfer.converters.resume import Scratch
from blrinfer.converters.training import loop
from blrinfer.models.checkpoint.summary import inspect
from tests import tiny

resource = pytest.importorskip("resource")
STEPS = 3


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """One layer has only empty tiles, so its tensors are empty too, and another has some."""
    dense, folder = tiny.model(), tmp_path_factory.mktemp("empty")
    attention = dense.model.layers[0].self_attn
    attention.k_proj.weight.detach().zero_(), attention.v_proj.weight.detach()[:16].zero_()
    dense.save_pretrained(folder / "dense"), tiny.tokenizer().save_pretrained(folder / "dense")
    options = tiny.QUICK | {"samples": 2, "structure": "tlr", "grid": "2x2"}
    blrinfer.compress(folder / "dense", 0.4, **options).save_pretrained(folder / "small")
    assert {2, 4} <= {layer.get("tiles", {}).get("empty") for layer in inspect(folder / "small")["layers"]}
    return folder / "small"


@pytest.fixture
def command(run, checkpoint, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    flags = (
        "--text",
        text_file,
        "--samples",
        0,
        "--steps",
        STEPS,
        "--seq-len",
        32,
        "--batch-size",
        32,
        "--device",
        "cpu",
    )
    return lambda name, *more, source=checkpoint: run("recover", source, "-o", tmp_path / name, *flags, *more)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_kills_after_every_step_give_the_files_of_no_kill(command, checkpoint, tmp_path, monkeypatch):
    assert command("straight")[0] == 0
    assert not torch.equal(*(tiny.logits(blrinfer.load(own)) for own in (checkpoint, tmp_path / "straight")))
    killed = []

    def then_killed(function, point):
        def call(*args):
            function(*args)
            if point(*args) not in killed:
                killed.append(point(*args))
                raise KeyboardInterrupt

        return call

    step = then_killed(Scratch.save, lambda _, name, value=None: value[0] if name == "fit-state" else name)
    monkeypatch.setattr(Scratch, "save", step)
    monkeypatch.setattr(recover, "save", then_killed(recover.save, lambda *_: "saved"))
    for _ in range(STEPS + 4):
        assert command("out")[0] == 130
    assert command("out")[0] == 0
    assert {"windows", *range(1, STEPS + 1), "saved"} <= set(killed)
    assert files(tmp_path / "out") == files(tmp_path / "straight")
    assert sorted(os.listdir(tmp_path)) == ["out", "straight"]
    assert "already holds a checkpoint" in command("out")[2]


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("last_saved", [1, STEPS])
def test_a_full_disk_is_one_line_and_loses_no_saved_step(last_saved, command, tmp_path, monkeypatch):
    save = Scratch.save
    with ExitStack() as stack, monkeypatch.context() as patch:

        def save_and_fill(scratch, name, value=None):
            save(scratch, name, value)
            if name == "fit-state" and value[0] == last_saved:
                stack.enter_context(full_disk())

        patch.setattr(Scratch, "save", save_and_fill)
        code, _, err = command("out")
    assert code == 1 and err.splitlines()[-1].startswith("error: cannot write")
    assert os.listdir(tmp_path) == ["out.unfinished"]
    code, _, err = command("out")
    assert code == 0 and f"Going on from step {last_saved}" in err


def test_a_second_run_into_the_same_output_is_refused(command, tmp_path, monkeypatch):
    save, others = Scratch.save, []

    def save_and_compete(scratch, name, value=None):
        save(scratch, name, value)
        if name == "fit-state" and not others:
            others.extend(command("out", *more) for more in ((), ("--seed", 1)))

    monkeypatch.setattr(Scratch, "save", save_and_compete)
    assert command("out")[0] == 0 and os.listdir(tmp_path) == ["out"]
    assert [(code, "another run is at work" in err) for code, _, err in others] == [(1, True)] * 2


def test_a_flipped_byte_is_refused_and_a_file_without_checksums_is_not(command, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "source")
    data = bytearray((file := source / "model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    code, _, err = command("out", source=source)
    assert code == 1 and "its checksum differs" in err and os.listdir(tmp_path) == ["source"]
    save_file(load_file(checkpoint / file.name), file, {"format": "pt"})
    assert command("out", source=source)[0] == 0
