"""Read tensors from a safetensors file or a pickle, one at a time."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import safe_open

from batchgen.protocol.errors import BatchgenError, brief

T = TypeVar("T")
Reader = Callable[[], torch.Tensor]

# Buffers that old versions of transformers saved. They follow from the config.
DERIVED_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".rotary_emb.inv_freq")
_MAX_MAPPED_BYTES = 2**28  # Pages that were read count as our memory until their file is closed.


def tensor_readers(path: Path) -> dict[str, Reader]:
    """For each tensor in the file, a function that reads it or raises `BatchgenError`."""
    readers = reading(path, lambda: _open(path))
    return {name: functools.partial(reading, path, read) for name, read in readers.items()}


def _open(path: Path) -> dict[str, Reader]:
    if path.suffix == ".safetensors":
        shard = _Shard(path)
        return {name: functools.partial(shard.read, name) for name in shard.names}
    # Files from before PyTorch 1.6 are not archives, and can only be read whole.
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: tensor.detach for name, tensor in tensors.items()}


class _Shard:
    """A safetensors file. Opening one parses its whole header, which can list 20,000 tensors."""

    def __init__(self, path: Path) -> None:
        self._path, self._bytes_read = path, 0
        self._file: safe_open | None = None
        with safe_open(path, "pt") as file:
            self.names = file.keys()

    def read(self, name: str) -> torch.Tensor:
        self._file = file = self._file or safe_open(self._path, "pt")
        with torch.device("cpu"):
            tensor: torch.Tensor = file.get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _MAX_MAPPED_BYTES:
            self._file, self._bytes_read = None, 0
        return tensor


def reading(path: Path, read: Callable[[], T]) -> T:
    try:
        return read()
    except Exception as error:  # Damaged archives and pickles fail in many ways.
        raise BatchgenError(
            f"cannot read {path}, which may be truncated or hold more than tensors: {brief(error)}"
        ) from None
