"""Read a checkpoint one tensor at a time, and account for every tensor in it."""

import contextlib
import functools
import logging
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import safe_open

from batchgen.data.errors import BatchgenError, brief
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.platforms.base import DTYPES

log = logging.getLogger("batchgen")
T = TypeVar("T")

_FORMATS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_CANDIDATES = [name + end for name in _FORMATS for end in ("", _INDEX)]  # in transformers' order
_SAVED_APART_SECONDS = 3600  # Files that are closer in age came from one save, or one download.
# What torch.compile, DataParallel, FSDP and activation checkpointing add to the names of tensors.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|\b_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.")
_SCORING_HEADS = ("score.", "classifier.", "v_head.", "value_head.", "reward_head.")
_MAPPED_BYTES = 2**28  # What has been read counts as our memory until its file is closed.
# Buffers that old versions of transformers saved. They follow from the config.
_DERIVED = (".attn.bias", ".attention.bias", ".masked_bias", ".rotary_emb.inv_freq")


class StoredCheckpoint:
    """Tensors go by their names without the first of `bases` that they begin with.

    Those that then begin with one of `unused`, or end in one of `unheeded`, are passed over.
    """

    def __init__(
        self,
        files: ModelFiles,
        bases: Sequence[str],
        unused: Sequence[str],
        device: torch.device,
        unheeded: tuple[str, ...] = (),
    ) -> None:
        self._owner, self._device = f"the checkpoint of {files.name}", device
        self._readers: dict[str, tuple[Path, Callable[[], torch.Tensor]]] = {}
        for path in weight_files(files):
            readers = reading(path, functools.partial(tensor_readers, path))
            for stored, read in by_plain_name(readers, files.name).items():
                name = stored.removeprefix(next(filter(stored.startswith, bases), ""))
                if not (name.endswith(_DERIVED + unheeded) or name.startswith(tuple(unused))):
                    self._readers[name] = path, read

    def has(self, name: str) -> bool:
        return name in self._readers

    def has_other_shape(self, name: str, shape: Sequence[int]) -> bool:
        return self.has(name) and self.peek(name).shape != shape

    def peek(self, name: str) -> torch.Tensor:
        """A tensor as it is mapped from its file, for its shape and type."""
        if name not in self._readers:
            raise absent(self._owner, name)
        return reading(*self._readers[name])

    def drop_if_zero(self, name: str) -> None:
        if self.has(name) and not self.peek(name).float().any():
            del self._readers[name]

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor on the device, in the type that it is stored in: floats, or else `dtype`."""
        tensor = self.peek(name)
        del self._readers[name]
        if tensor.shape != shape:
            raise misshapen(name, tensor.shape, shape)
        if dtype is None:
            require_floats(name, tensor)
        elif tensor.dtype != dtype:
            raise BatchgenError(f"{name} is {tensor.dtype}: it should be {dtype}")
        return tensor.detach().to(self._device, copy=True)  # Keep nothing mapped from the file.

    def finish(self) -> None:
        """Raise if a tensor was never taken."""
        if self._readers:
            raise left_over(self._owner, self._readers)


class RandomCheckpoint:
    """`--load-format dummy`: weights that depend only on their name, shape, type and device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device

    def has(self, name: str) -> bool:
        return False

    def has_other_shape(self, name: str, shape: Sequence[int]) -> bool:
        return False

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        mean = float(len(shape) == 1 and name.endswith((".weight", "_scalar", "scale", ".D")))
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        return tensor.normal_(mean, 0.02, generator=generator)

    def finish(self) -> None:
        """There is nothing to leave over."""


Checkpoint = StoredCheckpoint | RandomCheckpoint


def has_weights(files: ModelFiles) -> bool:
    return any(map(files.find, _CANDIDATES))


def weight_files(files: ModelFiles) -> list[Path]:
    for name in _CANDIDATES:
        if path := files.find(name):
            _warn_of_other_weights(files, name, path)
            return list(map(files.require, _shards(path))) if name.endswith(_INDEX) else [path]
    raise BatchgenError(
        f"cannot find {' or '.join(_FORMATS)} of {files.name}, whole or sharded. "
        "--load-format dummy runs with random weights."
    )


def _shards(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise BatchgenError(f"{index} has no weight_map")
    return sorted(set(map(str, shards.values())))


def _warn_of_other_weights(files: ModelFiles, chosen: str, path: Path) -> None:
    """Saving over a folder can leave the older weights behind, in the form that is preferred.

    Many models ship the same weights in both formats, so the other format counts only if newer.
    """
    for other in _CANDIDATES[_CANDIDATES.index(chosen) + 1 :]:
        same_format = other == chosen + _INDEX
        if not ((same_format or files.is_folder) and (found := files.glance(other))):
            continue
        age_gap = found.stat().st_mtime - path.stat().st_mtime if files.is_folder else 0
        if same_format:  # Some tools write an index of the one file.
            with contextlib.suppress(BatchgenError):
                same_format = _shards(found) != [chosen]
        if same_format or age_gap > _SAVED_APART_SECONDS:
            log.warning(
                "%s has both %s and %s%s. Using %s: remove it to use the other.",
                *(files.name, chosen, "a newer " if age_gap > 0 else "", other, chosen),
            )


def by_plain_name(tensors: dict[str, T], model: str) -> dict[str, T]:
    """A file's tensors, without what training wrappers add to their names."""
    plain: dict[str, T] = {}
    for stored, tensor in tensors.items():
        name = _WRAPPERS.sub("", stored)
        if name.startswith(_SCORING_HEADS):
            raise not_a_generator(model, f"it has the tensor {name}")
        if name in plain:
            raise BatchgenError(f"{model} has the tensor {name} twice, under different prefixes")
        plain[name] = tensor
    return plain


def tensor_readers(path: Path) -> dict[str, Callable[[], torch.Tensor]]:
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
        if self._bytes_read > _MAPPED_BYTES:
            self._file, self._bytes_read = None, 0
        return tensor


def reading(path: Path, read: Callable[[], T]) -> T:
    try:
        return read()
    except Exception as error:  # Damaged archives and pickles fail in many ways.
        raise BatchgenError(
            f"cannot read {path}, which may be truncated or hold more than tensors: {brief(error)}"
        ) from None


def require_floats(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in DTYPES:
        raise BatchgenError(f"{name} is {tensor.dtype}: only 16- and 32-bit floats can be run")


def not_a_generator(model: str, evidence: str) -> BatchgenError:
    return BatchgenError(
        f"{model} is a reward model or classifier ({evidence}): it gives scores, and batchgen runs "
        "only models that generate text"
    )


def absent(owner: str, name: str) -> BatchgenError:
    return BatchgenError(f"{owner} lacks the tensor {name}")


def misshapen(name: str, found: Sequence[int], implied: Sequence[int]) -> BatchgenError:
    return BatchgenError(f"{name} has shape {list(found)}, but config.json implies {list(implied)}")


def left_over(owner: str, names: Collection[str]) -> BatchgenError:
    return BatchgenError(
        f"{owner} has {len(names)} tensors that its config has no place for, such as {min(names)}"
    )
