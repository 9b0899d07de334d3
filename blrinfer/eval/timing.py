"""Timing several calls against each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TypeVar

import torch

Name = TypeVar("Name")


def time_in_turn(calls: Mapping[Name, Callable[[], object]], device: torch.device, rounds: int) -> dict[Name, float]:
    """Return the median seconds of each call. The calls alternate, because a GPU's clock drifts as it warms."""
    order = list(calls) * (rounds + 1)
    if device.type == "cuda":
        with torch.cuda.device(device):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
            events[0].record()
            for name, event in zip(order, events[1:], strict=True):
                calls[name]()
                event.record()
            torch.cuda.synchronize()
        seconds = [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]
    else:
        clock = [time.perf_counter()]
        for name in order:
            calls[name]()
            clock.append(time.perf_counter())
        seconds = [end - start for start, end in pairwise(clock)]
    # The first round only warms up.
    return {name: statistics.median(seconds[len(calls) + i :: len(calls)]) for i, name in enumerate(calls)}
