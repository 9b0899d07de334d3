"""Every use of a private or internal name of torch, Triton, accelerate and transformers.

A release of one of them may change any of these, so each has a test in `tests/test_compat.py`. Only torch is imported
here at once: Triton may be absent, and transformers imports this module while it is itself being imported.
"""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _all_modules

# Each decode step calls these for every layer, so they are torch's C functions with no Python around them.
# A build of torch without CUDA has neither.
current_cuda_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# Bytes for a stream from the caching allocator of the current device, with no tensor around them, and their return.
allocate_raw: Callable[[int, int], int] = getattr(
    torch._C, "_cuda_cudaCachingAllocator_raw_alloc", torch.cuda.caching_allocator_alloc
)
free_raw: Callable[[int], None] = getattr(
    torch._C, "_cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete
)
_guards: Any = torch._C._dynamo.guards  # what the code of `torch.compile` calls between its kernels


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a function that says whether its arguments have these tensors' classes, types, devices, sizes and strides.

    It holds no tensor, and also fails under other modes of torch's dispatcher. It takes no sparse or nested one.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator_of(like: Tensor) -> Callable[[], Tensor] | None:
    """Return a function that allocates such a tensor without torch's dispatcher, on the CPU or the current GPU.

    Return None on other devices, and under a mode of the dispatcher, which has to see each allocation.
    """
    if not (like.is_cuda or like.is_cpu) or torch._C._len_torch_dispatch_stack():
        return None
    empty = _guards._empty_strided_cuda if like.is_cuda else _guards._empty_strided_cpu
    return partial(empty, tuple(like.shape), like.stride(), like.dtype)


def variable_reader(name: str) -> Callable[[], object]:
    """Return a function whose result changes with an environment variable. `os.environ.get` is slow if it is unset."""
    environment: Any = os.environ
    return partial(environment._data.get, environment.encodekey(name))


def launch_compiled(kernel: Any, grid: tuple[int, int], stream: int, *args: Any) -> None:
    """Launch a compiled Triton kernel without the argument binder or profiler hooks. `args` includes its constants."""
    kernel.run(*grid, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *args)


def argument_types(kernel: Any) -> list[tuple[bool, Any]]:
    """Return for each argument of a compiled kernel whether it is a pointer, and its metadata if it is a descriptor."""
    metadata, names = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ()), kernel.src.signature.values()
    return [(name.startswith("*"), next(metadata) if name.startswith("tensordesc") else None) for name in names]


def tensor_map(descriptor: Any, metadata: Any) -> list[Any]:
    """Return the arguments that Triton's C launcher takes for a descriptor: TMA's tensor map, the shape and strides."""
    from triton.backends.nvidia.driver import make_tensordesc_arg as make

    return make(descriptor, metadata, *[None] * (make.__code__.co_argcount - 2))  # it has a third after Triton 3.6


def driver_call(kernel: Any, grid: tuple[int, int], stream: Any, args: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Return the C function that `launch_compiled` ends in, and its arguments. Descriptors come as by `tensor_map`.

    After Triton 3.6 the kernel's own follow as one tuple, which is then returned apart.
    """
    spy, seen, function = copy.copy(kernel.run), list[Any](), kernel.run.launch
    spy.launch = lambda *given: seen.extend(given)
    spy(*grid, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *args)
    if not inspect.isbuiltin(function):  # it is wrapped in the code that expands descriptors
        function = inspect.getclosurevars(function).nonlocals["launcher"]
    return (function, seen[:-1], seen[-1]) if type(seen[-1]) is tuple else (function, seen, None)


def build_with_triton(name: str, source: str) -> Any:
    """Return a Python module built from C as Triton builds its launcher: with its compiler, and through its cache."""
    from triton.runtime.build import compile_module_from_src

    return compile_module_from_src(source, name)


def shared_reinterpret() -> Any:
    """Return Gluon's method that views shared memory as another type, shape and layout. It is private in Triton 3.6."""
    from triton.experimental.gluon.language import shared_memory_descriptor

    return getattr(shared_memory_descriptor, "reinterpret", None) or shared_memory_descriptor._reinterpret


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 instructions for bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()


def empty_pinned_cache() -> None:
    """Free the pinned host memory that torch's CUDA allocator has cached."""
    torch._C._host_emptyCache()


def set_expandable_segments(on: bool) -> None:
    """Switch the CUDA allocator's expandable segments on or off for later allocations."""
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{on}")


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    """Return a context in which `torch.compile` may compile one function this many times."""
    return torch._dynamo.config.patch(recompile_limit=limit)


def uncompiled(model: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or the argument if it is not such a wrapper."""
    return getattr(model, "_orig_mod", model)


def without_parameters(module: nn.Module) -> nn.Module:
    """Return a shallow copy of a module that has none of its direct parameters."""
    shell = copy.copy(module)
    shell._parameters = {}
    return shell


def with_children(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    """Return a shallow copy of a module, with these in place of its children of the same names."""
    shell = copy.copy(module)
    shell._modules = module._modules | children
    return shell


def own_modules(module: nn.Module) -> dict[str, Any]:
    """Return the dictionary that holds a module's children, which is the quickest way to walk hundreds of them."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the dictionary that holds a module's parameters. Reading one as an attribute takes ten times as long."""
    return module._parameters


def has_hooks(modules: Iterable[nn.Module], after_too: bool) -> bool:
    """Return whether a hook runs before the forward of any of the modules, or with `after_too` after it."""
    for module in modules:
        if module._forward_pre_hooks or (after_too and module._forward_hooks):
            return True
    return bool(_all_modules._global_forward_pre_hooks or (after_too and _all_modules._global_forward_hooks))


def version_of(tensor: Tensor) -> int | None:
    """Return the count of a tensor's changes in place, or None if it was made in inference mode, which keeps none."""
    return None if tensor.is_inference() else tensor._version


counted_version: Callable[[Tensor], int] = attrgetter("_version")  # `version_of` a tensor that is known to have one


class MoveAwareModule(nn.Module):
    """A module that is told when `to`, `cuda`, `half` or the like has converted its tensors."""

    def after_move(self) -> None:
        """Bring along any tensor that is neither a parameter nor a buffer."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.after_move()
        return self


def disable_fused_encoder(model: nn.Module) -> None:
    """Make torch's `TransformerEncoder` call its linear layers. In inference it passes their weights to one kernel."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def offloaded_weights(model: nn.Module, wrap: Callable[[Any], Any]) -> Any:
    """Wrap accelerate's lazy mapping from name to tensor, for a model with weights on disk, and return the wrapper.

    The model's hooks read through it from then on. The mapping's `index` lists the weights on disk.
    """
    from accelerate.utils import has_offloaded_params

    offloaded: list[Any] = list(filter(has_offloaded_params, model.modules()))
    wrapper = wrap(offloaded[0]._hf_hook.weights_map.dataset)
    for module in offloaded:
        module._hf_hook.weights_map.dataset = wrapper
    return wrapper


def attention_implementation(config: Any) -> str | None:
    """Return the name of the attention function that a transformers model calls, such as "sdpa"."""
    return getattr(config, "_attn_implementation", None)


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    """Make a transformers model call the attention function registered under `name`, within the context."""
    earlier, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = earlier


def read_weight_file(file: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors or `.bin` file as transformers reads them: mapped, and with no code run."""
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(file)


def can_compile_fullgraph(model: Any) -> bool:
    """Return whether transformers declares that the model's forward has no branches on tensor values."""
    return model._can_compile_fullgraph


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Apply the gated activation of transformers' stacked experts: [tokens, 2 * neurons] -> [tokens, neurons]."""
    return experts._apply_gate(gate_and_up)


def has_plain_gate(experts: Any) -> bool:
    """Return whether transformers' stacked experts multiply `act_fn` of the gate by the other half, and no more."""
    from transformers.integrations.moe import _default_apply_gate

    return getattr(type(experts), "_apply_gate", None) is _default_apply_gate


def after_expert(experts: Any, output: Tensor, number: int) -> Tensor:
    """Apply the norm that some of transformers' stacked experts put after each one, to its output [tokens, hidden]."""
    if not getattr(experts, "has_post_expert_norm", False):
        return output
    return experts._apply_post_expert_norm(output, torch.full((len(output),), number, device=output.device))


def forget_loading(model: Any) -> None:
    """Make a model save in its architecture's usual layout. Some releases would quantize a widened one again."""
    vars(model).pop("_weight_conversions", None)


def to_stored_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a model's tensors under the names and in the shapes that transformers would save."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def save_remote_code(model: Any, folder: Path, config: Any) -> None:
    """If the model's class is remote code, copy its source to the folder and name it in the config's `auto_map`."""
    from transformers.dynamic_module_utils import custom_object_save

    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
