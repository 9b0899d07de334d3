import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import blrinfer
from tests import tiny

QUICK = ("--samples", 8, "--seq-len", 32, "--device", "cpu")


def test_compress_reports_progress_sizes_and_divergence(run, dense_folder, tmp_path):
    code, out, err = run("compress", dense_folder, "-o", tmp_path / "out", "--keep", "60%", *QUICK)
    assert code == 0 and "Fit: 2/2" in err and "left" in err
    assert "kB -> " in out and "KL divergence" in out
    found = json.loads(run("inspect", tmp_path / "out", "--json")[1])
    assert 0.58 <= found["keep"] <= 0.6 and len(found["layers"]) == 14
    assert found["bytes"] == (tmp_path / "out" / "model.safetensors").stat().st_size
    assert "layers.1.mlp.down_proj" in run("inspect", tmp_path / "out")[1]


def test_output_is_replaced_only_when_asked_and_only_if_it_is_ours(run, dense_folder, copied, tmp_path):
    assert "--overwrite" in run("compress", dense_folder, "-o", copied, *QUICK)[2]
    assert run("compress", dense_folder, "-o", copied, "--overwrite", *QUICK)[0] == 0
    assert json.loads(run("inspect", copied, "--json")[1])["keep"] > 0.79
    (tmp_path / "notes.txt").write_text("mine")
    assert "no blrinfer checkpoint" in run("compress", dense_folder, "-o", tmp_path, "--overwrite", *QUICK)[2]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("manifest", [True, False])
def test_overwrite_removes_only_what_blrinfer_wrote(manifest, run, dense_folder, checkpoint, tmp_path):
    """Checkpoints of the first release have no manifest."""
    blrinfer.load(checkpoint).save_pretrained(out := tmp_path / "out", max_shard_size="60kB")
    if not manifest:
        (out / "blrinfer_files.json").unlink()
    mine = {"my-lora.safetensors", "vocab.csv", ".gitattributes", "README.md", "notes.json", "run.py", ".git/HEAD"}
    for name in (mine := mine | {"recovered/config.json"}):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    assert run("compress", dense_folder, "-o", out, "--overwrite", *QUICK)[0] == 0
    assert all((out / name).read_text() == "mine" for name in mine)
    left = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert left == mine | {path.name for path in checkpoint.iterdir()}
    assert json.loads(run("inspect", out, "--json", "--verify")[1])["keep"] > 0.79


def test_overwrite_neither_replaces_nor_adopts_a_file_of_the_users(run, dense_folder, copied):
    (copied / "chat_template.jinja").write_text("mine")
    code, _, err = run("compress", dense_folder, "-o", copied, "--overwrite", *QUICK)
    assert code == 1 and "holds your chat_template.jinja" in err and "Fit" not in err
    assert (copied / "chat_template.jinja").read_text() == "mine"


def test_a_replacement_that_is_cut_short_never_loads_and_can_be_finished(run, dense_folder, copied, monkeypatch):
    def replace(path, target, replace=Path.replace):
        if target == copied / "tokenizer.json":
            raise KeyboardInterrupt
        return replace(path, target)

    command = ("compress", dense_folder, "-o", copied, "--overwrite", *QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert run(*command)[0] != 0
    assert "no config.json" in run("inspect", copied)[2]
    assert run(*command)[0] == 0 and run("inspect", copied, "--verify")[0] == 0


def test_overwrite_deletes_no_input(run, checkpoint, dense_folder, copied):
    (text := copied / "rows.json").write_text(json.dumps([{"body": tiny.text()}]))
    output = ("-o", copied, "--overwrite")
    assert "holds the text" in run("compress", dense_folder, *output, "--calibration", f"{text}#body")[2]
    assert "holds the text" in run("recover", checkpoint, *output, "--text", text)[2]
    assert "holds the teacher" in run("recover", checkpoint, *output, "--teacher", copied)[2]


def test_generate_is_greedy_unless_asked(run, checkpoint):
    tokens = blrinfer.load(checkpoint).generate(torch.tensor([[0, 8, 9]]), max_new_tokens=10, do_sample=False)
    command = ("generate", checkpoint, "--prompt", "w5 w6", "--max-new-tokens", 10, "--device", "cpu")
    greedy = run(*command)[1]
    assert greedy.strip() == tiny.tokenizer().decode(tokens[0, 3:], skip_special_tokens=True)
    first, again = (run(*command, "--temperature", 2, "--seed", 1)[1] for _ in range(2))
    assert first == again != greedy == run(*command, "--temperature", 1e-50)[1]


def test_generate_gives_one_text_whatever_the_generation_config_and_keeps_its_stop_strings(run, copied):
    command = ("generate", copied, "--prompt", "w5 w6", "--max-new-tokens", 10, "--device", "cpu")
    greedy = run(*command)
    for fields in ({"num_beams": 4, "num_return_sequences": 2}, {"penalty_alpha": 0.6, "top_k": 4}):
        (copied / "generation_config.json").write_text(json.dumps(fields))
        assert run(*command)[:2] == greedy[:2]
    (tokenizer := tiny.tokenizer()).add_tokens(["abcdef"])  # transformers' test for stop strings spells this word
    tokenizer.save_pretrained(copied)
    (copied / "generation_config.json").write_text(json.dumps({"stop_strings": [first := greedy[1].split()[0]]}))
    assert run(*command)[1].split() == [first] != greedy[1].split()


def test_a_prompt_that_the_model_cannot_take_is_refused(run, copied):
    (tokenizer := tiny.tokenizer()).add_tokens(["extra"])
    tokenizer.chat_template = "{{ raise_exception('a system message is needed') }}"
    tokenizer.save_pretrained(copied)
    command = ("generate", copied, "--max-new-tokens", 2, "--prompt")
    assert "no embedding" in run(*command, "extra")[2] and "not valid UTF-8" in run(*command, "caf\udce9")[2]
    assert "a system message is needed" in run(*command, "w1", "--chat")[2]


def test_a_host_out_of_memory_is_said_in_one_line(run, checkpoint, monkeypatch):
    monkeypatch.setattr(
        "blrinfer.models.checkpoint.summary.inspect_source", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    code, _, err = run("inspect", checkpoint)
    assert code == 1 and "the host is out of memory" in err


def test_chat_uses_the_template(run, copied):
    (copied / "chat_template.jinja").write_text("<s> w1 {{ messages[0].content }} w2")
    chat, plain = (
        run("generate", copied, "--max-new-tokens", 8, "--prompt", *prompt)
        for prompt in (("w5", "--chat"), ("w1 w5 w2",))
    )
    assert chat[0] == 0 and chat[1] == plain[1]


def test_eval_with_a_baseline(run, checkpoint, dense_folder, text_file):
    flags = ("--text", text_file, "--max-windows", 3, "--json")
    result = json.loads(run("eval", checkpoint, "--baseline", dense_folder, *flags)[1])
    dense = json.loads(run("eval", dense_folder, *flags)[1])
    assert result["tokens"] == 3 * 127 and result["kl_divergence"] > 0
    assert result["ratio"] == pytest.approx(result["perplexity"] / dense["perplexity"])
    assert "Protocol" in run("eval", checkpoint, "--text", text_file)[1]


def test_bench_names_the_back_end(run, checkpoint):
    result = json.loads(run("bench", checkpoint, "--tokens", "8,20", "--device", "cpu", "--json")[1])
    assert [row["tokens"] for row in result["prefill"]] == [8, 20]
    assert list(result["decode"]["model"]["kernels"]) == ["torch"] and not result["decode"]["baseline"]["kernels"]
    assert result["weight_bytes"]["model"] < 0.6 * result["weight_bytes"]["baseline"]
    assert "Prefill 128" in run("bench", checkpoint, "--device", "cpu")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compress {dense} -o {new} --keep 80", "pass 0.8"),
        ("compress {dense} -o {new} --keep half", "0.8 or 80%"),
        ("compress {dense} -o {new} --keep 0.001 --samples 2 --seq-len 8", "keep is too small"),
        ("compress {dense} -o {new} --grid 4", "ROWSxCOLS"),
        ("compress {dense} -o {new} --structure svd", "auto, tlr, lowrank"),
        ("compress {dense} -o {new} --seq-len 129", "context of 128"),
        ("compress {dense} -o {new} --device tpu", "try --device cpu"),
        ("compress {dense} -o {new} --calibration absent.txt", "absent.txt does not exist"),
        ("compress {dense} -o {new} --calibration {text} --samples 99", "fills 15 windows"),
        ("compress {dense} -o {dense} --overwrite", "holds the source"),
        ("compress {small} -o {new}", "already compressed"),
        ("compress {new} -o {new}2", "does not exist"),
        ("compress {dense} -o {new} --scratch-dir {text}", "cannot write to"),
        ("compress {dense} -o {new} --scratch-dir {new}/work", "inside the output"),
        ("compress {dense} -o {new} --max-size 5", "such as 8GB"),
        ("compress {dense} -o {new} --embedding-dtype int3", "auto, float, int8, int6, int5, int4"),
        ("export {dense} -o {new}", "not a blrinfer checkpoint"),
        ("export {small} -o {small} --overwrite", "holds the source"),
        ("eval {small} --limit 3", "are for --tasks"),
        ("eval {small} --tasks piqa --text {text}", "their own data"),
        ("generate {small} --prompt w1 --chat", "no chat template"),
        ("generate {small} --prompt w1 --max-new-tokens 500", "context of 128"),
        ("generate {small} --prompt w1 --temperature -1", "0 or more"),
        ("eval {text}", "is a file"),
        ("eval {small} --text {dense}", "is a folder"),
        ("inspect {dense}", "not a blrinfer checkpoint"),
        ("recover {dense} -o {new}", "not a blrinfer checkpoint"),
        ("recover {small} -o {new} --steps 0", "at least 1"),
        ("recover {small} -o {new} --seed 18446744073709551616", "under 2**63"),
        ("recover {small} -o {new} --teacher ./moved", "--teacher names"),
        ("bench {small} --tokens 1k", "positive counts"),
    ],
)
def test_mistake_gets_one_line_and_writes_nothing(command, message, run, dense_folder, checkpoint, text_file, tmp_path):
    places = {"dense": dense_folder, "small": checkpoint, "text": text_file, "new": tmp_path / "new"}
    code, out, err = run(*command.format(**places).split())
    assert code == 1 and not out and not any(tmp_path.iterdir())
    assert err.splitlines()[-1].startswith("error: ") and message in err.splitlines()[-1]


def test_help_does_not_import_torch():
    code = "import sys, blrinfer.cli; assert 'torch' not in sys.modules; blrinfer.cli.main(['--help'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "compress" in result.stdout
