import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import unused_port

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",  # a compiled model is traced, and its graph run without Inductor
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """The variables of a process in which vLLM runs on the platform of these tests."""
    site = tmp_path_factory.mktemp("site")
    (package := site / "plain_torch_platform-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plain-torch-platform\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.platform_plugins]\nplain_torch = tests.vllm.engine:platform\n")
    paths = os.pathsep.join(map(str, (Path(__file__).parents[2], site)))
    return os.environ | _VARIABLES | {"PYTHONPATH": paths}


@pytest.fixture(scope="session")
def score(environment, tmp_path_factory):
    """Runs jobs in vLLM with a number of ranks, and returns each rank's results."""

    def score(jobs, ranks=1):
        folder = tmp_path_factory.mktemp("scores")
        (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(unused_port())]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address]
        command = [*torchrun, "-m", "tests.vllm.engine", folder / "jobs.json", folder]
        subprocess.run(command, env=environment, check=True, timeout=900)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]

    return score
