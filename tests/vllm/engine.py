"""Score checkpoints in vLLM, one after another. Starting its processes takes far longer than a tiny model does.

`python -m tests.vllm.engine JOBS RESULTS` runs one rank; torchrun starts more. JOBS is a JSON file with the keywords of
`LLM` for each name.
"""

import gc
import json
import os
import sys
from pathlib import Path

PROMPT = [(7 * position**2 + 3) % 96 for position in range(24)]


def platform():
    """The entry point by which vLLM finds the platform."""
    return "tests.vllm.cpu_platform.PlainTorchPlatform"


def _sizes(model):
    """Return the bytes of the memory that is held by the linear layers, the experts, and the embeddings and head."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    def held(kind):
        layers = [module for module in model.modules() if isinstance(module, kind)]
        tensors = [tensor for layer in layers for tensor in (*layer.parameters(), *layer.buffers())]
        return sum({own.untyped_storage().data_ptr(): own.untyped_storage().nbytes() for own in tensors}.values())

    return {"blocks": held(LinearBase), "experts": held(RoutedExperts), "embeddings": held(VocabParallelEmbedding)}


def score(adapter=None, prompt=PROMPT, **options):
    """Return the prompt's log-probabilities and a greedy continuation's, and what this rank holds."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    small = {"max_model_len": 64, "kv_cache_memory_bytes": 2**21, "max_num_seqs": 2, "gpu_memory_utilization": 0.01}
    usual = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "seed": 0}
    launcher = {"distributed_executor_backend": "external_launcher"}
    llm = LLM(**small | usual | launcher | options, enable_lora=adapter is not None)
    # Under torchrun, vLLM's pipeline cannot score a prompt, so there a longer continuation takes its place.
    scored = {"max_tokens": 20} if "pipeline_parallel_size" in options else {"max_tokens": 4, "prompt_logprobs": 0}
    sampling = SamplingParams(temperature=0, ignore_eos=True, logprobs=0, **scored)
    lora = adapter and LoRARequest("adapter", 1, adapter)
    (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False, lora_request=lora)
    tokens = prompt + list(result.outputs[0].token_ids)
    found = [*(result.prompt_logprobs or ())[1:], *result.outputs[0].logprobs]
    logprobs = [own[token].logprob for token, own in zip(tokens[-len(found) :], found, strict=True)]
    return {"tokens": tokens, "logprobs": logprobs, **llm.apply_model(_sizes)[0]}


def main(jobs, results):
    from blrinfer import BlrinferError

    found = {}
    for name, options in json.loads(Path(jobs).read_text()).items():
        try:
            found[name] = score(**options)
        except BlrinferError as error:
            found[name] = {"error": str(error)}
        gc.collect()
    Path(results, f"{os.environ['RANK']}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
