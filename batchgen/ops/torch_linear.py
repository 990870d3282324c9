"""Linear layers from PyTorch, for devices without our kernels."""

import functools

import torch
import torch.nn.functional as F

from batchgen.ops.interface import Linear

_TILE = 16
_MAX_TERMS = 128  # BLAS may share a longer sum among threads, and would add it less exactly.


class LibraryLinear(Linear):
    """cuBLAS or the device's BLAS, which pick an order of summation for each batch size."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.weight, self.bias, self.nbytes = weight, bias, weight.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)

    def tensors(self) -> list[torch.Tensor]:
        return [self.weight]


class TiledLinear(Linear):
    """Slow, but batch-invariant on a CPU: BLAS sees the same float32 shapes in any batch."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._parts = _padded(weight).T.contiguous().split(_MAX_TERMS)
        self._outputs, self._bias, self.nbytes = len(weight), bias, 4 * weight.numel()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tiles = [self._multiply(tile) for tile in _padded(x).split(_TILE)]
        out = torch.cat(tiles)[: len(x), : self._outputs]
        return (out if self._bias is None else out + self._bias).to(x.dtype).contiguous()

    def _multiply(self, tile: torch.Tensor) -> torch.Tensor:
        products = map(torch.mm, tile.split(_MAX_TERMS, 1), self._parts)
        return functools.reduce(torch.Tensor.add_, products)


class HeadByHeadLinear(Linear):
    """`Ops.head_linear`, as an ordinary layer for each head."""

    def __init__(self, layers: list[Linear]) -> None:
        self._layers, self.nbytes = layers, sum(layer.nbytes for layer in layers)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        heads = zip(self._layers, x.chunk(len(self._layers), 1), strict=True)
        return torch.cat([layer(own) for layer, own in heads], 1)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for layer in self._layers for tensor in layer.tensors()]


def _padded(matrix: torch.Tensor) -> torch.Tensor:
    """In float32, with whole tiles both ways. BLAS sums ragged edges in another order."""
    rows, columns = matrix.shape
    return F.pad(matrix.float(), (0, -columns % _TILE, 0, -rows % _TILE))
