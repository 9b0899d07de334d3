"""The working copy of one block, and what its layers should be, given those that have already changed."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.calibration.drift import Streams, corrected, drift_moments
from blrinfer.converters.calibration.statistics import block_statistics
from blrinfer.converters.config import Config
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.pruning import NeuronOrder
from blrinfer.converters.methods.sharding import plan_shards
from blrinfer.models.adapter import Stream
from blrinfer.models.layers import bias_of, free_parameter, set_dense, weight_of
from blrinfer.models.tracing import Wiring


class WorkingBlock:
    """`block` starts as the dense one with its MLPs sorted and pruned. `gradient` is the loss's at its output.

    The blocks and the statistics rest on the run's shelf, and each use brings what it needs to the device.
    """

    def __init__(
        self, run: Conversion, index: int, wiring: Wiring, mlps: list[NeuronOrder], streams: Streams, gradient: Stream
    ) -> None:
        self.run, self.index, self.wiring, self._mlps, self._streams = run, index, wiring, mlps, streams
        self._corrects_drift = run.config.method.correct_drift and run.config.calibrates
        dense, passes = run.adapter.block(index), (streams.dense_input, gradient)
        statistics = block_statistics(run, index, dense, wiring, passes, hessians=not self._corrects_drift)[0]
        self.fishers, self.hessians, self.rows = statistics.fishers, statistics.hessians, statistics.rows
        self.source_weights = sum(weight_of(dense.get_submodule(name)).numel() for name in wiring.names)
        self._shards = plan_shards(dense, self.groups, run.adapter.hidden_size, run.config.tensor_parallel)
        pruned = run.adapter.copy(dense := self._on(run.shelf, dense))
        for mlp in mlps:
            mlp.apply(pruned)
            mlp.apply_to(self.fishers, self.hessians)
        self.block, self._teachers = run.adapter.copy(pruned), (dense, pruned)

    @property
    def groups(self) -> list[list[str]]:
        """The layers that read one input, in the order in which they are compressed."""
        return self.wiring.experts + self.wiring.groups

    def config(self, name: str) -> Config:
        return self.run.config_for(self.rows.get(name, 0), self._shards.get(name))

    def _on(self, device: torch.device, block: nn.Module) -> nn.Module:
        return self.run.adapter.copy(block, device) if self.run.offload else block

    def without(self, names: Iterable[str]) -> nn.Module:
        """Free the weights of those layers, for which a training has its own, and return the block on the device."""
        for name in names:
            free_parameter(self.block.get_parameter(f"{name}.weight"))
        return self._on(self.run.device, self.block)

    def weight(self, name: str) -> Tensor:
        return weight_of(self.block.get_submodule(name)).to(self.run.device)

    def set_weight(self, name: str, weight: Tensor) -> None:
        set_dense(layer := self.block.get_submodule(name), weight.to(self.run.shelf), bias_of(layer))

    def targets(self, names: list[str]) -> tuple[dict[str, Tensor], Any]:
        """Return the weights that some layers of a group should have, and their Hessian if there is calibration."""
        whole, pruned = self._teachers
        targets = {name: weight_of(pruned.get_submodule(name)).to(self.run.device) for name in names}
        # The two streams send different tokens to an expert, so its drift cannot be measured.
        if not self._corrects_drift or any(names[0] in group for group in self.wiring.experts):
            return targets, self.hessians.get(names[0])
        # An MLP's last layer aims at the output of all neurons, the pruned ones too.
        teacher = pruned if any(names[0] in mlp.producers for mlp in self._mlps) else whole
        residual, damping = names == [self.wiring.residual], self.config(names[0]).method.hessian_damping
        blocks = [teacher if residual else self._on(self.run.device, teacher), self._on(self.run.device, self.block)]
        hessian, errors = drift_moments(self.run, self.index, blocks, self._streams, names, residual)
        del blocks
        return {name: corrected(own, hessian, errors.pop(name), damping) for name, own in targets.items()}, hessian

    def drop_teachers(self) -> None:
        """Free what `targets` needs, to make room for training."""
        del self._teachers

    def follow_itself(self) -> None:
        """Aim from now on at the block as it stands. After training it knows more than a linear step would."""
        self._teachers = (copy := self.run.adapter.copy(self.block)), copy
        self._streams = self._streams._replace(dense_input=self._streams.input)
