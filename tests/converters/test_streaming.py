"""`blrinfer compress` on stored models: memory, scratch disk, interruptions and several processes."""

import errno
import gc
import json
import re
import shutil
import signal
import subprocess
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import blrinfer
from blrinfer.cli import main
from blrinfer.converters import job, resources, resume
from blrinfer.converters.config import Config, Offload
from blrinfer.distributed import SINGLE_PROCESS
from blrinfer.models.checkpoint import save as writing
from blrinfer.models.experts import split_experts
from blrinfer.models.memory import MemoryBudget
from blrinfer.models.tracing import Stop, watching
from blrinfer.sizes import parse_size
from tests import processes, tiny

FLAGS = ("--keep", 0.5, "--samples", 40, "--seq-len", 32, "--device", "cpu")  # enough text to reconstruct
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "blrinfer")


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def report_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["report"]


@contextmanager
def interrupted_at(step, fault=KeyboardInterrupt):
    """The step fails as it is written. Yields the list of the steps that are written whole."""
    save, written = torch.save, []

    def failing(value, file):
        save(value, file)
        if f".{step}.step" in file.name:
            raise fault
        written.extend(re.findall(r"[\w-]+(?=\.step)", file.name))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "save", failing)
        yield written


def launch(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def reference(dense_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    with pytest.raises(SystemExit) as stopped:
        main([str(word) for word in ("compress", dense_folder, "-o", folder, *FLAGS)])
    assert stopped.value.code == 0
    return folder


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_shards_in_and_shards_out_give_the_model_that_memory_gives(name, run, tmp_path, monkeypatch):
    dense, source, out = tiny.model(name), tmp_path / "source", tmp_path / "out"
    dense.save_pretrained(source, max_shard_size="60KB")
    tiny.tokenizer().save_pretrained(source)
    monkeypatch.setattr(writing, "_SHARD_BYTES", 50_000)
    assert run("compress", source, "-o", out, *FLAGS)[0] == 0
    expected = blrinfer.compress(dense, 0.5, **tiny.QUICK | {"samples": 40})
    expected.save_pretrained(tmp_path / "whole")
    shards = [load_file(file) for file in out.glob("model-*.safetensors")]
    assert len(shards) > 1 and {path.name for path in tmp_path.iterdir()} == {"source", "out", "whole"}
    assert sorted(key for shard in shards for key in shard) == sorted(load_file(tmp_path / "whole/model.safetensors"))
    assert torch.equal(tiny.logits(blrinfer.load(out)), tiny.logits(expected))


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        *((step, KeyboardInterrupt()) for step in ("forward", "survey-0", "fit-1")),
        *((step, OSError(errno.ENOSPC, "No space left on device")) for step in ("survey-1", "fit-0")),
    ],
    ids=repr,
)
def test_the_same_command_goes_on_and_gives_the_same_files(step, fault, run, dense_folder, reference, tmp_path):
    command = ("compress", dense_folder, "-o", tmp_path / "out", *FLAGS)
    with interrupted_at(step, fault) as before:
        code, _, err = run(*command)
    assert code and (isinstance(fault, KeyboardInterrupt) or "No space left" in err)
    assert [path.name for path in tmp_path.iterdir()] == ["out.unfinished"]
    with pytest.raises(blrinfer.BlrinferError, match="not a model's folder"):
        blrinfer.load(tmp_path / "out.unfinished")
    assert "with another seed" in run(*command, "--seed", 1)[2]
    with interrupted_at(None) as after:
        assert run(*command)[0] == 0
    assert before + after == ["windows", "checked", "forward", "survey-1", "survey-0", "fit-0", "fit-1"]
    assert files(tmp_path / "out") == files(reference) and len(list(tmp_path.iterdir())) == 1


def test_a_kill_while_the_checkpoint_is_written(run, dense_folder, tmp_path):
    command = ("compress", dense_folder, "-o", tmp_path / "out", "--scratch-dir", tmp_path / "disk", *FLAGS)
    script = (
        "import os, signal, sys, blrinfer.cli, blrinfer.models.checkpoint.save as writing\n"
        "writing.write_generation_config = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "blrinfer.cli.main(sys.argv[1:])"
    )
    assert processes.python(script, *command).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("model.safetensors")) and not list(tmp_path.rglob("config.json"))
    assert (tmp_path / "disk/out.unfinished/fit-1.step").exists()
    code, _, err = run(*command)
    assert code == 0 and "Going on" in err and "Survey" not in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["disk", "out"] and not files(tmp_path / "disk")
    assert tiny.logits(blrinfer.load(tmp_path / "out")).isfinite().all()


def test_a_changed_text_in_a_subfolder_is_another_run_and_the_scratch_folder_is_no_change(run, dense_folder, tmp_path):
    source = shutil.copytree(dense_folder, tmp_path / "source")
    (text := tmp_path / "texts/deep/a.txt").parent.mkdir(parents=True)
    text.write_text(tiny.text())
    command = ("compress", source, "-o", source / "out", "--calibration", tmp_path / "texts", *FLAGS)
    with interrupted_at("survey-0"):
        assert run(*command)[0] != 0
    with interrupted_at("fit-0"):
        assert "Going on" in run(*command)[2]
    text.write_text(tiny.text(2100))
    assert "with another calibration data" in run(*command)[2]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        resume.resumable(tmp_path / "work", {}, SINGLE_PROCESS),
        pytest.raises(blrinfer.BlrinferError, match="another run is at work"),
        resume.resumable(tmp_path / "work", {}, SINGLE_PROCESS),
    ):
        pass


def test_two_processes_give_what_one_does(run, dense_folder, reference, text_file, tmp_path):
    done = launch(*TORCHRUN, "compress", dense_folder, "-o", tmp_path / "out", *FLAGS)
    assert done.returncode == 0 and done.stdout.count("Saved") == 1, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert report_of(tmp_path / "out")["calibration_sha256"] == report_of(reference)["calibration_sha256"]
    one, two, dense = (tiny.logits(blrinfer.load(folder)) for folder in (reference, tmp_path / "out", dense_folder))
    assert (one - two).norm() < 0.02 * (one - dense).norm()

    command = ("eval", reference, "--baseline", dense_folder, "--text", text_file, "--device", "cpu", "--json")
    shared, alone = json.loads(processes.in_two_processes(*command)), json.loads(run(*command)[1])
    for figure in ("tokens", "perplexity", "perplexity_standard_error", "kl_divergence"):
        assert shared[figure] == pytest.approx(alone[figure], rel=1e-5)


@pytest.mark.parametrize(
    "command",
    [
        "compress {dense} -o {out} --samples 8 --seq-len 32",
        "eval {small} --baseline {dense} --text {text}",
        "recover {small} -o {out} --steps 4 --seq-len 32",
    ],
)
def test_a_small_cap_is_refused_with_a_figure_that_is_enough(
    command, run, dense_folder, checkpoint, text_file, tmp_path
):
    command = command.format(dense=dense_folder, small=checkpoint, text=text_file, out=tmp_path / "out").split()
    code, _, err = run(*command, "--device", "cpu", "--max-gpu-memory", "1MB")
    assert code == 1 and not any(tmp_path.iterdir())
    assert run(*command, "--device", "cpu", "--max-gpu-memory", re.search("needs (.*?B)", err)[1])[0] == 0


def test_too_little_disk_is_refused_at_the_start(run, dense_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=10**5 if path.parent.name == "disk" else 10**9)
    )
    code, _, err = run("compress", dense_folder, "-o", tmp_path / "out", "--scratch-dir", tmp_path / "disk", *FLAGS)
    assert code == 1 and "scratch disk" in err and "Sampling" not in err and not files(tmp_path / "disk")


def test_dry_run_needs_the_config_alone(run, dense_folder, reference, tmp_path):
    shutil.copy(dense_folder / "config.json", tmp_path)
    code, out, _ = run("compress", tmp_path, "--dry-run", *FLAGS)
    assert code == 0 and "Scratch disk" in out and "roughly" in out and list(files(tmp_path)) == ["config.json"]
    assert parse_size(re.search("-> (.*?B)", out)[1], "") == pytest.approx(report_of(reference)["bytes"], rel=0.02)


def llama_3_8b(blocks=32):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=blocks, dtype=torch.bfloat16)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def test_plan_for_a_model_larger_than_the_gpu(monkeypatch):
    monkeypatch.setattr(resources, "bfloat16_pays", lambda *_: True)
    small, large = (MemoryBudget(torch.device("cuda"), gibibytes * 2**30) for gibibytes in (12, 78))
    plan, roomy = (resources.plan_conversion(llama_3_8b(), Config(), memory) for memory in (small, large))
    assert plan.least_bytes == resources.plan_conversion(llama_3_8b(2), Config(), small).least_bytes < small.bytes
    assert plan.scratch_bytes < 50e9 and plan.home.type == "cpu"
    assert plan.sampling.resident < 32 and plan.sampling.length < 1024
    assert roomy.sampling == (32, 512, 67) and roomy.home.type == "cuda"
    assert roomy.keep_fits_on_device and not plan.keep_fits_on_device
    between = resources.plan_conversion(llama_3_8b(), Config(), small._replace(bytes=24 * 2**30))
    assert between.home.type == "cuda" and not between.keep_fits_on_device


@pytest.mark.parametrize(
    ("shape", "gibibytes", "peak"), [("qwen3-14b", 11, 7.3), ("qwen3-30b-a3b", 11, 9.5), ("llama-3-70b", 22, 17.9)]
)
def test_wide_blocks_rest_on_the_host_only_if_they_must(shape, gibibytes, peak, monkeypatch):
    def plan(gibibytes):
        return resources.plan_conversion(
            model, Config(1.0, bits=3), MemoryBudget(torch.device("cuda"), gibibytes * 2**30)
        )

    monkeypatch.setattr(resources, "bfloat16_pays", lambda *_: True)
    sizes = json.loads((Path(__file__).parents[2] / "models" / f"{shape}.json").read_text()) | {"num_hidden_layers": 1}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**sizes), dtype="bfloat16"
        )
        split_experts(model)
    assert plan(78).offload is None and plan(gibibytes).offload
    assert peak * 2**30 < plan(gibibytes).least_bytes  # the peak of live tensors in a run at a smaller scale
    with pytest.raises(blrinfer.BlrinferError, match="of device memory"):
        plan(peak)


@pytest.mark.parametrize(("name", "bits"), [("llama", None), ("llama", 2), ("mixtral", 2)])
def test_offloading_changes_no_weight_and_training_in_parts_little(name, bits, monkeypatch):
    def converted(offload):
        monkeypatch.setattr(
            job, "plan_conversion", lambda *all: resources.plan_conversion(*all)._replace(offload=offload)
        )
        return blrinfer.compress(tiny.model(name), 0.6, bits=bits, **tiny.QUICK | {"samples": 64})

    whole, offloaded, in_parts = map(converted, (None, Offload(10**9), Offload(20_000)))
    assert torch.equal(tiny.logits(offloaded), tiny.logits(whole))
    ours, theirs = (own.config.quantization_config.report["held_out"]["kl_divergence"] for own in (in_parts, whole))
    assert ours != theirs and ours < 1.1 * theirs


def test_sampling_takes_spare_memory_only_to_keep_its_texts_long(monkeypatch):
    monkeypatch.setattr(resources, "bfloat16_pays", lambda *_: True)

    def sampling(blocks, gibibytes):
        memory = MemoryBudget(torch.device("cuda"), gibibytes * 2**30)
        return resources.plan_conversion(llama_3_8b(blocks), Config(), memory).sampling

    assert sampling(12, 12) == sampling(12, 20) and sampling(32, 30) == sampling(32, 78)
    assert sampling(32, 12).length < 512 <= sampling(32, 22).length


def test_windows_of_short_texts_where_long_ones_would_take_hours(run, dense_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_MOST_SAMPLING_SECONDS", 0)
    code, _, err = run("compress", dense_folder, "-o", tmp_path, *FLAGS, "--seq-len", 50)
    assert code == 0 and "texts of 25 tokens" in err and report_of(tmp_path)["calibration_windows"] == [40, 50]


def test_a_stopped_pass_frees_its_activations_at_once():
    layer, seen = torch.nn.Linear(2, 2), []

    def note(name, x, y):
        seen.append(weakref.ref(y))
        raise Stop

    gc.disable()
    try:
        with watching({"layer": layer}, note):
            layer(torch.ones(2))
        assert seen[0]() is None
    finally:
        gc.enable()
