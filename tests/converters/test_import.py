"""Checkpoints in the layouts of the original BLAST and Monarch code."""

import json

import pytest
import torch
from safetensors.torch import save_file

import blrinfer
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.layers import as_stored, target_layers, weight_of
from tests import tiny
from tests.kernels.cases import relative_error


def blast(height, width, blocks=4, rank=12):
    b, c = torch.randn(blocks, height // blocks, rank), torch.randn(blocks, rank, width // blocks)
    d = torch.randn(blocks, blocks, rank) / 30
    rows = [torch.cat([b[i] @ d[i, j].diag() @ c[j] for j in range(blocks)], 1) for i in range(blocks)]
    return {"B": b, "C": c, "D": d}, torch.cat(rows)


def monarch(height, width, blocks=4, rank=3):
    first, second = (
        torch.randn(blocks, rank * blocks, width // blocks),
        torch.randn(blocks, height // blocks, blocks * rank),
    )
    first, weight = first / 30, torch.zeros(height, width)
    for i in range(blocks):
        tiles = [second[i, :, j * rank : (j + 1) * rank] @ first[j, i::blocks] for j in range(blocks)]
        weight[i::blocks] = torch.cat(tiles, 1)
    return {"blkdiag1": first, "blkdiag2": second}, weight


def foreign(folder, factor, name="llama", edit=None, **fields):
    """Writes the checkpoint, and gives the dense model that it stands for. One layer stays dense."""
    model = tiny.model(name)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    for key, layer in list(target_layers(model).items())[1:]:
        key, (parts, weight) = f"{model.base_model_prefix}.{key}", factor(*weight_of(layer).shape)
        del tensors[f"{key}.weight"]
        tensors |= {f"{key}.{part}": tensor for part, tensor in parts.items()}
        layer.weight.data = as_stored(layer, weight)
    if edit:
        edit(tensors)
    tiny.tokenizer().save_pretrained(folder)
    items = sorted(tensors.items())
    for shard in (0, 1):
        save_file(dict(items[shard::2]), folder / f"model-{shard}.safetensors")
    if factor is blast:
        (folder / "modeling_blast.py").write_text("raise SystemExit('remote code ran')")
        classes = {"AutoConfig": "modeling_blast.Config", "AutoModelForCausalLM": "modeling_blast.Model"}
        own = {"blast_rank": {"q_proj": 12}, "blast_num_blocks": [[4]], "architectures": ["BlastModelForCausalLM"]}
        fields = {"model_type": "blast_llama", "auto_map": classes, **own, **fields}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | fields))
    return model


@pytest.mark.parametrize(("factor", "name"), [(blast, "llama"), (monarch, "llama"), (monarch, "gpt2")])
def test_imported_model_has_the_logits_of_its_definition(factor, name, run, tmp_path):
    dense = foreign(tmp_path / "in", factor, name)
    code, out, _ = run("import", tmp_path / "in", "-o", tmp_path / "out")
    assert code == 0 and "1 dense" in out and factor.__name__ in out
    assert relative_error(tiny.logits(blrinfer.load(tmp_path / "out")), tiny.logits(dense).double()) < 1e-5
    assert run("generate", tmp_path / "out", "--prompt", "w1 w2", "--max-new-tokens", 3, "--device", "cpu")[0] == 0
    assert not list((tmp_path / "out").glob("*.py"))


def test_a_pickle_of_plain_tensors_imports(run, tmp_path):
    dense = foreign(tmp_path, blast, edit=lambda tensors: torch.save(tensors, tmp_path / "pytorch_model.bin"))
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    assert run("import", tmp_path, "-o", tmp_path / "out")[0] == 0
    assert relative_error(tiny.logits(blrinfer.load(tmp_path / "out")), tiny.logits(dense).double()) < 1e-5


def test_an_interleaved_model_recovers(run, tmp_path):
    teacher = foreign(tmp_path / "in", monarch, "gpt2")
    for layer in target_layers(teacher).values():
        layer.weight.data *= 1.2
    teacher.save_pretrained(tmp_path / "teacher")
    run("import", tmp_path / "in", "-o", tmp_path / "a")
    flags = ("--teacher", tmp_path / "teacher", "--steps", 40, "--seq-len", 32, "--batch-size", 8, "--rate", 0.05)
    assert run("recover", tmp_path / "a", "-o", tmp_path / "b", *flags, "--device", "cpu")[0] == 0
    (record,) = inspect(tmp_path / "b")["report"]["recoveries"]
    assert record["after"]["kl_divergence"] < 0.7 * record["before"]["kl_divergence"]


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("factor", "edit", "fields", "message"),
    [
        (blast, lambda t: t.pop(f"{UP}.D"), {}, f"{UP}.D' is missing"),
        (blast, lambda t: t.update({f"{UP}.D": torch.ones(4, 4, 11)}), {}, "disagree"),
        (blast, lambda t: t[f"{UP}.C"].fill_(torch.nan), {}, f"{UP}: each factor"),
        (blast, None, {"blast_rank": [[16]]}, "blast_rank is [[16]]"),
        (blast, None, {"intermediate_size": 180}, "the config gives it (180, 64)"),
        (blast, lambda t: t.pop("model.norm.weight"), {}, "model.norm.weight is missing"),
        (monarch, lambda t: t.update({f"{UP}.blkdiag2": torch.ones(4, 46, 8)}), {}, "disagree"),
    ],
)
def test_a_faulty_source_is_named_and_leaves_nothing(factor, edit, fields, message, run, tmp_path):
    foreign(tmp_path / "in", factor, edit=edit, **fields)
    code, _, error = run("import", tmp_path / "in", "-o", tmp_path / "out")
    assert code == 1 and message in error
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_dense_source_is_refused(run, dense_folder, tmp_path):
    code, _, error = run("import", dense_folder, "-o", tmp_path / "out")
    assert code == 1 and "has no layer with" in error
