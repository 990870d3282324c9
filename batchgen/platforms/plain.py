"""A device that PyTorch supports and no plugin describes."""

import torch

from batchgen.data.errors import BatchgenError, brief
from batchgen.platforms.base import Platform


class PlainPlatform(Platform):
    def __init__(self, device: torch.device) -> None:
        try:
            torch.zeros(1, device=device).item()
        except Exception as error:  # Each device's package raises its own kind.
            raise BatchgenError(f"PyTorch cannot use --device {device}: {brief(error)}") from None
        super().__init__(device)

    def natural_dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.float32  # Nothing says which other types it has.
