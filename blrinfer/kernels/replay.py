"""Replaying a layer's launches, which takes the host much less time than working them out.

A call is recorded as it runs. If it only allocates, launches and multiplies, then a call with tensors of the same sizes
differs in nothing but their addresses. A replay holds no tensor, so any thread and stream may use it.
"""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from blrinfer.compat import allocate_raw, argument_types, driver_call, free_raw, tensor_map
from blrinfer.formats.layout import round_up
from blrinfer.kernels import launch

REPEATS = 3  # calls of one size in a row, of which the last is recorded. That takes as long as several calls
_ALIGNMENT = 512  # of each intermediate in the workspace, as torch's allocator would give it
_PRODUCTS = (torch.mm, torch.addmm, torch.bmm, torch.baddbmm)
# These move no values. A call that uses any other function of torch gets no replay, which would leave it out.
_VIEWS = {"__getitem__", "flatten", "narrow", "transpose", "unflatten", "view"}
_QUERIES = {"__get__", "__len__", "data_ptr", "get_device", "is_contiguous", "numel", "size"}


class _Place(NamedTuple):
    """An argument that a replay works out: an address, the tensor map that `describe` gives for it, or a view there."""

    buffer: int
    offset: int  # in bytes, or for a view in values
    describe: Any = None
    view: tuple[Any, ...] = ()  # its shape and strides


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    nested: Any = None  # those that follow the others as one tuple
    launches: bool = False


class _NotReplayableError(Exception):
    pass


class _Address(int):
    """A number that Triton can take for a descriptor's tensor."""

    def data_ptr(self) -> int:
        return int(self)


def _describe(descriptor: Any, metadata: Any, address: int) -> Any:
    (moved := copy.copy(descriptor)).base = _Address(address)
    return tensor_map(moved, metadata)[0]


@lru_cache(maxsize=2**13)
def _described(describe: Callable[[Any], Any], address: Any) -> Any:
    """Return one of TMA's tensor maps, or all of a replay's. Weights stay, and the allocator repeats its addresses."""
    return describe(address)


def _describe_all(places: Sequence[_Place], addresses: Sequence[int]) -> list[Any]:
    return [_described(own.describe, start + own.offset) for own, start in zip(places, addresses, strict=False)]


def _into(product: Callable[..., Tensor], out: Tensor, *operands: Tensor) -> None:
    product(*operands, out=out)


class Replay:
    """Steps whose arguments are picked from one list.

    That has the addresses of the buffers and the workspace, the stream, the other places' values, the constants, and a
    free last entry.
    """

    def __init__(self, steps: Sequence[_Step], buffers: Sequence[Tensor], workspace: int) -> None:
        """The first buffer is the input, and `workspace` is in bytes."""
        numbers = {_Place(buffer, 0): buffer for buffer in range(len(buffers) + 2)}
        given = (value for step in steps for value in (*step.arguments, *(step.nested or ())))
        places = dict.fromkeys(value for value in given if isinstance(value, _Place) and value not in numbers)
        self._pointers = [place for place in places if not place.describe and not place.view]
        maps, self._views = [own for own in places if own.describe], [own for own in places if own.view]
        # With a second item, the getter gives a tuple for one map too.
        self._mapped = itemgetter(*(own.buffer for own in maps), maps[0].buffer) if maps else None
        self._describe = partial(_describe_all, maps)
        numbers |= {place: n for n, place in enumerate(self._pointers + maps + self._views, len(numbers))}
        self._constants, self._workspace, self._device = list[Any](), workspace, buffers[0].get_device()
        self._launches = any(step.launches for step in steps)
        # A kernel needs only the address of the workspace, and torch a tensor to view.
        self._raw = buffers[0].is_cuda and self._launches and not self._views
        known: dict[int, int] = {}

        def number(value: Any) -> int:
            if isinstance(value, _Place):
                return numbers[value]
            if id(value) not in known:
                known[id(value)] = len(numbers) + len(self._constants)
                self._constants.append(value)
            return known[id(value)]

        self._steps = [
            (function, itemgetter(*map(number, own), *[-1] * bool(nested)), nested and itemgetter(*map(number, nested)))
            for function, own, nested, _ in steps
        ]
        self._constants.append(None)

    def __call__(self, buffers: list[Tensor], values: list[Any]) -> None:
        """Run on the buffers, whose addresses are the `values`, on the current device. Both lists are extended."""
        stream, raw = launch.current_raw_stream(self._device) if self._launches else 0, 0
        if self._raw:
            values += (raw := self._workspace and allocate_raw(self._workspace, stream)), stream
        else:
            x = buffers[0]
            buffers.append(workspace := x.new_empty(self._workspace // x.itemsize) if self._workspace else x)
            values += workspace.data_ptr(), stream
        try:
            for buffer, offset, _, _ in self._pointers:
                values.append(values[buffer] + offset)
            if self._mapped:
                values += _described(self._describe, self._mapped(values))
            for buffer, offset, _, (shape, strides) in self._views:
                values.append(buffers[buffer].as_strided(shape, strides, buffers[buffer].storage_offset() + offset))
            values += self._constants
            for function, arguments, nested in self._steps:
                if nested:
                    values[-1] = nested(values)
                function(*arguments(values))
        finally:
            if raw:
                free_raw(raw)  # as with a tensor, the allocator gives it only to later work of this stream


class _Recording(TorchFunctionMode):
    """What a call does with `buffers`, of which the first is its input, and with the tensors that it allocates."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        super().__init__()
        self._given, self._allocated, self._noted = buffers, list[Tensor](), list[tuple[Any, ...]]()
        self._spans: list[tuple[int, int, int, int]] = []  # the address and bytes of each, and its buffer and offset
        self._describers: dict[str, Callable[[int], Any]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if function in (Tensor.new_empty, torch.empty_like):
            self._allocated.append(result)  # which also keeps the next from having its address
        elif function in _PRODUCTS and list(kwargs) == ["out"]:
            self._noted.append((partial(_into, function), None, (kwargs["out"], *args)))
        elif function is Tensor.add_ and not kwargs:
            self._noted.append((function, None, args))
        elif getattr(function, "__name__", None) not in _VIEWS | _QUERIES:
            self._noted.append((None, None, ()))
        return result

    def run(self, call: Callable[[], None]) -> Replay:
        """Make the call, and return its replay."""
        launch.watching.launches = self._noted
        try:
            with self:
                call()
        finally:
            launch.watching.launches = None
        if not all(function for function, _, _ in self._noted):
            raise _NotReplayableError
        self._spans, size = [(own.data_ptr(), own.nbytes, number, 0) for number, own in enumerate(self._given)], 0
        for own in self._allocated:
            self._spans.append((own.data_ptr(), own.nbytes, len(self._given), size))
            size += round_up(own.nbytes, _ALIGNMENT)
        steps = [
            self._launch(function, grid, args) if grid else _Step(function, [*map(self._view, args)])
            for function, grid, args in self._noted
        ]
        return Replay(steps, self._given, size)

    def _place(self, address: int) -> _Place:
        spans = (span for span in self._spans if span[0] <= address < span[0] + span[1])
        if len(found := [_Place(buffer, offset + address - start) for start, _, buffer, offset in spans]) != 1:
            raise _NotReplayableError
        return found[0]

    def _view(self, tensor: Any) -> _Place:
        if not isinstance(tensor, Tensor):
            raise _NotReplayableError
        buffer, offset, _, _ = self._place(tensor.data_ptr()) if tensor.numel() else _Place(0, 0)
        if tensor.dtype != self._given[buffer % len(self._given)].dtype:  # the workspace has the input's type
            raise _NotReplayableError
        return _Place(buffer, offset // tensor.itemsize, view=(tensor.shape, tensor.stride()))

    def _launch(self, kernel: Any, grid: tuple[int, int], args: Sequence[Any]) -> _Step:
        placed: list[Any] = []
        for value, (pointer, metadata) in zip(args, argument_types(kernel), strict=True):
            if metadata:
                place = self._place(value.base.data_ptr())._replace(describe=self._describer(value, metadata))
                placed += place, *tensor_map(value, metadata)[1:]
            elif pointer:
                address = value if isinstance(value, int) else value.data_ptr()
                placed.append(address and self._place(address))  # a tensor with no values has the address 0
            else:
                placed.append(value)
        return _Step(*driver_call(kernel, grid, _Place(len(self._given) + 1, 0), placed), launches=True)

    def _describer(self, descriptor: Any, metadata: Any) -> Callable[[int], Any]:
        """Return the function from an address to the tensor map. Equal descriptors share it, and so their maps."""
        (bare := copy.copy(descriptor)).base = None
        return self._describers.setdefault(repr((vars(bare), metadata)), partial(_describe, bare, metadata))


class Replayer:
    """A route's replay, for the last token count that it has been given several times in a row."""

    def __init__(self) -> None:
        # The token count, the tensors' forms and the replay. As one attribute, no thread sees half of a change.
        self.latest: tuple[int, Any, Any] = 0, None, None
        self._tokens, self._repeats, self._possible = 0, 0, True

    def is_due(self, tokens: int) -> bool:
        """Count a call that has no replay, and return whether to record it."""
        self._tokens, self._repeats = tokens, self._repeats + 1 if tokens == self._tokens else 1
        return self._possible and self._repeats % REPEATS == 0

    def record(self, tokens: int, forms: Any, buffers: Sequence[Tensor], call: Callable[[], None]) -> None:
        """Make the call, and keep its replay if it can have one."""
        try:
            self.latest = tokens, forms, _Recording(buffers).run(call)
        except _NotReplayableError:
            self._possible = False
