"""New processes that need not import torch, which takes seconds.

They are forked from a server that has imported only libraries. So, as under "spawn", each imports
fastpipe afresh and gets its arguments by pickle. They do not run `atexit`'s functions.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

FRESH = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
if FRESH == "forkserver":
    multiprocessing.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "zarr"])
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_torchrun = pytest.mark.skipif(sys.platform == "win32", reason="torchrun lacks libuv here")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def open_files():
    if sys.platform != "win32":
        return psutil.Process().num_fds()
    count = 0
    for descriptor in range(8192):  # psutil's list ends threads by force there, which can hang
        with suppress(OSError):
            os.get_inheritable(descriptor)
            count += 1
    return count


def open_paths():
    """Empty on Windows, where only `open_files` is safe."""
    return [] if sys.platform == "win32" else [file.path for file in psutil.Process().open_files()]


def run_fresh(*arguments, ranks=1, environment=(), folder=None):
    """As `python *arguments`, once for each rank. Returns the exit codes, and what each printed."""
    context, arguments = multiprocessing.get_context(FRESH), [*map(str, arguments)]
    with tempfile.TemporaryDirectory() as scratch:
        outputs, processes = [Path(scratch, str(rank)) for rank in range(ranks)], []
        try:
            for rank, output in enumerate(outputs):
                own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks} if ranks > 1 else {}
                settings = arguments, own | dict(environment), folder, output
                processes.append(context.Process(target=_run, args=settings))
                processes[-1].start()
            for process in processes:
                process.join(120)
        finally:
            for process in processes:
                process.kill()
        printed = [output.read_text(encoding="utf-8") for output in outputs]
    print(*printed)  # for the report of a failure
    return [process.exitcode for process in processes], printed


def _run(arguments, environment, folder, output):
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.chdir(folder or ".")
    sys.stdout = sys.stderr = output.open("w", buffering=1, encoding="utf-8")
    if "RANK" in environment:
        torch.set_num_threads(1)  # as under torchrun
    sys.argv = arguments[1:] if arguments[0] in ("-c", "-m") else arguments
    if arguments[0] == "-c":
        exec(arguments[1], {"__name__": "__main__"})
    elif arguments[0] == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")
