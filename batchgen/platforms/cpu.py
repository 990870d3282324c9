"""CPUs: which kernels they run, and on how many threads."""

import contextlib
import functools
import os
from collections.abc import Iterator

import psutil
import torch

from batchgen.platforms import host_memory
from batchgen.platforms.base import Platform, refuse_lowered_precision
from batchgen.platforms.machine import cpu_name, cpu_quota
from batchgen.protocol.options import one_of
from batchgen_kernels.cpu import library

ISA_VARIABLE = "BATCHGEN_CPU_ISA"

_cpu_quota = functools.cache(cpu_quota)  # `active` needs it at every step.


class CpuPlatform(Platform):
    device_type = built_in_kind = "cpu"
    backends: tuple[str, ...] = ("cpu", "sdpa")
    commits_memory_lazily = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cpu"))  # CPU tensors have no device index.

    @classmethod
    def is_present(cls) -> bool:
        return True

    def name(self) -> str:
        return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"

    def cpu_kernels_problem(self) -> str | None:
        try:
            cpu_kernels()
        except OSError as error:
            return f"batchgen's CPU kernels cannot be loaded: {error}"
        return None

    def describe(self) -> str:
        return f"cpu (threads: {thread_count()})"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), using_threads(thread_count()):
            yield

    def natural_dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.float32

    def require_true_float32(self) -> None:
        refuse_lowered_precision(torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]

    def free_bytes(self) -> int:
        return host_memory.room()


def cpu_kernels() -> library.Library:
    """The kernels for this processor, capped by the environment. `OSError` says why none load."""
    cap = os.environ.get(ISA_VARIABLE) or library.ISAS[-1]
    return library.load(one_of(ISA_VARIABLE, cap, library.ISAS))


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
    """PyTorch's possible default thread counts. Any other count was chosen by the user."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    allowed = len(psutil.Process().cpu_affinity() or ())
    return {logical, physical, allowed, allowed * physical // logical}
