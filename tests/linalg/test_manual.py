import re
from pathlib import Path


def test_the_examples_in_the_manual_run():
    page = (Path(__file__).parents[2] / "docs" / "matrices.md").read_text(encoding="utf-8")
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    expected = 3 * names["dense"] @ names["dense"]
    assert (names["square"] - expected).norm() < 1e-5 * expected.norm()
