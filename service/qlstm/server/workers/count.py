"""How many workers suit a machine."""

import os
import sys
from contextlib import suppress
from pathlib import Path

MOST_BY_DEFAULT = 12  # More would only wait for the one engine


def default_workers(device_kind: str, cores: float) -> int:
    """A CPU device needs the cores itself. Beside a GPU, workers leave four, or half of fewer than eight."""
    if device_kind == "cpu" or sys.platform != "linux":
        return 1
    return min(max(int(cores) - 4, int(cores) // 2, 1), MOST_BY_DEFAULT)


def usable_cores(root: Path = Path("/")) -> float:
    """The cores that this process may run on, or its container's CPU limit if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> list[float]:
    """Those of the process's groups and of all groups above them. A container sees its own group at the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    limits = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2
            mounts, files = [""], ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mounts, files = [controllers, "cpu"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for mount in mounts for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # "max" is no limit, and nor is -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                limits += [quota / period] if quota > 0 else []
    return limits
