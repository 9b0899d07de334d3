"""`blrinfer chat`, and the conversation behind it."""

import io
import os
import signal

import pytest

from blrinfer.cli import chatting
from blrinfer.models.generation.chat import Conversation
from blrinfer.models.generation.prompts import chat_inputs
from tests import tiny
from tests.models.test_graphs import Recording, record_graphs

# This one keeps only the first word of an earlier answer, as templates drop a model's reasoning.
REWRITING = tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split()[0] if m.role == 'assistant' else m.content")


def converse(name, messages, template=tiny.CHAT_TEMPLATE, new_tokens=10):
    """Check each answer against one with no cache. Return the lengths of the prefills, the notices and the turns."""
    model, tokenizer, prefills, notices = tiny.model(name), tiny.tokenizer(template), [], []
    plain, model.generation_config.suppress_tokens = tiny.model(name), [0, 1, 2]
    model.get_input_embeddings().register_forward_hook(lambda _, tokens, __: prefills.append(tokens[0].shape[1]))
    varied = {"repetition_penalty": 3.0}  # or a random model would repeat one word, whatever its cache held
    conversation = Conversation(model, tokenizer, "w7", [], new_tokens, varied, notices.append)
    for message in messages:
        conversation.answer(message, (pieces := []).append)
        prompt = chat_inputs(tokenizer, [{"role": "system", "content": "w7"}, *conversation.turns[:-1]])["input_ids"]
        count = min(new_tokens, 128 - prompt.shape[1])
        expected = plain.generate(prompt, max_new_tokens=count, suppress_tokens=[0, 1, 2], use_cache=False, **varied)
        assert "".join(pieces) == tokenizer.decode(expected[0, prompt.shape[1] :]) + "\n"
    return [length for length in prefills if length > 1], notices, conversation.turns


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_a_turn_reads_only_what_is_new(name, graph, monkeypatch):
    if graph:
        record_graphs(monkeypatch)
    assert converse(name, ["w1 w2", "w3 w4 w5", "w6"])[0] == [6, 6, 4]
    assert converse(name, ["w1 w2", "w3 w4 w5", "w6"], REWRITING)[0] == [6, 5, 3]
    assert not graph or Recording.replays == 6 * 8


@pytest.mark.parametrize("graph", [False, True])
def test_a_sliding_window_goes_on_unless_the_past_changes(graph, monkeypatch):
    if graph:
        record_graphs(monkeypatch)
    assert converse("mistral", ["w1 w2", "w3", "w6"])[0] == [6, 4, 4]
    assert converse("mistral", ["w1 w2", "w3", "w6"], REWRITING)[0] == [6, 3, 14]


def test_a_full_context_forgets_the_oldest_turns_and_says_so():
    messages = [" ".join([f"w{number}"] * count) for number, count in enumerate((40, 40, 40, 120))]
    _, notices, turns = converse("gpt2", messages[:3])
    assert [turn["content"] for turn in turns[::2]] == messages[1:3]
    assert "The context of 128 tokens is full, so the oldest exchange is forgotten." in notices
    assert converse("gpt2", messages[3:])[1] == ["The answer was cut off at the end of the context."]


def test_a_template_that_wants_parts_gets_the_text():
    in_parts = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert converse("qwen2", ["w1 w2", "w3"], in_parts)[2] == converse("qwen2", ["w1 w2", "w3"])[2]


@pytest.fixture
def chat(run, instruct, monkeypatch):
    def chat(text, *flags, folder=instruct):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return run("chat", folder, "--max-new-tokens", 8, "--device", "cpu", *flags)

    return chat


def test_the_command_answers_each_line_and_remembers_until_cleared(chat, run, instruct):
    code, out, error = chat("\ufeffw1 w2\r\n\n  \nw1 w2\n/clear\nw1 w2\n/exit\nw3\n")
    first, second, third = out.splitlines()
    assert code == 0 and first == third != second and "cut off at --max-new-tokens 8" in error
    assert run("generate", instruct, "--chat", "--prompt", "w1 w2", "--max-new-tokens", 8)[1] == first + "\n"
    assert chat("w1 w2\n", "--system", "w40 w41")[1] != first + "\n"


def test_sampling_flags_act(chat):
    greedy, sampled = chat("w1\n")[1], chat("w1\n", "--temperature", 2, "--seed", 1)[1]
    assert greedy != sampled == chat("w1\n", "--temperature", 2, "--seed", 1)[1]
    for flag, value in ("--top-k", 1), ("--top-p", 0.001), ("--min-p", 1):
        assert chat("w1\n", "--temperature", 2, flag, value)[1] == greedy
    words = chat("w1\n", "--repetition-penalty", 100)[1].split()
    assert len(set(words)) == len(words) == 8


def test_ctrl_c_ends_an_answer_and_not_the_chat(chat, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    whole, write, presses = chat("w1\n")[1].split(), chatting.write, [signal.SIGINT]

    def write_and_interrupt(text):
        write(text)
        if text.strip() and presses:
            os.kill(os.getpid(), presses.pop())

    monkeypatch.setattr(chatting, "write", write_and_interrupt)
    code, out, _ = chat("w1\nw2\n")
    first, second = map(str.split, out.splitlines())
    # transformers 5.17 asks whether to stop before it streams a token, and so gives one more.
    assert code == 0 and first in (whole[:2], whole[:3]) and len(second) == 8
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_message_that_cannot_fit_is_refused_and_the_chat_goes_on(chat):
    code, out, error = chat("w5 " * 200 + "\nw1\n")
    assert code == 0 and out == chat("w1\n")[1]
    assert "this message takes 202 tokens, and the model's context is 128" in error


def test_what_cannot_work_is_refused_at_the_start(chat, checkpoint):
    for (code, out, error), cause in (
        (chat("w1\n", folder=checkpoint), "has no chat template"),
        (chat("w1\n", "--system", "w5 " * 200), "the system prompt and this message take 204 tokens"),
        (chat("w1\n", "--temperature", "inf"), "--temperature must be a finite number"),
    ):
        assert (code, out) == (1, "") and cause in error
