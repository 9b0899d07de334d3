"""Monarch and BLAST through the converter, and recipes."""

import json
from pathlib import Path

import pytest
import torch

import blrinfer
from blrinfer.converters.methods.blast import BlastFit
from blrinfer.converters.methods.tlr import TLRFit
from blrinfer.converters.recipe import Recipe
from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.grid import Grid
from blrinfer.models.checkpoint.summary import inspect, summarize
from tests import tiny
from tests.kernels.cases import relative_error
from workbench.synthetic import random_blast

STRUCTURES = ["monarch", "blast"]


def moment(size):
    samples = torch.randn(3 * size, size) * torch.logspace(0, -1, size)
    return samples.T @ samples / len(samples)


def test_blast_fit_beats_the_whole_matrix_that_it_starts_from():
    target, moments = (
        random_blast(BlastLayout(3, 2, 16, 20, 8), torch.float32, "cpu").to_dense(),
        (moment(48), moment(40)),
    )
    whole = TLRFit(target, *moments, Grid().over(48, 40), False)
    blast = BlastFit(target, *moments, Grid(3, 2).over(48, 40))
    whole.sweep([8])
    blast.sweep([8])
    assert blast.loss() < 0.5 * whole.loss()
    assert blast.blast.layout == BlastLayout(3, 2, 16, 20, 8)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_compresses_saves_loads_and_generates(structure, name, tmp_path):
    dense = tiny.model(name)
    model = blrinfer.compress(dense, 0.6, structure=structure, **tiny.QUICK)
    model.save_pretrained(tmp_path)
    found, loaded = inspect(tmp_path), blrinfer.load(tmp_path)
    assert {layer["kind"] for layer in found["layers"]} - {"dense"} == {structure}
    assert 0.57 < found["keep"] <= 0.6
    assert torch.equal(tiny.logits(loaded), tiny.logits(model))
    with pytest.warns(UserWarning, match="without calibration"):
        blind = blrinfer.compress(dense, 0.6, structure=structure, calibration="none", **tiny.QUICK)
    errors = [relative_error(tiny.logits(one), tiny.logits(dense).double()) for one in (loaded, blind)]
    assert errors[0] < errors[1] < 0.8
    prompt, options = torch.tensor([[0, 8, 9]]), {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(loaded.generate(prompt, **options), loaded.generate(prompt, use_cache=False, **options))
    compiled = torch.compile(loaded, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(tiny.logits(compiled), tiny.logits(loaded))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_refinement_helps(structure):
    dense, options = tiny.model(), tiny.QUICK | {"structure": structure, "samples": 64, "seq_len": 64}

    def divergence():
        return blrinfer.compress(dense, 0.4, **options).config.quantization_config.report["held_out"]["kl_divergence"]

    refined = divergence()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blrinfer.converters.training.reconstruction.epochs_for", lambda *_: 0)
        assert refined < 0.97 * divergence()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_zero_weights_and_a_tiny_keep_stay_finite(structure):
    dense = tiny.model(dtype=torch.float16)
    dense.model.layers[0].mlp.up_proj.weight.data.zero_()
    for keep in (0.05, 0.7):
        assert tiny.logits(blrinfer.compress(dense, keep, structure=structure, **tiny.QUICK)).isfinite().all()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_recover_keeps_the_structure_and_lowers_the_divergence(structure, run, dense_folder, tmp_path):
    blrinfer.compress(dense_folder, 0.4, structure=structure, **tiny.QUICK).save_pretrained(tmp_path / "a")
    flags = ("--steps", 80, "--seq-len", 32, "--batch-size", 8, "--rate", 0.05, "--device", "cpu")
    assert run("recover", tmp_path / "a", "-o", tmp_path / "b", *flags)[0] == 0
    before, after = inspect(tmp_path / "a"), inspect(tmp_path / "b")
    (record,) = after["report"]["recoveries"]
    assert after["layers"] == before["layers"]
    assert record["after"]["kl_divergence"] < 0.9 * record["before"]["kl_divergence"]


@pytest.mark.parametrize(
    ("structure", "change", "message"),
    [
        ("blast", {"rank": -1}, "rank is -1"),
        ("blast", {"rank": 2**20}, "has shape"),
        ("blast", {"rows": 3}, "its tiles cover"),
        ("monarch", {"ranks": [[1, 2, 2, 2]] * 4}, "one rank for all tiles"),
        ("monarch", {"interleaved": 1}, "neither true nor false"),
    ],
)
def test_bad_records_are_refused(structure, change, message, tmp_path):
    tiny.compressed(structure=structure).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    next(iter(config["quantization_config"]["layers"].values())).update(change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=message):
        blrinfer.load(tmp_path)


def with_recipe(text, tmp_path, **options):
    (tmp_path / "recipe.toml").write_text(text)
    return blrinfer.compress(tiny.model(), recipe=tmp_path / "recipe.toml", **tiny.QUICK, **options)


@pytest.mark.parametrize(("structure", "share"), [("blast", 1), ("lowrank", 1), ("monarch", 2)])
def test_a_recipe_gives_layers_their_ranks(structure, share, tmp_path):
    grid = "" if structure == "lowrank" else 'grid = "2x2"'
    ranks = '[ranks]\n"q_proj" = 16\n"0.mlp.*" = 32'
    model = with_recipe(f'structure = "{structure}"\n{grid}\nexclude = ["up_proj"]\n{ranks}', tmp_path)
    found = {layer["name"]: layer["ranks"][0][0] * share for layer in summarize(model)["layers"] if "ranks" in layer}
    attention = {f"layers.{n}.self_attn.q_proj": 16 for n in (0, 1)}
    assert found == attention | {f"layers.0.mlp.{name}_proj": 32 for name in ("gate", "down")}
    assert torch.equal(model.model.layers[1].mlp.up_proj.weight, tiny.model().model.layers[1].mlp.up_proj.weight)


def test_excluded_layers_count_towards_keep_and_arguments_override(tmp_path):
    found = summarize(
        with_recipe('keep = 0.6\nstructure = "blast"\nexclude = ["self_attn.*"]', tmp_path, structure="tlr")
    )
    assert 0.57 < found["keep"] <= 0.6
    assert {layer["kind"] for layer in found["layers"] if "self_attn" in layer["name"]} == {"dense"}
    assert "tlr" in {layer["kind"] for layer in found["layers"]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("rank = 3", {}, "has the key 'rank'"),
        ('exclude = ["qproj"]', {}, "'qproj' matches no layer"),
        ("[ranks]\nmlp.up_proj = 8", {}, "patterns in quotes"),
        ("[ranks]\nup_proj = 8", {"keep": 0.5}, "drop keep"),
        ('exclude = ["*"]', {}, "no linear layer is left"),
        ("structure = blast", {}, "cannot use the recipe"),
    ],
)
def test_bad_recipes_are_refused(text, options, message, tmp_path):
    with pytest.raises(BlrinferError, match=message):
        with_recipe(text, tmp_path, **options)


def test_the_shipped_recipes_are_valid():
    recipes = [Recipe.read(path) for path in (Path(__file__).parents[2] / "converters" / "recipes").glob("*.toml")]
    assert len(recipes) == 9 and all(recipe.ranks and Grid.parse(recipe.grid) for recipe in recipes)
