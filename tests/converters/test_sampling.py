import pytest
import torch

from blrinfer.converters import sampling
from tests import tiny


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_tokens_are_drawn_from_the_model_whatever_the_batch(name, monkeypatch):
    model, prompts = tiny.model(name), torch.randint(96, (5, 3))
    monkeypatch.setattr(sampling, "_batch_size", lambda *_: 2)
    tokens = sampling.sample(model, prompts, 20, seed=7, progress=False)
    draws = torch.rand(5, 20, generator=torch.Generator().manual_seed(7))
    totals = model(tokens).logits.softmax(-1).cumsum(-1)[:, 2:-1]
    assert torch.equal(tokens[:, :3], prompts)
    assert torch.equal(tokens[:, 3:], (totals < draws[:, 3:, None]).sum(-1))
