"""Move many small arrays to the device in one copy, and results back to the host."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from batchgen.platforms.base import Platform

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned.
_DTYPES: dict[np.dtype, torch.dtype] = {
    np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32")
}


class InputBuffers:
    """Device copies of `arrays`, which `refill` can overwrite with arrays up to as long."""

    def __init__(self, platform: Platform, arrays: Sequence[np.ndarray]) -> None:
        self._platform = platform
        self._places: list[slice] = []
        self._size = 0
        for array in arrays:
            self._places.append(slice(self._size, self._size + array.nbytes))
            self._size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._buffer = torch.empty(self._size, dtype=torch.uint8, device=platform.device)
        self.tensors = [
            self._buffer[place].view(_DTYPES[array.dtype]).view(array.shape)
            for place, array in zip(self._places, arrays, strict=True)
        ]
        self.refill(arrays)

    def refill(self, arrays: Sequence[np.ndarray]) -> None:
        host = np.empty(self._size, np.uint8)
        for place, array in zip(self._places, arrays, strict=True):
            end = place.start + array.nbytes
            host[place.start : end] = array.ravel().view(np.uint8)
            if end < place.stop:
                host[end : place.stop] = 0
        self._platform.upload(host, self._buffer)


def to_device(platform: Platform, *arrays: np.ndarray) -> list[torch.Tensor]:
    return InputBuffers(platform, arrays).tensors


def to_host(platform: Platform, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
    """Start to copy an int32 tensor. The result waits for that copy, and not for later work."""
    shape = tensor.shape
    wait = platform.download(tensor.view(-1))
    return lambda: np.asarray(wait(), np.int32).reshape(shape)
