"""What stands between the kernels and a GPU: Triton's launcher, the compiler that builds it, and torch's cuBLAS."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from blrinfer import BlrinferError
from blrinfer.kernels import backends, dispatch
from blrinfer.kernels.cublas import grouped
from tests.kernels.cases import SMALL, Case

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def build_library(source, library, *flags):
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, f"-Wl,-soname,{library.name}", *flags], check=True)
    return library


def run_on_stub(tmp_path, *arguments):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    build_library(Path(__file__).with_name("stub_libcuda.c"), tmp_path / "libcuda.so.1", f"-I{headers}")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.stub_launches", *arguments],
        env=os.environ | {"LD_LIBRARY_PATH": paths, "TRITON_LIBCUDA_PATH": str(tmp_path)},
        cwd=Path(__file__).parents[2],
    )
    return json.loads(printed)


def test_a_replay_gives_the_driver_what_the_first_call_gave_it(tmp_path):
    names = set()
    for run in run_on_stub(tmp_path, "replays"):
        assert run["replayed"]["launches"] == run["first"]["launches"]
        assert run["replayed"]["worked out"] == 0 < run["first"]["worked out"]
        names |= {launch["name"] for launch in run["first"]["launches"]}
    assert names >= {"portable_stage", "hopper_stage", "unpack_factor", "write_source", "trellis_product_on_hopper"}


def test_a_direct_launch_gives_the_driver_what_triton_gives_it(tmp_path):
    for run, name in zip(run_on_stub(tmp_path), ["portable_stage"] * 3 + ["hopper_stage"] * 2, strict=True):
        assert (run["triton"]["direct"], run["ours"]["direct"]) == (0, 2)
        assert run["ours"]["launches"] == run["triton"]["launches"]
        for launch, (source, target) in zip(run["ours"]["launches"], pairwise(run["buffers"]), strict=True):
            assert (launch["name"], launch["stream"]) == (name, 77)
            assert {source, target, run["tokens"]} <= set(launch["given"])


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Makes the CPU pass for an Ampere card on which Triton has built nothing yet."""
    monkeypatch.setattr(backends, "card_of", lambda _: backends.Card(8, 84))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("BLRINFER_BACKEND", raising=False)

    def forget():
        # Newer releases of Triton remember their compiler.
        for cached in (
            backends._obstacle_to_building,
            dispatch._route,
            vars(triton.runtime.build).get("_find_compiler"),
        ):
            if cached:
                cached.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize("missing", ["compiler", "named compiler", "headers"])
def test_auto_runs_on_torch_if_triton_cannot_build_its_launcher(missing, card, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    if missing == "headers":
        monkeypatch.setattr(sysconfig, "get_paths", lambda **_: {"include": str(tmp_path)})
    else:
        monkeypatch.setenv("PATH" if missing == "compiler" else "CC", str(tmp_path / "absent"))
    case = Case(SMALL["grid"], torch.bfloat16)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for tokens in (1, 40):
            case.check(x := case.input(tokens), case(x))
            assert case.route(tokens).names == ("torch", "torch")
    assert ["C compiler" in str(own.message) and "Python.h" in str(own.message) for own in said] == [True]
    for backend in ("triton", "triton-portable"):
        monkeypatch.setenv("BLRINFER_BACKEND", backend)
        with pytest.raises(BlrinferError, match=f"BLRINFER_BACKEND={backend} cannot run: .*C compiler"):
            case(x)


def test_auto_runs_on_triton_if_it_can_build_its_launcher(card):
    with warnings.catch_warnings(action="error"):
        assert Case(SMALL["grid"], torch.bfloat16).route(1).names == ("triton-portable",) * 2


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_another_package_s_cublas_is_not_taken_for_torch_s(tmp_path, monkeypatch):
    (tmp_path / "other.c").write_text("int cublasGemmGroupedBatchedEx() { return 0; } char large[1 << 28];")
    other = ctypes.CDLL(build_library(tmp_path / "other.c", tmp_path / "libcublas.so.1"))
    own = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: 0)
    functions = grouped._function.__wrapped__(), own.cublasGemmGroupedBatchedEx, other.cublasGemmGroupedBatchedEx
    found, wanted, decoy = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    assert found == wanted != decoy
