import gc
import os
import shutil

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

import blrinfer
from blrinfer.cli import main
from tests import tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    threads = max(1, (os.cpu_count() or 1) // int(workers))
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the libraries' objects again


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def dense_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def checkpoint(dense_folder, tmp_path_factory):
    """The dense folder at keep 0.5. Tests that damage it take `copied`."""
    folder = tmp_path_factory.mktemp("compressed")
    blrinfer.compress(dense_folder, 0.5, **tiny.QUICK).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def instruct(checkpoint, tmp_path_factory):
    """The checkpoint with a chat template. It never says a special token, so each answer is as long as it may be."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("instruct") / "model")
    tiny.tokenizer(tiny.CHAT_TEMPLATE).save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=1, suppress_tokens=[0, 1, 2]).save_pretrained(folder)
    return folder


@pytest.fixture
def copied(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(tiny.text())
    return path


@pytest.fixture
def run(capsys):
    """Run the command line in this process. Gives its exit code, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return (stopped.value.code, *capsys.readouterr())

    return run
