"""The limits that a container or a cluster's job sets on this process, in cgroups v2 and v1."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def cpu_quota() -> float:
    """In cores. Infinite where there is none."""
    quotas = (*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min((time / period for _, (time, period) in quotas if time > 0), default=math.inf)


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, with the use under it that cannot be reclaimed."""
    for controller, file, statistic in (
        ("", "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),
    ):
        for folder, (limit,) in _limits(controller, file):
            used = 0
            with suppress(OSError, ValueError, KeyError):
                lines = (folder / "memory.stat").read_text().splitlines()
                used = int(dict(map(str.split, lines))[statistic])
            yield limit, used


def _limits(controller: str, *files: str) -> Iterator[tuple[Path, list[int]]]:
    """The numbers in these files, for this process's cgroup and each above it that sets a limit."""
    own = _own_cgroup(controller)
    for group in (own, *own.parents):
        folder = _CGROUPS / controller / group
        with suppress(OSError, ValueError):  # no such controller, or "max"
            words = (word for file in files for word in (folder / file).read_text().split())
            yield folder, list(map(int, words))


def _own_cgroup(controller: str) -> PurePosixPath:
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return PurePosixPath(path.lstrip("/"))
    return PurePosixPath()
