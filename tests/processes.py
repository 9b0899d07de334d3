"""New Python processes that start at once, because they fork from one that has imported torch and transformers.

That one has not imported blrinfer, and has run nothing. A test of the order of imports needs `subprocess` instead.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

COMMAND = "import sys, blrinfer.cli; blrinfer.cli.main(sys.argv[1:])"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "transformers.models.llama.modeling_llama", "transformers.pipelines"])


def _execute(code, arguments, environment, folder):
    assert "blrinfer" not in sys.modules
    for descriptor, name in enumerate(("out", "err"), 1):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["-c", *arguments]
    exec(code, {"__name__": "__main__"})


def _run_together(code, arguments, variables):
    """Run one process for each dict of added environment variables."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as parent:
        folders = [Path(tempfile.mkdtemp(dir=parent)) for _ in variables]
        started = [
            _CONTEXT.Process(target=_execute, args=(code, arguments, {**os.environ, **own}, folder))
            for own, folder in zip(variables, folders, strict=True)
        ]
        for process in started:
            process.start()
        for process in started:
            process.join(300)
            process.kill()
            process.join()
        return [
            CompletedProcess(arguments, process.exitcode, (folder / "out").read_text(), (folder / "err").read_text())
            for process, folder in zip(started, folders, strict=True)
        ]


def python(code, *arguments):
    """Do what `python -c code arguments` does, and return the finished process."""
    return _run_together(code, arguments, [{}])[0]


def in_two_processes(*arguments):
    """Run a command in two processes, with the variables that torchrun sets. Return the first one's stdout."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    first, second = _run_together(COMMAND, arguments, [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"])
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr + second.stderr
    return first.stdout
