"""Internal: what a device can do. No other package calls a device's own API."""

import torch

from batchgen.errors import BatchgenError, UsageError, brief, shown
from batchgen.platforms.base import Platform
from batchgen.platforms.cpu import CpuPlatform
from batchgen.platforms.cuda import CudaPlatform


def platform_for(name: str) -> Platform:
    """The platform of a torch device name, or of `auto`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device must be like auto, cpu or cuda:1, not {shown(name)}") from None
    if device.type == "cpu":
        return CpuPlatform(torch.device("cpu"))
    if device.type == "cuda":
        return CudaPlatform(device)
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each device's package raises its own kind.
        raise BatchgenError(f"PyTorch cannot use --device {name}: {brief(error)}") from None
    return Platform(device)
