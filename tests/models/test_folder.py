"""A save deletes only files that blrinfer wrote, or that it writes again."""

import pytest

from blrinfer import BlrinferError
from blrinfer.models.checkpoint.folder import save_into, staged


def writing(*names):
    def write(folder):
        folder.mkdir(exist_ok=True)
        for name in names:
            (folder / name).write_text("new")

    return write


def test_a_save_that_brings_no_config_keeps_the_one_there(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    save_into(tmp_path, writing("adapter_config.json", "adapter_model.safetensors"))
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize("ours", [True, False])
def test_weights_under_other_names_are_deleted_only_if_blrinfer_wrote_them(ours, tmp_path):
    earlier = writing("config.json", shard := "model-00001-of-00002.safetensors")
    if ours:
        save_into(tmp_path, earlier)
        save_into(tmp_path, writing("config.json", "model.safetensors"))
        assert not (tmp_path / shard).exists()
    else:
        earlier(tmp_path)
        with pytest.raises(BlrinferError, match=f"holds your {shard}"):
            save_into(tmp_path, writing("config.json", "model.safetensors"))
        assert {path.name for path in tmp_path.iterdir()} == {"config.json", shard}


def test_only_a_killed_runs_staging_folder_is_cleared(tmp_path):
    for name in (".out.blrinfer-killed/new", ".out.blrinfer-backup/notes", ".out.blrinfer-replacing/old"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / ".out.blrinfer-log").write_text("mine")
    with staged(tmp_path / "out", overwrite=False) as new:
        writing("config.json")(new)
    left = {path.name.removeprefix(".out.blrinfer-") for path in tmp_path.iterdir()}
    assert left == {"out", "backup", "replacing", "log"}
