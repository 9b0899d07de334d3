"""Options as people type them, devices that cannot do the work, and output that can be read."""

import json
import shutil
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch

from blrinfer import BlrinferError
from blrinfer.cli.printing import grouped
from blrinfer.models import devices, memory
from blrinfer.models.checkpoint import summary
from blrinfer.sizes import duration, parse_size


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
