"""Names and generated text reach a terminal as text, and a typed path means what it does in a shell."""

import io
import json
import sys

import pytest

from blrinfer.cli import printing
from blrinfer.models.generation import completion, prompts

TITLE = "\x1b]0;title\x07"  # which a terminal would obey
SHOWN = r"\x1b]0;title\x07"


def test_generated_text_keeps_its_lines_and_loses_its_control_characters(run, checkpoint, monkeypatch):
    monkeypatch.setattr(completion, "stream", lambda *arguments: arguments[-1](f"a{TITLE}\r\n\tb\x9b2J é"))
    assert run("generate", checkpoint, "--prompt", "w1")[1] == f"a{SHOWN}\n\tb\\x9b2J é\n"


def test_a_name_stays_text_in_tables_and_errors(run, copied):
    config = json.loads((copied / "config.json").read_text())
    config["quantization_config"]["report"]["source"] = f"{TITLE}\nKeep 1"
    (copied / "config.json").write_text(json.dumps(config))
    assert f"{SHOWN}\\nKeep 1\n" in run("inspect", copied)[1]
    assert f"{SHOWN} does not exist" in run("generate", copied / TITLE, "--prompt", "w1")[2]


@pytest.mark.parametrize(("encoding", "shown"), [("cp1252", r"é\u65e5\udcff"), ("utf-8", r"é日\udcff")])
def test_what_a_console_cannot_show_is_escaped(encoding, shown, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding, newline="\n"))
    printing.table([("é日\udcff", 1)])
    printing.write("é日\udcff")
    assert console.buffer.getvalue().decode(encoding) == f"{shown}  1\n{shown}"


def test_a_tilde_is_the_home_folder_in_paths_and_not_in_a_prompt(run, copied, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert run("export", f"~/{copied.name}", "--output=~/out")[0] == 0
    assert (tmp_path / "out/config.json").exists() and not list((tmp_path / "here").iterdir())
    monkeypatch.setattr(prompts, "prompt_tokens", lambda _, prompt, *__, **___: sys.exit(prompt))
    assert run("generate", "~/out", "--prompt", "~/w1")[0] == "~/w1"
