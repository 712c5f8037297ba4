"""The threads, caches and memory that this process may use."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from insitu.collectives.world import local_ranks
from insitu.errors import Error
from insitu.machine import KIB, Caches

CGROUP = Path("/sys/fs/cgroup")
CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
MAX_THREADS = 256

# In the second version of cgroups, and in the first.
_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


@cache
def thread_count() -> int:
    """INSITU_THREADS, or else the number of CPUs that this process may use, beside other ranks."""
    text = os.environ.get("INSITU_THREADS")
    if text is None:
        allowed = getattr(os, "sched_getaffinity", None)
        every = min(os.cpu_count() or 1, _cpu_quota())
        mine = len(allowed(0)) if allowed else every
        return max(min(mine, every // local_ranks(), MAX_THREADS), 1)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise Error(f"INSITU_THREADS must be a number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def _cpu_quota() -> int:
    """Threads beyond a container's quota would spend it on spinning."""
    for names in _CPU_QUOTAS:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / x).read_text() for x in names).split())
            if quota > 0:
                return -(-quota // period)
    return sys.maxsize


def host_caches() -> Caches:
    """The usual sizes stand in where the system does not say."""
    with suppress(OSError, ValueError, KeyError):
        sizes = {
            int((each / "level").read_text()): int((each / "size").read_text().rstrip("K\n")) * KIB
            for each in CACHES.glob("index*")
            if (each / "type").read_text().strip() != "Instruction"
        }
        if all(sizes.values()):
            return Caches.within(sizes[1], sizes[2], sizes[max(sizes)])
    return Caches()


@cache
def memory_bytes() -> int:
    """The most that a call may ask for. Linux would grant more, and then kill the process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int((CGROUP / name).read_text()))
    return min(limits)
