import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import blrinfer
from blrinfer.cli.running import _layer_row
from blrinfer.converters.verdict import warn_of_quality
from tests import tiny

QUICK = ("--samples", 8, "--seq-len", 32, "--device", "cpu")


def bits_in_file(folder, dense_values, wanted):
    tensors = load_file(folder / "model.safetensors")
    return 8 * sum(own.nbytes for name, own in tensors.items() if wanted(name) and "bias" not in name) / dense_values


@pytest.mark.parametrize(("flags", "near"), [(("--keep", 0.5), 8), (("--keep", 1, "--factor-dtype", "int4"), 4.25)])
def test_every_report_gives_the_bits_in_the_file(flags, near, run, tmp_path):
    tiny.model().bfloat16().save_pretrained(source := tmp_path / "dense")
    tiny.tokenizer().save_pretrained(source)
    command = ("compress", source, "-o", out := tmp_path / "out", *flags, *QUICK)
    estimate = json.loads(run(*command, "--dry-run", "--json")[1])
    _, printed, err = run(*command, "--json")
    report, found = json.loads(printed), json.loads(run("inspect", out, "--json")[1])
    bits = bits_in_file(out, found["dense_values"], lambda name: "_proj." in name)
    assert report == found["report"] and report["bits"] == found["bits"] == bits and "--bits" not in err
    assert estimate["bits"] == pytest.approx(near) and bits == pytest.approx(near, rel=0.04)
    first = found["layers"][0]
    weights = first["source_shape"][0] * first["source_shape"][1]
    assert first["bits_per_weight"] == bits_in_file(out, weights, lambda name: first["name"] in name)
    assert f"{bits:.3f} for each" in run("inspect", out)[1]
    assert f"| bits | {bits:.4g} |" in (out / "README.md").read_text()


@pytest.mark.filterwarnings("default")
def test_with_no_size_the_command_points_to_bits_and_says_that_the_text_is_short(run, dense_folder, tmp_path):
    _, out, err = run("compress", dense_folder, "-o", tmp_path / "out", *QUICK)
    assert "Bits" in out and err.count("--bits 4") == 1
    assert "warning: the held-out text is too short to tell how much quality was lost: 31 tokens" in err


def test_a_module_has_bits_in_its_own_type_and_warns_of_holding_nothing_out(run, tmp_path):
    module = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).bfloat16()
    with pytest.warns(UserWarning, match="no inputs were held out"):
        model = blrinfer.compress(module, 0.9, example_inputs=torch.randn(64, 32).bfloat16(), device="cpu")
    model.save_pretrained(tmp_path)
    found = json.loads(run("inspect", tmp_path, "--json")[1])
    assert found["bits"] == found["report"]["bits"] == bits_in_file(tmp_path, 2 * 32 * 64, bool)


@pytest.mark.parametrize(
    ("held_out", "said"),
    [
        ({"tokens": 1000, "ratio": 1.99, "kl_divergence": 0.69}, []),
        ({"tokens": 1000, "ratio": 2.4, "kl_divergence": 0.5}, ["2.4 times"]),
        ({"tokens": 999, "ratio": 1.5, "kl_divergence": 0.7}, ["0.70 nats", "999 tokens"]),
        ({"images": 32, "agreement": 0.81, "kl_divergence": 0.9}, []),
        ({"images": 31, "agreement": 0.75, "kl_divergence": 0.1}, ["25% of the images", "too few"]),
        ({"output_error": 0.29}, []),
        ({"output_error": 0.4}, ["by 40%"]),
    ],
)
def test_warnings_start_at_their_thresholds(held_out, said):
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_quality({"held_out": held_out})
    assert all(words in str(warning.message) for words, warning in zip(said, caught, strict=True))


def test_the_rates_of_tiles_follow_the_storage():
    layer = {"name": "up", "shape": [8, 4], "keep": 1, "bits_per_weight": 2.56, "kind": "tlr", "storage": "trellis"}
    tiles = {"grid": [2, 1], "tiles": {"dense": 2}, "ranks": [[4], [4]], "bits": [[2], [3]]}
    assert _layer_row(layer | tiles)[3:5] == ("2.56", "trellis 2 3")
