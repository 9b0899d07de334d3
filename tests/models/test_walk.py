"""Each kind of model comes out right from the command line. `models/walk.py` takes all of transformers' lists."""

import pytest

from tests.architectures import check_in_a_new_process, walk, write_data

KINDS = {
    "vision and language": [
        f"{name}ForConditionalGeneration" for name in ("Qwen3_5", "Gemma3", "Mistral3", "Qwen3VL", "SmolVLM")
    ],
    "encoders and experts": ["BertModel", "LlamaForSequenceClassification", "Llama4ForCausalLM"],
    "text to text": ["T5ForConditionalGeneration"],
    "speech": ["WhisperForConditionalGeneration", "Wav2Vec2ForCTC"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_keeps_its_class_tensors_and_files_and_shrinks(kind, tmp_path, monkeypatch):
    if kind == "speech":
        pytest.importorskip("soxr")
    monkeypatch.setattr("blrinfer.converters.tasks.encoders._MOST_TARGET_TOKENS", 8)
    data = write_data(tmp_path / "data")
    assert {name: walk(name, tmp_path, data) for name in KINDS[kind]} == dict.fromkeys(KINDS[kind])
    assert check_in_a_new_process(tmp_path) == sorted(KINDS[kind])


def test_layers_that_never_run_are_named_before_the_work_if_they_fill_the_size(tmp_path):
    refusal = walk("TrOCRForCausalLM", tmp_path, tmp_path)  # a decoder, whose attention to an encoder is idle
    assert "--bits is 4" in refusal and "encoder_attn" in refusal
