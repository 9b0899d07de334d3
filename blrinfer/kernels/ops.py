"""`x @ W.T + bias` for a weight of any structure and codec, as one torch operator with a gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from math import gcd, prod
from operator import is_
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from blrinfer.compat import allocator_of, current_cuda_device, guard_of
from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.rotated import rotate
from blrinfer.kernels import reference
from blrinfer.kernels.backends import backend_setting
from blrinfer.kernels.blast import layer as blast
from blrinfer.kernels.dispatch import Route, decoded_factors, route_for
from blrinfer.kernels.launch import vector_ready
from blrinfer.kernels.plan import RUN_TOKENS, Plan, plan_for
from blrinfer.kernels.replay import Replay

_GRADIENTS: dict[type, Any] = {BlastLayout: blast.gradients}  # for structures that have no stages in a plan
_address = Tensor.data_ptr


class _Shortcut(NamedTuple):
    """What a call must share with the last replayed one to go straight to its replay. It holds no tensor."""

    shape: torch.Size  # of the input
    backend: object
    device: int  # the index of the GPU, or -1
    alike: Callable[..., bool]  # takes the input, the table, the stored tensors and any bias
    new_output: Callable[[], Tensor]
    replay: ref[Replay]  # which its route may replace


_shortcuts: dict[tuple[str, bool], _Shortcut] = {}  # by the weight's key, and whether there is no bias


def _checked(plan: Plan, x: Tensor, tensors: list[Tensor], bias: Tensor | None, table: Tensor) -> list[Any]:
    """Return the tensors and then the bias as kernels need them. Those follow the table, and look at no size."""
    device, dtype, ready = x.device, x.dtype, list[Any]()
    for tensor, (floating, size) in zip((*tensors, bias), plan.sizes, strict=True):
        if tensor is not None and (tensor.device != device or (floating and tensor.dtype is not dtype)):
            raise BlrinferError(f"the input is {dtype} on {device}, the layer {tensor.dtype} on {tensor.device}")
        if tensor is not None and (count := tensor.numel() if floating else tensor.nbytes) != size:
            unit = "values" if floating else "bytes of codes"
            raise BlrinferError(f"the layer has a tensor of {count} {unit} where its ranks need {size}")
        ready.append(None if tensor is None else vector_ready(tensor))
    if table.device != device or table.numel() != len(plan.table):
        found = f"{table.numel()} entries on {table.device}"
        raise BlrinferError(f"the kernel metadata has {found}; this layer needs {len(plan.table)} on {device}")
    return ready


def _forms(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    """Return all that `_checked` looks at, but for addresses. Tensors of the forms of checked ones need no check."""
    return [(own.nbytes, own.dtype, own.device, own.is_contiguous()) for own in tensors]


def _call(plan: Plan, route: Route, x: Tensor, y: Tensor, tokens: int, ready: list[Any], table: Tensor) -> None:
    # Each call has its own intermediates from torch's allocator, so threads and streams share nothing.
    buffers = x, *[x.new_empty(tokens, width) for width in route.intermediates], y
    route.run(buffers, plan.by_factor(ready[:-1]) if plan.encoded else ready[:-1], ready[-1], table)


def _run_rows(key: str, x: Tensor, y: Tensor, tensors: list[Tensor], bias: Tensor | None, table: Tensor) -> None:
    """Fill y from x. Both are contiguous, and have no more tokens than one run."""
    plan, tokens, backend = plan_for(key), prod(x.shape[:-1]), backend_setting()
    route = route_for(plan, tokens, x.device, x.dtype, bias is not None)
    given = [x, table, *tensors, y] if bias is None else [x, table, *tensors, bias, y]
    count, forms, replay = route.replayer.latest
    if count == tokens and forms == _forms(given[1:-1]) and gcd(16, *(addresses := [*map(_address, given)])) == 16:
        if new_output := allocator_of(y):
            weak = ref(replay, partial(_shortcuts.pop, name := (key, bias is None)))
            _shortcuts[name] = _Shortcut(x.shape, backend, x.get_device(), guard_of(given[:-1]), new_output, weak)
        replay(given, addresses)
        return
    ready = _checked(plan, x, tensors, bias, table)
    if route.replayer.is_due(tokens) and all(map(is_, ready, given[2:-1])):  # none has had to be copied
        call = partial(_call, plan, route, x, y, tokens, ready, table)
        route.replayer.record(tokens, _forms(given[1:-1]), given, call)
    else:
        _call(plan, route, x, y, tokens, ready, table)


def _run(x: Tensor, tensors: list[Tensor], bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    # Without a CUDA graph, a short input waits for this function. So a call like the last one looks nothing else up.
    if shortcut := _shortcuts.get((key, bias is None)):
        shape, backend, device, alike, new_output, weak = shortcut
        if x.shape == shape and backend == backend_setting() and (device < 0 or device == current_cuda_device()):
            given = [x, table, *tensors] if bias is None else [x, table, *tensors, bias]
            if gcd(16, *(addresses := [*map(_address, given)])) == 16 and alike(*given) and (replay := weak()):
                given.append(y := new_output())
                addresses.append(_address(y))
                replay(given, addresses)
                return y
    if x.is_cuda and x.get_device() != current_cuda_device():
        with torch.cuda.device(x.device):
            return _run(x, tensors, bias, table, key)
    plan, (*leading, width) = plan_for(key), x.shape
    out_features, in_features = plan.shape
    if width != in_features:
        raise BlrinferError(f"the input has {width} features, and the layer takes {in_features}")
    x, y, tokens = vector_ready(x), x.new_empty(*leading, out_features), prod(leading)
    if tokens > RUN_TOKENS and tokens > (length := plan.run_length(x.itemsize)):
        for rows, out in zip(x.view(tokens, -1).split(length), y.view(tokens, -1).split(length), strict=True):
            _run_rows(key, rows, out, tensors, bias, table)
    elif tokens:
        _run_rows(key, x, y, tensors, bias, table)
    else:
        _checked(plan, x, tensors, bias, table)
    return y


_operator = torch.library.custom_op("blrinfer::linear", _run, mutates_args=())


@_operator.register_fake
def _output_like(x: Tensor, tensors: list[Tensor], bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], plan_for(key).shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[1])
    ctx.key = inputs[-1]


def _backward(
    ctx: Any, grad: Tensor, needs: Sequence[Any] | None = None, table: Tensor | None = None, saved: Any = None
) -> tuple[Any, ...]:
    """Return the gradients. Factors are decoded and intermediates computed again, since they can be large to keep.

    `saved` has the input and the tensors. Only their gradients read the input, so without those it may be None.
    """
    (x, *tensors), plan = saved or ctx.saved_tensors, plan_for(ctx.key)
    for_x, for_tensors, for_bias = needs or ctx.needs_input_grad[:3]
    (*leading, outputs), inputs = grad.shape, plan.shape[1]
    rows: Any = None if x is None else x.reshape(-1, inputs)
    grad = grad.reshape(-1, outputs)
    if plan.rotation:
        (*tensors, scales), (*for_tensors, for_scales) = tensors, for_tensors
        rotated = rotate(rows * scales, plan.rotation) if any(for_tensors) else rows  # only those gradients read it
        x_grad, grads = _gradients(plan, rotated, tensors, grad, for_x or for_scales, for_tensors, table)
        if for_x or for_scales:
            x_grad = rotate(x_grad, plan.rotation)
        grads.append((x_grad * rows).sum(0) if for_scales else None)
        x_grad = x_grad * scales if for_x else None
    else:
        x_grad, grads = _gradients(plan, rows, tensors, grad, for_x, for_tensors, table)
    return x_grad.reshape(*leading, inputs) if for_x else None, grads, grad.sum(0) if for_bias else None, None, None


def _gradients(
    plan: Plan,
    x: Tensor,
    tensors: list[Tensor],
    grad: Tensor,
    for_x: bool,
    for_tensors: Sequence[bool],
    table: Tensor | None,
) -> tuple[Any, list[Tensor | None]]:
    """Return the gradients of the stages' input [tokens, in] and of the coded factors' tensors.

    With the layer's `table`, factors that are frozen, as under a LoRA adapter, are decoded by the kernels.
    """
    factors, wanted = tensors, for_tensors
    if plan.encoded and table is not None and not any(for_tensors):
        wanted = [False] * len(factors := decoded_factors(plan, tensors, table, grad.dtype))
    elif plan.encoded:
        with torch.enable_grad():
            # A view takes the gradient in place of a parameter, whose hooks would otherwise run twice.
            tensors = [t.view_as(t) if own else t.detach() for t, own in zip(tensors, for_tensors, strict=True)]
            coded = zip(plan.codecs, plan.by_factor(tensors), plan.factor_shapes, strict=False)
            factors = [codec.decode(stored, shape) for codec, stored, shape in coded]
        wanted = [factor.requires_grad for factor in factors]
    gradients = _GRADIENTS.get(type(plan.layout), reference.gradients)
    x_grad, grads = gradients(plan, x, factors, grad, for_x, wanted)
    if plan.encoded:
        outputs, leaves = list(compress(factors, wanted)), list(compress(tensors, for_tensors))
        chained = partial(torch.autograd.grad, create_graph=torch.is_grad_enabled())
        found = iter(chained(outputs, leaves, list(compress(grads, wanted))) if leaves else ())
        grads = [next(found) if own else None for own in for_tensors]
    return x_grad, grads


_operator.register_autograd(_backward, setup_context=_save)


class _Eager(torch.autograd.Function):
    """The operator and its gradient outside a trace. Torch's own wrappers take long over the list of tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, table: Tensor, key: str, *tensors: Tensor) -> Tensor:
        ctx.key, ctx.table, ctx.frozen = key, table, None
        # Frozen parameters stay anyway, and gradient checkpointing would run three hooks for each that is saved.
        if all(isinstance(own, nn.Parameter) and not own.requires_grad for own in tensors):
            ctx.frozen = None, *tensors
        else:
            ctx.save_for_backward(x, *tensors)
        return _run(x, list(tensors), bias, table, key)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        for_x, for_bias, _, _, *for_tensors = ctx.needs_input_grad
        x_grad, grads, *others = _backward(ctx, grad, (for_x, for_tensors, for_bias), ctx.table, ctx.frozen)
        return x_grad, *others, *grads


def linear(x: Tensor, tensors: list[Tensor], bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    """Multiply x [..., in] by the weight that has these `tensors` and this `key`. `table` is its plan's."""
    kind = "cuda" if x.is_cuda else x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        tensors = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]
    if torch.compiler.is_compiling() or type(x) is not Tensor or kind == "meta":
        return _operator(x, tensors, bias, table, key)
    if torch.is_grad_enabled():
        return _Eager.apply(x, bias, table, key, *tensors)
    # With nothing to record or trace, torch's dispatcher would only add to the host time of a decode step.
    return _run(x, tensors, bias, table, key)
