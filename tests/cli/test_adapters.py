"""`--adapter` gives what peft gives on the loaded checkpoint."""

import json

import pytest
import torch

import blrinfer
from tests import tiny
from tests.kernels.cases import relative_error
from tests.models.released import FOLDER

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def tune(model, folder, **options):
    config = peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "init_lora_weights": False} | options)
    tuned = peft.get_peft_model(model, config)
    for parameter in (own for name, own in tuned.named_parameters() if own.requires_grad and "lora_" not in name):
        parameter.detach().mul_(1.5)
    tuned.save_pretrained(folder)
    return tuned.eval()


def test_generate_and_eval_agree_with_the_merged_export(run, checkpoint, text_file, tmp_path):
    tune(blrinfer.load(checkpoint), tmp_path / "lora")
    adapter, merged = ("--adapter", tmp_path / "lora"), tmp_path / "merged"
    assert run("export", checkpoint, "-o", merged, *adapter)[0] == 0
    prompt = ("--prompt", "w1 w2 w3", "--max-new-tokens", 12, "--device", "cpu")
    texts = [run("generate", *model, *prompt)[1] for model in ((checkpoint, *adapter), (merged,), (checkpoint,))]
    assert texts[0] == texts[1] != texts[2]

    def score(*arguments):
        return json.loads(
            run("eval", *arguments, "--text", text_file, "--seq-len", 32, "--max-windows", 4, "--json")[1]
        )

    compared = score(checkpoint, *adapter, "--baseline", merged)
    assert (
        compared["kl_divergence"] < 1e-6 < 0.01 < score(checkpoint, *adapter, "--baseline", checkpoint)["kl_divergence"]
    )
    assert score(checkpoint, *adapter)["perplexity"] == pytest.approx(compared["baseline_perplexity"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "tied"),
    [
        ("gpt2", {}, True),
        ("experts", {}, True),
        ("llama", {"trainable_token_indices": list(range(40))}, True),
        ("llama", {"target_modules": ["up_proj", "lm_head"]}, False),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}, False),
    ],
)
def test_export_merges_every_part_of_an_adapter(name, options, tied, run, tmp_path):
    model = blrinfer.load(FOLDER / name, dtype=torch.float32) if name == "experts" else tiny.compressed(name)
    model.save_pretrained(tmp_path / "small")
    expected = tiny.logits(tune(model, tmp_path / "lora", **options))
    assert run("export", tmp_path / "small", "-o", tmp_path / "out", "--adapter", tmp_path / "lora")[0] == 0
    assert relative_error(tiny.logits(dense := blrinfer.load(tmp_path / "out")), expected) < 1e-4
    assert dense.config.tie_word_embeddings == tied


def test_a_wrong_adapter_writes_nothing(run, checkpoint, tmp_path):
    tune(tiny.model("neox"), tmp_path / "lora")
    code, _, err = run("export", checkpoint, "-o", tmp_path / "out", "--adapter", tmp_path / "lora")
    assert code == 1 and "does not fit this model" in err
    assert [path.name for path in tmp_path.iterdir()] == ["lora"]
