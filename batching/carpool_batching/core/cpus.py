"""How many cores this process may really use."""

import contextlib
import math
import os
from pathlib import Path


def usable_cpus(
    cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The least of the machine's cores, this process's affinity and its CPU quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own = _own_group(membership)
    quota = min(_quota(cgroup / group) for group in (own, *own.parents))
    return max(1, math.floor(min(cores or 1, quota)))


def _own_group(membership: Path) -> Path:
    """A container sees its own group as the root. A systemd service is somewhere below it."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            if line.startswith("0::/"):
                return Path(line.removeprefix("0::/"))
    return Path()


def _quota(cgroup: Path) -> float:
    version_2, version_1 = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]
    for files in (version_2, version_1):
        try:
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
        except OSError:
            continue
        return int(quota) / int(period) if quota.isdigit() else math.inf
    return math.inf
