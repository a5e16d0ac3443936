"""The CPU cores and memory that this process may use."""

import math
import os
import resource
from pathlib import Path
from typing import NamedTuple

import psutil

# Limits the cores that a run plans for, when it shares the machine with other runs.
CORES_VARIABLE = "QFLEET_CORES"
GPU_DRIVER_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is WSL's.
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# For each version of cgroups: the limit, the usage, and the statistics of the page cache within it.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


class Resources(NamedTuple):
    """What a run may use.

    Attributes:
        cores: The CPU cores of the machine or of the whole cluster.
        memory_bytes: The most memory that is available on one machine.
        gpu_count: The GPUs of the machine or of the whole cluster.
        median_node_cores: The cores of a cluster's typical node. 0 for a single machine.
    """

    cores: int
    memory_bytes: int
    gpu_count: int = 0
    median_node_cores: int = 0

    @property
    def node_cores(self) -> int:
        """The cores that the processes on one node can share."""
        return max(min(self.median_node_cores or self.cores, self.cores), 1)


def get_local_resources() -> Resources:
    """Return the resources of this machine, within the limits of its cgroups and `ulimit -v`."""
    allowances = [psutil.virtual_memory().available]
    for directory in _list_cgroup_directories("memory"):
        for limit_name, usage_name, cache_names in _MEMORY_FILES:
            if limit := _read_numbers(directory / limit_name):
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                reclaimable_bytes = sum(int(stats.get(name, 0)) for name in cache_names)
                usage_bytes = _read_numbers(directory / usage_name)[0] - reclaimable_bytes
                allowances.append(max(limit[0] - usage_bytes, 0))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        allowances.append(address_space)
    return Resources(count_cores(), min(allowances), count_gpus())


def count_gpus() -> int:
    """Return the GPUs that torch can use. It is imported only if there is an NVIDIA driver."""
    if not any(device.exists() for device in GPU_DRIVER_DEVICES):
        return 0
    import torch

    return torch.cuda.device_count()


def count_cores() -> int:
    """Return the cores that CPU affinity, the cgroup's quota and `QFLEET_CORES` allow."""
    count = len(os.sched_getaffinity(0))
    count = min(count, int(os.environ.get(CORES_VARIABLE, count)))
    for directory in _list_cgroup_directories("cpu"):
        cpu_limit = _read_numbers(directory / "cpu.max") or [
            *_read_numbers(directory / "cpu.cfs_quota_us"),
            *_read_numbers(directory / "cpu.cfs_period_us"),
        ]
        if cpu_limit and cpu_limit[0] > 0:
            count = min(count, math.ceil(cpu_limit[0] / cpu_limit[1]))
    return count


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Return this process's cgroup and its ancestors, in version 2 and in version 1."""
    directories = []
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            relative_path = Path(path.lstrip("/"))
            directories += [root / part for part in (relative_path, *relative_path.parents)]
    return directories


def _read_numbers(path: Path) -> list[int]:
    """Return the numbers in a cgroup's file, or none if it is absent or sets no limit."""
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]
