"""The command that holds a conversation in the terminal."""

import math
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from blrinfer.cli.options import Adapter, Device, Images, Model, SamplingSeed, Trust
from blrinfer.cli.printing import write
from blrinfer.errors import BlrinferError, option
from blrinfer.progress import say

if TYPE_CHECKING:
    from blrinfer.models.generation.chat import Conversation

_HELP = "Ctrl-C ends an answer. /clear starts again, and /exit or Ctrl-D ends the chat."


def chat(
    model: Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    image: Images = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in an answer.")] = 1024,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Keep the likeliest tokens up to this mass.")] = None,
    top_k: Annotated[int | None, Option(min=1, help="Keep this many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, Option(min=0, max=1, help="Drop tokens under this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, Option(min=0.01, help="Above 1, earlier tokens get rarer.")] = None,
    seed: SamplingSeed = None,
    adapter: Adapter = None,
    device: Device = None,
    _: Trust = False,
) -> None:
    """Talk to an instruct model, a line a message. Sampling follows the model's generation config by default."""
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    sampling["repetition_penalty"] = repetition_penalty
    for name, value in sampling.items():
        if not math.isfinite(value or 0):
            raise BlrinferError(f"{option(name)} must be a finite number, and {value} was given")
    import torch

    from blrinfer.data.images import read_image
    from blrinfer.integrations.peft.adapters import with_adapter
    from blrinfer.models.checkpoint.load import load_processor, load_to_run, load_tokenizer
    from blrinfer.models.devices import pick_device
    from blrinfer.models.generation.chat import Conversation
    from blrinfer.models.memory import expand_segments

    target, images = pick_device(device), [read_image(path.expanduser()) for path in image or ()]
    preprocessor = load_processor(model) if images else load_tokenizer(model)
    if not preprocessor.chat_template:
        raise BlrinferError(f"{model} has no chat template; use its instruct version, or blrinfer generate")
    expand_segments(target)
    loaded = with_adapter(load_to_run(model, target), adapter)
    if seed is not None:
        torch.manual_seed(seed)
    _converse(Conversation(loaded, preprocessor, system, images, max_new_tokens, sampling, say))


def _next_message() -> str:
    """Read a line that is not empty. The end of the input gives /exit."""
    while True:
        try:
            if message := input("> " if sys.stdin.isatty() else "").strip().removeprefix("\ufeff"):
                return message
        except EOFError:
            return "/exit"
        except KeyboardInterrupt:
            say(f"\n{_HELP}")


def _converse(conversation: "Conversation") -> None:
    if sys.stdin.isatty():
        with suppress(ImportError):  # Windows' console edits lines itself
            import readline  # noqa: F401
        say(_HELP)
    while (message := _next_message()) != "/exit":
        if message == "/clear":
            conversation.clear()
            continue
        # A KeyboardInterrupt in the middle of a step would leave some layers' caches ahead of the others.
        usual = signal.signal(signal.SIGINT, lambda *_: conversation.interrupted.set())
        try:
            conversation.answer(message, write)
        except BlrinferError as error:
            say(f"error: {error}")
        finally:
            signal.signal(signal.SIGINT, usual)
