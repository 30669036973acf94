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
    second, first = _own_groups(membership)
    quotas = [_quota(cgroup / group, "cpu.max") for group in (second, *second.parents)]
    quotas += [
        _quota(cgroup / mount / group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for mount in ("cpu", "cpu,cpuacct")
        for group in (first, *first.parents)
    ]
    return max(1, math.floor(min(cores or 1, *quotas)))


def _own_groups(membership: Path) -> tuple[Path, Path]:
    """In version 2 of cgroups, and in version 1.

    A container sees its own group as the root. A systemd service is somewhere below it.
    """
    groups: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            groups |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    return Path(groups.get("", "")), Path(groups.get("cpu", ""))


def _quota(group: Path, *files: str) -> float:
    try:
        quota, period = " ".join((group / file).read_text() for file in files).split()
    except OSError:
        return math.inf
    return int(quota) / int(period) if quota.isdigit() else math.inf
