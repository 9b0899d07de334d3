"""A tiny random model of any class of transformers, and what compressing it from the command line must give.

`tests/models/test_walk.py` takes a short list through this, and `models/walk.py` all of transformers' own lists.
"""

import contextlib
import io
import json
import re
import warnings
import wave
from pathlib import Path

import numpy
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import blrinfer
from blrinfer.cli import main
from blrinfer.models.families import family_of, modality_of
from tests import processes, tiny

_MOST_PARAMETERS = 8_000_000
# By the pattern of a config's field. The first that matches counts, and only a default that is larger is replaced.
_SIZES = {
    r"(decoder_|src_|tgt_)?vocab_size(_per_layer_input)?": 96,
    r"hidden_size_per_layer_input|laurel_rank|(mamba_|ssm_)?(d_state|state_size)|(mamba_)?dt_rank|time_step_rank": 8,
    r"hidden_size|d_model|n_embd|embedding_size|(embed_|emb_|hidden_|word_embed_proj_|projection_)?dim": 64,
    r"(out|output|pooler)_hidden_size|lru_width|vision_output_dim|projector_(in|out)put_dim": 64,
    r"cross_attention_hidden_size|attention_hidden_size|embedding_dim": 64,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|n_inner|d_inner|dff|mlp_dim).*": 96,
    r"(num_)?(hidden_|encoder_|decoder_)?layers|n_layers?|depth": 2,
    r"num_(global_)?key_value_heads|num_kv_heads|kv_n_heads": 4,
    r"(num_)?(encoder_|decoder_)?(attention_)?heads|n_heads?|linear_num_(key|value)_heads": 4,
    r"(global_|v_|qk_|linear_key_|linear_value_)?head_dim|d_kv|d_head|kv_channels|attention_head_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(q|kv)_lora_rank": 32,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r"n_group|topk_group|first_k_dense_replace|n_groups|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 128,
    r"image_size": 32,
    r"patch_size": 8,
    r"(mamba_)?chunk_size": 16,
}
_UNSET = ("transformers_version", "dtype", "_name_or_path", "output_attentions")
_PER_LAYER = r".*layer_types|layers_block_type|no_rope_layers|moe_layers|.*_per_layer|activation_sparsity_pattern"
# What shrinking each field on its own gets wrong, or loses of what is special about the architecture.
_GEMMA = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_FIELDS = {
    "gemma3n_text": _GEMMA | {"intermediate_size": [96] * 4, "activation_sparsity_pattern": [0.9, 0.0] * 2},
    "gemma4_text": _GEMMA,
    "qwen2_vl_text": {"rope_parameters": _ROPE},
    "qwen2_5_vl_text": {"rope_parameters": _ROPE},
    "qwen3_vl_text": {"rope_parameters": _ROPE},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "llama4_text": {"moe_layers": [0, 1], "num_experts_per_tok": 1},
    "whisper": {"max_source_positions": 50, "begin_suppress_tokens": None},
    "wav2vec2": {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16},
    "hubert": {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16},
    **{kind: {"decoder_start_token_id": 0} for kind in ("t5", "mt5", "longt5", "switch_transformers")},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    **{kind: {"head_dim": 8} for kind in ("deepseek_v2", "deepseek_v3")},
    "swin": {"embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 2},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}


class NotTiny(Exception):
    """No tiny model of the class could be made, which says nothing of blrinfer."""


def _shrunk(config):
    """Return the fields of a config with every size small."""
    fields = {name: own for name, own in config.to_dict().items() if name not in _UNSET}
    for name, value in list(fields.items()):
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in config.sub_configs and value is not None:
            fields[name] = _shrunk(getattr(config, name))
        elif type(value) is int and (size or re.search("token_(id|index)$", name)):
            fields[name] = min(value, size) if size else value if value < 96 else 1 if "eos" in name else 2
        elif isinstance(value, list) and name == "eos_token_id":
            fields[name] = 1
        elif name in ("per_layer_config", "out_features", "out_indices", "stage_names", "attention_layers"):
            del fields[name]
        elif isinstance(value, list) and re.fullmatch(_PER_LAYER, name) and value:
            fields[name] = [value[0], next((own for own in value if own != value[0]), value[0])]
    return fields | _FIELDS.get(config.model_type, {})


def inputs_for(model):
    generator = torch.Generator().manual_seed(2)
    tokens = torch.randint(3, 96, (1, 12), generator=generator)
    batch = {"input_ids": tokens}
    if family_of(model) != "language" and modality_of(model) != "text":
        shapes = {"pixel_values": (1, 3, 32, 32), "input_values": (1, 8000), "input_features": (1, 80, 100)}
        batch = {model.main_input_name: torch.randn(shapes[model.main_input_name], generator=generator)}
    return batch | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


@torch.no_grad()
def outputs_of(model):
    return model(**inputs_for(model))[0]


def store(name, folder):
    """Save a tiny model of the class of that name, with what prepares its inputs. Return its outputs."""
    try:
        kind = getattr(transformers, name)
        config = kind.config_class.from_dict(_shrunk(kind.config_class()))
        with torch.device("meta"):
            assert kind(config).num_parameters() < _MOST_PARAMETERS, "it is too large"
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
        expected = outputs_of(model := kind.from_pretrained(folder))
        assert expected.isfinite().all()
    except Exception as error:
        raise NotTiny(repr(error)) from error
    tiny.tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("Free to all.")
    processor = {
        "pixel_values": {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}},
        "input_values": {"feature_extractor_type": "Wav2Vec2FeatureExtractor"},
        "input_features": {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1},
    }.get(model.main_input_name)
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model, expected


def write_data(folder):
    """Write a text, images and recordings to calibrate on."""
    random = numpy.random.default_rng(0)
    for name in ("image", "audio"):
        (folder / name).mkdir(parents=True)
    (folder / "text").write_text(tiny.text(600))
    for number in range(9):
        Image.fromarray(random.integers(256, size=(40, 48, 3), dtype="uint8")).save(folder / f"image/{number}.png")
        with wave.open(str(folder / f"audio/{number}.wav"), "wb") as recording:
            recording.setparams((2, 2, 22050, 0, "NONE", ""))
            recording.writeframes(random.integers(-4000, 4000, size=(11025, 2), dtype="int16").tobytes())
    return folder


def command(*arguments):
    """Run the command line in this process. Return its exit code, stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), warnings.catch_warnings(action="ignore"):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stopped:
            code = stopped.code
    return code, out.getvalue(), err.getvalue()


def tensors_in(folder):
    return {name: own for file in folder.glob("model*.safetensors") for name, own in load_file(file).items()}


def walk(name, root, data):
    """Check one class, in a folder of that name under `root`. Return why it is refused, or None if it is right."""
    dense, expected = store(name, source := root / name / "dense")
    flags = ["--samples", 4, "--device", "cpu", "--json"]
    flags += ["--seq-len", 16] * (family_of(dense) == "language" or modality_of(dense) == "text")
    flags += ["--calibration", data / (modality_of(dense) or "text")] * (family_of(dense) != "language")
    small, same, exported = (root / name / own for own in ("small", "same", "exported"))
    code, out, err = command("compress", source, "-o", small, "--bits", 4, *flags)
    if code and "--calibration" in err and family_of(dense) == "language":  # it cannot sample, and says so
        assert command("compress", source, "-o", small, "--dry-run", "--bits", 4, *flags)[0] == code
        flags += ["--calibration", data / "text"]
        code, out, err = command("compress", source, "-o", small, "--bits", 4, *flags)
    dry = command("compress", source, "-o", same, "--dry-run", "--bits", 4, *flags)
    assert dry[0] == code, f"the dry run says {dry[2][-300:]!r}, and the run {err[-300:]!r}"
    if code:
        assert "Survey" not in err and list((root / name).iterdir()) == [source], err[-400:]
        return err.splitlines()[-1].removeprefix("error: ")

    assert json.loads(out)["bits"] <= 4
    assert command("compress", source, "-o", same, "--keep", 1, *flags)[0] == 0
    assert (done := command("export", small, "-o", exported))[0] == 0, done[2]
    before = tensors_in(source)
    for folder in (small, same, exported):
        assert json.loads((folder / "config.json").read_text())["architectures"] == [name]
        for file in source.iterdir():
            if file.name not in ("config.json", "generation_config.json", "model.safetensors"):
                assert (folder / file.name).read_bytes() == file.read_bytes()
    shapes, computed = ({key: own.shape for key, own in one.items()} for one in (before, dense.state_dict()))
    # transformers leaves some tables of positions out of its files.
    shapes |= {key: shape for key, shape in computed.items() if key.endswith("embed_positions.weight")}
    assert {key: own.shape for key, own in tensors_in(exported).items()} == shapes
    after = tensors_in(small)
    for key, tensor in before.items():
        if not re.search(r"\.\d+\.", key):  # outside the blocks
            assert after[key].dtype == tensor.dtype and after[key].equal(tensor), key
    blocks = [sum(own.nbytes for key, own in one.items() if re.search(r"\.\d+\.", key)) for one in (before, after)]
    assert blocks[1] < blocks[0] and not [key for key in after if "expert" in key and after[key].dim() == 3]
    torch.testing.assert_close(outputs_of(blrinfer.load(same)), expected, rtol=1e-3, atol=1e-4)
    found = outputs_of(blrinfer.load(small))
    assert (outputs_of(blrinfer.load(exported)) - found).norm() <= 1e-3 * found.norm()
    assert (found - expected).norm() < 0.7 * expected.norm()
    torch.save(found, root / name / "outputs")
    return None


def reload_all(root):
    for file in sorted(Path(root).glob("*/outputs")):
        loaded = getattr(transformers, file.parent.name).from_pretrained(file.parent / "small")
        torch.testing.assert_close(outputs_of(loaded), torch.load(file), rtol=1e-3, atol=1e-4)
        print(file.parent.name)


def check_in_a_new_process(root):
    """Load every checkpoint that `walk` has left under `root` with transformers, and return their classes' names."""
    done = processes.python(f"import sys, {__name__} as walked; walked.reload_all(sys.argv[1])", root)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.split()
