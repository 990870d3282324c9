"""Quantised weights, in the one form that every format is read into.

    weight[row, column] = (number(code) - zero) * scale * row scale

A row's columns are cut into groups, and each group has its own zero and scale.

    kind          code                        scale
    int4, int8    an unsigned integer         any float
    fp8           E4M3                        any float
    mxfp4         E2M1                        a byte e, for 2^(e - 127)
    nvfp4         E2M1                        a byte, in E4M3
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

BITS = {"int4": 4, "int8": 8, "fp8": 8, "mxfp4": 4, "nvfp4": 4}
_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_BY_ROW = ("codes", "scales", "zeros", "row_scales")


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """A matrix [outputs, inputs]. For experts, every tensor has one more dimension in front."""

    kind: str
    codes: torch.Tensor  # uint8 [outputs, bytes]; of two codes in a byte, the low one is first
    group_size: int  # The last group may be short.
    scales: torch.Tensor | None = None  # [outputs, groups]
    zeros: torch.Tensor | None = None  # uint8 [outputs, groups]; None is the middle of the range
    row_scales: torch.Tensor | None = None  # float32 [outputs, 1]
    # Act-order: int32 [inputs]. Column i of the codes multiplies input `order[i]`.
    order: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        *rows, size = self.codes.shape
        return torch.Size([*rows, size * 8 // BITS[self.kind]])

    def with_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Quantized":
        """Pick, reorder or regroup rows, in every tensor that has them."""
        tensors = {name: getattr(self, name) for name in _BY_ROW}
        changed: dict[str, Any] = {k: change(x) for k, x in tensors.items() if x is not None}
        return replace(self, **changed)

    def __getitem__(self, expert: int | torch.Tensor) -> "Quantized":
        order = None if self.order is None else self.order[expert]
        return replace(self.with_rows(lambda x: x[expert]), order=order)

    def numbers(self) -> torch.Tensor:
        """float32 [outputs, inputs]: the codes less their zeros, before any scale."""
        if self.kind == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        codes = unpacked(self.codes, BITS[self.kind])
        if self.kind.endswith("fp4"):
            return codes.new_tensor(_E2M1, dtype=torch.float32)[codes.int()]
        zeros = 2 ** (BITS[self.kind] - 1) if self.zeros is None else self.by_column(self.zeros)
        return codes.float() - zeros

    def group_scales(self) -> torch.Tensor | None:
        """float32 [outputs, groups]"""
        if self.scales is None:
            return None
        if self.kind == "mxfp4":
            return self.scales.view(torch.float8_e8m0fnu).float()
        is_coded = self.kind == "nvfp4"
        return (self.scales.view(torch.float8_e4m3fn) if is_coded else self.scales).float()

    def expanded(self) -> torch.Tensor:
        """The weights, rounded to float32, with their columns in the inputs' order."""
        weight = self.numbers()
        if (scales := self.group_scales()) is not None:
            weight *= self.by_column(scales)
        if self.row_scales is not None:
            weight *= self.row_scales
        return weight if self.order is None else weight[:, self.order.argsort()]

    def by_column(self, by_group: torch.Tensor) -> torch.Tensor:
        return by_group.repeat_interleave(self.group_size, -1)[..., : self.shape[-1]]


Matrix = torch.Tensor | Quantized


def stored(weight: Matrix) -> torch.Tensor:
    """The tensor that holds most of a weight."""
    return weight.codes if isinstance(weight, Quantized) else weight


def with_rows(weight: Matrix, change: Callable[[torch.Tensor], torch.Tensor]) -> Matrix:
    return weight.with_rows(change) if isinstance(weight, Quantized) else change(weight)


def unpacked(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Bytes, with one code in each."""
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return (codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def have_one_format(a: Matrix, b: Matrix) -> bool:
    def form(weight: Matrix) -> object:
        if not isinstance(weight, Quantized):
            return None
        types = [getattr(getattr(weight, name), "dtype", None) for name in _BY_ROW]
        return weight.kind, weight.group_size, types

    return form(a) == form(b)


def can_join(a: Matrix, b: Matrix) -> bool:
    """Whether the rows of both can make one matrix. Their scales may differ."""
    first, second = (getattr(weight, "order", None) for weight in (a, b))
    if first is None or second is None:
        return first is second and have_one_format(a, b)
    return have_one_format(a, b) and torch.equal(first, second)


def joined(parts: Sequence[Any]) -> Matrix:
    """The rows of matrices that `can_join`."""
    return _combined(parts, torch.cat)


def stacked(experts: Sequence[Any]) -> Matrix:
    """Matrices that `have_one_format`, along a new first dimension."""
    whole = _combined(experts, torch.stack)
    if not isinstance(whole, Quantized) or all(expert.order is None for expert in experts):
        return whole
    plain = torch.arange(whole.shape[-1], dtype=torch.int32, device=whole.codes.device)
    orders = [plain if expert.order is None else expert.order for expert in experts]
    return replace(whole, order=torch.stack(orders))


def _combined(parts: Sequence[Any], combine: Callable[[list[Any]], torch.Tensor]) -> Matrix:
    if not isinstance(parts[0], Quantized):
        return combine(list(parts)).contiguous()
    names = [name for name in _BY_ROW if getattr(parts[0], name) is not None]
    tensors: dict[str, Any] = {n: combine([getattr(part, n) for part in parts]) for n in names}
    return replace(parts[0], **tensors)
