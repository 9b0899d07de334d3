"""Moving values between the dense model's order of an MLP's neurons and the order that a checkpoint stores.

`order` is the MLP's `neuron_order`, and `neurons` its width in the dense model. Along `dim`, the values may hold the
neurons more than once, as the outputs of a layer that fuses gate and up do.
"""

from torch import Tensor


def to_stored_order(values: Tensor, order: Tensor, neurons: int, dim: int) -> Tensor:
    """Return the values of the stored neurons, in their order. Those of pruned neurons are left out.

    For a LoRA, this takes B [out, rank] of the MLP's first layers along 0, and A [rank, in] of its last along 1.
    """
    dim %= values.dim()
    return values.unflatten(dim, (-1, neurons)).index_select(dim + 1, order.to(values.device)).flatten(dim, dim + 1)


def to_dense_order(values: Tensor, order: Tensor, neurons: int, dim: int) -> Tensor:
    """Undo `to_stored_order`, with zeros for the pruned neurons."""
    dim %= values.dim()
    stored = values.unflatten(dim, (-1, len(order)))
    whole = stored.new_zeros(*stored.shape[: dim + 1], neurons, *stored.shape[dim + 2 :])
    return whole.index_copy_(dim + 1, order.to(values.device).long(), stored).flatten(dim, dim + 1)
