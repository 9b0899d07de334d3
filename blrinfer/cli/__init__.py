"""The command line: parsing and printing only. Commands import torch when they run, so that help is quick."""

import os
import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer

from blrinfer.cli import chatting, converting, measuring, running, serving
from blrinfer.cli.options import expanding_home
from blrinfer.errors import BlrinferError, is_out_of_memory, on_command_line
from blrinfer.progress import say

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("compress")(converting.compress)
app.command("generate")(running.generate)
app.command("chat")(chatting.chat)
app.command("serve")(serving.serve)
app.command("eval")(measuring.evaluate)
app.command("inspect")(running.inspect)
app.command("recover")(converting.recover)
app.command("import")(converting.import_checkpoint)
app.command("export")(converting.export)
app.command("bench")(measuring.bench)
for _command in app.registered_commands:
    _command.callback = _command.callback and expanding_home(_command.callback)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"blrinfer {version('blrinfer')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Compress a Hugging Face transformer into low-rank tiles, then run it and measure it."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {message}")


def _user_message(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, or None for a bug in blrinfer."""
    if isinstance(error, BlrinferError | OSError):
        return str(error)
    if type(error).__name__ == "OutOfMemoryError":
        return "the GPU is out of memory; use a smaller --seq-len or --max-gpu-memory, or --device cpu"
    if is_out_of_memory(error):
        return "the host is out of memory; use a smaller --seq-len, --samples or --batch-size"
    return None


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        earlier = on_command_line.set(True)
        try:
            app(arguments, prog_name="blrinfer")
        except Exception as error:
            if (message := _user_message(error)) is None:
                raise
            say(f"error: {message}")
            sys.exit(1)
        finally:
            on_command_line.reset(earlier)
