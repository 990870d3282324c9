"""CPUs, and how much memory a container may use."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from batchgen.machine import cpu_name
from batchgen.platforms.base import Platform, refuse_lowered_precision

# A memory controller's folder, its limit, its usage, and the part of that which is file cache.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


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
        return f"cpu ({torch.get_num_threads()} threads)"

    def natural_dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.float32

    def require_true_float32(self) -> None:
        refuse_lowered_precision(torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]

    def free_bytes(self) -> int:
        rooms = [psutil.virtual_memory().available]
        if sys.platform == "linux":
            rooms += cgroup_rooms(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
            process = psutil.Process()
            addresses, _ = process.rlimit(psutil.RLIMIT_AS)
            if addresses != psutil.RLIM_INFINITY:
                rooms.append((addresses - process.memory_info().vms) // 2)
        return min(rooms)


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
