"""Facts about this machine that need no torch: its CPU, and the limits of a container."""

import contextlib
import math
import platform
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

# By the version of control groups: the limit, the usage, and the part of that which is page cache.
_MEMORY_FILES = {
    1: (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file")),
}
# By the version of control groups: the files with the CPU quota and its period.
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cpu_quota(root: Path = CGROUP_ROOT, membership: Path = CGROUP_MEMBERSHIP) -> int | None:
    """How many cores' worth of time this process may use, rounded up. None if it has no quota."""
    cores = []
    for version, folder in _cgroups("cpu", root, membership):
        with contextlib.suppress(OSError, ValueError):  # Not mounted here, or the quota is "max".
            text = " ".join((folder / name).read_text() for name in _CPU_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:
                cores.append(math.ceil(quota / period))
    return min(cores, default=None)


def cgroup_rooms(root: Path = CGROUP_ROOT, membership: Path = CGROUP_MEMBERSHIP) -> Iterator[int]:
    """The bytes left under each memory limit on this process. The page cache counts as free."""
    for version, folder in _cgroups("memory", root, membership):
        limit, usage, page_cache = _MEMORY_FILES[version]
        try:
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # Not mounted here, or the limit is "max".
            continue
        yield room + sum(int(stats.get(name, 0)) for name in page_cache)


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[tuple[int, Path]]:
    """The version and the folder of this process's control group, and of each group above it."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, root / controller) if controllers else (2, root)
        inner = Path(group.lstrip("/"))
        yield from ((version, mount / part) for part in (inner, *inner.parents))
