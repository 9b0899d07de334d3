"""The study of sizes counts true bytes, keeps each result, and makes the manual's tables."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from blrinfer.eval.perplexity import measure

ROOT = Path(__file__).parents[2]
ROWS = [
    {"method": "dense", "setting": 16, "bits": 16, "perplexity": 10},
    {"method": "--bits", "setting": 2, "bits": 1.999, "perplexity": 30, "keep": 0.8},
    {"method": "--bits", "setting": 4, "bits": 4, "perplexity": 11, "keep": 1},
    {"method": "A", "setting": 4, "bits": 4.16, "perplexity": 12},
    {"method": "A", "setting": 3, "bits": 3.9, "perplexity": 13},
    {"method": "B", "setting": "X", "bits": 1.8, "perplexity": 90},
]


@pytest.fixture
def script(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT / "eval")
    return importlib.import_module


def test_bytes_are_all_of_a_layer_but_its_bias(script, tmp_path):
    sizes = {"m.a.codes": 1, "m.a.zeros": 2, "m.a.bias": 4, "m.ab.codes": 8, "head.weight": 16}
    save_file({key: torch.zeros(n, dtype=torch.int16) for key, n in sizes.items()}, tmp_path / "model.safetensors")
    assert script("peers").packed_bytes(tmp_path, "m", ["a"]) == 6
    with pytest.raises(ValueError, match=r"no tensor under m\.c"):
        script("peers").packed_bytes(tmp_path, "m", ["a", "c"])


def test_runs_at_once_each_leave_a_row_or_fail_alone(script, dense_folder, text_file, tmp_path):
    out = tmp_path / "sizes.json"
    flags = {"model": dense_folder, "valid": text_file, "test": text_file, "samples": 4, "seq-len": 32, "out": out}
    command = [sys.executable, ROOT / "eval/size_study.py", *(f"--{name}={own}" for name, own in flags.items())]
    # llama.cpp fails: it is not installed, or it refuses these widths.
    ended = subprocess.run([*command, "--peers", "--jobs=2", "--only=dense|IQ1_M"], capture_output=True, text=True)
    assert ended.returncode == 1 and ended.stderr.endswith("These runs failed: llama.cpp IQ1_M\n")
    (row,) = json.loads(out.read_text())["rows"]
    assert row["perplexity"] == pytest.approx(measure(str(dense_folder), str(text_file), 32)["perplexity"], abs=1e-3)
    with pytest.raises(SystemExit, match="holds runs with"):
        script("size_results").Results(out, {"samples": 8}).rows()


def test_a_peer_stands_beside_the_largest_size_that_is_no_larger(script):
    assert script("size_results").short_table(ROWS).splitlines()[-2:] == [
        "| 4 | 11.00 (4.00) | 1.00 | 12.00 (4.16) |  |",
        "| 2 | 30.00 (2.00) | 0.80 | 13.00 (3.90) | 90.00 (1.80) |",
    ]


def test_the_pages_hold_the_recorded_figures(script):
    results = script("size_results")
    file = ROOT / "eval/results/peers.json"
    rows = json.loads(file.read_text())["rows"] if file.exists() else []
    for name, table in results.PAGES.items():
        _, shown, _ = (ROOT / name).read_text("utf-8").split(results.MARK)
        assert shown.strip() == (table(rows) if rows else "")
