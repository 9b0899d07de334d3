"""Every kernel variant that the rules can choose builds for its cards, without a GPU."""

import pytest

from blrinfer.kernels.launch import Launcher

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


def build(monkeypatch, capability, case, make_stage):
    """Both stages of the case, compiled from the arguments that a real call passes."""
    built = []

    def compile_only(launcher, programs, device, *args):
        options = launcher.constants | launcher.options
        built.append(launcher.kernel.warmup(*args, grid=(programs,), **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentCard(capability))
    monkeypatch.setattr(Launcher, "__call__", compile_only)
    case.run_stages(case.input(3), make_stage(case.plan.first), make_stage(case.plan.second))
    assert len(built) == 2
    return built
