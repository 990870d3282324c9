"""Quantised layers for devices without our kernels. They are expanded at load, and not rounded."""

import functools
from collections.abc import Callable

import torch

from batchgen.ops.interface import Linear
from batchgen.ops.quantized import Quantized

MakeLinear = Callable[[torch.Tensor, torch.Tensor | None], Linear]


def expanded_linear(
    weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype, make: MakeLinear
) -> Linear:
    """A plain layer if `dtype` holds every weight. If not, scales are applied in float32."""
    numbers, scales = weight.numbers(), weight.group_scales()
    if scales is not None and _products_are_exact(weight):
        numbers, scales = numbers.mul_(weight.by_column(scales)), None
    if scales is None and weight.row_scales is None and weight.order is None:
        narrow = numbers.to(dtype)
        if torch.equal(narrow.float(), numbers):
            return make(narrow, bias)
    parts = [numbers] if scales is None else numbers.split(weight.group_size, 1)
    return ScaledLinear([make(part.contiguous(), None) for part in parts], scales, weight, bias)


def _products_are_exact(weight: Quantized) -> bool:
    """A code has at most 8 significant bits, which leaves 16 of float32's for its scale."""
    scales = weight.scales
    if scales is None or scales.dtype != torch.float32:
        return True
    return not (scales.view(torch.int32) & 255).any()


class ScaledLinear(Linear):
    """One float32 layer, or with `scales` one for each group, whose product is then scaled."""

    def __init__(
        self,
        layers: list[Linear],
        scales: torch.Tensor | None,
        weight: Quantized,
        bias: torch.Tensor | None,
    ) -> None:
        self._layers, self._bias = layers, bias
        self._scales = None if scales is None else scales.T.contiguous()
        self._group_size, self._order = weight.group_size, weight.order
        self._row_scales = None if weight.row_scales is None else weight.row_scales[:, 0]
        self.nbytes = sum(layer.nbytes for layer in layers)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for layer in self._layers for tensor in layer.tensors()]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float() if self._order is None else x.float().index_select(1, self._order)
        if self._scales is None:
            out = self._layers[0](wide)
        else:
            groups = zip(self._layers, wide.split(self._group_size, 1), self._scales, strict=True)
            terms = (layer(part.contiguous()) * scale for layer, part, scale in groups)
            out = functools.reduce(torch.Tensor.add_, terms)
        if self._row_scales is not None:
            out = out * self._row_scales
        return (out if self._bias is None else out + self._bias).to(x.dtype)
