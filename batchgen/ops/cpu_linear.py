"""Linear layers on our CPU kernels: how their weights are laid out. See `linear.h`."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from batchgen.ops.interface import Linear
from batchgen.ops.quantized import BITS, Matrix, Quantized, unpacked
from batchgen_kernels.cpu.library import TYPES, Library, checked, floats

PANEL = 32  # outputs that are stored together
_CODE_FORMATS = {"int8": 3, "fp8": 4, "int4": 5, "mxfp4": 6, "nvfp4": 6}  # They follow `TYPES`.
_SLAB_BYTES = 2**26
_LINE_BYTES = 64


class WeightMemory:
    """Cuts weights from large NumPy arrays, for which Linux gives huge pages.

    Each step reads every weight, and small pages would slow both that and loading.
    """

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._rest) < size + _LINE_BYTES:
            self._rest = np.empty(max(_SLAB_BYTES, size + _LINE_BYTES), np.uint8)
        start = -self._rest.ctypes.data % _LINE_BYTES
        taken, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return torch.from_numpy(taken).view(dtype).view(shape)


class PanelLinear(Linear):
    """Weights stay as narrow as they can with no rounding, and quantised ones stay packed."""

    def __init__(
        self,
        library: Library,
        memory: WeightMemory,
        weight: Matrix,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        self._library, self._memory, self._dtype = library, memory, dtype
        self._outputs, self._inputs = outputs, inputs = weight.shape
        self._order = scales = zeros = row_scales = None
        if isinstance(weight, Quantized):
            panels = self._code_panels(weight)
            form, group_size = _CODE_FORMATS[weight.kind], weight.group_size
            groups = (outputs, -(-inputs // group_size))
            if (group_scales := floats(weight.group_scales(), *groups)) is not None:
                scales = self._panels(group_scales)
            if weight.zeros is not None:
                zeros = self._panels(checked(weight.zeros.contiguous(), torch.uint8, *groups))
            row_scales, self._order = floats(weight.row_scales, outputs, 1), weight.order
        else:
            weight = _narrowest(weight, dtype)
            panels = self._panels(weight, paired=weight.dtype == torch.bfloat16)
            form, group_size = TYPES[panels.dtype], inputs
        bias = floats(bias, outputs)
        self._weight = (panels, form, group_size, scales, zeros, row_scales, bias)
        self.nbytes = sum(x.nbytes for x in (panels, scales, zeros) if x is not None)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._order is not None:
            x = x.index_select(1, self._order)
        rows = x.shape[0]
        x = checked(x.contiguous(), self._dtype, rows, self._inputs)
        out = x.new_empty((rows, self._outputs))
        shape = (rows, self._inputs, self._outputs)
        self._library.call("linear", out, x, TYPES[self._dtype], *shape, *self._weight)
        return out

    def _panels(self, matrix: torch.Tensor, paired: bool = False) -> torch.Tensor:
        """[outputs, columns] as [outputs / PANEL, columns, PANEL]: see `pack` in linear.h."""
        shape = (self._outputs, matrix.shape[1])
        matrix = checked(matrix.contiguous(), matrix.dtype, *shape)
        out = self._memory.empty((-(-self._outputs // PANEL), shape[1], PANEL), matrix.dtype)
        self._library.call("pack", out, matrix, *shape, matrix.itemsize, paired)
        return out

    def _code_panels(self, weight: Quantized) -> torch.Tensor:
        bits = BITS[weight.kind]
        codes = unpacked(weight.codes, bits).contiguous()
        codes = checked(codes, torch.uint8, self._outputs, self._inputs)
        if bits == 8:
            return self._panels(codes)
        halves = F.pad(codes, (0, 0, 0, -len(codes) % PANEL)).unflatten(0, (-1, 2, PANEL // 2))
        both = (halves[:, 0] | halves[:, 1] << 4).mT  # outputs n and n + PANEL / 2
        return self._memory.empty(both.shape, torch.uint8).copy_(both)


def _narrowest(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The weight, rounded to `dtype`, in the fastest type that holds it exactly."""
    if weight.dtype == torch.bfloat16 and dtype != torch.float16:
        return weight
    weight = weight.to(dtype)
    narrow = (weight.to(half) for half in (torch.bfloat16, torch.float16))
    return next((x for x in narrow if torch.equal(x.to(dtype), weight)), weight)
