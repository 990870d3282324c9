"""How much of the host's memory this process may still take, and what running out looks like."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# A memory controller's folder, its limit, its usage, and the part of that which is file cache.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def room() -> int:
    rooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        rooms += cgroup_rooms(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
        process = psutil.Process()
        addresses, _ = process.rlimit(psutil.RLIMIT_AS)
        if addresses != psutil.RLIM_INFINITY:
            rooms.append((addresses - process.memory_info().vms) // 2)
    return int(min(rooms))


def exhausted(error: BaseException, device: torch.device) -> str | None:
    """Whose memory has run out, if that is what `error` means."""
    if isinstance(error, torch.OutOfMemoryError):
        return "the host" if device.type == "cpu" else str(device)
    is_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
    return "the host" if is_host else None


class GrowthWatch:
    """Linux kills a process that outgrows memory, with no message. This raises before it does."""

    def __init__(self) -> None:
        self._held: int | None = None

    def check(self) -> None:
        """Raise if there is no room to grow again by as much as since the last check."""
        usage = psutil.Process().memory_info()
        before, self._held = self._held, usage.rss - getattr(usage, "shared", 0)
        if before is not None and self._held - before > room() + psutil.swap_memory().free:
            raise MemoryError


def cgroup_rooms(root: Path, membership: Path) -> Iterator[int]:
    """The bytes left under the limit of this process's control group, and of each above it."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        inner = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (inner, *inner.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # Not mounted here, or the limit is "max".
                continue
            yield room + sum(int(stats.get(name, 0)) for name in reclaimable)
