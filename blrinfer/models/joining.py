"""Running the layers that read one input, such as q, k and v, as one product.

The members stay the modules that they were, and their tensors become views of one stacked weight. Within a call of
their parent, the first to be called computes the outputs of all, and each of the others takes its own. A member runs
alone whenever that might differ or would not pay.
"""

import copy
import math
import operator
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakMethod, ref

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.dlpack import from_dlpack, to_dlpack

from blrinfer.compat import counted_version, has_hooks, own_parameters
from blrinfer.formats.layout import DenseLayout
from blrinfer.formats.weight import Weight
from blrinfer.kernels import ops
from blrinfer.kernels.plan import plan_for
from blrinfer.models.linear import CompressedLinear, JoinedLinear, on_move, running
from blrinfer.models.siblings import sharing_layers

# The members' outputs are slices of one tensor, which a GPU reads more slowly, or copies of those. Beyond this many
# values that outweighs the launches that it saves, and a long prompt's peak of memory would rise.
MOST_OUTPUTS = 2**25
_VECTOR_BYTES = 16  # kernels need each member's tensors to start at a multiple of this

Model = TypeVar("Model", bound=nn.Module)


def _weight(layer: Any) -> Weight:
    if isinstance(layer, CompressedLinear):
        return layer.compressed_weight
    return Weight.encode(DenseLayout(*layer.weight.shape), [layer.weight])


def _move_into(whole: Tensor, parts: Sequence[tuple[Tensor | None, int]]) -> None:
    """Make each parameter use its count of the values of `whole`, which already has a copy of it.

    A part that has gone through DLPack has a storage object of its own. Otherwise libraries that save a model would
    take the members for tied tensors, and some would keep only one of them. `Tensor.__dlpack__` would refuse a part
    on any GPU but the current one.
    """
    for (parameter, count), part in zip(parts, whole.split([count for _, count in parts]), strict=True):
        if parameter is not None and count:
            parameter.data = from_dlpack(to_dlpack(part.detach())).view(parameter.shape)


class Group:
    """Members that run as one product, whose weight is theirs stacked."""

    def __init__(self, members: list[Any], weight: Weight, sliced: bool) -> None:
        self.sliced = sliced  # whether the parent takes outputs that are not contiguous
        self.members, self.sizes = list(map(ref, members)), [member.out_features for member in members]
        self.most_inputs, self._disbanded = MOST_OUTPUTS // weight.shape[0] * weight.shape[1], False
        biases, bias = [(member.bias, member.out_features) for member in members], None
        if like := [own for own, _ in biases if own is not None]:
            bias = torch.cat([like[0].new_zeros(count) if own is None else own for own, count in biases])
            _move_into(bias, biases)
        # Nothing else can reach these, so a call need not look for them as a layer does.
        tensors, key = [own.detach() for own in weight.tensors.values()], sys.intern(weight.key)
        self.operands = tensors, bias, plan_for(key).new_table(tensors[0].device), key
        held = [own_parameters(own) if isinstance(own, CompressedLinear) else {"inner": own.weight} for own in members]
        # Each member keeps its own, since training may make them differ.
        self._input_scales = [own["input_scales"] for own in held if "input_scales" in own]
        self._counted = [own for own in self._input_scales if not own.is_inference()]
        self._versions: list[int] | None = list(map(counted_version, self._counted))
        for name, whole in weight.tensors.items():
            if name != "input_scales":
                _move_into(whole, [(own[name], own[name].numel()) if name in own else (None, 0) for own in held])
        places = [
            (parameters, name, tensor)
            for parameters in map(own_parameters, members)
            for name, tensor in ({"bias": None} | parameters).items()
            if tensor is None or tensor.numel()
        ]
        self._holders, self._names, self._stacked = zip(*places, strict=True)
        self._tensors = [own for own in self._stacked if own is not None]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        for member in members:
            if type(member) is nn.Linear:
                member.__class__ = JoinedLinear

    def intact(self) -> bool:
        """Return whether the members still have the parameters that were stacked, in the same memory."""
        same = all(map(operator.is_, map(dict.get, self._holders, self._names), self._stacked))
        return same and [*map(Tensor.data_ptr, self._tensors)] == self._addresses and not self._disbanded

    def doubt_scales(self) -> None:
        """Have the members' input scales compared again. Some ways of changing a tensor leave its version as it is."""
        self._versions = None

    def scales_agree(self, x: Tensor) -> bool:
        """Return whether the members are known to scale their input alike."""
        if (versions := [*map(counted_version, self._counted)]) != self._versions:
            if self._input_scales and x.is_cuda and torch.cuda.is_current_stream_capturing():
                return False
            if not all(torch.equal(self._input_scales[0], own) for own in self._input_scales[1:]):
                self.disband()
                return False
            self._versions = versions
        return True

    def disband(self) -> None:
        """Have the members run alone until they are next moved or loaded."""
        self._disbanded = True


class Call(dict[nn.Module | None, Any]):
    """One call of a parent.

    Each member that has not run yet has its group, the group's members, and once the outputs are computed the input,
    the input's version and its own output.
    """

    __slots__ = ()

    def output(self, member: Any, x: Tensor) -> Tensor:
        group, members, given, version, y = self.pop(member)
        if y is not None:
            if given is x and (version is None or version == counted_version(x)) and not torch.is_grad_enabled():
                return y
            group.disband()  # as in a cross-attention, which read one input only while it was being watched
            return member.multiply(x)
        if type(x) is Tensor and x.numel() <= group.most_inputs and not torch.is_grad_enabled():
            # Without a version, nothing would show that a hook after one member had changed the input of the next.
            version, hooked = None if x.is_inference() else counted_version(x), has_hooks(members, True)
            if not (hooked and has_hooks(members, version is None)) and group.scales_agree(x):
                parts = ops.linear(x, *group.operands).unsafe_split_with_sizes(group.sizes, -1)
                for own, part in zip(members, parts, strict=True):
                    copied = not group.sliced or (hooked and has_hooks([own], True))
                    self[own] = group, members, x, version, part.contiguous() if copied else part
                return self.pop(member)[-1]
        for own in members:
            self.pop(own, None)
        return member.multiply(x)


def _can_move(layers: Sequence[Any]) -> bool:
    """Return whether the layers' parameters are plain, distinct and on one device, and may be given other memory."""
    tensors = [tensor for layer in layers for tensor in own_parameters(layer).values() if tensor is not None]
    if any(type(own) is not nn.Parameter or not own.is_contiguous() for own in tensors):
        return False
    forms = {(own.device, own.dtype, own.is_inference()) for own in tensors if own.is_floating_point()}
    # Shared and pinned memory were asked for, and a copy to the latter may still be under way.
    ordinary = all(own.is_cuda or (own.is_cpu and not own.is_shared() and not own.is_pinned()) for own in tensors)
    return ordinary and len(forms) == 1 and len(set(map(id, tensors))) == len(tensors)


def _has_own_weight(layer: Any) -> bool:
    """Return whether a layer still computes from its parameters in the way that it did when it was found."""
    parameters = own_parameters(layer)
    if type(layer) is CompressedLinear:
        return all(name in parameters for name in layer.compressed_weight.tensors)
    return type(layer) in (nn.Linear, JoinedLinear) and "weight" in parameters and "forward" not in vars(layer)


def _stack(layers: Sequence[Any], sliced: bool) -> list[Group]:
    """Return groups of those layers whose weights can be stacked. Each starts with a compressed one."""
    stacks: list[tuple[list[Any], Weight]] = []
    for layer in sorted(layers, key=lambda layer: not isinstance(layer, CompressedLinear)):
        weight = _weight(layer)
        for number, (members, above) in enumerate(stacks):
            sizes = [own.nbytes for own in above.tensors.values()] + [above.shape[0] * above.dtype.itemsize]
            if math.gcd(*sizes) % _VECTOR_BYTES == 0 and (stacked := above.stack(weight)) is not None:
                stacks[number] = [*members, layer], stacked
                break
        else:
            stacks += [([layer], weight)] * isinstance(layer, CompressedLinear)
    return [Group(members, weight, sliced) for members, weight in stacks if len(members) > 1]


class Siblings:
    """The sets of one module's layers that read one input. Its methods are that module's hooks."""

    def __init__(self, sets: list[list[Any]], sliced: bool) -> None:
        self._sliced = sliced
        self.groups = groups = list[Group]()
        # Nothing here keeps a layer that has been replaced, or its memory.
        self._sets = [[ref(layer, lambda _: groups.clear()) for layer in layers] for layers in sets]
        on_move.update((layer, WeakMethod(self.join)) for layers in sets for layer in layers)

    @property
    def sets(self) -> list[list[Any]]:
        return [[layer for own in layers if (layer := own()) is not None] for layers in self._sets]

    def __reduce__(self) -> tuple[Any, ...]:
        return Siblings, (self.sets, self._sliced)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Siblings":
        (copied := Siblings(copy.deepcopy(self.sets, memo), self._sliced)).join()
        return copied

    def join(self) -> None:
        """Stack each set that is not stacked. While a model is being moved, that waits for the set's last layer."""
        self.groups[:] = [group for group in self.groups if group.intact()]
        joined = {member() for group in self.groups for member in group.members}
        for layers in self.sets:
            if joined.isdisjoint(layers) and _can_move(layers := list(filter(_has_own_weight, layers))):
                inference = next(layers[0].parameters()).is_inference()
                # Stacking needs room for one more copy of the set. A card that lacks it can still run the layers.
                with torch.inference_mode(inference), torch.no_grad(), suppress(torch.OutOfMemoryError):
                    self.groups += _stack(layers, self._sliced)

    def after_loading(self, *_: Any) -> None:
        for group in self.groups:
            group.doubt_scales()
        self.join()

    def before_call(self, parent: nn.Module, _: Any) -> None:
        if is_compiling():
            return
        call, learning = Call(), parent.training or torch.is_grad_enabled()
        for group in self.groups.copy():
            if not group.intact():
                self.groups[:] = [own for own in self.groups if own is not group]  # which lets go of its memory
            elif learning:
                group.doubt_scales()
            elif None not in (members := [*map(operator.call, group.members)]):
                call.update(dict.fromkeys(members, (group, members, None, None, None)))
        running.call = call

    def after_call(self, parent: nn.Module, args: Any, output: Any) -> None:
        if is_compiling():
            return
        call, running.call = running.call, None
        if call and output is not None:  # it has not failed, and yet some member did not run
            for group, *_, y in call.values():
                if y is not None:
                    group.disband()


def join_layers(model: Model) -> Model:
    """Make the model's layers that read one input run as one, and return the model."""
    found = []
    for module in model.modules():
        sets, sliced = sharing_layers(module)
        if sets := [layers for layers in sets if not all(layer in on_move for layer in layers)]:
            found.append(siblings := Siblings(sets, sliced))
            module.register_forward_pre_hook(siblings.before_call)
            module.register_forward_hook(siblings.after_call, always_call=True)
            module.register_load_state_dict_post_hook(siblings.after_loading)

    def size(siblings: Siblings) -> int:
        return sum(own.nbytes for layers in siblings.sets for layer in layers for own in layer.parameters())

    for siblings in sorted(found, key=size, reverse=True):  # so that each fits the memory that the one before has freed
        siblings.join()
    return model
