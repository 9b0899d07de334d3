"""`--activation-dtype`: which layers round their inputs, and what the checkpoint then says and does."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import blrinfer
from blrinfer.converters import activations
from blrinfer.converters.activations import coded_layers, set_activations, within_allowance
from blrinfer.converters.tasks import base
from blrinfer.formats.trellis import FLOAT_TOKENS
from blrinfer.models.checkpoint.summary import inspect
from tests import tiny
from tests.converters.test_bits import one_block
from tests.kernels.cases import relative_error

FEW = {"bits": 3, "samples": 2, "seq_len": 80, "device": "cpu", "progress": False}
LONG = torch.randint(96, (2, 80), generator=torch.Generator().manual_seed(0))


def choices(model):
    return {name: layer.codec.activations for name, layer in coded_layers(model).items()}


def report_of(model):
    return model.config.quantization_config.report


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One block: dense, and compressed with float and with int8 activations."""
    root = tmp_path_factory.mktemp("activations")
    for part in (one_block(32, 64).float(), tiny.tokenizer()):
        part.save_pretrained(root / "dense")
    for dtype in ("float", "int8"):
        blrinfer.compress(root / "dense", activation_dtype=dtype, **FEW).save_pretrained(root / dtype)
    return root


@pytest.fixture
def losses(monkeypatch):
    """What `auto` finds for each group, as a share of the allowance."""
    found = {}
    monkeypatch.setattr(activations, "within_allowance", lambda *both: found.update(both[0]) or within_allowance(*both))
    return found


@torch.no_grad()
def test_the_choice_is_saved_and_changes_only_a_prefill(folders):
    plain, rounded = (blrinfer.load(folders / dtype) for dtype in ("float", "int8"))
    assert set(choices(plain).values()) == {"float"} and set(choices(rounded).values()) == {"int8"}
    torch.testing.assert_close(rounded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(*(model(LONG[:1, :FLOAT_TOKENS]).logits for model in (plain, rounded)))
    assert 1e-4 < relative_error(rounded(LONG).logits, plain(LONG).logits) < 0.03


def test_the_report_is_of_the_model_that_rounds(folders, run):
    plain, rounded = (inspect(folders / dtype) for dtype in ("float", "int8"))
    assert plain["int8_activations"] == 0 and rounded["int8_activations"] == rounded["report"]["int8_activations"] > 0.9
    assert plain["report"]["held_out"]["perplexity"] != rounded["report"]["held_out"]["perplexity"]
    assert "int8 activations" in (folders / "int8/README.md").read_text()
    assert "int8 in a prefill" in run("inspect", folders / "int8")[1]
    assert "int8" not in run("inspect", folders / "float")[1]


def test_groups_that_lose_least_for_their_arithmetic_go_first():
    losses = {("a", "b"): 0.6, ("c",): 0.5, ("d",): 0.3, ("e",): math.nan, ("f",): 7.0}
    assert within_allowance(losses, {"a": 9, "b": 9, "c": 10, "d": 1, "e": 99, "f": 999}) == ["a", "b", "d"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_rounds_every_layer_of_a_model_that_loses_little(device, folders, run, tmp_path):
    flags = ("--bits", 3, "--samples", 2, "--seq-len", 80, "--device", device)
    code, printed, err = run("compress", folders / "dense", "-o", tmp_path, *flags)
    assert code == 0 and "int8 in a prefill" in printed, err
    assert set(choices(blrinfer.load(tmp_path)).values()) == {"int8"}


def test_under_a_tight_allowance_layers_with_one_input_still_choose_together(folders, losses, monkeypatch):
    blrinfer.compress(folders / "dense", **FEW)
    monkeypatch.setattr(base, "_ROUNDING_NATS", base._ROUNDING_NATS * sum(losses.values()) / 2)
    found = choices((model := blrinfer.compress(folders / "dense", **FEW)).model)
    assert max(map(len, losses)) > 1 and all(len({found[name] for name in own}) == 1 for own in losses)
    assert 0 < sum(loss for group, loss in losses.items() if found[group[0]] == "int8") <= 1
    assert 0 < report_of(model)["int8_activations"] < 0.9


def test_the_expected_loss_is_the_measured_one(losses):
    net, batches = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 48)), list(torch.randn(8, 400, 64))
    model = blrinfer.compress(net, bits=4, example_inputs=batches, progress=False).requires_grad_(False)
    assert set(choices(model).values()) == {"int8"}
    rounded = model(batches[-1])
    set_activations(model, list(choices(model)), "float")
    expected = base._ROUNDING_ERROR * sum(losses.values()) ** 0.5
    assert relative_error(rounded, model(batches[-1])) == pytest.approx(expected, rel=0.15)


def test_experts_with_few_tokens_choose_too(losses):
    config = transformers.MixtralConfig(**tiny.CONFIGS["llama"]().to_diff_dict() | {"model_type": "mixtral"})
    config.update({"num_hidden_layers": 1, "intermediate_size": 32, "num_local_experts": 4})
    found = choices(blrinfer.compress(transformers.MixtralForCausalLM(config), **FEW).model)
    experts = [group for group in losses if "experts" in group[0] and losses[group] > 0]
    assert len(experts) > 4 and all(found[group[0]] == "int8" for group in experts)


def test_an_export_does_not_round_and_so_drops_the_figures(folders, run, tmp_path):
    for dtype in ("float", "int8"):
        assert run("export", folders / dtype, "-o", tmp_path / dtype)[0] == 0
    plain, rounded = ((tmp_path / dtype / "README.md").read_text() for dtype in ("float", "int8"))
    assert "perplexity" in plain and "perplexity" not in rounded and "int8 activations" not in rounded
    assert torch.equal(*(tiny.logits(blrinfer.load(tmp_path / dtype)) for dtype in ("float", "int8")))


def test_recovery_trains_through_the_rounding_and_keeps_it(folders):
    options = {"steps": 20, "batch_size": 8, "seq_len": 80, "rate": 0.02, "device": "cpu", "progress": False}
    model = blrinfer.recover(folders / "int8", **options)
    (record,) = report_of(model)["recoveries"]
    assert record["after"]["kl_divergence"] < record["before"]["kl_divergence"]
    assert set(choices(model).values()) == {"int8"}


def test_an_adapter_gets_nearly_the_gradients_of_the_float_model(folders):
    peft, gradients = pytest.importorskip("peft"), []
    for dtype in ("float", "int8"):
        torch.manual_seed(0)
        model = peft.get_peft_model(blrinfer.load(folders / dtype), peft.LoraConfig(target_modules="all-linear"))
        model(LONG, labels=LONG).loss.backward()
        gradients.append(torch.cat([own.grad.flatten() for own in model.parameters() if own.requires_grad]))
    assert 0 < relative_error(*gradients) < 0.05


def test_the_study_scores_one_checkpoint_both_ways(folders, run, text_file, monkeypatch, capsys):
    flags = ["--text", str(text_file), "--seq-len", "80", "--max-windows", "2"]
    expected = [json.loads(run("eval", folders / own, *flags, "--json")[1])["perplexity"] for own in ("float", "int8")]
    monkeypatch.setattr("sys.argv", ["", str(folders / "int8"), *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "eval/activations.py"), run_name="__main__")
    found = [json.loads(line)["perplexity"] for line in capsys.readouterr().out.splitlines()]
    assert found == pytest.approx([*expected, expected[1]], rel=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"keep": 0.5}, {"bits": 4, "factor_dtype": "int4"}, {"bits": 4, "structure": "monarch"}]
)
def test_int8_without_the_trellis_code_is_refused_before_any_work(options, folders, monkeypatch):
    monkeypatch.setattr("blrinfer.converters.job.convert", None)
    with pytest.raises(blrinfer.BlrinferError, match="is for trellis-coded layers"):
        blrinfer.compress(folders / "dense", activation_dtype="int8", **options)


def test_an_unknown_type_is_refused(folders, run, tmp_path):
    code, _, err = run("compress", folders / "dense", "-o", tmp_path, "--bits", 3, "--activation-dtype", "fp8")
    assert code != 0 and "--activation-dtype" in err and "auto, float, int8" in err
