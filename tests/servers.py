"""Running `blrinfer serve` on loopback, and what the OpenAI client must get from either engine."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import openai
import torch

from tests import tiny

MESSAGES = [{"role": "system", "content": "w7"}, {"role": "user", "content": "w1 w2 w3"}]


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


@contextmanager
def serving(model, *flags, environment=None, key="none"):
    """Yields a client and the server's process, once the server listens."""
    port = unused_port()
    command = [sys.executable, "-m", "blrinfer", "serve", model, "--port", port, *flags]
    variables = {**(environment or os.environ), "HF_HUB_OFFLINE": "1"}
    server = subprocess.Popen(list(map(str, command)), env=variables, start_new_session=True)
    try:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=300) as client:
            for _ in range(2000):
                assert server.poll() is None, "the server ended"
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.3)
            yield client, server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@torch.no_grad()
def greedy_answer(model):
    tokenizer = tiny.tokenizer(tiny.CHAT_TEMPLATE)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    tokens = model.generate(input_ids=prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True).split()


def check_chat(client, name, expected):
    request = {"model": str(name), "messages": MESSAGES, "max_tokens": 8, "temperature": 0}
    assert client.chat.completions.create(**request).choices[0].message.content.split() == expected
    chunks = client.chat.completions.create(**request, stream=True)
    pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.delta.content]
    assert "".join(pieces).split() == expected and len(pieces) > 1
