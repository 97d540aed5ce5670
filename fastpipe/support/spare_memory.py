"""The memory that loaders may take beyond their default: a quarter of the machine's, among all."""

import getpass
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import psutil

from fastpipe.support.cgroups import memory_limits
from fastpipe.support.cpus import ranks_on_machine

DEFAULT_MEMORY = 2 * 2**30


class SpareMemory:
    """A claim on up to `wanted` bytes, which is released when this object is collected.

    Each claim is an empty file whose name gives its process and its size, so that other programs
    see it. Those of processes that have ended do not count.
    """

    def __init__(self, wanted: int) -> None:
        from filelock import FileLock

        self.nbytes = 0
        with suppress(OSError, KeyError):  # with no such folder or no user name, nothing is spare
            folder = Path(tempfile.gettempdir(), f"fastpipe-memory-{getpass.getuser()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            with FileLock(folder / "lock", timeout=10):
                claims, quarter = _claims_in(folder), _machine_memory() // 4
                own = sum(size for process, size in claims if process == os.getpid())
                left = min(
                    quarter - sum(size for _, size in claims), quarter // ranks_on_machine() - own
                )
                granted = max(
                    0, min(wanted, left, psutil.virtual_memory().available - DEFAULT_MEMORY)
                )
                file = folder / f"{os.getpid()}-{granted}-{id(self)}.claim"
                file.touch()
                weakref.finalize(self, _release, file, os.getpid())
                self.nbytes = granted


def _claims_in(folder: Path) -> list[tuple[int, int]]:
    claims = []
    for file in folder.glob("*-*-*.claim"):
        process, size, _ = map(int, file.stem.split("-"))
        if psutil.pid_exists(process):
            claims.append((process, size))
        else:
            file.unlink(missing_ok=True)
    return claims


def _release(file: Path, process: int) -> None:
    if process == os.getpid():  # a forked child leaves its parent's claim alone
        file.unlink(missing_ok=True)


def _machine_memory() -> int:
    return int(min([psutil.virtual_memory().total, *(limit for limit, _ in memory_limits())]))
