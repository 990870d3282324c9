"""How many threads PyTorch computes with."""

import contextlib
import functools
import os
from collections.abc import Iterator

import psutil
import torch

from batchgen.platforms.machine import cpu_quota

_cpu_quota = functools.cache(cpu_quota)  # It is wanted at every step.


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def thread_count() -> int:
    """PyTorch's number of threads, lowered to a container's CPU quota unless the user chose it.

    PyTorch starts a thread for each of the host's cores. Under a quota they use up the allowed
    time by waiting for each other.
    """
    threads, quota = torch.get_num_threads(), _cpu_quota()
    if quota is None or quota >= threads:
        return threads
    from_environment = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    return threads if from_environment or threads not in _default_counts() else quota


@functools.cache
def _default_counts() -> set[int]:
    """PyTorch does not say whether `set_num_threads` was called. It starts with one of these."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    allowed = len(psutil.Process().cpu_affinity() or ())
    return {logical, physical, allowed, allowed * physical // logical}
