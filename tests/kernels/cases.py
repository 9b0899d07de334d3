"""Layouts that the back ends are tested on, and the float64 reference that they are held to."""

import torch
from hypothesis import strategies as st

from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.codecs import CODECS, FLOAT
from blrinfer.formats.rotated import ROTATIONS, RotatedLayout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.weight import Weight
from blrinfer.kernels import dispatch, ops
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.plan import plan_for
from blrinfer.kernels.tuning import Request
from workbench.routes import route_with
from workbench.synthetic import random_weight

# Relative RMS error. The intermediate and the output are each rounded once, which gives about 0.6 of these.
TOLERANCE = {torch.bfloat16: 4.5e-3, torch.float16: 6e-4, torch.float32: 2e-6, torch.float64: 1e-14}


def layout(heights, widths, ranks, pivots=None, side="inner", alignment=8, interleaved=False):
    pivots = pivots or [[0] * len(widths)] * len(heights)
    tables = (tuple(map(tuple, table)) for table in (ranks, pivots))
    return TLRLayout(tuple(heights), tuple(widths), *tables, side, alignment, interleaved)


SMALL = {
    "whole": layout([72], [200], [[19]]),
    "ragged": layout([64, 40, 13], [48, 80, 37], [[5, 33, 0], [40, 1, 17], [13, 0, 9]]),
    "dense-tiles": layout([64, 24], [48, 37], [[48, 11], [3, 37]], [[48, 0], [0, 37]]),
    "empty-row-and-column": layout([32, 40], [64, 24], [[0, 0], [16, 0]]),
    "all-empty": layout([32, 8], [24], [[0], [0]]),
    "grid": layout([96, 160], [128, 72], [[24, 56], [88, 8]]),
    "outer-pivots": layout([96, 104, 40], [136], [[56], [90], [40]], [[48], [88], [40]], "outer"),
    "inner-pivots": layout([152], [88, 72, 64], [[40, 70, 9]], [[32, 64, 0]]),
    "inner-pivots-in-rows": layout([88, 72], [120], [[40], [64]], [[32], [56]]),
    "interleaved": layout([24] * 3, [40] * 3, [[8] * 3] * 3, interleaved=True),
}

# Every size is a multiple of 64, so the Hopper kernel takes these.
ALIGNED = {
    "aligned-grid": layout([320, 512], [448, 256, 192], [[64, 192, 0], [320, 128, 192]], alignment=64),
    "aligned-dense-tile": layout([384, 192], [320, 320], [[320, 64], [0, 0]], [[320, 0], [0, 0]], alignment=64),
    "aligned-outer-pivots": layout(
        [576, 576, 512, 128], [640], [[384], [128], [64], [128]], [[320], [64], [0], [128]], "outer", 64
    ),
    "aligned-inner-pivots": layout([704], [576, 512, 448], [[384, 192, 128]], [[320, 128, 64]], alignment=64),
}
MONARCH = layout([256] * 16, [256] * 16, [[64] * 16] * 16, interleaved=True)
NARROW = layout([4096], [2048], [[320]], [[256]], alignment=64)  # as a layer of queries often is


@st.composite
def layouts(draw, alignments=(1, 2, 8), most=40):
    alignment = draw(st.sampled_from(alignments))
    sizes = st.lists(st.integers(1, most), min_size=1, max_size=4)
    heights, widths = draw(sizes), draw(sizes)
    side = draw(st.sampled_from(["inner", "outer"])) if len(widths) == 1 else "inner"

    def tile(height, width):
        kind = draw(st.sampled_from(["plain", "pivoted", "dense"]))
        if kind == "dense":
            return (width if side == "inner" else height,) * 2
        rank = draw(st.integers(0, min(height, width)))
        return rank, draw(st.integers(0, rank // alignment)) * alignment if kind == "pivoted" else 0

    tiles = [[tile(height, width) for width in widths] for height in heights]
    ranks, pivots = ([[tile[part] for tile in row] for row in tiles] for part in (0, 1))
    interleaved = len(set(heights)) == 1 and not any(map(any, pivots)) and draw(st.booleans())
    return layout(heights, widths, ranks, pivots, side, alignment, interleaved)


def rotated(heights, widths, ranks, rotation, alignment=16):
    """A rank of None makes a dense tile."""
    pivots = tuple(tuple(w if r is None else 0 for r, w in zip(row, widths, strict=True)) for row in ranks)
    ranks = tuple(tuple(w if r is None else r for r, w in zip(row, widths, strict=True)) for row in ranks)
    return RotatedLayout(tuple(heights), tuple(widths), ranks, pivots, alignment=alignment, rotation=rotation)


ROTATED = {
    "odd": rotated([20, 33], [23, 41], [[None, 5], [0, None]], 1, 1),
    "padded": rotated([50, 16, 70], [40, 312], [[None, 21], [0, 0], [19, None]], 8),
    "aligned": rotated([128, 192], [128, 448], [[64, None], [None, 128]], 64, 64),
    "dense": rotated([72], [576], [[None]], 64, 64),
    "empty": rotated([24], [32], [[0]], 32),
}


@st.composite
def rotated_layouts(draw):
    rotation = draw(st.sampled_from(ROTATIONS))
    heights = draw(st.lists(st.integers(1, 50), min_size=1, max_size=3))
    widths = [rotation * n for n in draw(st.lists(st.integers(1, max(2, 50 // rotation)), min_size=1, max_size=3))]
    ranks = [[draw(st.none() | st.integers(0, min(height, width))) for width in widths] for height in heights]
    return rotated(heights, widths, ranks, rotation, draw(st.sampled_from([1, 8, 16, 64])))


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


class Case:
    """A random layer, or that of a given weight, and inputs for it."""

    def __init__(self, layout, dtype, device="cpu", bias=True, codec=FLOAT):
        self.weight = layout if isinstance(layout, Weight) else random_weight(layout, dtype, device, codec)
        self.layout, self.dtype, self.device, self.key = self.weight.layout, dtype, device, self.weight.key
        self.tensors = list(self.weight.tensors.values())
        self.bias = torch.randn(self.layout.shape[0], dtype=dtype, device=device) if bias else None
        self.plan = plan_for(self.key)
        self.table = self.plan.new_table(device)
        self.variant = Variant(self.table.device, dtype, bias)

    def input(self, *shape):
        return torch.randn(*shape, self.layout.shape[1], dtype=self.dtype, device=self.device)

    def __call__(self, x):
        return ops.linear(x, self.tensors, self.bias, self.table, self.key)

    def route(self, tokens):
        return dispatch.route_for(self.plan, tokens, *self.variant)

    def route_with(self, configs, hopper, processors=132, tokens=2**10):
        return route_with(self.plan, configs, hopper, self.variant, processors, tokens)

    def request(self, tokens, hopper, processors=132, number=0):
        return Request(self.plan, self.plan.codec, tokens, "auto", self.variant, processors, hopper, number)

    def run_layer(self, x, kernel, intermediates=None):
        """Run into buffers of NaN, so that a column that is not written, or is read too soon, shows."""
        widths = self.plan.intermediates if intermediates is None else intermediates
        buffers = [x.new_full((len(x), n), torch.nan) for n in (*widths, self.layout.shape[0])]
        kernel((x, *buffers), self.weight.stored if self.plan.encoded else self.tensors, self.bias, self.table)
        return buffers[-1]

    def run_stages(self, x, first, second):
        kernels = [first if self.plan.intermediates[0] else lambda *_: None, second]
        return self.run_layer(x, dispatch.in_turn(self.plan, kernels))

    @property
    def tolerance(self):
        """Decoding rounds the factors once more."""
        return TOLERANCE[self.dtype] * (1.4 if self.plan.encoded else 1)

    def exact_weight(self):
        wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in self.tensors]
        return Weight.from_tensors(self.layout, self.plan.codec, wide)

    def exact(self, x):
        return x.double() @ self.exact_weight().to_dense().T + (0 if self.bias is None else self.bias.double())

    def check(self, x, y, tolerance=None):
        assert y.shape == (*x.shape[:-1], self.layout.shape[0]) and y.dtype == self.dtype
        assert relative_error(y, self.exact(x)) <= (tolerance or self.tolerance)


STORAGES = [name for name, codec in CODECS.items() if codec.quantized and not codec.searched]


class CodeCase(Case):
    """The same in 8 or 4 bits."""

    def __init__(self, layout, storage, dtype, device="cpu", bias=True):
        super().__init__(layout, dtype, device, bias, CODECS[storage])


BLASTS = {
    "square": BlastLayout(4, 4, 48, 32, 40),
    "odd": BlastLayout(3, 5, 13, 7, 11),
    "more-rows": BlastLayout(9, 2, 8, 300, 24),
    "sixteen": BlastLayout(16, 16, 8, 296, 8),
}


class BlastCase(Case):
    def exact(self, x):
        """Multiply by the definition, tile by tile."""
        outer, inner, mixing = self.exact_weight().factors()
        rows = ([left * mixing[:, i, j] @ right for j, right in enumerate(inner)] for i, left in enumerate(outer))
        return x.double() @ torch.cat([torch.cat(row, 1) for row in rows]).T + (0 if self.bias is None else self.bias)

    def in_triton(self, x, hopper):
        """Run the Triton kernels, whatever the device."""
        return self.run_layer(x, dispatch.bind(self.request(len(x), hopper), [(dispatch.KERNELS["blast"], None)]).run)
