"""Layouts that the back ends are tested on, and the float64 reference that they are held to."""

import torch
from hypothesis import strategies as st

from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.quantized import STORAGES, Codes
from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels.blast.linear import blast_linear
from blrinfer.kernels.dispatch import in_turn, plan_for
from blrinfer.kernels.linear import tlr_linear
from blrinfer.kernels.quantized.dispatch import key_of, quantized_plan_for
from blrinfer.kernels.quantized.linear import quantized_linear
from workbench.synthetic import random_blast, random_codes, random_matrix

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


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


class Case:
    """A random layer, and inputs for it."""

    def __init__(self, layout, dtype, device="cpu", bias=True):
        self.layout, self.dtype, self.device = layout, dtype, device
        self.matrix = random_matrix(layout, dtype, device)
        self.factors = self.matrix.inner, self.matrix.outer
        self.bias = torch.randn(layout.shape[0], dtype=dtype, device=device) if bias else None
        self.plan = plan_for(layout.key)
        self.table = self.plan.new_table(device)

    def input(self, *shape):
        return torch.randn(*shape, self.layout.shape[1], dtype=self.dtype, device=self.device)

    def __call__(self, x):
        return tlr_linear(x, self.matrix.outer, self.matrix.inner, self.bias, self.table, self.layout.key)

    def run_layer(self, x, kernel):
        """Run into buffers of NaN, so that a column that is not written, or is read too soon, shows."""
        middle, y = (x.new_full((len(x), n), torch.nan) for n in (self.plan.rank, self.layout.shape[0]))
        kernel(x, *self.factors, self.bias, middle, y, self.table)
        return y

    def run_stages(self, x, first, second):
        return self.run_layer(x, in_turn(first if self.plan.rank else lambda *_: None, second))

    @property
    def tolerance(self):
        return TOLERANCE[self.dtype]

    def check(self, x, y, tolerance=None):
        exact = self.matrix._replace(outer=self.matrix.outer.double(), inner=self.matrix.inner.double())
        expected = x.double() @ exact.to_dense().T + (0 if self.bias is None else self.bias.double())
        assert y.shape == expected.shape and y.dtype == self.dtype
        assert relative_error(y, expected) <= (tolerance or self.tolerance)


class CodeCase(Case):
    """The same in 8 or 4 bits."""

    def __init__(self, layout, storage, dtype, device="cpu", bias=True):
        super().__init__(layout, dtype, device, bias)
        stored = random_codes(layout, STORAGES[storage], dtype, device)
        self.factors = Codes(stored.inner, stored.inner_scales), Codes(stored.outer, stored.outer_scales)
        self.matrix = stored._replace(
            outer_scales=stored.outer_scales.double(), inner_scales=stored.inner_scales.double()
        ).decoded()
        self.key = key_of(layout, stored.storage)
        self.plan = quantized_plan_for(self.key)
        self.table = self.plan.new_table(device)

    def __call__(self, x):
        return quantized_linear(x, *self.factors[::-1], self.bias, self.table, self.key)

    @property
    def tolerance(self):
        """Unpacking rounds both factors once more."""
        return 1.4 * super().tolerance


BLASTS = {
    "square": BlastLayout(4, 4, 48, 32, 40),
    "odd": BlastLayout(3, 5, 13, 7, 11),
    "more-rows": BlastLayout(9, 2, 8, 300, 24),
    "sixteen": BlastLayout(16, 16, 8, 296, 8),
}


class BlastCase:
    def __init__(self, layout, dtype, device="cpu", bias=True):
        self.layout, self.dtype, self.device = layout, dtype, device
        self.matrix = random_blast(layout, dtype, device)
        self.bias = torch.randn(layout.shape[0], dtype=dtype, device=device) if bias else None

    input = Case.input

    def __call__(self, x):
        return blast_linear(x, *self.matrix, self.bias)

    def exact(self, x):
        """By the definition, tile by tile."""
        outer, inner, mixing = (factor.double() for factor in self.matrix)
        rows = ([left * mixing[:, i, j] @ right for j, right in enumerate(inner)] for i, left in enumerate(outer))
        return x.double() @ torch.cat([torch.cat(row, 1) for row in rows]).T + (0 if self.bias is None else self.bias)

    def check(self, x, y):
        assert y.shape == (*x.shape[:-1], self.layout.shape[0]) and y.dtype == self.dtype
        assert relative_error(y, self.exact(x)) <= TOLERANCE[self.dtype]
