"""Recovery over frozen codes and factors, the choice of a method, and `blrinfer.recover`."""

import re
from itertools import count
from unittest.mock import Mock

import pytest
import torch
import transformers
from torch.amp import GradScaler

import blrinfer
from blrinfer.converters.config import RecoveryConfig
from blrinfer.converters.exporting import export
from blrinfer.converters.training import distillation, loop, planning, recovery, students
from blrinfer.converters.training.planning import RecoveryPlan, plan_recovery
from blrinfer.distributed import SINGLE_PROCESS
from blrinfer.formats.codecs import FLOAT
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.formats.weight import Weight
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.layers import compressed_layers, shape_of, target_layers, tensor_bytes
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.memory import HOST, MemoryBudget
from blrinfer.models.streaming import StreamedModel
from tests import tiny
from tests.kernels.cases import relative_error
from tests.models.released import FOLDER, KINDS

QUICK = {"steps": 4, "seq_len": 8, "batch_size": 8, "rate": 0.02, "device": "cpu", "progress": False}


@pytest.fixture
def quick(text_file):
    """Reading a text is quicker than sampling one."""
    text = {"calibration": text_file, "tokenizer": tiny.tokenizer(), "samples": 0, "seq_len": 96, "batch_size": 4}
    return QUICK | text | {"method": "frozen"}


def record(model):
    return model.config.quantization_config.report["recoveries"][-1]


def gain(model):
    return record(model)["after"]["kl_divergence"] / record(model)["before"]["kl_divergence"]


def rescaled(teacher):
    """A teacher that differs from the model in ways that a few steps can learn."""
    for parameter in teacher.model.layers.parameters():
        parameter.detach().mul_(1 + 0.1 * torch.randn(*parameter.shape[:-1], 1))
    return teacher


@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.endswith("-embeddings")])  # "trellis" has some
def test_every_stored_kind_comes_closer_in_the_same_bytes(kind, quick, tmp_path):
    export(FOLDER / kind, tmp_path / "dense", False)
    teacher, model = rescaled(blrinfer.load(tmp_path / "dense", dtype=torch.float32)), blrinfer.load(FOLDER / kind)
    old = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    # Fewer steps would move a norm by less than bfloat16 resolves.
    blrinfer.recover(model, teacher, **quick | {"steps": 12}).save_pretrained(tmp_path / "out")
    torch.testing.assert_close(model.state_dict(), old, rtol=0, atol=0)
    assert "recoveries" not in model.config.quantization_config.report

    new = (result := blrinfer.load(tmp_path / "out")).state_dict()
    assert gain(result) < 0.9
    before, after = (relative_error(tiny.logits(own), tiny.logits(teacher)) for own in (model, result))
    assert after < before
    assert inspect(tmp_path / "out")["layers"] == inspect(FOLDER / kind)["layers"]
    assert new.keys() == old.keys() and all((new[n].shape, new[n].dtype) == (t.shape, t.dtype) for n, t in old.items())
    moved = {name for name in old if not torch.equal(old[name], new[name])}
    assert all(old[name].is_floating_point() for name in moved)
    assert {name.rpartition(".")[0] for name in moved} >= {*compressed_layers(model), "model.norm"}


def test_a_plan_changes_the_memory_and_not_the_result(quick, monkeypatch):
    """The smallest streams the teacher, runs each block twice and takes a step's windows in several passes."""
    model, teacher, read = tiny.compressed(), rescaled(tiny.model()), []
    whole = blrinfer.recover(model, teacher, **quick)
    on = StreamedModel.on

    def noting(self, device, resident, *more):
        if not compressed_layers(self.meta_model):
            read.append(resident)
        return on(self, device, resident, *more)

    monkeypatch.setattr(StreamedModel, "on", noting)
    monkeypatch.setattr(distillation, "_AHEAD_BYTES", 2**16)
    monkeypatch.setattr(recovery, "plan_recovery", lambda *_: RecoveryPlan("frozen", 0, True, 3, False, rank=64))
    small = blrinfer.recover(model, teacher, **quick)
    assert read and not any(read)
    start, whole, small = map(tiny.logits, (model, whole, small))
    assert (small - whole).norm() < 1e-3 * (whole - start).norm()


def test_the_compressed_model_writes_the_text_if_the_teacher_cannot(monkeypatch, capsys):
    monkeypatch.setattr(recovery, "plan_recovery", lambda *_: RecoveryPlan("frozen", 0, True, 8, False, False))
    result = blrinfer.recover(tiny.compressed(), rescaled(tiny.model()), **QUICK | {"progress": True})
    assert "the compressed model writes the text" in capsys.readouterr().err and gain(result) < 1


def test_the_command_takes_the_fullest_method_that_fits_and_says_which(run, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_BYTES_A_WEIGHT", 10**5)  # as if it had a hundred million weights
    for method, cap in (("tiles", "12GB"), ("frozen", "8GB")):
        flags = "--steps", 1, "--seq-len", 4, "--device", "cpu", "--max-gpu-memory", cap
        code, printed, err = run("recover", checkpoint, "-o", tmp_path / method, *flags)
        assert code == 0 and re.search(f"Method +{method}", printed) and f"The method is {method}" in err


@pytest.mark.filterwarnings("ignore:.*without calibration")
@pytest.mark.parametrize(("keep", "method"), [(1, "frozen"), (0.5, "tiles")])
def test_a_model_that_is_only_quantized_keeps_its_codes(keep, method):
    model = blrinfer.compress(dense := tiny.model(), keep, factor_dtype="int4", calibration="none", progress=False)
    config, memory = RecoveryConfig(seq_len=8, batch_size=1), MemoryBudget(HOST, 2**30)
    assert plan_recovery(model, dense, config, memory, SINGLE_PROCESS, True).method == method


def llama(hidden, width, blocks, vocabulary, kv_heads):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": blocks, "vocab_size": vocabulary}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=kv_heads)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("shape", "storage", "cap", "resident"),
    [
        ((2048, 8192, 24, 49152, 32), "trellis", 12, True),
        ((2048, 8192, 24, 49152, 32), "float", 12, True),
        ((4096, 14336, 32, 128256, 8), "trellis", 11, False),
    ],
)
def test_models_of_billions_of_weights_get_a_plan_for_a_small_card(shape, storage, cap, resident, monkeypatch):
    """They are SmolLM2-1.7B and Llama-3-8B, at 3 bits or at keep 0.5."""
    monkeypatch.setattr("blrinfer.models.footprint.running_dtype", lambda dtype, _: dtype)  # as on a GPU
    model, teacher, like = llama(*shape), llama(*shape), torch.empty(0, dtype=torch.bfloat16, device="meta")
    for name, layer in target_layers(model).items():
        rows, columns = zip(shape_of(layer))
        layout, codec = RotatedLayout(rows, columns, (columns,), (columns,), rotation=128), Trellis(12, [[3]])
        if storage == "float":
            rank = rows[0] * columns[0] // (rows[0] + columns[0]) // 2
            layout, codec = TLRLayout(rows, columns, ((rank,),), ((0,),)), FLOAT
        weight = Weight.from_record(Weight(layout, codec, ()).to_record(), like)
        model.model.set_submodule(name, CompressedLinear(weight, None))
    config, memory = RecoveryConfig(seq_len=1024, batch_size=8), MemoryBudget(HOST, cap * 2**30, True)
    plan = plan_recovery(model, teacher, config, memory, SINGLE_PROCESS, True)
    assert (plan.method, plan.resident_teacher, plan.teacher_samples) == ("frozen", resident, shape[0] == 2048)
    assert plan.rank == 64
    assert tensor_bytes(model) + resident * tensor_bytes(teacher) < plan.bytes <= memory.bytes


def test_the_rank_is_the_highest_that_fits_and_a_resumed_run_keeps_it(quick, tmp_path, monkeypatch, capsys):
    model, teacher, options = tiny.compressed(), rescaled(tiny.model()), quick | {"progress": True}
    monkeypatch.setattr(planning, "_BYTES_A_CHANGE", 10**4)
    short = 0.75 * planning._student_bytes(model, "frozen", 64)
    straight = blrinfer.recover(model, teacher, **options, max_gpu_memory=int(short))
    assert "corrections of rank 32" in capsys.readouterr().err
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(students.FrozenStudent, "stored", Mock(side_effect=KeyboardInterrupt))
        blrinfer.recover(model, teacher, **options, max_gpu_memory=int(short), scratch_dir=tmp_path)
    resumed = blrinfer.recover(model, teacher, **options, max_gpu_memory=int(2 * short), scratch_dir=tmp_path)
    assert "Going on" in capsys.readouterr().err
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
    blrinfer.recover(model, teacher, **options, max_gpu_memory=int(2 * short))
    assert "corrections of rank 64" in capsys.readouterr().err


def test_a_kill_at_every_step_gives_the_result_of_no_kill(quick, tmp_path, monkeypatch):
    model, teacher = tiny.compressed(), rescaled(tiny.model())
    monkeypatch.setattr(recovery, "plan_recovery", lambda *_: RecoveryPlan("frozen", 0, False, 4, False))
    options = quick | {"steps": 3, "batch_size": 2, "scratch_dir": tmp_path}
    straight, step, calls = blrinfer.recover(model, teacher, **options), GradScaler.update, count(1)

    def every_other_is_killed(scaler):
        if next(calls) % 2 == 0:
            raise KeyboardInterrupt
        step(scaler)

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(GradScaler, "update", every_other_is_killed)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            blrinfer.recover(model, teacher, **options)
    resumed = blrinfer.recover(model, teacher, **options)
    assert not any(tmp_path.iterdir()) and gain(resumed) < 1
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)


def test_a_rate_that_ruins_the_model_gives_back_the_start(quick):
    with pytest.warns(UserWarning, match="weights are unchanged"):
        result = blrinfer.recover(tiny.compressed(), tiny.model(), **quick | {"rate": 1e30})
    torch.testing.assert_close(result.state_dict(), tiny.compressed().state_dict(), rtol=0, atol=0)


def test_mistakes_are_named():
    small, dense = tiny.compressed(), tiny.model()
    for model, teacher, options, message in [
        (dense, dense, {}, "that blrinfer has compressed"),
        (small, None, {}, "name that with teacher"),
        (small, dense, {"method": "lora"}, "takes auto, tiles, frozen"),
        (FOLDER / "trellis", dense, {"method": "tiles"}, "trellis codes"),
        (small, dense, {"max_gpu_memory": "1MB"}, "max_gpu_memory gives"),
        (small, dense, {"example_inputs": [torch.ones(1, 4).long()], "seq_len": None}, "at least two batches"),
        (tiny.compressed().to("meta"), dense, {}, "offloaded"),
    ]:
        with pytest.raises(blrinfer.BlrinferError, match=message):
            blrinfer.recover(model, teacher, **QUICK | options)
