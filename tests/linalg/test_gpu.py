"""Products on a GPU, through every back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import blrinfer
from blrinfer import BlrinferError, TLRMatrix
from blrinfer.kernels.backends import BACKENDS
from tests.linalg.cases import NAMED, TOLERANCE, Product, exact, random_tlr

pytestmark = pytest.mark.gpu


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", request.param)
    return request.param


def large_pair(dtype=torch.bfloat16):
    return [random_tlr([512] * 8, [512] * 8, torch.randint(16, 33, (8, 8)), False, dtype, "cuda") for _ in "ab"]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", NAMED)
def test_named_products(name, dtype, backend):
    if (backend == "cublas" and name == "ragged") or (backend.startswith("triton") and dtype == torch.float64):
        with pytest.raises(BlrinferError, match=f"{backend} cannot run"):
            NAMED[name].check(dtype, "cuda")
    else:
        NAMED[name].check(dtype, "cuda")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [0.0, 0.3, 1.0])
def test_large_product_in_runs(budget, overlap, backend):
    ranks = torch.randint(0, 100, (2, 6, 6)).tolist()
    product = Product(*[[512] * 6] * 3, *ranks, budget=budget)
    assert (product.check(torch.bfloat16, "cuda", overlap=overlap).runs == 1) == (budget == 1)


def test_tf32_is_used_when_asked_for_and_only_then(backend):
    (a, b), matmul = large_pair(torch.float32), torch.backends.cuda.matmul
    expected = exact(a) @ exact(b)

    def error(tf32):
        return (blrinfer.gemm(a, b, tf32=tf32) - expected).norm() / expected.norm()

    assert 5e-5 < error(True) < 3e-3
    earlier, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert error(False) < 2e-6 and matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = earlier


@pytest.mark.parametrize("overlap", [False, True])
def test_an_analysis_replays_in_a_cuda_graph(overlap, backend):
    a, b = large_pair()
    budget = blrinfer.gemm_workspace(a, b, overlap=overlap).for_runs(4)
    analysis, graph = blrinfer.analyze_gemm(a, b, workspace_bytes=budget, overlap=overlap), torch.cuda.CUDAGraph()
    out = analysis(a, b)
    with torch.cuda.graph(graph):
        analysis(a, b, out)
    a.factors(3, 3)[0].mul_(5)
    graph.replay()
    assert torch.equal(out, analysis(a, b))


@pytest.mark.parametrize("runs", [1, 5, 1000])
@pytest.mark.parametrize("kinds", ["tlr tlr", "tlr dense", "dense tlr"])
def test_peak_memory_is_within_the_budget(kinds, runs, backend):
    a, b = (m if kind == "tlr" else m.to_dense() for m, kind in zip(large_pair(), kinds.split(), strict=True))
    out, budget = blrinfer.gemm(a, b), blrinfer.gemm_workspace(a, b).for_runs(runs)
    out @ out  # the budget leaves out cuBLAS's own workspace, which a stream's first product allocates
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    blrinfer.analyze_gemm(a, b, workspace_bytes=budget)(a, b, out)
    assert torch.cuda.max_memory_allocated() - before <= budget


def test_threads_and_streams_share_an_analysis(backend):
    a, b = large_pair()
    expected = blrinfer.gemm(a, b)
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(result, expected) for result in [blrinfer.gemm(a, b) for _ in range(5)])

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))


def test_offsets_past_two_to_the_31(backend):
    if torch.cuda.get_device_properties(0).total_memory < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    a = random_tlr([2**15, 2**15, 64], [64], 16, False, torch.bfloat16, "cuda")
    b = random_tlr([64], [2**14] * 2, 16, False, torch.bfloat16, "cuda")
    corner, expected = blrinfer.gemm(a, b)[-128:].clone(), exact(a)[-128:] @ exact(b)
    torch.cuda.empty_cache()
    assert (corner - expected).norm() < 6e-3 * expected.norm()


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float64, 1e-9), (torch.float32, 1e-3)], ids=str)
def test_compression_and_a_compressed_product(dtype, tol):
    points = torch.linspace(0, 1, 1100, device="cuda", dtype=dtype)
    kernel = 1 / (1 + ((points[:, None] - points) / 0.1) ** 2)
    a = TLRMatrix.from_dense(kernel, 512, tol=tol, dense_diagonal=True)
    assert (exact(a) - kernel).norm() <= tol * kernel.norm() and a.ranks.max() < 32
    square, expected = blrinfer.gemm_compressed(a, a, tol=tol), exact(a) @ exact(a)
    assert (exact(square) - expected).norm() <= 1.01 * tol * expected.norm()
