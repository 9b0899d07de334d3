"""Random compressed matrices of a given shape and size, for timing. Speed depends on ranks, not on values."""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import cycle
from typing import Any

import torch

from blrinfer.converters.config import Config
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.codecs import FLOAT, Codec
from blrinfer.formats.grid import Grid, rotation_for, spare_rank, tile_values
from blrinfer.formats.layout import Layout
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import PackedTLR, Side, TLRLayout
from blrinfer.formats.trellis import BITS, Trellis
from blrinfer.formats.weight import Weight
from blrinfer.models.experts import SplitExperts, split_experts
from blrinfer.models.linear import CompressedLinear


def varied_layout(
    height: int, width: int, grid: Grid, keep: float, pivoted: bool = False, seed: int = 0, rotated: bool = False
) -> TLRLayout:
    """Return a layout whose ranks are drawn from 0.5 to 1.5 times their mean, and that stores `keep` of the matrix.

    It is as near to `keep` as the grid's alignment allows, from either side.
    """
    heights, widths, alignment = grid.over(height, width, rotated)
    draw = random.Random(seed)
    tiles = [(p, q, draw.uniform(0.5, 1.5)) for p in heights for q in widths]
    side: Side = "outer" if len(widths) == 1 and height >= width else "inner"

    def sized(scale: float) -> list[tuple[int, int]]:
        ranks = [min(round(scale * share / alignment), min(p, q) // alignment) * alignment for p, q, share in tiles]
        return [(rank, rank - spare_rank(rank, alignment) if pivoted else 0) for rank in ranks]

    def excess(scale: float) -> float:
        stored = sum(tile_values(p, q, *tile) for (p, q, _), tile in zip(tiles, sized(scale), strict=True))
        return stored - keep * height * width

    low, high = 0.0, 2.0 * max(height, width)
    while high - low > 1e-3:
        middle = (low + high) / 2
        low, high = (low, middle) if excess(middle) > 0 else (middle, high)
    chosen = sized(min(low, high, key=lambda scale: abs(excess(scale))))
    rows = [chosen[start : start + len(widths)] for start in range(0, len(chosen), len(widths))]
    ranks, pivots = (tuple(tuple(tile[part] for tile in row) for row in rows) for part in (0, 1))
    return TLRLayout(heights, widths, ranks, pivots, side, alignment)


def rotated_layout(height: int, width: int, hidden_size: int, keep: float, seed: int = 0) -> RotatedLayout:
    """Return a layout on the converter's grid for trellis codes: dense tiles at keep 1, and else varied ranks."""
    heights, widths, alignment = Config(keep, bits=4).tiling(height, width, hidden_size)
    ranks = pivots = (widths,) * len(heights)
    if keep < 1:
        varied = varied_layout(height, width, Grid(len(heights), len(widths)), keep, seed=seed, rotated=True)
        ranks, pivots = varied.ranks, varied.pivots
    return RotatedLayout(heights, widths, ranks, pivots, alignment=alignment, rotation=rotation_for(*widths))


def random_matrix(layout: TLRLayout, dtype: torch.dtype, device: torch.device | str) -> PackedTLR:
    """Return normal factors, scaled so that both stages give outputs about as large as their inputs."""
    outer = torch.zeros(layout.outer_size, dtype=dtype, device=device)
    packed = PackedTLR(layout, outer, outer.new_zeros(layout.inner_size))
    for tile in layout.tiles:
        if tile.rank:
            stored = packed.stored(tile)
            stored.outer[: tile.rank].normal_(std=1 / math.sqrt(sum(layout.ranks[tile.row])))
            stored.inner[: tile.rank].normal_(std=1 / math.sqrt(tile.width))
    return packed


def one_word_tokenizer() -> Any:
    """Return a tokenizer for a model with random weights."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "word": 3}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")


def monarch_layout(height: int, width: int, blocks: int, rank: int, interleaved: bool) -> TLRLayout:
    """`rank` is the total, of which each tile has its block's part."""
    ranks, pivots = (((value,) * blocks,) * blocks for value in (rank // blocks, 0))
    return TLRLayout((height // blocks,) * blocks, (width // blocks,) * blocks, ranks, pivots, interleaved=interleaved)


def random_blast(layout: BlastLayout, dtype: torch.dtype, device: torch.device | str) -> Blast:
    parts = zip(layout.factor_shapes.values(), (layout.rank, layout.width, layout.columns), strict=True)
    return Blast(*(torch.randn(shape, dtype=dtype, device=device) / math.sqrt(max(1, depth)) for shape, depth in parts))


def random_trellis(layout: RotatedLayout, dtype: torch.dtype, device: torch.device | str, codec: Trellis) -> Weight:
    """Return a weight with random codes. Unless the codec has a table of bits, its tiles take each rate in turn."""
    rates = cycle(random.Random(layout.values).sample(BITS, len(BITS)))
    codec = replace(
        codec, bits=codec.bits or tuple(tuple(rank and next(rates) for rank in row) for row in layout.ranks)
    )
    weight = Weight.from_record(Weight(layout, codec, ()).to_record(), torch.empty(0, dtype=dtype, device=device))
    depths = max(1, *map(sum, layout.ranks)), max(layout.widths)
    for (codes, scales), depth in zip(weight.stored, depths, strict=False):
        codes.random_(256)
        scales.uniform_(0.5, 1.5).div_(37 * math.sqrt(depth))  # a level's standard deviation is 37
    weight.stored[2][0].copy_(random_input_scales(layout, dtype, device))
    return weight


def random_input_scales(layout: Layout, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    signs = 2 * torch.randint(2, layout.shape[1:], device=device) - 1
    return torch.empty(layout.shape[1], dtype=dtype, device=device).uniform_(0.5, 1.5) * signs


def random_weight(layout: Layout, dtype: torch.dtype, device: torch.device | str, codec: Codec = FLOAT) -> Weight:
    """Return a weight with random factors. Its codes span the codec's whole range, and some scales are negative."""
    if isinstance(codec, Trellis):
        return random_trellis(layout, dtype, device, codec)
    exact = torch.float32 if codec.quantized else dtype
    if isinstance(layout, TLRLayout):
        factors = random_matrix(layout, exact, device)[1:]
        if isinstance(layout, RotatedLayout):
            factors = (*factors, random_input_scales(layout, exact, device))
    elif isinstance(layout, BlastLayout):
        factors = random_blast(layout, exact, device)
    else:
        factors = [torch.randn(layout.shape, dtype=exact, device=device) / math.sqrt(layout.shape[1])]
    without_headroom = type("WholeRange", (type(codec),), {"headroom": 1.0})(**asdict(codec))
    return Weight.encode(layout, factors, without_headroom, dtype)._replace(codec=codec)


def experts_of(weights: Sequence[Sequence[Weight]], family: str = "Qwen3Moe") -> SplitExperts:
    """Return the experts of a family of transformers with these gate, up and down weights, and any biases random.

    Each up weight is given its gate's input scales, as the converter does.
    """
    import transformers

    neurons, hidden = weights[0][0].shape
    sizes = {"hidden_size": hidden, "intermediate_size": neurons, "moe_intermediate_size": neurons}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1, num_local_experts=len(weights), **sizes)
    with torch.device("meta"):
        split_experts(model := transformers.AutoModel.from_config(config))
    experts = model.layers[0].mlp.experts
    for expert, own in zip(experts.each, weights, strict=True):
        if all(isinstance(weight.layout, RotatedLayout) for weight in own[:2]):
            own[1].stored[2][0].copy_(own[0].stored[2][0])
        for (name, dense), weight in zip(list(expert.items()), own, strict=True):
            bias = weight.stored[0][-1].new_empty(weight.shape[0]).normal_(std=0.3)
            expert[name] = CompressedLinear(weight, None if dense.bias is None else bias)
    return experts.requires_grad_(False)
