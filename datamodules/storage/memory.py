"""Refusing a job that the machine's memory cannot hold, before it starts."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from datamodules.errors import InputError

_CGROUPS = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """The bytes that this process could yet take: the machine's, or fewer under a container, a job or `ulimit`."""
    process = psutil.Process()
    used = process.memory_info()
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        limits += _cgroup_limits()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - taken)
    return min(limits)


def _cgroup_limits() -> list[int]:
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    limits.append(int((_CGROUPS / controllers / folder / name).read_text()))
    return limits


def require_memory(size: float, what: str, advice: str, limit: int | None = None) -> None:
    """Refuse `what` if it takes more than `limit` bytes, which is by default this process's."""
    if size > (limit := limit or memory_limit()):
        raise InputError(
            f"{what} would take about {size / 1e9:,.1f} GB of memory, and the limit here is {limit / 1e9:.1f} GB. "
            f"{advice}"
        )
