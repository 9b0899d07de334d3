"""Decoding from a graph, on a CPU. A replay of recorded operators stands in for the CUDA graph.

As with the real one, no Python of the model runs again, so state that lives on the host goes stale and shows.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from blrinfer.models import generation, graphs
from tests import tiny


class Recording(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.just_recorded = [], True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "the step waits for the device"
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        Recording.replays += 1
        # Recording has run the step once already, which a capture does not.
        for operator, args, kwargs, result in [] if self.just_recorded else self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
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
    ours = generation.generate(model, prompt, 12, **options)
    assert Recording.replays == 10
    torch.testing.assert_close(torch.cat(ours.logits), model(ours.sequences[:, :-1]).logits[0, 3:])
