"""The scales of trellis-coded layers as trainable parameters. The codes stay as they are."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from blrinfer.converters.methods.ldlq import distortion
from blrinfer.converters.training.loop import Trainable
from blrinfer.formats.trellis import Trellis
from blrinfer.formats.weight import Weight


def in_float32(weight: Weight) -> Tensor:
    """Return the matrix, without the rounding of its factors to the model's type."""
    tensors = [own.float() if own.is_floating_point() else own for own in weight.tensors.values()]
    return Weight.from_tensors(weight.layout, weight.codec, tensors).to_dense()


def _relative_error(weight: Weight) -> float:
    assert isinstance(weight.codec, Trellis)
    rates = [bits for row in weight.codec.bits for bits in row]
    return (sum(map(distortion, rates)) / len(rates)) ** 0.5


class TrainableScales(Trainable):
    """A gain for each output and input. A change of 1 moves it by `unit` times the code's relative error."""

    def __init__(self, weights: Mapping[str, Weight], unit: float = 1.0) -> None:
        super().__init__()
        self.weights, self._starts = weights, {name: in_float32(own) for name, own in weights.items()}
        self._units = {name: unit * _relative_error(own) for name, own in weights.items()}
        sharing: dict[tuple[float, ...], list[str]] = {}  # layers that share their input scales go on doing so
        for name, own in weights.items():
            sharing.setdefault(tuple(own.tensors["input_scales"].tolist()), []).append(name)
        self._groups = list(sharing.values())
        self.outputs = nn.ParameterList(torch.zeros_like(own[:, 0]) for own in self._starts.values())
        self.inputs = nn.ParameterList(torch.zeros_like(self._starts[group[0]][0]) for group in self._groups)

    def _gains(self) -> dict[str, tuple[Tensor, Tensor]]:
        outputs, gains = dict(zip(self.weights, self.outputs, strict=True)), dict[str, tuple[Tensor, Tensor]]()
        for group, change in zip(self._groups, self.inputs, strict=True):
            shared = (change * min(self._units[name] for name in group)).exp()
            gains |= {name: ((outputs[name] * self._units[name]).exp(), shared) for name in group}
        return gains

    def forward(self) -> dict[str, Tensor]:
        return {name: self._starts[name] * torch.outer(*gains) for name, gains in self._gains().items()}

    @torch.no_grad()
    def write_back(self) -> None:
        for name, gains in self._gains().items():
            for key, gain in zip(("outer_scales", "input_scales"), gains, strict=True):
                self.weights[name].tensors[key].mul_(gain)
