import copy

import numpy
import pytest
import torch

import blrinfer
from blrinfer.converters.config import Config, Method
from blrinfer.converters.job import Job
from blrinfer.models.adapter import blockwise
from blrinfer.models.checkpoint.summary import summarize
from blrinfer.models.layers import compressed_layers, dense_layers, find_blocks, weight_of
from blrinfer.models.memory import HOST, memory_budget
from tests import tiny


def divergence(model):
    return model.config.quantization_config.report["held_out"]["kl_divergence"]


def converted(name="llama", structure="auto", dense=None, **method):
    config = Config(0.6, structure, samples=64, seq_len=32, method=Method(**method))
    return Job(dense or tiny.model(name), config, memory_budget(HOST)).to_memory(None, progress=False)


@pytest.mark.parametrize("keep", [0.3, 0.55, 0.9])
@pytest.mark.parametrize(
    ("structure", "grid"), [("auto", None), ("tlr", "2x3"), ("lowrank", None), ("auto", "strips:2")]
)
def test_stored_keep_is_at_most_the_one_asked_and_near_it(keep, structure, grid):
    dense = tiny.model()
    model = blrinfer.compress(dense, keep, structure=structure, grid=grid, **tiny.QUICK)

    def values(model):
        tensors = {k: t for k, t in model.state_dict().items() if "_proj" in k}
        return sum(tensor.numel() * (2 if "neuron_order" in key else 1) for key, tensor in tensors.items())

    # In a model this small, one tile's step of rank can be more than 0.01.
    assert keep - 0.015 <= values(model) / values(dense) <= keep
    assert summarize(model)["keep"] == values(model) / values(dense)


def test_structures_give_the_tiles_that_they_name():
    def layouts(**options):
        model = blrinfer.compress(tiny.model(), 0.5, **options, **tiny.QUICK)
        return [layer.layout for layer in compressed_layers(model).values()]

    def kinds(found):
        return {tile.kind for layout in found for tile in layout.tiles}

    plain, grid = layouts(structure="lowrank"), layouts(structure="tlr", grid="2x2")
    assert {layout.grid for layout in plain} == {(1, 1)} and {layout.grid for layout in grid} == {(2, 2)}
    assert "pivoted" not in kinds(plain + grid) and "pivoted" in kinds(layouts())
    assert {layout.grid for layout in layouts(structure="tlr")} == {(1, 1), (2, 1), (1, 2)}


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_keep_one_is_the_dense_model(name):
    dense = tiny.model(name)
    assert torch.equal(tiny.logits(blrinfer.compress(dense, 1, **tiny.QUICK)), tiny.logits(dense))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_divergence_falls_as_keep_rises(name):
    low, high = (divergence(blrinfer.compress(tiny.model(name), keep, **tiny.QUICK)) for keep in (0.3, 0.8))
    assert high < low / 10


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_each_step_of_the_method_helps(name):
    steps = [
        converted(name, "tlr", use_fisher=False, global_allocation=False, correct_drift=False, reconstruction_epochs=0),
        converted(name, "tlr", correct_drift=False, reconstruction_epochs=0),
        converted(name, "tlr", reconstruction_epochs=0),
        converted(name, "tlr"),
        converted(name),
    ]
    found = [divergence(model) for model in steps]
    assert found == sorted(found, reverse=True)


def test_source_is_not_changed_and_shares_no_memory_with_the_result():
    dense = tiny.model("gpt2").train()
    before = copy.deepcopy(dense.state_dict())
    model = blrinfer.compress(dense, 0.5, **tiny.QUICK)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert all(torch.equal(tensor, before[key]) for key, tensor in dense.state_dict().items())
    assert dense.training and all(p.requires_grad for p in dense.parameters())
    assert not hasattr(dense.config, "quantization_config")


def test_one_seed_gives_one_model():
    first, again, other = (blrinfer.compress(tiny.model(), 0.5, seed=seed, **tiny.QUICK) for seed in (3, 3, 4))
    assert torch.equal(tiny.logits(first), tiny.logits(again))
    assert not torch.equal(tiny.logits(first), tiny.logits(other))


def test_calibration_on_a_file(dense_folder, text_file):
    report = blrinfer.compress(dense_folder, calibration=text_file, **tiny.QUICK).config.quantization_config.report
    assert (report["calibration"], report["calibration_windows"]) == ("text.txt", [16, 32])


def test_arguments_as_python_users_write_them():
    plain = blrinfer.compress(tiny.model(), 0.5, seed=1, **tiny.QUICK)
    other = blrinfer.compress(torch.compile(tiny.model(), backend="eager"), "50%", seed=numpy.int64(1), **tiny.QUICK)
    assert torch.equal(tiny.logits(other), tiny.logits(plain))
    assert other.config.to_json_string() == plain.config.to_json_string()


@pytest.mark.parametrize(
    "wrong", [{"keep": [0.5]}, {"calibration": ["a text"]}, {"grid": (2, 2)}, {"samples": 4.5}, {"tokenizer": "gpt2"}]
)
def test_an_argument_of_the_wrong_type_is_named(wrong, dense_folder):
    with pytest.raises(blrinfer.BlrinferError, match=f"^{next(iter(wrong))} takes"):
        blrinfer.compress(dense_folder, **tiny.QUICK | wrong)


def test_no_calibration_warns_and_is_worse():
    with pytest.warns(UserWarning, match="unusable"):
        blind = blrinfer.compress(tiny.model(), 0.5, calibration="none", **tiny.QUICK)
    assert divergence(blind) > divergence(tiny.compressed())


def test_dead_channels_zero_weights_outliers_and_few_tokens_give_a_finite_model():
    dense = tiny.model()
    with torch.no_grad():
        block = dense.model.layers[0]
        block.input_layernorm.weight[:8] = 0
        block.post_attention_layernorm.weight[9] = 300
        dense.model.layers[1].self_attn.v_proj.weight.zero_()
    model = blrinfer.compress(dense.half(), 0.5, **tiny.QUICK | {"samples": 1, "seq_len": 8})
    assert tiny.logits(model).isfinite().all()


def test_nan_in_the_source_names_its_layer():
    dense = tiny.model()
    dense.model.layers[1].mlp.up_proj.weight.detach()[0, 0] = torch.nan
    with pytest.raises(blrinfer.BlrinferError, match=r"layers\.1\.mlp\.up_proj"):
        blrinfer.compress(dense, **tiny.QUICK)


def test_without_a_global_allocation_every_layer_keeps_the_same_share():
    model = converted(
        structure="lowrank", use_fisher=False, global_allocation=False, correct_drift=False, reconstruction_epochs=0
    )
    # A step of rank is up to 0.375 of a layer this small, and what one layer leaves goes to the next.
    assert all(abs(layer["keep"] - 0.6) < 0.375 for layer in summarize(model)["layers"])


def test_mixed_precision_is_nearly_as_good_as_float32(monkeypatch):
    exact = divergence(converted())
    monkeypatch.setattr(blockwise, "bfloat16_pays", lambda *_: True)
    assert exact != divergence(converted()) < 1.2 * exact


def test_default_prunes_an_mlp_and_gains_by_it():
    dense = tiny.model()
    for block in dense.model.layers:  # as in a trained model, some neurons matter much more than others
        block.mlp.down_proj.weight.detach().mul_(0.98 ** torch.randperm(184))
    pruned, whole = converted(dense=dense), converted(dense=dense, prune=False)
    assert all(block.mlp.down_proj.in_features == 184 for block in whole.model.layers)
    assert any(block.mlp.down_proj.in_features < 184 for block in pruned.model.layers)
    assert divergence(pruned) < 0.9 * divergence(whole)


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2"])
def test_silent_neurons_are_the_ones_left_out(name, tmp_path):
    """Phi-3 fuses gate and up, and GPT-2 has biases and transposed weights."""
    dense = tiny.model(name)
    for block in find_blocks(dense)[1]:
        weight_of(list(dense_layers(block.mlp).values())[-1]).detach()[:, 1::2] = 0
    blrinfer.compress(dense, 0.8, **tiny.QUICK).save_pretrained(tmp_path)
    model = blrinfer.load(tmp_path)
    orders = [tensor for key, tensor in model.state_dict().items() if key.endswith("neuron_order")]
    whole = 256 if name == "gpt2" else 184
    assert len(orders) == 2 and all(len(order) < whole for order in orders)
    assert all(set(range(0, whole, 2)) <= set(order.tolist()) for order in orders)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(dense), rtol=0, atol=0.02)


@pytest.mark.parametrize("activation", [torch.nn.Softmax(-1), torch.nn.LayerNorm(184)], ids=str)
def test_neurons_that_are_normalised_together_are_all_kept(activation):
    dense = tiny.model()
    for block in dense.model.layers:
        block.mlp.act_fn = activation
    model = blrinfer.compress(dense, 0.4, **tiny.QUICK)
    assert [len(block.mlp.down_proj.neuron_order) for block in model.model.layers] == [184, 184]


def test_in_inference_mode_the_result_can_still_be_trained():
    dense, tokens = tiny.model(), torch.randint(96, (2, 8))
    with torch.inference_mode():
        model = blrinfer.compress(dense, 0.5, **tiny.QUICK)
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
