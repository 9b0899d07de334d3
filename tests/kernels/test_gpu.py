"""Every back end on a GPU, against float64."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.grid import Grid
from blrinfer.kernels import backends, plan
from blrinfer.kernels.plan import JOB_WIDTHS
from blrinfer.kernels.tuning import HopperConfig
from tests.kernels.cases import ALIGNED, BLASTS, MONARCH, NARROW, SMALL, BlastCase, Case, layout
from workbench.graphs import captured
from workbench.synthetic import varied_layout

pytestmark = pytest.mark.gpu

LAYOUTS = SMALL | ALIGNED


@pytest.fixture(params=backends.BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", request.param)
    return request.param


def needs_hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")


def check_stages(case, tokens):
    x = case.input(tokens)
    case.check(x, case.run_layer(x, case.route(tokens).run))


@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.float16, True)], ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_matches_float64(name, dtype, bias, backend):
    case = Case(LAYOUTS[name], dtype, "cuda", bias)
    for tokens in (1, 13, 77, 5003):
        check_stages(case, tokens)


@pytest.mark.parametrize("pivoted", [False, True])
@pytest.mark.parametrize(
    ("shape", "grid"), [((4096, 4096), "4x4"), ((8192, 2048), "strips:4"), ((2048, 8192), "strips:4")]
)
def test_large_layers(shape, grid, pivoted, backend):
    case = Case(varied_layout(*shape, Grid.parse(grid), 0.5, pivoted), torch.bfloat16, "cuda", bias=False)
    for tokens in (1, 16, 17, 100, 300, 1025, 4099):
        check_stages(case, tokens)


@pytest.mark.parametrize("bias", [False, True])
def test_monarch_of_a_real_size(bias, backend):
    case = Case(MONARCH, torch.bfloat16, "cuda", bias)
    for tokens in (1, 16, 17, 1025, 4099):
        check_stages(case, tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_stage_at_one_token(dtype):
    check_stages(Case(NARROW, dtype, "cuda"), 1)


@pytest.mark.parametrize(
    ("height", "width", "rank", "interleaved"), [(256, 688, 96, False), (120, 40, 16, True), (264, 128, 48, False)]
)
def test_monarch_as_one_kernel(height, width, rank, interleaved):
    needs_hopper()
    case = Case(layout([height] * 8, [width] * 3, [[rank] * 3] * 8, interleaved=interleaved), torch.float16, "cuda")
    assert case.route(2001).names[0] == "triton-fused"
    check_stages(case, 2001)


@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.float16, True)], ids=str)
@pytest.mark.parametrize("shape", [*BLASTS.values(), BlastLayout(16, 16, 688, 256, 1488)], ids=str)
def test_blast_matches_float64_in_a_graph_too(shape, dtype, bias, backend):
    case = BlastCase(shape, dtype, "cuda", bias)
    for tokens in (1, 3, 13, 1025):
        x, results = case.input(tokens), []
        case.check(x, case(x))
        replay = captured([lambda x=x, results=results: results.append(case(x))])
        x.normal_()
        replay()
        case.check(x, results[-1])


@pytest.mark.parametrize("width", JOB_WIDTHS)
@pytest.mark.parametrize("name", ALIGNED)
def test_hopper_kernel_with_many_jobs_a_program(name, width):
    needs_hopper()
    case = Case(ALIGNED[name], torch.float16, "cuda")
    for tokens in (128 * 19 + 1, 129, 127, 65, 3):
        x = case.input(tokens)
        case.check(x, case.run_layer(x, case.route_with([HopperConfig(width)] * 2, True, 7).run))


@pytest.mark.parametrize("processors", [7, 100])
@pytest.mark.parametrize("width", [4, 2, 1])
@pytest.mark.parametrize("name", ["aligned-grid", "aligned-outer-pivots", "aligned-inner-pivots"])
def test_overlapped_stages_with_many_jobs_never_read_too_soon(name, width, processors):
    """With fewer programs than multiprocessors, stage 2 starts the moment that stage 1 lets it."""
    needs_hopper()
    case = Case(ALIGNED[name], torch.float16, "cuda")
    kernel = case.route_with([HopperConfig(width, overlap=True)] * 2, True, processors).run
    for tokens in (129, 128 * 19 + 1, 128 * 40):
        x, results = case.input(tokens), []
        case.check(x, expected := case.run_layer(x, kernel))
        captured([lambda x=x, results=results: results.append(case.run_layer(x, kernel))] * 8)()
        assert all(torch.equal(result, expected) for result in results)


def test_a_new_length_compiles_no_hopper_kernel():
    case = Case(varied_layout(4096, 4096, Grid(2, 2), 0.5), torch.float16, "cuda")
    needs_hopper()
    from blrinfer.kernels.hopper.kernel import hopper_stage

    case(case.input(1))
    compiled = hopper_stage.device_caches[0][0]
    before = set(compiled)
    for tokens in (100, 300, 600, 1000, 4000):
        assert case.route(tokens).names == ("triton-hopper",) * 2
        case(case.input(tokens))
    assert set(compiled) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_types(dtype, backend):
    case = Case(SMALL["ragged"], dtype, "cuda")
    if backend.startswith("triton"):
        with pytest.raises(BlrinferError, match="needs bfloat16 or float16"):
            case(case.input(5))
    else:
        check_stages(case, 37)


def test_input_that_is_not_16_byte_aligned(backend):
    case = Case(SMALL["grid"], torch.bfloat16, "cuda", bias=False)
    x = case.input(14).flatten()[1 : 1 + 13 * 200].view(13, 200)
    case.check(x, case(x))


@pytest.mark.parametrize("tokens", [1, 5003])
def test_cuda_graph_with_no_host_synchronisation(tokens, backend):
    case = Case(ALIGNED["aligned-grid"], torch.bfloat16, "cuda", bias=False)
    x = case.input(tokens)
    case(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = case(x)
    x.normal_()
    graph.replay()
    case.check(x, y)


def test_chain_of_layers_sees_each_output_whole(backend):
    """Each kernel may start before the last has ended, and buffers are reused at once."""
    case = Case(varied_layout(4096, 4096, Grid(4, 4), 0.5), torch.bfloat16, "cuda", bias=False)
    for tokens in (1, 100, 1025, 4099):
        x = y = case.input(tokens)
        with torch.no_grad():
            for _ in range(20):
                x = case(x)
                torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                z = y
                for _ in range(20):
                    z = case(z)
        graph.replay()
        assert torch.equal(x, z)


def test_threads_and_streams(backend):
    case = Case(ALIGNED["aligned-inner-pivots"], torch.bfloat16, "cuda", bias=False)
    inputs = [case.input(tokens) for tokens in (1, 77, 5003, 5003)]
    expected = [case(x) for x in inputs]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [case(x) for _ in range(30)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(work, inputs), expected, strict=True):
            assert all(torch.equal(result, wanted) for result in results)


def test_workspace_is_bounded(backend, monkeypatch):
    monkeypatch.setattr(plan, "WORKSPACE_BYTES", 4 * 2**20)
    case = Case(ALIGNED["aligned-grid"], torch.bfloat16, "cuda", bias=False)
    x = case.input(40_001)
    case(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = case(x)
    assert torch.cuda.max_memory_allocated() - before - y.nbytes <= 6 * 2**20
    case.check(x, y)


def test_offsets_past_two_to_the_31(backend):
    if torch.cuda.get_device_properties(0).total_memory < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    case = Case(layout([4096] * 2, [4096] * 2, [[64, 0], [0, 64]], alignment=64), torch.bfloat16, "cuda", False)
    x = case.input(2**18 + 300)
    y = case(x)
    case.check(x[-600:], y[-600:])
    del x, y
    torch.cuda.empty_cache()
