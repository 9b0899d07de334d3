"""Architectures that each break something which is true of Llama. They work, or are refused with the cause."""

import json
import re

import pytest
import torch
import transformers

import blrinfer
from blrinfer.converters.calibration.sampling import sample
from blrinfer.models.experts import split_experts
from blrinfer.models.layers import compressed_layers
from tests import tiny

FLAGS = ("--samples", 8, "--seq-len", 32, "--device", "cpu")
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
ATTENTION = {**SIZES, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
GEMMA = {
    **ATTENTION,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": 0,  # which zeroes the embedding of the tokenizer's first token
}
WORKING = {
    "a subclass of Linear": ("falcon", {**SIZES, "num_attention_heads": 4, "bias": True}),
    "renamed tensors": ("phimoe", {**ATTENTION, "num_local_experts": 2}),
    "an MLP beside experts": (
        "granitemoeshared",
        {**ATTENTION, "num_local_experts": 2, "shared_intermediate_size": 96},
    ),
    "parameters that ignore the meta device": ("diffllama", ATTENTION),
    "a cache of its own": ("minimax", {**ATTENTION, "num_local_experts": 2, "block_size": 16}),
    "no attention": ("mamba", {**SIZES, "state_size": 4}),
    "heads of several sizes": ("gemma4_text", GEMMA),
}
ENTANGLED = {"tokens in each block": {"hidden_size_per_layer_input": 8}, "shared keys": {"num_kv_shared_layers": 2}}


def stored(folder, kind, sizes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    model.save_pretrained(folder / "dense")
    tiny.tokenizer().save_pretrained(folder / "dense")
    (folder / "text.txt").write_text(tiny.text(400))
    return model


@pytest.mark.parametrize("case", WORKING)
def test_compresses_to_a_model_that_loads_and_exports_as_it_was_measured(case, run, tmp_path):
    stored(tmp_path, *WORKING[case])
    code, _, err = run("compress", tmp_path / "dense", "-o", tmp_path / "small", "--keep", 0.7, *FLAGS)
    assert code == 0, err
    model, found = blrinfer.load(tmp_path / "small", output_loading_info=True)
    assert compressed_layers(model) and not found["missing_keys"] and not found["unexpected_keys"]
    run("export", tmp_path / "small", "-o", tmp_path / "exported")
    torch.testing.assert_close(tiny.logits(blrinfer.load(tmp_path / "exported")), tiny.logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["a cache of its own", "no attention", "heads of several sizes"])
def test_sampled_tokens_follow_from_all_before_them(case, tmp_path):
    model = stored(tmp_path, *WORKING[case])
    tokens = sample(tiny.RUN, model, torch.randint(96, (3, 2)), 12, seed=7)
    draws = torch.rand(3, 12, generator=torch.Generator().manual_seed(7))
    totals = model(tokens, use_cache=False).logits.softmax(-1).cumsum(-1)[:, 1:-1]
    assert torch.equal(tokens[:, 2:], (totals < draws[:, 2:, None]).sum(-1))


def test_gradients_that_overflow_name_their_layer(run, tmp_path):
    stored(tmp_path, "gemma4_text", GEMMA)
    (tmp_path / "text.txt").write_text(("<s> " + tiny.text(31) + " ") * 12)
    flags = ("--calibration", tmp_path / "text.txt", *FLAGS)
    code, _, err = run("compress", tmp_path / "dense", "-o", tmp_path / "small", *flags)
    assert code == 1 and re.search(r"gradients overflow at layers\.\d\.self_attn", err)


def test_a_model_without_a_cache_needs_a_text(run, tmp_path):
    stored(tmp_path, "openai-gpt", {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4})
    command = ("compress", tmp_path / "dense", "-o", tmp_path / "small", *FLAGS)
    code, _, err = run(*command)
    assert code == 1 and "returns no cache" in err
    assert run(*command, "--calibration", tmp_path / "text.txt")[0] == 0


@pytest.mark.parametrize("case", ENTANGLED)
def test_blocks_that_need_more_than_the_hidden_state_run_one_at_a_time_as_they_do_whole(case, run, tmp_path):
    stored(tmp_path, "gemma4_text", GEMMA | ENTANGLED[case])
    assert run("compress", tmp_path / "dense", "-o", tmp_path / "small", *FLAGS)[0] == 0
    command = ("eval", tmp_path / "small", "--text", tmp_path / "text.txt", "--seq-len", 32, "--json")
    whole, apart = (json.loads(run(*command, *more)[1]) for more in ((), ("--baseline", tmp_path / "dense")))
    assert apart["perplexity"] == pytest.approx(whole["perplexity"], rel=1e-4)
    assert apart["ratio"] != 1 and apart["ratio"] == pytest.approx(1, abs=0.1)


def test_a_model_that_rebuilds_its_blocks_as_it_runs_is_refused_with_the_cause(run, tmp_path):
    stored(tmp_path, "big_bird", {**ATTENTION, "is_decoder": True})
    code, _, err = run("compress", tmp_path / "dense", "-o", tmp_path / "small", *FLAGS)
    assert code == 1 and "cannot run a block at a time" in err and "multiple of block size" in err
    assert not (tmp_path / "small").exists()


def test_a_module_that_remembers_its_last_result():
    class Remembering(torch.nn.Linear):
        def __init__(self):
            super().__init__(64, 64)
            self.last = self(torch.ones(64))

    model = blrinfer.compress(torch.nn.Sequential(Remembering()), 0.5, example_inputs=torch.randn(256, 64))
    assert compressed_layers(model)


def test_no_renaming_of_transformers_tells_the_layers_of_an_expert_from_its_other_tensors():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    with torch.device("meta"):
        split_experts(model := transformers.MixtralForCausalLM(tiny.MORE_CONFIGS["mixtral"]()))
    names = [name for name in model.state_dict() if "layers.0.mlp.experts.each.0" in name]
    kinds = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    rules = [rule for kind in kinds for rule in get_checkpoint_conversion_mapping(kind) or ()]
    assert len(names) == 3 and len(rules) > 20
    for pattern in {pattern for rule in rules for pattern in rule.source_patterns}:
        assert len({bool(re.search(pattern, name)) for name in names}) == 1, pattern
