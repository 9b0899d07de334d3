"""Options as people type them, devices that cannot do the work, and output that can be read."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers

import blrinfer
from blrinfer import BlrinferError, progress
from blrinfer.cli.printing import grouped
from blrinfer.converters import estimate, pipeline
from blrinfer.converters.config import Config
from blrinfer.converters.resources import plan_conversion
from blrinfer.models import devices, memory
from blrinfer.models.checkpoint import summary
from blrinfer.sizes import duration, parse_size
from tests import processes, tiny


@pytest.mark.parametrize("size", ["5G", "5 gb", "5000M", "5000000000", "5_000_000_000", "5e9", 5e9, "0.005T"])
def test_a_size_as_it_is_typed(size):
    assert parse_size(size, "") == 5 * 10**9


def test_binary_and_decimal_sizes_are_exact():
    assert [parse_size(size, "") for size in ("2Gi", "4.1GB", "900B")] == [2**31, 4_100_000_000, 900]
    for size in ("12", "5,5G", "5iB", "1e999", float("inf"), True):
        with pytest.raises(BlrinferError, match="takes a size"):
            parse_size(size, "")


def test_a_duration_has_the_unit_that_suits_it():
    assert list(map(duration, (0.2, 45, 600, 9000, 31871 * 60))) == ["1 s", "45 s", "10 min", "2.5 h", "22 days"]


def test_a_dry_run_gives_its_time_in_that_unit(run, dense_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "step_seconds", lambda *_: {"Survey, forward": 60, "Fit": 31870 * 60})
    assert "roughly 22 days on cpu" in run("compress", dense_folder, "-o", tmp_path, "--dry-run", "--device", "cpu")[1]


def test_the_forecast_grows_with_the_text_and_with_a_trellis_search(monkeypatch):
    monkeypatch.setattr(estimate, "time_in_turn", lambda calls, *_, **__: dict.fromkeys(calls, 1))

    def seconds(**options):
        config, model = Config(seq_len=32, **options), tiny.model()
        return estimate.step_seconds(model, config, plan_conversion(model, config, tiny.RUN.memory), memory.HOST)

    plain, longer, coded = seconds(samples=8), seconds(samples=16), seconds(samples=8, bits=3)
    assert longer["Survey, forward"] == 2 * plain["Survey, forward"] == 2 * coded["Survey, forward"]
    # The trial codes four blocks of 256 weights in its one second.
    assert coded["Fit"] - plain["Fit"] == pytest.approx(
        sum(map(torch.numel, tiny.model().model.layers.parameters())) / 1024
    )


def test_a_list_of_layers_fits_a_line():
    names = [f"model.{tower}.layers.{n}.{part}.weight" for tower in "abcdef" for part in "qkv" for n in range(30)]
    line = "model.a.layers.*.q.weight (30), model.a.layers.*.k.weight (30) and 480 more, which --json lists"
    assert (grouped(names), grouped(names[:1]), grouped([])) == (line, names[0], "nothing")


def test_bfloat16_is_asked_of_the_named_gpu(monkeypatch):
    current = [0]

    @contextmanager
    def switched(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: current[-1] == 1)
    assert [devices.has_bfloat16(torch.device("cuda", index)) for index in (0, 1)] == [False, True]


@pytest.mark.parametrize(("kernel", "expands"), [("6.8.0-generic", True), ("5.15.1-microsoft-standard-WSL2", False)])
def test_expandable_segments_are_not_forced_on_wsl2(kernel, expands, monkeypatch):
    for name, value in (("sys.platform", "linux"), ("os.environ", {}), ("platform.release", lambda: kernel)):
        monkeypatch.setattr(name, value)
    monkeypatch.setattr(memory, "set_expandable_segments", (calls := []).append)
    monkeypatch.setattr(torch, "cuda", Mock(mem_get_info=lambda _: (8, 8), memory_allocated=lambda _: 0))
    torch.cuda.get_per_process_memory_fraction.return_value = 1.0
    with memory.enforcing(memory.MemoryBudget(torch.device("cuda", 0), 4, True)):
        assert calls == [True] * expands
    assert calls == [True, False] * expands


def test_inspect_takes_a_hub_id_and_downloads_weights_only_to_verify_them(run, checkpoint, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        assert (name, revision) == ("me/small", tmp_path.name)
        for pattern in allow_patterns:
            for file in checkpoint.glob(pattern):
                shutil.copy(file, tmp_path)

    monkeypatch.setattr(summary, "hf_hub_download", lambda _, name: shutil.copy(checkpoint / name, tmp_path))
    monkeypatch.setattr(summary, "snapshot_download", download)
    local, found = (json.loads(run("inspect", name, "--json")[1]) for name in (checkpoint, "me/small"))
    assert found["layers"] == local["layers"] and found["bytes"] == local["report"]["bytes"]
    assert not list(tmp_path.glob("*.safetensors"))
    assert run("inspect", "me/small", "--verify", "--json")[1] == run("inspect", checkpoint, "--verify", "--json")[1]


@pytest.mark.parametrize("layers", [10**6, 10**12])
def test_inspect_refuses_a_million_layers_without_building_them(layers, run, copied):
    config = json.loads((copied / "config.json").read_text())
    (copied / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    code, _, err = run("inspect", copied)
    assert code == 1 and f"its num_hidden_layers is {layers}" in err


def test_compress_speaks_before_it_imports_torch():
    script = f"import sys; sys.modules['torch'] = None; {processes.COMMAND}"
    done = subprocess.run([sys.executable, "-c", script, "compress", "me/model"], capture_output=True, text=True)
    assert done.stderr.startswith("Opening me/model\n") and "import of torch halted" in done.stderr


def test_each_step_gives_the_time_left_for_the_whole_run(monkeypatch, capsys):
    steps = {"Sampling text": 0, "Survey, forward": 60, "Survey, backward": 540, "Fit": 7200}
    monkeypatch.setattr(pipeline, "step_seconds", lambda *_: steps)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter(range(0, 10**6, 360)).__next__))
    blrinfer.compress(tiny.model(), 0.5, **tiny.QUICK | {"progress": True})
    assert {
        "Compressing on cpu, which takes roughly 2.2 h",
        "Sampling text: 1/31, 3 h left, and roughly 5.2 h for the whole run",
        "Survey, backward: 1/2, 6 min left, and roughly 2.1 h for the whole run",
        "Fit: 1/2, 6 min left",
        "Fit: 2/2, in 12 min",
    } <= set(capsys.readouterr().err.splitlines())


def test_a_terminal_gets_the_time_left_beside_its_bar(monkeypatch, capsys):
    monkeypatch.setattr("os.environ", {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"})
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 600]).__next__))
    items = progress.track("abc", "Fit", later=600)
    assert (next(items), next(items), items.close()) == ("a", "b", None)
    assert "20 min left, and roughly 30 min for the whole run" in capsys.readouterr().err


def test_a_device_without_float64_is_refused_at_the_start(run, dense_folder, checkpoint, tmp_path, monkeypatch):
    def ones(*sizes, dtype=None, **options):
        if dtype == torch.float64:
            raise TypeError("the MPS framework doesn't support float64")
        return original(*sizes, dtype=dtype, **options)

    original = torch.ones
    monkeypatch.setattr(torch, "ones", ones)
    for command in (("compress", dense_folder), ("recover", checkpoint)):
        code, _, err = run(*command, "-o", tmp_path / "out")
        assert code == 1 and "needs float64" in err and "--device cpu" in err and not any(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder_in_python_too(dense_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(shutil.copytree(dense_folder, tmp_path / "home/dense").parents[1])
    (tmp_path / "home/recipe.toml").write_text("keep = 1")
    blrinfer.compress("~/dense", recipe="~/recipe.toml", scratch_dir="~/disk", **tiny.QUICK).save_pretrained("~/out")
    assert blrinfer.load("~/out").config.quantization_config.report["keep"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["home"] and (tmp_path / "home/disk").is_dir()


def test_an_export_clears_what_a_killed_one_left(run, checkpoint, tmp_path):
    kill = "import os, blrinfer.models.checkpoint.folder as f; f._install = lambda *_: os.kill(os.getpid(), 9)"
    command = ("export", checkpoint, "-o", tmp_path / "out")
    assert processes.python(f"{kill}; {processes.COMMAND}", *command).returncode == -signal.SIGKILL
    assert [path.name[:5] for path in tmp_path.iterdir()] == [".out."] and any(tmp_path.rglob("*.safetensors"))
    assert run(*command)[0] == 0 and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_bench_gives_neither_side_kernels_from_the_hub(run, checkpoint, dense_folder, monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use))
    assert run("bench", checkpoint, "--baseline", dense_folder, "--tokens", 8)[0] == 0
    assert asked == [False, False]
