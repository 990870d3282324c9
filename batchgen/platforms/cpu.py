"""CPUs."""

import contextlib
from collections.abc import Iterator

import torch

from batchgen.platforms import host_memory
from batchgen.platforms.base import Platform, refuse_lowered_precision
from batchgen.platforms.machine import cpu_name
from batchgen.platforms.threads import thread_count, using_threads


class CpuPlatform(Platform):
    device_type = built_in_kind = "cpu"
    commits_memory_lazily = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cpu"))  # Its tensors carry no index.

    @classmethod
    def is_present(cls) -> bool:
        return True

    def name(self) -> str:
        return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"

    def describe(self) -> str:
        return f"cpu ({thread_count()} threads)"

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
