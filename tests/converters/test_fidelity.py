"""What goes in comes out: the source's class, its other tensors and files, and all of it from one revision."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import blrinfer
from blrinfer.models.checkpoint import save
from tests import tiny
from tests.architectures import tensors_in
from tests.kernels.cases import relative_error

FLAGS = ("--samples", 2, "--seq-len", 16, "--device", "cpu")
UNCHANGED = ("--keep", 1, *FLAGS)
CARRIED = {"LICENSE": "Free.", "chat_template.jinja": "{{ messages }}", "1_Pooling/config.json": "{}"}
LEFT = {"notes.env": "KEY=1", "onnx/model.onnx": "", "checkpoint-5/config.json": "{}", "optimizer.pt": ""}


@pytest.fixture
def source(dense_folder, tmp_path):
    return shutil.copytree(dense_folder, tmp_path / "source")


def rewrite(folder, tensors, **fields):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def test_other_tensors_and_files_survive_compress_export_and_a_new_save(run, source, tmp_path):
    ignored = {"mtp.head.weight": torch.randn(5, 7).bfloat16(), "counts": torch.arange(3)}
    others = ignored | {"model.norm.weight": torch.rand(64, dtype=torch.float64)}
    rewrite(source, tensors_in(source) | others)
    files = CARRIED | {"modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}])}
    for name, text in (files | LEFT).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    code, out, _ = run("compress", source, "-o", small := tmp_path / "small", "--json", *FLAGS)
    assert code == 0 and json.loads(out)["bytes"] == sum(own.nbytes for own in tensors_in(small).values())
    assert run("export", small, "-o", tmp_path / "exported")[0] == run("inspect", small, "--verify")[0] == 0
    blrinfer.load(small).save_pretrained(tmp_path / "saved")
    blrinfer.compress(source, 1, **tiny.QUICK).save_pretrained(tmp_path / "returned")
    for name, kept in {"small": others, "exported": others, "saved": ignored, "returned": ignored}.items():
        stored = tensors_in(folder := tmp_path / name)
        torch.testing.assert_close({key: stored[key] for key in kept}, kept, rtol=0, atol=0)
        assert {key: (folder / key).read_text() for key in files} == files
        assert not [key for key in LEFT if (folder / key).exists()]


def test_a_head_of_its_own_survives_a_config_that_says_tied(run, source, tmp_path):
    rewrite(source, tensors_in(source) | {"lm_head.weight": (head := torch.randn(96, 64))})
    assert run("compress", source, "-o", tmp_path / "small", *FLAGS)[0] == 0
    assert run("export", tmp_path / "small", "-o", tmp_path / "exported")[0] == 0
    small, exported = (blrinfer.load(tmp_path / name) for name in ("small", "exported"))
    assert small.lm_head.weight.equal(head) and exported.lm_head.weight.equal(head)
    assert relative_error(tiny.logits(exported), tiny.logits(small)) < 1e-4


@pytest.mark.parametrize("damage", ["lost", "changed"])
def test_nothing_is_saved_unless_it_loads_as_it_was_written(damage, run, source, tmp_path, monkeypatch):
    def damaged(_, tensors):
        norm = tensors.pop("model.norm.weight")
        return tensors | ({} if damage == "lost" else {"model.norm.weight": 2 * norm})

    monkeypatch.setattr(save, "to_stored_layout", damaged)
    code, out, err = run("compress", source, "-o", tmp_path / "out", *UNCHANGED)
    assert code == 1 and "model.norm.weight" in err and "Saved" not in out and not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["a missing tensor", "no tokenizer", "a short text", "a folder in use", "few bytes"])
def test_a_dry_run_refuses_what_the_run_would(fault, run, source, tmp_path):
    flags = {"a short text": ["--calibration", tmp_path / "text"], "few bytes": ["--max-size", "30kB"]}.get(fault, [])
    (tmp_path / "text").write_text("w1 w2")
    if fault == "a missing tensor":
        rewrite(source, {name: own for name, own in tensors_in(source).items() if "1.mlp.up" not in name})
    if fault == "no tokenizer":
        (source / "tokenizer.json").unlink()
    command = ("compress", source, "-o", tmp_path if fault == "a folder in use" else tmp_path / "out", *FLAGS, *flags)
    (dry_code, _, dry), (code, _, real) = run(*command, "--dry-run"), run(*command)
    assert dry_code == code == 1 and dry.splitlines()[-1] == real.splitlines()[-1]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Put a folder in the hub's cache as a branch of a repository, and go offline. Gives the commit."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(folder, name, branch):
        repository, commit = tmp_path / f"cache/models--{name.replace('/', '--')}", f"{len(branch):040x}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        return commit

    return put


def test_every_file_comes_from_the_revision(run, source, hub, tmp_path):
    (source / "LICENSE").write_text("old")
    commit, expected = hub(source, "owner/name", "v1"), tiny.logits(tiny.model())
    (source / "LICENSE").write_text("new")
    rewrite(source, {name: -own for name, own in tensors_in(source).items()}, rms_norm_eps=0.5)
    (source / "tokenizer.json").write_text("{cut")
    hub(source, "owner/name", "main")
    code, out, err = run("compress", "owner/name", "-o", tmp_path / "out", "--revision", "v1", "--json", *UNCHANGED)
    assert code == 0, err
    assert json.loads(out)["revision"] == commit and (tmp_path / "out/LICENSE").read_text() == "old"
    torch.testing.assert_close(tiny.logits(blrinfer.load(tmp_path / "out")), expected)
    assert "--revision is for a model on the hub" in run("compress", source, "--revision", "v1")[2]


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
def test_a_source_in_fp8_is_read_with_its_scales(name, run, tmp_path):
    config = (tiny.CONFIGS | tiny.MORE_CONFIGS)[name]()
    config.intermediate_size = 96
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(dense := tmp_path / "dense")
    tiny.tokenizer().save_pretrained(dense)
    coded, widened = tensors_in(dense), tensors_in(dense)
    for key in [key for key, own in coded.items() if ".layers." in key and own.dim() == 2 and len(own) >= 32]:
        scales = 0.01 + 0.01 * torch.rand([side // 32 for side in coded[key].shape])
        spread = torch.kron(scales, torch.ones(32, 32))
        coded |= {key: (coded[key] / spread).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        widened[key] = coded[key].float() * spread
    source = shutil.copytree(dense, tmp_path / "source")
    rewrite(source, coded, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    rewrite(dense, widened)
    check_widened(run, source, blrinfer.load(dense))


def test_a_source_in_mxfp4_is_read_with_its_scales(run, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 4, "head_dim": 8}
    config = transformers.GptOssConfig(**sizes, vocab_size=96, num_attention_heads=4, num_key_value_heads=2)
    (dense := transformers.GptOssForCausalLM(config).eval()).save_pretrained(source := tmp_path / "source")
    tiny.tokenizer().save_pretrained(source)
    tensors, levels = tensors_in(source), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -3, codes.shape[:3])
        values = torch.cat([levels, -levels])[codes] * 2.0 ** exponents[..., None]
        dense.get_parameter(key).detach().copy_(values.flatten(2).mT)
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{key}_scales"] = (exponents + 127).byte()
    rewrite(source, tensors, quantization_config={"quant_method": "mxfp4"})
    check_widened(run, source, dense)


def check_widened(run, source, dense):
    command = ("compress", source, "-o", same := source.with_name("same"), *UNCHANGED)
    for more in (["--dry-run"], []):
        code, _, err = run(*command, *more)
        assert code == 0 and "leaves out" not in err, err
    assert relative_error(tiny.logits(blrinfer.load(same)), tiny.logits(dense)) < 1e-4
    assert {own.dtype for own in tensors_in(same).values()} == {torch.float32}
    assert not [key for key in tensors_in(same) if "scale" in key]


@pytest.fixture
def tuned(source, tmp_path):
    """A model with a LoRA adapter, which is saved in the folder lora with a chat template that its base lacks."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False)
    (model := peft.get_peft_model(blrinfer.load(source), config)).save_pretrained(tmp_path / "lora")
    (tokenizer := tiny.tokenizer()).chat_template = "{{ messages }}"
    tokenizer.save_pretrained(tmp_path / "lora")
    return model.eval()


def test_an_adapter_is_merged_into_its_base(run, tuned, source, hub, tmp_path):
    code, out, err = run("compress", tmp_path / "lora", "-o", tmp_path / "same", "--json", *UNCHANGED)
    assert code == 0, err
    assert relative_error(tiny.logits(blrinfer.load(tmp_path / "same")), expected := tiny.logits(tuned)) < 1e-4
    assert json.loads(out)["source"] == str(tmp_path / "lora") and json.loads(out)["base"]["source"] == str(source)
    assert (tmp_path / "same/chat_template.jinja").exists() and not list((tmp_path / "same").glob("adapter*"))
    hub(tmp_path / "lora", "owner/lora", "main")
    small = blrinfer.compress("owner/lora", 1, factor_dtype="int8", embedding_dtype="int8", **tiny.QUICK)
    assert relative_error(tiny.logits(small), expected) < 0.1 * relative_error(tiny.logits(tiny.model()), expected)


def test_an_adapter_that_does_not_fit_is_refused_before_the_work(run, tuned, source, tmp_path):
    tensors = load_file(file := tmp_path / "lora/adapter_model.safetensors")
    save_file({name: own[:-1].clone() for name, own in tensors.items()}, file)
    code, _, err = run("compress", tmp_path / "lora", "-o", tmp_path / "out", "--dry-run", *FLAGS)
    assert code == 1 and "does not fit this model" in err
    code, _, err = run("compress", tmp_path / "lora", "-o", source, "--overwrite", *FLAGS)
    assert code == 1 and (source / "model.safetensors").exists() and "does not fit" not in err
