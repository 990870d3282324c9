"""How much of the host's memory this process may still take, and what running out looks like."""

import contextlib
import gc
import sys
from collections.abc import Iterator

import psutil
import torch

from batchgen.platforms.machine import cgroup_rooms

_MANY_OBJECTS = 100_000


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


@contextlib.contextmanager
def rare_collections(objects: int = _MANY_OBJECTS) -> Iterator[None]:
    """Raise the garbage collector's threshold to this many new objects.

    A full collection also walks torch's and transformers' objects, and takes as long as many steps.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < objects:
        yield
        return
    gc.set_threshold(objects)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Move the many acyclic results made in this block to the collector's oldest generation.

    Scanning them once in each generation can take a third of a job's host time.
    """
    with rare_collections(10 * _MANY_OBJECTS):
        yield
        # Python 3.12 freezes a few hundred objects itself. More mean the caller froze its own.
        if gc.get_count()[0] > _MANY_OBJECTS and gc.get_freeze_count() < 1000:
            gc.freeze()
            gc.unfreeze()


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
