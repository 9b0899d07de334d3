"""Every layout of experts splits into linear layers, and each expert gets the size that its use earns."""

import pytest
import torch
import transformers

import blrinfer
from blrinfer.models.checkpoint.summary import summarize
from blrinfer.models.experts import experts_in
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel
from tests import tiny
from tests.architectures import outputs_of, store


@pytest.mark.parametrize("name", ["Mixtral", "Llama4", "GptOss", "JetMoe", "Dbrx", "NemotronH"])
def test_split_experts_give_the_same_outputs_and_stack_again(name, tmp_path):
    dense, expected = store(f"{name}ForCausalLM", tmp_path)
    split = StreamedModel.of(dense).with_split_experts().whole(HOST)
    torch.testing.assert_close(outputs_of(split), expected)
    assert experts_in(split) and not [key for key, own in split.named_parameters() if own.dim() == 3]
    for at, experts in experts_in(split).items():
        stacks = experts.stacks(experts.get_parameter)
        assert stacks and all(stack.equal(dense.get_parameter(f"{at}.{key}")) for key, stack in stacks.items())


@pytest.mark.parametrize("size", [{"keep": 0.3}, {"bits": 1.5}])
def test_experts_get_sizes_of_their_own_and_an_unreached_one_stays_a_fair_copy(size):
    config, reached = tiny.MORE_CONFIGS["mixtral"](), set()
    config.update({"initializer_range": 0.02, "num_local_experts": 6, "intermediate_size": 96})
    dense = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # every token is large in channel 0, which the last block's expert 3 is set against
        dense.model.embed_tokens.weight[:, 0] = 0.3
        (mlp := dense.model.layers[-1].mlp).gate.weight[3] = -9 * torch.eye(64)[0]
    mlp.experts.register_forward_hook(lambda _, inputs, __: reached.update(inputs[1].flatten().tolist()))
    dense(torch.randint(96, (16, 32)))
    assert reached and 3 not in reached
    model = blrinfer.compress(dense, **size, **tiny.QUICK)
    layers = [layer for layer in summarize(model)["layers"] if ".experts." in layer["name"]]
    ((name, most),) = size.items()
    shares = {layer["name"]: layer["keep" if name == "keep" else "bits_per_weight"] for layer in layers}
    assert {layer["storage"] for layer in layers if layer["keep"]} == {"trellis" if name == "bits" else "float"}
    assert len(set(shares.values())) > 2 and model.config.quantization_config.report[name] <= most
    assert min(share for key, share in shares.items() if key.startswith("layers.1.mlp.experts.each.3.")) > 0.7 * most
