"""Random operands, and the float64 reference that products are held to."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

import blrinfer
from blrinfer import TLRMatrix

# Error over the norm of |alpha| |A| |B| + |beta| |C|. There are up to four roundings, and sums are in float32 or wider.
TOLERANCE = {torch.float64: 1e-15, torch.float32: 4e-7, torch.float16: 7e-4, torch.bfloat16: 6e-3}


def random_tlr(heights, widths, ranks, diagonal=False, dtype=torch.float64, device="cpu"):
    """`ranks` is a table or one number. Each is capped by its tile."""
    ranks = torch.as_tensor(ranks).expand(len(heights), len(widths)).tolist()

    def normal(*shape):
        return (torch.randn(shape, device=device, dtype=torch.float64) / shape[0] ** 0.25).to(dtype)

    def tile(i, j):
        rank = 0 if diagonal and i == j else min(ranks[i][j], heights[i], widths[j])
        return normal(heights[i], rank), normal(widths[j], rank)

    tiles = [[tile(i, j) for j in range(len(widths))] for i in range(len(heights))]
    dense = [normal(*shape) for shape in zip(heights, widths, strict=False)]
    return TLRMatrix.from_factors(tiles, dense if diagonal else None)


def exact(matrix, magnitudes=False):
    """The matrix in float64, or the product of its factors' magnitudes, without the library's products."""
    wide = (lambda tensor: tensor.double().abs()) if magnitudes else torch.Tensor.double
    if isinstance(matrix, torch.Tensor):
        return wide(matrix)
    rows = [[matrix.factors(i, j) for j in range(len(matrix.widths))] for i in range(len(matrix.heights))]
    rows = [[wide(u) @ wide(v).T for u, v in row] for row in rows]
    for i, tile in enumerate(matrix.diagonal_tiles or ()):
        rows[i][i] = wide(tile)
    return torch.cat([torch.cat(row, 1) for row in rows])


def dense(height, width, form, dtype, device):
    """`form` is "rows" or "columns", or either as a "slice of" a larger matrix that starts off any boundary."""
    shape = (width, height) if "columns" in form else (height, width)
    margin = 3 * ("slice" in form)
    matrix = torch.randn(shape[0] + margin, shape[1] + margin, device=device).to(dtype)[margin:, margin:]
    return matrix.T if "columns" in form else matrix


FORMS = ("rows", "columns", "slice of rows", "slice of columns")


@dataclass
class Product:
    """Sizes are those of op(a) and op(b). An operand is a table of ranks, or one of FORMS."""

    heights: list
    depths: list
    widths: list
    a: object
    b: object
    diagonals: tuple = (False, False)
    transposes: tuple = (False, False)
    out: str = "rows"
    alpha: float = 1.0
    beta: float = 0.0
    budget: float = 1.0  # from 0, the least, to 1, the most

    def operands(self, dtype, device):
        found = []
        shapes = ((self.heights, self.depths), (self.depths, self.widths))
        for kind, (rows, columns), diagonal, flag in zip(
            (self.a, self.b), shapes, self.diagonals, self.transposes, strict=True
        ):
            rows, columns = (columns, rows) if flag else (rows, columns)
            if isinstance(kind, str):
                found.append(dense(sum(rows), sum(columns), kind, dtype, device))
            else:
                ranks = torch.as_tensor(kind).t() if flag else kind
                found.append(random_tlr(rows, columns, ranks, diagonal, dtype, device))
        return found

    def check(self, dtype=torch.float64, device="cpu", **options):
        """With beta = 0 the result starts as NaN. What lies around it must not change."""
        (a, b), flags = self.operands(dtype, device), dict(zip(("trans_a", "trans_b"), self.transposes, strict=True))
        out = dense(sum(self.heights), sum(self.widths), self.out, dtype, device)
        before = out.double().clone() * bool(self.beta)
        if not self.beta:
            out.fill_(torch.nan)
        whole = out if out._base is None else out._base
        around = whole.clone()
        memory = blrinfer.gemm_workspace(a, b, **flags, **options)
        budget = memory.least + int(self.budget * (memory.most - memory.least))
        analysis = blrinfer.analyze_gemm(a, b, out, workspace_bytes=budget, **flags, **options)
        assert analysis(a, b, out, self.alpha, self.beta) is out and analysis.workspace_bytes <= budget

        def product(magnitudes):
            left, right = (exact(m, magnitudes) for m in (a, b))
            return (left.T if self.transposes[0] else left) @ (right.T if self.transposes[1] else right)

        error = (out - (self.alpha * product(False) + self.beta * before)).norm()
        scale = (abs(self.alpha) * product(True) + abs(self.beta) * before.abs()).norm()
        assert error <= TOLERANCE[dtype] * scale
        # That bound grows with the depth, where errors of random sign do not.
        assert out.numel() < 1000 or error <= 4 * TOLERANCE[dtype] * out.double().norm()
        if "slice" in self.out:
            assert torch.equal(whole[:3], around[:3]) and torch.equal(whole[:, :3], around[:, :3])
        return analysis


@st.composite
def products(draw, most=20):
    sizes = st.lists(st.integers(1, most), min_size=1, max_size=4)
    heights, depths, widths = draw(sizes), draw(sizes), draw(sizes)

    def ranks(rows, columns):
        return draw(st.integers(0, most) | st.just([[draw(st.integers(0, most)) for _ in columns] for _ in rows]))

    a, b, forms = ranks(heights, depths), ranks(depths, widths), st.sampled_from(FORMS)
    a, b = draw(st.sampled_from([(a, b), (a, b), (a, draw(forms)), (draw(forms), b)]))
    flags, scalars = st.tuples(st.booleans(), st.booleans()), st.sampled_from([0.0, 1.0, -0.5, 3.0])
    rest = (flags, flags, forms, scalars, scalars, st.sampled_from([0.0, 0.1, 0.5, 1.0]))
    return Product(heights, depths, widths, a, b, *map(draw, rest))


_A, _B = [[5, 0, 17], [9, 24, 3]], [[8, 1, 0, 20], [16, 0, 0, 7], [2, 30, 0, 11]]
_RAGGED, _EVEN = ([70, 33], [40, 64, 21], [48, 35, 9, 80]), ([72, 40], [40, 64, 24], [48, 32, 8, 144])
# Between them these reach each step, both orders, and every orientation of a kernel's operands.
NAMED = {
    "ragged": Product(*_RAGGED, _A, _B, (True, True), (False, True), "slice of rows", -0.5, 2.0, budget=0.0),
    "aligned": Product(*_EVEN, _A, _B, (True, True), (True, False), "rows", 2.0, -1.0, budget=0.3),
    "left order": Product(*_EVEN, 24, _B, out="columns"),
    "equal ranks": Product([64] * 3, [64] * 3, [64] * 3, 8, 8, budget=0.5),
    "tlr by dense": Product(*_EVEN[:2], [600], _A, "columns", (True, False), beta=1.0, budget=0.0),
    "dense by tlr": Product([264], *_EVEN[1:], "rows", _B, (False, True), (False, True)),
}
