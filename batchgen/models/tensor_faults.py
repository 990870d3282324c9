"""What can be wrong with stored tensors, for our loader, transformers' and the adapters'."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from batchgen.data.errors import BatchgenError, brief
from batchgen.platforms.base import DTYPES

T = TypeVar("T")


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


def absent(owner: str, name: str) -> BatchgenError:
    return BatchgenError(f"{owner} lacks the tensor {name}")


def misshapen(name: str, found: Sequence[int], implied: Sequence[int]) -> BatchgenError:
    return BatchgenError(f"{name} has shape {list(found)}, but config.json implies {list(implied)}")


def left_over(owner: str, names: Collection[str]) -> BatchgenError:
    return BatchgenError(
        f"{owner} has {len(names)} tensors that its config has no place for, such as {min(names)}"
    )
