"""`save_pretrained` and `push_to_hub` for a compressed model, so that they give a complete checkpoint.

transformers still writes the weights and the config. Alone, it would leave out the tokenizer, ignore `state_dict` as
it does for every quantizer, push an empty card, and leave old weights on the hub.
"""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, snapshot_download
from transformers import GenerationConfig

from blrinfer.models.checkpoint.card import CARD, card_text, write_card
from blrinfer.models.checkpoint.folder import MANIFEST, WEIGHTS, companions, manifest_for, save_into, yielding
from blrinfer.models.checkpoint.load import preprocessor_to_save
from blrinfer.models.checkpoint.save import write_generation_config
from blrinfer.models.checkpoint.verify import sort_headers
from blrinfer.models.embeddings import QuantizedRows, restore_embeddings
from blrinfer.models.patching import OwnMethods, shallow_copy

_HUB_OPTIONS = ("repo_id", "private", "token", "revision", "create_pr", "commit_message", "commit_description")
_PREPROCESSOR_FILES = ("*token*", "*vocab*", "merges.txt", "*.model", "*processor*", "*chat_template*")


def _stored_preprocessor(model: Any) -> Any:
    """Return the tokenizer or image processor that lies beside the model's weights, in their subfolder and revision."""
    source, folder = model.name_or_path, getattr(model.hf_quantizer, "folder", None)
    if folder is None:
        return preprocessor_to_save(source)
    # The hub's cache has CACHE/REPOSITORY/snapshots/COMMIT, and holds only the files that were asked for.
    snapshot = next((path for path in (folder, *folder.parents) if path.parent.name == "snapshots"), None)
    if snapshot is not None and not Path(source).exists():
        patterns = [(folder.relative_to(snapshot) / name).as_posix() for name in _PREPROCESSOR_FILES]
        with suppress(OSError, ValueError):  # offline, the cache serves. If it lacks them, the last line warns
            snapshot_download(source, revision=snapshot.name, cache_dir=snapshot.parents[2], allow_patterns=patterns)
    found = preprocessor_to_save(folder)
    return preprocessor_to_save(source) if found is None and Path(source).absolute() != folder else found


class _Publisher(OwnMethods):
    """A compressed model's methods. Their state is the tokenizer or image processor to save, or None."""

    NAMES = ("save_pretrained", "push_to_hub", "resize_token_embeddings")

    def _card(self, tags: Sequence[str] | str | None = None, **options: Any) -> str:
        tags = [*(self.model.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
        return card_text(self.model.config.quantization_config.report, tags=tags, **options)

    def _write(self, folder: Path, state_dict: Any = None, **options: Any) -> None:
        model, preprocessor = self.model, self.state
        (plain := shallow_copy(model)).generation_config = GenerationConfig()  # transformers may refuse the model's
        if state_dict is not None:
            plain.state_dict = partial(dict, state_dict)
        type(model).save_pretrained(plain, folder, **options)
        if any(folder.iterdir()):  # in a distributed run, only the first process writes
            write_generation_config(model, folder)
            if preprocessor is None and model.name_or_path:
                preprocessor = _stored_preprocessor(model)
            if preprocessor is not None:
                preprocessor.save_pretrained(folder)
            sort_headers(folder)
            write_card(folder, self._card())

    def _upload(self, folder: Path, names: set[str], repo_id: str, tags: Any = None, **options: Any) -> Any:
        """Commit these files of the folder. The repository keeps its own card and tokenizer, but not its weights."""
        hub, revision = HfApi(token=options.pop("token", None)), options.get("revision")
        repo_id = hub.create_repo(repo_id, private=options.pop("private", None), exist_ok=True).repo_id
        if revision and not revision.startswith("refs/pr"):
            hub.create_branch(repo_id, branch=revision, exist_ok=True)
        present = set(hub.list_repo_files(repo_id, revision=revision))
        with tempfile.TemporaryDirectory() as mirror:
            for name in companions(names | {CARD}) & present:
                hub.hf_hub_download(repo_id, name, revision=revision, local_dir=mirror)
            kept = yielding(folder, names, Path(mirror), repo_id)
        files: dict[str, Path | bytes] = {name: folder / name for name in names - kept - {CARD, MANIFEST}}
        manifest = manifest_for(folder, (names - kept) - {MANIFEST})
        files |= {MANIFEST: manifest.encode()} | (
            {} if CARD in kept else {CARD: self._card(tags, name=repo_id).encode()}
        )
        # A single file of an earlier push would be loaded in place of new shards.
        stale = set(filter(WEIGHTS.fullmatch, present - names)) if any(map(WEIGHTS.fullmatch, names)) else set()
        operations: list[Any] = [CommitOperationAdd(name, files[name]) for name in sorted(files)]
        operations += map(CommitOperationDelete, sorted(stale))
        options["commit_message"] = options.get("commit_message") or "Upload model"
        return hub.create_commit(repo_id, operations, **options)

    def save_pretrained(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "50GB",
        variant: str | None = None,
        **kwargs: Any,
    ) -> None:
        folder = Path(os.path.expanduser(save_directory))
        hub = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
        kwargs |= {"is_main_process": is_main_process, "max_shard_size": max_shard_size, "variant": variant}
        written = save_into(folder, partial(self._write, state_dict=state_dict, **kwargs))
        if push_to_hub and written:
            self._upload(folder, written, hub.pop("repo_id", None) or folder.resolve().name, **hub)

    def push_to_hub(self, repo_id: str, *, max_shard_size: Any = "50GB", **hub: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            written = save_into(Path(folder), partial(self._write, max_shard_size=max_shard_size))
            return self._upload(Path(folder), written, repo_id, **hub) if written else None

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> Any:
        if isinstance(embeddings := (model := self.model).get_input_embeddings(), QuantizedRows):
            rows, multiple = new_num_tokens or len(embeddings.weight), pad_to_multiple_of or 1
            if rows + -rows % multiple == len(embeddings.weight):
                return embeddings
            restore_embeddings(model)
        return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, mean_resizing)


def add_publishing(model: Any, preprocessor: Any = None) -> Any:
    """Replace the model's saving methods. `preprocessor`, a tokenizer or image processor, defaults to the source's."""
    return _Publisher.give_to(model, preprocessor)
