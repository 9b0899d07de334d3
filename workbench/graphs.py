"""Capturing calls in a CUDA graph, so that a timing leaves out the host."""

from collections.abc import Callable, Iterable
from functools import cache

import torch


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def captured(calls: Iterable[Callable[[], object]]) -> Callable[[], None]:
    """The calls, one after another, as the replay of one CUDA graph."""
    calls, graph, stream = list(calls), torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def replay(keep_alive: object = calls) -> None:
        graph.replay()

    return replay
