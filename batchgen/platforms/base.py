"""The platform interface, with behaviour that suits any device that PyTorch supports."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from batchgen.errors import BatchgenError


class Platform:
    kind = "other"
    capability = 0  # An NVIDIA GPU's compute capability: 90 for sm_90.
    has_graphs = False
    commits_memory_lazily = False  # whether memory costs nothing until it is first written
    max_num_seqs = 64
    max_num_batched_tokens = 1024

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        """The kind of device. Results may differ between two with different names."""
        return self.device.type

    def describe(self) -> str:
        return str(self.device)

    def natural_dtype(self, stored: torch.dtype) -> torch.dtype:
        """What `--dtype auto` means for a checkpoint stored as `stored`."""
        return torch.float32

    def triton_problem(self) -> str | None:
        """Why our Triton kernels cannot run here, if they cannot."""
        return "it needs an NVIDIA GPU"

    def require_true_float32(self) -> None:
        """Raise if PyTorch has been told to round the inputs of float32 matrix products."""

    def spare_bytes(self, utilization: float, weights: int) -> int:
        """The memory left for the cache and for activations, once `weights` bytes are loaded."""
        raise BatchgenError(f"cannot measure the memory of {self.device}: set --kv-cache-tokens")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Shield the engine from the caller's torch state, and restore that state afterwards."""
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            yield

    def upload(self, host: np.ndarray, into: torch.Tensor) -> None:
        """Copy to the device, without waiting for earlier work if the device allows."""
        into.copy_(torch.from_numpy(host))

    def download(self, tensor: torch.Tensor) -> Callable[[], list[int]]:
        """Start a copy to the host. The result waits for that copy, and not for later work."""
        return tensor.tolist

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Return a cheaper way to repeat `work`, which has run before with the same shapes."""
        return work


def refuse_lowered_precision(setting: str) -> None:
    if setting not in ("none", "ieee"):
        raise BatchgenError(
            f"PyTorch is set to round float32 products to {setting}, so results would not be "
            "float32: call torch.set_float32_matmul_precision('highest') first"
        )
