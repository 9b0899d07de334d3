"""A vision-language model keeps its processor, calibrates on images if it is given some, and describes one."""

import io
import json

import pytest
import torch
import transformers
from PIL import Image

import blrinfer
from blrinfer.models.checkpoint.load import load_processor
from blrinfer.models.generation.prompts import image_prompt
from blrinfer.models.layers import compressed_layers
from tests import tiny
from tests.architectures import write_data

FLAGS = ("--samples", 4, "--seq-len", 16, "--device", "cpu")
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}w9"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_data(tmp_path_factory.mktemp("llava"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=8), tiny.CONFIGS["qwen2"]()
    text.vocab_size, text.max_position_embeddings = 97, 256
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=96, vision_feature_layer=-1
    )
    torch.manual_seed(0)
    (model := transformers.LlavaForConditionalGeneration(config)).generation_config.suppress_tokens = [1, 96]
    model.save_pretrained(folder / "dense")
    (tokenizer := tiny.tokenizer()).add_special_tokens({"additional_special_tokens": ["<image>"]})
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(pictures, tokenizer, chat_template=TEMPLATE, **options).save_pretrained(
        folder / "dense"
    )
    return folder


@pytest.fixture(autouse=True)
def short_captions(monkeypatch):
    monkeypatch.setattr("blrinfer.converters.tasks.language._CAPTION_TOKENS", 8)


@pytest.mark.parametrize("towers", [False, True])
def test_it_calibrates_on_images_and_describes_one(towers, run, folder, tmp_path):
    command = ("compress", folder / "dense", "-o", tmp_path, "--images", folder / "image", *["--towers"] * towers)
    assert run(*command, "--dry-run", *FLAGS)[0] == 0
    code, out, err = run(*command, "--json", *FLAGS)
    assert code == 0, err
    assert json.loads(out)["calibration_images"] == 4 and json.loads(out)["held_out_captions"]["kl_divergence"] > 0
    model, processor = blrinfer.load(tmp_path), load_processor(tmp_path)
    assert compressed_layers(model.model.language_model) and bool(compressed_layers(model.model.vision_tower)) == towers
    inputs = image_prompt(processor, "w1 w2", [Image.open(picture := folder / "image/0.png")])
    tokens = model.generate(**inputs, max_new_tokens=9, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    code, out, err = run("generate", tmp_path, "--image", picture, "--prompt", "w1 w2", "--max-new-tokens", 9)
    assert code == 0 and out.split() == processor.decode(tokens, skip_special_tokens=True).split() != [], err


def test_a_chat_sees_its_image_in_every_turn(run, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\nw3\n"))
    flags = ("--image", picture := folder / "image/0.png", "--max-new-tokens", 5, "--device", "cpu")
    code, out, err = run("chat", folder / "dense", *flags)
    assert code == 0, err
    model, processor = blrinfer.load(folder / "dense"), load_processor(folder / "dense")
    first, second = out.splitlines()
    for text, answer in ("w1 w2", first), (f"w1 w2 {first} w3", second):
        inputs = image_prompt(processor, text, [Image.open(picture)])
        tokens = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, -5:]
        assert answer.split() == processor.decode(tokens, skip_special_tokens=True).split() != []


def test_images_are_refused_where_they_have_no_use(run, folder, dense_folder, tmp_path):
    def refusal(*arguments):
        code, _, err = run(*arguments)
        assert code == 1
        return err

    prompt, output = ("--prompt", "w1", "--image"), ("-o", tmp_path / "out", *FLAGS)
    assert "takes no images" in refusal("generate", dense_folder, *prompt, folder / "image/0.png")
    assert "cannot read" in refusal("generate", folder / "dense", *prompt, folder / "text")
    assert "takes no images" in refusal("compress", dense_folder, "--images", folder / "image", *output)
    assert "--towers needs --images" in refusal("compress", folder / "dense", "--towers", *output)
