"""Decoding from a graph, on a CPU. A replay of recorded operators stands in for the CUDA graph.

As with the real one, no Python of the model runs again, so state that lives on the host goes stale and shows.
"""

import copy
import gc
import threading
import weakref
from contextlib import contextmanager, nullcontext

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import blrinfer
from blrinfer.models import grouping
from blrinfer.models.generation import completion, graphs
from tests import tiny


class Recording(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.just_recorded = [], True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "the step waits for the device"
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Recording.replays += 1
        # Recording has run the step once already, which a capture does not.
        for operator, args, kwargs, result in [] if self.just_recorded else self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old is not None:  # as a gradient that is not wanted is
                    old.copy_(new)
        self.just_recorded = False


def record_graphs(monkeypatch):
    @contextmanager
    def capture(graph, stream):
        with graph, monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    stand_ins = {"CUDAGraph": Recording, "graph": capture, "Stream": str, "device": nullcontext}
    for attribute, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, attribute, value)
    monkeypatch.setattr(graphs, "_on_one_gpu", lambda _: True)
    monkeypatch.setattr(Recording, "replays", 0)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_replayed_steps_give_the_logits_of_a_whole_pass(name, monkeypatch):
    record_graphs(monkeypatch)
    model, prompt = tiny.model(name), torch.tensor([[0, 8, 9, 10]])
    options = {"do_sample": False, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    ours = completion.generate(model, prompt, 12, **options)
    assert Recording.replays == 10
    torch.testing.assert_close(torch.cat(ours.logits), model(ours.sequences[:, :-1]).logits[0, 3:])


PADDED = {"input_ids": torch.tensor([[1, 1, 0, 8, 9], [0, 5, 6, 7, 8]]), "pad_token_id": 1}
PADDED["attention_mask"] = (PADDED["input_ids"] != 1).long()


@pytest.fixture
def models(checkpoint, monkeypatch):
    """The checkpoint as it loads with graphs, and without."""
    record_graphs(monkeypatch)
    return blrinfer.load(checkpoint, cuda_graphs=True), blrinfer.load(checkpoint)


def seeded(model, **options):
    torch.manual_seed(3)
    return model.generate(**PADDED, eos_token_id=95, repetition_penalty=3.0, **{"max_new_tokens": 9} | options)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"max_new_tokens": None, "max_length": 27},
        {"max_new_tokens": None},
    ],
)
def test_generate_replays_padded_batches_again_and_again(models, options):
    expected = seeded(models[1], **options)
    assert all(torch.equal(seeded(models[0], **options), expected) for _ in range(2))
    assert Recording.replays == 2 * (expected.shape[1] - 5 - 2)


def test_a_pipeline_streams_from_a_thread(models):
    tokenizer = tiny.tokenizer()
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    ours, plain = (transformers.pipeline("text-generation", model, tokenizer=tokenizer) for model in models)
    options = {"max_new_tokens": 9, "do_sample": False, "return_full_text": False}
    threading.Thread(target=ours, args=("w1 w2",), kwargs=options | {"streamer": streamer}).start()
    assert "".join(streamer).split() == plain("w1 w2", **options)[0]["generated_text"].split()
    assert Recording.replays == 7


def test_an_adapter_that_comes_later_is_in_the_graph(models):
    before, config = seeded(models[0]), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ours, plain = (torch.manual_seed(0) and peft.get_peft_model(model, copy.copy(config)) for model in models)
    assert torch.equal(after := seeded(ours), seeded(plain)) and not torch.equal(after, before)
    assert Recording.replays == 14


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "use_cache=False"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "dynamic"}, "cache_implementation"),
    ],
)
def test_a_call_that_cannot_be_replayed_says_why(models, options, cause):
    with pytest.warns(UserWarning, match=f"without a CUDA graph, because .*{cause}"):
        assert torch.equal(seeded(models[0], **options), seeded(models[1], **options))
    assert Recording.replays == 0


def test_experts_decode_from_a_graph_if_they_run_together(monkeypatch):
    def on_every_expert(_, x, choices, weights, activation):
        shares = (weights[..., None] * (choices[..., None] == torch.arange(3))).sum(1)
        return sum(experts._expert(number, x) * shares[:, number, None] for number in range(3))

    record_graphs(monkeypatch)
    (dense := tiny.model("qwen3-moe")).config.num_hidden_layers = 1
    del dense.model.layers[1]
    assert "dense" in graphs.obstacle(dense, 16)
    model, prompt = blrinfer.compress(dense, bits=3, **tiny.QUICK).float(), torch.tensor([[0, 8, 9, 10]])
    assert "one after another" in graphs.obstacle(model, 16)
    experts, options = model.model.layers[0].mlp.experts, {"do_sample": False, "min_new_tokens": 12}
    expected = completion.generate(model, prompt, 12, **options)
    monkeypatch.setattr(grouping, "obstacle_on", lambda *_: None)
    monkeypatch.setattr(grouping.GroupedExperts, "__call__", on_every_expert)
    assert torch.equal(completion.generate(model, prompt, 12, **options), expected) and Recording.replays == 10


def test_on_a_cpu_it_says_so(checkpoint):
    with pytest.warns(UserWarning, match="not whole on one GPU"):
        assert blrinfer.load(checkpoint, cuda_graphs=True).generate(**PADDED, max_new_tokens=2).shape == (2, 7)


def test_the_model_can_be_copied_and_is_freed_without_a_collection(checkpoint, monkeypatch):
    record_graphs(monkeypatch)
    twin = copy.deepcopy(model := blrinfer.load(checkpoint, cuda_graphs=True))
    assert torch.equal(seeded(twin), seeded(model)) and twin.generate.__self__.model is twin
    gc.disable()
    try:
        gone, model = weakref.ref(model), None
        assert gone() is None
    finally:
        gc.enable()
