"""Every kernel variant that the rules can choose builds, without a GPU."""

import itertools
import re

import pytest
import torch

import blrinfer
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.grid import Grid
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import backends, dispatch, tuning
from blrinfer.kernels.backends import Card
from blrinfer.kernels.gemm import program
from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.plan import stages
from tests.kernels.cases import (
    ALIGNED,
    MONARCH,
    NARROW,
    ROTATED,
    SMALL,
    STORAGES,
    BlastCase,
    Case,
    CodeCase,
    layout,
    rotated,
)
from tests.kernels.test_experts import on_a_card, routed_input
from tests.kernels.test_trellis import INT8
from tests.linalg.cases import random_tlr
from workbench.synthetic import experts_of, random_weight, varied_layout

triton = pytest.importorskip("triton")

SMALL_CARD_SHARED_BYTES = 99 * 1024
HOPPER_SHARED_BYTES = 227 * 1024


class AbsentCard:
    """Stands in for Triton's driver: it names a target and runs nothing."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0


def compile_only(monkeypatch, capability):
    """Gives a list that gains each kernel that would be launched, compiled from the arguments of the real call."""
    built = []

    def launch(launcher, programs, device, *args):
        options = launcher.constants | launcher.options
        built.append(launcher.kernel.warmup(*args, grid=(1,), **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentCard(capability))
    monkeypatch.setattr(Launcher, "__call__", launch)
    return built


def build(monkeypatch, capability, case, first, make_stage):
    built = compile_only(monkeypatch, capability)
    kernels = [make_stage(case.request(3, capability == 90, number=0 if first else 1)), lambda *_: None]
    case.run_stages(case.input(3), *(kernels if first else kernels[::-1]))
    (kernel,) = built
    return kernel


def run_as_chosen(monkeypatch, case, request):
    monkeypatch.setattr(backends, "card_of", lambda _: Card(9 if request.hopper else 8, request.processors))
    case.run_layer(case.input(request.tokens), dispatch.bind(request, dispatch.choose(request)).run)


def portable_configs():
    """Every configuration that the rules give for some layer, with whether its stage is the first."""
    layouts = [varied_layout(*shape, Grid(4, 4), 0.5) for shape in ((14336, 4096), (4096, 4096), (512, 512))]
    layouts += [varied_layout(4096, 4096, Grid(), 0.8, pivoted=True), NARROW]
    return sorted(
        {
            (tuning.portable_config(stage, tokens, 84), stage.inner)
            for layout in layouts
            for stage in stages(layout)
            for tokens in (1, 64, 256, 4096)
        }
    )


def portable_builds():
    """Each configuration for sm_86, and for one of the other small cards in turn."""
    others = itertools.cycle((80, 87, 89))
    return [(*config, capability) for config in portable_configs() for capability in (86, next(others))]


@pytest.mark.parametrize(("config", "first", "capability"), portable_builds(), ids=str)
def test_portable_kernel_fits_a_small_card(config, first, capability, monkeypatch):
    from blrinfer.kernels.portable.kernel import PortableStage

    case = Case(SMALL["inner-pivots-in-rows"], torch.bfloat16)
    kernel = build(monkeypatch, capability, case, first, lambda request: PortableStage(request, config))
    assert kernel.metadata.shared <= SMALL_CARD_SHARED_BYTES
    ptx = kernel.asm["ptx"]
    assert "mma.sync" in ptx and "cp.async.cg" in ptx and "griddepcontrol" not in ptx


@pytest.mark.parametrize("first", [True, False])
def test_decode_kernel_overlaps_launches_on_hopper(first, monkeypatch):
    from blrinfer.kernels.portable.kernel import PortableStage

    case = Case(ALIGNED["aligned-grid"], torch.float16)
    kernel = build(
        monkeypatch,
        90,
        case,
        first,
        lambda request: PortableStage(request, tuning.portable(request._replace(tokens=1))),
    )
    assert "griddepcontrol.wait" in kernel.asm["ptx"]


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize(("name", "first"), [("aligned-inner-pivots", True), ("aligned-outer-pivots", False)])
def test_hopper_kernel_keeps_its_multiplications_in_flight(name, first, width, monkeypatch):
    from blrinfer.kernels.hopper.stage import HopperStage

    case, config = Case(ALIGNED[name], torch.bfloat16), tuning.HopperConfig(width)
    kernel = build(monkeypatch, 90, case, first, lambda request: HopperStage(request.placed, config, 132, None))
    assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
    # Short of registers, ptxas waits after every multiplication, and says so only in a remark.
    assert 0 < kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA") / 2


@pytest.mark.parametrize("rank", [16, 80, 96, 128])
def test_monarch_kernel_keeps_its_multiplications_in_flight(rank, monkeypatch):
    built, case = compile_only(monkeypatch, 90), Case(layout([256] * 2, [136] * 2, [[rank] * 2] * 2), torch.bfloat16)
    x, config = case.input(3), tuning.fused_monarch(case.request(2**14, True))
    case.run_layer(x, case.route_with([config], True).run)
    (kernel,) = built
    assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
    assert kernel.asm["sass"].count("WARPGROUP.DEPBAR") == 6  # three for each multiplier


@pytest.mark.parametrize(("capability", "tokens"), [(86, 1), (86, 16), (86, 64), (90, 1)])
@pytest.mark.parametrize("storage", STORAGES)
def test_codes_are_unpacked_in_kernels_that_fit_a_small_card(storage, capability, tokens, monkeypatch):
    built, case = compile_only(monkeypatch, capability), CodeCase(ALIGNED["aligned-grid"], storage, torch.bfloat16)
    run_as_chosen(monkeypatch, case, case.request(tokens, capability == 90, 84))
    assert len(built) == 2
    for kernel in built:
        assert kernel.metadata.shared <= SMALL_CARD_SHARED_BYTES
        assert ("griddepcontrol" in kernel.asm["ptx"]) == (capability == 90)


@pytest.mark.parametrize(
    ("pivots", "width", "products"),
    [(None, 4, [False, True, True]), (None, 1, [False, True, True]), ([[256, 0], [0, 0]], 1, [False, True] * 2)],
)
def test_fp8_prefill_is_on_fp8_tensor_cores(pivots, width, products, monkeypatch):
    """A dense tile costs a second pass of rounding."""
    ranks = [[256, 128], [128, 256]]
    case = CodeCase(layout([256] * 2, [256] * 2, ranks, pivots, alignment=64), "fp8", torch.bfloat16)
    built, x = compile_only(monkeypatch, 90), case.input(3)
    case.run_layer(x, case.route_with([tuning.HopperConfig(width)] * 2, True).run)
    assert [bool(re.search(r"wgmma\S*e4m3", kernel.asm["ptx"])) for kernel in built] == products
    assert max(kernel.metadata.shared for kernel in built) <= HOPPER_SHARED_BYTES
    assert 0 < built[1].asm["sass"].count("WARPGROUP.DEPBAR") <= built[1].asm["sass"].count("QGMMA") / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_stage_decodes_in_whole_vectors(dtype, monkeypatch):
    built, case = compile_only(monkeypatch, 90), Case(NARROW, dtype)
    run_as_chosen(monkeypatch, case, case.request(1, True))
    assert built[0].name == "decode_stage" and "ld.global.v4" in built[0].asm["ptx"]


@pytest.mark.parametrize(("capability", "dtype"), [(86, torch.bfloat16), (86, torch.float32), (90, torch.float16)])
@pytest.mark.parametrize("tile", [64, 512])
def test_general_product_loads_vectors_and_fits_a_small_card(tile, capability, dtype, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", "triton")
    monkeypatch.setattr(program, "obstacle_to", lambda *_: None)
    monkeypatch.setattr(program, "card_of", lambda _: Card(capability // 10, 20))
    built, a = compile_only(monkeypatch, capability), random_tlr([tile] * 3, [tile] * 3, tile // 4, False, dtype)
    blrinfer.analyze_gemm(a, a)(a, a)
    assert len(built) == 3
    for kernel in built:
        assert kernel.metadata.shared <= SMALL_CARD_SHARED_BYTES
        assert not re.search(r"(ld|st)\.global\.b(16|32) ", kernel.asm["ptx"])


@pytest.mark.parametrize("capability", [86, 90])
def test_blast_kernels_load_vectors_and_mix_on_tensor_cores(capability, monkeypatch):
    built, case = compile_only(monkeypatch, capability), BlastCase(BlastLayout(16, 16, 8, 688, 1488), torch.bfloat16)
    case.in_triton(case.input(1), capability == 90)
    case.in_triton(case.input(9), capability == 90)
    *decoding, mix = (kernel.asm["ptx"] for kernel in built)
    assert len(decoding) == 2 and "mma.sync" in mix and "st.global.v4" in mix
    assert all("ld.global.v4" in ptx and ("griddepcontrol.wait" in ptx) == (capability == 90) for ptx in decoding)


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
@pytest.mark.parametrize("name", ["odd", "aligned"])
def test_a_trellis_unpacks_in_one_launch_that_stores_whole_vectors(name, capability, dtype, monkeypatch):
    built, case = compile_only(monkeypatch, capability), CodeCase(ROTATED[name], "trellis", dtype)
    monkeypatch.setattr(backends, "card_of", lambda _: Card(capability // 10, 84))
    dispatch._decoder(case.request(1, capability == 90), 0)(case.weight.stored[0], case.table)
    (kernel,) = built
    assert name == "odd" or ("st.global.v4" in kernel.asm["ptx"] and not kernel.metadata.shared)


@pytest.mark.parametrize(
    ("tokens", "capability", "activations"),
    [(1, 80, "int8"), (16, 86, "int8"), (64, 89, "int8"), (256, 86, "int8"), (256, 86, "float"), (1, 90, "float")],
)
def test_trellis_products_load_vectors_and_fit_a_small_card(tokens, capability, activations, monkeypatch):
    built = trellis_kernels(monkeypatch, tokens, capability, activations)
    assert ("write_levels" in built) == (tokens > 128)
    product = built["unpacked_product" if tokens > 128 else "trellis_product"].asm["ptx"]
    assert ("s32.s8.s8" in product) == (activations == "int8" and tokens > 32)
    assert ("griddepcontrol" in product) == (capability == 90)
    assert "cp.async.cg" in product if tokens > 128 else "ld.global.v4" in product
    assert tokens <= 128 or "st.global.b32" not in built["write_levels"].asm["ptx"]
    assert max(kernel.metadata.shared for kernel in built.values()) <= SMALL_CARD_SHARED_BYTES


def test_the_trellis_product_on_hopper_waits_once_in_a_step(monkeypatch):
    kernel = trellis_kernels(monkeypatch, 64, 90, "int8")["trellis_product_on_hopper"]
    assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
    assert 0 < kernel.asm["sass"].count("WARPGROUP.DEPBAR") == kernel.asm["sass"].count("IGMMA") / 4


@pytest.mark.parametrize(("activations", "multiplication"), [("int8", "IGMMA"), ("float", "HGMMA")])
def test_a_long_prefill_on_hopper_unpacks_and_keeps_a_step_in_flight(activations, multiplication, monkeypatch):
    built = trellis_kernels(monkeypatch, 2048, 90, activations)
    kernel = built["unpacked_product_on_hopper"]
    assert "griddepcontrol.wait" in built["write_levels"].asm["ptx"]
    assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
    assert 0 < kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count(multiplication) / 4
    assert "st.global.v4" in kernel.asm["ptx"] and "stmatrix" not in kernel.asm["ptx"]


def trellis_kernels(monkeypatch, tokens, capability, activations):
    built = compile_only(monkeypatch, capability)
    case = Case(ROTATED["aligned"], torch.bfloat16, codec=Trellis(activations=activations))
    monkeypatch.setattr(backends, "card_of", lambda _: Card(capability // 10, 84))
    request = case.request(tokens, capability == 90, 84)
    case.run_layer(case.input(tokens), dispatch.bind(request, dispatch.choose(request)).run, ())
    return {kernel.name: kernel for kernel in built}


def test_interleaving_moves_whole_vectors(monkeypatch):
    built, case = compile_only(monkeypatch, 86), Case(MONARCH, torch.bfloat16)
    configs, x = (tuning.PortableConfig(64, 64, 64, 4, 3),) * 2, case.input(40)
    case.run_layer(x, case.route_with(configs, False).run)
    assert len(built) == 3 and not re.search(r"(ld|st)\.global\.b(16|32) ", built[-1].asm["ptx"])


@pytest.mark.parametrize(("capability", "tokens"), [(86, 1), (90, 300)])
def test_grouped_experts_take_few_launches_that_move_whole_vectors(capability, tokens, monkeypatch):
    built, layers = compile_only(monkeypatch, capability), (rotated([128], [256], [[None]], 64),) * 2
    on_a_card(monkeypatch, capability // 10, 84)
    layers += (rotated([256], [128], [[None]], 64),)
    experts = experts_of([[random_weight(own, torch.bfloat16, "cpu", INT8) for own in layers] for _ in range(4)])
    with torch.no_grad():
        experts(*routed_input(experts, tokens, 2))
    assert len(built) == 5 + (tokens > 1)
    for kernel in built[tokens > 1 :]:
        assert re.search(r"(ld|st)\.global\S*\.v4", kernel.asm["ptx"])
        assert not re.search(r"st\.global\.b8 ", kernel.asm["ptx"])
        assert kernel.metadata.shared <= (HOPPER_SHARED_BYTES if capability == 90 else SMALL_CARD_SHARED_BYTES)
