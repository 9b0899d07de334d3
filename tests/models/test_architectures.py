"""Whatever model a user brings."""

import json
import re

import pytest
import torch
import transformers

import blrinfer
from blrinfer.models.checkpoint.summary import summarize
from tests import processes, tiny

NAMES = [*tiny.CONFIGS, *tiny.MORE_CONFIGS]
FLAGS = ("--samples", 16, "--seq-len", 32, "--device", "cpu")
PROMPTS = [[0, 5, 6, 7, 8, 9], [0, 40, 41]]


def stored(model, folder, tokenizer=None):
    model.save_pretrained(folder, max_shard_size="150KB")
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_generates_alike_with_and_without_a_cache_and_in_a_padded_batch(name, run, tmp_path):
    assert (
        run("compress", stored(tiny.model(name), tmp_path / "dense"), "-o", tmp_path / "out", "--keep", 0.6, *FLAGS)[0]
        == 0
    )
    model = blrinfer.load(tmp_path / "out")
    assert 0.57 < summarize(model)["keep"] <= 0.6 and run("inspect", tmp_path / "out", "--verify")[0] == 0
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False, "pad_token_id": 2}
    alone = [model.generate(torch.tensor([prompt]), **options)[0, -20:] for prompt in PROMPTS]
    assert torch.equal(model.generate(torch.tensor(PROMPTS[:1]), use_cache=False, **options)[0, -20:], alone[0])
    padded = torch.tensor([PROMPTS[0], [2, 2, 2, *PROMPTS[1]]])
    assert torch.equal(
        model.generate(padded, attention_mask=(padded != 2).long(), **options)[:, -20:], torch.stack(alone)
    )


def test_all_load_in_a_new_process_and_keep_one_is_the_dense_model(tmp_path):
    expected = {}
    for name in NAMES:
        dense = tiny.model(name)
        torch.testing.assert_close(tiny.logits(blrinfer.compress(dense, 1, **tiny.QUICK)), tiny.logits(dense))
        (model := tiny.compressed(name)).save_pretrained(tmp_path / name)
        expected[name] = tiny.logits(model)
    script = (
        "import sys, blrinfer, torch, transformers; from tests import tiny; root, *names = sys.argv[1:]; "
        "load = transformers.AutoModelForCausalLM.from_pretrained; "
        "torch.save({name: tiny.logits(load(f'{root}/{name}')) for name in names}, f'{root}/logits')"
    )
    assert (done := processes.python(script, tmp_path, *NAMES)).returncode == 0, done.stderr
    torch.testing.assert_close(torch.load(tmp_path / "logits"), expected)


def test_an_expert_that_calibration_never_reaches_keeps_most_of_its_weights(run, tmp_path):
    dense, reached = tiny.model("mixtral"), set()
    with torch.no_grad():  # every token is large in channel 0, which expert 3 is set against
        dense.model.embed_tokens.weight[:, 0] = 2
        (mlp := dense.model.layers[0].mlp).gate.weight[3] = -9 * torch.eye(64)[0]
    model = blrinfer.compress(dense, 0.7, **tiny.QUICK)
    mlp.experts.register_forward_hook(lambda _, inputs, __: reached.update(inputs[1].flatten().tolist()))
    dense(torch.randint(96, (16, 32)))
    assert reached and 3 not in reached
    assert "model.layers.0.mlp.gate.weight" in model.config.quantization_config.report["uncompressed"]
    model.save_pretrained(tmp_path / "small")
    run("export", tmp_path / "small", "-o", tmp_path / "dense")
    before, after = (own.model.layers[0].mlp.experts.down_proj[3] for own in (dense, blrinfer.load(tmp_path / "dense")))
    assert 0 < (after - before).norm() < 0.5 * before.norm()


def test_experts_with_biases_and_transposed_weights(run, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_local_experts": 4, "head_dim": 8}
    config = transformers.GptOssConfig(
        **sizes, vocab_size=96, num_attention_heads=4, num_key_value_heads=2, bos_token_id=0
    )
    dense = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in dense.named_parameters():
        if "experts" in name:
            parameter.detach().normal_(std=0.3)
    (model := blrinfer.compress(dense, 1, **tiny.QUICK)).save_pretrained(tmp_path / "small")
    run("export", tmp_path / "small", "-o", tmp_path / "dense")
    for found in (model, blrinfer.load(tmp_path / "small"), blrinfer.load(tmp_path / "dense")):
        torch.testing.assert_close(tiny.logits(found), tiny.logits(dense))


@pytest.mark.parametrize("flags", [(), ("--structure", "tlr", "--grid", "3x5"), ("--factor-dtype", "int4")])
def test_odd_widths_half_precision_no_special_tokens_and_a_short_context(flags, run, tmp_path):
    sizes = {"hidden_size": 42, "intermediate_size": 101, "num_hidden_layers": 2, "num_attention_heads": 3}
    tokens = {"vocab_size": 96, "max_position_embeddings": 24, "bos_token_id": None, "eos_token_id": None}
    dense = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes, **tokens), dtype=torch.half)
    dense.save_pretrained(tmp_path / "dense")
    core = tiny.tokenizer().backend_tokenizer
    core.post_processor = None
    core.save(str(tmp_path / "dense/tokenizer.json"))
    code, _, err = run("compress", tmp_path / "dense", "-o", tmp_path / "out", "--device", "cpu", *flags)
    assert code == 0, err
    found = json.loads(run("inspect", tmp_path / "out", "--json")[1])
    assert found["dtype"] == "float16" and found["keep"] <= 0.8 and found["report"]["calibration_windows"] == [32, 24]
    assert run("generate", tmp_path / "out", "--prompt", "w1 w2", "--max-new-tokens", 5)[1].strip()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor_dtype", ["auto", "int8", "fp8", "int4"])
def test_duplicate_channels_zero_weights_and_activations_in_the_thousands(factor_dtype, dtype):
    dense = tiny.model()
    with torch.no_grad():
        dense.model.embed_tokens.weight[:, 1:9] = dense.model.embed_tokens.weight[:, :1]
        dense.model.layers[0].mlp.down_proj.weight[20] *= 10000
        dense.model.layers[0].input_layernorm.weight[30:40] = 0
        dense.model.layers[1].self_attn.o_proj.weight.zero_()
    assert dense(torch.randint(96, (4, 32)), output_hidden_states=True).hidden_states[1].abs().max() > 1000
    few = {"samples": 1, "seq_len": 16, "factor_dtype": factor_dtype}
    assert tiny.logits(blrinfer.compress(dense.to(dtype), 0.5, **tiny.QUICK | few)).isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "already quantized with gptq"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"num_hidden_layers": 3}, "layers.2.*missing"),
        ({"intermediate_size": 100}, "shape"),
        ({"model_type": "t5"}, "cannot load"),
    ],
)
def test_a_source_that_cannot_be_used_gets_one_line(change, message, run, tmp_path):
    source = stored(tiny.model(), tmp_path / "dense")
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | change))
    code, _, err = run("compress", source, "-o", tmp_path / "out", *FLAGS)
    assert code == 1 and [path.name for path in tmp_path.iterdir()] == ["dense"]
    assert re.search(f"^error: .*{message}", err.splitlines()[-1]) and len(err.splitlines()[-1]) < 400
