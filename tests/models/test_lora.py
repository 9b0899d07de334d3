"""LoRA through peft. The reference is always peft's own work on the checkpoint's dense export."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import blrinfer
from blrinfer.converters.exporting import export
from blrinfer.integrations.peft.adapters import with_adapter
from blrinfer.models.layers import NEURON_ORDER, is_dense, shape_of, source_shape_of
from blrinfer.models.neurons import to_dense_order, to_stored_order
from tests import tiny
from tests.kernels.cases import relative_error
from tests.models.released import FOLDER, KINDS

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out",
    "ignore:Could not find a config file",
    "ignore:Already found a",
    "ignore:`gradient_checkpointing` is",
)


def lora(**options):
    """Both matrices start at random, so every row and column counts."""
    return peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "init_lora_weights": False} | options)


def exported(model, folder):
    model.save_pretrained(folder / "small")
    export(folder / "small", folder / "dense", False)
    return blrinfer.load(folder / "small"), blrinfer.load(folder / "dense")


def assert_interchangeable(small, dense, folder, **options):
    plain = tiny.logits(small)
    (theirs := peft.get_peft_model(dense, lora(**options))).save_pretrained(folder / "theirs")
    ours = peft.PeftModel.from_pretrained(small, folder / "theirs", strict_adapter_check="error")
    assert relative_error(tiny.logits(ours), tiny.logits(theirs)) < 1e-4
    assert relative_error(tiny.logits(ours), plain) > 0.02
    with ours.disable_adapter():
        assert relative_error(tiny.logits(ours), plain) < 1e-5

    (ours := peft.get_peft_model(ours.unload(), lora(**options))).save_pretrained(folder / "ours")
    shapes = [{k: v.shape for k, v in load_file(file).items()} for file in folder.glob("*/adapter_model.safetensors")]
    assert shapes[0] == shapes[1]
    theirs = peft.PeftModel.from_pretrained(theirs.unload(), folder / "ours", strict_adapter_check="error")
    assert relative_error(tiny.logits(ours), tiny.logits(theirs)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_the_same_logits_on_a_checkpoint_and_its_export(kind, tmp_path):
    assert_interchangeable(*exported(blrinfer.load(FOLDER / kind, dtype=torch.float32), tmp_path), tmp_path)


_SMALL = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
_FUSED = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    ("name", "targets"),
    [("gpt_oss", _FUSED), ("llama4_text", _FUSED), ("jetmoe", ["mlp.input_linear.weight", "mlp.output_linear.weight"])],
)
def test_other_layouts_of_experts(name, targets, tmp_path):
    more = {"llama4_text": {"intermediate_size_mlp": 48}, "jetmoe": {"kv_channels": 16}}.get(name, {})
    config = transformers.AutoConfig.for_model(name, **_SMALL, **more, initializer_range=0.2)
    with pytest.warns(UserWarning, match="calibration"):
        model = blrinfer.compress(transformers.AutoModelForCausalLM.from_config(config), 0.8, calibration="none")
    assert_interchangeable(*exported(model, tmp_path), tmp_path, target_modules=[], target_parameters=targets)


def sparse(name):
    """Half of the neurons are dead and the MLPs have full rank, so that they are pruned and stay dense."""
    model = tiny.model(name)
    for layer in filter(is_dense, model.base_model.modules()):
        if 64 in (shape := shape_of(layer)) and (max(shape) in (184, 256, 368)):
            torch.nn.init.normal_(layer.weight, std=0.1)
            if shape[0] == 64:
                (layer.weight.T if name == "gpt2" else layer.weight).detach()[:, ::2] = 0
    return blrinfer.compress(model, 0.6, **tiny.QUICK)


@pytest.mark.parametrize(("name", "targets"), [("phi3", "all-linear"), ("gpt2", "all-linear"), ("llama", ["up_proj"])])
def test_dense_layers_of_pruned_mlps(name, targets, tmp_path):
    small, dense = exported(sparse(name), tmp_path)
    last = [layer for layer in small.modules() if hasattr(layer, NEURON_ORDER)]
    assert any(is_dense(layer) and shape_of(layer) != source_shape_of(layer) for layer in last)
    assert_interchangeable(small, dense, tmp_path, target_modules=targets, lora_alpha=32)


def test_the_orders_of_a_fused_layer():
    order, b = torch.tensor([2, 0], dtype=torch.int32), torch.arange(1, 7)[:, None]
    assert (stored := to_stored_order(b, order, 3, 0)).flatten().tolist() == [3, 1, 6, 4]
    assert to_dense_order(stored.T, order, 3, -1).tolist() == [[1, 0, 3, 4, 0, 6]]


@pytest.mark.parametrize("kind", ["pivoted", "trellis", "experts"])
def test_trainer_with_gradient_checkpointing_learns_what_it_does_on_the_export(kind, tmp_path):
    small, dense = exported(blrinfer.load(FOLDER / kind, dtype=torch.float32), tmp_path)
    plain = tiny.logits(small)
    (ours := peft.get_peft_model(small, lora(init_lora_weights=True))).save_pretrained(tmp_path / "start")
    assert all("lora_" in name for name, parameter in ours.named_parameters() if parameter.requires_grad)
    theirs = peft.PeftModel.from_pretrained(dense, tmp_path / "start", is_trainable=True)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(96, (8, 16))]
    options = {"max_steps": 4, "learning_rate": 0.5, "optim": "sgd", "use_cpu": True, "gradient_checkpointing": True}
    for name, model in (("ours", ours), ("theirs", theirs)):
        transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path / name, **options), train_dataset=rows
        ).train()
    saved = tiny.logits(with_adapter(blrinfer.load(tmp_path / "small"), tmp_path / "ours" / "checkpoint-4"))
    assert relative_error(saved, tiny.logits(theirs.eval())) < 1e-3 and relative_error(saved, plain) > 0.02


def test_under_autocast_an_adapter_takes_its_input_as_it_is():
    model, given = peft.get_peft_model(tiny.compressed(), lora()), []
    layer = next(own for own in model.modules() if isinstance(own, peft.tuners.lora.Linear))
    layer.lora_A["default"].register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    x = torch.randn(3, layer.in_features, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), layer(x.float()))
    assert given[0] is x


def test_training_leaves_pruned_neurons_out_of_the_adapter():
    model = peft.get_peft_model(sparse("gpt2"), lora(init_lora_weights=True))
    optimizer, tokens = torch.optim.Adam(model.parameters(), 0.01), torch.randint(96, (2, 16))
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    mlp = model.get_base_model().transformer.h[0].mlp
    kept = mlp.c_proj.base_layer.neuron_order.sort().values.tolist()
    for matrix in (mlp.c_fc.lora_B["default"].weight, mlp.c_proj.lora_A["default"].weight.T):
        assert matrix.any(1).nonzero().flatten().tolist() == kept and len(kept) < len(matrix)


def test_a_second_adapter_and_transformers_own_methods(tmp_path):
    small, dense = exported(tiny.compressed(), tmp_path)
    for name, targets in (("one", ["q_proj", "down_proj"]), ("two", "all-linear")):
        (tuned := peft.get_peft_model(dense, lora(target_modules=targets))).save_pretrained(tmp_path / name)
        expected, dense = tiny.logits(tuned), tuned.unload()
        small.load_adapter(str(tmp_path / name), name)
        small.set_adapter(name)
        assert relative_error(tiny.logits(small), expected) < 1e-4


def test_merging_is_refused_before_anything_changes():
    model = peft.get_peft_model(sparse("llama"), lora())
    before, layer = tiny.logits(model), model.get_base_model().model.layers[0].mlp.down_proj
    for merge in (model.merge_and_unload, model.merge_adapter, layer.merge):
        with pytest.raises(blrinfer.BlrinferError, match="export MODEL --adapter"):
            merge()
    assert torch.equal(tiny.logits(model), before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"bias": "all"}, "biases in another order"),
        ({"modules_to_save": ["mlp"]}, "modules_to_save names"),
        ({"target_parameters": ["dense_4h_to_h.weight"]}, "target_parameters names"),
    ],
)
def test_options_that_need_the_dense_weights_are_refused(options, cause):
    model = tiny.compressed("neox")
    with pytest.raises(blrinfer.BlrinferError, match=cause):
        peft.get_peft_model(model, lora(**options))
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.compressed("neox")))


@pytest.fixture
def adapter(tmp_path):
    peft.get_peft_model(tiny.model(), lora()).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_adapter_that_does_not_fit_is_an_error(adapter):
    tensors, config = load_file(file := adapter / "adapter_model.safetensors"), adapter / "adapter_config.json"
    for change, cause in (
        (lambda: save_file({name: tensor[1:] for name, tensor in tensors.items()}, file), "size mismatch"),
        (lambda: save_file(dict(list(tensors.items())[1:]), file), "missing"),
        (lambda: file.write_bytes(b"half"), "does not fit"),
        (lambda: config.write_text(json.dumps({"peft_type": "IA3"})), "has IA3"),
        (lambda: config.write_text("{"), "cannot be read"),
        (file.unlink, "no adapter_model"),
        (config.unlink, "no adapter_config"),
    ):
        change()
        with pytest.raises(blrinfer.BlrinferError, match=cause):
            with_adapter(tiny.compressed(), adapter)


def test_importing_blrinfer_imports_no_large_library():
    script = "import sys, blrinfer; assert not {'torch', 'transformers', 'peft'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
