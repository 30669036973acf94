import os

import pytest

from carpool_batching.core.cpus import usable_cpus

VERSION_1 = {"cpu/cpu.cfs_period_us": "100000"}
SERVICE = {"membership": "1:name=other:/x\n0::/slice/unit"}


def version_1_below(mount, group):
    return {
        "membership": "5:cpuset:/another\n4:cpu,cpuacct:/slice/unit\n0::/",
        f"{mount}/{group}/cpu.cfs_quota_us": "300000",
        f"{mount}/{group}/cpu.cfs_period_us": "100000",
    }


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000", "membership": "0::/"}, 2),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({**VERSION_1, "cpu/cpu.cfs_quota_us": "300000"}, 3),
        ({**VERSION_1, "cpu/cpu.cfs_quota_us": "-1"}, 16),
        (version_1_below("cpu", "slice/unit"), 3),
        (version_1_below("cpu,cpuacct", "slice"), 3),
        (version_1_below("cpu", "another"), 16),
        ({**SERVICE, "slice/unit/cpu.max": "400000 100000"}, 4),
        ({**SERVICE, "slice/unit/cpu.max": "max 100000", "slice/cpu.max": "500000 100000"}, 5),
    ],
)
def test_the_least_of_the_affinity_and_the_quotas(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path, tmp_path / "membership") == cpus
