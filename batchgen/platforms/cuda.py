"""GPUs behind `torch.cuda`: NVIDIA's, and AMD's in a ROCm build of PyTorch."""

import contextlib
import functools
import gc
import importlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from batchgen.platforms import host_memory
from batchgen.platforms.base import Platform, refuse_lowered_precision
from batchgen.protocol.errors import BatchgenError, brief

log = logging.getLogger("batchgen")

_DRIVER_BYTES = 2**30  # for the CUDA context, kernels and graphs, outside PyTorch's allocator


class _MemoryLimit(NamedTuple):
    ceiling: int  # on the bytes that PyTorch's allocator holds
    step_bytes: int
    device_bytes: int


def busy_percent(device: torch.device) -> int:
    """The driver's latest reading of how much of the time a kernel ran. It needs nvidia-ml-py."""
    return torch.cuda.utilization(device)


def is_recording() -> bool:
    """Whether kernels now go into a graph, where nothing may wait for them."""
    return torch.cuda.is_current_stream_capturing()


def gpu_names() -> list[str]:
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def make_current(device: torch.device) -> None:
    """For a whole process, so that it takes no memory on the first GPU."""
    torch.cuda.set_device(device)


class CudaPlatform(Platform):
    device_type = built_in_kind = "cuda"
    backends: tuple[str, ...] = ("flash", "triton", "sdpa")
    has_graphs = True
    max_num_seqs = 1024
    max_num_batched_tokens = 8192

    def __init__(self, device: torch.device) -> None:
        found = torch.cuda.device_count() if self.is_present() else 0
        if (device.index or 0) >= found:
            raise BatchgenError(f"--device {device}: PyTorch {torch.__version__} sees {found} GPUs")
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._limit: _MemoryLimit | None = None
        if self.built_in_kind == "cuda":
            major, minor = torch.cuda.get_device_capability(index)
            self.nvidia_capability = 10 * major + minor

    @classmethod
    def is_present(cls) -> bool:
        return torch.cuda.is_available() and not torch.version.hip

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def describe(self) -> str:
        return f"{self.device} ({self.name()})"

    def natural_dtype(self, stored: torch.dtype) -> torch.dtype:
        lacking = stored == torch.bfloat16 and 0 < self.nvidia_capability < 80
        return torch.float32 if lacking else stored

    def triton_problem(self) -> str | None:
        if self.nvidia_capability < 80:
            return f"it needs Ampere (sm_80) or newer, and this GPU is sm_{self.nvidia_capability}"
        try:  # The second step compiles Triton's C launcher, so it finds a missing compiler.
            importlib.import_module("triton").runtime.driver.active.get_current_target()
        except Exception as error:
            return f"Triton cannot start: {brief(error)}"
        return None

    def require_true_float32(self) -> None:
        refuse_lowered_precision(torch.backends.cuda.matmul.fp32_precision)

    def free_bytes(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        if self.nvidia_capability and torch.cuda.get_device_properties(self.device).is_integrated:
            return host_memory.room()  # The driver would count the host's page cache as used.
        return torch.cuda.mem_get_info(self.device)[0]

    def spare_bytes(self, utilization: float, weights: int) -> int:
        _, total = torch.cuda.mem_get_info(self.device)
        return min(self.free_bytes(), int(total * utilization) - weights - _DRIVER_BYTES)

    def limit_memory(self, spare: int, step_bytes: int) -> None:
        """PyTorch keeps freed blocks up to a limit, which by default is the whole GPU."""
        ceiling = torch.cuda.memory_reserved(self.device) + spare
        self._limit = _MemoryLimit(ceiling, step_bytes, torch.cuda.mem_get_info(self.device)[1])
        # PyTorch keeps this block, and cuts steps' tensors from it. Otherwise each larger step
        # would ask the driver for more, until the ceiling made PyTorch free them all.
        torch.empty(step_bytes // 2, dtype=torch.uint8, device=self.device)

    def _memory_fraction(self, limit: _MemoryLimit) -> float:
        """Tensors that the calling program has made since start-up must not crowd out a step."""
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)  # `memory_allocated` is slower.
        allocated: int = stats["allocated_bytes"]["all"]["current"]
        return min(1.0, max(limit.ceiling, allocated + limit.step_bytes) / limit.device_bytes)

    @contextlib.contextmanager
    def _allocator_limit(self, fraction: float) -> Iterator[None]:
        """The setting is the whole process's, so it is restored afterwards."""
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        torch.cuda.set_per_process_memory_fraction(fraction, self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        limited: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._limit:
            callers = torch.cuda.get_per_process_memory_fraction(self.device)
            limited = self._allocator_limit(min(callers, self._memory_fraction(self._limit)))
        with super().active(), torch.cuda.device(self.device), limited:
            yield

    def upload(self, host: np.ndarray, into: torch.Tensor) -> None:
        # PyTorch recycles a pinned buffer only after the copies from it have finished.
        pinned = torch.empty_like(into, device="cpu", pin_memory=True)
        pinned.numpy()[...] = host  # PyTorch's own copy would leave threads spinning on every core.
        into.copy_(pinned, non_blocking=True)

    def lasting_array(self, *shape: int) -> np.ndarray:
        return torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=True).numpy()

    def upload_lasting(self, part: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(part).to(self.device, non_blocking=True)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes > host_memory.room():  # Pinned memory cannot be swapped out.
            raise MemoryError
        return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)

    def copy_in_background(
        self, chunks: Sequence[torch.Tensor], into: torch.Tensor
    ) -> Callable[[], None]:
        self._copier.wait_stream(torch.cuda.current_stream())
        into.record_stream(self._copier)  # Keeps its memory from reuse during the copy.
        with torch.cuda.stream(self._copier):
            super().copy_in_background(chunks, into)
        copied = self._copier.record_event()
        return lambda: torch.cuda.current_stream().wait_event(copied)

    @functools.cached_property
    def _copier(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def wait() -> np.ndarray:
            copied.synchronize()
            return host.numpy()

        return wait

    @contextlib.contextmanager
    def refusing_to_wait(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls the mode a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        # `torch.cuda.graph` would wait for the running step. Recording needs no such wait.
        graph = torch.cuda.CUDAGraph()
        stream, pool = self._recorder
        collecting = gc.isenabled()
        gc.disable()  # Freeing another engine's graphs during a recording would spoil it.
        try:
            # During a recording the allocator cannot release idle blocks to stay under a limit.
            with torch.cuda.stream(stream), self._allocator_limit(1.0):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        except BaseException:
            del self._recorder  # A memory pool is freed with its last graph, which may be this one.
            raise
        finally:
            if collecting:
                gc.enable()
        if self._limit and torch.cuda.memory_reserved(self.device) > self._limit.ceiling:
            torch.cuda.empty_cache()
        return graph.replay

    @functools.cached_property
    def _recorder(self) -> "tuple[torch.cuda.Stream, torch.cuda._POOL_HANDLE]":
        """Graphs never run at the same time, so they share one pool of working memory."""
        return torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()


class RocmPlatform(CudaPlatform):
    """AMD GPUs run PyTorch's operators: the Triton kernels need NVIDIA's tensor cores."""

    built_in_kind = "other"
    backends = ("sdpa",)
    has_graphs = False

    def __init__(self, device: torch.device) -> None:
        if not torch.version.hip:
            raise BatchgenError(f"--device rocm: PyTorch {torch.__version__} is not a ROCm build")
        super().__init__(device)
        log.warning("batchgen is untested on ROCm. It uses PyTorch's operators, with no graphs.")

    @classmethod
    def is_present(cls) -> bool:
        return torch.cuda.is_available() and bool(torch.version.hip)

    def triton_problem(self) -> str | None:
        return "it needs an NVIDIA GPU, and this one runs on ROCm"
