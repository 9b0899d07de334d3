"""Running all experts of a block with one launch for each product, and no wait for the device.

A *pair* is a token with one of its experts. Between the routing and the final sum, each pair has a row.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.trellis import FLOAT_TOKENS
from blrinfer.kernels.backends import BACKENDS, obstacle_to, requested_backend
from blrinfer.kernels.dispatch import KERNELS, name_of, request_for
from blrinfer.kernels.experts.directory import Stage, directories
from blrinfer.kernels.launch import Variant, vector_ready
from blrinfer.kernels.plan import TRELLIS_RUN_TOKENS
from blrinfer.kernels.trellis import tuning


def obstacle_on(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the grouped kernels cannot run on this device and type, or None if they can."""
    if "triton" not in BACKENDS[backend := requested_backend()]:
        return f"BLRINFER_BACKEND={backend} allows no grouped launch"
    reason = obstacle_to("triton", device, dtype)
    return reason and f"a grouped launch cannot run: {reason}"


def workspace_values(tokens: int, top_k: int, hidden: int, neurons: int) -> int:
    """Return about the most values that a call holds: a source as wide as dense layers need, and two results."""
    return min(tokens, TRELLIS_RUN_TOKENS) * top_k * (3 * neurons + max(hidden, neurons))


class GroupedExperts:
    """Experts of two stages. It keeps the addresses of their weights, which must stay where they are."""

    def __init__(self, stages: Sequence[Stage], biases: Sequence[Sequence[Tensor]], variant: Variant) -> None:
        """`biases` has each stage's, in the order of its layers, or none."""
        self.variant, self._biases, self._count = variant, biases, len(stages[0])
        self.among = self._count  # how many experts the router chooses from, if other devices hold some
        widths = [stage[0][0].shape[1] for stage in stages]
        self._hidden, origin = widths[0], torch.zeros(max(widths), dtype=variant.dtype, device=variant.device)
        self._factors = [(origin.view(torch.uint8), origin)] * 2 + [(origin,)]
        self._directories = [directories(stage, origin) for stage in stages]
        self._bound: dict[tuple[Any, ...], Any] = {}

    def _choose(self, load: int, backend: str) -> list[list[tuple[Any, Any]]]:
        """Return for each stage the request and the configurations of each kind of its experts."""
        stages = (own[load > FLOAT_TOKENS] for own in self._directories)
        requests = ([request_for(cast(Any, own), load, backend, self.variant) for own in kinds] for kinds in stages)
        return [[(request, tuning.for_experts(request)) for request in kinds] for kinds in requests]

    def _load(self, pairs: int) -> int:
        """Return the mean number of an expert's tokens, rounded up to a power of two."""
        return 1 << ((pairs - 1) // self.among).bit_length()

    def kernels(self, tokens: int, top_k: int) -> tuple[str, ...]:
        """Return the name of the kernels that run each stage."""

        def name(request: Any, configs: Any) -> str:
            on_hopper = isinstance(configs[1], tuning.WarpgroupConfig)
            return f"grouped {name_of(KERNELS['trellis-hopper' if on_hopper else 'trellis'], request)}"

        chosen = self._choose(self._load(min(tokens, TRELLIS_RUN_TOKENS) * top_k), requested_backend())
        return tuple(" and ".join(name(*kind) for kind in kinds) for kinds in chosen)

    def _bind(self, load: int, backend: str, sort: bool, gated: bool, top_k: int, *types: torch.dtype) -> Any:
        from blrinfer.kernels.experts.routing import Router
        from blrinfer.kernels.trellis.layer import Routed, TrellisLayer

        stages = self._choose(load, backend)
        request, configs = stages[0][0]
        router = Router(self._count, top_k, configs[1].tokens if sort else 1, request.hopper, (self.variant, types))

        def layer(stage: int, kind: int) -> Any:
            routed = Routed(sort, torch.int32 if sort else types[0], not stage, not stage + kind, gated and stage == 1)
            return TrellisLayer(*stages[stage][kind], routed), stages[stage][kind][0].plan

        return router, [[layer(stage, kind) for kind in range(len(kinds))] for stage, kinds in enumerate(stages)]

    def _run(self, x: Tensor, choices: Tensor, weights: Tensor, activation: Any, y: Tensor) -> None:
        (tokens, top_k), pairs = choices.shape, choices.numel()
        sort, gated = tuning.sorts_pairs(tokens, top_k, self.among), activation is None
        key = self._load(pairs), requested_backend(), sort, gated, top_k, choices.dtype, weights.dtype
        if key not in self._bound:
            self._bound[key] = self._bind(*key)
        router, stages = self._bound[key]
        routes, places = router.sort(choices)
        for number, (kinds, biases) in enumerate(zip(stages, self._biases, strict=True)):
            if number:
                x, routes = x if gated else vector_ready(activation(x)), routes._replace(order=None, top_k=1)
            results = x.new_empty((pairs, kinds[0][1].shape[0]))
            for layer, directory in kinds:
                layer((x, results), self._factors, None, directory.table, routes)
            if biases:
                results += torch.cat(list(biases)).view(self._count, -1)[router.experts_of_rows(choices, places)]
            x = results
        router.combine(x, choices, weights, places, y)

    def __call__(
        self, x: Tensor, choices: Tensor, weights: Tensor, activation: Callable[[Tensor], Tensor] | None
    ) -> Tensor:
        """Sum the weighted outputs of each token's experts. x: [tokens, hidden]; the next two: [tokens, top_k].

        A choice that names no expert adds nothing. Without an `activation`, the first stage's halves are SwiGLU's.
        """
        if choices.dim() != 2 or weights.shape != choices.shape or x.shape != (len(choices), self._hidden):
            shapes = ", ".join(str(list(own.shape)) for own in (x, choices, weights))
            raise BlrinferError(f"the experts take [tokens, {self._hidden}] and twice [tokens, top_k], not {shapes}")
        if {x.device, choices.device, weights.device} != {self.variant.device} or x.dtype != self.variant.dtype:
            found = f"{x.dtype} on {x.device} with routing on {choices.device} and {weights.device}"
            raise BlrinferError(f"the experts are {self.variant.dtype} on {self.variant.device}, the input {found}")
        if not choices.numel():
            return torch.zeros_like(x)
        y = x.new_empty(x.shape)
        given = [vector_ready(own) for own in (x, choices, weights)]
        with torch.cuda.device(x.get_device()):
            for start in range(0, len(x), TRELLIS_RUN_TOKENS):
                x, choices, weights, out = (own[start : start + TRELLIS_RUN_TOKENS] for own in (*given, y))
                self._run(x, choices, weights, activation, out)
        return y
