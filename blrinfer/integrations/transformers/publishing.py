"""`save_pretrained` and `push_to_hub` for a compressed model, so that they give a complete checkpoint.

transformers' own leave out the tokenizer, and push an empty card.
"""

import copy
import glob
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import GenerationConfig

from blrinfer.models.checkpoint.card import card_text, write_card
from blrinfer.models.checkpoint.folder import save_into
from blrinfer.models.checkpoint.load import preprocessor_to_save
from blrinfer.models.checkpoint.save import write_generation_config
from blrinfer.models.checkpoint.verify import sort_headers

_HUB_OPTIONS = ("repo_id", "private", "token", "revision", "create_pr", "commit_message", "commit_description")


class _Publisher:
    """A model's saving methods. They refer to it weakly, because with a cycle `del model` would free no memory."""

    def __init__(self, model: Any, shallow: Any, preprocessor: Any) -> None:
        # In `load(...).save_pretrained(...)` the model is gone before the call, and its shallow copy serves.
        self._model, self._shallow, self._preprocessor = weakref.ref(model), shallow, preprocessor

    def __reduce__(self) -> tuple[Any, ...]:
        return _Publisher, (self.model, self._shallow, self._preprocessor)

    @property
    def model(self) -> Any:
        model = self._model()
        return self._shallow if model is None else model

    def _write(self, folder: Path, tags: Sequence[str], *args: Any, **kwargs: Any) -> None:
        model, preprocessor = self.model, self._preprocessor
        (plain := copy.copy(model)).generation_config = GenerationConfig()  # transformers may refuse the model's own
        type(model).save_pretrained(plain, folder, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            write_generation_config(model, folder)
            if preprocessor is None and model.name_or_path:
                preprocessor = preprocessor_to_save(model.name_or_path)
            if preprocessor is not None:
                preprocessor.save_pretrained(folder)
            sort_headers(folder)
            write_card(folder, card_text(model.config.quantization_config.report, tags=tags))

    def save_pretrained(self, save_directory: Any, *args: Any, push_to_hub: bool = False, **kwargs: Any) -> None:
        folder, hub = Path(save_directory), {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
        written = save_into(folder, lambda new: self._write(new, (), *args, **kwargs))
        if push_to_hub and written:
            _upload(folder, written, hub.pop("repo_id", folder.name), **hub)

    def push_to_hub(
        self, repo_id: str, *, max_shard_size: Any = "50GB", tags: Sequence[str] | None = None, **hub: Any
    ) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            written = save_into(Path(folder), lambda new: self._write(new, tags or (), max_shard_size=max_shard_size))
            return _upload(Path(folder), written, repo_id, **hub)


def _upload(
    folder: Path, names: set[str], repo_id: str, private: bool | None = None, token: Any = None, **commit: Any
) -> Any:
    hub = HfApi(token=token)
    repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if commit.get("revision") and not commit["revision"].startswith("refs/pr"):
        hub.create_branch(repo_id, branch=commit["revision"], exist_ok=True)
    patterns = sorted(map(glob.escape, names))  # the folder may also hold files of the user's
    return hub.upload_folder(repo_id=repo_id, folder_path=folder, allow_patterns=patterns, **commit)


def add_publishing(model: Any, preprocessor: Any = None) -> Any:
    """Replace the model's saving methods. `preprocessor`, a tokenizer or image processor, defaults to the source's."""
    for name in ("save_pretrained", "push_to_hub"):
        vars(model).pop(name, None)
    publisher = _Publisher(model, copy.copy(model), preprocessor)
    model.save_pretrained, model.push_to_hub = publisher.save_pretrained, publisher.push_to_hub
    return model
