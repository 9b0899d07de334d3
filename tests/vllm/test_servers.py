"""`blrinfer serve` with each engine, through the OpenAI client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import psutil
import pytest

import blrinfer
from tests import servers, tiny

SMALL = ["--max-model-len=128", "--kv-cache-memory-bytes=4194304", "--gpu-memory-utilization=0.01", "--enforce-eager"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    blrinfer.compress(
        tiny.model("qwen2"), 0.5, tokenizer=tiny.tokenizer(tiny.CHAT_TEMPLATE), **tiny.QUICK
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    config = peft.LoraConfig(r=12, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny.model("qwen2"), config).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture(scope="module")
def vllm(model, adapter, environment):
    flags = ["--engine", "vllm", "--adapter", adapter, "--", "--api-key", "secret", "--dtype", "float32", *SMALL]
    with servers.serving(model, *flags, environment=environment, key="secret") as started:
        yield started


def test_transformers_chats_and_streams(model):
    with servers.serving(model, "--", "--device", "cpu") as (client, _):
        servers.check_chat(client, model, servers.greedy_answer(blrinfer.load(model)))


def test_vllm_chats_and_streams_with_the_adapter_and_without(model, adapter, vllm):
    plain = servers.greedy_answer(loaded := blrinfer.load(model))
    adapted = servers.greedy_answer(peft.PeftModel.from_pretrained(loaded, adapter))
    assert plain != adapted
    servers.check_chat(vllm[0], model, adapted)
    servers.check_chat(vllm[0], f"{model}-base", plain)


def test_vllm_wants_its_key(vllm):
    with pytest.raises(openai.AuthenticationError):
        vllm[0].with_options(api_key="wrong").models.list()


def test_200_requests_at_once_leave_vllm_answering_and_its_memory_level(model, vllm):
    (client, server), name = vllm, f"{model}-base"

    def request(number):
        options = {"model": name, "prompt": [3 + number % 90] * 9, "extra_body": {"ignore_eos": True}}
        if number % 5 == 0:
            with pytest.raises(openai.BadRequestError, match="128"):
                client.completions.create(**options | {"prompt": [3] * 200})
        elif number % 5 == 1:
            with client.completions.create(**options, max_tokens=100, stream=True) as cancelled:
                next(cancelled)
        else:
            assert client.completions.create(**options, max_tokens=4).usage.completion_tokens == 4

    def memory_after_a_burst():
        with ThreadPoolExecutor(200) as threads:
            list(threads.map(request, range(200)))
        root = psutil.Process(server.pid)
        return sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))

    first, *_, last = (memory_after_a_burst() for _ in range(3))
    print(f"resident memory: {first / 2**20:.0f} MiB, then {last / 2**20:.0f} MiB")
    assert last - first < 32 * 2**20
    servers.check_chat(client, name, servers.greedy_answer(blrinfer.load(model)))
