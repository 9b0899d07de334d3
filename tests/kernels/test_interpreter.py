"""The portable kernel's indexing and masks, in Triton's interpreter.

The interpreter is chosen when Triton is imported, so these tests run in a process of their own.
They use float16, because the interpreter's bfloat16 dot is wrong.
"""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings

from blrinfer.kernels.dispatch import Card
from blrinfer.kernels.gemm import program
from blrinfer.kernels.tuning import PortableConfig
from tests.kernels.cases import SMALL, Case, layouts
from tests.linalg.cases import NAMED

pytest.importorskip("triton")


def check(layout, tokens, config, bias=True):
    from blrinfer.kernels.portable import PortableStage

    case = Case(layout, torch.float16, bias=bias)
    x = case.input(tokens)
    kernels = (PortableStage(placed, config, False, None) for placed in (case.plan.first, case.plan.second))
    case.check(x, case.run_stages(x, *kernels))


if os.environ.get("TRITON_INTERPRET") == "1":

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

    @settings(max_examples=15)
    @given(layouts())
    def test_any_layout(layout):
        check(layout, 5, PortableConfig(16, 32, 16, 4, 3))

else:

    def test_in_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:]
        assert f"{3 * len(SMALL) + 2 * len(NAMED) + 2} passed" in result.stdout
