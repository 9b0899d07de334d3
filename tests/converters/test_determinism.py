"""One seed gives one checkpoint on a GPU too."""

import pytest
import torch
import transformers
from torch import nn

import blrinfer
from blrinfer.converters.context import repeatably
from tests import tiny
from tests.converters.test_streaming import files, interrupted_at

GPU = torch.device("cuda")


def modes():
    return torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory


def test_the_mode_is_strict_for_the_job_alone():
    assert repeatably(GPU, modes) == (2, False) and modes() == (0, True)
    with pytest.raises(RuntimeError, match="shape"):
        repeatably(GPU, lambda: torch.zeros(2).view(3))
    assert modes() == (0, True)


def test_an_operation_without_a_fixed_order_is_named_and_runs():
    with pytest.warns(UserWarning, match="put_ has no fixed order"):
        assert repeatably(GPU, lambda: torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_one_seed_gives_the_same_files_through_an_interruption(name, run, tmp_path):
    """A smaller model comes out the same by luck, whatever the mode."""
    config = (tiny.CONFIGS | tiny.MORE_CONFIGS)[name]()
    config.update({"max_position_embeddings": 1024, "hidden_size": 512, "num_attention_heads": 8, "head_dim": 64})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "dense")
    tiny.tokenizer().save_pretrained(tmp_path / "dense")
    command = ("compress", tmp_path / "dense", "--keep", 0.5, "--samples", 32, "--device", "cuda", "-o")
    assert run(*command, tmp_path / "whole")[0] == 0
    with interrupted_at("fit-1"):
        assert run(*command, tmp_path / "resumed")[0] != 0
    code, _, err = run(*command, tmp_path / "resumed")
    assert code == 0 and "Going on" in err and "no fixed order" not in err
    assert files(tmp_path / "resumed") == files(tmp_path / "whole")

    for out in ("first", "second"):
        flags = ("--steps", 16, "--samples", 16, "--batch-size", 2, "--device", "cuda")
        assert run("recover", tmp_path / "whole", "-o", tmp_path / out, *flags)[0] == 0
    assert files(tmp_path / "first") == files(tmp_path / "second")


@pytest.mark.gpu
def test_a_module_with_attention_comes_out_the_same_twice():
    sizes = {"hidden_size": 512, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = transformers.BertConfig(**sizes, vocab_size=96, max_position_embeddings=1024)
    model, tokens = transformers.BertModel(config).eval(), torch.randint(96, (8, 1024))
    options = {"example_inputs": tokens, "device": "cuda", "progress": False}
    first, second = (blrinfer.compress(model, 0.5, **options).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_module_without_a_fixed_order_is_compressed_with_a_warning():
    model = nn.Sequential(nn.Linear(64, 64), nn.AdaptiveAvgPool2d((3, 48)), nn.Linear(48, 64))
    with pytest.warns(UserWarning, match="adaptive_avg_pool2d_backward.* has no fixed order"):
        result = blrinfer.compress(model, 0.6, example_inputs=torch.randn(64, 8, 64), device="cuda", progress=False)
    assert result.quantization_config.report["keep"] <= 0.6
