"""The manual's links lead somewhere, and it names every flag and no other."""

import re
from pathlib import Path

import pytest
import typer

from blrinfer.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], path
    for name, words in re.findall(r"(?:^|`|-m )blrinfer ([a-z]+) ([^`#\n]*)", text, re.MULTILINE):
        if name in COMMANDS:
            assert set(re.findall(r"(?<!\S)-[-a-z]+", words.partition(" -- ")[0])) <= flags_of(COMMANDS[name])


def test_every_flag_is_in_the_manual():
    named = set(re.findall(r"-[-a-z]+", "".join(page.read_text("utf-8") for page in PAGES)))
    assert not {flag for command in COMMANDS.values() for flag in flags_of(command)} - named
