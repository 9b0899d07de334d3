"""A vLLM platform on which the makers' CUDA wheel runs without a GPU. Plain torch stands in for its CPU extension."""

import torch
from vllm.platforms.cpu import CpuPlatform

_EXTENSION = torch.library.Library("_C", "FRAGMENT")
_EXTENSION.define("init_cpu_memory_env(int[] nodes) -> ()")
_EXTENSION.define(
    "compute_slot_mapping_kernel_impl(Tensor starts, Tensor at, Tensor table, Tensor(a!) out, int size) -> ()"
)
for _name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"):
    _EXTENSION.define(f"{_name}(Tensor(a!) out, Tensor x) -> ()")  # which layers look up, and then do not call


def _map_slots(starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


_EXTENSION.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_EXTENSION.impl("compute_slot_mapping_kernel_impl", _map_slots, "CompositeExplicitAutograd")


def _topk_softmax(weights, ids, _, logits, renormalize, *__, **___):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def _write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, block size, head size]."""
    (tokens,) = torch.where(slots >= 0)
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[tokens] // cache.shape[2], :, slots[tokens] % cache.shape[2]] = new[tokens]


def _attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["causal"] and options["alibi_slopes"] is None and not options["softcap"]
    for blocks, length, start, stop in zip(block_table, seq_lens, query_start_loc, query_start_loc[1:], strict=False):
        places = torch.arange(length)
        keys, values = (
            cache[blocks[places // cache.shape[2]].long(), :, places % cache.shape[2]].transpose(0, 1)
            for cache in (key_cache, value_cache)
        )
        visible = places <= places[length - (stop - start) :, None]
        queries = query[start:stop].transpose(0, 1)
        found = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:stop] = found.transpose(0, 1)


class PlainTorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There is no extension to import."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        from vllm import _custom_ops

        _custom_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
        _custom_ops.cpu_attn_reshape_and_cache, _custom_ops.cpu_attention_with_kv_cache = _write_cache, _attention
        _custom_ops.topk_softmax = _topk_softmax
        return super().get_attn_backend_cls(*args, **kwargs)
