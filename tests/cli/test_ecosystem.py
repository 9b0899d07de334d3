"""The result among other tools: export, the harness, the hub, pictures and remote code."""

import copy
import gc
import json
import weakref
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from PIL import Image

import blrinfer
from blrinfer.models.checkpoint.card import card_text
from tests import processes, tiny

FLAGS = ("--samples", 16, "--seq-len", 32, "--device", "cpu")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in (*tiny.CONFIGS, "opt", "mixtral")),
        ("qwen2", {"structure": "blast"}),
        ("gpt2", {"structure": "monarch"}),
        ("llama", {"factor_dtype": "int4", "embedding_dtype": "int8"}),
    ],
)
def test_export_has_the_sources_shapes_and_the_checkpoints_logits(name, options, run, tmp_path):
    dense = tiny.model(name)
    model = blrinfer.compress(dense, 0.4, tokenizer=tiny.tokenizer(), **options, **tiny.QUICK)
    model.save_pretrained(tmp_path / "small")
    assert run("export", tmp_path / "small", "-o", tmp_path / "dense")[0] == 0
    exported, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", output_loading_info=True)
    assert not any(found.values()) and not hasattr(exported.config, "quantization_config")
    assert [p.shape for p in exported.parameters()] == [p.shape for p in dense.parameters()]
    torch.testing.assert_close(tiny.logits(exported), tiny.logits(model), rtol=0, atol=1e-4)


def test_export_puts_neurons_back_and_needs_no_blrinfer(run, dense_folder, tmp_path):
    run("compress", dense_folder, "-o", tmp_path / "small", "--keep", 0.9, *FLAGS)
    for flags, code in (((), 0), ((), 1), (("--overwrite",), 0)):
        assert run("export", tmp_path / "small", "-o", tmp_path / "dense", *flags)[0] == code
    before, after = (blrinfer.load(f).model.layers[0].mlp.up_proj.weight for f in (dense_folder, tmp_path / "dense"))
    assert (after - before).norm() < 0.2 * before.norm()
    script = "import sys, transformers as t; t.pipeline('text-generation', sys.argv[1])('w1', max_new_tokens=2)"
    assert processes.python(script, tmp_path / "dense").returncode == 0


def test_tasks_agree_with_the_models_own_likelihoods(run, checkpoint, dense_folder, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    model, tokenizer, rows = blrinfer.load(checkpoint), tiny.tokenizer(), []
    for number in range(8):  # the answer is the likeliest word in six of them
        scores = model(torch.tensor([tokenizer(f"w{number} w20")["input_ids"]])).logits[0, -1, 3:]
        choices = [f"w{int(scores.argmax())}", f"w{int(scores.argmin())}"]
        rows.append(json.dumps({"prompt": f"w{number} w20", "choices": choices, "answer": int(number >= 6)}))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "words.yaml").write_text(json.dumps(task))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    command = ("eval", checkpoint, "--tasks", "words", "--task-dir", tmp_path, "--device", "cpu")
    assert json.loads(run(*command, "--json")[1])["tasks"]["words"]["acc"] == 0.75
    assert "Baseline" in (out := run(*command, "--baseline", dense_folder, "--limit", 4)[1]) and "1.0000" in out
    (tmp_path / "words.yaml").write_text(json.dumps(task | {"test_split": "absent"}))
    assert "cannot load or run words: KeyError('absent')" in run(*command)[2]


def test_the_card_has_the_source_the_calibration_and_the_quality(run, dense_folder, text_file, tmp_path):
    assert (
        "model.embed_tokens.weight"
        in run("compress", dense_folder, "-o", tmp_path, "--calibration", text_file, *FLAGS)[1]
    )
    report, card = json.loads(run("inspect", tmp_path, "--json")[1])["report"], ModelCard.load(tmp_path / "README.md")
    for fact in (dense_folder.name, "text.txt", report["calibration_sha256"], f"{report['held_out']['ratio']:.4g}"):
        assert fact in card.text
    assert card.data.tags == ["blrinfer"]


def test_a_users_text_stays_text_in_the_card():
    hostile = "x\n---\nlicense: mit\n# Big <script>a</script> | ![i](https://example.org/a) `b` $$c$$"
    card = ModelCard(card_text({"source": hostile, "calibration": hostile}))
    assert card.data.to_dict() == {"tags": ["blrinfer"]}
    (row,) = (line for line in card.text.splitlines() if line.startswith("| calibration"))
    assert row.count("|") == 3 and not set(row) & set("<>[]`$") and "://" not in row and "\n# Big" not in card.text
    assert ModelCard(card_text({"source": "owner/name"})).data.base_model == "owner/name"


def test_a_copy_saves_its_own_weights_and_a_deleted_model_is_freed_at_once(checkpoint, tmp_path):
    changed = copy.deepcopy(model := blrinfer.load(checkpoint))
    changed.model.norm.weight.detach().zero_()
    (tmp_path / "README.md").write_text("mine")
    changed.save_pretrained(tmp_path)
    assert not blrinfer.load(tmp_path).model.norm.weight.any() and (tmp_path / "README.md").read_text() == "mine"
    gc.collect()
    weight = weakref.ref(model.model.norm.weight)
    del model
    assert weight() is None


def test_saving_over_a_checkpoint_in_other_shards_replaces_its_weights(checkpoint, copied):
    model = blrinfer.load(checkpoint)
    for shard_size in ("50kB", "1GB", "1GB", "100kB"):
        model.model.norm.weight.detach().add_(1)
        model.save_pretrained(copied, max_shard_size=shard_size)
        assert torch.equal(tiny.logits(blrinfer.load(copied)), tiny.logits(model))


def test_plot(run, checkpoint, tmp_path):
    assert run("inspect", checkpoint, "--plot", tmp_path / "ranks.png")[0] == 0
    assert len(Image.open(tmp_path / "ranks.png").getcolors(2**20)) > 50
    assert "cannot write" in run("inspect", checkpoint, "--plot", tmp_path / "ranks.what")[2]


REMOTE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(run, tmp_path):
    source, out, mark = tmp_path / "source", tmp_path / "out", tmp_path / "ran"
    tiny.model().save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)
    (source / "own.py").write_text(REMOTE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((source / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    code, _, err = run("compress", source, "-o", out, *FLAGS)
    assert code == 1 and "--trust-remote-code" in err and not mark.exists()

    def trusted(*command):  # in a process of its own, which transformers' registry of classes cannot outlive
        return processes.python(processes.COMMAND, *command, "--trust-remote-code")

    assert (done := trusted("compress", source, "-o", out, *FLAGS)).returncode == 0 and mark.exists(), done.stderr
    assert "--trust-remote-code" in run("generate", out, "--prompt", "w1")[2]
    assert trusted("generate", out, "--prompt", "w1", "--max-new-tokens", 3).stdout.strip()


def test_a_gated_model_says_how_to_get_access(run, monkeypatch):
    def gated(*_, **__):
        raise huggingface_hub.errors.GatedRepoError("no", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", gated)
    assert "hf auth login" in run("compress", "some/gated", "--dry-run")[2]
