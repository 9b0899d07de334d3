"""Tiny random models with a tokenizer, and a text for them."""

import copy
import functools
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import blrinfer
from blrinfer.converters.context import Run
from blrinfer.distributed import SINGLE_PROCESS
from blrinfer.models.memory import HOST, memory_budget

WORDS = [f"w{number}" for number in range(93)]
_COMMON = {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
_LLAMA = {
    **_COMMON,
    "hidden_size": 64,
    "intermediate_size": 184,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_ROUTED = {"num_local_experts": 3, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_LLAMA, tie_word_embeddings=True),
    "qwen2": lambda: transformers.Qwen2Config(**_LLAMA),
    "phi3": lambda: transformers.Phi3Config(**_LLAMA, pad_token_id=None),
    "neox": lambda: transformers.GPTNeoXConfig(**_LLAMA | {"num_key_value_heads": 4}),
    "gpt2": lambda: transformers.GPT2Config(**_COMMON, n_embd=64, n_layer=2, n_head=4, n_positions=128),
}
MORE_CONFIGS = {
    "mistral": lambda: transformers.MistralConfig(**_LLAMA, sliding_window=16),
    "qwen3": lambda: transformers.Qwen3Config(**_LLAMA, head_dim=24),
    "gemma": lambda: transformers.GemmaConfig(**_LLAMA, head_dim=16),
    "gemma2": lambda: transformers.Gemma2Config(**_LLAMA, head_dim=16, sliding_window=16),
    "opt": lambda: transformers.OPTConfig(**_LLAMA, ffn_dim=184, word_embed_proj_dim=48, init_std=0.1),
    "mixtral": lambda: transformers.MixtralConfig(**_LLAMA, num_local_experts=4),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(**_LLAMA, **_ROUTED, moe_intermediate_size=48, head_dim=16),
    "qwen2-moe": lambda: transformers.Qwen2MoeConfig(
        **_LLAMA, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=48, shared_expert_intermediate_size=64
    ),
    "granite-moe": lambda: transformers.GraniteMoeConfig(**_LLAMA, **_ROUTED),
}
QUICK = {"samples": 16, "seq_len": 32, "device": "cpu", "progress": False}
RUN = Run(memory_budget(HOST), SINGLE_PROCESS, scratch=None, progress=False)


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w90', 'user': 'w91', 'assistant': 'w92'}[m.role] }} {{ m.content }} "
    "{% endfor %}{% if add_generation_prompt %}w92{% endif %}"
)


def tokenizer(chat_template=None):
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<s>", "</s>", "<unk>", *WORDS])}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )


def model(name="llama", dtype=torch.float32):
    """Its weights have falling spectra and its biases are not zero, as after training."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        built = transformers.AutoModelForCausalLM.from_config((CONFIGS | MORE_CONFIGS)[name]()).eval()
        for key, parameter in built.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(std=0.1)
            elif parameter.dim() == 2 and (".layers." in key or ".h." in key):
                left, values, right = torch.linalg.svd(parameter, full_matrices=False)
                parameter.copy_(left * (values * 0.95 ** torch.arange(len(values))) @ right)
    return built.to(dtype)


@functools.cache
def _compressed(name, dtype, structure):
    return blrinfer.compress(model(name, dtype), 0.5, structure=structure, **QUICK)


def compressed(name="llama", dtype=torch.float32, structure="auto"):
    """The model at keep 0.5. Each is converted once in a process."""
    return copy.deepcopy(_compressed(name, dtype, structure))


def text(words=2000):
    return " ".join(random.Random(0).choices(WORDS, k=words))


@torch.no_grad()
def logits(model):
    tokens = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(2))
    return model(input_ids=tokens.to(model.device)).logits.float().cpu()
