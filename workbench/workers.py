"""Timing variants that each need a process. They start and compile side by side, and are then timed in turn."""

import importlib
import multiprocessing
import statistics
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self


def _serve(module: str, arguments: tuple[Any, ...], pipe: Connection) -> None:
    facts, timers = importlib.import_module(module).prepare(*arguments)
    pipe.send((facts, list(timers)))
    while name := pipe.recv():
        pipe.send(timers[name]())


class Workers:
    """A process for each variant, of which the first is the baseline. One that fails is reported and left out.

    Each calls the `module`'s `prepare` with its arguments. That returns some facts, and by name the functions that
    each time something once and return its seconds. The caller need not import the module, which can take seconds.
    """

    def __init__(self, module: str, variants: Mapping[str, tuple[Any, ...]]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes: dict[str, Connection] = {}
        self._processes = []
        self.rows: dict[str, dict[str, Any]] = {}
        self.names: list[str] = []
        for variant, arguments in variants.items():
            self._pipes[variant], theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(module, arguments, theirs)))
            self._processes[-1].start()
            theirs.close()
        self.baseline, self.failed = next(iter(variants)), list[str]()

    def _ask(self, name: str | None) -> dict[str, Any]:
        answers = {}
        for variant, pipe in list(self._pipes.items()):
            try:
                if name:
                    pipe.send(name)
                answers[variant] = pipe.recv()
            except (EOFError, OSError):
                print(f"{variant} failed, with the error above", flush=True)
                self.failed.append(variant)
                del self._pipes[variant]
        return answers

    def __enter__(self) -> Self:
        for variant, (facts, names) in self._ask(None).items():
            self.rows[variant], self.names = {"variant": variant, **facts, "milliseconds": {}}, names
            print(f"{variant}: {facts}", flush=True)
        print(f"{'over ' + self.baseline:32}" + "".join(f"{variant:>20}" for variant in self.rows), flush=True)
        return self

    def measure(self, name: str, rounds: int) -> None:
        """Record and print each variant's median."""
        answers = [self._ask(name) for _ in range(rounds)]
        for variant in answers[-1]:
            self.rows[variant]["milliseconds"][name] = round(1e3 * statistics.median(a[variant] for a in answers), 3)
        cells = (
            f"{row['milliseconds'].get(name, float('nan')):10.2f} ms {self.speed_up(variant, name):5.2f}x"
            for variant, row in self.rows.items()
        )
        print(f"{name:32}" + "".join(cells), flush=True)

    def speed_up(self, variant: str, name: str) -> float:
        """Return the speed-up over the baseline, or NaN if either has failed."""
        with suppress(KeyError):
            return self.rows[self.baseline]["milliseconds"][name] / self.rows[variant]["milliseconds"][name]
        return float("nan")

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()
