"""The platform interface, with behaviour that suits any device that PyTorch supports."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from batchgen.platforms.entry_points import FAULTS, explained
from batchgen.protocol.errors import BatchgenError, UsageError, brief
from batchgen.protocol.options import Options, flag_name

log = logging.getLogger("batchgen")

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Platform:
    """A kind of device. Every method has a default, and so will any that is added.

    Attributes:
        device_type: what PyTorch calls the device.
        backends: the attention backends that `auto` tries, in order.
        dtypes: the types that it computes in.
        has_graphs: whether `record` captures work.
        max_num_seqs, max_num_batched_tokens: the defaults of those flags.
    """

    device_type = ""
    backends: tuple[str, ...] = ("sdpa",)
    dtypes: tuple[torch.dtype, ...] = DTYPES
    has_graphs = False
    max_num_seqs = 64
    max_num_batched_tokens = 1024

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    def is_present(cls) -> bool:
        """Whether this machine has such a device."""
        return False

    def name(self) -> str:
        """The kind of device. Results may differ between two with different names."""
        return self.device.type

    def free_bytes(self) -> int:
        """The memory that can be allocated now."""
        raise BatchgenError("its platform does not define free_bytes")

    def adjust(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """New values for any of `settings` that do not suit this device."""
        return {}

    def triton_problem(self) -> str | None:
        """Why our Triton kernels cannot run here, if they cannot."""
        return "it needs an NVIDIA GPU"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Shield the engine from the caller's torch state, and restore that state afterwards."""
        kind = self.device.type
        is_casting = torch.is_autocast_enabled(kind)  # Asking is far faster than turning it off.
        uncast = torch.autocast(kind, enabled=False) if is_casting else contextlib.nullcontext()
        with torch.inference_mode(), uncast:
            yield

    def upload(self, host: np.ndarray, into: torch.Tensor) -> None:
        """Copy to the device, without waiting for earlier work if the device allows."""
        into.copy_(torch.from_numpy(host))

    def download(self, tensor: torch.Tensor) -> Callable[[], ArrayLike]:
        """Start a copy to the host. The returned function waits for it, but not for later work."""
        return lambda: tensor.to("cpu", copy=True).numpy()

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Return a cheaper way to repeat `work`, which has run before with the same shapes."""
        return work

    # The members below are internal: plugins must not rely on them.

    built_in_kind = "other"
    nvidia_capability = 0  # 90 for sm_90
    commits_memory_lazily = False  # whether memory costs nothing until it is first written
    plugin_package: str | None = None  # the plugin that it came from

    def cpu_kernels_problem(self) -> str | None:
        """Why our C kernels cannot run here, if they cannot."""
        return "it needs a CPU"

    def describe(self) -> str:
        return f"{self.name()} ({self.plugin_package})" if self.plugin_package else str(self.device)

    @contextlib.contextmanager
    def refusing_to_wait(self) -> Iterator[None]:
        """Make any operator that would synchronise with the device raise `RuntimeError`."""
        yield

    def lasting_array(self, *shape: int) -> np.ndarray:
        """A reusable int32 staging buffer on the host, pinned if the device gains by it."""
        return np.empty(shape, np.int32)

    def upload_lasting(self, part: np.ndarray) -> torch.Tensor:
        """Upload part of a `lasting_array`. Leave it unchanged until later work has finished."""
        uploaded = torch.empty(part.shape, dtype=torch.int32, device=self.device)
        self.upload(part, uploaded)
        return uploaded

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to host memory, pinned if the device gains by it."""
        return tensor.to("cpu", copy=True)

    def copy_in_background(
        self, chunks: Sequence[torch.Tensor], into: torch.Tensor
    ) -> Callable[[], None]:
        """Upload `pinned` chunks end to end, after queued work and overlapping later work.

        Call the returned function to make subsequent work wait for the copy.
        """
        for part, chunk in zip(into.split([len(c) for c in chunks]), chunks, strict=True):
            part.copy_(chunk, non_blocking=True)
        return lambda: None

    def natural_dtype(self, stored: torch.dtype) -> torch.dtype:
        """What `--dtype auto` means for a checkpoint stored as `stored`."""
        return stored if stored in self.dtypes else self.dtypes[0]

    def require_true_float32(self) -> None:
        """Raise if PyTorch has been told to round the inputs of float32 matrix products."""

    def spare_bytes(self, utilization: float, weights: int) -> int:
        """The memory left for the cache and for activations, once `weights` bytes are loaded."""
        try:
            return int(self.free_bytes() * utilization)
        except FAULTS as error:
            raise BatchgenError(
                f"cannot measure the memory of {self.describe()} ({explained(error)}): "
                "set --kv-cache-tokens"
            ) from None

    def limit_memory(self, spare: int, step_bytes: int) -> None:
        """Inside `active`, take at most `spare` more bytes than are held now.

        `step_bytes` of them are for one step's temporaries.
        """


class PlainPlatform(Platform):
    """A device that PyTorch supports and no plugin describes."""

    def __init__(self, device: torch.device) -> None:
        try:
            torch.zeros(1, device=device).item()
        except Exception as error:  # Each device's package raises its own kind.
            raise BatchgenError(f"PyTorch cannot use --device {device}: {brief(error)}") from None
        super().__init__(device)

    def natural_dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.float32  # It is unknown whether the device supports other types.


def adjusted(options: Options, platform: Platform, context: int) -> Options:
    """Let a platform change the settings, and tell the user what it changed.

    `context` is the model's context length. A platform may change limits, but never the dtype,
    the model or sampling.
    """
    before = {
        "max_model_len": options.max_model_len or context,
        "max_num_seqs": options.max_num_seqs or platform.max_num_seqs,
        "max_num_batched_tokens": options.max_num_batched_tokens or platform.max_num_batched_tokens,
        "gpu_memory_utilization": options.gpu_memory_utilization,
        "kv_cache_tokens": options.kv_cache_tokens,
        "enforce_eager": options.enforce_eager,
        "enable_prefix_caching": options.enable_prefix_caching,
    }
    who = platform.name()
    try:
        wanted = dict(platform.adjust(MappingProxyType(before)))
    except BatchgenError:
        raise
    except FAULTS as error:
        raise BatchgenError(f"{who} failed to adjust the settings: {explained(error)}") from None
    if others := [str(name) for name in wanted if name not in before]:
        raise BatchgenError(
            f"{who} tried to set {', '.join(others)}, which a platform may not change"
        )

    changes = {name: value for name, value in wanted.items() if value != before[name]}
    try:
        options = dataclasses.replace(options, **changes)
    except UsageError as error:
        raise BatchgenError(f"{who} chose an invalid setting: {error}") from None
    for name, value in changes.items():
        old = "unset" if before[name] is None else before[name]
        log.warning("%s changed %s from %s to %s", who, flag_name(name), old, value)
    return options


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def refuse_lowered_precision(setting: str) -> None:
    if setting not in ("none", "ieee"):
        raise BatchgenError(
            f"PyTorch is set to round float32 products to {setting}, so results would not be "
            "float32: call torch.set_float32_matmul_precision('highest') first"
        )
