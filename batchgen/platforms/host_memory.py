"""How much of the host's memory this process may still take, and what running out looks like."""

import sys

import psutil
import torch

from batchgen.platforms.machine import cgroup_rooms


def room() -> int:
    """The bytes of host memory still available, under any container or address-space limit."""
    rooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        rooms += cgroup_rooms()
        process = psutil.Process()
        addresses, _ = process.rlimit(psutil.RLIMIT_AS)
        if addresses != psutil.RLIM_INFINITY:
            rooms.append((addresses - process.memory_info().vms) // 2)
    return int(min(rooms))


def exhausted(error: BaseException, device: torch.device) -> str | None:
    """If `error` means out of memory, name where: "the host" or the device. Otherwise None."""
    if isinstance(error, torch.OutOfMemoryError):
        return "the host" if device.type == "cpu" else str(device)
    is_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
    return "the host" if is_host else None


class GrowthWatch:
    """Raises `MemoryError` before Linux would kill the process for lack of memory."""

    def __init__(self) -> None:
        self._held: int | None = None

    def check(self) -> None:
        """Raise if there is no room to grow again by as much as since the last check."""
        usage = psutil.Process().memory_info()
        before, self._held = self._held, usage.rss - getattr(usage, "shared", 0)
        if before is not None and self._held - before > room() + psutil.swap_memory().free:
            raise MemoryError
