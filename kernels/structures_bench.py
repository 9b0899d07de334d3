"""Time the layers of five models in every structure, plain under torch.compile and tuned, each in a CUDA graph.

python kernels/structures_bench.py --out kernels/results/structures.json

Monarch has interleaved outputs, as the original code does. TLR is four strips of the size of the low-rank layer.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch
from layers import copies_for
from torch import Tensor

from blrinfer.eval.timing import time_in_turn
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.grid import Grid
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.weight import Weight
from blrinfer.kernels import reference
from blrinfer.kernels.plan import stages
from blrinfer.models.linear import CompressedLinear
from workbench.graphs import captured
from workbench.results import machine, write_results
from workbench.roofline import Work, blast_work, measure_ceilings, tlr_work
from workbench.synthetic import monarch_layout, random_blast, random_matrix, varied_layout

DTYPE, DEVICE = torch.bfloat16, torch.device("cuda", 0)
Call = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    model: str
    tokens: int
    width: int
    height: int
    rank: int
    blast_blocks: int
    monarch_blocks: int | None


_SMALL = ((768, 2304), (768, 3072), (3072, 768))
_LLAMA_7B = ((4096, 4096, 1024), (4096, 11008, 1488), (11008, 4096, 1488))
_LLAMA_1B = ((2048, 2048, 256), (2048, 8192, 512), (2048, 8192, 768), (8192, 2048, 768))
LAYERS = [
    *(Layer("Llama-7B", tokens, *sizes, 16, 16) for tokens in (1024, 1) for sizes in _LLAMA_7B),
    *(Layer("Llama-3.2-1B", 1024, *sizes, 16, 16) for sizes in _LLAMA_1B),
    *(Layer("GPT2-S", 384, *shape, 192, 6, 4) for shape in _SMALL),
    *(Layer("ViT-B", 197, *shape, 128, 3, 4) for shape in _SMALL),
    Layer("DiT-XL/2", 16384, 1152, 3456, 384, 9, None),
    Layer("DiT-XL/2", 16384, 1152, 4608, 256, 9, None),
    Layer("DiT-XL/2", 64, 1152, 6912, 256, 9, None),  # adaLN runs once an image, of 256 tokens
]


def layouts_of(layer: Layer) -> dict[str, TLRLayout | BlastLayout]:
    _, _, width, height, rank, blast, monarch = layer
    found: dict[str, TLRLayout | BlastLayout] = {
        "low rank": TLRLayout((height,), (width,), ((rank,),), ((0,),)),
        "TLR": varied_layout(height, width, Grid(4, strips=True), rank * (height + width) / (height * width)),
        "BLAST": BlastLayout(blast, blast, height // blast, width // blast, rank),
    }
    if monarch:  # its tiles' rank is rounded up to 8, which makes 1488 the published 1536
        found["Monarch"] = monarch_layout(height, width, monarch, -(-rank // (8 * monarch)) * 8 * monarch, True)
    return found


@torch.compile(fullgraph=True, dynamic=False)
def plain_blast(x: Tensor, outer: Tensor, inner: Tensor, mixing: Tensor) -> Tensor:
    middle = torch.einsum("tjp,jrp->jtr", x.view(len(x), len(inner), -1), inner)
    return torch.einsum("itr,iqr->tiq", torch.einsum("jtr,rij->itr", middle, mixing), outer).flatten(1)


@torch.compile(fullgraph=True, dynamic=False)
def plain_monarch(x: Tensor, outer: Tensor, inner: Tensor) -> Tensor:
    middle = torch.einsum("tjp,jirp->itjr", x.view(len(x), len(inner), -1), inner)
    return torch.einsum("itjr,ijrq->tqi", middle, outer).flatten(1)


@torch.compile(fullgraph=True, dynamic=False)
def plain_tlr(x: Tensor, outer: Tensor, inner: Tensor, both: tuple[Any, Any]) -> Tensor:
    return reference.forward(both[1], reference.forward(both[0], x, inner), outer)


def calls_of(layout: TLRLayout | BlastLayout, copies: int) -> tuple[dict[str, list[Call]], Tensor]:
    """Calls on that many sets of weights, and the first set's dense matrix."""
    if isinstance(layout, BlastLayout):
        blasts = [random_blast(layout, DTYPE, DEVICE) for _ in range(copies)]
        plain = [partial(plain_blast, **matrix._asdict()) for matrix in blasts]
        return {
            "plain": plain,
            "tuned": [CompressedLinear(Weight.encode(matrix.layout, matrix), None) for matrix in blasts],
        }, blasts[0].to_dense()
    matrices = [random_matrix(layout, DTYPE, DEVICE) for _ in range(copies)]
    if layout.interleaved:
        shape = (*layout.grid, layout.ranks[0][0], -1)
        plain = [partial(plain_monarch, outer=m.outer.view(shape), inner=m.inner.view(shape)) for m in matrices]
    else:
        both = stages(layout)
        assert all(stage.joined for stage in both)  # worked out here, where the compiler does not trace it
        plain = [partial(plain_tlr, outer=m.outer, inner=m.inner, both=both) for m in matrices]
    return {
        "plain": plain,
        "tuned": [CompressedLinear(Weight.encode(matrix.layout, matrix[1:]), None) for matrix in matrices],
    }, matrices[0].to_dense()


def measure(layer: Layer, wanted: str) -> dict[str, dict[str, Any]]:
    tokens, shape = layer.tokens, (layer.height, layer.width)
    copies = copies_for(2 * sum(shape) * (layer.rank + tokens))
    inputs = [torch.randn(tokens, layer.width, dtype=DTYPE, device=DEVICE) for _ in range(copies)]
    weights = [torch.randn(shape, dtype=DTYPE, device=DEVICE) / layer.width**0.5 for _ in inputs]
    graphs = {"dense": captured(partial(torch.mm, x, w.T) for x, w in zip(inputs, weights, strict=True))}
    works = {"dense": Work(2 * tokens * weights[0].numel(), 2 * (weights[0].numel() + tokens * sum(shape)))}
    for structure, layout in layouts_of(layer).items():
        forms, dense = calls_of(layout, copies)
        for form, calls in forms.items():
            if re.search(wanted, name := f"{structure}, {form}"):
                expected = inputs[0][::7].float() @ dense.T
                if not (error := (calls[0](inputs[0])[::7] - expected).norm() / expected.norm()) < 6e-3:
                    raise RuntimeError(f"{name} is wrong for {layer}: relative error {error:.3g}")
                graphs[name] = captured(partial(call, x) for call, x in zip(calls, inputs, strict=True))
                works[name] = (blast_work if isinstance(layout, BlastLayout) else tlr_work)(layout, tokens, 2)
    times = time_in_turn(graphs, DEVICE, rounds=15)
    return {name: {"microseconds": round(1e6 * times[name] / copies, 2), **works[name]._asdict()} for name in graphs}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="", help="a pattern, such as Llama-7B")
    parser.add_argument("--methods", default="", help="a pattern, such as tuned")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    torch._dynamo.config.recompile_limit = 1000
    head = machine() | measure_ceilings(DEVICE, DTYPE)._asdict()
    layers = [layer for layer in LAYERS if re.search(args.models, layer.model)]
    rows = [{**layer._asdict(), "methods": measure(layer, args.methods)} for layer in layers]
    if args.out:
        write_results(args.out, head, rows)
    print("speed-up over dense: geometric mean of a model's layers")
    for model, decoding in dict.fromkeys((row["model"], row["tokens"] == 1) for row in rows):
        own = [row["methods"] for row in rows if (row["model"], row["tokens"] == 1) == (model, decoding)]
        for name in list(own[0])[1:]:
            gains = [found["dense"]["microseconds"] / found[name]["microseconds"] for found in own]
            print(f"{model + ', 1 token' * decoding:20}{name:18}{statistics.geometric_mean(gains):6.2f}")


if __name__ == "__main__":
    main()
