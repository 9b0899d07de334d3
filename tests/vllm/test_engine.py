"""Checkpoints in vLLM's `LLM`, beside transformers. All jobs of one parallel size share their processes."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import blrinfer
from blrinfer.formats.trellis import FLOAT_TOKENS
from blrinfer.models.checkpoint.summary import inspect
from tests import tiny
from tests.models import released
from tests.vllm.engine import PROMPT

KINDS = {
    "pivoted": {"keep": 0.5},
    "grid": {"keep": 0.5, "structure": "tlr", "grid": "3x3"},  # whose tiles cross the shards' edges
    "monarch": {"keep": 0.5, "structure": "monarch", "grid": "2x2"},
    "blast": {"keep": 0.5, "structure": "blast", "grid": "2x2"},
    "int8": {"keep": 0.8, "factor_dtype": "int8", "embedding_dtype": "int8"},
    "fp8": {"keep": 0.5, "factor_dtype": "fp8"},
    "int4": {"keep": 0.5, "factor_dtype": "int4", "embedding_dtype": "int4"},
    "trellis": {"bits": 2, "activation_dtype": "int8", "embedding_dtype": "int6"},
    "sharded": {"keep": 0.5, "tensor_parallel": 2},
}
# Experts come first: vLLM makes a process's groups of ranks once, and for a dense model it makes none for experts.
CONVERTED = ["qwen3-moe/trellis", "qwen2-moe/trellis", "granite-moe/pivoted"]
CONVERTED += [f"{name}/{kind}" for name in ("llama", "qwen2", "gpt2") for kind in KINDS]
CONVERTED += ["neox/int8", "phi3/pivoted"]  # whose fused projections vLLM reorders, or splits
STORED = [f"format-1/{kind}" for kind in released.KINDS]
WIDE = {"wide/keep": {"keep": 0.5}, "wide/bits": {"bits": 3}}
ADAPTED = ["llama/pivoted", "qwen2/trellis"]
REFUSALS = {
    "missing tensor": "model.layers.0.mlp.down_proj",
    "flipped byte": "checksum",
    "newer format": "format version 99",
    "newer codec": "int2",
    "experts in a graph": "that needs --enforce-eager",
    "experts with an adapter": "cannot add LoRA",
    "dummy weights": "--load-format dummy cannot load",
    "offloading": "--cpu-offload-gb",
}


def wide_model():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=96)).eval()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    root, few = tmp_path_factory.mktemp("checkpoints"), tiny.QUICK | {"samples": 8}
    for case in CONVERTED:
        name, kind = case.split("/")
        blrinfer.compress(tiny.model(name), **KINDS[kind], **few).save_pretrained(root / case)
    for case, options in WIDE.items():
        blrinfer.compress(wide_model(), **options, tensor_parallel=2, **few).save_pretrained(root / case)
    for case in ADAPTED:  # each adapter is made on the dense model
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(tiny.model(case.split("/")[0]), config).save_pretrained(root / f"{case}+lora")
    (root / "format-1").symlink_to(released.FOLDER)
    tiny.model().save_pretrained(root / "dense")
    return root


def damaged(folders, name, change_config=None, change_tensors=None):
    copy = shutil.copytree(folders / "llama/int8", folders / name)
    if change_config:
        config = json.loads((copy / "config.json").read_text())
        change_config(config["quantization_config"])
        (copy / "config.json").write_text(json.dumps(config))
    if change_tensors:
        save_file(change_tensors(load_file(copy / "model.safetensors")), copy / "model.safetensors")
    return {"model": copy}


def refused_jobs(folders):
    def without_down_proj(tensors):
        return {name: tensor for name, tensor in tensors.items() if "layers.0.mlp.down_proj" not in name}

    def with_int2(config):
        next(iter(config["layers"].values()))["storage"] = "int2"

    jobs = {
        "missing tensor": damaged(folders, "missing", change_tensors=without_down_proj),
        "flipped byte": damaged(folders, "flipped"),
        "newer format": damaged(folders, "newer", lambda config: config.update(format_version=99)),
        "newer codec": damaged(folders, "codec", with_int2),
        "experts in a graph": {"model": folders / "granite-moe/pivoted", "enforce_eager": False},
        "experts with an adapter": {"model": folders / "qwen3-moe/trellis", "adapter": folders / "llama/pivoted+lora"},
        "dummy weights": {"model": folders / "llama/int8", "load_format": "dummy"},
        "offloading": {"model": folders / "llama/int8", "cpu_offload_gb": 1},
    }
    data = bytearray((file := folders / "flipped/model.safetensors").read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    return jobs


def jobs_for(folders, cases, **options):
    jobs = {case: {"model": folders / case, **options} for case in cases}
    for case in ADAPTED:
        if case in jobs:
            jobs[f"{case}+lora"] = jobs[case] | {"adapter": folders / f"{case}+lora"}
    return jobs


@pytest.fixture(scope="module")
def one_rank(folders, score):
    jobs = jobs_for(folders, [*CONVERTED, *STORED, *WIDE, "dense"])
    jobs["compiled"] = {"model": folders / "llama/trellis", "enforce_eager": False}
    jobs["prefill"] = {"model": folders / "llama/trellis", "prompt": 4 * PROMPT, "max_model_len": 128}
    return score(jobs | refused_jobs(folders))


@pytest.fixture(scope="module")
def two_ranks(folders, score):
    jobs = jobs_for(folders, [*CONVERTED, *STORED, *WIDE], tensor_parallel_size=2)
    return score(jobs | {"expert parallel": jobs["qwen3-moe/trellis"] | {"enable_expert_parallel": True}}, 2)


@torch.no_grad()
def check(results, case, folder, adapter=None):
    model = blrinfer.load(folder, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    for result in (own[case] for own in results):
        tokens, cache = torch.tensor([result["tokens"]]), transformers.DynamicCache()
        calls = tokens[:, :-1].split(FLOAT_TOKENS, 1)  # which round no activations, as vLLM's steps here do not
        logits = torch.cat([model(input_ids=own, past_key_values=cache, use_cache=True).logits[0] for own in calls])
        expected = logits.log_softmax(-1).gather(-1, tokens[0, 1:, None])[:, 0]
        found = torch.tensor(result["logprobs"])
        assert len(found) >= 20
        torch.testing.assert_close(found, expected[-len(found) :], rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", [*CONVERTED, *STORED, *WIDE])
@pytest.mark.parametrize("ranks", ["one_rank", "two_ranks"])
def test_log_probabilities_are_those_of_transformers(request, folders, ranks, case):
    check(request.getfixturevalue(ranks), case, folders / case)


@pytest.mark.parametrize("case", ADAPTED)
@pytest.mark.parametrize("ranks", ["one_rank", "two_ranks"])
def test_an_adapter_of_the_dense_model_acts_as_in_peft(request, folders, ranks, case):
    results = request.getfixturevalue(ranks)
    check(results, f"{case}+lora", folders / case, folders / f"{case}+lora")
    assert results[0][f"{case}+lora"]["logprobs"][:8] != pytest.approx(results[0][case]["logprobs"][:8], abs=0.01)


def test_ranks_share_the_experts_by_either_kind_of_parallelism(folders, one_rank, two_ranks):
    check(two_ranks, "expert parallel", folders / "qwen3-moe/trellis")
    whole = one_rank[0]["qwen3-moe/trellis"]["experts"]
    for case in ("expert parallel", "qwen3-moe/trellis"):
        assert 0.99 < sum(rank[case]["experts"] for rank in two_ranks) / whole < 1.01


def test_the_layers_run_in_a_traced_graph(folders, one_rank):
    check(one_rank, "compiled", folders / "llama/trellis")


@torch.no_grad()
def test_a_long_prompt_has_int8_activations(folders, one_rank):
    """A last bit can move an input to the next level, so the two agree only on the whole."""
    model, tokens = blrinfer.load(folders / "llama/trellis", dtype=torch.float32), torch.tensor([4 * PROMPT])
    found, errors = torch.tensor(one_rank[0]["prefill"]["logprobs"][: tokens.shape[1] - 1]), []
    for length in (tokens.shape[1], FLOAT_TOKENS):
        expected = model(input_ids=tokens[:, :length]).logits[0, :-1].log_softmax(-1).gather(-1, tokens.T[1:length])
        errors.append((found[: length - 1] - expected[:, 0]).abs().median())
    assert errors[0] < 0.3 * errors[1]


def test_a_dense_model_loads_as_before(folders, one_rank):
    check(one_rank, "dense", folders / "dense")


def test_pipeline_stages_give_the_same(folders, score, one_rank):
    cases = ["llama/trellis", "gpt2/pivoted"]
    stages = score(jobs_for(folders, cases, pipeline_parallel_size=2), 2)
    for case in cases:
        check(stages[-1:], case, folders / case)
        assert sum(stage[case]["blocks"] for stage in stages) == one_rank[0][case]["blocks"]


def stored_bytes(folder):
    summary = inspect(folder)
    return summary["bits"] * summary["dense_values"] / 8


@pytest.mark.parametrize("case", WIDE)
def test_a_rank_holds_its_share_of_the_stored_bytes_and_no_dense_copy(folders, one_rank, two_ranks, case):
    assert one_rank[0][case]["blocks"] <= 1.01 * stored_bytes(folders / case)
    assert max(rank[case]["blocks"] for rank in two_ranks) <= 0.53 * stored_bytes(folders / case)


def test_quantized_embeddings_stay_quantized(one_rank):
    assert one_rank[0]["llama/int4"]["embeddings"] < 0.2 * one_rank[0]["llama/pivoted"]["embeddings"]


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_work_is_refused_by_name(one_rank, case):
    assert REFUSALS[case] in one_rank[0][case]["error"]


def test_without_the_plug_in_vllm_refuses_the_format(environment):
    program = f"import vllm; vllm.LLM({str(released.FOLDER / 'pivoted')!r}, skip_tokenizer_init=True)"
    variables = environment | {"VLLM_PLUGINS": "plain_torch"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "Unknown quantization method: blrinfer" in done.stderr
