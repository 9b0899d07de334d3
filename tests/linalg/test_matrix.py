"""Making, converting, saving and loading TLR matrices."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from blrinfer import BlrinferError, CheckpointError, TLRMatrix
from tests.linalg.cases import exact, random_tlr


def decaying(height, width, rate=0.8):
    side = min(height, width)
    left, right = (torch.linalg.qr(torch.randn(size, side).double()).Q for size in (height, width))
    return left * rate ** torch.arange(side).double() @ right.T


def error(approximation, matrix):
    return ((exact(approximation) - matrix).norm() / matrix.double().norm()).item()


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.tuples(st.integers(8, 100), st.integers(8, 100)),
    st.sampled_from([(torch.float64, 1e-13), (torch.float32, 1e-6), (torch.float16, 2e-3), (torch.bfloat16, 0.016)]),
    st.sampled_from([1, 30]),
    st.booleans(),
)
def test_any_matrix_meets_its_tolerance(shape, tile, limit, slack, diagonal):
    matrix, tol = decaying(*shape).to(limit[0]), limit[1] * slack
    found = TLRMatrix.from_dense(matrix, tile, tol=tol, dense_diagonal=diagonal)
    assert (found.shape, found.dtype) == (shape, matrix.dtype) and error(found, matrix) <= tol
    torch.testing.assert_close(found.T.to_dense(), found.to_dense().T)


@pytest.mark.parametrize("method", ["svd", "randomized"])
@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-11])
def test_the_tolerance_is_spent_and_not_passed(tol, method):
    matrix = decaying(700, 600)
    assert 0.8 * tol < error(TLRMatrix.from_dense(matrix, 300, tol=tol, method=method), matrix) <= tol


def test_the_tolerance_is_for_the_whole_matrix_so_faint_tiles_are_empty():
    matrix = torch.block_diag(decaying(32, 32), decaying(32, 32)) + 1e-7 * torch.randn(64, 64)
    ranks = TLRMatrix.from_dense(matrix, 32, tol=1e-2).ranks
    assert ranks[0, 1] == ranks[1, 0] == 0 and ranks.diagonal().min() > 15


@pytest.mark.parametrize("scale", [0.0, 1e-200, 1e200])
def test_any_scale(scale):
    matrix = decaying(40, 40)
    found = TLRMatrix.from_dense(scale * matrix, 16, tol=1e-6).to_dense()
    torch.testing.assert_close(found, scale * matrix, rtol=0, atol=1e-6 * scale)


def test_a_randomized_rank_is_as_good_as_the_svds_and_follows_its_seed():
    matrix = decaying(640, 640, 0.95)
    best, found, again = (TLRMatrix.from_dense(matrix, 320, rank=24, method=m) for m in ("svd", "auto", "randomized"))
    assert error(best, matrix) < error(found, matrix) < 1.01 * error(best, matrix)
    assert torch.equal(found.to_dense(), again.to_dense())


def test_ranks_by_table_are_capped_by_ragged_tiles():
    found = TLRMatrix.from_dense(torch.randn(20, 35), 16, rank=[[1, 0, 9], [7, 2, 9]])
    assert (found.heights, found.widths, found.ranks.tolist()) == ((16, 4), (16, 16, 3), [[1, 0, 3], [4, 2, 3]])


def test_factors_come_back_and_the_transpose_shares_them():
    u, v, block = torch.randn(6, 2), torch.randn(5, 2), torch.randn(6, 4)
    matrix = TLRMatrix.from_factors([[None, (u, v)]], [block])
    torch.testing.assert_close(matrix.to_dense(), torch.cat([block, u @ v.T], 1))
    assert torch.equal(matrix.factors(0, 1)[1], v) and torch.equal(matrix.T.diagonal_tiles[0], block.T)
    assert matrix.T.factors(1, 0)[0].data_ptr() == matrix.factors(0, 1)[1].data_ptr()
    assert matrix.nbytes == 4 * (4 * 11 + 24) and matrix.to(torch.float16).nbytes == 2 * (8 * 11 + 24)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: TLRMatrix.from_dense(m), "either rank or tol"),
        (lambda m: TLRMatrix.from_dense(m, rank=2, tol=0.1), "either rank or tol"),
        (lambda m: TLRMatrix.from_dense(m, rank=-1), "rank must be"),
        (lambda m: TLRMatrix.from_dense(m, 4, rank=[[1, 2]]), "2x2 table"),
        (lambda m: TLRMatrix.from_dense(m, 0, rank=1), "tile must be"),
        (lambda m: TLRMatrix.from_dense(m, tol=0), "need at least"),
        (lambda m: TLRMatrix.from_dense(m.bfloat16(), tol=1e-4), "bfloat16 need at least 0.016"),
        (lambda m: TLRMatrix.from_dense(m, rank=1, method="qr"), "method 'qr'"),
        (lambda m: TLRMatrix.from_dense(m / 0, rank=1), "not finite"),
        (lambda m: TLRMatrix.from_dense(m.long(), rank=1), "torch.int64"),
        (lambda m: TLRMatrix.from_dense(m[0], rank=1), "two dimensions"),
        (lambda m: TLRMatrix.from_dense(m[:0], rank=1), "no tiles"),
        (lambda m: TLRMatrix.from_factors([[(m, m[:, :3])]]), "have 8 and 3 columns"),
        (lambda m: TLRMatrix.from_factors([[(m, m), (m[:5], m)]]), r"tile row 0 has the sizes \[5, 8\]"),
        (lambda m: TLRMatrix.from_factors([[(m, m), None]]), "tile column 1 has no size"),
        (lambda m: TLRMatrix.from_factors([[(m, m)], []]), "same, positive length"),
        (lambda m: TLRMatrix.from_factors([[(m, m.double())]]), "one type and device"),
        (lambda m: TLRMatrix.from_factors([[(m, m)]], [m]), "on the dense diagonal"),
        (lambda m: TLRMatrix.from_factors([[(m[:2], m)]]), "rank 8, outside 0 to 2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(BlrinferError, match=message):
        call(torch.randn(8, 8))


@pytest.fixture
def saved(tmp_path):
    random_tlr([8, 5], [7, 8, 3], 2, diagonal=True).save(tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("rank", [0, [[3, 0, 1], [5, 2, 2]]], ids=str)
@pytest.mark.parametrize("diagonal", [False, True])
def test_a_saved_matrix_or_transpose_loads_as_it_was(rank, diagonal, saved):
    matrix = random_tlr([8, 5], [7, 8, 3], rank, diagonal, torch.bfloat16)
    for original in (matrix, matrix.T):
        original.save(saved)
        loaded = TLRMatrix.load(saved)
        assert torch.equal(loaded.ranks, original.ranks) and torch.equal(exact(loaded), exact(original))
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "version 2.*upgrade"),
        ({"ranks": [[0, 4, 2], [2, 0, 2]]}, "tensor outer has shape"),
        ({"ranks": [[0, -2, 2], [2, 0, 2]]}, "rank -2"),
        ({"ranks": [[2, 0, 2], [2, 0, 2]]}, "factors on its dense diagonal"),
        ({"pivots": [[0, 2, 0], [0, 0, 0]]}, "pivoted tiles"),
    ],
)
def test_a_record_that_cannot_be_right_is_refused(change, message, saved):
    with safe_open(saved, "pt") as file:
        ((key, record),) = file.metadata().items()
    tensors = {name: tensor.clone() for name, tensor in load_file(saved).items()}
    save_file(tensors, saved, {key: json.dumps(json.loads(record) | change)})
    with pytest.raises(CheckpointError, match=message):
        TLRMatrix.load(saved)


def test_truncated_foreign_and_missing_files_are_refused(saved):
    saved.write_bytes(saved.read_bytes()[:-5])
    save_file({"weight": torch.zeros(1)}, foreign := saved.with_name("foreign"))
    for path, message in ((saved, "a.safetensors"), (foreign, "no record"), (saved.with_name("none"), "none")):
        with pytest.raises(CheckpointError, match=message):
            TLRMatrix.load(path)
