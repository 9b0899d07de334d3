"""A program that runs a layer against the stub driver, and prints what it was given by Triton's path and by ours.

It needs a process of its own, because a loaded `libcuda.so.1` stays for good.
"""

import ctypes
import json
import re
import sys
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from blrinfer.formats.codecs import CODECS
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import backends, dispatch, launch, replay
from blrinfer.kernels.tuning import HopperConfig, PortableConfig
from tests.kernels.cases import ALIGNED, Case

FIELDS = 25  # of the stub's `Launch`

kernels, seen, direct = {}, [], []


def on_load(module, function, name, files, digest):
    """Note the sizes of a kernel's parameters, which a launch does not give."""
    entry = re.search(r"\.entry[^)]*", Path(files[f"{name}.ptx"]).read_text())[0]
    declared = re.findall(r"\.param [^,]*?\.[a-z](\d+) [^,]*?_param_\d+(?:\[(\d+)\])?", entry)
    kernels[function] = name, [int(bits) // 8 * int(count or 1) for bits, count in declared]


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_void_p))
def on_launch(fields, parameters):
    name, sizes = kernels[fields[0]]
    values = [int.from_bytes(ctypes.string_at(parameters[n], size), "little") for n, size in enumerate(sizes)]
    seen.append({"name": name, "function": fields[0], "stream": fields[1], "config": fields[2:FIELDS], "given": values})


def stream_of_a_direct_launch(device):
    direct.append(device)
    return 77


def launches_of(route, case, buffers):
    seen.clear()
    direct.clear()
    route.run(buffers, case.tensors, case.bias, case.table)
    return {"launches": seen[:], "direct": len(direct)}


def compare(case, config, counts):
    """Yield the launches of a new route, which Triton makes, and of one that has kept its code from the first count."""

    def new_route():
        launch._compiled.clear()
        return case.route_with([config] * 2, True)

    kept = None
    for tokens in counts:
        widths = case.plan.shape[1], *case.plan.intermediates, case.plan.shape[0]
        buffers = [torch.empty(tokens, width, dtype=case.dtype) for width in widths]
        by_triton = launches_of(route := new_route(), case, buffers)
        ours = launches_of(kept := kept or route, case, buffers)
        yield {"triton": by_triton, "ours": ours, "tokens": tokens, "buffers": [own.data_ptr() for own in buffers]}


def relative(launches, buffers):
    """Name each address by its buffer, and any other by the order in which they appear."""
    others = {}

    def named(value):
        address = value % 2**64  # a tensor map starts with one
        for number, own in enumerate(buffers):
            if 0 <= address - own.data_ptr() < own.nbytes:
                return number, address - own.data_ptr(), value >> 64
        return value if address < 2**32 else ("intermediate", others.setdefault(address, len(others)), value >> 64)

    return [own | {"given": [*map(named, own["given"])]} for own in launches]


def replays(make_case, tokens):
    """Return the launches of a layer's first call, and of a replay of them on other tensors."""
    first, other, found = make_case(), make_case(), {}
    for name, case in (*[(number, first) for number in range(replay.REPEATS + 1)], ("replayed", other)):
        seen.clear()
        launch.watching.launches = launched = []
        y = case(x := case.input(tokens))
        buffers = [x, y, case.table, case.bias, *case.tensors]
        found[name] = {"launches": relative(seen, buffers), "worked out": len(launched)}
    return {"first": found[0], "replayed": found["replayed"]}


def all_replays():
    from blrinfer.kernels.hopper import stage

    stage.build_all = lambda *_: None
    coded = RotatedLayout((128,), (128,), ((64,),), ((0,),), alignment=64, rotation=64)
    trellis = partial(Case, coded, torch.bfloat16, codec=Trellis(bits=((3,),), activations="int8"))
    floats = partial(Case, ALIGNED["aligned-grid"], torch.bfloat16)
    cases = (floats, 7), (floats, 2001), (partial(floats, codec=CODECS["int4"]), 2001), (trellis, 1), (trellis, 100)
    return [replays(*case) for case in cases]


def main():
    callback = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
    callback.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    triton.knobs.runtime.kernel_load_end_hook.add(on_load)
    triton.runtime.driver.set_active(driver := CudaDriver())
    driver.get_current_device, driver.get_device_capability = lambda: 0, lambda _: (9, 0)
    driver.get_current_stream, launch.current_raw_stream = lambda _: 77, stream_of_a_direct_launch
    backends.card_of = dispatch.card_of = lambda _: backends.Card(9, 132)
    if sys.argv[1:] == ["replays"]:
        print(json.dumps(all_replays()))
        return
    case = Case(ALIGNED["aligned-grid"], torch.bfloat16)
    # Left to itself, Triton compiles other code for an argument that is 1 or a multiple of 16.
    runs = ((PortableConfig(16, 64, 64, 4, 2), (16, 1, 7)), (HopperConfig(1), (256, 301)))
    print(json.dumps([own for config, counts in runs for own in compare(case, config, counts)]))


if __name__ == "__main__":
    main()
