"""`blrinfer serve` with each engine, through the OpenAI client."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import peft
import psutil
import pytest
import torch

import blrinfer
from tests import servers, tiny

SMALL = ["--max-model-len=128", "--kv-cache-memory-bytes=4194304", "--gpu-memory-utilization=0.01", "--enforce-eager"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    dense = tiny.model()
    dense.config.tie_word_embeddings = False  # a random model with a tied head repeats one token
    dense.lm_head.weight = torch.nn.Parameter(dense.lm_head.weight.detach().roll(1, 1))
    compressed = blrinfer.compress(dense, 0.5, tokenizer=tiny.tokenizer(tiny.CHAT_TEMPLATE), **tiny.QUICK)
    compressed.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    config = peft.LoraConfig(r=12, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny.model(), config).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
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
        words = 200 if number % 5 == 0 else 9
        messages = [{"role": "user", "content": f"w{number % 90} " * words}]
        ask = partial(client.chat.completions.create, model=name, messages=messages, extra_body={"ignore_eos": True})
        if words == 200:
            with pytest.raises(openai.BadRequestError, match="128"):
                ask()
        elif number % 5 == 1:
            with ask(max_tokens=100, stream=True) as cancelled:
                next(cancelled)
        else:
            assert ask(max_tokens=4).usage.completion_tokens == 4

    def memory_after_a_burst():
        with ThreadPoolExecutor(200) as threads:
            list(threads.map(request, range(200)))
        root = psutil.Process(server.pid)
        return sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))

    first, *_, last = (memory_after_a_burst() for _ in range(3))
    assert last - first < 32 * 2**20
    servers.check_chat(client, name, servers.greedy_answer(blrinfer.load(model)))
