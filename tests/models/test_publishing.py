"""Saving and pushing give a whole checkpoint, lose nothing of the user's, and send nothing else."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import CommitOperationAdd, ModelCard

import blrinfer
from blrinfer.converters.methods.embeddings import round_embeddings
from blrinfer.integrations.transformers import publishing
from blrinfer.models.checkpoint import card
from blrinfer.models.checkpoint.summary import inspect
from tests import tiny


class FolderHub:
    """The calls of `HfApi` that a push makes, on one repository that is a folder."""

    def __init__(self, folder):
        self.folder, self.commits = folder, []

    def create_repo(self, repo_id, *, private, exist_ok):
        self.folder.mkdir(exist_ok=exist_ok)
        return SimpleNamespace(repo_id=f"me/{repo_id}")

    def list_repo_files(self, repo_id, *, revision):
        return [file.name for file in self.folder.iterdir()]

    def hf_hub_download(self, repo_id, filename, *, revision, local_dir):
        return shutil.copy(self.folder / filename, local_dir)

    def create_commit(self, repo_id, operations, *, commit_message):
        self.commits.append((repo_id, commit_message))
        for operation in operations:
            if isinstance(operation, CommitOperationAdd):
                with operation.as_file() as file:
                    (self.folder / operation.path_in_repo).write_bytes(file.read())
            else:
                (self.folder / operation.path_in_repo).unlink()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FolderHub(tmp_path / "hub")
    monkeypatch.setattr(publishing, "HfApi", lambda token: hub)
    return hub


def names(folder):
    return {file.name for file in folder.iterdir()}


def tokens_in(folder):
    return len(transformers.AutoTokenizer.from_pretrained(folder))


def extended():
    (tokenizer := tiny.tokenizer()).add_tokens(["new"])
    return tokenizer


@pytest.mark.parametrize("way", ["compressed", "loaded", "copied", "saved"])
def test_a_push_sends_a_whole_checkpoint_and_nothing_else(way, hub, checkpoint, dense_folder, tmp_path):
    if way == "saved":
        (tmp_path / "small").mkdir()
        for name in ("notes.env", "my-lora.safetensors"):
            (tmp_path / "small" / name).write_text("mine")
        blrinfer.load(checkpoint).save_pretrained(tmp_path / "small", push_to_hub=True, commit_message="First")
    else:
        model = blrinfer.compress(dense_folder, 1.0, **tiny.QUICK) if way == "compressed" else blrinfer.load(checkpoint)
        (copy.deepcopy(model) if way == "copied" else model).push_to_hub("small", commit_message="First")
    assert hub.commits == [("me/small", "First")] and names(hub.folder) == names(checkpoint)
    assert inspect(hub.folder, checksums=True)["verified_tensors"] > 0
    assert 'blrinfer.load("me/small")' in (hub.folder / "README.md").read_text()


def test_a_push_replaces_old_weights_and_leaves_an_edited_card_and_tokenizer(hub, checkpoint):
    (model := blrinfer.load(checkpoint)).push_to_hub("small")
    model.push_to_hub("small", tags="second")
    readme = hub.folder / "README.md"
    assert ModelCard.load(readme).data.tags == ["blrinfer", "second"]
    readme.write_text(edited := readme.read_text().replace("## Settings", "My notes.\n\n## Settings"))
    extended().save_pretrained(hub.folder)
    (hub.folder / "my-lora.safetensors").write_text("mine")
    for shard_size in ("50kB", "100kB", "1GB"):
        model.model.norm.weight.detach().add_(1)
        with pytest.warns(UserWarning, match="me/small has its own tokenizer.json"):
            model.push_to_hub("small", max_shard_size=shard_size)
        assert torch.equal(tiny.logits(blrinfer.load(hub.folder)), tiny.logits(model))
    assert names(hub.folder) == names(checkpoint) | {"my-lora.safetensors"}
    assert readme.read_text() == edited and tokens_in(hub.folder) == 97


@pytest.mark.parametrize("over_a_checkpoint", [False, True])
def test_a_tokenizer_that_the_user_saved_stays(over_a_checkpoint, checkpoint, copied, tmp_path):
    extended().save_pretrained(folder := copied if over_a_checkpoint else tmp_path / "new")
    for _ in range(2):
        with pytest.warns(UserWarning, match="has its own tokenizer.json"):
            blrinfer.load(checkpoint).save_pretrained(folder)
        assert tokens_in(folder) == 97


def test_the_tokenizer_and_the_card_of_an_earlier_save_are_replaced(checkpoint, copied):
    (readme := copied / "README.md").write_bytes(readme.read_bytes().replace(b"\n", b"\r\n"))  # as git may
    (model := publishing.add_publishing(blrinfer.load(checkpoint), extended())).add_model_tags("second")
    model.save_pretrained(copied)
    assert tokens_in(copied) == 97 and "second" in ModelCard.load(readme).data.tags


def test_the_tokenizer_comes_from_the_subfolder_of_the_weights(copied, tmp_path, monkeypatch):
    extended().save_pretrained(copied)
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setenv("HOME", str(tmp_path))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path.name, subfolder=copied.name)
    monkeypatch.chdir(copied)
    model.save_pretrained("~/out")
    assert tokens_in(tmp_path / "out") == 97 and torch.equal(tiny.logits(blrinfer.load("~/out")), tiny.logits(model))


def test_the_tokenizer_comes_from_the_subfolder_and_commit_on_the_hub(checkpoint, tmp_path, monkeypatch):
    folder = tmp_path / "cache/models--me--small/snapshots" / (commit := 40 * "a") / "4bit"
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("token*"))

    def download(name, revision, cache_dir, allow_patterns):
        assert (name, revision, cache_dir) == ("me/small", commit, tmp_path / "cache")
        assert any(huggingface_hub.utils.filter_repo_objects(["4bit/tokenizer.json"], allow_patterns=allow_patterns))
        extended().save_pretrained(folder)

    monkeypatch.setattr(publishing, "snapshot_download", download)
    cached = {"revision": commit, "cache_dir": tmp_path / "cache", "local_files_only": True}
    blrinfer.load("me/small", subfolder="4bit", **cached).save_pretrained(tmp_path / "out")
    assert tokens_in(tmp_path / "out") == 97


@pytest.mark.parametrize("name", ["llama", "neox"])
def test_a_given_state_dict_is_what_is_saved(name, tmp_path):
    model, trained = tiny.compressed(name), tiny.compressed(name)
    for parameter in trained.parameters():
        parameter.detach().mul_(1.1)
    model.save_pretrained(tmp_path, state_dict=(state := trained.state_dict()))
    assert inspect(tmp_path, checksums=True) and state.keys() == trained.state_dict().keys()
    assert torch.equal(tiny.logits(blrinfer.load(tmp_path)), tiny.logits(trained))


def test_a_model_that_fsdp_has_sharded_saves_its_gathered_state(checkpoint, tmp_path, monkeypatch):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        fully_shard(model := blrinfer.load(checkpoint), mesh=mesh)
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model.save_pretrained(tmp_path, state_dict=state)
    finally:
        torch.distributed.destroy_process_group()
    assert inspect(tmp_path, checksums=True)
    assert torch.equal(tiny.logits(blrinfer.load(tmp_path)), tiny.logits(blrinfer.load(checkpoint)))


def test_only_the_main_process_writes(checkpoint, tmp_path):
    blrinfer.load(checkpoint).save_pretrained(tmp_path, False)
    assert not names(tmp_path)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_a_model_saved_while_offloaded_has_every_checksum(checkpoint, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = blrinfer.load(checkpoint, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk")
    model.save_pretrained(tmp_path / "out", max_shard_size="100kB")
    assert (
        inspect(tmp_path / "out", checksums=True)["verified_tensors"] == inspect(checkpoint, True)["verified_tensors"]
    )
    assert torch.equal(tiny.logits(blrinfer.load(tmp_path / "out")), tiny.logits(blrinfer.load(checkpoint)))


def test_a_save_clears_what_a_killed_one_left(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / ".blrinfer-0-killed/new")
    blrinfer.load(checkpoint).save_pretrained(tmp_path)
    assert names(tmp_path) == names(checkpoint)


@pytest.mark.parametrize(("name", "storage"), [("llama", "int8"), ("qwen2", "int5"), ("gemma", "int8")])
def test_quantized_embeddings_take_new_tokens(name, storage, tmp_path):
    round_embeddings(model := tiny.compressed(name), storage, None, torch.device("cpu"))
    model.config.quantization_config.embeddings = storage
    model.save_pretrained(tmp_path / "before")
    ends = {"model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    offloading = {"device_map": ends | {"model.layers": "disk"}, "offload_folder": tmp_path} if name == "qwen2" else {}
    before = tiny.logits(model := blrinfer.load(tmp_path / "before", **offloading))
    assert not model.resize_token_embeddings(96).weight.is_floating_point()
    with pytest.warns(UserWarning, match="become floating point"):
        assert model.resize_token_embeddings(97, pad_to_multiple_of=8).weight.requires_grad
    model.save_pretrained(tmp_path / "after")
    for resized in (model, blrinfer.load(tmp_path / "after")):
        after = tiny.logits(resized)
        assert after.shape[-1] == 104
        torch.testing.assert_close(after[..., :96], before, rtol=0, atol=1e-4)
        assert (resized.lm_head.weight is resized.model.embed_tokens.weight) == resized.config.tie_word_embeddings


def test_the_card_has_the_sources_licence_and_task_and_not_its_path(dense_folder, checkpoint, tmp_path):
    source = shutil.copytree(dense_folder, tmp_path / "alice" / "dense\x1b[2J")
    (source / "README.md").write_text("---\nlicense: apache-2.0\nlanguage: [en, fr]\ndatasets: [a/b]\n---\n# Dense")
    blrinfer.compress(source, 1.0, **tiny.QUICK).save_pretrained(tmp_path / "out")
    found = ModelCard.load(tmp_path / "out/README.md")
    inherited = {"license": "apache-2.0", "language": ["en", "fr"], "pipeline_tag": "text-generation"}
    assert found.data.to_dict() == inherited | {"tags": ["blrinfer"]}
    assert "blrinfer.load(" in found.text and "alice" not in found.text and "\x1b" not in found.text
    assert json.loads((checkpoint / "config.json").read_text())["quantization_config"]["report"]["card"] == {
        "pipeline_tag": "text-generation"
    }


@pytest.mark.parametrize(("text", "licence"), [("license: mit", "mit"), ("license: {a: 1}", None), ("a: [", None)])
def test_the_licence_of_a_source_on_the_hub(text, licence, tmp_path, monkeypatch):
    Path(readme := tmp_path / "README.md").write_text(f"---\n{text}\n---\n")
    monkeypatch.setattr(card, "hf_hub_download", lambda *_: readme)
    assert card.source_metadata(SimpleNamespace(name_or_path="owner/name")).get("license") == licence
