"""Products on the CPU, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import blrinfer
from blrinfer import BlrinferError, TLRMatrix, gemm
from tests.linalg.cases import NAMED, TOLERANCE, exact, products, random_tlr


@settings(max_examples=400)
@given(products())
def test_any_product_in_float64(product):
    product.check()


@settings(max_examples=100)
@given(products(), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_any_product_in_narrower_types(product, dtype):
    product.check(dtype)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", NAMED)
def test_named_products(name, dtype):
    NAMED[name].check(dtype)


@pytest.fixture
def pair():
    return random_tlr([16, 16, 7], [16, 9], 4), random_tlr([16, 9], [12, 12], 3, diagonal=True)


def test_gemm_makes_its_result_and_takes_transposed_views(pair):
    a, b = pair
    torch.testing.assert_close(gemm(a, b), exact(a) @ exact(b))
    torch.testing.assert_close(gemm(b.T, a.T), gemm(b, a, trans_a=True, trans_b=True))
    torch.testing.assert_close(gemm(b.T, a.T), gemm(a, b).T)
    torch.testing.assert_close(a @ b, exact(a) @ b)
    torch.testing.assert_close(a @ torch.ones(25).double(), exact(a).sum(1))
    assert gemm(a, torch.empty(25, 0).double()).shape == (39, 0)


def test_an_analysis_serves_other_values_and_refuses_other_ranks(pair):
    a, b = pair
    analysis, other = blrinfer.analyze_gemm(a, b), random_tlr([16, 16, 7], [16, 9], 4)
    torch.testing.assert_close(analysis(other, b), exact(other) @ exact(b))
    with pytest.raises(BlrinferError, match="other ranks, tiles or strides of a"):
        analysis(random_tlr([16, 16, 7], [16, 9], 5), b)
    with pytest.raises(BlrinferError, match="other strides of out"):
        analysis(a, b, torch.empty(24, 39).double().T)


def test_float32_stays_exact_whatever_torch_is_told(pair):
    a, b = (matrix.to(torch.float32) for matrix in pair)
    expected, matmul = gemm(a, b), torch.backends.mkldnn.matmul
    earlier, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(gemm(a, b), expected) and matmul.fp32_precision == "bf16"
    finally:
        matmul.fp32_precision = earlier


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: gemm(b, a), r"shapes do not match: op\(a\) is 25x24 and op\(b\) 39x25"),
        (lambda a, b: gemm(a, random_tlr([9, 16], [4], 1)), "tilings do not match.*16, 9 wide.*9, 16 high"),
        (lambda a, b: gemm(a, b.to(torch.float32)), "type torch.float64 and b torch.float32"),
        (lambda a, b: gemm(a, b.to("meta")), "device cpu and b on meta"),
        (lambda a, b: gemm(a, b, torch.empty(39, 24)), "type torch.float64 and out torch.float32"),
        (lambda a, b: gemm(a, b, torch.empty(24, 39).double()), r"out has the shape \(24, 39\)"),
        (lambda a, b: gemm(a, b, torch.empty(1, 24).double().expand(39, 24)), r"out has strides \(0, 1\)"),
        (lambda a, b: gemm(a, torch.empty(50, 6).double()[::2, ::2]), "b has strides"),
        (lambda a, b: gemm(a, b, beta=1), "no out for it to scale"),
        (lambda a, b: gemm(a, b, alpha=1j), "alpha must be a real number"),
        (lambda a, b: gemm(a, b, workspace_bytes=64), r"needs at least \d+"),
        (lambda a, b: gemm(a, b, workspace_bytes="1GB"), "workspace_bytes must be a whole number"),
        (lambda a, b: gemm(a, b, tf32=True), "TF32 needs float32 on a GPU"),
        (lambda a, b: gemm(exact(a), exact(b)), "neither operand"),
        (lambda a, b: gemm(a, [[1.0]]), "it is a list"),
        (lambda a, b: gemm(a, exact(b).requires_grad_()), "no gradient"),
        (lambda a, b: blrinfer.analyze_gemm(a, b, overlap=True), "streams of a GPU"),
        (lambda a, b: blrinfer.gemm_workspace(a, b).for_runs(0), "runs must be"),
    ],
)
def test_mistakes_are_named(call, message, pair):
    with pytest.raises(BlrinferError, match=message):
        call(*pair)


def test_a_forced_back_end_that_cannot_run_is_an_error(pair, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", "cublas")
    with pytest.raises(BlrinferError, match="cublas cannot run"):
        gemm(*pair)


@given(st.tuples(*[st.integers(0, 8)] * 4), st.booleans())
def test_out_is_refused_exactly_where_it_overlaps_a_dense_operand(corners, transposed):
    a, whole = random_tlr([4], [4], 2), torch.randn(12, 12).double()
    b, out = (whole[top : top + 4, left : left + 4] for top, left in (corners[:2], corners[2:]))
    b, kept = b.T if transposed else b, whole.clone()
    if abs(corners[0] - corners[2]) < 4 and abs(corners[1] - corners[3]) < 4:
        with pytest.raises(BlrinferError, match="out overlaps b"):
            gemm(a, b, out)
        assert torch.equal(whole, kept)
    else:
        torch.testing.assert_close(gemm(a, b, out), exact(a) @ b)


def test_out_that_is_an_operands_factor_is_refused():
    a = random_tlr([4], [4], 4)
    with pytest.raises(BlrinferError, match="out overlaps a"):
        gemm(a, a, a.factors(0, 0)[0])


@settings(max_examples=40)
@given(products(), st.sampled_from([0.5, 1e-2, 1e-9]), st.booleans())
def test_any_compressed_product_meets_its_tolerance(product, tol, diagonal):
    a, b = product.operands(torch.float64, "cpu")
    flags = product.transposes
    grid = blrinfer.gemm_compressed(a, b, None, 1, 0, *flags, tol=0.9)
    c = random_tlr(grid.heights, grid.widths, 2, diagonal=True)
    result = blrinfer.gemm_compressed(a, b, c, product.alpha, product.beta, *flags, tol=tol, dense_diagonal=diagonal)
    expected = gemm(a, b, exact(c), product.alpha, product.beta, *flags)
    assert (exact(result) - expected).norm() <= tol * expected.norm()


def test_a_compressed_product_has_low_ranks_and_never_holds_more_than_a_tile():
    points = torch.linspace(0, 1, 1024).double()
    kernel = torch.exp(-(points[:, None] - points).abs() / 0.1)
    a = TLRMatrix.from_dense(kernel, 128, tol=1e-10, dense_diagonal=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = blrinfer.gemm_compressed(a, a, tol=1e-8, dense_diagonal=True)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= kernel.nbytes / 8
    assert result.ranks.max() == 2 and (exact(result) - kernel @ kernel).norm() <= 1.1e-8 * (kernel @ kernel).norm()
