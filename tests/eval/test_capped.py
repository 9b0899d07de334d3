import gc
import weakref

import pytest
import torch

import blrinfer
from blrinfer.eval.perplexity import evaluate_within, least_bytes
from blrinfer.eval.scores import evaluate
from blrinfer.models.adapter import require_blockwise
from blrinfer.models.checkpoint import offloaded
from blrinfer.models.checkpoint.load import open_streamed
from blrinfer.models.footprint import footprint
from blrinfer.models.memory import HOST, MemoryBudget
from blrinfer.models.streaming import StreamedModel
from blrinfer.sizes import parse_size
from tests import tiny


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_block_at_a_time_scores_as_whole_models_do(name, tmp_path):
    dense, windows = tiny.model(name), torch.randint(96, (7, 40))
    tiny.compressed(name).save_pretrained(tmp_path)
    expected = evaluate(blrinfer.load(tmp_path), windows, dense)
    for spare in (0, 10**9):
        memory = MemoryBudget(HOST, least_bytes([footprint(dense, HOST)] * 2, 40) + spare)
        with open_streamed(tmp_path) as model:
            assert evaluate_within(memory, [model, StreamedModel.of(dense)], windows) == pytest.approx(
                expected, rel=1e-5
            )


@pytest.mark.parametrize("most", [1, 2**26])
def test_small_tensors_share_one_mapping_of_their_file(most, tmp_path, monkeypatch):
    (model := tiny.compressed()).save_pretrained(tmp_path)
    opened, real = [], offloaded.safe_open
    monkeypatch.setattr(offloaded, "_MOST_MAPPED", most)
    monkeypatch.setattr(offloaded, "safe_open", lambda *given: opened.append(given) or real(*given))
    monkeypatch.setattr("accelerate.utils.offload.safe_open", None)
    with open_streamed(tmp_path) as streamed:
        read, expected = streamed.block(1, HOST).state_dict(), model.model.layers[1].state_dict()
    torch.testing.assert_close(read, expected, rtol=0, atol=0)
    assert len(opened) > len(read) if most == 1 else len(opened) == 1


def test_blocks_are_let_go_as_the_next_ones_come(dense_folder, monkeypatch):
    block, alive, counts = StreamedModel.block, weakref.WeakSet(), []

    def counted(*arguments):
        alive.add(found := block(*arguments))
        counts.append(len(alive))
        return found

    monkeypatch.setattr(StreamedModel, "block", counted)
    with open_streamed(dense_folder) as model:
        assert all(parameter.is_meta for parameter in model.blocks.parameters())
        evaluate_within(MemoryBudget(HOST, 1e9), [model, model], torch.randint(96, (3, 8)))
    assert set(counts) == {1}


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_the_probe_holds_the_embeddings_once_and_leaves_none_behind(name, tmp_path, monkeypatch):
    on, alive, counts = StreamedModel.on, weakref.WeakSet(), []

    def counted(*arguments, **keywords):
        alive.add((found := on(*arguments, **keywords)).get_input_embeddings())
        counts.append(len(alive))
        return found

    tiny.model(name).save_pretrained(tmp_path)
    monkeypatch.setattr(StreamedModel, "on", counted)
    with open_streamed(tmp_path) as model:
        gc.disable()
        try:
            require_blockwise(model, HOST)
            assert set(counts) == {1} and not alive
        finally:
            gc.enable()


def test_sizes():
    assert [parse_size(size, "") for size in ("8GB", "1.5 gib", "300mb", 7)] == [8 * 10**9, 3 * 2**29, 3 * 10**8, 7]
    for size in ("8", "-1GB", "0GB", "GB", 0, 1.5):
        with pytest.raises(blrinfer.BlrinferError, match="--cap takes a size"):
            parse_size(size, "--cap")
