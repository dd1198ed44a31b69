"""How many cores this process can really keep busy."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> float:
    """The cores that this process may run on, or its container's CPU limit if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> list[float]:
    """The CPU limits of this process's cgroups and their parents. A container sees its own cgroup as the root."""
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
