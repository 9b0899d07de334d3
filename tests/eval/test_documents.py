"""Every format, however it was saved, gives the text of a clean file."""

import csv
import gzip
import io
import json
import os

import huggingface_hub
import pyarrow.parquet
import pytest

from blrinfer import BlrinferError
from blrinfer.data import files as text_files
from blrinfer.data import sources as documents
from blrinfer.data import tables, text
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*text leaves out")
ROWS = ['café, "au lait"; noir', "two\nlines", "tab\tand | bar"]
CLEAN = "\n\n".join(ROWS)


def read(source, tokenizer=None):
    return "".join(documents.pieces(str(source), "train", "--text", tokenizer))


def table(separator, header=("id", "Text")):
    out = io.StringIO()
    rows = [header, *([number, row][-len(header) :] for number, row in enumerate(ROWS))]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return f"\n{out.getvalue()}\n\n"


FILES = {
    "plain.txt": CLEAN,
    "no-suffix": CLEAN,
    "strings.json": json.dumps(ROWS, indent=1),
    "objects.json": json.dumps([{"title": "no", "TEXT": row} for row in ROWS], indent=1),
    "wrapped.json": json.dumps({"version": "1.0", "data": [{"text": row} for row in ROWS]}),
    "columns.json": json.dumps({"id": [1, 2, 3], "text": ROWS}),
    "lines.json": "\n".join(json.dumps({"text": row, "tags": ["a"]}) for row in ROWS),
    "lines.jsonl": "\n\n".join(json.dumps({"id": 7, "body": row}, ensure_ascii=False) for row in ROWS) + "\n \n",
    "commas.csv": table(","),
    "semicolons.CSV": table(";", ("id", " body")),
    "one-column.csv": table(",", ("text",)),
    "tabs.tsv": table("\t"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", FILES)
def test_formats_encodings_and_line_ends(name, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK", 16)
    monkeypatch.setattr(tables, "_CHUNK", 16)
    (tmp_path / name).write_bytes(FILES[name].encode(encoding))
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].replace("\n", "\r\n").encode(encoding)))
    assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == CLEAN


def test_parquet_and_a_named_column(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"Question": ROWS, "title": list("abc")}), tmp_path / "rows.parquet")
    with pytest.raises(BlrinferError, match=r"add #Question.*: Question, title"):
        read(tmp_path / "rows.parquet")
    assert read(f"{tmp_path}/rows.parquet#question") == CLEAN


def test_chats_go_through_the_template(tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
    (path := tmp_path / "chats.jsonl").write_text(2 * (json.dumps({"id": "x", "messages": chat}) + "\n"))
    with pytest.raises(BlrinferError, match="no chat template"):
        read(path, tokenizer := tiny.tokenizer())
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    assert read(path, tokenizer) == "[user]hi[assistant]ho\n\n[user]hi[assistant]ho"


def test_sharegpt_chats_are_read_and_not_their_ids(tmp_path):
    turns, tokenizer = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}], tiny.tokenizer()
    (path := tmp_path / "chats.json").write_text(json.dumps([{"id": "chat_0", "conversations": turns}]))
    tokenizer.chat_template = "{% for m in messages %}{{ '[' + m.role + ']' + m.content }}{% endfor %}"
    assert read(path, tokenizer) == "[user]hi[assistant]ho"


def test_half_of_an_emoji_is_replaced(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(r'{"text": "whole \ud83d\ude00, cut \ud83d"}')
    assert read(path) == "whole \U0001f600, cut \ufffd"


def test_a_folder_that_datasets_saved(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": datasets.Dataset.from_dict({"text": ROWS}), "test": datasets.Dataset.from_dict({"text": ["no"]})}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path)["train"].map(lambda _: {"text": "a cache"})
    assert read(tmp_path) == read(tmp_path / "train") == CLEAN


def test_a_pipe_and_an_empty_name_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BlrinferError, match="is a pipe"):
        read(tmp_path / "pipe")
    with pytest.raises(BlrinferError, match="--text is empty"):
        read("")


def test_a_folder_gives_its_split_or_else_all_its_texts(tmp_path):
    (tmp_path / "b").mkdir()
    for name, content in {"a.txt": "one", "b/c.jsonl": '"two"', ".hidden.txt": "no", "d.png": "no"}.items():
        (tmp_path / name).write_text(content)
    assert read(tmp_path) == "one\n\ntwo"
    (tmp_path / "b/train-0.txt").write_text("three")
    assert read(tmp_path) == "three"


def test_a_long_text_is_read_and_downloaded_only_as_far_as_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_CHARACTERS_AT_ONCE", 500)
    lines = "".join(json.dumps({"text": tiny.text(20)}) + "\n" for _ in range(100))
    (path := tmp_path / "rows.jsonl").write_text(lines)
    whole = text.read_windows(str(path), "train", "--text", tiny.tokenizer(), 21)
    assert whole.whole and whole.windows.tolist() == 100 * [tiny.tokenizer()(tiny.text(20))["input_ids"]]

    path.write_text(lines + "this line is never reached")
    downloaded, files = [], ["README.md", "en/train-0.jsonl", "en/train-1.jsonl", "fr/train.jsonl", "en/test.jsonl"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: downloaded.append(file) or path)
    found = text.read_windows("some/set:en", "train", "--text", tiny.tokenizer(), 21, enough=10)
    assert 10 <= len(found.windows) < 20 and not found.whole and downloaded == ["en/train-0.jsonl"]
    with pytest.raises(BlrinferError, match=r"several subsets.*en, fr"):
        read("some/set")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", bytes(range(128, 256)), "save it as UTF-8"),
        ("a.txt", b"PK\x03\x04\0\0", "binary"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "cannot read"),
        ("a.jsonl", b'"fine"\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"other": "b"}', "no column 'text'"),
        ("a.json", b'[{"text": 3}]', "row 1: it holds neither"),
        ("a.json", b'["a", oops]', "not JSON"),
        ("a.csv", b"a,b\nx,y\n", "not clear.*a, b"),
        ("a.csv", b"id,text\n1,x,y\n", "3 fields"),
        ("a.parquet", b"not parquet", "cannot read"),
        ("a.arrow", b"not arrow", "cannot read"),
        ("a.json", b'["a", "b",', "ends in the middle"),
        ("a.jsonl", b'{"id": "row_0", "turns": [{"says": "hi"}]}', "not clear.*id, turns"),
        ("a.csv", b'id,text\n1,fine\n2,"open\n3,swallowed\n', "line 3 has a quote"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "cannot read"),
        ("a.tar.gz", b"", "unpack it"),
        ("a.jsonl", b'[\n"a"\n]', "needs the suffix .json"),
        ("a.jsonl", b'{"id": 1}\n{"id": 2, "text": "a"}', "row 1: it has no column 'text'"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BlrinferError, match=f"{name}.*{message}|{message}.*{name}"):
        read(tmp_path / name)
