import math

import huggingface_hub
import pyarrow.parquet
import pytest
import torch

from blrinfer.data.sources import pieces
from blrinfer.errors import BlrinferError
from blrinfer.eval.perplexity import measure
from blrinfer.eval.scores import Scores
from tests import tiny


def reference_perplexity(text, length, special_tokens):
    tokens = torch.tensor(tiny.tokenizer()(text, add_special_tokens=special_tokens)["input_ids"])
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    if not special_tokens:  # then each window gets the BOS token, which is 0
        windows = torch.cat([torch.zeros_like(windows[:, :1]), windows], 1)
    return math.exp(tiny.model()(windows, labels=windows).loss.item())


def test_perplexity_is_that_of_the_transformers_loss(dense_folder, text_file):
    result = measure(str(dense_folder), str(text_file), 48, device="cpu")
    assert result["perplexity"] == pytest.approx(reference_perplexity(tiny.text(), 47, False), rel=1e-5)
    assert result["tokens"] == 2000 // 47 * 47 and "BOS at the start of each window" in result["protocol"]


def test_figures_of_a_worked_example():
    ours = torch.tensor([[0.25, 0.75], [0.5, 0.5]]).log().expand(2, 2, 2)
    theirs = torch.tensor([[0.8, 0.2], [0.5, 0.5]]).log().expand(2, 2, 2)
    scores = Scores()
    scores.add(torch.tensor([[0, 0], [0, 1]]), ours, theirs)
    result, perplexity = scores.result(), (0.25 * 0.75) ** -0.5
    assert result["perplexity"] == pytest.approx(perplexity)
    assert result["perplexity_standard_error"] == pytest.approx(perplexity * math.log(3) / 2)
    assert result["ratio"] == pytest.approx(perplexity / 2.5)
    assert result["kl_divergence"] == pytest.approx(0.8 * math.log(0.8 / 0.25) + 0.2 * math.log(0.2 / 0.75))
    assert result["top_token_agreement"] == 0


def test_loss_that_is_not_finite_is_an_error():
    with pytest.raises(BlrinferError, match="not finite in window 1"):
        Scores().add(torch.zeros(1, 2, dtype=torch.long), torch.full((1, 2, 3), torch.nan))


def test_default_is_wikitext_by_the_papers_protocol(dense_folder, tmp_path, monkeypatch):
    rows = ["", *(tiny.text(count) for count in (100, 150, 60))]
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), tmp_path / "rows.parquet")
    files = [
        f"wikitext-{size}-raw-v1/{split}-00000-of-00001.parquet" for size in (2, 103) for split in ("train", "test")
    ]

    def download(repository, file, repo_type):
        assert (repository, file, repo_type) == ("Salesforce/wikitext", files[1], "dataset")
        return tmp_path / "rows.parquet"

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "".join(pieces("Salesforce/wikitext:wikitext-2-raw-v1", "test", "--text")) == "\n\n".join(rows)
    result = measure(str(dense_folder), None, device="cpu")
    assert result["seq_len"] == 128 and "with special tokens" in result["protocol"]
    assert result["perplexity"] == pytest.approx(reference_perplexity("\n\n".join(rows), 128, True), rel=1e-5)


def test_hub_that_cannot_be_reached_names_the_flag(dense_folder, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    with pytest.raises(BlrinferError, match=r"cannot be reached.*--text"):
        measure(str(dense_folder), None, device="cpu")
