"""The portable kernel's indexing and masks, in Triton's interpreter.

The interpreter is chosen when Triton is imported, so these tests run in a process of their own.
They use float16, because the interpreter's bfloat16 dot is wrong.
"""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings

from blrinfer.formats.codecs import CODECS
from blrinfer.formats.layout import DenseLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import backends, dispatch
from blrinfer.kernels.backends import Card
from blrinfer.kernels.bands import PADDING, Band, Segment
from blrinfer.kernels.gemm import program
from blrinfer.kernels.trellis.tuning import UnpackedConfig
from blrinfer.kernels.tuning import PortableConfig
from blrinfer.models.embeddings import EMBEDDING_BITS
from blrinfer.models.linear import CompressedLinear
from tests.kernels.cases import BLASTS, ROTATED, SMALL, STORAGES, BlastCase, Case, CodeCase, layout, layouts
from tests.kernels.test_experts import INTERPRETED, check_experts, mixed_experts, on_a_card
from tests.kernels.test_head import check_head
from tests.kernels.test_trellis import check_product, check_unpacking, trellis_case
from tests.linalg.cases import NAMED
from workbench.synthetic import random_weight

pytest.importorskip("triton")

CODE_CONFIGS = (PortableConfig(16, 64, 256, 4, 3, split=4), PortableConfig(16, 128, 64, 4, 3))
CODE_LAYOUTS = {
    "small": SMALL["inner-pivots-in-rows"],
    "aligned": layout([192, 128], [320], [[128], [0]], [[64], [0]], "outer", 64),
}
SLICES = {
    "dense": (DenseLayout(72, 128), 0, 8, 72),
    "dense-cut": (DenseLayout(24, 128), 1, 3, 100),
    "blast": (BLASTS["square"], 0, 48, 192),
    "through-pivots": (SMALL["inner-pivots"], 1, 11, 150),
    "shard": (CODE_LAYOUTS["aligned"], 0, 64, 256),
}
TRELLIS_PRODUCTS = [("odd", "int8", 1), ("padded", "float", 1), ("aligned", "float", 2), ("aligned", "int8", 4)]


def levels_in_torch(case, bands, codes, source, table):
    """Stand in for `write_levels`, since the interpreter runs no Gluon. The padding must not reach the outputs."""
    number, entries = int(bands is case.plan.schedule.inner), table.tolist()
    codec, scales = case.plan.codecs[number], case.weight.stored[number][1]
    values = codec.decode((codes, torch.ones_like(scales)), case.plan.factor_shapes[number])
    levels, panels = source.new_full((bands.lines, PADDING), 99), {panel.codes: panel for panel in codec.panels}
    for at in range(bands.at, bands.at + len(bands.rows) * len(Band._fields), len(Band._fields)):
        band, size = Band(*entries[at : at + len(Band._fields)]), len(Segment._fields)
        for first in range(band.segments_at, band.segments_at + band.segments * size, size):
            segment = Segment(*entries[first : first + size])
            shape, panel = (band.used_rows, segment.depth), panels[segment.codes]
            own = values.as_strided(shape, (panel.stride, 1), panel.target) / (512 if source.is_floating_point() else 1)
            padded = torch.nn.functional.pad(own, (0, -shape[1] % PADDING, 0, -shape[0] % PADDING), value=99)
            tiles = padded.unflatten(1, (-1, PADDING)).unflatten(0, (-1, PADDING)).transpose(1, 2)
            lines = tiles.reshape(-1, 4, 4, 2, PADDING).transpose(1, 2).reshape(-1, PADDING)
            levels[segment.levels :][: len(lines)] = lines
    return levels.view(-1, 4, 2, 8).transpose(1, 2).reshape(-1, PADDING) if source.is_floating_point() else levels


def check(layout, tokens, config, bias=True):
    from blrinfer.kernels.portable.kernel import PortableStage

    case = Case(layout, torch.float16, bias=bias)
    x = case.input(tokens)
    first, second = case.request(tokens, False), case.request(tokens, False, number=1)
    kernels = (PortableStage(own, config) for own in (first, second._replace(interleave=layout.interleaved)))
    case.check(x, case.run_stages(x, *kernels))


if os.environ.get("TRITON_INTERPRET") == "1":

    @pytest.fixture(autouse=True)
    def without_idle_work(monkeypatch):
        """Halve the interpreter's time. It works out overflow checks that it drops, and patches itself at each call."""
        from triton.runtime import interpreter

        builder, patched = interpreter.interpreter_builder, set()
        launch, patch = interpreter.GridExecutor.__call__, interpreter._patch_lang

        def patch_once(function):
            if function.__module__ in patched:
                return None
            patched.add(function.__module__)
            return patch(function)

        def launch_anew(*arguments, **options):
            patched.clear()
            return launch(*arguments, **options)

        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)

    @pytest.mark.parametrize("name", SMALL)
    def test_prefill(name):
        check(SMALL[name], 37, PortableConfig(32, 64, 32, 4, 3))

    @pytest.mark.parametrize("name", SMALL)
    def test_decode(name):
        check(SMALL[name], 3, PortableConfig(16, 32, 64, 4, 3, split=4), bias=False)

    @pytest.mark.parametrize("name", SMALL)
    def test_large_blocks_that_read_without_masks(name):
        check(SMALL[name], 131, PortableConfig(128, 128, 64, 8, 3))

    def test_more_token_blocks_than_a_group():
        check(SMALL["whole"], 16 * 17 + 5, PortableConfig(16, 64, 128, 4, 3))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
    @pytest.mark.parametrize("name", NAMED)
    def test_general_product(name, dtype, monkeypatch):
        monkeypatch.setenv("BLRINFER_BACKEND", "triton-portable")
        monkeypatch.setattr(program, "obstacle_to", lambda *_: None)
        monkeypatch.setattr(program, "card_of", lambda _: Card(8, 4))
        launches = [launch for run in NAMED[name].check(dtype)._program.runs for half in run for launch in half]
        assert {launch.backend for launch in launches} == {"triton-portable"}

    def test_interleaving_in_a_pass_of_its_own():
        case = Case(SMALL["interleaved"], torch.float16)
        configs, x = (PortableConfig(32, 64, 32, 4, 3),) * 2, case.input(37)
        case.check(x, case.run_layer(x, case.route_with(configs, False).run))

    @pytest.mark.parametrize(("tokens", "bias"), [(1, False), (3, True), (261, True)])
    @pytest.mark.parametrize("name", BLASTS)
    def test_blast(name, tokens, bias):
        case = BlastCase(BLASTS[name], torch.float16, bias=bias)
        x = case.input(tokens)
        case.check(x, case.in_triton(x, False))

    @pytest.mark.parametrize("config", CODE_CONFIGS, ids=str)
    @pytest.mark.parametrize("storage", STORAGES)
    @pytest.mark.parametrize("name", CODE_LAYOUTS)
    def test_codes_in_the_kernel(name, storage, config):
        case = CodeCase(CODE_LAYOUTS[name], storage, torch.float16)
        x = case.input(3)
        case.check(x, case.run_layer(x, case.route_with([config] * 2, False).run))

    @pytest.mark.parametrize("storage", STORAGES)
    def test_unpacking_in_a_pass_of_its_own(storage):
        from blrinfer.kernels.quantized.kernel import Unpacker

        case = CodeCase(SMALL["grid"], storage, torch.float16)
        factor, size = case.weight.stored[1], case.layout.inner_size
        unpacked = Unpacker(case.plan.codec, (size,), None)(factor)
        assert torch.equal(unpacked[:size], case.plan.codec.decode(factor, (size,)))

    @pytest.mark.parametrize("storage", [*STORAGES, "trellis"])
    def test_the_backward_pass_of_a_frozen_layer_unpacks_in_kernels(storage, monkeypatch):
        case = CodeCase(ROTATED["padded"] if storage == "trellis" else SMALL["grid"], storage, torch.float16)
        layer, x = CompressedLinear(case.weight, None).requires_grad_(False), case.input(3).requires_grad_()
        y = layer(x)
        (expected,) = torch.autograd.grad(y, x, y, retain_graph=True)
        monkeypatch.setenv("BLRINFER_BACKEND", "triton-portable")
        for module in (backends, dispatch):
            monkeypatch.setattr(module, "card_of", lambda _: Card(8, 2))
        monkeypatch.setattr(type(case.plan.codecs[0]), "decode", None)
        assert expected.any() and torch.equal(torch.autograd.grad(y, x, y)[0], expected)

    @pytest.mark.parametrize("name", ROTATED)
    def test_unpacking_a_trellis(name, monkeypatch):
        monkeypatch.setenv("BLRINFER_BACKEND", "triton-portable")
        for module in (backends, dispatch):
            monkeypatch.setattr(module, "card_of", lambda _: Card(8, 2))
        for bits, state_bits in enumerate((8, 9, 12, 13, 15, 16), 1):
            check_unpacking(trellis_case(ROTATED[name], bits, state_bits, torch.float16, "cpu"))
        check_unpacking(CodeCase(ROTATED[name], "trellis", torch.float16))

    @pytest.mark.parametrize(("name", "activations", "parts"), TRELLIS_PRODUCTS)
    def test_a_trellis_product_with_its_passes(name, activations, parts, monkeypatch):
        from blrinfer.kernels.trellis import layer

        case = Case(ROTATED[name], torch.float16, codec=Trellis(activations=activations))
        monkeypatch.setattr(layer, "_Unpacking", lambda _, bands: partial(levels_in_torch, case, bands))
        check_product(case, 67, case.route_with([UnpackedConfig(64, 64, 128, 4, 2, parts)] * 2, False, 1))

    @pytest.mark.parametrize(("family", "shape", "tokens", "top_k"), INTERPRETED)
    def test_grouped_experts(family, shape, tokens, top_k, monkeypatch):
        from blrinfer.kernels.trellis import layer
        from tests.kernels.plain_trellis import plain_product

        on_a_card(monkeypatch, 8, 1)
        monkeypatch.setattr(layer, "trellis_product", plain_product)
        check_experts(mixed_experts(family, *shape, torch.float16, "cpu"), tokens, top_k)

    @pytest.mark.parametrize("storage", EMBEDDING_BITS)
    def test_a_quantized_head(storage, monkeypatch):
        monkeypatch.setattr(backends, "card_of", lambda _: Card(8, 2))
        check_head(storage, torch.float16, "cpu", monkeypatch)

    @pytest.mark.parametrize("codec", ["float", "int4"])
    @pytest.mark.parametrize("name", SLICES)
    def test_slices_on_the_kernels_that_are_chosen(name, codec, monkeypatch):
        monkeypatch.setenv("BLRINFER_BACKEND", "triton-portable")
        for module in (backends, dispatch):
            monkeypatch.setattr(module, "card_of", lambda _: Card(8, 2))
        shape, *span = SLICES[name]
        case = Case(random_weight(shape, torch.float16, "cpu", CODECS[codec]).slice(*span), torch.float16)
        for x in map(case.input, (5, 67)):
            case.check(x, case(x))

    @settings(max_examples=15)
    @given(layouts())
    def test_any_layout(layout):
        check(layout, 5, PortableConfig(16, 32, 16, 4, 3))

else:

    def test_in_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:]
        count = 3 * len(SMALL) + 2 * len(NAMED) + 3 * len(BLASTS) + 5 * len(STORAGES) + 2 * len(SLICES) + 3
        count += len(ROTATED) + len(EMBEDDING_BITS) + len(STORAGES) + 1 + len(TRELLIS_PRODUCTS) + len(INTERPRETED)
        assert f"{count} passed" in result.stdout
