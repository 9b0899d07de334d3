"""Print a results file of `size_study.py` as a table, and plot it. Any further files are merged into it first.

python eval/size_results.py eval/results/peers.json [other.json ...] [--pages]
"""

import argparse
import json
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

from filelock import FileLock
from plot import plot_sizes

from workbench.results import write_results

Row = dict[str, Any]
Run = tuple[str, float | str]  # a method and its setting

OURS, SELF_SAMPLED = "--bits", "--bits, self-sampled"
PROTOCOL = ("model", "samples", "seq_len")  # what all the runs of a file have in common
PAGES_PROTOCOL = {"model": "SmolLM2-1.7B", "samples": 128, "seq_len": 1024}  # what the manual says of its tables
MARK = "<!-- eval/size_results.py --pages -->"


def run_of(row: Row) -> Run:
    return row["method"], row["setting"]


class Results:
    """A results file, to which several processes may add."""

    def __init__(self, path: Path, protocol: Mapping[str, Any]) -> None:
        self.path, self.protocol, self.lock = path, dict(protocol), FileLock(path.with_suffix(".lock"))

    def rows(self) -> dict[Run, Row]:
        with self.lock:
            stored = json.loads(self.path.read_text()) if self.path.exists() else self.protocol | {"rows": []}
        if (theirs := {name: stored.get(name) for name in self.protocol}) != self.protocol:
            sys.exit(f"{self.path} holds runs with {theirs}, and these need {self.protocol}")
        return {run_of(row): row for row in stored["rows"]}

    def add(self, rows: Iterable[Row], machine: Mapping[str, Any]) -> None:
        """Add rows, which replace those of the same runs."""
        with self.lock:
            merged = self.rows() | {run_of(row): row for row in rows}
            write_results(self.path, {**self.protocol, **machine}, merged.values())

    def plot(self) -> None:
        with self.lock:
            if rows := list(self.rows().values()):
                plot_sizes(rows, self.protocol["model"], self.path.with_suffix(".png"))


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def label(method: str, setting: float | str) -> str:
    if method in (OURS, SELF_SAMPLED):
        return f"**blrinfer** `--bits {setting}`{method.removeprefix(OURS)}"
    return "Dense" if method == "dense" else f"{method}, {setting}"


def full_table(rows: Collection[Row]) -> str:
    """Return a line for each run, from the most bits down. Keep is below 1 where rank or pruning is used."""

    def line(row: Row) -> list[str]:
        figures = [f"{row['bits']:.2f}", f"{row['bytes'] / 1e6:.0f}", f"{row['perplexity']:.2f}"]
        reduced = ", ".join(f"`{kind}` {keep:.2f}" for kind, keep in row.get("keeps", {}).items() if keep < 0.95)
        return [label(*run_of(row)), *figures, f"{row['keep']:.2f}" if "keep" in row else "", reduced]

    header = ["Method and setting", "Bits", "MB", "Perplexity", "Keep", "Kinds of layer under keep 0.95"]
    return markdown(header, map(line, sorted(rows, key=lambda row: (-round(row["bits"], 2), row["perplexity"]))))


def short_table(rows: Collection[Row]) -> str:
    """Return a line for each of blrinfer's sizes, with the peers' runs that are that large, and under the next size."""
    ours = sorted((row for row in rows if row["method"] == OURS), key=lambda row: -row["setting"])
    others = sorted((row for row in rows if row["method"] not in (OURS, SELF_SAMPLED)), key=lambda row: -row["bits"])
    if not (ours and (dense := [row for row in others if row["method"] == "dense"])):
        sys.exit("the README's table needs the dense model's run, and one of --bits")
    peers = sorted({row["method"] for row in others} - {"dense"})

    def cell(peer: str, size: float) -> str:
        own = [row for row in others if row["method"] == peer and size_beside(row) == size]
        return "<br>".join(f"{row['perplexity']:.2f} ({row['bits']:.2f})" for row in own)

    def size_beside(peer: Row) -> float:
        return next((row for row in ours if row["setting"] <= peer["bits"]), ours[-1])["setting"]

    def line(row: Row) -> list[str]:
        own = [f"{row['setting']}", f"{row['perplexity']:.2f} ({row['bits']:.2f})", f"{row['keep']:.2f}"]
        return [*own, *(cell(peer, row["setting"]) for peer in peers)]

    return (
        "SmolLM2-1.7B's WikiText-2 perplexity, with the bits that are stored for a weight in brackets. "
        f"Dense, it has {dense[0]['perplexity']:.2f}.\n"
        "Keep is the share of the arithmetic that is left: at 1 no rank is used, and no neuron is pruned.\n"
        "A peer stands in the row of the largest size that is no larger than its own.\n"
        "[Quality](docs/quality.md#beside-other-quantizers) has the method.\n\n"
    ) + markdown(["`--bits`", "blrinfer", "Its keep", *peers], map(line, ours))


PAGES = {"README.md": short_table, "docs/quality.md": full_table}


def with_table(page: str, table: str) -> str:
    """Return a page with the table between its two marks."""
    before, _, after = page.split(MARK)
    return f"{before}{MARK}\n\n{table}\n\n{MARK}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the results; it is made if it is not there")
    parser.add_argument("others", type=Path, nargs="*", help="results of the same model and calibration")
    parser.add_argument("--pages", action="store_true", help=f"write the tables into {' and '.join(PAGES)}")
    args = parser.parse_args()
    for source in args.others or [args.file]:
        if not source.is_file():
            parser.error(f"{source} is not a file")
        head = json.loads(source.read_text())
        results = Results(args.file, {name: head[name] for name in PROTOCOL})
        results.add(head.pop("rows"), head)
    results.plot()
    print(full_table(results.rows().values()))
    if args.pages:
        rows = Results(args.file, PAGES_PROTOCOL).rows().values()
        for name, table in PAGES.items():
            page = Path(__file__).parents[1] / name
            page.write_text(with_table(page.read_text("utf-8"), table(rows)), "utf-8")


if __name__ == "__main__":
    main()
