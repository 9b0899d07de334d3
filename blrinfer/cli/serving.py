"""The command that starts a server."""

import os
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from blrinfer.cli.options import Adapter, Model, Trust
from blrinfer.progress import say


class Engine(StrEnum):
    auto = "auto"
    vllm = "vllm"
    transformers = "transformers"


def serve(
    model: Model,
    flags: Annotated[list[str] | None, Argument(metavar="[-- FLAGS]", help="Passed on to the engine.")] = None,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    engine: Annotated[Engine, Option(help="auto is vLLM if it is installed and there is a GPU.")] = Engine.auto,
    adapter: Adapter = None,
    trust_remote_code: Trust = False,
) -> None:
    """Serve a model with the OpenAI API, through vLLM or transformers' server."""
    from blrinfer.integrations.serving import server_for

    ours = ["--host", host, "--port", str(port), *["--trust-remote-code"] * trust_remote_code]
    server = server_for(model, engine, adapter, [*ours, *(flags or ())])
    say(f"Starting the server of {server.engine}. Requests name the model {model!r}.")
    # The engine takes this process's place, so that signals and the exit code are its own.
    os.execve(server.command[0], server.command, os.environ | server.variables)
