"""Move many small arrays to the device in one copy."""

import numpy as np
import torch

from batchgen.platforms.base import Platform

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned.
_DTYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32}


class InputBuffers:
    """Device copies of `arrays`, which `refill` can overwrite with others of the same shapes."""

    def __init__(self, platform: Platform, arrays: list[np.ndarray]) -> None:
        self._platform = platform
        sizes = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)
        *self._starts, size = np.cumsum([0, *sizes]).tolist()
        self._buffer = torch.empty(size, dtype=torch.uint8, device=platform.device)
        self.tensors = [
            self._buffer[start : start + a.nbytes].view(_DTYPES[a.dtype.name]).view(a.shape)
            for start, a in zip(self._starts, arrays, strict=True)
        ]
        self.refill(arrays)

    def refill(self, arrays: list[np.ndarray]) -> None:
        host = np.empty(len(self._buffer), np.uint8)
        for start, array in zip(self._starts, arrays, strict=True):
            host[start : start + array.nbytes] = array.ravel().view(np.uint8)
        self._platform.upload(host, self._buffer)


def resolve(references: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
    """Replace each `-1 - row` by `sampled[row]`. A failed draw becomes token 0, and is ignored."""
    awaited = sampled.index_select(0, (~references).clamp_(min=0))
    return torch.where(references < 0, awaited, references).clamp_(min=0)
