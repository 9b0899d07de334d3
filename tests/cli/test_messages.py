"""The same mistake names a keyword in Python and a flag on the command line."""

import pytest

import blrinfer
from tests import tiny


@pytest.mark.parametrize(
    ("keyword", "value", "in_python", "in_command"),
    [
        ("seq_len", 1, "seq_len is 1", "--seq-len is 1"),
        ("seq_len", 500, "seq_len=500 is longer", "--seq-len 500 is longer"),
        ("device", "abacus", "try device='cpu'", "try --device cpu"),
        ("max_gpu_memory", "1kB", "max_gpu_memory gives", "--max-gpu-memory gives"),
    ],
)
def test_an_option_is_spelled_as_the_caller_would(keyword, value, in_python, in_command, run, dense_folder, tmp_path):
    flag = "--" + keyword.replace("_", "-")
    code, _, err = run("compress", dense_folder, "-o", tmp_path / "out", "--device", "cpu", flag, value)
    assert code == 1 and in_command in err
    with pytest.raises(blrinfer.BlrinferError, match=in_python) as raised:
        blrinfer.compress(dense_folder, **tiny.QUICK | {keyword: value})
    assert "--" not in str(raised.value)


def test_remote_code_is_allowed_by_a_keyword_or_a_flag(run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    assert run("generate", tmp_path, "--prompt", "a")[2].endswith("pass --trust-remote-code\n")
    with pytest.raises(blrinfer.BlrinferError, match=r"pass trust_remote_code=True$"):
        blrinfer.load(tmp_path)
