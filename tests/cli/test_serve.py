"""`blrinfer serve`. Its vLLM engine runs in `tests/vllm`."""

import json
import shutil

import peft
import psutil
import pytest

import blrinfer
from blrinfer.integrations import serving
from tests import servers, tiny


def lora(folder, **options):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    peft.get_peft_model(tiny.model(), config).save_pretrained(folder)
    return folder


def test_the_openai_client_chats_and_streams_with_an_adapter_on_loopback(instruct, tmp_path):
    plain = servers.greedy_answer(model := blrinfer.load(instruct))
    expected = servers.greedy_answer(peft.PeftModel.from_pretrained(model, lora(tmp_path, r=12)))
    with servers.serving(instruct, "--adapter", tmp_path, "--", "--device", "cpu") as (client, server):
        servers.check_chat(client, instruct, expected)
        sockets = psutil.Process(server.pid).net_connections()
    assert expected != plain and {own.laddr.ip for own in sockets if own.status == "LISTEN"} == {"127.0.0.1"}


@pytest.fixture
def started(run, monkeypatch):
    """Runs the command on a machine that has vLLM or not, and a GPU or not. Gives what it starts, or its error."""

    def started(*arguments, vllm=True, gpu=True):
        commands = []
        monkeypatch.setattr("os.execve", lambda _, command, __: commands.append(command[2:]))
        monkeypatch.setattr(serving, "find_spec", lambda _: vllm or None)
        monkeypatch.setattr("torch.cuda.is_available", lambda: gpu)
        code, _, error = run("serve", *arguments)
        assert (code == 0) == bool(commands)
        return commands[0] if commands else error

    return started


def test_vllm_is_chosen_where_it_can_run_and_gets_the_flags(started, instruct):
    assert started(instruct, "--port", 81, "--", "--api-key", "k", "-tp", 2) == [
        *("vllm.entrypoints.cli.main", "serve", str(instruct), "--host", "127.0.0.1", "--port", "81"),
        *("--api-key", "k", "-tp", "2"),
    ]
    others = started(instruct, vllm=False), started(instruct, gpu=False), started(instruct, "--engine", "transformers")
    assert {command[0] for command in others} == {"blrinfer.integrations.transformers.server"}


def test_what_cannot_work_is_refused_before_an_engine_starts(started, instruct, tmp_path, monkeypatch):
    assert "vLLM is not installed" in started(instruct, "--engine", "vllm", vllm=False)
    assert "checks no API key" in started(instruct, "--", "--api-key=k", gpu=False)
    assert "has no adapter_config.json" in started(instruct, "--adapter", tmp_path)
    assert "one alpha" in started(instruct, "--adapter", lora(tmp_path, alpha_pattern={"q_proj": 2}))
    copy = shutil.copytree(instruct, tmp_path / "copy")
    (weights := copy / "model.safetensors").write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors" in started(copy)
    config = json.loads((copy / "config.json").read_text())
    config["quantization_config"]["format_version"] = 99
    (copy / "config.json").write_text(json.dumps(config))
    assert "format version 99" in started(copy)
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert "checks no API key" in started(instruct, gpu=False)
