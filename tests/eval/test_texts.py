"""Texts as people really keep them: exchanges, legacy encodings, spreadsheets' exports, and folders of notes."""

import bz2
import gzip
import json
import lzma
import warnings

import pyarrow
import pytest

from blrinfer import BlrinferError
from blrinfer.converters.calibration.data import recovery_windows
from blrinfer.converters.config import RecoveryConfig
from blrinfer.data import decoding, text
from blrinfer.data.sources import pieces
from tests import tiny

ROWS = ["The tide was out.", 'She said "no", twice.', "Un café, déjà."]
TEMPLATE = "{% for m in messages %}{{ '[' + m.role + ']' + m.content }}{% endfor %}"


def chatting(template=TEMPLATE):
    (tokenizer := tiny.tokenizer()).chat_template = template
    return tokenizer


@pytest.fixture
def read(tmp_path):
    """Write a file, from bytes, text or JSON lines, and read it. Gives its rows, and keeps the warnings."""

    def read(name, content=None, tokenizer=None, split="train"):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        if content is not None:
            (tmp_path / name.partition("#")[0]).write_bytes(content.encode() if isinstance(content, str) else content)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = "".join(pieces(str(tmp_path / name), split, "--text", tokenizer))
        read.warned = " ".join(str(warning.message) for warning in caught)
        return found.split("\n\n")

    return read


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("row", "joined", "templated"),
    [
        ({"instruction": "Sum.", "input": "2, 5", "output": "7"}, "Sum.|2, 5|7", "[user]Sum.|2, 5[assistant]7"),
        ({"instruction": "Hum.", "input": "", "output": "Mm."}, "Hum.|Mm.", "[user]Hum.[assistant]Mm."),
        ({"id": "q1", "Answer": 12, "Question": "3 * 4?"}, "3 * 4?|12", "[user]3 * 4?[assistant]12"),
        ({"system": "Be.", "prompt": "A", "response": "B"}, "Be.|A|B", "[system]Be.[user]A[assistant]B"),
        ({"prompt": [user("A")], "completion": [assistant("B")]}, "A|B", "[user]A[assistant]B"),
        ({"prompt": "A", "chosen": [user("A"), assistant("B")]}, "A|B", "[user]A[assistant]B"),
        ({"question": "A", "answer": "B", "text": "All."}, "All.", "All."),
        ({"question": "Only?", "answer": {"value": 1}}, "Only?", "Only?"),
    ],
)
def test_a_prompt_and_its_answer_are_one_exchange(row, joined, templated, read):
    assert "|".join(read("a.jsonl", [row])) == "|".join(read("a.json", json.dumps([row]))) == joined
    assert "|".join(read("a.jsonl", [row], chatting())) == templated


def test_a_column_is_judged_by_more_than_its_first_row(read):
    with pytest.raises(BlrinferError, match=r"not clear.*: q, a"):
        read("a.jsonl", [{"q": "Two and two?", "a": "4"}, {"q": "Red and blue?", "a": "Purple"}])
    assert read("a.csv", "n,body\n1e3,1984\n2e3,A novel.\n3e3,A year.") == ["1984", "A novel.", "A year."]


def test_openais_messages(read):
    parts = [{"type": "text", "text": "Look."}, {"type": "image_url"}, {"type": "text", "text": "Well?"}]
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    rows = [{"messages": [user(parts), assistant(None, tool_calls=[call]), {"role": "tool", "content": "2"}]}]
    assert read("a.jsonl", rows, chatting()) == ["[user]Look.\nWell?[assistant][tool]2"]
    assert read("a.jsonl", rows, chatting("{{ messages[1].tool_calls[0].function.arguments.x }}")) == ["1"]
    of_parts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert read("a.jsonl", rows, chatting(of_parts)) == ["Look.\nWell?2"]
    strict = "{% if messages | length > 1 %}{{ raise_exception('no tools') }}{% endif %}"
    with pytest.raises(BlrinferError, match=r"a\.jsonl: row 2: the model's chat template refuses.*no tools"):
        read("a.jsonl", [{"messages": [user("Hi")]}, *rows], chatting(strict))


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        (".zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
        (".bz2", bz2.compress),
        (".XZ", lzma.compress),
        ("", gzip.compress),
        (".gz", bytes),
    ],
)
def test_compression_is_told_from_the_content(suffix, pack, read):
    assert read(f"a.jsonl{suffix}", pack("\n".join(json.dumps({"text": row}) for row in ROWS).encode())) == ROWS


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", "“Très bien,” said Zoë – a crêpe is €3 at the fête in Alençon."),
        ("cp1252", "Die Bäume an der Straße blühen früh."),
        ("cp1251", "Вчера вечером мы долго гуляли вдоль реки и говорили про книги."),
        ("cp932", "今朝は雨が降っていたので、駅まで歩いて行きました。"),
    ],
)
def test_a_legacy_encoding_is_read_and_named(encoding, words, read):
    assert read("a.txt", (3 * f"{words}\r\n").encode(encoding)) == [3 * f"{words}\n"]
    assert f"read as {encoding}" in read.warned


@pytest.mark.parametrize(
    "words", ["Não há ação sem coração, disse o irmão à avó.\n", "{}[]();;<<>>==é##$$%%^^&&", "日"]
)
def test_utf8_is_never_taken_for_another_encoding(words, read, monkeypatch):
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 100)
    assert read("a.txt", 99 * words) == [99 * words] and not read.warned
    with pytest.raises(BlrinferError, match="starts in utf-8 and does not go on so"):
        read("a.txt", (99 * words).encode() + b"\xe9 ")


QUOTED = ['"' + row.replace('"', '""') + '"' for row in ROWS]
NUMBERED = "".join(f"{number},{row},2020-01-0{number}\n" for number, row in enumerate(QUOTED, 1))


@pytest.mark.parametrize(
    ("content", "header_line"),
    [
        (f"# Made: today\n# By: us, them, others, all\nid,text,date\n{NUMBERED}", 3),
        (f"Exported:,today,noon\nid,text,date\n{NUMBERED}", 2),
        (f"Weekly report,,\n,,\nid,review body,date\n{NUMBERED}", 3),
        ("\n".join(["Weekly report", "", "sentence", *QUOTED]), 3),
        (f"sep=,\nid,body,date\n{NUMBERED}", None),
        (f"id,What did you think of it?,date\n{NUMBERED}", None),
        ("id, text\n" + "".join(f"1, {row}\n" for row in QUOTED), None),
        (NUMBERED, None),
        ("\n".join(QUOTED), None),
        ("\n".join(["sep=,", *QUOTED]), None),
        ("\n".join(["# Made: today", "# By: us", *QUOTED]), 3),
    ],
)
def test_a_header_is_found_below_titles_and_no_row_is_taken_for_one(content, header_line, read):
    assert read("a.csv", content) == ROWS
    assert f"table from line {header_line}," in read.warned if header_line else not read.warned


def test_one_column_keeps_its_commas_and_tabs_keep_their_quotes(read):
    assert read("a.csv", "sentence\nYes, sir\nNo") == ["Yes, sir", "No"]
    rows = ["Plain.", '"Stop," he said.', '"Open', "Last."]
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{row}\n" for row in rows)) == rows
    assert read("a.csv#2", "A first one.,B first.\nA second one.,B second.") == ["B first.", "B second."]


@pytest.mark.parametrize(
    "table",
    [
        {"columns": ["id", "text"], "index": [0, 1, 2], "data": list(enumerate(ROWS))},
        {"id": dict(enumerate(range(3))), "body": dict(enumerate(ROWS))},
        {number: {"body": row} for number, row in enumerate(ROWS)},
        {f"doc-{number}": {"text": row} for number, row in enumerate(ROWS)},
        {"schema": {"fields": []}, "data": [{"text": row, "score": float("nan")} for row in ROWS]},
    ],
)
def test_the_layouts_of_pandas(table, read):
    assert read("a.json", json.dumps(table)) == ROWS


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("blood-test.txt night-train.txt readme.md train-times.txt", None, None),
        ("notes.txt test.txt train-01.txt", "train-01.txt", "test.txt"),
        ("test/a.txt train/a.txt train/b.txt", "train/a.txt train/b.txt", "test/a.txt"),
        ("night-train.txt wiki.test.raw wiki.train.raw", "wiki.train.raw", "wiki.test.raw"),
        ("my_train.txt my_val.txt", "my_train.txt", None),
        ("LICENSE.txt README.md data.jsonl dataset_infos.json scan.pdf", "data.jsonl", "data.jsonl"),
    ],
)
def test_a_folder_gives_all_but_other_splits_and_descriptions_and_says_so(names, train, test, read, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(name) if "json" in name else name)
    for split, expected in (("train", train or names), ("test", test or names)):
        assert read(".", split=split) == expected.split()
        assert read.warned.partition("leaves out ")[2] == ", ".join(sorted({*names.split()} - {*expected.split()}))


def test_a_card_beside_plain_text_is_left_out(read):
    read("README.md", "---\nlicense: mit\n---\n# A card")
    assert read("a.txt", "Words.") == read(".") == ["Words."]


def windows(path, tokenizer, **options):
    return text.read_windows(str(path), "test", "--text", tokenizer, 3, **options).windows.tolist()


def test_each_window_starts_with_bos_where_the_tokenizer_adds_it(tmp_path):
    (path := tmp_path / "a.txt").write_text("w0 w1 w2 w3 w4 w5 w6")
    tokenizer = tiny.tokenizer()
    assert windows(path, tokenizer) == [[0, 3, 4], [0, 5, 6], [0, 7, 8]]
    assert windows(path, tokenizer, special=True) == [[0, 3, 4], [5, 6, 7]]
    tokenizer.backend_tokenizer.post_processor = None
    assert windows(path, tokenizer) == [[3, 4, 5], [6, 7, 8]]
    (path := tmp_path / "a.jsonl").write_text(json.dumps([user("w0 w1")]))
    assert windows(path, chatting("<s> {{ messages[0].content }}")) == [[0, 3, 4]]


def test_the_teacher_continues_excerpts_that_start_with_bos(text_file):
    config = RecoveryConfig(str(text_file), samples=4)
    sampled = recovery_windows(tiny.RUN, tiny.model(), tiny.tokenizer(), config, 16, 4).calibration[-4:]
    assert sampled[:, 0].tolist() == 4 * [0]
    assert all(tiny.tokenizer().decode(window[1:4]) in tiny.text() for window in sampled)
