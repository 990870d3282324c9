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
    rooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        rooms += cgroup_rooms()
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


@contextlib.contextmanager
def rare_collections(objects: int = _MANY_OBJECTS) -> Iterator[None]:
    """Have Python look for reference cycles only after this many new objects.

    A full search walks all of torch's and transformers' objects too, and lasts for many steps.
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
    """For results that pile up and hold no cycles. Many go straight to the oldest generation.

    Python would search them once in each generation, which can be a third of a job's host time.
    """
    with rare_collections(10 * _MANY_OBJECTS):
        yield
        # Python 3.12 freezes a few hundred objects itself. More are the program's, and stay so.
        if gc.get_count()[0] > _MANY_OBJECTS and gc.get_freeze_count() < 1000:
            gc.freeze()
            gc.unfreeze()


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
