"""Read a checkpoint one tensor at a time, and account for every tensor in it."""

import re
import zlib
from collections.abc import Collection, Sequence
from typing import TypeVar

import torch

from batchgen.models.loader.files import ModelFiles
from batchgen.models.loader.tensor_files import DERIVED_BUFFERS, Reader, tensor_readers
from batchgen.models.loader.weight_files import MODEL_WEIGHTS, weight_files
from batchgen.platforms.base import DTYPES
from batchgen.protocol.errors import BatchgenError

T = TypeVar("T")

# What torch.compile, DataParallel, FSDP and activation checkpointing add to the names of tensors.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|\b_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.")
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # BERT's
_SCORING_HEADS = ("score.", "classifier.", "v_head.", "value_head.", "reward_head.")


class StoredCheckpoint:
    """A checkpoint's tensors, by name. The first matching prefix in `bases` is removed.

    Names that then start with one of `unused`, or end with one of `ignored`, are skipped.
    """

    def __init__(
        self,
        files: ModelFiles,
        bases: Sequence[str],
        unused: Sequence[str],
        device: torch.device,
        ignored: tuple[str, ...] = (),
        may_score: bool = False,
        forms: Sequence[str] = MODEL_WEIGHTS,
    ) -> None:
        self._owner, self.device = f"the checkpoint of {files.name}", device
        self._readers: dict[str, Reader] = {}
        for path in weight_files(files, forms):
            for stored, read in by_plain_name(tensor_readers(path), files.name, may_score).items():
                name = stored.removeprefix(next(filter(stored.startswith, bases), ""))
                if not (name.endswith(DERIVED_BUFFERS + ignored) or name.startswith(tuple(unused))):
                    self._readers[name] = read

    def has(self, name: str) -> bool:
        return name in self._readers

    def has_other_shape(self, name: str, shape: Sequence[int]) -> bool:
        return self.has(name) and self.peek(name).shape != shape

    def peek(self, name: str) -> torch.Tensor:
        """A tensor as it is mapped from its file, for its shape and type."""
        if name not in self._readers:
            raise absent(self._owner, name)
        return self._readers[name]()

    def drop_if_zero(self, name: str) -> None:
        if self.has(name) and not self.peek(name).float().any():
            del self._readers[name]

    def skip(self, parent: str, children: Collection[str]) -> None:
        """Leave the tensors of these modules to another rank."""
        for name in [name for name in self._readers if name.startswith(parent + ".")]:
            if name[len(parent) + 1 :].partition(".")[0] in children:
                del self._readers[name]

    def take(
        self,
        name: str,
        *shape: int,
        dtype: torch.dtype | None = None,
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A tensor on the device, in the type that it is stored in: floats, or else `dtype`.

        With `rows`, only those are read.
        """
        tensor = self.peek(name)
        del self._readers[name]
        if tensor.shape != shape:
            raise misshapen(name, tensor.shape, shape)
        if dtype is None:
            require_floats(name, tensor)
        elif tensor.dtype != dtype:
            raise BatchgenError(f"{name} is {tensor.dtype}: its quantisation format needs {dtype}")
        if rows is not None:
            return tensor.index_select(0, rows).to(self.device)
        return tensor.detach().to(self.device, copy=True)  # Keep nothing mapped from the file.

    def take_into(self, name: str, place: torch.Tensor) -> None:
        """Copy a tensor to a place of its shape and type, without a visit to the device."""
        tensor = self.peek(name)
        del self._readers[name]
        if tensor.shape != place.shape:
            raise misshapen(name, tensor.shape, place.shape)
        if tensor.dtype != place.dtype:
            raise BatchgenError(f"{name} is {tensor.dtype}, where {place.dtype} is needed")
        place.copy_(tensor)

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

    def skip(self, parent: str, children: Collection[str]) -> None:
        """It keeps no account of its tensors."""

    def take(
        self,
        name: str,
        *shape: int,
        dtype: torch.dtype | None = None,
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        mean = float(len(shape) == 1 and name.endswith((".weight", "_scalar", "scale", ".D")))
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        tensor.normal_(mean, 0.02, generator=generator)
        return tensor if rows is None else tensor[rows]

    def finish(self) -> None:
        """A random checkpoint has no unused tensors to report."""


Checkpoint = StoredCheckpoint | RandomCheckpoint


def by_plain_name(tensors: dict[str, T], model: str, may_score: bool = False) -> dict[str, T]:
    """A file's tensors, without what training wrappers add to their names."""
    plain: dict[str, T] = {}
    for stored, tensor in tensors.items():
        name = _WRAPPERS.sub("", stored)
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        if name.startswith(_SCORING_HEADS) and not may_score:
            raise not_a_generator(model, f"it has the tensor {name}")
        if name in plain:
            raise BatchgenError(f"{model} has the tensor {name} twice, under different prefixes")
        plain[name] = tensor
    return plain


def require_floats(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in DTYPES:
        raise BatchgenError(f"{name} is {tensor.dtype}: only 16- and 32-bit floats can be run")


def not_a_generator(model: str, evidence: str) -> BatchgenError:
    return BatchgenError(
        f"{model} is a reward model or classifier ({evidence}): it generates no text. "
        "`batchgen classify` runs it if config.json names a ForSequenceClassification architecture"
    )


def absent(owner: str, name: str) -> BatchgenError:
    return BatchgenError(f"{owner} lacks the tensor {name}")


def misshapen(name: str, found: Sequence[int], implied: Sequence[int]) -> BatchgenError:
    return BatchgenError(
        f"the tensor {name} has shape {list(found)}, but config.json implies {list(implied)}"
    )


def left_over(owner: str, names: Collection[str]) -> BatchgenError:
    return BatchgenError(
        f"{owner} has {len(names)} tensors that its config does not describe, such as {min(names)}"
    )
