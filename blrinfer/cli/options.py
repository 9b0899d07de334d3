"""Arguments and options that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

# These take a path or a name on the hub, so their type does not tell that they may be paths.
_SOURCES = {"model", "source", "folder", "baseline", "teacher", "adapter", "calibration", "text", "images"}


def expanding_home(command: Callable[..., Any]) -> Callable[..., Any]:
    """Return the command with `~` expanded in its paths. A shell leaves it in `--output=~/out`, and within quotes."""

    @functools.wraps(command)
    def expanded(**arguments: Any) -> Any:
        for name, value in arguments.items():
            if isinstance(value, Path) or (name in _SOURCES and isinstance(value, str)):
                arguments[name] = type(value)(os.path.expanduser(value))
        return command(**arguments)

    return expanded


def _trust(context: typer.Context, allowed: bool) -> bool:
    if allowed:
        from blrinfer.models.checkpoint.load import trusting

        context.with_resource(trusting(True))
    return allowed


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
Checkpoint = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that blrinfer has written.")]
Adapter = Annotated[Path | None, typer.Option(metavar="DIR", help="A LoRA adapter that peft has saved.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. Default: a GPU if there is one.")]
Cap = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The most GPU memory to use, such as 8GB. Default: what is free.")
]
Images = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="An image to ask about, in a chat.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that is in the output folder.")]
Seed = Annotated[int, typer.Option(help="Chooses the windows of text.")]
SamplingSeed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", callback=_trust, help="Let the model run code of its own.")]
Window = Annotated[int | None, typer.Option(help="Tokens in a window. Default: 1024 on a GPU, 512 on a CPU.")]
