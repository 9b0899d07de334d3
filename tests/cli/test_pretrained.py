import json

import pytest

TEXT = """\
The river rises in the hills to the north of the town and runs for about forty miles before it reaches the sea.
In the nineteenth century it carried coal and grain to the harbour, and several mills were built along its banks.
Most of them closed after the railway arrived, and the buildings are now used as offices, shops and homes.
The town has a small museum, two primary schools and a market that is held in the main square every Saturday.
"""


@pytest.mark.hub
def test_real_model_from_compress_to_eval(run, tmp_path):
    source, folder, text = "EleutherAI/pythia-14m", tmp_path / "model", tmp_path / "text.txt"
    text.write_text(TEXT)
    code, _, err = run("compress", source, "-o", folder, "--samples", 32, "--seq-len", 64)
    assert code == 0, err
    assert 0.79 <= json.loads(run("inspect", folder, "--json")[1])["keep"] <= 0.8
    assert run("generate", folder, "--prompt", "The town has a", "--max-new-tokens", 8)[1].strip()
    result = json.loads(run("eval", folder, "--text", text, "--seq-len", 48, "--baseline", source, "--json")[1])
    assert result["kl_divergence"] < 0.6 and result["ratio"] < 2
