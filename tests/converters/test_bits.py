"""`--bits`, from the flag to the files."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import blrinfer
from blrinfer.converters.api import compress_to
from blrinfer.converters.blocks import working
from blrinfer.converters.calibration.drift import Streams
from blrinfer.converters.config import Config, Method
from blrinfer.converters.resources import plan_conversion
from blrinfer.converters.training.reconstruction import Reconstruction
from blrinfer.converters.training.scales import in_float32
from blrinfer.models.checkpoint.summary import inspect, summarize
from blrinfer.models.layers import compressed_layers, tensor_bytes
from blrinfer.models.memory import HOST, MemoryBudget
from tests import processes, tiny

CONFIG = Config(1.0, samples=16, seq_len=32)


def divergence(model):
    return model.config.quantization_config.report["held_out"]["kl_divergence"]


def converted(source, folder, bits, **method):
    config = replace(CONFIG, bits=bits, method=Method(**method))
    return compress_to(folder, str(source), config, "cpu", progress=False)


def test_more_bits_give_a_better_model_and_are_never_exceeded():
    dense, asked = tiny.model(dtype=torch.bfloat16), (1, 1.7, 3, 5.25, 12)
    models = [blrinfer.compress(dense, bits=bits, **tiny.QUICK) for bits in asked]
    for bits, model in zip(asked, models, strict=True):
        assert 0.9 * bits < summarize(model)["bits"] <= bits
    assert sorted(map(divergence, models), reverse=True) == list(map(divergence, models))


@pytest.mark.parametrize("size", [{"bits": 16}, {"max_size": "1GB"}])
def test_a_source_that_fits_is_stored_as_it_is(size):
    model = blrinfer.compress(dense := tiny.model(dtype=torch.bfloat16), **size, **tiny.QUICK)
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), rtol=0, atol=0)


def one_block(hidden, neurons, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": neurons, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=96, initializer_range=0.1, **more)).bfloat16()


def test_a_size_allows_for_the_records_of_many_tiles_and_for_a_long_config(tmp_path):
    options = tiny.QUICK | {"samples": 2, "grid": "strips:64"}
    blrinfer.compress(one_block(16, 1024, notes="n" * 30_000), max_size="130kB", **options).save_pretrained(tmp_path)
    assert 100_000 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 130_000


def test_the_plan_has_the_size_that_the_bits_give_and_the_memory_that_a_gpu_needs():
    with torch.device("meta"):
        model = one_block(2048, 8192)
    plan = plan_conversion(model, Config(1.0, bits=3), MemoryBudget(HOST, 2**32))
    assert tensor_bytes(model) - plan.output_bytes == (16 - 3) * 16 * 2048**2 // 8
    assert 3.0e9 < plan.least_bytes < 2**32  # SmolLM2-1.7B, of these widths, has that peak in tensors


def test_two_processes_do_as_well_as_one(tmp_path):
    for part in (one_block(32, 64), tiny.tokenizer()):
        part.save_pretrained(source := tmp_path / "dense")
    flags = ("--bits", 3, "--samples", 16, "--seq-len", 32, "--device", "cpu", "--json")  # enough to train the scales
    two = json.loads(processes.in_two_processes("compress", source, "-o", tmp_path / "two", *flags))
    one = converted(source, tmp_path / "one", 3)
    assert two["bits"] == one["bits"] <= 3
    assert two["held_out"]["kl_divergence"] == pytest.approx(one["held_out"]["kl_divergence"], rel=0.25)


@pytest.mark.parametrize("size", [{"keep": 0.7, "bits": 12}, {"keep": 1.0, "bits": 4}])
def test_huge_errors_at_a_few_tokens_do_not_spread_to_the_others(size, tmp_path, monkeypatch):
    """Massive activations give such errors. Here each window gets one, in a channel of the block's wanted output."""

    def with_outliers(dense_input, dense_output, *others):
        dense_output = [window.clone() for window in dense_output]
        for number, window in enumerate(dense_output):
            window[0, number, 3] += 300
        return Streams(dense_input, dense_output, *others)

    def measured(name, **method):
        config = replace(CONFIG, **size, method=Method(**method))
        return compress_to(tmp_path / name, str(source), config, "cpu", progress=False)["held_out"]["kl_divergence"]

    for part in (one_block(32, 64), tiny.tokenizer()):
        part.save_pretrained(source := tmp_path / "dense")
    clean = measured("clean")
    monkeypatch.setattr("blrinfer.converters.pipeline.Streams", with_outliers)
    assert measured("weighted") < 1.2 * clean and measured("plain", outlier_ratio=math.inf) > 5 * clean


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_writes_a_model_that_runs_exports_and_recovers(device, run, dense_folder, tmp_path):
    out, flags = tmp_path / "out", ("--seq-len", 32, "--device", device)
    size = "--bits", 2.5, "--activation-dtype", "float"  # an export rounds no activations
    code, printed, *_ = run("compress", dense_folder, "-o", out, *size, "--samples", 2, *flags, "--json")
    report, tensors = json.loads(printed), load_file(out / "model.safetensors")
    stored = sum(own.nbytes for name, own in tensors.items() if "_proj." in name)
    assert code == 0 and report["bits"] == 8 * stored / inspect(out)["dense_values"] <= report["max_bits"] == 2.5

    assert run("export", out, "-o", tmp_path / "dense")[0] == 0
    expected = tiny.logits(blrinfer.load(tmp_path / "dense"))
    torch.testing.assert_close(tiny.logits(blrinfer.load(out, device_map=device)), expected, rtol=0, atol=1e-3)
    assert run("generate", out, "--prompt", "w1", "--max-new-tokens", 4, "--device", device)[0] == 0

    assert (
        run("recover", out, "-o", tmp_path / "better", "--steps", 30, "--batch-size", 8, "--rate", 0.05, *flags)[0] == 0
    )
    better, (record,) = (
        load_file(tmp_path / "better/model.safetensors"),
        inspect(tmp_path / "better")["report"]["recoveries"],
    )
    assert record["after"]["kl_divergence"] < record["before"]["kl_divergence"]
    coded = [layer["name"] for layer in inspect(out)["layers"] if layer.get("storage") == "trellis"]
    assert coded and all(torch.equal(better[f"model.{name}.outer"], tensors[f"model.{name}.outer"]) for name in coded)


@pytest.mark.parametrize(
    ("name", "dtype"), [("gpt2", torch.float16), ("qwen2", torch.bfloat16), ("mixtral", torch.bfloat16)]
)
def test_other_architectures(name, dtype, tmp_path):
    model = blrinfer.compress(dense := tiny.model(name, dtype), bits=4.25, **tiny.QUICK)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(blrinfer.load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    scalar = blrinfer.compress(dense, 1, factor_dtype="int4", **tiny.QUICK)
    assert inspect(tmp_path)["bits"] <= 4.25 <= summarize(scalar)["bits"]
    gain = divergence(scalar) - divergence(model)
    for seed in (1, 2) if name == "mixtral" else ():  # a few tokens that change experts can decide one seed's figure
        gain += divergence(blrinfer.compress(dense, 1, factor_dtype="int4", seed=seed, **tiny.QUICK))
        gain -= divergence(blrinfer.compress(dense, bits=4.25, seed=seed, **tiny.QUICK))
    assert gain > 0


def test_any_module():
    torch.manual_seed(0)
    net, x = (
        torch.nn.Sequential(torch.nn.Linear(50, 96), torch.nn.ReLU(), torch.nn.Linear(96, 43)),
        torch.randn(999, 50),
    )
    model = blrinfer.compress(net, bits=6, example_inputs=x, progress=False)
    assert model.quantization_config.report["bits"] <= 6 and (model(x) - net(x)).norm() < 0.15 * net(x).norm()


def test_keep_caps_the_arithmetic_and_layers_with_one_input_share_its_rotation():
    model = blrinfer.compress(tiny.model(dtype=torch.bfloat16), 0.6, bits=3, **tiny.QUICK)
    assert 0.5 < summarize(model)["keep"] <= 0.6 and 2.7 < summarize(model)["bits"] <= 3
    gate, up = (compressed_layers(model)[f"model.layers.0.mlp.{name}_proj"] for name in ("gate", "up"))
    assert gate.compressed_weight.merge(up.compressed_weight) is not None


def test_rank_and_drift_correction_each_help_at_a_low_rate(dense_folder, tmp_path):
    methods = {"whole": {}, "dense": {"most_kept": 0, "prune": False}, "blind": {"correct_drift": False}}
    found = {name: converted(dense_folder, tmp_path / name, 2.2, **own) for name, own in methods.items()}
    assert {kind for layer in inspect(tmp_path / "dense")["layers"] for kind in layer["tiles"]} == {"dense"}
    assert min(found, key=lambda name: found[name]["held_out"]["kl_divergence"]) == "whole"


def test_drift_correction_and_reconstruction_see_the_rounded_weights(monkeypatch):
    seen, moments, improve = [], working.drift_moments, Reconstruction.improve_scales

    def noting(run, index, blocks, streams, names, residual):
        seen.append(blocks[1].self_attn.q_proj.weight.clone())
        return moments(run, index, blocks, streams, names, residual)

    def training(self, module, weights, loss):
        start = in_float32(weights["self_attn.q_proj"])
        torch.testing.assert_close(seen[-1], start)
        improve(self, module, weights, loss)
        moved.append(not torch.equal(in_float32(weights["self_attn.q_proj"]), start))

    moved = []
    monkeypatch.setattr(working, "drift_moments", noting)
    monkeypatch.setattr(Reconstruction, "improve_scales", training)
    blrinfer.compress(tiny.model(dtype=torch.bfloat16), bits=3, **tiny.QUICK | {"samples": 32})
    assert moved == [True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0.9}, "from 1 to 16"),
        ({"bits": 17}, "from 1 to 16"),
        ({"bits": float("nan")}, "from 1 to 16"),
        ({"bits": "4"}, "takes a number"),
        ({"bits": 4, "max_size": "1GB"}, "both set the size"),
        ({"bits": 4, "calibration": "none"}, "needs calibration"),
        ({"bits": 4, "structure": "blast"}, "BLAST"),
        ({"bits": 4, "recipe": 'exclude = ["mlp.*"]'}, "leaves dense take 23.7 alone"),
        ({"max_size": "200kB", "recipe": 'exclude = ["mlp.*"]'}, "any layers left dense"),
        ({"keep": 0.7, "recipe": 'exclude = ["mlp.*"]'}, "cannot be compressed take 0.742 alone"),
        ({"bits": 4, "keep": 0.001}, "keep is too small"),
        ({"bits": 4, "recipe": "[ranks]\nq_proj = 8"}, "no recipe's ranks"),
        ({"factor_dtype": "trellis"}, "auto, int8, fp8, int4,"),
    ],
)
def test_mistakes_are_refused_before_any_work(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr("blrinfer.converters.job.convert", None)
    if "recipe" in options:
        (tmp_path / "recipe.toml").write_text(options["recipe"])
        options = options | {"recipe": tmp_path / "recipe.toml"}
    with pytest.raises(blrinfer.BlrinferError, match=message):
        blrinfer.compress(tiny.model(), **options, **tiny.QUICK)
