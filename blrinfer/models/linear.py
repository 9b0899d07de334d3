"""The compressed Linear layer."""

import torch
from torch import Tensor, nn

from blrinfer.compat import MoveAwareModule
from blrinfer.formats.weight import Weight
from blrinfer.kernels import ops
from blrinfer.kernels.dispatch import route_for
from blrinfer.kernels.plan import plan_for


class CompressedLinear(MoveAwareModule):
    """`x @ W.T + bias`, with W held as the stored tensors of any structure and codec, and never as a dense matrix."""

    weight: Tensor

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.layout, self.codec, self._key = weight.layout, weight.codec, weight.key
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
        return [getattr(self, name) for name in self._names]

    @property
    def compressed_weight(self) -> Weight:
        """The weight over the layer's current parameters, which it does not copy."""
        return Weight.from_tensors(self.layout, self.codec, self._tensors())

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

    after_move = place_table

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features] -> [..., out_features]"""
        table = self._table
        if table.device != x.device:
            table = table.to(x.device)
            if not x.is_meta:  # the factors were offloaded, and have come to the input's device for this call
                self._table = table
        return ops.linear(x, self._tensors(), self.bias, table, self._key)

    def extra_repr(self) -> str:
        grid = "x".join(map(str, self.layout.summary().get("grid", (1, 1))))
        keep = self.layout.values / (self.in_features * self.out_features)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, kind={self.layout.kind}, "
            f"grid={grid}, keep={keep:.3f}, storage={self.codec.name}, bias={self.bias is not None}"
        )
