"""An adapter's folder as the source of a conversion: finding its base, and reading every part from one commit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers import AutoProcessor, AutoTokenizer
from transformers.utils import cached_file

from blrinfer.errors import BlrinferError, explained
from blrinfer.integrations.peft.adapters import adapter_config
from blrinfer.models.checkpoint.extras import snapshot
from blrinfer.models.checkpoint.load import pinned

_CONFIG = "adapter_config.json"
_FILES = ["adapter_*", "*token*", "*vocab*", "merges.txt", "*.model", "*processor*", "*chat_template*"]


class Adapter(NamedTuple):
    name: str  # as the user gave it
    folder: Path
    commit: str | None = None

    def preprocessor(self) -> Any:
        """Return the processor or tokenizer that was saved with it, which may have a chat template of its own."""
        kinds = {"*processor*": AutoProcessor, "tokenizer_config.json": AutoTokenizer}
        kind = next((kind for pattern, kind in kinds.items() if any(self.folder.glob(pattern))), None)
        with explained(f"cannot load the tokenizer or processor of {self.name}"):
            return kind and kind.from_pretrained(self.folder, trust_remote_code=False)


def _on_the_hub(name: str, revision: str | None) -> Adapter | None:
    try:
        commit = Path(cached_file(name, _CONFIG, revision=revision)).parent.name
    except OSError:
        return None
    with explained(f"cannot download the adapter {name}"):
        folder = snapshot(name, commit, allow_patterns=_FILES, ignore_patterns="*/*")
    return Adapter(name, folder, commit)


@contextmanager
def resolved(source: Any, revision: str | None) -> Iterator[tuple[Any, Adapter | None]]:
    """Yield the dense model that a source stands for, pinned to a commit, and any adapter to merge into it."""
    with ExitStack() as stack:
        adapter, local = None, isinstance(source, nn.Module) or Path(source).exists()
        try:
            stack.enter_context(pinned(source, revision))
        except BlrinferError:  # an adapter's repository has no config.json
            if local or (adapter := _on_the_hub(str(source), revision)) is None:
                raise
        if not isinstance(source, nn.Module) and Path(source, _CONFIG).exists():
            adapter = None if Path(source, "config.json").exists() else Adapter(str(source), Path(source))
        if adapter is not None:
            config = adapter_config(adapter.folder)
            if not (source := config.base_model_name_or_path):
                raise BlrinferError(
                    f"the adapter {adapter.name} names no base; set base_model_name_or_path in {_CONFIG}"
                )
            try:
                stack.enter_context(pinned(source, None if Path(source).exists() else config.revision))
            except BlrinferError as error:
                raise BlrinferError(f"the base_model_name_or_path of {adapter.name} does not open: {error}") from None
        yield source, adapter
