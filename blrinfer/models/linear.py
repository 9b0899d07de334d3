"""The compressed Linear layer, and the dense one that can run together with it."""

import sys
import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from blrinfer.compat import MoveAwareModule, own_parameters
from blrinfer.formats.weight import Weight
from blrinfer.kernels import ops
from blrinfer.kernels.dispatch import route_for
from blrinfer.kernels.plan import plan_for


class _Running(threading.local):
    call: Any = None  # the `joining.Call` of the module whose forward this thread is in, if it has joined layers


running = _Running()
on_move: WeakKeyDictionary[nn.Module, WeakMethod] = WeakKeyDictionary()  # what joins a layer again with its siblings


class Joinable(MoveAwareModule):
    """A linear layer whose output may be a part of one product with its siblings. `joining.py` arranges that."""

    def multiply(self, x: Tensor) -> Tensor:
        """Return the layer's output from its own tensors."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features] -> [..., out_features]"""
        if not is_compiling() and (call := running.call) is not None and self in call:
            return call.output(self, x)
        return self.multiply(x)

    def after_move(self) -> None:
        if self in on_move and (join := on_move[self]()) is not None:
            join()


class JoinedLinear(Joinable, nn.Linear):
    """A dense layer that reads the same input as a compressed one."""

    def multiply(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:  # the name that `nn.Linear` has for it
        return Joinable.forward(self, input)


class CompressedLinear(Joinable):
    """`x @ W.T + bias`, with W held as the stored tensors of any structure and codec, and never as a dense matrix."""

    weight: Tensor

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.layout, self.codec = weight.layout, weight.codec
        self._key = sys.intern(weight.key)  # each call looks it up, and need not compare its characters
        self.out_features, self.in_features = weight.shape
        self._names = tuple(weight.tensors)
        for name, tensor in weight.tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, tensor.is_floating_point()))
        self.bias = None if bias is None else nn.Parameter(bias)
        # Without blrinfer, transformers would fill a missing weight with random values. One of the wrong
        # shape makes it stop. Some models also read their layers' weight for its type and device.
        self.register_buffer("weight", self._tensors()[0].new_empty(0, dtype=weight.dtype))
        # Not a buffer: loaders leave those uninitialised or offload them, and kernels trust this one.
        self._table = plan_for(self._key).new_table("cpu")
        self.place_table()

    def _tensors(self) -> list[Tensor]:
        # A parametrization or FSDP leaves an attribute in place of a parameter.
        parameters = own_parameters(self)
        try:
            return [*map(parameters.__getitem__, self._names)]
        except KeyError:
            return [getattr(self, name) for name in self._names]

    @property
    def compressed_weight(self) -> Weight:
        """The weight over the layer's current parameters, which it does not copy."""
        return Weight.from_tensors(self.layout, self.codec, self._tensors())

    @property
    def key(self) -> str:
        return self._key

    @property
    def dtype(self) -> torch.dtype:
        """The type that the layer computes in."""
        return next(tensor.dtype for tensor in self._tensors() if tensor.is_floating_point())

    def kernels(self, tokens: int) -> tuple[str, ...]:
        """Return the name of the kernel that runs each stage at this token count."""
        plan, dtype = plan_for(self._key), self.dtype
        tokens = min(tokens, plan.run_length(dtype.itemsize))
        return route_for(plan, tokens, self._tensors()[0].device, dtype, self.bias is not None).names

    def place_table(self) -> None:
        """Put the kernels' table beside the factors now, so that no call has to copy it."""
        if not (factor := self._tensors()[0]).is_meta:
            self._table = self._table.to(factor.device)

    def after_move(self) -> None:
        self.place_table()
        super().after_move()

    def multiply(self, x: Tensor) -> Tensor:
        table, parameters = self._table, own_parameters(self)
        if table.device != x.device:
            table = table.to(x.device)
            if not x.is_meta:  # the factors were offloaded, and have come to the input's device for this call
                self._table = table
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401, as the attribute is slow
        return ops.linear(x, self._tensors(), bias, table, self._key)

    def extra_repr(self) -> str:
        grid = "x".join(map(str, self.layout.summary().get("grid", (1, 1))))
        keep = self.layout.values / (self.in_features * self.out_features)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, kind={self.layout.kind}, "
            f"grid={grid}, keep={keep:.3f}, storage={self.codec.name}, bias={self.bias is not None}"
        )
